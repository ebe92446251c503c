"""A model's config and tokenizer, wherever it is and however it is stored. Its weights are not read here."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.inputs.file_version import FileVersion, file_version
from draftwire.inputs.textfile import read_json_object
from draftwire.provider import TargetView
from draftwire.sources import head_kinds, installed, locating, ollama
from draftwire.sources.config import with_text_keys
from draftwire.sources.gguf.header import read_header
from draftwire.sources.gguf.tokenizer import GgufTokenizer
from draftwire.sources.gguf_model import open_gguf
from draftwire.sources.locating import (
    find_file,
    find_folder,
    weight_files,
)
from draftwire.sources.tokenizer import FolderTokenizer, JsonTokenizer, TokenizerSource

_USUAL_FILES = ("config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja")
METADATA_FILES = (*_USUAL_FILES, "chat_template.json")  # the last is fetched only if no other file has a template


def read_config(name: str, headers_only: bool = False) -> dict[str, Any]:
    """Read the config of a model or of a head, and refuse a kind of head that does not load."""
    try:
        return _read_config(name, headers_only)
    except DraftwireError as error:
        if error.code in (Code.NOT_FOUND, Code.UNAVAILABLE) and (advice := installed.suggestion(name)):
            raise DraftwireError(f"{error.message.removesuffix('.')}.{advice}", error.code) from None
        raise


def _read_config(name: str, headers_only: bool) -> dict[str, Any]:
    if file := find_file(name, headers_only):
        return dict(open_gguf(file).config)
    if not (path := find_folder(name, ["config.json"]) / "config.json").is_file():
        raise locating.missing_file_error(name, path.name)
    config = read_json_object(path)
    if not head_kinds.is_eagle3(config):
        labels = (config.get(key) for key in ("model_type", "architectures", "speculators_model_type"))
        head_kinds.refuse_unsupported_head(name, *labels)
    return config


def digest_files(files: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            digest.update(hashlib.file_digest(stream, "sha256").digest())
    return digest.hexdigest()


def _open_tokenizer(name: str, headers_only: bool = False) -> TokenizerSource:
    if file := find_file(name, headers_only):
        return _parse_tokenizer(file, file_version(file))
    for patterns in (_USUAL_FILES, METADATA_FILES):
        if not ((folder := find_folder(name, patterns)) / "tokenizer.json").is_file():
            raise locating.missing_file_error(name, "tokenizer.json")
        source = _parse_tokenizer(
            folder, *(file_version(path) for each in METADATA_FILES for path in folder.glob(each))
        )
        if source.chat_templates:
            break
    return source


@functools.lru_cache(maxsize=4)
def _parse_tokenizer(path: Path, *_: FileVersion) -> TokenizerSource:
    if path.is_dir():
        return FolderTokenizer(path / "tokenizer.json")
    return JsonTokenizer(path) if path.suffix == ".json" else GgufTokenizer(read_header(path))


@dataclass(frozen=True)
class ModelFiles:
    """A model's config, in transformers' shape, and its tokenizer. No code that comes with a model is ever run."""

    name: str
    config: dict[str, Any]
    _path: Path  # its folder, or its first GGUF file
    _tokenizer_source: TokenizerSource

    @classmethod
    def open(
        cls, model: str | Path, tokenizer: str | Path | None = None, *, headers_only: bool = False, head: bool = False
    ) -> "ModelFiles":
        """Find a model by name or path. `tokenizer` names a model or a tokenizer.json to take the tokenizer from.

        With `headers_only` it downloads no GGUF file, and only describes the model. `head` allows an MTP head's file.
        """
        name = str(model)
        config = read_config(name, headers_only)
        is_head = head_kinds.is_eagle3(config) or (config.get(head_kinds.MTP_ONLY) and not head)
        require(not is_head, f"{name!r} is a prediction head, not a model; give it as the drafter", Code.UNIMPLEMENTED)
        file = find_file(name, headers_only)
        path = open_gguf(file).files[0] if file else find_folder(name, _USUAL_FILES)
        return cls(name, config, path, _open_tokenizer(str(tokenizer or (path if file else name)), headers_only))

    @property
    def generation_config(self) -> dict[str, Any]:
        if self._path.is_dir():
            return read_json_object(self._path / "generation_config.json", optional=True)
        return open_gguf(self._path).generation_config

    @property
    def modelfile(self) -> ollama.OllamaModel | None:
        return ollama.find_model(self.name) if self.name.startswith(ollama.PREFIX) else None

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint keeps one level down."""
        return with_text_keys(self.config)

    @property
    def config_digest(self) -> str:
        """A hash of the config, without the entries that only record where and by what it was saved."""
        kept = {
            key: value for key, value in self.config.items() if key not in ("_name_or_path", "transformers_version")
        }
        return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()

    def as_target(self) -> TargetView:
        config = self.text_config
        return TargetView(
            model=self.name,
            identity=f"{self.name}@{self.config_digest[:16]}",
            tokenizer_fingerprint=self.tokenizer_fingerprint,
            vocab_size=self.vocab_size,
            num_layers=int(config.get("num_hidden_layers") or config.get("n_layer") or 0),
            hidden_size=int(config.get("hidden_size") or config.get("n_embd") or 0),
        )

    @property
    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer_source.vocabulary

    @property
    def token_count(self) -> int:
        return self._tokenizer_source.token_count

    @property
    def vocab_size(self) -> int:
        """The number of ids that have both a token and an embedding. Padding rows are never served."""
        return min(self.token_count, int(self.text_config.get("vocab_size", self.token_count)))

    @property
    def tokenizer_fingerprint(self) -> str:
        return self._tokenizer_source.fingerprint

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, built on first use. It is shared, so callers must not change it."""
        return self._tokenizer_source.tokenizer

    def tokenizer_json(self) -> str:
        """Return the tokenizer as stored, with exactly `vocabulary`. This does not import transformers."""
        return self._tokenizer_source.as_json()

    def check_tokenizer(self) -> None:
        """Refuse a tokenizer that we cannot reproduce, without building it. A drafter may never need its own."""
        self._tokenizer_source.check()

    @property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name; "default" is the usual one."""
        return self._tokenizer_source.chat_templates or self._own_tokenizer_source().chat_templates

    @property
    def special_tokens(self) -> dict[str, str]:
        """The special tokens by the names that templates use, such as bos_token."""
        return self._tokenizer_source.special_tokens or self._own_tokenizer_source().special_tokens

    @property
    def chat_bos(self) -> str:
        """The BOS token if each chat must start with it, whatever its template writes, and otherwise nothing."""
        source = self._tokenizer_source if self._tokenizer_source.chat_templates else self._own_tokenizer_source()
        return self.special_tokens.get("bos_token", "") if source.chats_need_bos else ""

    @property
    def token_aliases(self) -> Mapping[int, int]:
        """For each id that repeats a token, the id that the tokenizer has for it."""
        return self._tokenizer_source.aliases

    def _own_tokenizer_source(self) -> TokenizerSource:
        """Return the model's own tokenizer, which supplies the template and special tokens that an override lacks."""
        try:
            return _open_tokenizer(str(self._path))
        except DraftwireError:
            return self._tokenizer_source

    def eos_token_ids(self) -> frozenset[int]:
        found = {self.vocabulary.get(self.special_tokens.get("eos_token", ""), -1)}
        for source in (self.config, self.text_config, self.generation_config):
            stated = source.get("eos_token_id")
            ids = [each for each in (stated if isinstance(stated, list) else [stated]) if each is not None]
            are_ids = all(type(each) is int for each in ids)
            require(are_ids, "the model's eos_token_id must be a whole number, or a list of them", Code.DATA_LOSS)
            found.update(ids)
        if self.vocabulary.get("<|return|>") in found:  # some copies of gpt-oss leave out the token that ends a call
            found.add(self.vocabulary.get("<|call|>", -1))
        return frozenset(token for token in found if 0 <= token < self.vocab_size)

    def weight_files(self) -> list[Path]:
        return weight_files(self.name if self._path.is_dir() else str(self._path))

    def pretrained_folder(self) -> Path:
        """Return the folder with the config and the weights, as `from_pretrained` takes it."""
        problem = f"{self.name!r} is GGUF, and this needs the model's safetensors"
        require(self._path.is_dir(), problem, Code.UNIMPLEMENTED)
        self.weight_files()
        return self._path

    def tensor_names(self) -> set[str]:
        """List the tensors from an index or a header, without downloading any weights."""
        if not self._path.is_dir():
            return set(open_gguf(self._path).tensors)
        if names := locating.weight_map(self.name) or locating.undownloaded_tensor_names(self.name):
            return set(names)
        (file,) = self.weight_files()
        try:
            with safe_open(file, "np") as stored:
                return set(stored.keys())
        except (SafetensorError, OSError) as error:
            raise DraftwireError(f"cannot read {file}: {first_line(error)}", Code.DATA_LOSS) from None
