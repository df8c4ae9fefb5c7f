"""The files that the races use. Each is made on first use."""

import sys
from pathlib import Path

import numpy as np
from filelock import FileLock

from benchmarks import random_models
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.base.files import atomic_path
from ovenbird.formats.tensor import TensorType
from ovenbird.loading.sources import locate

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
HEADLINE = tuple(f"{model}-Q4_K_M" for model in ("Llama-8B", "Qwen3.5-4B", "Qwen3.5-35B-A3B", "Gemma4-E4B"))
SMALL = tuple(f"{size}-{kind}" for size in ("360M", "1B") for kind in TYPES)
SHAPES = ("Qwen3.5-0.8B-Q4_K_M", "Gemma3-1B-Q4_K_M", "Qwen3-MoE-2B-Q4_K_M")
MIXTURES = ("gpt-oss-2B-MXFP4_MOE", "GLM-Flash-2B-Q4_K_M", "Granite-H-2B-Q4_K_M")
FLOATS = ("360M-F16", "360M-BF16")
LOW_BIT = ("1B-IQ3_S", "1B-IQ2_XXS")
FILES = (*HEADLINE, *SMALL, *FLOATS, *SHAPES, *MIXTURES, *LOW_BIT, "1.7B-Q8_0", "1.7B-Q4_K_M", "135M-Q8_0")
_REAL = ("135M", "360M", "1.7B")  # the sizes of SmolLM2
_POOL_VALUES = 16_777_213
_POOL_BLOCKS = 65_521


def ensure_model(folder: Path, name: str) -> Path:
    """`folder/name.gguf`. If it is missing, it is made together with its model's other types."""
    folder.mkdir(parents=True, exist_ok=True)
    model = name.rpartition("-")[0]
    path = folder / f"{name}.gguf"
    with FileLock(folder / f".{model}.lock"):
        if path.exists():
            return path
        print(f"making {name}", file=sys.stderr)
        if name in HEADLINE or name in LOW_BIT:
            with atomic_path(path) as partial:
                _write_from_blocks(name, partial)
        else:
            siblings = [file for file in FILES if file.rpartition("-")[0] == model and file not in LOW_BIT]
            missing = [file for file in dict.fromkeys([name, *siblings]) if not (folder / f"{file}.gguf").exists()]
            _write_and_quantise(folder, model, missing)
    return path


def _write_and_quantise(folder: Path, model: str, names: list[str]) -> None:
    from benchmarks.llama import quantize

    source = folder / f".{model}.gguf"
    try:
        if model in _REAL:
            from ovenbird.loading.converted import write_gguf

            write_gguf(locate(SMOLLM.replace("360M", model)), source, None)
        else:
            halves = random_models.noise(_POOL_VALUES).astype(np.float16).reshape(-1, 1).view(np.uint8)
            random_models.write(model, source, _real_tokenizer(), lambda tensor: "F16", {"F16": halves})
        for name in names:
            with atomic_path(folder / f"{name}.gguf") as partial:
                quantize(source, partial, name.rpartition("-")[2])
    finally:
        source.unlink(missing_ok=True)


def _write_from_blocks(name: str, target: Path) -> None:
    """Repeat a pool of blocks in about llama.cpp's mix of types. That takes seconds, where quantising is slow."""
    from benchmarks.llama import quantize_blocks

    model, _, kind = name.rpartition("-")
    layers = random_models.DESIGNS[model].layers
    if kind == "Q4_K_M":
        values = random_models.noise(_POOL_BLOCKS * 256).reshape(_POOL_BLOCKS, 256)
        pools = {each: quantize_blocks(values, each) for each in ("Q4_K", "Q6_K")}
    else:  # the search of a codebook needs real text, so these blocks are random bytes
        pools = {each: random_blocks(each) for each in (kind, "Q4_K", "Q5_K", "Q6_K")}

    def type_of(tensor: str) -> str:
        part = tensor.split(".")[-2]
        if kind != "Q4_K_M":
            return {"token_embd": "Q6_K" if kind == "IQ3_S" else "Q5_K", "attn_v": "Q4_K"}.get(part, kind)
        if part.startswith(("attn_v", "ffn_down")):
            return "Q6_K" if _has_more_bits(int(tensor.split(".")[1]), layers) else "Q4_K"
        head = "token_embd" if random_models.DESIGNS[model].tied else "output"
        return "Q6_K" if part == head else "Q4_K"

    random_models.write(model, target, _real_tokenizer(), type_of, pools)


def _has_more_bits(layer: int, layers: int) -> bool:
    """Half the layers do in a Q4_K_M file: the first and last eighths, and every third between them."""
    first = layers // 8
    return layer < first or layer >= 7 * layers // 8 or (layer - first) % 3 == 2


def random_blocks(kind: str) -> np.ndarray:
    tensor = random_tensor(TensorType[kind], (_POOL_BLOCKS, 256), np.random.default_rng(0), largest=0.2)
    return tensor.data.reshape(_POOL_BLOCKS, -1)


def _real_tokenizer() -> Path:
    return locate(SMOLLM).path / "tokenizer.json"
