"""Stand-ins on loopback for the Hugging Face Hub and for Ollama's registry, and a machine with no models yet."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote

import pytest

from tests.support import fixture_path, write_gguf

_LARGE_FILES = (".gguf", ".safetensors")


class Handler(BaseHTTPRequestHandler):
    """The server's `cut`, `stalled` and `spoiled` are endings of paths. They spare a request for a file's header."""

    def do_GET(self):
        self.answer(with_body=True)

    def do_HEAD(self):
        self.answer(with_body=False)

    def answer(self, with_body):
        server = self.server
        path, _, query = self.path.partition("?")
        server.requests.append(path)
        status, headers, body = self.route(unquote(path), parse_qs(query))
        size = len(body)
        start, stop = 0, size
        if path.endswith(server.spoiled):
            body = body[:-1] + bytes([body[-1] ^ 1])
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if asked and status == 200 and server.honours_ranges:
            start, stop = int(asked[1]), min(size, int(asked[2] or size) + 1)
            status, headers = 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{size}"}
        self.send_response(status)
        for key, value in (headers | {"Content-Length": stop - start}).items():
            self.send_header(key, value)
        self.end_headers()
        if not with_body:
            return
        is_broken = stop == size and path.endswith(server.cut + server.stalled)
        sent = body[start : max(start, size // 2) if is_broken else stop]
        server.sent += len(sent)
        server.ranges += [(start, stop)] if status == 206 else []
        with suppress(ConnectionError):
            self.wfile.write(sent)
            if is_broken and server.stalled:
                server.has_stalled = True
                self.rfile.read()  # until the client is gone

    def log_message(self, *_):
        pass


class Hub(Handler):
    """`repositories` has the files of each name, or of each `name@revision`."""

    def route(self, path, query):
        if path == "/api/models":
            self.server.query = query
            return 200, {}, json.dumps(self.server.found).encode()
        owner, name, _, revision, *file = path.removeprefix("/api/models").strip("/").split("/")
        repositories = self.server.repositories
        if f"{owner}/{name}" not in repositories:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        files = repositories.get(f"{owner}/{name}" + ("" if revision == "main" else f"@{revision}"))
        if files is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if not file:
            return 200, {}, json.dumps([_listed(path, content) for path, content in files.items()]).encode()
        if owner == "gated":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        body = files["/".join(file)]
        commit = revision if len(revision) == 40 else hashlib.sha1(revision.encode()).hexdigest()
        return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest()}, body


def _listed(path, content):
    entry = {"type": "file", "path": path, "size": len(content), "oid": "0"}
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 0}
    return entry | {"lfs": large} if path.endswith(_LARGE_FILES) else entry


class Registry(Handler):
    """As Ollama's, it sends whoever asks for a blob to another host: here, `localhost`. It may want a `token`."""

    def route(self, path, query):
        server = self.server
        if path == "/token":
            return 200, {}, json.dumps({"token": server.token}).encode()
        if path.startswith("/storage/"):
            server.leaked = server.leaked or "Authorization" in self.headers
            return 200, {}, server.blobs[path.removeprefix("/storage/")]
        if server.token and self.headers.get("Authorization") != f"Bearer {server.token}":
            return 401, {"WWW-Authenticate": f'Bearer realm="{server.url}/token",service="s",scope="pull"'}, b""
        _, _, namespace, model, kind, name = path.split("/")
        if kind == "manifests" and (manifest := server.manifests.get(f"{namespace}/{model}:{name}")):
            return 200, {"Content-Type": "application/vnd.docker.distribution.manifest.v2+json"}, manifest
        if kind == "blobs" and name in server.blobs:
            if self.command == "HEAD":
                return 200, {}, server.blobs[name]
            return 307, {"Location": f"http://localhost:{server.server_port}/storage/{name}"}, b""
        return 404, {}, b'{"errors": [{"code": "MANIFEST_UNKNOWN"}]}'


