"""The reader of checkpoints, which are converted to GGUF once and kept in the cache."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelError
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.formats.checkpoint import weight_files
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.loading.convert import CHECKPOINT_FILES, VERSION, check_checkpoint, convert_checkpoint, outline_checkpoint
from ovenbird.loading.convert_output import chosen_type
from ovenbird.loading.convert_projector import convert_projector, plan_projector
from ovenbird.loading.description import describe_file
from ovenbird.loading.model import Model, model_from_file
from ovenbird.loading.sources import Source
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder
from ovenbird.vocabulary.vocabulary import Vocabulary


def load(source: Source, options: Options) -> Model:
    model = model_from_file(source.name, open_checkpoint(source, options), options)
    plan = plan_projector(source.path)
    projector = source.path if plan.modalities else None
    return replace(model, projector=projector, modalities=plan.modalities, media_problems=plan.problems)


def load_vocabulary(source: Source) -> Vocabulary:
    return Vocabulary.from_metadata(metadata_from_folder(source.path), source.path)


def describe(source: Source, options: Options) -> dict[str, Any]:
    return describe_file(outline_checkpoint(source.path, options.quantize, source.name), options.context_length)


def prepare(source: Source, options: Options) -> None:
    open_checkpoint(source, options)


def write_gguf(
    source: Source, target: Path, quantize: str | None, options: Options | None = None, *, for_cache: bool = False
) -> None:
    progress = reporter(f"Converting {source.name}")
    convert_checkpoint(
        source.path, target, quantize, name=source.name, progress=progress, options=options, for_cache=for_cache
    )


def write_projector(source: Source, target: Path, quantize: str | None) -> None:
    if (mix := chosen_type(quantize)) and mix.usual not in FLOAT_TYPES:
        quantize = "q8_0"
    convert_projector(source.path, target, quantize, source.name, reporter(f"Converting the tower of {source.name}"))


def open_projector(source: Source, options: Options) -> ModelFile:
    return _converted(source, options, "tower", lambda path: write_projector(source, path, options.quantize))


def open_checkpoint(source: Source, options: Options) -> ModelFile:
    check_checkpoint(source.path)
    write = partial(write_gguf, source, quantize=options.quantize, options=options, for_cache=True)
    return _converted(source, options, "model", write)


def _converted(source: Source, options: Options, part: str, write: Callable[[Path], None]) -> ModelFile:
    """A GGUF file in the cache, whose `path` stays the checkpoint's so that errors name what the user named."""
    cache = DiskCache(options.cache_folder)
    mix = chosen_type(options.quantize)
    key = cache_key(VERSION, part, source.name, mix and mix.name, _file_states(source.path))
    try:
        file = cache.obtain_file("models", key, write, lambda path: read_gguf(path, cache))
    except OSError as error:
        raise ModelError(f"cannot convert {source.name} ({error}); set cache_dir to a folder with room") from error
    return replace(file, path=source.path)


def _file_states(folder: Path) -> list[tuple[object, ...]]:
    paths = {path for pattern in CHECKPOINT_FILES for path in folder.glob(pattern)}
    states: list[tuple[object, ...]] = []
    for path in sorted(paths | {folder / name for name in weight_files(folder)}):
        with suppress(OSError):  # the converter names what is missing
            status = path.stat()
            states.append((path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return states
