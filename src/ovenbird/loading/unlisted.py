"""Downloads that the user has removed, but that a named model still runs. They go when the last such model does.

Each is a file in Ovenbird's store that holds the download's full name.
"""

from contextlib import suppress
from pathlib import Path

from ovenbird.base.disk_cache import cache_key
from ovenbird.base.errors import OvenbirdError
from ovenbird.base.files import atomic_path
from ovenbird.loading import hub
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.ollama import own_store, store
from ovenbird.loading.ollama.name import PREFIX, Name
from ovenbird.loading.sources import Source, origin_of

Download = Reference | Name


def add(download: Download) -> None:
    text = f"hf.co/{download}" if isinstance(download, Reference) else f"{PREFIX}{download}"
    folder = own_store.writable_folder() / "unlisted"
    folder.mkdir(parents=True, exist_ok=True)
    with atomic_path(folder / cache_key(text)) as partial:
        partial.write_text(text, "utf-8")


def downloads() -> dict[Path, Download]:
    """Each by the file that notes it."""
    found = {}
    for path in (store.own_folder() / "unlisted").glob("[!.]*"):
        with suppress(OSError, ValueError, OvenbirdError):
            found[path] = origin_of(path.read_text("utf-8"))
    return found


def discard(source: Source) -> None:
    """List a model again."""
    for path, download in downloads().items():
        if covers(download, source):
            path.unlink(missing_ok=True)


def covers(download: Download, source: Source) -> bool:
    """Whether removing the download would take the source's files."""
    if isinstance(download, Name):
        return source.manifest is not None and source.manifest.name.lower() == download.key
    if not source.reference or source.reference.repository != download.repository:
        return False
    if download.revision not in (None, source.reference.revision):
        return False
    return not download.pick or hub.find(download._replace(revision=source.reference.revision)) == source.path