@contextmanager
def running(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.requests = []
    server.sent = 0
    server.ranges = []
    server.cut = server.stalled = server.spoiled = ()
    server.has_stalled = False
    server.honours_ranges = True
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def digest_of(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Every store of models is an empty one of the test's own, for this process and for those that it starts."""
    places = SimpleNamespace(
        config=tmp_path / "settings/config.toml",
        store=tmp_path / "store",
        ollama=tmp_path / "ollama",
        hub=tmp_path / "hub",
    )
    places.config.parent.mkdir()
    monkeypatch.setenv("OVENBIRD_CONFIG", str(places.config))
    monkeypatch.setenv("OVENBIRD_MODELS", str(places.store))
    monkeypatch.setenv("OLLAMA_MODELS", str(places.ollama))
    monkeypatch.setenv("HF_HUB_CACHE", str(places.hub))
    monkeypatch.setenv("OVENBIRD_CACHE_DIR", str(tmp_path))
    return places


@pytest.fixture
def registry(machine, monkeypatch):
    """It stands for Ollama's own. Its `add` publishes a model with these layers, and returns the manifest."""

    def layer(kind, content):
        server.blobs[digest_of(content)] = content
        return {"mediaType": kind, "digest": digest_of(content), "size": len(content)}

    def add(name, **contents):
        contents = {"model": fixture_path("models/llama/model.gguf").read_bytes()} | contents
        manifest = {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": layer("application/vnd.docker.container.image.v1+json", b'{"model_format": "gguf"}'),
            "layers": [layer(f"application/vnd.ollama.image.{kind}", content) for kind, content in contents.items()],
        }
        server.manifests[name] = json.dumps(manifest).encode()
        return server.manifests[name]

    with running(Registry) as server:
        server.manifests = {}
        server.blobs = {}
        server.token = None
        server.leaked = False
        server.add = add
        monkeypatch.setenv("OVENBIRD_REGISTRY", server.url)
        monkeypatch.setattr("ovenbird.loading.ollama.registry.RETRY_SECONDS", (0, 0))
        yield server


@pytest.fixture
def hub(machine, tmp_path, monkeypatch):
    """The real client asks this one, in the test's process and in those that `python` starts."""
    import huggingface_hub.hf_api

    def folder(name):
        return {path.name: path.read_bytes() for path in fixture_path(name).iterdir()}

    def python(*arguments, **variables):
        return subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)

    checkpoint, shards = folder("models/llama/checkpoint"), folder("split")
    model = fixture_path("models/llama/model.gguf").read_bytes()
    projector = write_gguf(tmp_path / "projector", {"general.architecture": "clip"}).read_bytes()
    with running(Hub) as server:
        server.repositories = {
            "owner/checkpoint": checkpoint | {"pytorch_model.bin": b"unwanted", "onnx/model.onnx": b"unwanted"},
            "owner/gguf": {name.replace("llama", "F16/llama-F16"): data for name, data in shards.items()},
            "owner/exotic": checkpoint | {"config.json": b'{"model_type": "exotic"}'},
            "owner/words": checkpoint | {"tokenizer.json": b'{"model": {"type": "WordLevel", "vocab": {"a": 0}}}'},
            "owner/modelopt": checkpoint | {"hf_quant_config.json": b'{"quantization": {"quant_algo": "W4A8_AWQ"}}'},
            "owner/seeing": {"X-F16.gguf": model, "X-Q8_0.gguf": model + b"\0", "mmproj-F16.gguf": projector},
            "gated/model": checkpoint,
        }
        server.repositories["owner/gguf"]["llama-Q8_0.gguf"] = b"unwanted"
        server.python = python
        # The client reads its variables as it is imported, which has happened in this process.
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        variables = {"HF_ENDPOINT": server.url, "HF_HOME": str(tmp_path / "home"), "HF_TOKEN": ""}
        for name, value in (variables | {"HF_HUB_DISABLE_TELEMETRY": "1"}).items():
            monkeypatch.setenv(name, value)
        yield server
