"""The `draftwire check` command."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from typer import Exit

from draftwire.errors import DraftwireError, require
from draftwire.serving.logs import printable
from draftwire_cli import options

if TYPE_CHECKING:
    from draftwire.plan import Plan
    from draftwire.sources.files import ModelFiles

_EXAMPLE_TOKENS = 16_000


def check(
    source: options.Source = None,
    model: options.OptionalModel = None,
    draft_model: options.DraftModel = None,
    plan: options.PlanOption = None,
    device: options.Device = "cpu",
    tokenizer: options.Tokenizer = None,
    chat_template: options.ChatTemplate = None,
) -> None:
    """Say how a model would run, with what memory, tool format and drafter. It downloads no weights."""
    from draftwire.inputs.textfile import read_text
    from draftwire_cli.services import planning

    model = options.one_model(source, model) or options.TARGET
    require(draft_model is None or plan is None, "give --draft-model or --plan, not both")
    template = read_text(chat_template) if chat_template else None
    chosen = _choose_plan(model, tokenizer, draft_model, plan)
    review = planning.review(model, chosen, device, tokenizer=tokenizer, dry_run=True)
    problems = review.problems
    if review.target and not problems:
        try:
            for line in _describe(review.target, template, device, with_drafter=review.draft is not None):
                _say(line)
        except DraftwireError as error:
            problems = [error.message]
    for problem in problems:
        _say(f"problem: {problem}")
    if problems:
        raise Exit(1)
    _say(f"admitted: {model}" + (f", drafted by {review.draft.name}" if review.draft else ""))
    if review.pairing and review.draft and review.draft.source.tokenizer_fingerprint:
        _say(f"pairing: {review.pairing.value}")
    _say(f"mechanisms: {', '.join(mechanism.name for mechanism in review.needs)}")
    planning.warn_of_idle_lookahead(chosen)


def _say(text: str) -> None:
    print(printable(text))


def _choose_plan(model: str, tokenizer: str | None, draft_model: str | None, plan: str | None) -> "Plan":
    from draftwire import plan as plans
    from draftwire.sources.files import ModelFiles
    from draftwire_cli.services import auto, planning

    if plan is not None:
        return plans.load(plan)
    if draft_model == "none":
        return plans.Disabled()
    if draft_model in (None, "auto"):
        draft_model = "ngram"  # if the target does not open, which the review then reports
        with contextlib.suppress(DraftwireError):
            target = ModelFiles.open(model, tokenizer, headers_only=True)
            draft_model = auto.choose(target, lambda spec: spec.name, _say, headers_only=True)
    return planning.pair_plan(str(draft_model))


def _describe(files: "ModelFiles", template: str | None, device: str, with_drafter: bool) -> Iterator[str]:
    """Yield the lines about a target, and raise at the first thing that would stop it from starting."""
    from draftwire.sources.context import with_long_factors
    from draftwire.sources.implementation import implementation, max_context
    from draftwire.sources.locating import weight_bytes
    from draftwire_cli.services.fit import check_fit
    from draftwire_cli.services.memory import DeviceMemory
    from draftwire_verifier.api import jobs
    from draftwire_verifier.api.settings import ChatSettings
    from draftwire_verifier.limits import Limits

    native = implementation(files.config)
    if isinstance(native, str):
        yield f"runs: through transformers, slowly and not exactly, since {native}"
    else:
        yield "runs: natively"
    context, longest = max_context(files.config), max_context(with_long_factors(files.config))
    yield f"context: {context:,} tokens" + (f", or {longest:,} with --max-context" if longest > context else "")
    weights = weight_bytes(files.name)
    memory = f"{weights / 1e9:.2f} GB of weights" if weights else "the size of the weights is unknown"
    if not isinstance(native, str):
        tokens = min(_EXAMPLE_TOKENS, longest)
        memory += f", and {native.state_bytes(tokens) / 1e9:.2f} GB for a request of {tokens:,} tokens"
    yield f"memory: {memory}"
    server = jobs.ModelWorkers(files, ChatSettings(template), Limits()).server
    server.prepare()
    server.close()
    yield f"tool calls: {server.setup_result}"
    if device == "cpu":
        check_fit(files.name, DeviceMemory.measure(device), with_drafter)
