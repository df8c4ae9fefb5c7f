"""`ovenbird cache`"""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

from ovenbird.cli.flags import ENGINE, JsonFlag, only, with_flags
from ovenbird.cli.terminal import readable_size, show, show_json, show_table

if TYPE_CHECKING:
    from ovenbird.base.disk_cache import DiskCache, Entry


@with_flags(options=only(ENGINE, "cache_dir"))
def list_cache(as_json: JsonFlag = False, *, options: dict[str, Any]) -> None:
    """Show what the cache holds, by kind, and what killed pulls have left."""
    cache = _open_cache(options)
    sizes = defaultdict(list)
    for entry in cache.entries():
        sizes[entry.kind].append(entry.size)
    for entry in cache.unfinished() + _abandoned_downloads():
        sizes[f"unfinished {entry.kind}"].append(entry.size)
    kinds = {kind: {"entries": len(found), "bytes": sum(found)} for kind, found in sorted(sizes.items())}
    if as_json:
        show_json({"folder": str(cache.folder), "kinds": kinds})
        return
    show(f"{cache.folder}: {readable_size(sum(kind['bytes'] for kind in kinds.values()))}")
    if kinds:
        rows = [(name, kind["entries"], readable_size(kind["bytes"])) for name, kind in kinds.items()]
        show_table(("kind", "entries", "size"), rows, numbers=(1, 2))


@with_flags(options=only(ENGINE, "cache_dir"))
def clear_cache(*, options: dict[str, Any]) -> None:
    """Empty the cache, and delete what killed pulls have left. Downloaded models stay."""
    cache = _open_cache(options)
    show(f"removed {readable_size(cache.clear())} from {cache.folder}")
    if downloads := [entry.size for entry in _abandoned_downloads() if entry.remove()]:
        show(f"removed {readable_size(sum(downloads))} of unfinished downloads")


def _abandoned_downloads() -> "list[Entry]":
    from ovenbird.loading import hub_cache
    from ovenbird.loading.ollama import own_store

    return hub_cache.all_abandoned() + own_store.abandoned()


def _open_cache(options: dict[str, Any]) -> "DiskCache":
    from ovenbird.base.disk_cache import DiskCache
    from ovenbird.base.options import Options

    return DiskCache(Options(**options).cache_folder)
