"""Models on the Hugging Face Hub. They are kept in its own cache, which other tools share."""

import io
import logging
import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import INDEX, WEIGHTS, is_whisper_checkpoint, weight_files
from ovenbird.formats.gguf import SHARD_NAME
from ovenbird.loading.progress import reporter

log = logging.getLogger(__name__)

MODEL_SUFFIXES = (".gguf", ".litertlm", ".task", ".bin")

_REFERENCE = re.compile(r"(?:hf\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w./+-]{1,255}))?", re.ASCII)
_MODEL_FILE = re.compile(r".*\.(?:gguf|litertlm|task)|(?:.*/)?ggml-.*\.bin")
_COMPANION_FILE = re.compile(r"mmproj|(?:^|/)mtp-|imatrix(?:_\w+)?\.gguf$", re.IGNORECASE)
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"}
_DEFAULT_PICK = "Q4_K_M"


class Reference(NamedTuple):
    """A repository and, for one with several models, a quantisation or a file's name."""

    repository: str
    pick: str | None

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        parsed = _REFERENCE.fullmatch(text)
        mistyped_path = parsed and not parsed[2] and text.endswith((*MODEL_SUFFIXES, ".safetensors"))
        return cls(*parsed.groups()) if parsed and not mistyped_path else None

    def __str__(self) -> str:
        return f"{self.repository}:{self.pick}" if self.pick else self.repository


def fetch(reference: Reference, *, refresh: bool = False) -> Path:
    """The model's file or checkpoint folder. One that is already here costs no network traffic, unless `refresh`."""
    if not refresh:
        for snapshot in _snapshots(reference.repository):
            with suppress(ModelError):
                if found := _find_complete(reference, snapshot):
                    return found
    with _explained(reference):
        return _download(reference)


def pick_files(reference: Reference, listing: Collection[str]) -> list[str]:
    """The one file, or all the shards, that `reference` names among a repository's files."""
    models: dict[str, list[str]] = {}
    for file in sorted(listing):
        if _MODEL_FILE.fullmatch(file) and not _COMPANION_FILE.search(file):
            shard = SHARD_NAME.fullmatch(file)
            key = f"{shard['stem']}.gguf" if shard else file
            if key not in listing or not shard:  # some repositories hold a model both whole and in shards
                models[key] = _shard_names(shard["stem"], int(shard["count"])) if shard else [file]
    if not models:
        if reference.pick:
            advice = f"for a checkpoint, name {reference.repository} alone and use `quantize`"
            raise ModelError(f"{reference}: the repository has no GGUF file or bundle; {advice}")
        raise ModelError(f"{reference} has no GGUF file, bundle, or config.json with safetensors; choose another")
    pick = reference.pick or _DEFAULT_PICK
    label = rf"(?:^|[-._/]){re.escape(pick)}"
    for matches in (
        [key for key, files in models.items() if pick in (key, *files)],
        [key for key in models if re.search(rf"(?<!UD){label}\.\w+$", key, re.IGNORECASE)],  # UD-Q4_K_M is another
        [key for key in models if re.search(rf"{label}[-./]", key, re.IGNORECASE)],
        [] if reference.pick else list(models),
    ):
        if len(matches) == 1:
            return models[matches[0]]
        if matches:
            break
    cause = "names more than one file" if matches else "matches no file"
    raise ModelError(f"{reference} {cause}; after the colon, name one of: {', '.join((matches or list(models))[:40])}")


def _shard_names(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, max(count, 1) + 1)]


def _is_checkpoint(reference: Reference, listing: Collection[str]) -> bool:
    return not reference.pick and "config.json" in listing and (WEIGHTS in listing or INDEX in listing)


def _cache_folder() -> Path:
    """Where huggingface_hub keeps its files, by its documented variables: importing it would slow every start."""
    environment = os.environ
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser()


def _snapshots(repository: str) -> list[Path]:
    """The downloaded revisions: the main branch's, then those that it was at before, the newest first."""
    folder = _cache_folder() / f"models--{repository.replace('/', '--')}"
    try:
        main = (folder / "refs/main").read_text().strip()
        return sorted(folder.glob("snapshots/*"), key=lambda path: (path.name != main, -path.stat().st_mtime))
    except (OSError, ValueError):
        return []


def _find_complete(reference: Reference, snapshot: Path) -> Path | None:
    listing = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}
    if _is_checkpoint(reference, listing):
        whole = listing.issuperset(weight_files(snapshot)) and not _VOCABULARIES.isdisjoint(listing)
        return snapshot if whole else None
    files = pick_files(reference, listing)
    return snapshot / files[0] if listing.issuperset(files) else None


def _download(reference: Reference) -> Path:
    from huggingface_hub import list_repo_files

    listing = list_repo_files(reference.repository)
    if not _is_checkpoint(reference, listing):
        paths = [_download_file(reference, file) for file in pick_files(reference, listing)]
        return paths[0]

    from ovenbird.loading.convert import CHECKPOINT_FILES, check_checkpoint

    folder = _download_file(reference, "config.json").parent
    if not is_whisper_checkpoint(folder):
        check_checkpoint(folder)  # before gigabytes are spent on a model that cannot run
    for file in listing:
        if file != "config.json" and any(fnmatchcase(file, pattern) for pattern in CHECKPOINT_FILES):
            _download_file(reference, file)
    for file in [WEIGHTS] if WEIGHTS in listing else weight_files(folder):  # last: with them, a snapshot is whole
        _download_file(reference, file)
    return folder


def _download_file(reference: Reference, file: str) -> Path:
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    report, bars = reporter(f"Downloading {file}"), []

    class Unseen(tqdm):
        """Passes huggingface_hub's progress on, and draws nothing."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            options.pop("name", None)  # some releases of the client pass it, and tqdm refuses it
            super().__init__(*arguments, **options | {"file": io.StringIO(), "disable": False})
            bars.append(self)

        def display(self, *_: Any, **__: Any) -> None:
            if self.total:  # a file may have two bars, for the bytes received and the bytes written
                report(max(bar.n for bar in (self, *bars)), max(bar.total or 0 for bar in (self, *bars)))

    log.info("fetching %s from %s", file, reference.repository)
    return Path(hf_hub_download(reference.repository, file, cache_dir=_cache_folder(), tqdm_class=Unseen))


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
