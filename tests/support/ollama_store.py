"""Writes a store as Ollama keeps it."""

import hashlib
import json

LIBRARY = "manifests/registry.ollama.ai/library"


class Store:
    def __init__(self, folder):
        self.folder = folder
        (folder / "blobs").mkdir()

    def blob(self, content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (self.folder / f"blobs/sha256-{digest}").write_bytes(content)
        return f"sha256:{digest}"

    def manifest(self, **layers):
        kind = "application/vnd.ollama.image."
        return {"layers": [{"mediaType": kind + name, "digest": self.blob(each)} for name, each in layers.items()]}

    def write(self, path, manifest):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_text(json.dumps(manifest))
