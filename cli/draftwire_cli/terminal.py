"""An answer as `generate` and `chat` show it."""

import os
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, TextIO

from draftwire.serving.logs import printable

if TYPE_CHECKING:
    from draftwire import Completion

_GREEN, _DIM = "32", "2"


def _write(stream: TextIO, text: str, style: str = "") -> None:
    """A terminal gets colour and no control characters; a pipe gets the text as it is."""
    if text and stream.isatty():
        text = printable(text, keep="\n")
        if style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[{style}m{text}\x1b[0m"
    print(text, end="", file=stream, flush=True)


def note(text: str) -> None:
    _write(sys.stderr, f"{text}\n", _DIM)


def shown(pieces: "Iterable[Completion]") -> "Iterator[Completion]":
    """Prints each piece as it passes, with accepted drafts in green. Reasoning goes dim to standard error."""
    thinking = False
    for piece in pieces:
        _write(sys.stderr, piece.reasoning[: piece.accepted_reasoning_chars], f"{_DIM};{_GREEN}")
        _write(sys.stderr, piece.reasoning[piece.accepted_reasoning_chars :], _DIM)
        thinking = thinking or bool(piece.reasoning)
        if thinking and piece.text:
            thinking = False
            _write(sys.stderr, "\n\n")
        _write(sys.stdout, piece.text[: piece.accepted_chars], _GREEN)
        _write(sys.stdout, piece.text[piece.accepted_chars :])
        yield piece
    print(flush=True)


def summary(answer: "Completion", sampled: bool) -> str:
    counts, timings, tokens = answer.speculation, answer.timings, len(answer.token_ids)
    cut = " (cut off at the limit)" if answer.finish_reason == "length" else ""
    parts = [f"{tokens} tokens{cut}, the first after {timings.first_token_seconds:.2f} s"]
    if tokens > 1 and timings.decode_seconds:
        parts.append(f"{(tokens - 1) / timings.decode_seconds:.1f} tokens/s")
    if counts.rounds:
        parts.append(f"accepted length {counts.accepted_length:.2f} ({counts.accepted} of {counts.drafted} drafts)")
        parts.append(f"handoff {1000 * timings.handoff_seconds / counts.rounds:.2f} ms a round")
    else:
        parts.append("no drafts verified")
    return " | ".join([*parts, f"seed {answer.seed}"] if sampled else parts)
