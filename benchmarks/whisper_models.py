"""A Whisper checkpoint in the formats of whisper.cpp and CTranslate2."""

import shutil
import struct
from pathlib import Path

from ovenbird.base.files import atomic_path
from ovenbird.base.options import Options
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.formats.whisper_cpp import MAGIC, SIZES
from ovenbird.loading.sources import locate
from ovenbird.models.mel import filter_bank
from ovenbird.speech.loading import open_whisper
from ovenbird.vocabulary.vocabulary import Vocabulary

# A quantised file's type has the version of the block formats in its thousands.
_FILE_TYPES = {"f16": 1, "q4_0": 2002, "q4_1": 2003, "q8_0": 2007, "q5_0": 2008, "q5_1": 2009}


def write_whisper_cpp(model: str | Path, target: Path, kind: str) -> None:
    """What whisper.cpp's converter and its `quantize` tool make together."""
    file = open_whisper(locate(model), Options())
    sizes = {"whisper.encoder.embedding_length": file.metadata["whisper.embedding_length"], **file.metadata}
    vocabulary = Vocabulary.from_metadata(file.metadata, model)
    tokens = [vocabulary.token_bytes(token) for token in range(vocabulary.find("<|endoftext|>"))]
    filters = filter_bank(sizes["whisper.mel_bins"])
    with atomic_path(target) as partial, partial.open("wb") as out:
        out.write(MAGIC + _numbers(*(sizes[f"whisper.{size}"] for size in SIZES), _FILE_TYPES[kind]))
        out.write(_numbers(*filters.shape) + filters.tobytes())
        out.write(_numbers(len(tokens)) + b"".join(_numbers(len(token)) + token for token in tokens))
        for name, tensor in file.tensors.items():
            is_matrix = name.endswith(".weight") and len(tensor.shape) == 2
            stored = TensorType[kind.upper() if is_matrix else "F16" if len(tensor.shape) == 3 else "F32"]
            out.write(_numbers(len(tensor.shape), len(name), stored, *reversed(tensor.shape)) + name.encode())
            out.write(Tensor.from_array(name, tensor.to_array(), stored).data)


def write_ctranslate2(model: str, target: Path) -> None:
    from ctranslate2.converters import TransformersConverter

    partial = target.with_suffix(".partial")
    checkpoint = locate(model).path
    TransformersConverter(str(checkpoint)).convert(str(partial), quantization="int8", force=True)
    shutil.copyfile(checkpoint / "tokenizer.json", partial / "tokenizer.json")
    partial.rename(target)


def _numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)
