"""Gives each request an id and one line in the log, which never quotes what the client sent."""

import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

log = logging.getLogger("draftwire_verifier.requests")

ID_HEADER = "x-request-id"


@dataclass
class RequestLog:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    caller: str = ""
    arrived: float = field(default_factory=time.perf_counter)
    fields: dict[str, object] = field(default_factory=dict)


@contextmanager
def log_request() -> Iterator[RequestLog]:
    record = RequestLog()
    try:
        yield record
    finally:
        seconds = round(time.perf_counter() - record.arrived, 3)
        log.info("request", extra={"fields": {"id": record.id, **record.fields, "seconds": seconds}})
