"""The files that the races use. Each is written once at full precision, and quantised by llama.cpp."""

import sys
from pathlib import Path

from filelock import FileLock

from benchmarks import random_models
from ovenbird.base.files import atomic_path
from ovenbird.loading.sources import locate

SMOLLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
TYPES = ("Q8_0", "Q4_0", "Q4_K_M")
HEADLINE = tuple(f"{size}-{kind}" for size in ("360M", "1B") for kind in TYPES)
SHAPES = ("Qwen3.5-0.8B-Q4_K_M", "Gemma3-1B-Q4_K_M", "Qwen3-MoE-2B-Q4_K_M")
MIXTURES = ("gpt-oss-2B-MXFP4_MOE", "GLM-Flash-2B-Q4_K_M", "Granite-H-2B-Q4_K_M")
FILES = HEADLINE + SHAPES + MIXTURES


def ensure_model(folder: Path, name: str) -> Path:
    """`folder/name.gguf`. If it is missing, it is made together with its model's other types."""
    folder.mkdir(parents=True, exist_ok=True)
    model = name.rpartition("-")[0]
    if not (folder / f"{name}.gguf").exists():
        with FileLock(folder / f".{model}.lock"):
            siblings = dict.fromkeys([name, *(file for file in FILES if file.rpartition("-")[0] == model)])
            if missing := [file for file in siblings if not (folder / f"{file}.gguf").exists()]:
                _make(folder, model, missing)
    return folder / f"{name}.gguf"


def _make(folder: Path, model: str, names: list[str]) -> None:
    from benchmarks.llama import quantize

    source = folder / f".{model}.gguf"
    try:
        print(f"making {', '.join(names)}", file=sys.stderr)
        if model == "360M":
            from ovenbird.loading.converted import write_gguf

            write_gguf(locate(SMOLLM), source, None)
        else:
            random_models.write(model, source, locate(SMOLLM).path / "tokenizer.json")
        for name in names:
            with atomic_path(folder / f"{name}.gguf") as partial:
                quantize(source, partial, name.rpartition("-")[2])
    finally:
        source.unlink(missing_ok=True)
