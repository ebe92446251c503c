"""Finds a model in Ollama's local store: its GGUF file, and the defaults that its Modelfile set."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.textfile import read_json, read_json_object, read_text

PREFIX = "ollama:"
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*){0,2})(?::(\w[\w.-]*))?")
_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where its Linux installer keeps them
_MANIFEST_FOLDERS = {"manifests-v2": "ollama.com", "manifests": "registry.ollama.ai"}  # with the default host in each
_LAYER = "application/vnd.ollama.image."
_PARAMETER_NAMES = {"repeat_penalty": "repetition_penalty", "num_predict": "max_tokens"}


class OllamaModel(NamedTuple):
    layers: dict[str, Path]  # by their kind, such as "model" or "system"

    @property
    def file(self) -> Path:
        return self.layers["model"]

    def parameters(self) -> dict[str, Any]:
        """Return the Modelfile's parameters, with the names that a request has for them."""
        stored = read_json_object(self.layers["params"]) if "params" in self.layers else {}
        return {_PARAMETER_NAMES.get(name, name): value for name, value in stored.items()}

    def messages(self) -> list[Any]:
        """Return the Modelfile's system prompt and example turns."""
        system = [{"role": "system", "content": read_text(self.layers["system"])}] if "system" in self.layers else []
        turns = read_json(self.layers["messages"]) if "messages" in self.layers else []
        require(isinstance(turns, list), "the Ollama model's messages are not a list", Code.DATA_LOSS)
        return [*system, *turns]


def _find_in_any_case(folder: Path, parts: Sequence[str]) -> Path | None:
    for part in parts:
        children = sorted(folder.iterdir()) if os.access(folder, os.R_OK) and folder.is_dir() else []
        matches = [child for child in children if child.name.lower() == part.lower()]
        if not matches:
            return None
        folder = folder / part if folder / part in matches else matches[0]
    return folder if folder.is_file() else None


def _blob(store: Path, digest: str) -> Path:
    if not (found := re.fullmatch(r"sha256[:-]([0-9a-f]{64})", digest)):
        raise KeyError(digest)
    return store / "blobs" / f"sha256-{found[1]}"


def _read_manifest(store: Path, path: Path) -> OllamaModel:
    try:
        manifest = read_json(path)
        if "manifests" in manifest:  # a list, with one child for each format
            children = {child.get("format", "gguf"): child for child in reversed(manifest["manifests"])}
            manifest = read_json(_blob(store, children["gguf"]["digest"]))
        digests = {layer["mediaType"].removeprefix(_LAYER): layer["digest"] for layer in manifest["layers"]}
        layers = {kind: _blob(store, digest) for kind, digest in digests.items()}
    except (AttributeError, KeyError, TypeError):
        layers = {}
    require("model" in layers, f"{path} names no GGUF file", Code.DATA_LOSS)
    return OllamaModel(layers)


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    return [Path(store).expanduser() for store in ([chosen] if chosen else ["~/.ollama/models", _SERVICE_STORE])]


def manifests() -> dict[str, Path]:
    """Return the manifest of each model in the store, by the model's shortest name."""
    found: dict[str, Path] = {}
    for store in _stores():
        for folder, host in _MANIFEST_FOLDERS.items():
            for path in (store / folder).glob("*/*/*/[!.]*") if os.access(store / folder, os.R_OK) else ():
                name = path.parent.relative_to(store / folder).as_posix()
                short = name.removeprefix(f"{host}/library/").removeprefix(f"{host}/")
                found.setdefault(f"{PREFIX}{short}:{path.name}", path)
    return found


def find_model(name: str) -> OllamaModel:
    if not (parsed := _NAME.fullmatch(short := name.removeprefix(PREFIX))):
        raise DraftwireError(f"model {name!r} is not of the form {PREFIX}NAME:TAG")
    given = [*parsed[1].split("/"), parsed[2] or "latest"]
    if len(given) == 4 and given[0] in _MANIFEST_FOLDERS.values():
        del given[0]
    stores = _stores()
    for store in stores:
        for folder, host in _MANIFEST_FOLDERS.items():
            if manifest := _find_in_any_case(store / folder, [*[host, "library"][: 4 - len(given)], *given]):
                model = _read_manifest(store, manifest)
                problem = f"{name!r} has an adapter, which does not load"
                require("adapter" not in model.layers, problem, Code.UNIMPLEMENTED)
                return model
    raise DraftwireError(
        f"{name!r} is not in {' or '.join(map(str, stores))}; run `ollama pull {short}`", Code.NOT_FOUND
    )
