"""Loads a model's tokenizer, and computes the fingerprint by which two vocabularies are compared."""

import functools
import hashlib
import struct
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

from draftwire.errors import DraftwireError, first_line
from draftwire.inputs.textfile import read_text

_ENTRY = struct.Struct("<II")


def tokenizer_fingerprint(vocabulary: dict[str, int]) -> str:
    digest = hashlib.sha256()
    for token_id, token in sorted(zip(vocabulary.values(), vocabulary, strict=True)):
        encoded = token.encode()
        digest.update(_ENTRY.pack(token_id, len(encoded)) + encoded)
    return digest.hexdigest()


class TokenizerSource(ABC):
    """A stored tokenizer. Its vocabulary is read at once; the rest is slow, and is built on first use."""

    vocabulary: dict[str, int]

    @functools.cached_property
    def fingerprint(self) -> str:
        return tokenizer_fingerprint(self.vocabulary)

    @functools.cached_property
    def token_count(self) -> int:
        return max(self.vocabulary.values(), default=-1) + 1

    @property
    @abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    @property
    def special_tokens(self) -> dict[str, str]:
        return {}

    @property
    def chat_templates(self) -> dict[str, str]:
        return {}

    def as_json(self) -> str:
        return str(self.tokenizer.to_str())

    def check(self) -> None:
        """Raise if building `tokenizer` is certain to fail."""


class JsonTokenizer(TokenizerSource):
    """A tokenizer.json by itself."""

    def __init__(self, path: Path) -> None:
        self._path = path
        text = read_text(path)
        try:
            self._stored = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise DraftwireError(f"cannot read {path}: {first_line(error)}") from None
        self._stored.no_truncation()
        self._stored.no_padding()
        self.vocabulary = self._stored.get_vocab()

    def as_json(self) -> str:
        return str(self._stored.to_str())

    @property
    def tokenizer(self) -> Tokenizer:
        return self._stored


class FolderTokenizer(JsonTokenizer):
    """A model's tokenizer.json, with the special tokens and chat templates of the files beside it.

    AutoTokenizer is not used: it replaces the stored pre-tokenizer with that of a class, which changes the ids.
    """

    @functools.cached_property
    def _loaded(self) -> Any:
        from transformers import PreTrainedTokenizerFast  # a slow import

        try:
            return PreTrainedTokenizerFast.from_pretrained(self._path.parent, trust_remote_code=False)
        except Exception as error:  # transformers raises whatever its parsers do
            raise DraftwireError(f"cannot load the tokenizer in {self._path.parent}: {first_line(error)}") from None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        backend: Tokenizer = self._loaded.backend_tokenizer
        backend.no_truncation()
        backend.no_padding()
        # An old SentencePiece file puts a space after each special token too. `"legacy": false` says not to.
        prepends_space = backend.normalizer is not None and backend.normalizer.normalize_str("a b") == "▁a▁b"
        if prepends_space and backend.pre_tokenizer is None and self._loaded.init_kwargs.get("legacy") is False:
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        return backend

    @property
    def special_tokens(self) -> dict[str, str]:
        return dict(self._loaded.special_tokens_map)

    @property
    def chat_templates(self) -> dict[str, str]:
        found = self._loaded.chat_template or {}
        return {"default": found} if isinstance(found, str) else dict(found)
