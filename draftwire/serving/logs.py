"""Writes logs as text or JSON, one line for each record whatever it quotes. Logging never blocks."""

import json
import logging
import queue
import re
import threading
from datetime import UTC, datetime

ERASE_LINE = "\r\x1b[K"
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")
_MAX_WAITING_LINES = 4096
_FLUSH_SECONDS = 1.0


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters that could forge a log line or control a terminal."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else ascii(match[0])[1:-1], text)


class _Formatter(logging.Formatter):
    def __init__(self, service: str, as_json: bool) -> None:
        super().__init__()
        self._service, self._as_json = service, as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level, message = record.levelname.lower(), record.getMessage()
        fields = getattr(record, "fields", {})
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._as_json:
            entry = {"time": when, "level": level, "service": self._service, "message": message, **fields}
            return json.dumps(entry | ({"traceback": trace} if trace else {}), default=str)
        pairs = "".join(f" {name}={json.dumps(value, default=str)}" for name, value in fields.items())
        lines = [f"{when} {level} {self._service}: {message}{pairs}", *(f"    {line}" for line in trace.splitlines())]
        return "\n".join(map(printable, lines))


class _QueuedHandler(logging.Handler):
    """Has a thread write lines to standard error. If nobody reads them, it drops those that no longer fit."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: queue.Queue[str] = queue.Queue(_MAX_WAITING_LINES)
        self.num_dropped = 0

    def start(self) -> None:
        threading.Thread(target=self._write_lines, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        self.write(self.format(record))

    def write(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self.num_dropped += 1

    def _write_lines(self) -> None:
        while True:
            line = self._lines.get()
            try:  # not through sys.stderr, whose lock other threads would then wait for
                with open(2, "w", errors="backslashreplace", closefd=False) as stream:
                    stream.write(f"{ERASE_LINE * stream.isatty()}{line}\n")  # a progress bar may be on that line
            except OSError:
                self.num_dropped += 1
            self._lines.task_done()

    def flush(self) -> None:
        """Wait a moment for the lines that are queued."""
        with self._lines.all_tasks_done:
            self._lines.all_tasks_done.wait_for(lambda: not self._lines.unfinished_tasks, _FLUSH_SECONDS)


handler = _QueuedHandler()


def configure_logs(service: str, log_format: str = "text", level: str = "info") -> None:
    if handler.formatter is None:
        handler.start()
    handler.setFormatter(_Formatter(service, log_format == "json"))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    for package in ("draftwire", "draftwire_cli", "draftwire_drafter", "draftwire_verifier"):
        logging.getLogger(package).setLevel(level.upper())
