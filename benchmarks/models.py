"""The files that the races use. Each is written once at full precision, and quantised by llama.cpp."""

import sys
from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks import random_models
from ovenbird.backends.cpu.self_check import random_tensor
from ovenbird.base.files import atomic_path
from ovenbird.formats.tensor import TensorType
from ovenbird.loading.sources import locate

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
HEADLINE = tuple(f"{size}-{kind}" for size in ("360M", "1B") for kind in TYPES)
SHAPES = ("Qwen3.5-0.8B-Q4_K_M", "Gemma3-1B-Q4_K_M", "Qwen3-MoE-2B-Q4_K_M")
MIXTURES = ("gpt-oss-2B-MXFP4_MOE", "GLM-Flash-2B-Q4_K_M", "Granite-H-2B-Q4_K_M")
FLOATS = ("360M-F16", "360M-BF16")
LOW_BIT = ("1B-IQ3_S", "1B-IQ2_XXS")
FILES = (*HEADLINE, *FLOATS, *SHAPES, *MIXTURES, *LOW_BIT, "1.7B-Q8_0", "135M-Q8_0")
_REAL = ("135M", "360M", "1.7B")  # the sizes of SmolLM2


def ensure_model(folder: Path, name: str) -> Path:
    """`folder/name.gguf`. If it is missing, it is made together with its model's other types."""
    folder.mkdir(parents=True, exist_ok=True)
    model = name.rpartition("-")[0]
    if not (folder / f"{name}.gguf").exists():
        with FileLock(folder / f".{model}.lock"):
            others = [file for file in FILES if file.rpartition("-")[0] == model and file not in LOW_BIT]
            siblings = [name] if name in LOW_BIT else dict.fromkeys([name, *others])
            if missing := [file for file in siblings if not (folder / f"{file}.gguf").exists()]:
                _make(folder, model, missing)
    return folder / f"{name}.gguf"


def _make(folder: Path, model: str, names: list[str]) -> None:
    from benchmarks.llama import quantize

    source = folder / f".{model}.gguf"
    try:
        print(f"making {', '.join(names)}", file=sys.stderr)
        if names[0] in LOW_BIT:
            with atomic_path(folder / f"{names[0]}.gguf") as partial:
                _write_low_bit(*names[0].split("-"), partial)
            return
        if model in _REAL:
            from ovenbird.loading.converted import write_gguf

            write_gguf(locate(SMOLLM.replace("360M", model)), source, None)
        else:
            random_models.write(model, source, locate(SMOLLM).path / "tokenizer.json")
        for name in names:
            with atomic_path(folder / f"{name}.gguf") as partial:
                quantize(source, partial, name.rpartition("-")[2])
    finally:
        source.unlink(missing_ok=True)


def _write_low_bit(model: str, kind: str, target: Path) -> None:
    """Random blocks in about llama.cpp's mix of types, as its search of the codebooks is slow and needs real text."""
    writer, shapes = random_models.new_writer(model, target, locate(SMOLLM).path / "tokenizer.json")
    wider = {"token_embd": "Q6_K" if kind == "IQ3_S" else "Q5_K", "attn_v": "Q4_K"}
    generator = np.random.default_rng(0)
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(name, np.ones(shape, np.float32))
            continue
        tensor = random_tensor(TensorType[wider.get(name.split(".")[-2], kind)], shape, generator, largest=0.2)
        writer.add_tensor(name, tensor.data.reshape(tensor.rows, -1), raw_dtype=tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
