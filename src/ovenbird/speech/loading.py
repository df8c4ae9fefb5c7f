"""A Whisper checkpoint or whisper.cpp file as one `ModelFile`, with its tokenizer, quantised on request."""

from dataclasses import replace
from pathlib import Path

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.formats.checkpoint import read_checkpoint, read_json
from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.formats.tensor import identity_within
from ovenbird.formats.whisper_cpp import read_whisper_cpp
from ovenbird.loading import model_formats
from ovenbird.loading.convert_output import chosen_type, write_planned
from ovenbird.loading.sources import Source
from ovenbird.models import whisper
from ovenbird.models.convert.conversion import Planned
from ovenbird.quantise.mixes import Mix
from ovenbird.speech.tokens import whisper_cpp_metadata
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder

# By these names the converter knows what makes the logits, and keeps eight bits of it.
_GGUF_NAMES = {whisper.TOKEN_TABLE: "token_embd.weight", "decoder.proj.weight": "output.weight"}


def open_whisper(source: Source, options: Options) -> ModelFile:
    kind = chosen_type(options.quantize)
    cache = DiskCache(options.cache_folder)
    is_checkpoint = source.format is model_formats.WHISPER_CHECKPOINT
    file = _open_checkpoint(source.path, cache) if is_checkpoint else _open_whisper_cpp(source.path, cache)
    return _quantized(file, kind, cache, source.name, options) if kind else file


def _open_whisper_cpp(path: Path, cache: DiskCache) -> ModelFile:
    file = read_whisper_cpp(path, cache)
    tokenizer = whisper_cpp_metadata(file.metadata["whisper.tokens"], file.metadata["whisper.vocab_size"], path)
    return replace(file, metadata={**file.metadata, **tokenizer})


def _open_checkpoint(folder: Path, cache: DiskCache) -> ModelFile:
    metadata = whisper.checkpoint_metadata(_fields(folder / "config.json"), _fields(folder / "generation_config.json"))
    stored = read_checkpoint(folder, cache=cache)
    files = dict.fromkeys(tensor.file for tensor in stored.values() if tensor.file)

    def digest() -> str:
        return cache_key(*(file.digest for file in files))

    tensors = {}
    for tensor in stored.values():
        name = whisper.checkpoint_tensor_name(tensor.name)
        shape = (*tensor.shape, 1) if ".conv" in name and name.endswith(".bias") else tensor.shape  # as whisper.cpp's
        tensors[name] = replace(tensor, name=name, shape=shape, identity=identity_within(digest, name))
    return ModelFile(folder, metadata | metadata_from_folder(folder), tensors, digest)


def _fields(path: Path) -> Fields:
    return Fields(path, read_json(path) if path.exists() else {})


def _quantized(file: ModelFile, kind: Mix, cache: DiskCache, name: str, options: Options) -> ModelFile:
    """Only the matrices change. They are kept in the cache as a GGUF file."""
    if any(tensor.type not in FLOAT_TYPES for tensor in file.tensors.values()):
        raise OptionError(f"{file.path} is quantised already; leave quantize out")
    matrices = {
        _GGUF_NAMES.get(tensor.name, tensor.name): tensor
        for tensor in file.tensors.values()
        if len(tensor.shape) == 2 and tensor.name.endswith(".weight")
    }

    def write(path: Path) -> None:
        planned = {stored_name: Planned.of(tensor) for stored_name, tensor in matrices.items()}
        progress = reporter(f"Quantising {name}")
        write_planned(path, {"general.architecture": "whisper"}, planned, kind, progress, options=options)

    if not matrices:
        return file
    key = cache_key("matrices", file.digest(), kind.name)
    try:
        stored = cache.obtain_file("whisper", key, write, lambda path: read_gguf(path, cache)).tensors
    except OSError as error:
        raise ModelError(f"cannot quantise {name} ({error}); set cache_dir to a folder with room") from error
    quantised = {tensor.name: replace(stored[each], name=tensor.name) for each, tensor in matrices.items()}
    return replace(file, tensors={**file.tensors, **quantised}, digest=lambda: key)
