"""Decides which web pages may call a service."""

import re
from collections.abc import Mapping, Sequence

from draftwire.errors import Code, require

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[^/*?#@\s]+")
_PRIVATE_HOST = re.compile(r"(?:[\w-]+|[\w.-]+\.(?:localhost|local|internal)|[\d.]+|\[[\da-f:.]+\])(?::\d+)?")
"""An IP address, or a name that public DNS does not have."""


def _normalise(text: str) -> str:
    origin = text.strip().lower().removesuffix("/")
    require(_ORIGIN.fullmatch(origin), f"{text!r} is not an origin; write it as https://example.com:8443, or *")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


class Origins:
    def __init__(self, allowed: Sequence[str], has_keys: bool) -> None:
        self.allowed = [_normalise(each) for entry in allowed for each in entry.split(",")]
        self._has_keys = has_keys

    def check(self, headers: Mapping[str, str]) -> None:
        """Raise PERMISSION_DENIED if the request comes from a page that is neither allowed nor the server's own."""
        origin = headers.get("origin")
        if origin is None or "*" in self.allowed or origin in self.allowed:
            return
        scheme, _, place = origin.lower().partition("://")
        # A proxy may change Host. Another origin cannot add the chat page's header, since we refuse its preflight.
        is_own = place == headers.get("host", "").lower() or headers.get("x-requested-with") == "draftwire"
        # Anyone can point a public name at this server, but that gets them neither a key nor a certificate.
        may_be_rebound = scheme != "https" and not self._has_keys and not _PRIVATE_HOST.fullmatch(place)
        message = f"pages from {origin[:200]!r} may not call this server; --cors-origin allows an origin"
        require(is_own and not may_be_rebound, message, Code.PERMISSION_DENIED, field="Origin")
