"""Loads a model's tokenizer, and computes the fingerprint by which two vocabularies are compared."""

import contextlib
import functools
import hashlib
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from tokenizers import AddedToken, Tokenizer, pre_tokenizers

from draftwire.errors import DraftwireError, first_line
from draftwire.inputs.textfile import read_json_object, read_text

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
    aliases: Mapping[int, int] = MappingProxyType({})  # for a repeated token, the id that `vocabulary` has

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

    @property
    def chats_need_bos(self) -> bool:
        """Whether a chat starts with BOS even if its template writes none, as in llama.cpp."""
        return False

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

    They are read as `PreTrainedTokenizerFast` reads them, but in any encoding and without importing transformers.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._settings = read_json_object(path.with_name("tokenizer_config.json"), optional=True)
        if "added_tokens_decoder" not in self._settings:  # an older folder
            self._settings |= read_json_object(path.with_name("special_tokens_map.json"), optional=True)

    @contextlib.contextmanager
    def _reading_settings(self) -> Iterator[None]:
        try:
            yield
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"the tokenizer's settings in {self._path.parent} have a value of the wrong kind"
            raise DraftwireError(f"{problem}: {first_line(error)}") from None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        backend = Tokenizer.from_str(self.as_json())
        with self._reading_settings():
            listed = sorted(self._settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
            backend.add_tokens([_added_token(entry) for _, entry in listed])
            others = self._settings.get("extra_special_tokens") or self._settings.get("additional_special_tokens")
            named = [*self.special_tokens.values(), *(map(_content, others) if isinstance(others, list) else ())]
        added = {each.content for each in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([text for text in named if text not in added])
        # An old SentencePiece file puts a space after each special token too. `"legacy": false` says not to.
        prepends_space = backend.normalizer is not None and backend.normalizer.normalize_str("a b") == "▁a▁b"
        if prepends_space and backend.pre_tokenizer is None and self._settings.get("legacy") is False:
            backend.normalizer = None
            backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        return backend

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        extra = self._settings.get("extra_special_tokens")
        entries = self._settings | (extra if isinstance(extra, dict) else {})
        named = {key: value for key, value in entries.items() if key.endswith("_token") and value}
        with self._reading_settings():
            return {key: _content(value) for key, value in named.items() if isinstance(value, str | dict)}

    @functools.cached_property
    def chat_templates(self) -> dict[str, str]:
        folder = self._path.parent
        files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
        files["default"] = folder / "chat_template.jinja"
        if found := {name: read_text(path) for name, path in files.items() if path.is_file()}:
            return found
        of_processor = read_json_object(folder / "chat_template.json", optional=True).get("chat_template")
        stored = self._settings.get("chat_template") or of_processor or {}
        with self._reading_settings():
            if isinstance(stored, list):
                stored = {each["name"]: each["template"] for each in stored}
            return {"default": stored} if isinstance(stored, str) else {n: str(text) for n, text in stored.items()}


def _content(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(entry: Mapping[str, Any]) -> AddedToken:
    options = ("single_word", "lstrip", "rstrip", "normalized", "special")
    return AddedToken(entry["content"], **{name: entry[name] for name in options if name in entry})
