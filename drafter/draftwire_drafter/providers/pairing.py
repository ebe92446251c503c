"""Compares a draft model's tokenizer with a target's, and keeps the targets' tokenizers. It imports no torch.

A row names each of the model's tokens by the target's id for it, so that both add the same noise to it. A token that
the target lacks has an id from `UNMATCHED` up, which no target accepts.
"""

import json
import logging
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from tokenizers import Tokenizer

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.sources.files import ModelFiles
from draftwire.sources.tokenizer import tokenizer_fingerprint
from draftwire_drafter.providers.translation import UNMATCHED, Translator

log = logging.getLogger(__name__)

MAX_TOKENIZERS = 8  # none is ever forgotten, since rows may rest on it


class Pairing(Enum):
    SAME = "the tokenizers are the same"
    NEAR = "the tokenizers differ only in added tokens, so ids pass as they are"
    TEXT = "the tokenizers differ, so drafts go through text"


@dataclass(frozen=True, eq=False)
class TokenMap:
    pairing: Pairing
    ids: Sequence[int] = ()  # the target's id for each of the model's own; empty if they are the same
    translator: Translator | None = None


def _differ_only_in_added_tokens(own: Tokenizer, target: Tokenizer) -> bool:
    """Compare two tokenizers. Converters differ in the added <...> tokens, and in the merges of SentencePiece."""
    added = {*own.get_added_tokens_decoder(), *target.get_added_tokens_decoder()}
    for index in range(max(own.get_vocab_size(), target.get_vocab_size())):
        ours, theirs = own.id_to_token(index) or "<>", target.id_to_token(index) or "<>"
        if ours != theirs and index not in added and not ours[0] + ours[-1] == theirs[0] + theirs[-1] == "<>":
            return False
    first, second = (json.loads(each.to_str())["model"] for each in (own, target))
    return bool(first.get("byte_fallback") or first.get("merges") == second.get("merges"))


def map_tokens(own: Tokenizer, target: Tokenizer) -> TokenMap:
    if not _differ_only_in_added_tokens(own, target):
        translator = Translator(own, target)
        return TokenMap(Pairing.TEXT, translator.ids, translator)
    theirs, ours = target.get_vocab(), own.get_vocab()
    ids = list(range(UNMATCHED, UNMATCHED + max(ours.values()) + 1))
    for token, index in ours.items():
        ids[index] = theirs.get(token, ids[index])
    return TokenMap(Pairing.NEAR, ids)


def stored_tokenizer(files: ModelFiles) -> Tokenizer:
    """Return the tokenizer as stored. Unlike `files.tokenizer`, this does not import transformers."""
    return Tokenizer.from_str(files.tokenizer_json())


class TargetTokenizers:
    """The token maps of the known targets, by fingerprint. Building one takes seconds, off the drafting thread."""

    def __init__(self, files: ModelFiles, expected: str | ModelFiles | None = None) -> None:
        """Start with the model's own tokenizer. `expected` is opened when a target with an unknown one connects."""
        self._files, self._expected = files, expected
        self._lock = threading.RLock()
        self._known: dict[str, TokenMap | str] = {files.tokenizer_fingerprint: TokenMap(Pairing.SAME)}  # or why not

    def find(self, fingerprint: str) -> TokenMap | None:
        """Return a target's token map, or None if its tokenizer is unknown. Raise if it cannot be mapped."""
        if fingerprint not in self._known:
            with self._lock:
                self._learn_expected()
        if isinstance(found := self._known.get(fingerprint), str):
            raise DraftwireError(found, Code.FAILED_PRECONDITION)
        return found

    def is_unknown(self, fingerprint: str) -> bool:
        """Return without blocking whether a tokenizer must be uploaded. Raise if there would be no room for it."""
        if fingerprint not in self._known:
            self._check_room()
        return fingerprint not in self._known

    def _check_room(self) -> None:
        full = f"this drafter has learnt {MAX_TOKENIZERS} other tokenizers, which is the most"
        require(len(self._known) <= MAX_TOKENIZERS, full, Code.FAILED_PRECONDITION)

    def _learn_expected(self) -> None:
        named, self._expected = self._expected, None
        if named:
            target = ModelFiles.open(named) if isinstance(named, str) else named
            self.learn(target.tokenizer_fingerprint, target.tokenizer_json().encode())

    def learn(self, fingerprint: str, stored: bytes) -> None:
        with self._lock:
            if fingerprint in self._known:
                return
            self._check_room()
            try:
                target = Tokenizer.from_buffer(stored)
            except Exception as error:  # tokenizers raises nothing narrower
                raise DraftwireError(f"cannot read the target's tokenizer: {first_line(error)}") from None
            target.no_padding()
            target.no_truncation()
            vocabulary = target.get_vocab()
            require(max(vocabulary.values(), default=0) < 1 << 20, "a tokenizer's ids must be under 2**20")
            require(tokenizer_fingerprint(vocabulary) == fingerprint, "the tokenizer has another fingerprint")
            try:
                self._known[fingerprint] = found = map_tokens(stored_tokenizer(self._files), target)
                log.info("learnt a target's tokenizer: %s", found.pairing.value)
            except DraftwireError as error:
                self._known[fingerprint] = error.message
