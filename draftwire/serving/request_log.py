"""Gives each request an id and one line in the log, which never quotes a prompt or a key."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from draftwire.errors import ContextError, DraftwireError

log = logging.getLogger("draftwire.requests")

ID_HEADER = "x-request-id"
_ID = re.compile(r"[\w.:/=+@-]{1,128}", re.ASCII)
_FIELD = re.compile(r"[\w.\[\]]{0,64}", re.ASCII)


def as_request_id(text: str) -> str:
    """Return a client's id if it is fit for a header and a log, and otherwise nothing."""
    return text if _ID.fullmatch(text) else ""


@dataclass
class RequestLog:
    route: str
    given_id: str = ""
    unique_id: str = field(default_factory=lambda: uuid.uuid4().hex)  # since clients may repeat theirs
    caller: str = ""
    arrived: float = field(default_factory=time.perf_counter)
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def id(self) -> str:
        return as_request_id(self.given_id) or self.unique_id

    def note_error(self, error: DraftwireError) -> None:
        """Record an error's code and field. Its message may quote the client, so it is left out."""
        self.fields["code"] = error.code.name.lower()
        if isinstance(error, ContextError):
            self.fields |= {"code": "context_length_exceeded", "prompt_tokens": error.tokens}
        if (name := _FIELD.match(error.field)) and name[0]:
            self.fields["field"] = name[0]

    def write(self) -> None:
        caller = {"caller": self.caller} if self.caller else {}
        seconds = round(time.perf_counter() - self.arrived, 3)
        fields = {"id": self.id, **caller, "route": self.route, **self.fields, "seconds": seconds}
        log.info("request", extra={"fields": fields})
