"""Gemma 4 E2B and E4B: a conformer whose attention and convolutions look only a little way back."""

import math
from functools import cache

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.graph import Axis, Node
from ovenbird.graph.builder.sequence import MAX_TAPS
from ovenbird.models.hearing.conversion import AudioConversion, require_published
from ovenbird.models.hearing.tower import (
    Arrays,
    AudioTower,
    Layout,
    Subsample,
    Window,
    channels_first,
    even_parts,
    halving_convolution,
    sinusoids,
)
from ovenbird.models.layers.basic import gated, layer_norm, linear, rms_norm, scaled, soft_capped, split, sum_heads
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.mel import HOP, filtered, power_spectra, triangles
from ovenbird.models.reader import MAX_LAYERS, Reader
from ovenbird.models.towers.layers import clamped_linear, rows_of

MODEL_TYPES = ("gemma4",)
MAX_SAMPLES = 30 * SAMPLE_RATE  # what the model was trained on

_BINS = 128
_FRAME = 320
_FFT_SIZE = 512
_MEL_FLOOR = 0.001
_EPSILON = 1e-6
_SEEN = 12  # rows that each attends to, its own included
_SOFT_CAP = 50.0
_UNSEEN = -1e4  # far below any capped score, and within float16
_FRAMES_PER_ROW = 4
_STEM_ROWS = 25
_HALO = 3  # frames before its own that a row depends on
_NAMES = {
    **{f"subsample_conv_projection.layer{index}.conv": f"a.conv1d.{index}" for index in (0, 1)},
    **{f"subsample_conv_projection.layer{index}.norm": f"a.conv1d.{index}.norm" for index in (0, 1)},
    "subsample_conv_projection.input_proj_linear": "a.input_projection",
    "output_proj": "a.pre_encode.out",
    "embedding_projection": "mm.a.input_projection",
    "feed_forward1.pre_layer_norm": "ffn_norm",
    "feed_forward1.ffw_layer_1": "ffn_up",
    "feed_forward1.ffw_layer_2": "ffn_down",
    "feed_forward1.post_layer_norm": "ffn_post_norm",
    "feed_forward2.pre_layer_norm": "ffn_norm_1",
    "feed_forward2.ffw_layer_1": "ffn_up_1",
    "feed_forward2.ffw_layer_2": "ffn_down_1",
    "feed_forward2.post_layer_norm": "ffn_post_norm_1",
    "norm_pre_attn": "attn_pre_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.relative_k_proj": "attn_k_rel",
    "self_attn.per_dim_scale": "per_dim_scale.weight",
    "self_attn.post": "attn_out",
    "norm_post_attn": "attn_post_norm",
    "lconv1d.pre_layer_norm": "conv_norm",
    "lconv1d.linear_start": "conv_pw1",
    "lconv1d.depthwise_conv1d": "conv_dw",
    "lconv1d.conv_norm": "norm_conv",
    "lconv1d.linear_end": "conv_pw2",
    "norm_out": "ln2",
}
_PUBLISHED = {
    "attention_chunk_size": _SEEN,
    "attention_context_left": _SEEN + 1,
    "attention_context_right": 0,
    "attention_logit_cap": _SOFT_CAP,
    "gradient_clipping": 1e10,
    "hidden_act": "silu",
    "residual_weight": 0.5,
    "rms_norm_eps": _EPSILON,
}
_PUBLISHED_EXTRACTOR = {
    "sampling_rate": SAMPLE_RATE,
    "feature_size": _BINS,
    "frame_length": _FRAME,
    "hop_length": HOP,
    "fft_length": _FFT_SIZE,
    "min_frequency": 0,
    "max_frequency": SAMPLE_RATE / 2,
    "mel_floor": _MEL_FLOOR,
    "preemphasis": 0,
    "input_scale_factor": 1,
    "per_bin_mean": None,
    "per_bin_stddev": None,
}


