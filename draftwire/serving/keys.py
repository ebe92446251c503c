"""Parses a service's keys, and finds who a token belongs to."""

import hashlib
import re
from typing import NamedTuple

from draftwire.channels import check_token
from draftwire.errors import DraftwireError, require

MAX_KEYS = 10_000
_NAME = re.compile(r"\w[\w.@+-]{0,63}")
_METRICS_ONLY = "metrics-only"
_COMMENT = re.compile(r"^\s*#.*|\s#(\s.*)?$")


class Caller(NamedTuple):
    name: str = ""  # is empty on a service with one token, or with none
    reads_only_metrics: bool = False


def _digest(token: str) -> bytes:
    """Hash a token, so that the time of a look-up says nothing about the real ones."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Keys:
    """One token, or lines of NAME TOKEN. A name may have several tokens. No error quotes the text."""

    def __init__(self, text: str, source: str) -> None:
        is_one_token = len(text.split()) == 1  # which may start with #
        lines = [(line if is_one_token else _COMMENT.sub("", line)).split() for line in text.split("\n")]
        entries = {number: words for number, words in enumerate(lines, start=1) if words}
        require(entries, f"{source} is empty; give it a token, or lines of NAME TOKEN")
        require(len(entries) <= MAX_KEYS, f"{source} has over {MAX_KEYS} keys")
        self._callers: dict[bytes, Caller] = {}
        for number, words in entries.items():
            try:
                self._add(words, is_alone=len(entries) == 1)
            except DraftwireError as error:
                raise DraftwireError(f"{source}:{number}: {error.message}") from None

    def _add(self, words: list[str], is_alone: bool) -> None:
        if is_alone and len(words) == 1:
            token, caller = words[0], Caller()
        else:
            form = f"write NAME TOKEN, or NAME TOKEN {_METRICS_ONLY}"
            require(len(words) >= 2 and words[2:] in ([], [_METRICS_ONLY]), form)
            require(words[1] != _METRICS_ONLY, form)
            require(_NAME.fullmatch(words[0]), "a name has up to 64 letters, digits and the characters . _ @ + -")
            token, caller = words[1], Caller(words[0], reads_only_metrics=len(words) == 3)
            require(token[0] not in "\"'", "write the token without quotes")
        check_token(token)
        require(self._callers.setdefault(_digest(token), caller) == caller, "an earlier line has the same token")

    def find(self, token: str) -> Caller | None:
        return self._callers.get(_digest(token))

    @property
    def names(self) -> set[str]:
        """The callers who may use the model."""
        return {caller.name for caller in self._callers.values() if not caller.reads_only_metrics}
