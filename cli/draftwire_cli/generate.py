"""The `draftwire generate` and `draftwire chat` commands."""

import contextlib
import json
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from draftwire.errors import DraftwireError, require
from draftwire.inputs.textfile import decode
from draftwire.sampling import Sampling
from draftwire.serving.logs import printable
from draftwire_cli import options, terminal
from draftwire_cli.connection import Connection

if TYPE_CHECKING:
    from draftwire import Client

Chat = list[dict[str, str]]

_HELP = "Ctrl-C stops an answer, /clear starts afresh, /retry answers again, and Ctrl-D or /exit leaves."


@dataclass(frozen=True, kw_only=True)
class GenerationFlags(Connection):
    """The flags that the two commands share."""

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


def _check_text(text: str) -> None:
    require(not any("\ud800" <= char <= "\udfff" for char in text), "the prompt is not UTF-8 text")


@options.with_flags(GenerationFlags)
def generate(
    prompt: Annotated[
        str, Argument(help="What to say. It goes through the model's chat template; - reads standard input.")
    ],
    max_tokens: Annotated[int, Option(min=1, help="The most tokens to generate.")] = 256,
    as_json: options.Json = False,
    **flags: Any,
) -> None:
    """Stream one answer. Without --address it starts a drafter and a verifier, and stops them afterwards."""
    settings = GenerationFlags(**flags)
    fields = settings.fields(max_tokens)
    prompt = decode(sys.stdin.buffer.read(), "standard input") if prompt == "-" else prompt
    require(prompt, "the prompt is empty")
    _check_text(prompt)
    with settings.open(settings.draft_model, settings.plan) as client:
        from draftwire import Completion

        pieces = terminal.show_progress(client.stream(prompt, **fields))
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


@options.with_flags(GenerationFlags)
def chat(
    source: options.Source = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="The most tokens in an answer.", show_default="what the context holds")
    ] = None,
    **flags: Any,
) -> None:
    """Talk to a model. Accepted drafts are green. Without --address it runs a drafter and a verifier meanwhile."""
    require(source is None or flags["model"] in (None, source), "give the model once: as MODEL or with --model")
    flags["model"] = source or flags["model"]
    settings = GenerationFlags(**flags)
    fields = settings.fields(max_tokens)
    _check_text(system or "")
    system_turns = [{"role": "system", "content": system}] if system else []
    with settings.open(settings.draft_model, settings.plan) as client:
        model = client.info().target.model
        if sys.stdin.isatty():
            _enable_line_editing()
            terminal.note(f"This is {model}. {_HELP}")
        turns: Chat = []
        while (line := _read_line()) not in (None, "/exit", "/quit"):
            if line == "/clear":
                turns = []
            elif line == "/help" or (line == "/retry" and not turns):
                terminal.note(_HELP)
            elif line:
                asked = turns[:-1] if line == "/retry" else [*turns, {"role": "user", "content": line}]
                try:
                    _check_text(line)
                    turns = _answer_turn(client, system_turns, asked, fields) or turns
                except DraftwireError as error:
                    if not sys.stdin.isatty():
                        raise  # later lines were written to follow this answer
                    print(f"error: {printable(error.message)}", file=sys.stderr)
                    terminal.note("That turn is left out. The up arrow brings it back, and /clear starts afresh.")


def _enable_line_editing() -> None:
    with contextlib.suppress(ImportError):  # some builds of Python lack it
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # so that a paste of many lines is one turn


def _read_line() -> str | None:
    """Read a line, or return None at the end of the input. At a terminal, Ctrl-C drops what has been typed."""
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


def _answer_turn(client: "Client", system_turns: Chat, turns: Chat, fields: dict[str, Any]) -> Chat | None:
    """Return the turns with an answer, or None if no text came. The earliest are dropped if the context is full."""
    while True:
        try:
            text = _stream_answer(client, [*system_turns, *turns], fields)
            return [*turns, {"role": "assistant", "content": text}] if text else None
        except DraftwireError as error:
            if len(turns) == 1 or "maximum context length" not in error.message:
                raise
        turns = turns[2:]
        terminal.note("The context is full, so the earliest turn is forgotten.")


def _stream_answer(client: "Client", messages: Chat, fields: dict[str, Any]) -> str:
    """Print an answer as it comes, and return its text, or as much as had come when Ctrl-C stopped it."""
    from draftwire import Completion

    pieces: list[Completion] = []
    try:
        with contextlib.closing(client.stream(messages, **fields)) as stream:
            pieces.extend(terminal.print_pieces(terminal.show_progress(stream)))
    except KeyboardInterrupt:
        print()
        terminal.note(f"stopped after {sum(len(piece.token_ids) for piece in pieces)} tokens")
    else:
        terminal.note(terminal.summary(Completion.join(pieces), bool(fields["temperature"])))
    return "".join(piece.text for piece in pieces)
