"""Prints answers for `generate` and `chat`."""

import contextlib
import datetime
import itertools
import math
import re
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.console import Console
from rich.progress import BarColumn, Progress
from rich.segment import Segment, Segments
from rich.style import Style

from draftwire.serving.logs import printable
from draftwire_cli import progress_line

if TYPE_CHECKING:
    from draftwire import Completion

_OUT, _ERR = Console(), Console(stderr=True)
_MIN_BAR_MILLISECONDS = 1000
_TAB_CELLS = 8


def _write(console: Console, text: str, style: str = "none") -> None:
    """Print text as it is to a pipe, or in a style and without control characters to a terminal."""
    text = printable(text, keep="\n") if console.is_terminal else text
    console.print(Segments([Segment(text, Style.parse(style))]), crop=False)


def note(text: str) -> None:
    progress_line.clear()
    _WordWrapper(_ERR).write(f"{text}\n", "dim")


class _WordWrapper:
    """Prints streamed text, and on a terminal starts a new line before a word that would not fit."""

    def __init__(self, console: Console) -> None:
        self._console, self._column = console, 0
        self._word: list[tuple[str, str]] = []  # each part with its style; it waits until its end has come
        self._output: list[tuple[str, str]] = []

    def write(self, text: str, style: str = "none") -> None:
        if not self._console.is_terminal:
            _write(self._console, text)
            return
        for part in re.findall(r"\s|\S+", text):
            if part.isspace():
                self._end_word()
                self._add_space(part, style)
                continue
            self._word.append((part, style))
            is_unspaced_script = cell_len(part) > len(part)
            if is_unspaced_script or self._word_cells >= self._console.width:
                self._end_word()
        self._print()

    @property
    def _word_cells(self) -> int:
        return sum(cell_len(part) for part, _ in self._word)

    def _add_space(self, space: str, style: str) -> None:
        if space == "\n" or self._column >= self._console.width:
            space, self._column = "\n", 0
        else:
            self._column += _TAB_CELLS - self._column % _TAB_CELLS if space == "\t" else 1
        self._output.append((space, style))

    def flush(self) -> None:
        self._end_word()
        self._print()

    def _print(self) -> None:
        for style, parts in itertools.groupby(self._output, lambda part: part[1]):
            _write(self._console, "".join(text for text, _ in parts), style)
        self._output.clear()

    def _end_word(self) -> None:
        width = self._console.width
        if self._column + self._word_cells > width > self._word_cells > 0:
            self._add_space("\n", "none")
        self._output += self._word
        self._column += self._word_cells
        if self._column > width:  # the terminal has broken a long word
            self._column %= width
        self._word.clear()


def show_progress(pieces: "Iterable[Completion]") -> "Iterator[Completion]":
    """Show a bar on a terminal while a long prompt is read, and yield the pieces that follow."""
    columns = ("Reading", BarColumn(None), "{task.description}")
    bar = Progress(*columns, console=_ERR, transient=True, expand=True, redirect_stdout=False)
    task = bar.add_task("")
    with contextlib.ExitStack() as shown:
        for piece in pieces:
            if (read := piece.prompt_progress) is None:
                shown.close()
                yield piece
                continue
            left = datetime.timedelta(seconds=math.ceil(read.time_left_ms / 1000))
            counts = f"{read.processed:,} of {read.total:,} tokens, {read.cache:,} reused, {left} left"
            bar.update(task, completed=read.processed, total=read.total, description=counts)
            if _ERR.is_terminal and read.time_left_ms >= _MIN_BAR_MILLISECONDS and not bar.live.is_started:
                shown.enter_context(bar)


def print_pieces(pieces: "Iterable[Completion]") -> "Iterator[Completion]":
    """Print and yield each piece. Accepted drafts are green, and reasoning goes dim to standard error."""
    thinking, reasoning, answer = False, _WordWrapper(_ERR), _WordWrapper(_OUT)
    try:
        for piece in pieces:
            reasoning.write(piece.reasoning[: piece.accepted_reasoning_chars], "dim green")
            reasoning.write(piece.reasoning[piece.accepted_reasoning_chars :], "dim")
            thinking = thinking or bool(piece.reasoning)
            if thinking and piece.text:
                thinking = False
                reasoning.write("\n\n")
            answer.write(piece.text[: piece.accepted_chars], "green")
            answer.write(piece.text[piece.accepted_chars :])
            yield piece
    finally:
        reasoning.flush()
        answer.flush()
    _write(_OUT, "\n")


def summary(answer: "Completion", sampled: bool) -> str:
    counts, timings, tokens = answer.speculation, answer.timings, len(answer.token_ids)
    cut = " (cut off at the limit)" if answer.finish_reason == "length" else ""
    parts = [f"{tokens} tokens{cut}, the first after {timings.first_token_seconds:.2f} s"]
    if tokens > 1 and timings.decode_seconds:
        parts.append(f"{(tokens - 1) / timings.decode_seconds:.1f} tokens/s")
    if counts.rounds:
        parts.append(f"accepted length {counts.accepted_length:.2f} ({counts.accepted} of {counts.drafted} drafts)")
    else:
        parts.append("no drafts verified")
    if timings.handoff_rounds:
        parts.append(f"handoff {1000 * timings.handoff_seconds / timings.handoff_rounds:.2f} ms a round")
    return " | ".join([*parts, f"seed {answer.seed}"] if sampled else parts)
