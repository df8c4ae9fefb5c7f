"""Models on the Hugging Face Hub. They are kept in its own cache, which other tools share."""

import hashlib
import io
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError, OvenbirdError
from ovenbird.base.progress import reporter
from ovenbird.formats.checkpoint import WEIGHTS, is_drafter_checkpoint, is_whisper_checkpoint, read_json, weight_files
from ovenbird.loading import hub_cache
from ovenbird.loading.hub_files import ASSISTANT, Reference, is_checkpoint, pick_files, rank_drafters, rank_projectors
from ovenbird.loading.remote_file import NetworkError, NotFoundError, Part, RemoteFile, read_range

log = logging.getLogger(__name__)

_HAVE_ASSISTANTS = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt"}
_STALLED_AFTER_SECONDS = 60
_SILENCE_SECONDS = 30

_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Inside the block, a model that is not on this machine is an error and not a download."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def find(reference: Reference) -> Path | None:
    """The model's file or checkpoint folder, if it is here. This costs no network traffic."""
    for snapshot in hub_cache.snapshots(reference.repository, reference.revision):
        with suppress(ModelError):
            if found := find_complete(reference, snapshot):
                return found
    return None


def download(reference: Reference) -> Path:
    """Fetch what is new or missing, and return the model's file or checkpoint folder."""
    return Repository(reference).download(reference)


def search(words: str, limit: int) -> list[Any]:
    """huggingface_hub's `ModelInfo` of the repositories with these words in their names, the most downloaded first."""
    from huggingface_hub import list_models

    wanted: Any = ["config", "downloads", "gated", "gguf", "pipeline_tag", "safetensors", "tags"]
    with _explained(None):
        return list(list_models(search=words, sort="downloads", limit=limit, expand=wanted))


