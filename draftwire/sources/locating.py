"""Finds a model's files from its name: a folder, a GGUF file, ORG/REPO[@REVISION][:QUANTISATION] or ollama:NAME:TAG."""

import glob
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.textfile import read_json
from draftwire.sources import head_kinds, ollama
from draftwire.sources.gguf_model import SPLIT_SUFFIX, open_gguf

if TYPE_CHECKING:
    from draftwire.sources.hub import Repository

SINGLE_FILE, INDEX_FILE, TORCH_FILE = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"
_HUB_GGUF = re.compile(r"(?:(?:hf|huggingface)\.co/)?(\w[\w.-]*/[\w.-]+(?:@[^:]+)?):([^@]+)(@.+)?")
_NOT_A_MODEL = re.compile(r"(?i)mmproj|imatrix\.gguf$")
_QUANTIZATION = re.compile(r"(?i)[-._](UD-)?(I?Q\d\w*|B?F16|F32|MXFP4\w*)$")


def _repository(name: str) -> "Repository":
    from draftwire.sources.hub import repository  # the Hub client takes half a second to import

    return repository(name)


def _local_path(name: str) -> Path | None:
    return Path(path) if os.path.exists(path := os.path.expanduser(name)) else None


def listed_name(name: str) -> str:
    """Return the name that clients see. A file has its own, without the folders that it lies in."""
    return path.name if (path := _local_path(name)) and path.is_file() else name


def _parse_hub_gguf(name: str) -> tuple[str, str] | None:
    """Split a name into its repository and quantisation, or return None if it has not that form."""
    found = None if _local_path(name) or name.startswith(ollama.PREFIX) else _HUB_GGUF.fullmatch(name)
    return (found[1] + (found[3] or ""), found[2]) if found else None


def find_folder(name: str, patterns: Sequence[str]) -> Path:
    """Return a local folder, or download the matching files of a Hub repository and return their folder."""
    return path if (path := _local_path(name)) and path.is_dir() else _repository(name).fetch(patterns)


def find_file(name: str, headers_only: bool = False) -> Path | None:
    """Return the file that a name means, downloaded if need be, or None if it means a folder or a repository.

    With `headers_only`, a file that is not downloaded yet is a copy without its weights.
    """
    if path := _local_path(name):
        require(path.is_dir() or path.is_file(), f"{name!r} is neither a folder nor a plain file")
        return path if path.is_file() else None
    if name.startswith(ollama.PREFIX):
        return ollama.find_model(name).file
    if chosen := _parse_hub_gguf(name):
        files = sorted(_choose_gguf(*chosen))
        repository = _repository(chosen[0])
        folder = repository.fetch_headers(files) if headers_only else repository.fetch([*map(glob.escape, files)])
        return folder / files[0]
    require(not name.lower().endswith(".gguf"), f"there is no file {name!r}", Code.NOT_FOUND)
    return None


