"""The tiny Gemmas in the forms of Google's current exporter, and what they are asked."""

import json
import lzma

import numpy as np
from PIL import Image

from tests.support import ROOT

FOLDER = ROOT / "tests/fixtures/litert"
REPLY_TOKENS = 24
PROMPTS = (
    "We planted",
    "Rain falls on the roof, runs along the gutter and fills the barrel beside the garden door. " * 2,
)
QUESTION = "What is this?"
IDS = np.random.default_rng(0).integers(12, 100, 150).tolist()
SCORED = slice(9, None, 10)  # the positions of `IDS` whose logits are kept
HEARD = slice(3, 204, 10)  # the rows of a clip's features that are kept, all from the encoder's first window


def unpacked(name, folder):
    path = folder / f"{name}.litertlm"
    path.write_bytes(lzma.decompress((FOLDER / f"{name}.litertlm.xz").read_bytes()))
    return path


def expected(name):
    """LiteRT-LM's `texts` after each prompt, and its `answers` about each picture; transformers' other results."""
    return json.loads((FOLDER / f"{name}.json").read_text("utf-8"))


def chirp():
    """8.7 s at 16 kHz, which is more than the encoder's window."""
    time = np.arange(139_200) / 16_000
    noise = np.random.default_rng(0).normal(0, 0.03, len(time))
    return (0.3 * np.sin(2 * np.pi * (200 * time + 300 * time**2)) + noise).astype(np.float32)


def pictures(name):
    """They have a size that needs no resampling, which LiteRT-LM does in a way of its own."""
    shapes = [(32, 32), (32, 32)] if name.startswith("gemma3") else [(84, 120), (96, 96)]
    blocks = [np.random.default_rng(seed).integers(0, 256, (2, 2, 3), np.uint8) for seed in (1, 2)]
    return [Image.fromarray(block).resize(shape[::-1]) for block, shape in zip(blocks, shapes, strict=True)]
