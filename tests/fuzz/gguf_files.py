"""GGUF files of every architecture, with edits to whole keys and tensors, and to the bytes of the header."""

import struct
from collections import UserDict
from dataclasses import replace
from functools import cache

import gguf
import numpy as np

from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.model import model_from_file
from tests.formats.test_gguf import ARRAY, STRING, UINT32, array, build, key, tensor, text
from tests.fuzz.choices import EDGES, FLOATS
from tests.fuzz.running import use_model, written
from tests.support import MODELS, fixture_path

SEEDS = [*(f"models/{name}/model.gguf" for name in MODELS), "quants/Q4_K.gguf", "quants/Q8_0.gguf"]
INT32, FLOAT32, BOOL, UINT64, FLOAT64 = 5, 6, 7, 10, 12
WORDS = ("", "a", "a b", "<s>", "<0x0A>", "none", "yarn", "linear", "longrope", "llama", "gpt2", "bert", "t5", "gemma4")


class _Asked(UserDict):
    """Metadata that notes the keys that are looked for, so that the fuzzer knows the optional ones."""

    def __init__(self, metadata):
        super().__init__(metadata)
        self.asked = set(metadata)

    def get(self, name, default=None):
        self.asked.add(name)
        return self.data.get(name, default)

    def __contains__(self, name):
        self.asked.add(name)
        return name in self.data


@cache
def _seed(name):
    """Its encoded keys, the names of the keys that count, its tensors, and their bytes."""
    path = fixture_path(name)
    reader, file = gguf.GGUFReader(path), read_gguf(path)
    model_from_file(name, replace(file, metadata=(metadata := _Asked(file.metadata))), Options())
    keys = {name: b"".join(part.tobytes() for part in reader.fields[name].parts) for name in file.metadata}
    tensors = [(t.name, t.shape.tolist(), t.tensor_type, t.data_offset - reader.data_offset) for t in reader.tensors]
    return keys, file.metadata, sorted(metadata.asked), tensors, path.read_bytes()[reader.data_offset :]


def _value(choices, old):
    """A type and its encoding. An array that is there keeps its length, and changes in a few places."""
    if isinstance(old, np.ndarray) and choices.below(4):
        values, is_float = old.astype("<f4" if old.dtype.kind == "f" else "<i4"), old.dtype.kind == "f"
        values[choices.below(len(old)) :: choices.pick((1000, 1, 2))] = choices.pick(
            FLOATS if is_float else range(-1, 9)
        )
        return ARRAY, array(FLOAT32 if is_float else INT32, len(values), values.tobytes())
    if hasattr(old, "encoded") and len(old) and choices.below(4):
        strings = list(old)[: choices.pick((None, None, None, -1, 1))] or [""]
        strings[choices.below(len(strings))] = choices.pick(choices.pick((WORDS, strings)))
        return ARRAY, array(STRING, len(strings), b"".join(map(text, strings)))
    match choices.below(10):
        case 0 | 1 | 2:
            return UINT32, struct.pack("<I", choices.pick(choices.pick((EDGES, range(9)))))
        case 3 | 4:
            return FLOAT32, struct.pack("<f", choices.pick(FLOATS))
        case 5:
            return BOOL, bytes([choices.below(2)])
        case 6:
            return STRING, text(choices.pick(WORDS))
        case 7:
            numbers = [choices.pick((0, 1, 2, 4, 16, -1, 1 << 30)) for _ in range(choices.below(7))]
            return ARRAY, array(INT32, len(numbers), struct.pack(f"<{len(numbers)}i", *numbers))
        case 8:
            return ARRAY, choices.pick((array(STRING, 1, text("a")), array(ARRAY, 1, array(STRING, 0))))
    return choices.pick(((INT32, b"\xff" * 4), (UINT64, b"\xff" * 8), (FLOAT64, struct.pack("<d", 1e308))))


def _changed_tensor(choices, name, dimensions, kind, offset):
    match choices.below(3):
        case 0:
            kind = choices.below(42)
        case 1:
            dimensions = choices.pick((dimensions[::-1], [*dimensions, 1], [1, *dimensions], dimensions[:-1]))
        case _ if dimensions:
            dimensions = list(dimensions)
            dimensions[choices.below(len(dimensions))] //= choices.pick((2, 3, 4, 32))
    return name, dimensions, kind, offset


def run(choices, folder, device):
    keys, values, names, tensors, data = _seed(choices.pick(SEEDS))
    keys, tensors = dict(keys), list(tensors)
    for _ in choices.times(3):
        match choices.below(10):
            case 0:
                del keys[choices.pick(list(keys))]
            case 1:
                del tensors[choices.below(len(tensors))]
            case 2:
                index = choices.below(len(tensors))
                tensors[index] = _changed_tensor(choices, *tensors[index])
            case 3:
                data = choices.patched(data, [offset + 3 for *_, offset in tensors])  # a first value's exponent
            case _:
                name = choices.pick(names)
                keys[name] = key(name, *_value(choices, values.get(name)))
    content = build(list(keys.values()), [tensor(*fields) for fields in tensors], data=data)
    if choices.below(4) == 3:
        content = choices.patched(content, range(len(content) - len(data)))
    yield from use_model(written(folder / "model.gguf", content), device=device)
