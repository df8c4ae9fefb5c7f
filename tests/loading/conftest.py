import hashlib
import json

import pytest

from ovenbird.base.options import Options
from tests.loading.stand_ins import hub, machine, registry  # noqa: F401 (fixtures)


@pytest.fixture
def options(tmp_path):
    return Options(device="reference", cache_dir=tmp_path / "cache")


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """A function that puts a model with these layers in a store laid out as Ollama's."""
    store = tmp_path / "ollama"
    monkeypatch.setenv("OLLAMA_MODELS", str(store))
    (store / "blobs").mkdir(parents=True)

    def blob(content):
        digest = hashlib.sha256(content).hexdigest()
        if not (path := store / f"blobs/sha256-{digest}").exists():
            path.write_bytes(content)
        return {"digest": f"sha256:{digest}"}

    def add(place, config=b"{}", **contents):
        layers = [{"mediaType": f"application/vnd.ollama.image.{kind}"} | blob(data) for kind, data in contents.items()]
        manifest = store / "manifests" / place
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"schemaVersion": 2, "config": blob(config), "layers": layers}))
        return manifest

    return add
