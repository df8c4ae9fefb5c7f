"""`convert`: from a checkpoint, a GGUF file or a fine-tune to a GGUF file of one's own."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from ovenbird.base.errors import InputError, ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.conversion.adapters import merged, write_adapter
from ovenbird.conversion.calibrated import Recipe, write_calibrated
from ovenbird.formats.document import plain_text
from ovenbird.formats.gguf_header import MAGIC
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.loading import peft
from ovenbird.loading.convert import plan_checkpoint
from ovenbird.loading.convert_gguf import plan_gguf
from ovenbird.loading.convert_output import FilePlan, chosen_type
from ovenbird.loading.convert_projector import tower_kind
from ovenbird.loading.converted import write_gguf, write_projector
from ovenbird.loading.drafters import find_assistant
from ovenbird.loading.model_formats import CHECKPOINT, GGUF
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import Source, locate
from ovenbird.quantise.mixes import Mix
from ovenbird.quantise.texts import LEAST_TOKENS

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

_MAX_TEXT_BYTES = 256 << 20


def convert(
    model: PathLike,
    target: PathLike,
    *,
    quantize: str | None = None,
    calibration: PathLike | None = None,
    calibration_tokens: int | None = None,
    size: int | None = None,
    lora: PathLike | None = None,
    base: PathLike | None = None,
    threads: int | None = None,
    cache_dir: PathLike | None = None,
) -> list[Path]:
    """Write a model as a GGUF file that llama.cpp runs too. Returns that file, and any that are written beside it.

    `quantize` names the types, or `size` the most bytes. `calibration` is a text file to round for, or "self".
    `lora` is an adapter to merge. A PEFT folder as `model` is merged into its `base` if it is to be quantised, and
    else becomes a GGUF adapter.
    """
    options = Options(quantize=quantize, threads=threads, cache_dir=cache_dir)
    mix = chosen_type(quantize)
    recipe = _recipe(mix, size, calibration, calibration_tokens)
    target = Path(target).expanduser()
    _check_target(target)
    source = locate(model)
    adapter = None if lora is None else Path(lora).expanduser()
    if _is_peft(source.path):
        if adapter:
            raise OptionError(f"{model} is an adapter itself; give its base model, or leave lora out", field="lora")
        adapter = source.path
        source = _base_of(adapter, base)
    elif base is not None:
        raise OptionError(f"base is for a PEFT folder, not {model}; to merge one, give it as lora", field="base")
    for path in filter(None, (source.path, adapter)):
        if target.exists() and target.samefile(path):
            raise OptionError(f"{target} is the source itself, whose exact weights would be lost; choose another name")
    if adapter and lora is None and not (mix or recipe):
        write_adapter(adapter, load_model(source.path, options), target)
        return [target]

    plan = _plan(source)
    if adapter:
        plan = merged(plan, adapter, source.path)
    companions = _companions(source, target, replace(options, quantize="q8_0") if size else options)
    for path in companions:
        _check_target(path)
    if recipe:
        write_calibrated(plan, source.path if source.format is GGUF and not adapter else None, target, recipe, options)
    else:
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


def _recipe(mix: Mix | None, size: int | None, calibration: PathLike | None, tokens: int | None) -> Recipe | None:
    """What to calibrate for, if anything."""
    for name, value, least in (("size", size, 1), ("calibration_tokens", tokens, LEAST_TOKENS)):
        if value is not None and not (type(value) is int and value >= least):
            raise OptionError(f"{name} must be a whole number, at least {least}, not {value!r:.40}", field=name)
    if size and mix:
        raise OptionError("size chooses the types itself; leave quantize out", field="quantize")
    if calibration is None and not size:
        if tokens:
            raise OptionError("calibration_tokens needs calibration or size", field="calibration_tokens")
        return None
    if not size and (mix is None or mix.usual in FLOAT_TYPES):
        raise OptionError("calibration needs size, or a quantised type such as quantize='q4_k_m'", field="calibration")
    return Recipe(mix, size, None if calibration is None or calibration == "self" else _read_text(calibration), tokens)


def _read_text(path: PathLike) -> str:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; calibration is a text file, or 'self'") from error
    if len(content) > _MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {_MAX_TEXT_BYTES >> 20} MiB; a part of it is plenty")
    return plain_text(content, str(path))


def _is_peft(path: Path) -> bool:
    return (path / peft.CONFIG).exists() and not (path / "config.json").exists()


def _base_of(adapter: Path, base: PathLike | None) -> Source:
    if base is not None:
        return locate(base)
    name = peft.base_of(adapter)
    try:
        return locate(name)
    except ModelError as error:
        raise ModelError(f"{adapter} was trained on {name:.200}; give that as `base` ({error})") from error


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
