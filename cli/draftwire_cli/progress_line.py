"""Draws the progress of downloads and loads as one line on a terminal. Only one process of a command draws it."""

import contextlib
import os
import threading

from draftwire.progress import TaskProgress
from draftwire.serving.logs import ERASE_LINE, printable

_BAR_CELLS = 20

_lock = threading.Lock()
_tasks: dict[str, float] = {}
_is_drawn = False


def show(progress: TaskProgress) -> None:
    """Take a report, and draw the oldest task that has not ended."""
    with _lock:
        if progress.fraction is None:
            _tasks.pop(progress.label, None)
        else:
            _tasks[progress.label] = progress.fraction
        _draw(_line(*next(iter(_tasks.items()))) if _tasks and os.isatty(2) else "")


def clear() -> None:
    """Erase the line, before something else is printed. A task that goes on draws it again below that."""
    with _lock:
        _tasks.clear()
        _draw("")


def _line(label: str, fraction: float) -> str:
    bar = f" [{'#' * int(fraction * _BAR_CELLS):{_BAR_CELLS}}] {fraction:4.0%}"
    room = max((os.get_terminal_size(2).columns or 80) - len(bar) - 1, 0)
    return printable(label)[:room] + bar


def _draw(line: str) -> None:
    global _is_drawn
    if line or _is_drawn:
        with contextlib.suppress(OSError):
            os.write(2, f"{ERASE_LINE}{line}".encode(errors="replace"))
    _is_drawn = bool(line)
