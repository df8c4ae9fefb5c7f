"""`ovenbird convert`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import ovenbird
from ovenbird.base.sizes import parse_size
from ovenbird.cli.flags import ENGINE, Flag, only, with_flags
from ovenbird.cli.terminal import note, readable_size

_RECIPE = {
    "quantize": Flag(str, "The weights' type or mix, such as q4_k_m, iq4_xs or q8_0. Default: as they are.", "TYPE"),
    "calibration": Flag(str, "Round for this text, or for one that the model writes.", "FILE|self"),
    "calibration_tokens": Flag(
        int, "The most tokens to calibrate on. Default: 32768 from all over a file, or 8192 for self.", "N"
    ),
    "size": Flag(str, "Choose each matrix's type so that the file is at most this large.", "SIZE", parse_size),
    "lora": Flag(str, "Merge this adapter: a PEFT folder or a GGUF file.", "ADAPTER"),
    "base": Flag(str, "The model that a PEFT folder was trained on. Default: the one that it names.", "MODEL"),
}


@with_flags(options=_RECIPE | only(ENGINE, "threads", "cache_dir"))
def convert(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A checkpoint, a GGUF file, owner/repo or a PEFT folder.")
    ],
    target: Annotated[Path, typer.Argument(metavar="OUT.gguf", help="The file to write.")],
    *,
    options: dict[str, Any],
) -> None:
    """Write a model as a GGUF file that llama.cpp runs too, with any mmproj-OUT.gguf and mtp-OUT.gguf.

    A PEFT folder becomes a GGUF adapter, or with --quantize or --size is merged into its base model.
    """
    for path in ovenbird.convert(model, target, **options):
        note(f"wrote {path} ({readable_size(path.stat().st_size)})")
