"""Commands that fetch, list and delete files."""

from collections import defaultdict
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ovenbird.base.errors import OptionError
from ovenbird.cli.flags import ENGINE, JsonFlag, ModelArgument, only, with_flags
from ovenbird.cli.terminal import note, readable_size, show, show_json, show_table

if TYPE_CHECKING:
    from ovenbird.base.disk_cache import DiskCache
    from ovenbird.loading.local import LocalModel


@with_flags(options=only(ENGINE, "cache_dir", "quantize"))
def pull(model: ModelArgument, *, options: dict[str, Any]) -> None:
    """Download or update a model, ready for use offline."""
    from ovenbird.base.options import Options
    from ovenbird.loading.readers import opening
    from ovenbird.loading.sources import locate

    checked = Options(**options)
    source = locate(model, refresh=True)
    if not source.format.speech:
        with opening(source, checked) as reader:
            reader.prepare(source, checked)
    elif checked.quantize is not None:
        raise OptionError(
            f"{model} is here, but --quantize can prepare only a language model's checkpoint; leave it out"
        )
    show(str(source.path))


@with_flags(options=only(ENGINE, "cache_dir"))
def list_models(as_json: JsonFlag = False, *, options: dict[str, Any]) -> None:
    """Show the models on this machine, by the names that open them."""
    from ovenbird.loading.local import local_models

    models = local_models(_open_cache(options).folder)
    if as_json:
        show_json([_model_record(model) for model in models])
    elif not models:
        note("no models yet; `ovenbird pull HuggingFaceTB/SmolLM2-135M-Instruct` fetches a small one")
    else:
        header = ("name", "format", "size", "in cache", "modified", "store")
        show_table(header, map(_model_row, models), numbers=(2, 3))


@with_flags(options=only(ENGINE, "cache_dir"))
def remove_model(model: ModelArgument, *, options: dict[str, Any]) -> None:
    """Delete Ovenbird's own copies and downloads of a model. Your files and other tools' stay."""
    from ovenbird.loading.local import remove

    removal = remove(model, _open_cache(options).folder)
    show(f"freed {readable_size(removal.freed)}")
    for reason in removal.left:
        show(f"left: {reason}")


@with_flags(options=only(ENGINE, "cache_dir"))
def list_cache(as_json: JsonFlag = False, *, options: dict[str, Any]) -> None:
    """Show what the cache holds, by kind, and what killed pulls have left."""
    from ovenbird.loading.hub_cache import all_abandoned

    cache = _open_cache(options)
    sizes = defaultdict(list)
    for entry in cache.entries():
        sizes[entry.kind].append(entry.size)
    for entry in cache.unfinished() + all_abandoned():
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
    from ovenbird.loading.hub_cache import all_abandoned

    cache = _open_cache(options)
    show(f"removed {readable_size(cache.clear())} from {cache.folder}")
    if downloads := [entry.size for entry in all_abandoned() if entry.remove()]:
        show(f"removed {readable_size(sum(downloads))} of unfinished downloads")


def _model_row(model: "LocalModel") -> tuple[str, ...]:
    cached = readable_size(model.cached) if model.cached else "-"
    modified = f"{datetime.fromtimestamp(model.modified):%Y-%m-%d %H:%M}"
    return model.name, model.format.name, readable_size(model.size), cached, modified, model.store


def _model_record(model: "LocalModel") -> dict[str, Any]:
    return {
        "name": model.name,
        "format": model.format.name,
        "bytes": model.size,
        "cached_bytes": model.cached,
        "modified": datetime.fromtimestamp(model.modified).astimezone().isoformat(timespec="seconds"),
        "store": model.store,
        "path": str(model.path),
    }


def _open_cache(options: dict[str, Any]) -> "DiskCache":
    from ovenbird.base.disk_cache import DiskCache
    from ovenbird.base.options import Options

    return DiskCache(Options(**options).cache_folder)
