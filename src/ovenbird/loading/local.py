"""The models on this machine: in the hub's cache, in Ollama's store, or at a path that Ovenbird keeps a copy of."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from ovenbird.base.disk_cache import DiskCache, Entry
from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import is_drafter_checkpoint, weight_files
from ovenbird.formats.gguf import SHARD_NAME
from ovenbird.loading import hub, hub_cache, hub_files
from ovenbird.loading.convert import check_checkpoint
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.model_formats import CHECKPOINT, Format, format_of
from ovenbird.loading.ollama import store as ollama
from ovenbird.loading.sources import name_of

Store = Literal["hub", "ollama", "path"]


@dataclass(frozen=True)
class LocalModel:
    """A model on this machine.

    `name` opens it offline, and `label` is what its engine is called. `cached` is the size of our copies.
    """

    name: str
    label: str
    store: Store
    format: Format
    path: Path
    size: int
    modified: float
    cached: int = 0


@dataclass
class Removal:
    """The bytes that `remove` freed, and a sentence for each thing that it left."""

    freed: int = 0
    left: list[str] = field(default_factory=list)


def local_models(cache_folder: Path) -> list[LocalModel]:
    """The newest first. What is incomplete, or is no model that Ovenbird knows, is left out."""
    cached: dict[Path, int] = {}
    for entry in DiskCache(cache_folder).entries():
        if owner := entry.owner:
            cached[owner] = cached.get(owner, 0) + entry.size
    models: dict[str, LocalModel] = {}
    for model in (*_in_hub_cache(), *_in_ollama()):
        models.setdefault(model.name, replace(model, cached=cached.get(model.path.resolve(), 0)))
    stored = {model.path.resolve() for model in models.values()}
    for path in cached.keys() - stored:
        if not path.is_relative_to(hub_cache.cache_folder().resolve()):  # not an earlier revision
            with suppress(ModelError, OSError):
                model = _describe(str(path), name_of(path), "path", path, _files_of(path))
                models[model.name] = replace(model, cached=cached[path])
    return sorted(models.values(), key=lambda model: (-model.modified, model.name))


def remove(name: str, cache_folder: Path) -> Removal:
    """Delete Ovenbird's copies of a model, and what it downloaded for it. Nobody else's file is touched."""
    cache = DiskCache(cache_folder)
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    removal = Removal()
    if name and os.path.lexists(path):
        _remove_copies({path.resolve()}, cache, removal)
        removal.left.append(f"{path} is your own")
    elif name.startswith(ollama.PREFIX):
        manifest = ollama.find(name)
        _remove_copies({manifest.weights.resolve()}, cache, removal)
        removal.left.append(f"{manifest.weights} is Ollama's; `ollama rm {manifest.name}` deletes it")
    elif (reference := Reference.parse(name)) and _has_files(reference.repository):
        _remove_download(reference, cache, removal)
        assistant = Reference(reference.repository + hub_files.ASSISTANT, None)
        if not reference.pick and any(map(is_drafter_checkpoint, hub_cache.snapshots(assistant.repository))):
            _remove_download(assistant, cache, removal)
    elif not (name and _remove_copies({path.resolve()}, cache, removal)):  # a copy can outlast its original
        raise ModelError(f"{name} is not on this machine; `ovenbird list` shows what is")
    return removal


def _in_hub_cache() -> Iterator[LocalModel]:
    for repository in hub_cache.repositories():
        for snapshot in hub_cache.snapshots(repository):
            listing = hub_cache.listing(snapshot)
            models = hub_files.model_files(listing)
            picks = {hub_files.shortest_pick(key, listing): files for key, files in models.items()}
            found: list[tuple[Reference, list[str]]] = [(Reference(repository, pick), picks[pick]) for pick in picks]
            if hub_files.is_checkpoint(whole := Reference(repository, None), listing) and not is_drafter_checkpoint(
                snapshot
            ):
                found.append((whole, sorted(listing.difference(*models.values()))))
            for reference, files in found:
                with suppress(ModelError, OSError):
                    path = hub.find_complete(reference, snapshot)
                    if path and Reference.parse(str(reference)) == reference:
                        yield _describe(str(reference), str(reference), "hub", path, [snapshot / f for f in files])


def _in_ollama() -> Iterator[LocalModel]:
    for path in ollama.manifest_paths():
        with suppress(ModelError, OSError):
            manifest = ollama.read_manifest(path)
            name = ollama.PREFIX + manifest.name
            model = _describe(name, manifest.name, "ollama", manifest.weights, list(manifest.blobs.values()))
            yield replace(model, modified=path.stat().st_mtime)


def _describe(name: str, label: str, store: Store, path: Path, files: list[Path]) -> LocalModel:
    found = format_of(path)
    if found is CHECKPOINT:
        check_checkpoint(path)
    states = [file.stat() for file in files]
    size = sum(state.st_size for state in states)
    return LocalModel(name, label, store, found, path, size, max(state.st_mtime for state in states))


def _files_of(path: Path) -> list[Path]:
    if path.is_dir():
        return [path / name for name in weight_files(path)]
    if shard := SHARD_NAME.fullmatch(path.name):
        return [path.with_name(name) for name in hub_files.model_files([path.name]).get(f"{shard['stem']}.gguf", [])]
    return [path]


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


def _remove_download(reference: Reference, cache: DiskCache, removal: Removal) -> None:
    repository = reference.repository
    abandoned = hub_cache.abandoned(repository)
    files = _files_meant(reference, interrupted=bool(abandoned))
    _remove_entries(abandoned, removal)
    owners = {file.resolve() for file in files}
    if not reference.pick:
        owners.update(snapshot.resolve() for snapshot in hub_cache.snapshots(repository))
    _remove_copies(owners, cache, removal)
    if ours := hub_cache.downloaded_by_us(repository, files):
        removal.freed += hub_cache.delete(repository, ours)
    if others := [file for file in files if file.exists()]:
        removal.left.append(
            f"what other tools may need in Hugging Face's cache ({len(others)} of {len(files)} files); "
            f"`hf cache rm model/{repository}` deletes the repository"
        )


def _files_meant(reference: Reference, interrupted: bool) -> set[Path]:
    """In every revision. A repository's last model takes the files that go with it, such as its projector."""
    everything = hub_cache.all_files(reference.repository)
    if not reference.pick:
        return everything
    listings = {snapshot: hub_cache.listing(snapshot) for snapshot in hub_cache.snapshots(reference.repository)}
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
