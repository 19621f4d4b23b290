"""A folder of models as Ollama keeps it."""

import hashlib
import json


def add_model(store, path, gguf, **layers):
    """`path` is the manifest's, below its registry. Each of `layers` is a text, or a value to be stored as JSON."""
    contents = {"model": gguf.read_bytes()} | {
        kind: (value if isinstance(value, str) else json.dumps(value)).encode() for kind, value in layers.items()
    }
    listed, manifest = [], store / "manifests/registry.ollama.ai" / path
    for folder in (store / "blobs", manifest.parent):
        folder.mkdir(parents=True, exist_ok=True)
    for kind, content in contents.items():
        digest = hashlib.sha256(content).hexdigest()
        (store / f"blobs/sha256-{digest}").write_bytes(content)
        listed += [{"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digest}"}]
    manifest.write_text(json.dumps({"schemaVersion": 2, "layers": listed}))
    return manifest