class Repository:
    """One revision of a repository, as the hub lists it. `sizes` has the bytes of each file."""

    def __init__(self, reference: Reference) -> None:
        from huggingface_hub import list_repo_tree

        if _offline.get():
            raise ModelError(f"{reference} is not on this machine; fetch it with `ovenbird pull`")
        self._reference = reference
        self._name = reference.repository
        self._revision = reference.revision
        with _explained(reference):
            tree: list[Any] = list(list_repo_tree(self._name, recursive=True, revision=self._revision))
        files = [entry for entry in tree if hasattr(entry, "size")]
        self.sizes: dict[str, int] = {file.path: file.size for file in files}
        self._digests = {file.path: file.lfs.sha256 for file in files if file.lfs}

    def files_of(self, reference: Reference) -> list[str]:
        """The large files of a model. Its own come last: with them, a snapshot is whole."""
        if is_checkpoint(reference, self.sizes):
            return [WEIGHTS] if WEIGHTS in self.sizes else weight_files(self.settings_folder)
        files = pick_files(reference, self.sizes)
        return rank_projectors(files[0], self.sizes)[:1] + rank_drafters(files[0], self.sizes)[:1] + files

    def missing_bytes(self, reference: Reference) -> int:
        """How much of a model is still to be downloaded."""
        here = hub_cache.listing(snapshots[0]) if (snapshots := hub_cache.snapshots(self._name, self._revision)) else ()

        def is_here(file: str) -> bool:
            return hub_cache.has_blob(self._name, self._digests[file]) if file in self._digests else file in here

        return sum(self.sizes.get(file, 0) for file in self.files_of(reference) if not is_here(file))

    @cached_property
    def settings_folder(self) -> Path:
        """A checkpoint without its weights. The rest is checked, so that no gigabytes go on a model that cannot run."""
        from ovenbird.loading.convert import CHECKPOINT_FILES, check_checkpoint, check_tokenizer

        folder = self._download_file("config.json").parent
        is_language_model = not is_whisper_checkpoint(folder)
        if is_language_model:
            check_checkpoint(folder)
        for file in self.sizes:
            if file != "config.json" and any(fnmatchcase(file, pattern) for pattern in CHECKPOINT_FILES):
                self._download_file(file)
        if is_language_model and not is_drafter_checkpoint(folder):
            check_checkpoint(folder)  # again, as a file of its own may say how the weights are quantised
            check_tokenizer(folder)
        return folder

    def open(self, file: str) -> RemoteFile:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        url = hf_hub_url(self._name, file, revision=self._revision)

        def fetch(start: int, stop: int) -> Part:
            headers = build_hf_headers() | {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
            request = get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=_SILENCE_SECONDS)
            with _explained(self._reference), request as response:
                hf_raise_for_status(response)
                return read_range(response, start, stop)

        return RemoteFile(f"{self._name}/{file}", self.sizes.get(file, 0), fetch)

    def download(self, reference: Reference) -> Path:
        _sweep(self._name)
        folder = self.settings_folder if is_checkpoint(reference, self.sizes) else None
        if folder:
            self._download_assistant(folder)
        paths = {file: self._download_file(file) for file in self.files_of(reference)}
        _sweep(self._name)
        return folder or paths[pick_files(reference, self.sizes)[0]]

    def _download_assistant(self, folder: Path) -> None:
        """Gemma 4's drafter is a repository of its own. Most fine-tuned models have none."""
        if read_json(folder / "config.json").get("model_type") in _HAVE_ASSISTANTS and not self._revision:
            try:
                download(Reference(self._name + ASSISTANT, None))
            except ModelError as error:
                log.info("%s goes without an assistant: %s", self._name, error)

    def _download_file(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        log.info("fetching %s from %s", file, self._name)
        earlier = hub_cache.all_files(self._name)
        digest = self._digests.get(file)
        is_new = not hub_cache.has_blob(self._name, digest)
        bar = _unseen_bar(self._name, file)
        with _explained(self._reference):
            path = Path(
                hf_hub_download(
                    self._name, file, revision=self._revision, cache_dir=hub_cache.cache_folder(), tqdm_class=bar
                )
            )
        if path not in earlier:
            hub_cache.note_download(self._name, path)
            if digest and is_new:
                self._check(path, digest)
        if self._revision and (snapshot := hub_cache.snapshot_of(path)):
            hub_cache.note_revision(self._name, self._revision, snapshot)
        return path

    def _check(self, path: Path, digest: str) -> None:
        """The client checks only a file's size. If the branch has moved on, the file's link has the newer digest."""
        with path.open("rb") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
        if found != digest and not (path.is_symlink() and path.readlink().name == found):
            path.resolve().unlink()
            path.unlink(missing_ok=True)
            cause = f"{path.name} of {self._name} does not have its digest sha256:{digest}"
            raise ModelError(f"{cause}, so it was thrown away; try again")


def _sweep(repository: str) -> None:
    """Delete what killed downloads left, unless the client can resume it: then its name is only the hash.

    A file that has just grown is spared, since locks do not work on every shared disk.
    """
    for entry in hub_cache.abandoned(repository):
        if len(entry.path.suffixes) > 1 and time.time() - entry.last_used > _STALLED_AFTER_SECONDS:
            entry.remove()


def find_complete(reference: Reference, snapshot: Path) -> Path | None:
    listing = hub_cache.listing(snapshot)
    if is_checkpoint(reference, listing):
        has_vocabulary = not _VOCABULARIES.isdisjoint(listing) or is_drafter_checkpoint(snapshot)
        return snapshot if has_vocabulary and listing.issuperset(weight_files(snapshot)) else None
    files = pick_files(reference, listing)
    return snapshot / files[0] if listing.issuperset(files) else None


def _unseen_bar(repository: str, file: str) -> Any:
    """A class of progress bar that passes huggingface_hub's progress on, and draws nothing."""
    from tqdm import tqdm

    report = reporter(f"Downloading {file}")
    bars = []

    class Unseen(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)  # some releases of the client pass it, and tqdm refuses it
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
            bars.append(self)
            hub_cache.note_start(repository)

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:  # a file may have two bars, for the bytes received and the bytes written
                report(max(bar.n for bar in (self, *bars)), max(bar.total or 0 for bar in (self, *bars)))

    return Unseen


@contextmanager
def _explained(reference: Reference | None) -> Iterator[None]:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{reference} is gated: accept its terms on its Hugging Face page, then {log_in}") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{reference}: the repository has no such branch, tag or commit") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        cause = f"{reference} is neither a file here nor a repository on the Hugging Face Hub"
        advice = f"check the name, and if it is private, {log_in}. For Ollama's registry, pull ollama:{reference}"
        raise NotFoundError(f"{cause}; {advice}") from error
    except OvenbirdError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP and storage libraries it uses
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        if reference is None:
            raise NetworkError(f"cannot search the Hugging Face Hub ({cause}); check the network") from error
        advice = "check the name, the network and the disk"
        raise NetworkError(f"cannot download {reference} ({cause}); {advice}") from error
