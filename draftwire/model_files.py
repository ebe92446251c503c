"""Finds a model's files and reads what can be known without its weights."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm
from tokenizers import Tokenizer

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.provider import TargetView
from draftwire.textfile import read_json

_DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja")
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


class _PatientBar(tqdm):
    """Shows only once a download has taken a moment, so that a cached model prints nothing."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1.0})  # type: ignore[no-untyped-call]


def find_folder(name: str, patterns: Sequence[str]) -> Path:
    """A folder as it is, or the matching files of a Hub repository, downloaded with progress if need be."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    try:
        return Path(snapshot_download(name, allow_patterns=list(patterns), tqdm_class=_PatientBar))
    except HFValidationError:
        raise DraftwireError(f"model {name!r} is neither a folder nor a Hub name", Code.NOT_FOUND) from None
    except Exception as error:  # the Hub client raises its HTTP library's errors as well as its own
        message = f"model {name!r} is not a folder and could not be fetched from the Hub: {first_line(error)}"
        raise DraftwireError(message, Code.NOT_FOUND) from None


@dataclass(frozen=True)
class ModelFiles:
    """A model's config and tokenizer. No code from the model's folder is ever run."""

    name: str
    folder: Path
    config: dict[str, Any]
    tokenizer_fingerprint: str
    token_count: int

    @classmethod
    def open(cls, name: str) -> "ModelFiles":
        folder = find_folder(name, _DESCRIPTIONS)
        for needed in ("config.json", "tokenizer.json"):
            require((folder / needed).is_file(), f"model {name!r} has no {needed}", Code.NOT_FOUND)
        config = read_json(folder / "config.json")
        require(isinstance(config, dict), f"{folder / 'config.json'} must hold a JSON object")
        try:
            vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        except Exception as error:  # tokenizers raises nothing narrower
            raise DraftwireError(f"cannot read {folder / 'tokenizer.json'}: {first_line(error)}") from None
        return cls(name, folder, config, tokenizer_fingerprint(vocabulary), max(vocabulary.values(), default=-1) + 1)

    @property
    def vocab_size(self) -> int:
        """The ids that have both a token and an embedding. Padding rows are never served."""
        return min(self.token_count, int(self.config.get("vocab_size", self.token_count)))

    @property
    def config_digest(self) -> str:
        """Leaves out the entries that only record where and by what the config was saved."""
        kept = {
            key: value for key, value in self.config.items() if key not in ("_name_or_path", "transformers_version")
        }
        return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()

    def as_target(self) -> TargetView:
        return TargetView(
            model=self.name,
            identity=f"{self.name}@{self.config_digest[:16]}",
            tokenizer_fingerprint=self.tokenizer_fingerprint,
            vocab_size=self.vocab_size,
            num_layers=int(self.config.get("num_hidden_layers", 0)),
            hidden_size=int(self.config.get("hidden_size", 0)),
        )

    def eos_token_ids(self) -> frozenset[int]:
        path = self.folder / "generation_config.json"
        found: set[int] = set()
        for source in (self.config, read_json(path) if path.is_file() else {}):
            ids = source.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return frozenset(token for token in found if 0 <= token < self.vocab_size)

    def weight_files(self) -> list[Path]:
        """The safetensors files, downloaded if need be."""
        folder = find_folder(self.name, _WEIGHTS)
        index = folder / "model.safetensors.index.json"
        names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.is_file() else []
        files = [folder / name for name in names or ["model.safetensors"]]
        for file in files:
            require(file.is_file(), f"model {self.name!r} has no {file.name}; only safetensors load", Code.NOT_FOUND)
        return files


def tokenizer_fingerprint(vocabulary: dict[str, int]) -> str:
    digest = hashlib.sha256()
    for token, token_id in sorted(vocabulary.items(), key=lambda entry: (entry[1], entry[0])):
        encoded = token.encode()
        digest.update(token_id.to_bytes(4, "little") + len(encoded).to_bytes(4, "little") + encoded)
    return digest.hexdigest()
