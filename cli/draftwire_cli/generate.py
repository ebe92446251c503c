"""The `draftwire generate` command, and the flags that `chat` shares with it."""

import json
import os
import select
import sys
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Argument, Option

from draftwire.errors import require
from draftwire.inputs.textfile import decode
from draftwire.sampling import Sampling
from draftwire_cli import options, terminal
from draftwire_cli.connection import Connection

Chat = list[dict[str, str]]

_MAX_INPUT_BYTES = 16 << 20
_QUIET_INPUT_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class GenerationFlags(Connection):
    system: Annotated[str | None, Option(help="A system prompt.")] = None
    draft_model: options.DraftModel = None
    plan: options.PlanOption = None
    temperature: options.Temperature = 0.0
    top_k: Annotated[int, Option(help="Sample from this many best tokens; 0 is all.")] = 0
    top_p: Annotated[float, Option(help="Sample from the best tokens with this much probability.")] = 1.0
    seed: Annotated[int | None, Option(help="Makes a sampled answer repeatable.", show_default="random")] = None
    chat_template_kwargs: options.ChatTemplateKwargs = "{}"

    def fields(self, max_tokens: int | None) -> dict[str, Any]:
        """Return a request's fields. They are checked now, before a model is loaded."""
        Sampling(self.temperature, self.top_k, self.top_p, seed=self.seed or 0).check()
        fields = {name: getattr(self, name) for name in ("temperature", "top_k", "top_p", "seed", "max_draft_tokens")}
        if variables := options.parse_template_kwargs(self.chat_template_kwargs):
            fields["chat_template_kwargs"] = variables
        return fields | {"max_tokens": max_tokens, "return_progress": True}


def check_text(text: str) -> None:
    require(not any("\ud800" <= char <= "\udfff" for char in text), "the prompt is not UTF-8 text")


def system_turns(text: str | None) -> Chat:
    check_text(text or "")
    return [{"role": "system", "content": text}] if text else []


def _model_and_question(arguments: list[str]) -> tuple[str | None, str]:
    *before, question = arguments
    is_model = len(before) == 1 and (os.path.exists(before[0]) or "/" in before[0] or ":" in before[0])
    require(not before or is_model, "give the prompt as one argument, in quotes, and the model before it or with -m")
    is_model_alone = not before and question.endswith(".gguf") and os.path.isfile(question)
    require(not is_model_alone, "give a prompt after the model, or - to read it from standard input")
    return next(iter(before), None), question


def _read_input() -> str:
    if not sys.stdin.isatty() and not select.select([sys.stdin], [], [], _QUIET_INPUT_SECONDS)[0]:
        terminal.note("Waiting for standard input to end. If there is none, add < /dev/null.")
    data = sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)
    require(len(data) <= _MAX_INPUT_BYTES, f"standard input is over {_MAX_INPUT_BYTES >> 20} MiB")
    return decode(data, "standard input")


def _prompt(question: str) -> str:
    """Return the question, after any text that was piped in."""
    if question == "-":
        return _read_input()
    piped = "" if sys.stdin.isatty() else _read_input().rstrip()
    return "\n\n".join(filter(None, (piped, question)))


@options.with_flags(GenerationFlags)
def generate(
    arguments: Annotated[
        list[str],
        Argument(metavar="[MODEL] PROMPT", help="What to say, after any text that is piped in. - is that text alone."),
    ],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Stream one answer. Without --address it starts a drafter and a verifier, and stops them afterwards."""
    source, question = _model_and_question(arguments)
    flags["model"] = options.one_model(source, flags["model"])
    settings = GenerationFlags(**flags)
    fields = settings.fields(max_tokens)
    prompt = _prompt(question)
    require(prompt, "the prompt is empty")
    check_text(prompt)
    system = system_turns(settings.system)
    asked = [*system, {"role": "user", "content": prompt}] if system else prompt
    with settings.open(settings.draft_model, settings.plan) as client:
        from draftwire import Completion

        pieces = terminal.show_progress(client.stream(asked, **fields))
        answer = Completion.join(list(pieces if as_json else terminal.print_pieces(pieces)))
    if as_json:
        fields = {name: getattr(answer, name) for name in ("text", "token_ids", "finish_reason", "seed")}
        fields |= {"reasoning": answer.reasoning} if answer.reasoning else {}
        counts = {
            "speculation": answer.speculation.summary(),
            "usage": asdict(answer.usage),
            "timings": asdict(answer.timings),
        }
        ahead = {fate: getattr(answer.speculation, f"lookahead_{fate}") for fate in ("drafted", "reused", "discarded")}
        print(json.dumps(fields | counts | {"lookahead": ahead}))
    else:
        terminal.note(terminal.summary(answer, bool(settings.temperature)))
