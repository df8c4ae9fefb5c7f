"""`convert`: from a checkpoint or a GGUF file to a GGUF file of one's own."""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.formats.gguf_header import MAGIC
from ovenbird.loading.convert import plan_checkpoint
from ovenbird.loading.convert_gguf import plan_gguf
from ovenbird.loading.convert_output import FilePlan, chosen_type
from ovenbird.loading.convert_projector import tower_kind
from ovenbird.loading.converted import write_gguf, write_projector
from ovenbird.loading.drafters import find_assistant
from ovenbird.loading.model_formats import CHECKPOINT, GGUF
from ovenbird.loading.sources import Source, locate

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def convert(
    model: PathLike,
    target: PathLike,
    *,
    quantize: str | None = None,
    threads: int | None = None,
    cache_dir: PathLike | None = None,
) -> list[Path]:
    """Write a model as a GGUF file that llama.cpp runs too. Returns that file, and any that are written beside it."""
    options = Options(quantize=quantize, threads=threads, cache_dir=cache_dir)
    mix = chosen_type(quantize)
    target = Path(target).expanduser()
    _check_target(target)
    source = locate(model)
    if target.exists() and target.samefile(source.path):
        raise OptionError(f"{target} is the model itself, whose exact weights would be lost; choose another name")
    plan = _plan(source)
    companions = _companions(source, target, options)
    for path in companions:
        _check_target(path)
    plan.write(target, plan.types(mix), mix, options, reporter(f"Converting {source.name}"))
    written = [target]
    for path, write in companions.items():
        try:
            write(path)
        except ModelError as error:  # the text model is whole without it
            log.warning("%s is left out: %s", path, error)
        else:
            written.append(path)
    return written


def _plan(source: Source) -> FilePlan:
    if source.format is CHECKPOINT:
        return plan_checkpoint(source.path, source.name)
    if source.format is GGUF:
        return plan_gguf(source.path)
    raise ModelError(f"{source.path} is {source.format.noun}; convert takes a checkpoint or a GGUF file")


def _companions(source: Source, target: Path, options: Options) -> dict[Path, Callable[[Path], None]]:
    """The files of a checkpoint's tower and of its assistant, each with the function that writes it."""
    companions: dict[Path, Callable[[Path], None]] = {}
    if source.format is CHECKPOINT and tower_kind(source.path):
        path = target.with_name(f"mmproj-{target.stem}.gguf")
        companions[path] = lambda path: write_projector(source, path, options.quantize)
    if source.format is CHECKPOINT and (assistant := find_assistant(source)):
        path = target.with_name(f"mtp-{target.stem}.gguf")
        companions[path] = lambda path: write_gguf(assistant, path, options.quantize, options)
    return companions


def _check_target(target: Path) -> None:
    if target.is_dir() or not target.parent.is_dir():
        raise OptionError(f"cannot write {target}: name a file in a folder that exists")
    if target.exists() and not (target.is_file() and _holds_gguf(target)):
        raise OptionError(f"{target} exists and is not a GGUF file; remove it or choose another name")


def _holds_gguf(path: Path) -> bool:
    """Or nothing at all, like a file from `mktemp`."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) in (MAGIC, b"")
