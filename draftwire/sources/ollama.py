"""Finds a model's GGUF file in Ollama's local store."""

import os
import re
from pathlib import Path

from draftwire.errors import Code, DraftwireError, require
from draftwire.inputs.textfile import read_json

PREFIX = "ollama:"
_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*){0,2})(?::(\w[\w.-]*))?")
_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where its Linux installer keeps them
_LAYER = "application/vnd.ollama.image."


def find_in_ollama(name: str) -> Path:
    if not (parsed := _NAME.fullmatch(short := name.removeprefix(PREFIX))):
        raise DraftwireError(f"model {name!r} is not of the form {PREFIX}NAME:TAG")
    given = parsed[1].split("/")
    relative = Path("manifests", *["registry.ollama.ai", "library"][: 3 - len(given)], *given, parsed[2] or "latest")
    chosen = os.environ.get("OLLAMA_MODELS")
    stores = [Path(store).expanduser() for store in ([chosen] if chosen else ["~/.ollama/models", _SERVICE_STORE])]
    if (store := next((store for store in stores if os.path.isfile(store / relative)), None)) is None:
        where = " or ".join(map(str, stores))
        raise DraftwireError(f"{name!r} is not in {where}; run `ollama pull {short}`", Code.NOT_FOUND)
    try:
        layers = {layer["mediaType"]: layer["digest"] for layer in read_json(store / relative)["layers"]}
        blob = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", layers[f"{_LAYER}model"])
    except (KeyError, TypeError):
        blob = None
    if blob is None:
        raise DraftwireError(f"{store / relative} names no GGUF file", Code.DATA_LOSS)
    require(f"{_LAYER}adapter" not in layers, f"{name!r} has an adapter, which does not load", Code.UNIMPLEMENTED)
    return store / "blobs" / f"sha256-{blob[1]}"
