"""Lists the models on this machine, in the Hub's cache and in Ollama's store, without using the network."""

import contextlib
import difflib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from draftwire.errors import DraftwireError
from draftwire.sources import locating, ollama


class InstalledModel(NamedTuple):
    name: str
    path: Path  # its folder, or its first GGUF file
    nbytes: int


def installed_models() -> list[InstalledModel]:
    return sorted([*_in_hub_cache(), *_in_ollama_store()], key=lambda model: model.name.lower())


def _in_hub_cache() -> Iterator[InstalledModel]:
    from huggingface_hub import constants, scan_cache_dir  # which takes half a second

    if not Path(constants.HF_HUB_CACHE).is_dir():
        return
    for repo in scan_cache_dir(constants.HF_HUB_CACHE).repos:
        for revision in repo.revisions if repo.repo_type == "model" else ():
            folder = revision.snapshot_path
            suffix = "" if "main" in revision.refs else f"@{min(revision.refs, default=revision.commit_hash)}"
            sizes = {file.file_path.relative_to(folder).as_posix(): file.size_on_disk for file in revision.files}
            if (nbytes := locating.safetensors_bytes(sizes)) and "config.json" in sizes:
                yield InstalledModel(repo.repo_id + suffix, folder, nbytes)
            for tag, files in locating.gguf_tags(sizes).items():
                yield InstalledModel(f"{repo.repo_id}{suffix}:{tag}", folder / min(files), sum(files.values()))


def _in_ollama_store() -> Iterator[InstalledModel]:
    for name, manifest in ollama.manifests().items():
        path, nbytes = manifest, 0
        with contextlib.suppress(DraftwireError, OSError):
            path = ollama.find_model(name).file
            nbytes = path.stat().st_size
        yield InstalledModel(name, path, nbytes)


def suggestion(name: str) -> str:
    """Return a sentence to add to an error about a model's name, or nothing if no model here has a name like it."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names += [model.name for model in installed_models()]
        names += [str(file) for file in Path(name).parent.glob("*.gguf")] if name.endswith(".gguf") else []
    by_spelling = {
        spelling.lower(): each
        for each in names
        for spelling in (each, each.removeprefix(ollama.PREFIX).removesuffix(":latest"), each.rpartition("/")[2])
        if each != name
    }
    in_ollama = ollama.PREFIX + name.lower()
    if exact := [each for each in names if each.lower() in (in_ollama, f"{in_ollama}:latest")]:
        return f" Ollama's store has it; give {exact[0]}"
    near = difflib.get_close_matches(name.lower()[:200], by_spelling, 3, cutoff=0.8)
    return f" Did you mean {' or '.join(dict.fromkeys(by_spelling[each] for each in near))}?" if near else ""
