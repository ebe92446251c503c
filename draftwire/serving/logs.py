"""Writes logs as text or JSON, one line for each record whatever it quotes."""

import json
import logging
import re
from datetime import UTC, datetime

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029]")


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


def configure_logs(service: str, log_format: str = "text", level: str = "info") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(service, log_format == "json"))
    logging.basicConfig(level=logging.ERROR, handlers=[handler], force=True)
    for package in ("draftwire", "draftwire_cli", "draftwire_drafter", "draftwire_verifier"):
        logging.getLogger(package).setLevel(level.upper())
