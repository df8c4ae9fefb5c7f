"""The models on this machine: in the hub's cache, in a store, in the user's file, or where Ovenbird keeps a copy."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError, OptionError, OvenbirdError
from ovenbird.formats.checkpoint import is_drafter_checkpoint, weight_files
from ovenbird.formats.gguf import SHARD_NAME
from ovenbird.loading import hub, hub_cache, hub_files, named, unlisted
from ovenbird.loading.convert import check_checkpoint
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.model_formats import CHECKPOINT
from ovenbird.loading.ollama import store
from ovenbird.loading.ollama.name import PREFIX
from ovenbird.loading.sources import Source, name_of, resolve_name

Store = Literal["hub", "ovenbird", "ollama", "named", "path"]


@dataclass(frozen=True)
class LocalModel:
    """A model on this machine. `name` opens it offline, and `cached` is the size of our copies."""

    name: str
    store: Store
    source: Source
    size: int
    modified: float
    cached: int = 0


def local_models(cache_folder: Path, on_mistake: Callable[[str, str], object]) -> list[LocalModel]:
    """The newest first. What is incomplete, or is no model that Ovenbird knows, is left out.

    `on_mistake` gets the name of each named model that is, and why. For their whole file, the name is "".
    """
    cached: dict[Path, int] = {}
    for entry in DiskCache(cache_folder).entries():
        if owner := entry.owner:
            cached[owner] = cached.get(owner, 0) + entry.size
    downloads = [*_in_hub_cache(), *_in_stores()]
    hidden = unlisted.downloads().values()
    listed = [model for model in downloads if not any(unlisted.covers(one, model.source) for one in hidden)]
    models: dict[str, LocalModel] = {}
    for model in (*_named(on_mistake), *listed):
        models.setdefault(model.name, replace(model, cached=cached.get(model.source.path.resolve(), 0)))
    for path in cached.keys() - {model.source.path.resolve() for model in downloads}:
        is_earlier_download = any(map(path.is_relative_to, _download_folders()))
        if not is_earlier_download:
            with suppress(ModelError, OSError):
                model = _describe(str(path), "path", Source(name_of(path), path))
                models[model.name] = replace(model, cached=cached[path])
    return sorted(models.values(), key=lambda model: (-model.modified, model.name))


def _download_folders() -> tuple[Path, Path]:
    return hub_cache.cache_folder().resolve(), store.own_folder().resolve()


def _named(on_mistake: Callable[[str, str], object]) -> Iterator[LocalModel]:
    try:
        names = named.names()
    except OptionError as error:
        on_mistake("", str(error))
        return
    for name in names:
        try:
            wanted = resolve_name(name)
            if source := wanted.find():
                yield _describe(name, "named", source)
            else:
                on_mistake(name, f"{name} needs {wanted.typed}, which is not here; `ovenbird pull {name}` fetches it")
        except (OvenbirdError, OSError) as error:
            on_mistake(name, str(error))


def _in_hub_cache() -> Iterator[LocalModel]:
    for repository in hub_cache.repositories():
        for name in hub_cache.revisions(repository):
            revision = None if name == "main" else name
            for snapshot in hub_cache.snapshots(repository, revision):
                yield from _in_snapshot(Reference(repository, None, revision), snapshot)


def _in_snapshot(whole: Reference, snapshot: Path) -> Iterator[LocalModel]:
    listing = hub_cache.listing(snapshot)
    models = hub_files.model_files(listing)
    found = {whole._replace(pick=hub_files.shortest_pick(key, listing)): files for key, files in models.items()}
    if hub_files.is_checkpoint(whole, listing) and not is_drafter_checkpoint(snapshot):
        found[whole] = sorted(listing.difference(*models.values()))
    for reference, files in found.items():
        with suppress(ModelError, OSError):
            path = hub.find_complete(reference, snapshot)
            if path and Reference.parse(str(reference)) == reference:
                source = Source(str(reference), path, reference=reference)
                yield _describe(source.name, "hub", source, [snapshot / file for file in files])


def _in_stores() -> Iterator[LocalModel]:
    for path in store.manifest_paths().values():
        with suppress(ModelError, OSError):
            manifest = store.read_manifest(path)
            source = Source(manifest.name, manifest.weights, manifest)
            model = _describe(PREFIX + manifest.name, "ovenbird" if manifest.is_ours else "ollama", source)
            yield replace(model, modified=path.stat().st_mtime)


def _describe(name: str, kept_in: Store, source: Source, files: list[Path] | None = None) -> LocalModel:
    if source.format is CHECKPOINT:
        check_checkpoint(source.path)
    states = [file.stat() for file in files or _files_of(source)]
    size = sum(state.st_size for state in states)
    return LocalModel(name, kept_in, source, size, max(state.st_mtime for state in states))


def _files_of(source: Source) -> list[Path]:
    path = source.path
    if source.manifest:
        return list(source.manifest.blobs.values())
    if path.is_dir():
        return [path / name for name in weight_files(path)]
    if shard := SHARD_NAME.fullmatch(path.name):
        return [path.with_name(name) for name in hub_files.model_files([path.name]).get(f"{shard['stem']}.gguf", [])]
    return [path]
