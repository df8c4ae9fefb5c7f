"""A Llama of 1.1B parameters in each quantised checkpoint format, against the GGUF type nearest in size, in Ovenbird.

The GGUF has its output matrix in Q8_0, as `convert` writes it. Only MLX's checkpoints quantise theirs.
"""

import json
import shutil
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np

from benchmarks import checkpoints, generation, random_models
from benchmarks.checkpoints import Format, Stored
from benchmarks.harness import Result, Setup, alternate
from benchmarks.models import SMOLLM, random_blocks
from ovenbird.base.files import atomic_path
from ovenbird.loading.sources import locate

MODEL = "1.1B"
# Each format, and the GGUF type nearest to it in size.
FORMATS = {
    "GPTQ": (checkpoints.gptq(4, 128), "Q4_0"),
    "GPTQ-desc_act": (checkpoints.gptq(4, 128, desc_act=True, sym=False), "Q4_0"),
    "AWQ": (checkpoints.awq(128), "Q4_0"),
    "W4A16": (checkpoints.compressed_integers(4, 128), "Q4_0"),
    "NVFP4": (checkpoints.nvfp4("compressed-tensors"), "Q4_0"),
    "MLX-4bit": (checkpoints.mlx(4, 64), "Q4_0"),
    "FP8": (checkpoints.fp8((128, 128)), "Q8_0"),
    "GPTQ-8bit": (checkpoints.gptq(8, 128), "Q8_0"),
}
REPLY_TOKENS = 24
_TILE_ROWS = 128


def run(setup: Setup) -> Iterator[Result]:
    for kind in dict.fromkeys(kind for _, kind in FORMATS.values()):
        with setup.open(_gguf(setup, kind)) as peer:
            generation.our_round(peer, 8, 4)
            for name in (name for name, (_, nearest) in FORMATS.items() if nearest == kind):
                with setup.open(checkpoint(setup, name)) as engine:
                    generation.our_round(engine, 8, 4)
                    sides = (partial(generation.our_round, each, 8, REPLY_TOKENS) for each in (engine, peer))
                    speeds = ([decode for _, decode in side] for side in alternate(setup.rounds, *sides))
                yield Result(f"Decode, {REPLY_TOKENS} tokens", f"{MODEL}-{name}", "tok/s", *speeds, kind, at_least=0.8)


def checkpoint(setup: Setup, name: str) -> Path:
    """The folder of the model in one of `FORMATS`, made on first use."""
    folder = setup.folder / f"{MODEL}-{name}"
    if not (folder / "model.safetensors").exists():
        folder.mkdir(parents=True, exist_ok=True)
        _write(folder, FORMATS[name][0])
    return folder


def _write(folder: Path, format: Format) -> None:
    design = random_models.DESIGNS[MODEL]
    width = design.width
    config = {
        "model_type": "llama",
        "vocab_size": design.vocabulary,
        "num_hidden_layers": design.layers,
        "hidden_size": width,
        "intermediate_size": design.hidden,
        "num_attention_heads": design.heads,
        "num_key_value_heads": design.kv_heads,
        "max_position_embeddings": design.context,
    }
    (folder / "config.json").write_text(json.dumps(config | format.settings), "utf-8")
    shutil.copyfile(locate(SMOLLM).path / "tokenizer.json", folder / "tokenizer.json")

    keys = design.kv_heads * design.head_size
    shapes = {f"self_attn.{part}_proj": (keys if part in "kv" else width, width) for part in "qkvo"}
    shapes |= {f"mlp.{part}_proj": (design.hidden, width) for part in ("gate", "up")}
    shapes["mlp.down_proj"] = (width, design.hidden)
    matrix = cache(partial(_tiled, format))
    norm = checkpoints.floats(np.ones(width), "BF16")[0]
    tensors = {"model.norm.weight": norm}
    for prefix in (f"model.layers.{layer}." for layer in range(design.layers)):
        tensors |= {f"{prefix}{place}_layernorm.weight": norm for place in ("input", "post_attention")}
        for part, shape in shapes.items():
            tensors |= {prefix + part + ending: stored for ending, stored in matrix(*shape).items()}
    plain = Format({}, lambda weights: ({".weight": checkpoints.floats(weights, "BF16")[0]}, weights))
    table = _tiled(format if format.packs_embeddings else plain, design.vocabulary, width)
    for module in ("model.embed_tokens", "lm_head"):
        tensors |= {module + ending: stored for ending, stored in table.items()}
    with atomic_path(folder / "model.safetensors") as target:
        checkpoints.write_safetensors(target, tensors)


def _tiled(format: Format, rows: int, columns: int) -> dict[str, Stored]:
    """A matrix that repeats a few quantised rows. Packing them twice over shows along which axis each tensor grows."""
    tile = random_models.noise(_TILE_ROWS * columns).reshape(_TILE_ROWS, columns)
    once, twice = (format.pack(np.tile(tile, (times, 1)))[0] for times in (1, 2))
    tensors = {}
    for ending, (kind, array) in once.items():
        grows = np.not_equal(array.shape, twice[ending].array.shape)
        tensors[ending] = Stored(kind, np.tile(array, np.where(grows, rows // _TILE_ROWS, 1)))
    if ".weight_shape" in tensors:
        tensors[".weight_shape"] = Stored("I64", np.array([rows, columns], np.int64))
    return tensors


def _gguf(setup: Setup, kind: str) -> Path:
    path = setup.folder / f"{MODEL}-{kind}.gguf"
    if not path.exists():
        setup.folder.mkdir(parents=True, exist_ok=True)
        pools = {each: random_blocks(each) for each in (kind, "Q8_0")}
        tokenizer = locate(SMOLLM).path / "tokenizer.json"
        with atomic_path(path) as target:
            random_models.write(MODEL, target, tokenizer, lambda name: kind if "blk." in name else "Q8_0", pools)
    return path