def _file_sizes(name: str) -> Mapping[str, int]:
    if folder := _local_path(name):
        return {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
    return _repository(name).listing.sizes


def _without_suffix(file: str) -> str:
    """Return a GGUF file's name without its extension or its part's number."""
    return SPLIT_SUFFIX.sub("", file).removesuffix(".gguf")


def _is_head(file: str, prefixes: tuple[str, ...] = head_kinds.FILE_PREFIXES) -> bool:
    return file.rpartition("/")[2].lower().startswith(prefixes)


def _gguf_models(sizes: Mapping[str, int], heads: bool = False) -> dict[str, dict[str, int]]:
    """Return the size of each GGUF model's files, or each head's, by its name without a suffix."""
    found: dict[str, dict[str, int]] = {}
    for file, size in sorted(sizes.items()):
        if file.endswith(".gguf") and not _NOT_A_MODEL.search(file) and _is_head(file) == heads:
            found.setdefault(_without_suffix(file), {})[file] = size
    return found


def _models_with_tag(models: Sequence[str], tag: str) -> list[str]:
    """Return the models whose names end in the tag. Of X-Q4_K_M and X-UD-Q4_K_M, Q4_K_M means only the first."""
    tag = re.escape(_without_suffix(tag))
    found = {model: match for model in models if (match := re.search(rf"(?i)(^|[-./]|(?<!\d)_){tag}$", model))}
    stems = {model: model[: match.start()] for model, match in found.items()}
    return [model for model in stems if not any(stems[model].startswith(f"{stem}-") for stem in stems.values())]


def _shortest_tags(models: Sequence[str]) -> dict[str, str]:
    """Return the shortest ending of its name that selects each model."""
    tags = {}
    for model in models:
        endings = [model[mark.end() :] for mark in re.finditer(r"^|[-./]", model)]
        tags[model] = next((tag for tag in reversed(endings) if _models_with_tag(models, tag) == [model]), model)
    return tags


def gguf_tags(sizes: Mapping[str, int]) -> dict[str, dict[str, int]]:
    """Return the files of each GGUF model and head, by a tag that also selects it among files that are not listed."""
    models, tags = _gguf_models(sizes), {}
    for model, files in (models | _gguf_models(sizes, heads=True)).items():
        found = _QUANTIZATION.search(model)
        is_unique = found and model in models and _models_with_tag(list(models), found[0][1:]) == [model]
        tags[found[0][1:] if found and is_unique else model] = files
    return tags


def _choose_gguf(name: str, tag: str) -> dict[str, int]:
    models = _gguf_models(_file_sizes(name), heads=_is_head(tag))
    is_listed = _repository(name).listing.is_complete
    if not models and is_listed:  # a repository of heads alone
        models = _gguf_models(_file_sizes(name), heads=True)
    require(models, f"{name!r} has no GGUF file", Code.NOT_FOUND)
    found = _models_with_tag(list(models), tag)
    if not is_listed:  # the file that the tag means may be one that is not in the cache
        found = [model for model in found if not model.lower().endswith(f"-ud-{tag.lower()}")]
    if len(found) != 1:
        tags = _shortest_tags(list(models))
        choices = ", ".join(tags[model] for model in found or models)
        problem = "several GGUF files" if found else "no GGUF file"
        problem += "" if is_listed else " in the cache"
        raise DraftwireError(f"{name!r} has {problem} for {tag!r}; choose one of {choices}", Code.NOT_FOUND)
    return models[found[0]]


def heads_beside(name: str) -> list[str]:
    """Return the name of an MTP and of an EAGLE-3 file that are published beside a GGUF model, where there are any."""
    if chosen := _parse_hub_gguf(name):
        heads = _gguf_models(_file_sizes(chosen[0]), heads=True)
        location = f"{chosen[0]}:"
    elif (path := _local_path(name)) and path.is_file():
        own = _QUANTIZATION.sub("", _without_suffix(path.name)).lower()
        in_folder = _gguf_models(
            _file_sizes(str(path.parent)), heads=True
        ).items()  # which may hold those of other models
        heads = {head: files for head, files in in_folder if _QUANTIZATION.sub("", head).lower().endswith(f"-{own}")}
        location = f"{path.parent}/"
    else:
        return []
    names = []
    for kind in (head_kinds.MTP, head_kinds.EAGLE3):
        candidates = [head for head in heads if _is_head(head, (f"{kind}-",))]
        candidates.sort(key=lambda head: (not head.lower().endswith("q8_0"), sum(heads[head].values())))
        names += [location + min(heads[head]) for head in candidates[:1]]
    return names


def missing_file_error(name: str, file: str) -> DraftwireError:
    """Return the error for a missing file. It lists the GGUF files, which such a model often has instead."""
    advice = ""
    if models := _gguf_models(_file_sizes(name)):
        files = [min(files) for files in models.values()]
        form, choices = (
            (f"{name}/FILE", files) if _local_path(name) else (f"{name}:TYPE", _shortest_tags(list(models)).values())
        )
        advice = f"; for a GGUF file give {form}, with one of {', '.join(choices)}"
    elif file.endswith(".safetensors"):
        advice = "; only safetensors and GGUF load"
    return DraftwireError(f"model {name!r} has no {file}{advice}", Code.NOT_FOUND)


def weight_map(name: str) -> dict[str, str]:
    """Return the shard of each tensor, or nothing if the checkpoint is one file."""
    index = find_folder(name, [INDEX_FILE]) / INDEX_FILE
    stored = read_json(index) if index.is_file() else {"weight_map": {}}
    shards = stored.get("weight_map") if isinstance(stored, dict) else None
    if not (isinstance(shards, dict) and all(isinstance(file, str) for file in shards.values())):
        raise DraftwireError(f"{index} has no weight_map from tensors to files", Code.DATA_LOSS)
    # Saving a sharded folder whole leaves its index behind, and transformers then reads the one file.
    return {} if shards and SINGLE_FILE not in shards.values() and SINGLE_FILE in _file_sizes(name) else shards


def weight_files(name: str, wanted: Callable[[str], bool] = bool, *, pickled: bool = False) -> list[Path]:
    """Return the files that hold the wanted tensors, downloaded if need be. `pickled` allows torch's format."""
    if file := find_file(name):
        return open_gguf(file).files
    names = sorted({file for tensor, file in weight_map(name).items() if wanted(tensor)}) or [SINGLE_FILE]
    if pickled and names == [SINGLE_FILE] and SINGLE_FILE not in _file_sizes(name) and TORCH_FILE in _file_sizes(name):
        names = [TORCH_FILE]
    folder = find_folder(name, [*map(glob.escape, names), "config.json"])
    if absent := [file for file in names if not (folder / file).is_file()]:
        raise missing_file_error(name, absent[0])
    return [folder / file for file in names]


def undownloaded_tensor_names(name: str) -> set[str] | None:
    """List the tensors of a one-file Hub checkpoint that is not downloaded yet. Return None for any other."""
    here = _local_path(name) or (_repository(name).folder / SINGLE_FILE).is_file()
    return None if here or SINGLE_FILE not in _file_sizes(name) else _repository(name).tensor_names(SINGLE_FILE)


def weight_bytes(name: str) -> int | None:
    """Return the size of a model's weights without downloading them, or None if it is unknown."""
    try:
        if chosen := _parse_hub_gguf(name):
            return sum(_choose_gguf(*chosen).values())
        if file := find_file(name):
            return sum(part.stat().st_size for part in open_gguf(file).files)
        return safetensors_bytes(_file_sizes(name)) or None
    except DraftwireError:
        return None


def safetensors_bytes(sizes: Mapping[str, int]) -> int:
    shards = (size for file, size in sizes.items() if re.fullmatch(r"model[^/]*\.safetensors", file))
    return sizes.get(SINGLE_FILE) or sum(shards)


def smaller_quantizations(name: str, max_bytes: int) -> list[str]:
    """Return the quantisations in the same repository that fit in `max_bytes`, largest first."""
    if not (chosen := _parse_hub_gguf(name)):
        return []
    sizes = {model: sum(files.values()) for model, files in _gguf_models(_file_sizes(chosen[0])).items()}
    tags, fitting = _shortest_tags(list(sizes)), [model for model in sizes if sizes[model] <= max_bytes]
    return [f"{chosen[0]}:{tags[model]}" for model in sorted(fitting, key=sizes.__getitem__, reverse=True)]
