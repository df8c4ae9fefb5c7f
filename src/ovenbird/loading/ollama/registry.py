"""Pulling from Ollama's registry, which speaks the part of Docker's protocol that fetches manifests and blobs."""

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar

import httpx

from ovenbird.base.cancellation import checkpoint
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.progress import reporter
from ovenbird.base.sizes import readable_size
from ovenbird.formats.open_file import PIECE_BYTES
from ovenbird.loading.ollama import own_store, store
from ovenbird.loading.ollama.name import HOST, Name
from ovenbird.loading.ollama.store import Layer
from ovenbird.loading.remote_file import NetworkError, NotFoundError, Part, RemoteFile, pieces_from, read_range

log = logging.getLogger(__name__)

MAX_MANIFEST_BYTES = 4 << 20
SILENCE_SECONDS = 30
RETRY_SECONDS = (0.1, 1, 2, 4, 8)  # the waits after failures in a row that brought nothing

_MANIFEST_TYPES = "application/vnd.ollama.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json"
_LOOPBACK = re.compile(r"(localhost|127(\.\d+){3})(:\d+)?")
_T = TypeVar("_T")


class Download(str):
    """The task of downloading a blob, for a listener to progress that also wants its `digest`."""

    digest: str

    def __new__(cls, layer: Layer) -> Self:
        task = super().__new__(cls, f"Downloading {layer.kind} {layer.digest[7:19]}")
        task.digest = layer.digest
        return task


class Registry:
    """One model in a registry. Opening it fetches its manifest."""

    def __init__(self, name: Name) -> None:
        self.name = name
        address = _address(name)
        self._client = httpx.Client(
            base_url=f"{address}/v2/{name.namespace}/{name.model}/",
            headers={"User-Agent": "ovenbird", "Accept-Encoding": "identity"},
            follow_redirects=True,  # to wherever the blobs are kept, with no token if that is another host
            timeout=SILENCE_SECONDS,
            trust_env=not _LOOPBACK.fullmatch(address.partition("://")[2]),  # A proxy has a loopback of its own.
        )
        try:
            self.manifest = self._fetch_manifest()
            self.layers = self._checked_layers()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._client.close()

    @property
    def missing_bytes(self) -> int:
        """How much is still to be downloaded."""
        return sum(_size(layer) - _bytes_here(layer) for layer in set(self.layers))

    def open_weights(self) -> RemoteFile:
        layer = next(layer for layer in self.layers if layer.kind == "model")

        def fetch(start: int, stop: int) -> Part:
            with self._get(f"blobs/{layer.digest}", Range=f"bytes={start}-{stop - 1}") as response:
                return read_range(response, start, stop)

        return RemoteFile(str(self.name), _size(layer), lambda start, stop: self._retrying(lambda: fetch(start, stop)))

    def pull(self) -> None:
        """Put the model in Ovenbird's store. What an earlier try has fetched is not fetched again."""
        try:
            with own_store.adding(self.name, self.manifest, checkpoint):
                if (free := shutil.disk_usage(store.own_folder()).free) < self.missing_bytes:
                    raise OSError(f"it needs {readable_size(self.missing_bytes)}, and {readable_size(free)} are free")
                for layer in self.layers:
                    self._obtain(layer)
        except OSError as error:
            advice = "make room, or set OVENBIRD_MODELS to another folder"
            raise ModelError(f"cannot write {self.name} to {store.own_folder()} ({error}); {advice}") from error

    def _fetch_manifest(self) -> bytes:
        """Of a manifest list, that of the model in GGUF."""
        try:
            content = self._read(f"manifests/{self.name.tag}", Accept=_MANIFEST_TYPES)
            if not (children := store.gguf_children(self._parsed(content))):
                return content
            if "layers" in children[0]:
                return json.dumps(children[0]).encode()
            digest = children[0]["digest"]
            content = self._read(f"blobs/{digest}")
        except httpx.HTTPError as error:
            is_absent = isinstance(error, httpx.HTTPStatusError) and error.response.status_code == 404
            raise (NotFoundError if is_absent else NetworkError)(self._explained(error)) from error
        if f"sha256:{hashlib.sha256(content).hexdigest()}" != digest:
            raise ModelError(f"the manifest of {self.name} does not have its digest {digest}; try again later")
        return content

    def _checked_layers(self) -> list[Layer]:
        layers = store.layers_of(self._parsed(self.manifest), f"the manifest of {self.name}")
        if not any(layer.kind == "model" for layer in layers):
            raise ModelError(f"{self.name} has no GGUF file: it is a cloud model or in another format")
        if any(layer.size is None for layer in layers):
            raise ModelError(f"the manifest of {self.name} does not give the size of each layer")
        return layers

    def _parsed(self, content: bytes) -> dict[str, Any]:
        try:
            values = json.loads(content)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise ModelError(f"{self._client.base_url.host} is no registry: its answer for {self.name} is not JSON")
        return values

    def _obtain(self, layer: Layer) -> None:
        path = own_store.blob(layer.digest)
        partial = own_store.partial_of(path)
        report = reporter(Download(layer))
        size = _size(layer)
        with own_store.locked(layer.digest, lambda: report(_bytes_here(layer), size)):
            if _holds(path, layer, report):
                return
            if not partial.exists() and (theirs := _in_ollamas_store(layer)):
                shutil.copyfile(theirs, partial)
            had_a_start = partial.exists()
            if not self._complete(partial, layer, report):
                partial.unlink()
                if not (had_a_start and self._complete(partial, layer, report)):  # The start may have been at fault.
                    partial.unlink(missing_ok=True)
                    cause = f"the {layer.kind} of {self.name} does not have its digest {layer.digest}"
                    raise ModelError(f"{cause}, so it was thrown away; try again")
            partial.replace(path)

    def _complete(self, partial: Path, layer: Layer, report: Callable[[int, int], None]) -> bool:
        """Fetch what the file lacks. Returns whether it is then the layer."""
        size = _size(layer)
        with partial.open("a+b", buffering=0) as file:
            hashed = _hash(file, size, report)

            def fetch_the_rest() -> None:
                with self._get(f"blobs/{layer.digest}", Range=f"bytes={file.tell()}-{size - 1}") as response:
                    for piece in pieces_from(response, file.tell(), size):
                        file.write(piece)
                        hashed.update(piece)
                        report(file.tell(), size)
                if file.tell() < size:
                    raise httpx.ReadError(f"the {layer.kind} ends after {file.tell():,} of {size:,} bytes")

            if file.tell() < size:
                self._retrying(fetch_the_rest, progress=file.tell)
            os.fsync(file.fileno())
            return (file.tell(), f"sha256:{hashed.hexdigest()}") == (size, layer.digest)

    def _retrying(self, attempt: Callable[[], _T], progress: Callable[[], int] = int) -> _T:
        failures = 0
        while True:
            before = progress()
            try:
                return attempt()
            except httpx.HTTPError as error:
                failures = 0 if progress() > before else failures
                is_final = isinstance(error, httpx.HTTPStatusError) and not _may_pass(error.response)
                if is_final or failures == len(RETRY_SECONDS):
                    raise NetworkError(f"{self._explained(error)}; the next pull goes on from here") from error
                log.info("%s; trying again", self._explained(error))
                checkpoint()
                time.sleep(RETRY_SECONDS[failures])
                failures += 1

    def _read(self, path: str, **headers: str) -> bytes:
        with self._get(path, **headers) as response:
            return self._small_body(response)

    def _small_body(self, response: httpx.Response) -> bytes:
        content = b"".join(pieces_from(response, 0, MAX_MANIFEST_BYTES + 1))
        if len(content) > MAX_MANIFEST_BYTES:
            raise ModelError(f"the manifest of {self.name} is over the limit of {readable_size(MAX_MANIFEST_BYTES)}")
        return content

    @contextmanager
    def _get(self, path: str, **headers: str) -> Iterator[httpx.Response]:
        def send() -> httpx.Response:
            return self._client.send(self._client.build_request("GET", path, headers=headers), stream=True)

        response = send()
        if response.status_code == 401:
            response.close()
            self._fetch_token(response.headers.get("www-authenticate", ""))
            response = send()
        with closing(response):
            yield response.raise_for_status()

    def _fetch_token(self, challenge: str) -> None:
        """Some registries give anyone a token, and want it. As in Ollama, only the registry's own host is asked."""
        fields = dict(re.findall(r'(\w+)="([^"]*)"', challenge))
        realm = fields.pop("realm", "")
        base = self._client.base_url
        self._client.headers.pop("Authorization", None)
        if realm.startswith(f"{base.scheme}://{base.netloc.decode()}/") and realm.isprintable():
            with self._client.stream("GET", realm, params=fields) as response:
                token = self._parsed(self._small_body(response.raise_for_status())).get("token")
            if isinstance(token, str) and token.isascii():
                self._client.headers["Authorization"] = f"Bearer {token}"

    def _explained(self, error: httpx.HTTPError) -> str:
        host = self._client.base_url.netloc.decode()
        if not isinstance(error, httpx.HTTPStatusError):
            return f"cannot download {self.name} from {host} ({str(error) or type(error).__name__})"
        status = error.response.status_code
        if status == 404:
            return f"{self.name} was not found on {host}; check its name and tag"
        if status in (401, 403):
            return f"{host} does not give {self.name} to everyone; fetch a private model with `ollama pull`"
        return f"cannot download {self.name} from {host} (status {status})"


