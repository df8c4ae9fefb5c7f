"""Models on the Hugging Face Hub. They are kept in its own cache, which other tools share."""

import io
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.base.progress import reporter
from ovenbird.formats.checkpoint import WEIGHTS, is_drafter_checkpoint, is_whisper_checkpoint, read_json, weight_files
from ovenbird.loading import hub_cache
from ovenbird.loading.hub_files import ASSISTANT, Reference, is_checkpoint, pick_files, rank_drafters, rank_projectors

log = logging.getLogger(__name__)

_HAVE_ASSISTANTS = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt"}
_STALLED_AFTER_SECONDS = 60

_offline = ContextVar("offline", default=False)


@contextmanager
def offline() -> Iterator[None]:
    """Inside the block, a model that is not on this machine is an error and not a download."""
    token = _offline.set(True)
    try:
        yield
    finally:
        _offline.reset(token)


def fetch(reference: Reference, *, refresh: bool = False) -> Path:
    """The model's file or checkpoint folder. One that is already here costs no network traffic, unless `refresh`."""
    if not refresh:
        for snapshot in hub_cache.snapshots(reference.repository):
            with suppress(ModelError):
                if found := find_complete(reference, snapshot):
                    return found
    if _offline.get():
        raise ModelError(f"{reference} is not on this machine; fetch it with `ovenbird pull`")
    _sweep(reference.repository)
    with _explained(reference):
        path = _download(reference)
    _sweep(reference.repository)
    return path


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


def _download(reference: Reference) -> Path:
    from huggingface_hub import list_repo_files

    listing = list_repo_files(reference.repository)
    if is_checkpoint(reference, listing):
        return _download_checkpoint(reference, listing)
    files = pick_files(reference, listing)
    for companion in rank_projectors(files[0], listing)[:1] + rank_drafters(files[0], listing)[:1]:
        _download_file(reference, companion)  # first: with the weights, a snapshot is whole
    paths = [_download_file(reference, file) for file in files]
    return paths[0]


def _download_checkpoint(reference: Reference, listing: list[str]) -> Path:
    """The small files come first, so that no gigabytes are spent on a model that cannot run."""
    from ovenbird.loading.convert import CHECKPOINT_FILES, check_checkpoint, check_tokenizer

    folder = _download_file(reference, "config.json").parent
    is_language_model = not is_whisper_checkpoint(folder)
    if is_language_model:
        check_checkpoint(folder)
    for file in listing:
        if file != "config.json" and any(fnmatchcase(file, pattern) for pattern in CHECKPOINT_FILES):
            _download_file(reference, file)
    if is_language_model and not is_drafter_checkpoint(folder):
        check_checkpoint(folder)  # again, as a file of its own may say how the weights are quantised
        check_tokenizer(folder)
        _download_assistant(reference, folder)
    for file in [WEIGHTS] if WEIGHTS in listing else weight_files(folder):
        _download_file(reference, file)
    return folder


def _download_assistant(reference: Reference, folder: Path) -> None:
    """Gemma 4's drafter is a repository of its own. Most fine-tuned models have none."""
    if read_json(folder / "config.json").get("model_type") in _HAVE_ASSISTANTS:
        try:
            fetch(Reference(reference.repository + ASSISTANT, None), refresh=True)
        except ModelError as error:
            log.info("%s goes without an assistant: %s", reference, error)


def _download_file(reference: Reference, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    report = reporter(f"Downloading {file}")
    bars = []

    class Unseen(tqdm):
        """A progress bar that passes huggingface_hub's progress on, and draws nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)  # some releases of the client pass it, and tqdm refuses it
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
            bars.append(self)
            hub_cache.note_start(reference.repository)

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:  # a file may have two bars, for the bytes received and the bytes written
                report(max(bar.n for bar in (self, *bars)), max(bar.total or 0 for bar in (self, *bars)))

    log.info("fetching %s from %s", file, reference.repository)
    earlier = hub_cache.all_files(reference.repository)
    path = Path(hf_hub_download(reference.repository, file, cache_dir=hub_cache.cache_folder(), tqdm_class=Unseen))
    if path not in earlier:
        hub_cache.note_download(reference.repository, path)
    return path


@contextmanager
def _explained(reference: Reference) -> Iterator[None]:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    try:
        yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{reference} is gated: accept its terms on its Hugging Face page, then {log_in}") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        cause = "is neither a file here nor a repository on the Hugging Face Hub"
        raise ModelError(f"{reference} {cause}; check the name, and if it is private, {log_in}") from error
    except ModelError:
        raise
    except Exception as error:  # the client passes on the errors of whichever HTTP and storage libraries it uses
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise ModelError(f"cannot download {reference} ({cause}); check the name, the network and the disk") from error