class Gemma4AudioTower(AudioTower):
    """Gemma 4's audio encoder and projector. A clip that is too long for it becomes several, each with its markup."""

    architectures = ("gemma4",)
    mark = "<|audio|>"
    placeholder = "<|audio|>"
    max_tokens = MAX_SAMPLES // HOP // _FRAMES_PER_ROW

    def build_stem(self) -> Node:
        """Its padding in time comes with the frames. "present" zeroes the first layer's rows outside the clip."""
        model = self.model
        x = g.input("frames", (1, 1, _HALO + _STEM_ROWS * _FRAMES_PER_ROW, _BINS))
        x = g.mul(_stem_layer(model, "conv1d.0", x), g.input("present", (2 * _STEM_ROWS + 1, 1, 1)))
        x = _stem_layer(model, "conv1d.1", channels_first(x))
        return linear(model, "input_projection", g.reshape(x, (_STEM_ROWS, -1)), model.width)

    def build(self) -> Node:
        model = self.model
        self._taps = model.block(0).tensor("conv_dw.weight", model.width, None).shape[1]
        if self._taps > MAX_TAPS:
            raise model.unsupported(f"a convolution of {self._taps:,} taps")
        self._attended = _Past("attended", _SEEN)
        self._convolved = _Past("convolved", self._taps)
        self._distances = g.constant(sinusoids(np.arange(_SEEN)[::-1], model.width), name="distances")
        x = run_layers(model, g.input("rows", (Axis.TOKENS, model.width)), self._layer)
        x = linear(model, "pre_encode.out", x, rows_of(model, "pre_encode.out"))
        return linear(model, "mm.a.input_projection", _norm(model, None, x), model.count("projection_dim"))

    def layout(self, length: int) -> Layout:
        layout: Layout = []
        for part in even_parts(length, MAX_SAMPLES):
            tokens = -(-count_frames(len(part)) // _FRAMES_PER_ROW)
            layout += ["<|audio>", Window(part.start, part.stop, tokens), "<audio|>"]
        return layout

    def inputs(self, window: np.ndarray, subsample: Subsample) -> Arrays:
        mel = log_mel(window)
        tokens = -(-len(mel) // _FRAMES_PER_ROW)
        step = _STEM_ROWS * _FRAMES_PER_ROW
        padded = np.pad(mel, [(_HALO, step), (0, 0)])
        rows = []
        for start in range(0, len(mel), step):
            centres = np.arange(start - 2, start + step, 2)  # the middle frames of the first layer's rows
            present = ((centres >= 0) & (centres < len(mel))).astype(np.float32)
            frames = padded[start : start + _HALO + step]
            rows.append(subsample({"frames": frames[None, None], "present": present[:, None, None]}))
        return {"rows": np.concatenate(rows)[:tokens]} | self._attended.inputs(tokens) | self._convolved.inputs(tokens)

    def _layer(self, block: Reader, x: Node) -> Node:
        x = g.add(x, _half_mlp(block, x, ""))
        x = g.add(x, _norm(block, "attn_post_norm", self._attention(block, _norm(block, "attn_pre_norm", x))))
        x = g.add(x, self._convolution(block, _norm(block, "conv_norm", x)))
        x = g.add(x, _half_mlp(block, x, "_1"))
        return _norm(block, "ln2", x)

    def _attention(self, block: Reader, x: Node) -> Node:
        """A row sees so few others that they are gathered beside it, each key with an embedding of its distance."""
        count = block.divisor("attention.head_count", block.width)
        size = block.width // count
        q, k, v = (clamped_linear(block, name, x, block.width) for name in ("attn_q", "attn_k", "attn_v"))
        q = g.mul(g.reshape(q, (Axis.TOKENS, 1, count, size)), block.weight("per_dim_scale.weight", size))
        q = scaled(q, size**-0.5 / math.log(2))
        k = self._attended.gather(scaled(k, math.log2(1 + math.e)))
        k = g.add(k, linear(block, "attn_k_rel", self._distances, block.width))
        by_head = (Axis.TOKENS, _SEEN, count, size)

        scores = g.reshape(g.sum_rows(g.mul(g.reshape(k, by_head), q)), by_head[:3])
        scores = g.add(soft_capped(scores, _SOFT_CAP), g.scale(self._attended.present, -_UNSEEN, _UNSEEN))
        weights = g.permute(g.soft_max(g.permute(scores, (0, 2, 1))), (0, 2, 1))
        weighted = g.mul(g.reshape(self._attended.gather(v), by_head), g.reshape(weights, (*by_head[:3], 1)))
        mixed = sum_heads(g.reshape(weighted, (Axis.TOKENS, _SEEN, block.width)))
        return clamped_linear(block, "attn_out", mixed, block.width)

    def _convolution(self, block: Reader, x: Node) -> Node:
        value, gate = split(clamped_linear(block, "conv_pw1", x, 2 * block.width), block.width, block.width)
        past = g.mul(self._convolved.gather(gated("sigmoid", gate, value)), self._convolved.present)
        kernel = g.permute(block.weight("conv_dw.weight", block.width, self._taps), (1, 0))
        x = g.unary("silu", _norm(block, "norm_conv", sum_heads(g.mul(past, kernel))))
        return clamped_linear(block, "conv_pw2", x, block.width)


TOWER = Gemma4AudioTower


class _Past:
    """The last `count` rows up to each row, oldest first. `present` is 0 for those before the first."""

    def __init__(self, name: str, count: int) -> None:
        self._numbers = g.input(name, (Axis.TOKENS, count), "int32")
        self.present = g.input(f"{name}.present", (Axis.TOKENS, count, 1))

    def gather(self, x: Node) -> Node:
        return g.get_rows(x, self._numbers)

    def inputs(self, tokens: int) -> Arrays:
        numbers = np.arange(tokens)[:, None] - np.arange(self._numbers.dim(1))[::-1]
        return {
            self._numbers.name: numbers.clip(0).astype(np.int32),
            self.present.name: (numbers >= 0).astype(np.float32)[..., None],
        }


def log_mel(samples: np.ndarray) -> np.ndarray:
    """Gemma's spectrogram, [frames, bins]. It filters magnitudes, where Whisper's filters their squares."""
    padded = np.pad(samples, _FRAME // 2)
    magnitudes = np.sqrt(power_spectra(padded, count_frames(len(samples)), _FRAME, _FFT_SIZE))
    return np.log(filtered(magnitudes, _filter_bank()) + _MEL_FLOOR).T


def count_frames(samples: int) -> int:
    """The first is centred on the first sample, and the last ends before the last."""
    return max(1, (samples - _FRAME // 2 - 1) // HOP + 1)


@cache
def _filter_bank() -> np.ndarray:
    """On HTK's mel scale, which is the logarithm of 700 Hz more than the frequency."""
    edges = np.geomspace(700, 700 + SAMPLE_RATE / 2, _BINS + 2) - 700
    return triangles(edges, _FFT_SIZE).astype(np.float32)


def _stem_layer(model: Reader, name: str, x: Node) -> Node:
    return g.unary("relu", layer_norm(model, f"{name}.norm", halving_convolution(model, name, x, (0, 1)), _EPSILON))


def _half_mlp(block: Reader, x: Node, suffix: str) -> Node:
    up = f"ffn_up{suffix}"
    x = g.unary("silu", clamped_linear(block, up, _norm(block, f"ffn_norm{suffix}", x), rows_of(block, up)))
    x = clamped_linear(block, f"ffn_down{suffix}", x, block.width)
    return scaled(_norm(block, f"ffn_post_norm{suffix}", x), 0.5)


def _norm(block: Reader, name: str | None, x: Node) -> Node:
    return rms_norm(block, name, x, _EPSILON)


def convert(conversion: AudioConversion) -> None:
    audio = conversion.audio
    require_published(audio, _PUBLISHED)
    require_published(conversion.extractor, _PUBLISHED_EXTRACTOR)
    width = audio.count("hidden_size", 1024)
    layers = audio.count("num_hidden_layers", 12, most=MAX_LAYERS)
    conversion.metadata |= {
        "embedding_length": width,
        "feed_forward_length": 4 * width,
        "block_count": layers,
        "attention.head_count": audio.count("num_attention_heads", 8),
        "attention.layer_norm_epsilon": _EPSILON,
        "num_mel_bins": _BINS,
    }
    conversion.rename(_NAMES)
    for index in range(layers):
        scale = f"a.blk.{index}.per_dim_scale.weight"
        conversion.add(scale, np.logaddexp(0, conversion.take(scale, -1)))  # softplus
        kernel = f"a.blk.{index}.conv_dw.weight"
        conversion.add(kernel, conversion.take(kernel, width, -1))
