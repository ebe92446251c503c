"""Finds a model's files and reads what can be known without its weights."""

import contextlib
import glob
import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import parse_safetensors_file_metadata, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import tqdm
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from draftwire.errors import Code, DraftwireError, first_line, require
from draftwire.inputs.textfile import read_json
from draftwire.provider import TargetView

DESCRIPTIONS = ("config.json", "generation_config.json", "tokenizer*.json", "special_tokens_map.json", "*.jinja")
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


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


def read_config(name: str, folder: Path | None = None) -> dict[str, Any]:
    path = (folder or find_folder(name, ["config.json"])) / "config.json"
    require(path.is_file(), f"model {name!r} has no config.json", Code.NOT_FOUND)
    config = read_json(path)
    require(isinstance(config, dict), f"{path} must hold a JSON object")
    return dict(config)


def _weight_map(name: str) -> dict[str, str]:
    index = find_folder(name, [INDEX, "config.json"]) / INDEX  # the Hub client warns if nothing matches
    stored = read_json(index) if index.is_file() else {"weight_map": {}}
    shards = stored.get("weight_map") if isinstance(stored, dict) else None
    valid = isinstance(shards, dict) and all(isinstance(file, str) for file in shards.values())
    require(valid, f"{index} has no weight_map from tensors to files", Code.DATA_LOSS)
    return dict(shards or {})


def weight_files(name: str, wanted: Callable[[str], bool] = bool) -> list[Path]:
    """The safetensors files that hold the wanted tensors, downloaded if need be."""
    names = sorted({file for tensor, file in _weight_map(name).items() if wanted(tensor)}) or [SINGLE]
    folder = find_folder(name, [*map(glob.escape, names)])
    for file in names:
        require((folder / file).is_file(), f"model {name!r} has no {file}; only safetensors load", Code.NOT_FOUND)
    return [folder / file for file in names]


@dataclass(frozen=True)
class ModelFiles:
    """A model's config and tokenizer. No code from the model's folder is ever run."""

    name: str
    folder: Path
    config: dict[str, Any]
    tokenizer_fingerprint: str
    token_count: int

    @classmethod
    def open(cls, model: str | Path) -> "ModelFiles":
        name = str(model)
        folder = find_folder(name, DESCRIPTIONS)
        config = read_config(name, folder)
        require((folder / "tokenizer.json").is_file(), f"model {name!r} has no tokenizer.json", Code.NOT_FOUND)
        try:
            vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
        except Exception as error:  # tokenizers raises nothing narrower
            raise DraftwireError(f"cannot read {folder / 'tokenizer.json'}: {first_line(error)}") from None
        return cls(name, folder, config, tokenizer_fingerprint(vocabulary), max(vocabulary.values(), default=-1) + 1)

    @property
    def text_config(self) -> dict[str, Any]:
        """The language model's settings, which a multimodal checkpoint keeps one level down."""
        return self.config | (self.config.get("text_config") or {})

    @property
    def vocab_size(self) -> int:
        """The ids that have both a token and an embedding. Padding rows are never served."""
        return min(self.token_count, int(self.text_config.get("vocab_size", self.token_count)))

    @property
    def config_digest(self) -> str:
        """Leaves out the entries that only record where and by what the config was saved."""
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

    def eos_token_ids(self) -> frozenset[int]:
        path = self.folder / "generation_config.json"
        found: set[int] = set()
        for source in (self.config, self.text_config, read_json(path) if path.is_file() else {}):
            ids = source.get("eos_token_id")
            found.update([ids] if isinstance(ids, int) else ids or [])
        return frozenset(token for token in found if 0 <= token < self.vocab_size)

    def weight_files(self) -> list[Path]:
        return weight_files(self.name)

    def tensor_names(self) -> set[str]:
        """From the index, or from the head of the one file. That is downloaded only if the Hub will not send a part."""
        if shards := _weight_map(self.name):
            return set(shards)
        if not (self.folder / SINGLE).is_file() and not Path(self.name).expanduser().is_dir():
            with contextlib.suppress(Exception):
                return set(parse_safetensors_file_metadata(self.name, SINGLE).tensors)
        (file,) = self.weight_files()
        try:
            with safe_open(file, "np") as stored:
                return set(stored.keys())
        except (SafetensorError, OSError) as error:
            raise DraftwireError(f"cannot read {file}: {first_line(error)}", Code.DATA_LOSS) from None


def tokenizer_fingerprint(vocabulary: dict[str, int]) -> str:
    digest = hashlib.sha256()
    for token, token_id in sorted(vocabulary.items(), key=lambda entry: (entry[1], entry[0])):
        encoded = token.encode()
        digest.update(token_id.to_bytes(4, "little") + len(encoded).to_bytes(4, "little") + encoded)
    return digest.hexdigest()
