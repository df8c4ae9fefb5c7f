"""Qwen3-ASR: Whisper's spectrogram, convolved a second at a time, through a transformer that sees 8 s at a time."""

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.sound import SAMPLE_RATE
from ovenbird.graph import Axis, Node
from ovenbird.models.hearing.conversion import AudioConversion, require_published
from ovenbird.models.hearing.tower import (
    STRIDE,
    Arrays,
    AudioTower,
    Layout,
    Subsample,
    Window,
    channels_first,
    halving_convolution,
    sinusoids,
)
from ovenbird.models.layers.attention import project, read_heads
from ovenbird.models.layers.basic import feed_forward, flatten, layer_norm, linear
from ovenbird.models.layers.stack import run_layers
from ovenbird.models.mel import HOP, log_mel, mel_power
from ovenbird.models.reader import MAX_LAYERS, Reader
from ovenbird.models.towers.layers import perceptron

MODEL_TYPES = ("qwen3_asr",)
_CHUNK = 100  # frames that are convolved together; positions start again in each
_WINDOW = 800  # frames that attend to each other
_CONVOLUTIONS = (1, 2, 3)
_FRAMES_PER_ROW = STRIDE ** len(_CONVOLUTIONS)
_CHUNK_ROWS = -(-_CHUNK // _FRAMES_PER_ROW)
_LEAST_SAMPLES = SAMPLE_RATE // 2  # a shorter clip is padded with silence
_MAX_BINS = 256
_NAMES = {
    **{f"conv2d{number}": f"a.conv2d.{number}" for number in _CONVOLUTIONS},
    "conv_out": "a.conv_out",
    "self_attn_layer_norm": "ln1",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in ("q", "k", "v", "out")},
    "final_layer_norm": "ln2",
    "fc1": "ffn_up",
    "fc2": "ffn_down",
    "ln_post": "a.post_ln",
    **dict.fromkeys(("linear_1", "proj1"), "mm.a.mlp.1"),  # as transformers names it, and as Qwen does
    **dict.fromkeys(("linear_2", "proj2"), "mm.a.mlp.2"),
}
_PUBLISHED = {"n_window": _CHUNK // 2, "n_window_infer": _WINDOW, "activation_function": "gelu"}
_PUBLISHED_EXTRACTOR = {"sampling_rate": SAMPLE_RATE, "hop_length": HOP, "n_fft": 400, "min_length": _LEAST_SAMPLES}


class Qwen3AudioTower(AudioTower):
    """Qwen3-ASR's audio encoder and projector. Its windows do not see each other, so each is a span of its own."""

    architectures = ("qwen3", "qwen3vl")
    mark = "<|audio_start|><|audio_pad|><|audio_end|>"
    placeholder = "<|audio_pad|>"
    max_tokens = _WINDOW // _CHUNK * _CHUNK_ROWS

    def build_stem(self) -> Node:
        model = self.model
        self._bins = model.count("num_mel_bins", least=8, most=_MAX_BINS)
        x = g.input("frames", (1, 1, self._bins, _CHUNK))
        for number in _CONVOLUTIONS:
            x = halving_convolution(model, f"conv2d.{number}", x, (1, 1))
            bias = g.reshape(model.weight(f"conv2d.{number}.bias", x.dim(-1), 1, 1), (-1,))
            x = channels_first(g.unary("gelu_erf", g.add(x, bias)))
        x = linear(model, "conv_out", g.reshape(g.permute(x, (0, 3, 1, 2)), (_CHUNK_ROWS, -1)), model.width)
        return g.add(x, g.narrow(model.weight("position_embd.weight", None, model.width), 0, 0, _CHUNK_ROWS))

    def build(self) -> Node:
        model = self.model
        x = run_layers(model, g.input("rows", (Axis.TOKENS, model.width)), _layer)
        return perceptron(model, layer_norm(model, "post_ln", x), "mm.a.mlp.1", "mm.a.mlp.2")

    def layout(self, length: int) -> Layout:
        frames = range(max(length, _LEAST_SAMPLES) // HOP)
        parts = (frames[start : start + _WINDOW] for start in frames[::_WINDOW])
        windows = [Window(part.start, part.stop, _count_rows(len(part))) for part in parts]
        return ["<|audio_start|>", *windows, "<|audio_end|>"]

    def prepare(self, samples: np.ndarray) -> np.ndarray:
        """The spectrogram, [frames, bins]. Its floor depends on the loudest moment of the whole clip."""
        return log_mel(mel_power(samples, max(len(samples), _LEAST_SAMPLES) // HOP, self._bins)).T

    def inputs(self, window: np.ndarray, subsample: Subsample) -> Arrays:
        chunks = np.pad(window, [(0, -len(window) % _CHUNK), (0, 0)]).reshape(-1, _CHUNK, self._bins)
        rows = [subsample({"frames": np.ascontiguousarray(chunk.T)[None, None]}) for chunk in chunks]
        return {"rows": np.concatenate(rows)[: _count_rows(len(window))]}


TOWER = Qwen3AudioTower


def _count_rows(frames: int) -> int:
    chunks, rest = divmod(frames, _CHUNK)
    return chunks * _CHUNK_ROWS + -(-rest // _FRAMES_PER_ROW)


def _layer(block: Reader, x: Node) -> Node:
    q, k, v = project(block, layer_norm(block, "ln1", x), read_heads(block))
    x = g.add(x, linear(block, "attn_out", flatten(g.attention(q, k, v, scale=q.dim(-1) ** -0.5)), block.width))
    return g.add(x, feed_forward(block, layer_norm(block, "ln2", x), "gelu_erf"))


def convert(conversion: AudioConversion) -> None:
    audio = conversion.audio
    require_published(audio, _PUBLISHED)
    require_published(conversion.extractor, _PUBLISHED_EXTRACTOR)
    width = audio.count("d_model", 1024)
    conversion.metadata |= {
        "embedding_length": width,
        "feed_forward_length": audio.count("encoder_ffn_dim", 4096),
        "block_count": audio.count("encoder_layers", 24, most=MAX_LAYERS),
        "attention.head_count": audio.count("encoder_attention_heads", 16),
        "attention.layer_norm_epsilon": 1e-5,
        "num_mel_bins": audio.count("num_mel_bins", 128),
    }
    conversion.rename(_NAMES)
    conversion.add("a.position_embd.weight", sinusoids(np.arange(_CHUNK_ROWS), width))
    for number in _CONVOLUTIONS:
        bias = f"a.conv2d.{number}.bias"
        conversion.add(bias, conversion.take(bias, -1, 1, 1))
