"""Deleting what Ovenbird keeps of a model. Nobody else's file is touched."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from ovenbird.base.disk_cache import DiskCache, Entry
from ovenbird.base.errors import ModelError, OvenbirdError
from ovenbird.formats.checkpoint import is_drafter_checkpoint
from ovenbird.loading import hub_cache, hub_files, named, unlisted
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.ollama import own_store
from ovenbird.loading.ollama.name import PREFIX, Name
from ovenbird.loading.sources import Wanted, origin_of
from ovenbird.loading.unlisted import Download


@dataclass
class Removal:
    """The bytes that were freed, and a sentence for each thing that was left."""

    freed: int = 0
    left: list[str] = field(default_factory=list)


def remove(name: str, cache_folder: Path) -> Removal:
    """Delete a named model, or else Ovenbird's copies of a model and what it downloaded for it."""
    cache = DiskCache(cache_folder)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    removal = Removal()
    if name and os.path.lexists(path):
        _remove_copies({path.resolve()}, cache, removal)
        removal.left.append(f"{path} is your own")
        return removal
    if not name.startswith(PREFIX) and named.is_named(name):
        return remove_named(name, cache_folder)
    if download := _download_called(name):
        return remove_download(download, cache_folder)
    if not (name and _remove_copies({path.resolve()}, cache, removal)):  # a copy can outlast its original
        raise ModelError(f"{name} is not on this machine; `ovenbird list` shows what is")
    return removal


def remove_named(name: str, cache_folder: Path) -> Removal:
    with releasing(cache_folder) as removal:
        named.delete_named(name)
    return removal


def remove_download(download: Download, cache_folder: Path) -> Removal:
    """One that a named model runs is only taken off the list."""
    removal = Removal()
    cache = DiskCache(cache_folder)
    if isinstance(download, Name) and not own_store.has(download):
        source = Wanted(str(download), download).find()
        assert source
        _remove_copies({source.path.resolve()}, cache, removal)
        removal.left.append(f"{source.path} is Ollama's; `ollama rm {download}` deletes it")
    elif users := _users_of(download):
        unlisted.add(download)
        removal.left.append(f"its files, until no named model needs them: {', '.join(users)}")
    else:
        _delete(download, cache, removal)
    return removal


@contextmanager
def releasing(cache_folder: Path) -> Iterator[Removal]:
    """For a change to the named models. Afterwards, whatever was kept only for them and is no longer needed goes."""
    removal = Removal()
    cache = DiskCache(cache_folder)
    uploads = _uploads_in_use()
    yield removal
    for folder in uploads - _uploads_in_use():
        _remove_copies({path.resolve() for path in (folder, *folder.rglob("*"))}, cache, removal)
        removal.freed += own_store.remove_upload(folder)
    for note, download in unlisted.downloads().items():
        if not _users_of(download):
            with suppress(ModelError):  # Another tool has deleted it.
                _delete(download, cache, removal)
            note.unlink(missing_ok=True)


def discard_upload(folder: Path) -> None:
    """For one of which no model could be made."""
    if folder not in _uploads_in_use():
        own_store.remove_upload(folder)


def _uploads_in_use() -> set[Path]:
    return {folder for _, text in named.mentions() if (folder := own_store.upload_of(Path(text)))}


def _users_of(download: Download) -> list[str]:
    users: dict[str, None] = {}
    for name, text in named.mentions():
        with suppress(OvenbirdError):  # It is a path, or a mistake.
            if (source := Wanted(text, origin_of(text)).find()) and unlisted.covers(download, source):
                users[name] = None
    return list(users)


def _download_called(text: str) -> Download | None:
    """The one that is here, if only in part."""
    try:
        origin = origin_of(text)
    except ModelError:
        return None
    if isinstance(origin, Reference):
        return origin if _has_files(origin.repository) else None
    return origin if own_store.has(origin) or Wanted(text, origin).find() else None


def _delete(download: Download, cache: DiskCache, removal: Removal) -> None:
    if isinstance(download, Name):
        owners = {entry.owner for entry in cache.entries() if entry.owner and entry.owner.exists()}
        removal.freed += own_store.remove(download)
        _remove_copies({owner for owner in owners if not owner.exists()}, cache, removal)
        return
    _remove_from_hub(download, cache, removal)
    assistant = Reference(download.repository + hub_files.ASSISTANT, None)
    is_whole = not (download.pick or download.revision)
    if is_whole and any(map(is_drafter_checkpoint, hub_cache.snapshots(assistant.repository))):
        _remove_from_hub(assistant, cache, removal)


def _remove_copies(owners: set[Path], cache: DiskCache, removal: Removal) -> bool:
    entries = [entry for entry in cache.entries() + cache.unfinished() if entry.owner in owners]
    _remove_entries(entries, removal)
    return bool(entries)


def _remove_entries(entries: list[Entry], removal: Removal) -> None:
    for entry in entries:
        if entry.remove():
            removal.freed += entry.size
        else:
            removal.left.append(f"{entry.path} is in use or read-only")


def _has_files(repository: str) -> bool:
    return bool(hub_cache.all_files(repository) or hub_cache.abandoned(repository))


def _remove_from_hub(reference: Reference, cache: DiskCache, removal: Removal) -> None:
    repository = reference.repository
    abandoned = hub_cache.abandoned(repository)
    files = _files_meant(reference, interrupted=bool(abandoned))
    _remove_entries(abandoned, removal)
    owners = {file.resolve() for file in files}
    if not reference.pick:
        owners.update(snapshot.resolve() for snapshot in _snapshots_meant(reference))
    _remove_copies(owners, cache, removal)
    if ours := hub_cache.downloaded_by_us(repository, files):
        removal.freed += hub_cache.delete(repository, ours)
    if others := [file for file in files if file.exists()]:
        removal.left.append(
            f"what other tools may need in Hugging Face's cache ({len(others)} of {len(files)} files); "
            f"`hf cache rm model/{repository}` deletes the repository"
        )


def _snapshots_meant(reference: Reference) -> set[Path]:
    """Those of every revision, unless the name has one."""
    if reference.revision:
        return set(hub_cache.snapshots(reference.repository, reference.revision))
    return {snapshot for file in hub_cache.all_files(reference.repository) if (snapshot := hub_cache.snapshot_of(file))}


def _files_meant(reference: Reference, interrupted: bool) -> set[Path]:
    """A repository's last model takes the files that go with it, such as its projector."""
    snapshots = _snapshots_meant(reference)
    everything = {
        file for file in hub_cache.all_files(reference.repository) if hub_cache.snapshot_of(file) in snapshots
    }
    if not reference.pick:
        return everything
    listings = {snapshot: hub_cache.listing(snapshot) for snapshot in snapshots}
    names = set[str]().union(*listings.values())
    try:
        picked = hub_files.pick_files(reference, names)
    except ModelError:
        if not interrupted:
            raise
        picked = []  # its file never arrived
    if not hub_files.model_files(names.difference(picked)) and "config.json" not in names:
        return everything
    return {snapshot / name for snapshot in listings for name in picked} & everything
