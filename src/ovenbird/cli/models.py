"""Commands that find, fetch, name, list and remove models."""

from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ovenbird.base.sizes import readable_size
from ovenbird.cli.flags import ENGINE, JsonFlag, ModelArgument, only, with_flags
from ovenbird.cli.terminal import note, read_text, show, show_json, show_table
from ovenbird.server.config import FIRST_STEPS

if TYPE_CHECKING:
    from ovenbird.loading.local import LocalModel


def search(
    words: Annotated[list[str], typer.Argument(metavar="WORD...", help="Parts of a repository's name.")],
    limit: Annotated[int, typer.Option(min=1, max=200, metavar="N", help="The most to show.")] = 20,
    as_json: JsonFlag = False,
) -> None:
    """Find models on the Hugging Face Hub, the most downloaded first."""
    from ovenbird.loading.hub_search import search_models

    found = search_models(" ".join(words), limit)
    if as_json:
        show_json([result._asdict() for result in found])
    elif not found:
        note("no model in a format that Ovenbird reads has such a name; try fewer words")
    else:
        rows = [
            (
                result.name,
                result.format,
                _count(result.parameters),
                f"{result.downloads:,}",
                result.architecture or "-",
                ", ".join(["unsupported"] * (result.supported is False) + ["gated"] * result.gated),
            )
            for result in found
        ]
        show_table(("name", "format", "parameters", "downloads", "architecture", "notes"), rows, numbers=(2, 3))
        note("`ovenbird inspect NAME` says whether one fits here, and `ovenbird pull NAME` fetches it")


@with_flags(options=only(ENGINE, "cache_dir", "quantize", "context_length"))
def pull(model: ModelArgument, *, options: dict[str, Any]) -> None:
    """Download or update a model, from the hub or from Ollama's registry."""
    from ovenbird.loading import pulling
    from ovenbird.loading.sources import resolve

    wanted = resolve(model)
    show(str(pulling.pull(wanted, wanted.options(options), note).path))


@with_flags(options=only(ENGINE, "cache_dir", "quantize"))
def create(
    name: Annotated[str, typer.Argument(metavar="NAME", help="What to call it.")],
    file: Annotated[Path, typer.Option("--file", "-f", metavar="FILE", help="- is standard input.")] = Path(
        "Modelfile"
    ),
    *,
    options: dict[str, Any],
) -> None:
    """Import an Ollama Modelfile as a named model."""
    from ovenbird.loading.config_file import config_path
    from ovenbird.loading.creating import import_modelfile
    from ovenbird.loading.ollama.modelfile import Modelfile

    import_modelfile(name, Modelfile.parse(read_text(file), file), file.absolute().parent, options, note)
    note(f"wrote {name} to {config_path()}")


@with_flags(options=only(ENGINE, "cache_dir"))
def list_models(as_json: JsonFlag = False, *, options: dict[str, Any]) -> None:
    """Show the models on this machine, by the names that open them."""
    from ovenbird.base.options import Options
    from ovenbird.loading.local import local_models

    models = local_models(Options(**options).cache_folder, lambda _, mistake: note(f"warning: {mistake}"))
    if as_json:
        show_json([_model_record(model) for model in models])
    elif not models:
        note(f"no models yet; {FIRST_STEPS}")
    else:
        header = ("name", "format", "size", "in cache", "modified", "store")
        show_table(header, map(_model_row, models), numbers=(2, 3))


@with_flags(options=only(ENGINE, "cache_dir"))
def remove_model(name: ModelArgument, *, options: dict[str, Any]) -> None:
    """Delete a named model, or Ovenbird's own copies and downloads of a model. Your files and other tools' stay."""
    from ovenbird.base.options import Options
    from ovenbird.loading.removal import remove

    removal = remove(name, Options(**options).cache_folder)
    show(f"freed {readable_size(removal.freed)}")
    for reason in removal.left:
        show(f"left: {reason}")


def _count(parameters: int | None) -> str:
    if not parameters:
        return "-"
    return f"{parameters / 1e9:.1f}B" if parameters >= 1e9 else f"{parameters / 1e6:.0f}M"


def _model_row(model: "LocalModel") -> tuple[str, ...]:
    cached = readable_size(model.cached) if model.cached else "-"
    modified = f"{datetime.fromtimestamp(model.modified):%Y-%m-%d %H:%M}"
    return model.name, model.source.format.name, readable_size(model.size), cached, modified, model.store


def _model_record(model: "LocalModel") -> dict[str, Any]:
    return {
        "name": model.name,
        "format": model.source.format.name,
        "bytes": model.size,
        "cached_bytes": model.cached,
        "modified": datetime.fromtimestamp(model.modified).astimezone().isoformat(timespec="seconds"),
        "store": model.store,
        "path": str(model.source.path),
    }
