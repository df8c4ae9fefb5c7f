"""Checkpoints, converted to GGUF once and kept in the cache."""

import logging
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import weight_files
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.convert import CHECKPOINT_FILES, VERSION, check_checkpoint, convert_checkpoint
from ovenbird.loading.progress import reporter
from ovenbird.loading.sources import Source

log = logging.getLogger(__name__)

# Marking an entry as used changes its times, and so makes its remembered digest stale.
_MARK_USE_AFTER_SECONDS = 24 * 3600


def open_converted(source: Source, quantize: str | None, cache: DiskCache) -> ModelFile:
    """The checkpoint as a GGUF file, whose `path` stays the checkpoint's so that errors name what the user named."""
    # The cache's checksum would mean reading every weight at every start, so this entry is a plain GGUF.
    key = cache_key(VERSION, source.name, quantize and quantize.lower(), _file_states(source.path))
    entry = cache.folder / "models" / f"{key}.entry"
    file = _reuse(entry, cache)
    if file is None:
        check_checkpoint(source.path)
        try:
            file = _convert_into_cache(source, quantize, entry, cache)
        except OSError as error:
            log.warning("cannot write to the cache in %s (%s); every start will convert again", cache.folder, error)
            file = _convert_for_now(source, quantize)
    return replace(file, path=source.path)


def write_gguf(source: Source, target: Path, quantize: str | None) -> None:
    convert_checkpoint(source.path, target, quantize, name=source.name, progress=reporter(f"Converting {source.name}"))


def _file_states(folder: Path) -> list[tuple[object, ...]]:
    paths = {path for pattern in CHECKPOINT_FILES for path in folder.glob(pattern)}
    states: list[tuple[object, ...]] = []
    for path in sorted(paths | {folder / name for name in weight_files(folder)}):
        with suppress(OSError):  # the converter names what is missing
            status = path.stat()
            states.append((path.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return states


def _reuse(entry: Path, cache: DiskCache) -> ModelFile | None:
    try:
        if time.time() - entry.stat().st_mtime > _MARK_USE_AFTER_SECONDS:
            with suppress(OSError):
                entry.touch()
        return read_gguf(entry, cache)
    except OSError:
        return None
    except ModelError:
        log.warning("%s is damaged and will be made again", entry)
        with suppress(OSError):
            entry.unlink()
        return None


def _convert_into_cache(source: Source, quantize: str | None, entry: Path, cache: DiskCache) -> ModelFile:
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_suffix(".lock")):
        if file := _reuse(entry, cache):  # another process held the lock first
            return file
        write_gguf(source, entry, quantize)
        cache.trim(keep=entry)
        return read_gguf(entry, cache)


def _convert_for_now(source: Source, quantize: str | None) -> ModelFile:
    try:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            target = Path(folder) / "model.gguf"
            write_gguf(source, target, quantize)
            return read_gguf(target)  # the map outlives the file's name
    except OSError as error:
        raise ModelError(f"cannot convert {source.name} ({error}); set cache_dir to a folder with room") from error
