"""`ovenbird convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ovenbird.cli.flags import ENGINE, ModelArgument, only, with_flags
from ovenbird.cli.terminal import note, readable_size


@with_flags(options=only(ENGINE, "quantize", "threads", "cache_dir"))
def convert(
    model: ModelArgument,
    target: Annotated[Path, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    *,
    options: dict[str, Any],
) -> None:
    """Write a model as a GGUF file that llama.cpp runs too, with any mmproj-OUT.gguf and mtp-OUT.gguf."""
    from ovenbird import conversion

    for path in conversion.convert(model, target, **options):
        note(f"wrote {path} ({readable_size(path.stat().st_size)})")
