"""Gemma 4 12B, which has no audio encoder: each 40 ms of samples is projected straight to a token."""

from dataclasses import replace

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.graph import Axis, Node
from ovenbird.models.hearing.conversion import AudioConversion, require_published
from ovenbird.models.hearing.gemma4a import MAX_SAMPLES
from ovenbird.models.hearing.tower import Arrays, AudioTower, Layout, Subsample, Window, even_parts
from ovenbird.models.layers.basic import linear, rms_norm
from ovenbird.models.reader import Reader

MODEL_TYPES = ("gemma4_unified",)
_SAMPLES_PER_TOKEN = 640
_EPSILON = 1e-6


class Gemma4SampleProjector(AudioTower):
    """The projector of Gemma 4's unified models."""

    architectures = ("gemma4",)
    mark = "<|audio|>"
    placeholder = "<|audio|>"
    max_tokens = MAX_SAMPLES // _SAMPLES_PER_TOKEN

    def reader(self, file: ModelFile) -> Reader:
        """A reader wants layers and their width, which this tower has not."""
        sizes = {"clip.audio.block_count": 1, "clip.audio.embedding_length": _SAMPLES_PER_TOKEN}
        return super().reader(replace(file, metadata={**file.metadata, **sizes}))

    def build_stem(self) -> None:
        return None

    def build(self) -> Node:
        x = rms_norm(self.model, None, g.input("rows", (Axis.TOKENS, _SAMPLES_PER_TOKEN)), _EPSILON)
        return linear(self.model, "mm.a.input_projection", x, self.model.count("projection_dim"))

    def layout(self, length: int) -> Layout:
        layout: Layout = []
        for part in even_parts(length, MAX_SAMPLES):
            layout += ["<|audio>", Window(part.start, part.stop, -(-len(part) // _SAMPLES_PER_TOKEN)), "<audio|>"]
        return layout

    def inputs(self, window: np.ndarray, subsample: Subsample) -> Arrays:
        return {"rows": np.pad(window, (0, -len(window) % _SAMPLES_PER_TOKEN)).reshape(-1, _SAMPLES_PER_TOKEN)}


TOWER = Gemma4SampleProjector


def convert(conversion: AudioConversion) -> None:
    require_published(conversion.audio, {"rms_norm_eps": _EPSILON})
    require_published(conversion.extractor, {"sampling_rate": SAMPLE_RATE})
    conversion.metadata |= {
        "embedding_length": _SAMPLES_PER_TOKEN,
        "feed_forward_length": 0,
        "block_count": 0,
        "attention.head_count": 1,
        "attention.layer_norm_epsilon": _EPSILON,
        "num_mel_bins": _SAMPLES_PER_TOKEN,
    }
    conversion.rename({"embedding_projection": "mm.a.input_projection"})
