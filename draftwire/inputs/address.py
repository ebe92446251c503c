"""Parses HOST:PORT."""

import re
from typing import NamedTuple

from draftwire.errors import DraftwireError

_FORM = re.compile(
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%\w+)?)\]|(?P<name>[\w-]{1,63}(?:\.[\w-]{1,63})*\.?)):(?P<port>\d{1,5})", re.ASCII
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = _FORM.fullmatch(text.strip())
        if not match or int(match["port"]) > 65535:
            raise DraftwireError(f"{text!r} is not an address; write HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051")
        return cls(match["v6"] or match["name"], int(match["port"]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
