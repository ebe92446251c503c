"""A tokenizer as it is stored, and the fingerprint by which two are compared."""

import functools
import hashlib
import struct
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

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
    """The vocabulary is at hand. The rest costs time, and is made when it is first asked for."""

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
    @abstractmethod
    def special_tokens(self) -> dict[str, str]: ...

    @property
    @abstractmethod
    def chat_templates(self) -> dict[str, str]: ...

    def as_json(self) -> str:
        return str(self.tokenizer.to_str())

    def check(self) -> None:
        """Raises if it is already clear that `tokenizer` would."""


class JsonTokenizer(TokenizerSource):
    """A tokenizer.json by itself."""

    def __init__(self, path: Path) -> None:
        self._path, text = path, read_text(path)
        try:
            self._stored = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise DraftwireError(f"cannot read {path}: {first_line(error)}") from None
        self.vocabulary = self._stored.get_vocab()

    def as_json(self) -> str:
        return str(self._stored.to_str())

    def _backend(self) -> Tokenizer:
        return self._stored

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self._backend()
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def special_tokens(self) -> dict[str, str]:
        return {}

    @property
    def chat_templates(self) -> dict[str, str]:
        return {}


class FolderTokenizer(JsonTokenizer):
    """A tokenizer.json as transformers sets it up from the files beside it."""

    @functools.cached_property
    def _loaded(self) -> Any:
        from transformers import AutoTokenizer  # slow, so only now

        try:
            return AutoTokenizer.from_pretrained(self._path.parent, trust_remote_code=False)
        except Exception as error:  # transformers raises whatever its parsers do
            raise DraftwireError(f"cannot load the tokenizer in {self._path.parent}: {first_line(error)}") from None

    def _backend(self) -> Tokenizer:
        backend: Tokenizer = self._loaded.backend_tokenizer
        return backend

    @property
    def special_tokens(self) -> dict[str, str]:
        return dict(self._loaded.special_tokens_map)

    @property
    def chat_templates(self) -> dict[str, str]:
        found = self._loaded.chat_template or {}
        return {"default": found} if isinstance(found, str) else dict(found)
