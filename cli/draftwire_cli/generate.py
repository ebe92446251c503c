"""`draftwire generate`."""

import contextlib
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from draftwire import Client, Completion, Sampling
from draftwire.errors import require
from draftwire.serving.logs import printable
from draftwire_cli import options as o


def generate(
    prompt: Annotated[
        str, Argument(help="What to say. It goes through the model's chat template; - reads standard input.")
    ],
    model: Annotated[str | None, Option(help="The target: a Hub name or a folder.", show_default=o.TARGET)] = None,
    draft_model: o.DraftModel = None,
    plan: o.PlanOption = None,
    address: Annotated[str | None, Option(help="HOST:PORT of running verifiers, instead of starting a pair.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_k: Annotated[int, Option(help="Sample from this many best tokens; 0 is all.")] = 0,
    top_p: Annotated[float, Option(help="Sample from the best tokens with this much probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes a sampled answer repeatable.", show_default="random")] = None,
    as_json: o.Json = False,
    max_draft_tokens: o.MaxDraftTokens = None,
    fixed_depth: o.FixedDepth = False,
    token_file: o.TokenFile = None,
    tls: o.UseTLS = False,
    tls_ca: o.CA = None,
    tls_cert: o.Cert = None,
    tls_key: o.Key = None,
) -> None:
    """Stream one answer. Without --address it starts a drafter and a verifier, and stops them afterwards."""
    require(
        sum(each is not None for each in (draft_model, plan, address)) <= 1,
        "give one of --draft-model, --plan and --address",
    )
    require(not (address and (model or fixed_depth)), "--model and --fixed-depth belong to the server at --address")
    Sampling(temperature, top_k, top_p, seed=seed or 0).check()
    prompt = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape") if prompt == "-" else prompt
    require(prompt, "the prompt is empty")
    require(not any("\ud800" <= char <= "\udfff" for char in prompt), "the prompt is not UTF-8 text")
    with (
        Client(address, token=o.token(token_file, "DRAFTWIRE_TOKEN"), tls=o.tls(tls_ca, tls_cert, tls_key, tls))
        if address is not None
        else _local(model or o.TARGET, draft_model, plan, max_draft_tokens, fixed_depth)
    ) as client:
        pieces = client.stream(
            prompt,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            max_draft_tokens=max_draft_tokens,
        )
        answer = Completion.join(list(pieces if as_json else _shown(pieces)))
    if as_json:
        fields = {name: getattr(answer, name) for name in ("text", "token_ids", "finish_reason", "seed")}
        counts = {
            "speculation": answer.speculation.summary(),
            "usage": asdict(answer.usage),
            "timings": asdict(answer.timings),
        }
        ahead = {fate: getattr(answer.speculation, f"lookahead_{fate}") for fate in ("drafted", "reused", "discarded")}
        print(json.dumps(fields | counts | {"lookahead": ahead}))
    else:
        Console(stderr=True, highlight=False, soft_wrap=True).print(_summary(answer, bool(temperature)), style="dim")


def _local(
    model: str, draft_model: str | None, plan: str | None, max_draft_tokens: int | None, fixed_depth: bool
) -> contextlib.AbstractContextManager[Client]:
    from draftwire_cli.pair import admit, private_pair

    draft_model = None if plan or max_draft_tokens == 0 else draft_model or o.DRAFTER
    admit(model, draft_model=draft_model, plan=plan)
    flags = {"model": model, "plan": plan, "max_draft_tokens": max_draft_tokens, "fixed_depth": fixed_depth}
    return private_pair(flags, {"model": draft_model} if draft_model else None)


def _shown(pieces: Iterable[Completion]) -> Iterator[Completion]:
    """A terminal gets accepted drafts in green and no control characters; a pipe gets the text as it is."""
    console = Console()
    colour = sys.stdout.isatty() and console.color_system and not console.no_color
    for piece in pieces:
        accepted, own = piece.text[: piece.accepted_chars], piece.text[piece.accepted_chars :]
        if sys.stdout.isatty():
            accepted, own = printable(accepted, keep="\n"), printable(own, keep="\n")
        print(f"\x1b[32m{accepted}\x1b[0m" if colour and accepted else accepted, own, sep="", end="", flush=True)
        yield piece
    print(flush=True)


def _summary(answer: Completion, sampled: bool) -> str:
    counts, timings, tokens = answer.speculation, answer.timings, len(answer.token_ids)
    parts = [f"{tokens} tokens, the first after {timings.first_token_seconds:.2f} s"]
    if tokens > 1:
        parts.append(f"{(tokens - 1) / timings.decode_seconds:.1f} tokens/s")
    if counts.rounds:
        parts.append(f"accepted length {counts.accepted_length:.2f} ({counts.accepted} of {counts.drafted} drafts)")
        parts.append(f"handoff {1000 * timings.handoff_seconds / counts.rounds:.2f} ms a round")
    else:
        parts.append("no drafts verified")
    return " | ".join([*parts, f"seed {answer.seed}"] if sampled else parts)