def _address(name: Name) -> str:
    if name.host == HOST and (mirror := os.environ.get("OVENBIRD_REGISTRY")):
        if not re.fullmatch(r"https?://[\w.-]+(:\d{1,5})?/?", mirror, re.ASCII):
            raise OptionError(f"OVENBIRD_REGISTRY must be an address such as https://host:5000, not {mirror!r:.80}")
        return mirror.rstrip("/")
    scheme = name.scheme or ("http" if _LOOPBACK.fullmatch(name.host) else "https")
    return f"{scheme}://{name.host}"


def _may_pass(response: httpx.Response) -> bool:
    return response.is_server_error or response.status_code in (408, 429)


def _size(layer: Layer) -> int:
    return layer.size or 0


def _bytes_here(layer: Layer) -> int:
    path = store.blob_path(store.own_folder(), layer.digest)
    for file in (path, own_store.partial_of(path), _in_ollamas_store(layer)):
        if file and file.exists():
            return min(file.stat().st_size, _size(layer))
    return 0


def _in_ollamas_store(layer: Layer) -> Path | None:
    paths = (store.blob_path(folder, layer.digest) for folder in store.ollamas_folders())
    return next((path for path in paths if os.access(path, os.R_OK)), None)


def _holds(path: Path, layer: Layer, report: Callable[[int, int], None]) -> bool:
    """The content is checked again, since the advice for a damaged model is to pull it again."""
    if not path.exists():
        return False
    with path.open("rb") as file:
        return f"sha256:{_hash(file, _size(layer), report).hexdigest()}" == layer.digest


def _hash(file: BinaryIO, size: int, report: Callable[[int, int], None]) -> Any:
    hashed = hashlib.sha256()
    file.seek(0)
    while piece := file.read(PIECE_BYTES):
        hashed.update(piece)
        report(min(file.tell(), size), size)
    return hashed
