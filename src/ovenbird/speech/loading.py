"""A Whisper checkpoint or whisper.cpp file as one `ModelFile`, with its tokenizer, quantised on request."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.formats.checkpoint import read_checkpoint, read_json, weight_files
from ovenbird.formats.fields import Fields
from ovenbird.formats.mapped import MappedFile
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.formats.tensor import BLOCK_SIZES, Tensor, TensorType, identity_within, row_bytes
from ovenbird.formats.whisper_cpp import read_whisper_cpp
from ovenbird.loading.convert_output import chosen_type
from ovenbird.loading.sources import Source, kind_of
from ovenbird.models import whisper
from ovenbird.speech.tokens import whisper_cpp_metadata
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder

_ROWS_AT_ONCE = 1024


def open_whisper(source: Source, options: Options) -> ModelFile:
    kind, cache, path = chosen_type(options.quantize), DiskCache(options.cache_folder), source.path
    match kind_of(path):
        case "whisper":
            file = _open_whisper_cpp(path, cache)
        case "checkpoint" if (config := read_json(path / "config.json")).get("model_type") == "whisper":
            file = _open_checkpoint(path, Fields(path / "config.json", config), cache)
        case _:
            raise ModelError(
                f"{path} is not a Whisper speech model; transcribe with one such as openai/whisper-base or a "
                "ggml-*.bin file, and give a language model to `ovenbird run` or ovenbird.Engine"
            )
    return _quantized(file, kind, cache, reporter(f"Quantising {source.name}")) if kind else file


def _open_whisper_cpp(path: Path, cache: DiskCache) -> ModelFile:
    file = read_whisper_cpp(path, cache)
    tokenizer = whisper_cpp_metadata(file.metadata["whisper.tokens"], file.metadata["whisper.vocab_size"], path)
    return replace(file, metadata={**file.metadata, **tokenizer})


def _open_checkpoint(folder: Path, config: Fields, cache: DiskCache) -> ModelFile:
    metadata, stored = whisper.checkpoint_metadata(config), read_checkpoint(folder)
    files = [MappedFile(folder / name, cache) for name in weight_files(folder)]

    def digest() -> str:
        return cache_key(*(file.digest for file in files))

    tensors = {}
    for tensor in stored.values():
        name = whisper.checkpoint_tensor_name(tensor.name)
        shape = (*tensor.shape, 1) if ".conv" in name and name.endswith(".bias") else tensor.shape  # as whisper.cpp's
        tensors[name] = replace(tensor, name=name, shape=shape, identity=identity_within(digest, name))
    return ModelFile(folder, metadata | metadata_from_folder(folder), tensors, digest)


def _quantized(file: ModelFile, kind: TensorType, cache: DiskCache, report: Callable[[int, int], None]) -> ModelFile:
    """The matrices are kept in the cache end to end, as one entry."""
    if any(tensor.type not in FLOAT_TYPES for tensor in file.tensors.values()):
        raise OptionError(f"{file.path} is quantised already; leave quantize out")
    kinds = {tensor: chosen for tensor in file.tensors.values() if (chosen := _type_for(tensor, kind)) != tensor.type}
    if not kinds:
        return file
    ends = list(accumulate(tensor.rows * row_bytes(chosen, tensor.shape[-1]) for tensor, chosen in kinds.items()))
    key = cache_key(file.digest(), [(tensor.name, chosen.name) for tensor, chosen in kinds.items()])

    def write(target: BinaryIO) -> None:
        _write(kinds, target, lambda done: report(done, ends[-1]))

    content = cache.obtain("whisper", key, write)
    matrices = {
        tensor.name: replace(tensor, type=chosen, data=data, identity=identity_within(lambda: key, tensor.name))
        for (tensor, chosen), data in zip(kinds.items(), np.split(np.asarray(content), ends[:-1]), strict=True)
    }
    return replace(file, tensors={**file.tensors, **matrices}, digest=lambda: key)


def _type_for(tensor: Tensor, kind: TensorType) -> TensorType:
    """Only matrices change. Those that make the logits keep eight bits, since nothing after them damps an error."""
    block = BLOCK_SIZES[kind][0]
    if len(tensor.shape) != 2 or not tensor.name.endswith(".weight") or tensor.shape[-1] % block:
        return tensor.type
    return TensorType.Q8_0 if block > 1 and ".blocks." not in tensor.name else kind


def _write(kinds: Mapping[Tensor, TensorType], target: BinaryIO, report: Callable[[int], None]) -> None:
    for tensor, kind in kinds.items():
        for start in range(0, tensor.rows, _ROWS_AT_ONCE):
            rows = tensor.slice_rows(start, start + _ROWS_AT_ONCE).to_array()
            target.write(Tensor.from_array(tensor.name, rows, kind).data.data)
        tensor.release()
        report(target.tell())
