"""`draftwire generate` and `draftwire chat`."""

import contextlib
import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import decode
from draftwire.serving.logs import printable
from draftwire_cli import options as o
from draftwire_cli import terminal
from draftwire_cli.connection import Connection

if TYPE_CHECKING:
    from draftwire import Client

TopK = Annotated[int, Option(help="Sample from this many best tokens; 0 is all.")]
TopP = Annotated[float, Option(help="Sample from the best tokens with this much probability.")]
Seed = Annotated[int | None, Option(help="Makes a sampled answer repeatable.", show_default="random")]

_HELP = "Ctrl-C stops an answer, /clear starts afresh, /retry answers again, and Ctrl-D or /exit leaves."


def _sampling(temperature: float, top_k: int, top_p: float, seed: int | None) -> dict[str, Any]:
    from draftwire.sampling import Sampling

    Sampling(temperature, top_k, top_p, seed=seed or 0).check()
    return {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}


def _check_text(text: str) -> None:
    require(not any("\ud800" <= char <= "\udfff" for char in text), "the prompt is not UTF-8 text")


@o.with_flags(Connection)
def generate(
    prompt: Annotated[
        str, Argument(help="What to say. It goes through the model's chat template; - reads standard input.")
    ],
    draft_model: o.DraftModel = None,
    plan: o.PlanOption = None,
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    temperature: o.Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    as_json: o.Json = False,
    **flags: Any,
) -> None:
    """Stream one answer. Without --address it starts a drafter and a verifier, and stops them afterwards."""
    connection, sampling = Connection(**flags), _sampling(temperature, top_k, top_p, seed)
    prompt = decode(sys.stdin.buffer.read(), "standard input") if prompt == "-" else prompt
    require(prompt, "the prompt is empty")
    _check_text(prompt)
    with connection.open(draft_model, plan) as client:
        from draftwire import Completion

        pieces = client.stream(prompt, max_tokens=max_tokens, max_draft_tokens=connection.max_draft_tokens, **sampling)
        answer = Completion.join(list(pieces if as_json else terminal.shown(pieces)))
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
        terminal.note(terminal.summary(answer, bool(temperature)))


@o.with_flags(Connection)
def chat(
    source: o.Source = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    draft_model: o.DraftModel = None,
    plan: o.PlanOption = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in an answer.", show_default="what the context holds")
    ] = None,
    temperature: o.Temperature = 0.0,
    top_k: TopK = 0,
    top_p: TopP = 1.0,
    seed: Seed = None,
    **flags: Any,
) -> None:
    """Talk to a model. Accepted drafts are green. Without --address it runs a drafter and a verifier meanwhile."""
    connection, options = Connection(**flags), _sampling(temperature, top_k, top_p, seed)
    require(source is None or connection.model in (None, source), "give the model once: as MODEL or with --model")
    connection = replace(connection, model=source or connection.model)
    options |= {"max_tokens": max_tokens, "max_draft_tokens": connection.max_draft_tokens}
    _check_text(system or "")
    opening = [{"role": "system", "content": system}] if system else []
    with connection.open(draft_model, plan) as client:
        model = client.info().target.model
        if sys.stdin.isatty():
            _edit_lines()
            terminal.note(f"This is {model}. {_HELP}")
        turns: list[dict[str, str]] = []
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            if line == "/clear":
                turns = []
            elif line == "/help" or (line == "/retry" and not turns):
                terminal.note(_HELP)
            elif line:
                asked = turns[:-1] if line == "/retry" else [*turns, {"role": "user", "content": line}]
                try:
                    _check_text(line)
                    if text := _answer(client, [*opening, *asked], options):
                        turns = [*asked, {"role": "assistant", "content": text}]
                except DraftwireError as error:
                    if not sys.stdin.isatty():
                        raise  # later lines were written to follow this answer
                    print(f"error: {printable(error.message)}", file=sys.stderr)
                    terminal.note("That turn is left out. The up arrow brings it back, and /clear starts afresh.")


def _edit_lines() -> None:
    with contextlib.suppress(ImportError):  # some builds of Python lack it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that a paste of many lines is one turn


def _read_line() -> str | None:
    """None at the end of the input. At a terminal, Ctrl-C drops what has been typed."""
    if not sys.stdin.isatty():
        line = sys.stdin.buffer.readline()
        return decode(line, "standard input").strip() if line else None
    try:
        return input("\n> ").strip()
    except KeyboardInterrupt:
        terminal.note("\nCtrl-D or /exit leaves.")
        return ""
    except EOFError:
        print()
        return None


def _answer(client: "Client", messages: list[dict[str, str]], options: dict[str, Any]) -> str:
    """The text, or as much as had come when Ctrl-C stopped it."""
    from draftwire import Completion

    pieces: list[Completion] = []
    try:
        with contextlib.closing(client.stream(messages, **options)) as stream:
            pieces.extend(terminal.shown(stream))
    except KeyboardInterrupt:
        print()
        terminal.note(f"stopped after {sum(len(piece.token_ids) for piece in pieces)} tokens")
    else:
        terminal.note(terminal.summary(Completion.join(pieces), bool(options["temperature"])))
    return "".join(piece.text for piece in pieces)
