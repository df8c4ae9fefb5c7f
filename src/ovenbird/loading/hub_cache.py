"""Hugging Face's cache on this machine. Other tools share it, so a receipt lists the files that Ovenbird put there."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ovenbird.base.disk_cache import Entry

_RECEIPT = "downloaded-by-ovenbird.txt"


def cache_folder() -> Path:
    """Where huggingface_hub keeps its files, by its documented variables: importing it would slow every start."""
    environment = os.environ
    home = environment.get("HF_HOME") or f"{environment.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    folder = environment.get("HF_HUB_CACHE") or environment.get("HUGGINGFACE_HUB_CACHE") or f"{home}/hub"
    return Path(os.path.expandvars(folder)).expanduser()


def repositories() -> Iterator[str]:
    for folder in sorted(cache_folder().glob("models--*--*")):
        yield folder.name.removeprefix("models--").replace("--", "/", 1)


def snapshots(repository: str, revision: str | None = None) -> list[Path]:
    """The download of a revision. For the main branch, also those that it was at before, the newest first."""
    folder = _folder(repository)
    commits = revisions(repository)
    if revision:
        path = folder / "snapshots" / commits.get(revision, revision)
        return [path] if path.is_dir() else []
    if not (main := commits.get("main")):
        return []
    paths = [path for path in folder.glob("snapshots/*") if path.name == main or path.name not in commits.values()]
    try:
        return sorted(paths, key=lambda path: (path.name != main, -path.stat().st_mtime))
    except OSError:
        return []


def revisions(repository: str) -> dict[str, str]:
    """The commit of each revision that was downloaded by name."""
    refs = _folder(repository) / "refs"
    commits = {}
    for path in refs.rglob("*"):
        with suppress(OSError, ValueError):
            commits[path.relative_to(refs).as_posix()] = path.read_text().strip()
    return commits


def note_revision(repository: str, revision: str, snapshot: Path) -> None:
    """The client notes no revision that is a whole commit, which would then pass for an earlier main branch."""
    if revision == snapshot.name:
        with suppress(OSError):
            (_folder(repository) / "refs").mkdir(exist_ok=True)
            (_folder(repository) / "refs" / revision).write_text(revision)


def snapshot_of(path: Path) -> Path | None:
    """The revision that a file lies in, if it is in a cache like this one."""
    return next((folder for folder in path.parents if folder.match("models--*/snapshots/*")), None)


def listing(snapshot: Path) -> set[str]:
    return {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()}


def all_files(repository: str) -> set[Path]:
    """Those of every revision."""
    return {path for path in _folder(repository).glob("snapshots/*/**/*") if path.is_file()}


def has_blob(repository: str, digest: str | None) -> bool:
    """Whether a large file's content is here, by its SHA-256."""
    return bool(digest) and (_folder(repository) / "blobs" / str(digest)).exists()


def note_download(repository: str, path: Path) -> None:
    with suppress(OSError), (_folder(repository) / _RECEIPT).open("a", encoding="utf-8") as receipt:
        receipt.write(_receipt_line(repository, path) + "\n")


def note_start(repository: str) -> None:
    """An empty receipt is enough to show where to look for what a killed download left."""
    with suppress(OSError):
        (_folder(repository) / _RECEIPT).touch()


def all_abandoned() -> list[Entry]:
    """What killed downloads left in any repository that Ovenbird has downloaded from."""
    ours = (repository for repository in repositories() if (_folder(repository) / _RECEIPT).exists())
    return [entry for repository in ours for entry in abandoned(repository)]


def abandoned(repository: str) -> list[Entry]:
    """The files of downloads that were killed. A live one holds the lock of its content's hash."""
    from filelock import FileLock

    folder = _folder(repository)
    found = []
    for path in folder.glob("blobs/*.incomplete"):
        lock = cache_folder() / ".locks" / folder.name / f"{path.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):  # its Timeout is an OSError
            status = path.stat()
            found.append(Entry("downloads", path, status.st_size, status.st_mtime))
    return found


def downloaded_by_us(repository: str, paths: Iterable[Path]) -> set[Path]:
    try:
        lines = set((_folder(repository) / _RECEIPT).read_text("utf-8", "replace").splitlines())
    except OSError:
        return set()
    return {path for path in paths if _receipt_line(repository, path) in lines}


def delete(repository: str, paths: set[Path]) -> int:
    """Returns the bytes freed. The client keeps content that another revision or repository also links to."""
    from huggingface_hub import scan_cache_dir

    doomed = {path.parent.resolve() / path.name for path in paths}
    cache = scan_cache_dir(cache_folder())
    revisions = [revision for repo in cache.repos if repo.repo_id == repository for revision in repo.revisions]
    files = [file for revision in revisions for file in revision.files if file.file_path in doomed]
    deletion = cache.delete_files(*files)
    deletion.execute()
    return deletion.expected_freed_size


def _folder(repository: str) -> Path:
    return cache_folder() / f"models--{repository.replace('/', '--')}"


def _receipt_line(repository: str, path: Path) -> str:
    """With the time, so that a file that was deleted and then fetched by another tool is not taken for ours."""
    return f"{path.lstat().st_mtime_ns} {os.path.relpath(path, _folder(repository))}"
