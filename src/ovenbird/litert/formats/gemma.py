"""MediaPipe's weights-only `.bin`, under the keys and tensor names that a Gemma GGUF has.

It follows the converter in MediaPipe's v0.10.32 wheel, and the C++ loader as of its support for Gemma 3.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ovenbird.base.disk_cache import DiskCache, cache_key
from ovenbird.base.errors import ModelError
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.open_file import FileRange, OpenFile
from ovenbird.formats.tensor import Tensor, TensorType, row_bytes
from ovenbird.litert.formats.flat import damaged
from ovenbird.litert.formats.tflite import Weight

log = logging.getLogger(__name__)


class _Family(NamedTuple):
    """What a model type implies. MediaPipe's own Gemma 2 files leave the window out."""

    architecture: str
    context: int
    window: int = 0


_FAMILIES = {
    6: _Family("gemma", 8192),
    12: _Family("gemma", 8192),
    18: _Family("gemma2", 8192, 4096),
    27: _Family("gemma3", 32768, 512),
    **dict.fromkeys((28, 29, 30), _Family("gemma3", 131072, 1024)),
}
_OTHER_MODELS = {5: "Falcon-RW-1B", 8: "StableLM 3B", 11: "Phi-2"}
_GELU = _CAUSAL = 1
_BY_HEAD_SIZE = 2
_BY_WIDTH_PER_HEAD = 3

_LAYER = "params.lm.transformer.x_layers_"
_EMBEDDING = "params.lm.token_embedding.w"
_HEAD = "params.lm.softmax.logits_ffn.w"
_LAYER_PARTS = {
    "pre_layer_norm.scale": "attn_norm",
    "self_attention.q.w": "attn_q",
    "self_attention.k.w": "attn_k",
    "self_attention.v.w": "attn_v",
    "self_attention.q_norm.scale": "attn_q_norm",
    "self_attention.k_norm.scale": "attn_k_norm",
    "self_attention.post.w": "attn_output",
    "post_layer_norm.scale": "post_attention_norm",
    "ff_layer.pre_layer_norm.scale": "ffn_norm",
    "ff_layer.ffn_layer1_gate.w": "ffn_gate",
    "ff_layer.ffn_layer1.w": "ffn_up",
    "ff_layer.ffn_layer2.w": "ffn_down",
    "ff_layer.post_layer_norm.scale": "post_ffw_norm",
}
_BITS = {"float32": 32, "float16": 16, "int8": 8, "int4": 4}
_BLOCK = 32
_BYTES_AT_A_TIME = 1 << 20
_BLOCKS_VERSION = 1


@dataclass(frozen=True, eq=False)
class GemmaWeights:
    """The weights and sizes of a Gemma in MediaPipe's `.bin` format."""

    file: OpenFile
    model_type: int
    parameters: Any
    weights: Mapping[str, Weight]

    def __post_init__(self) -> None:
        if self.model_type not in _FAMILIES:
            name = _OTHER_MODELS.get(self.model_type, f"a model of type {self.model_type}")
            raise self._unsupported(f"{name}, and only Gemma 1, 2 and 3 are read from a .bin")

    @property
    def metadata(self) -> dict[str, Any]:
        """Sizes are checked against the tensors when the graph is built."""
        family = _FAMILIES[self.model_type]
        model = self.parameters.transformer
        attention = model.attention
        if model.feed_forward.activation > _GELU or attention.mask > _CAUSAL:
            raise self._unsupported("a Gemma with another activation or attention mask")
        if attention.scale not in (0, _BY_HEAD_SIZE, _BY_WIDTH_PER_HEAD):
            raise self._unsupported(f"a Gemma with attention scale type {attention.scale}")
        query_size = model.width / max(model.heads, 1) if attention.scale == _BY_WIDTH_PER_HEAD else model.head_size
        period = model.local_layers_per_global + 1
        values = {
            "context_length": family.context,
            "embedding_length": model.width,
            "feed_forward_length": model.feed_forward_width,
            "block_count": model.layers,
            "attention.head_count": model.heads,
            "attention.head_count_kv": model.kv_heads or model.heads,
            "attention.key_length": model.head_size,
            "attention.value_length": model.head_size,
            "attention.scale": max(query_size, 1) ** -0.5,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.sliding_window": attention.window or family.window or None,
            "attention.sliding_window_pattern": period if period != 1 else None,
            "attn_logit_softcapping": max(attention.soft_cap, 0.0),
            "final_logit_softcapping": max(model.head.soft_cap, 0.0),
            "rope.freq_base": model.global_rope_base or 10000.0,
            "rope.freq_base_swa": 10000.0,
            "rope.scaling.factor": model.global_rope_scaling or None,
        }
        named = {f"{family.architecture}.{key}": value for key, value in values.items() if value is not None}
        return {"general.architecture": family.architecture, **named}

    def model_file(self, cache: DiskCache) -> ModelFile:
        """Float matrices stay in the file. Integer ones are regrouped into blocks once, and mapped from the cache."""
        metadata = self.metadata
        names = dict(self._gguf_names())
        if sum(len(self.weights[name].data) for name in names.values()) > 2 * self.file.size:
            raise damaged(self.file.path, "its tensors overlap")
        stored = {key: self._stored(key, name) for key, name in names.items()}
        tensors = {key: tensor for key, tensor in stored.items() if isinstance(tensor, Tensor)}
        if matrices := {key: matrix for key, matrix in stored.items() if isinstance(matrix, _IntegerMatrix)}:
            log.info("%s: the scale of each row is rounded to float16", self.file.path)
            tensors |= self._regrouped(matrices, cache)
        return ModelFile(self.file.path, metadata, tensors, lambda: self.file.digest)

    def _gguf_names(self) -> Iterator[tuple[str, str]]:
        plain = {name.replace(".linear.w", ".w"): name for name in self.weights}
        outer = {"params.lm.final_ln.scale": "output_norm", _EMBEDDING: "token_embd"}
        outer[_HEAD] = "output" if _EMBEDDING in plain else "token_embd"
        for name, stored in plain.items():
            layer, _, part = name.removeprefix(_LAYER).partition(".")
            if name in outer:
                yield f"{outer[name]}.weight", stored
            elif name.startswith(_LAYER) and part in _LAYER_PARTS:
                yield f"blk.{layer}.{_LAYER_PARTS[part]}.weight", stored
            elif name.endswith((".bias.b", ".per_dim_scale")):
                raise self._unsupported(f"a Gemma with the tensor {name}")

    def _stored(self, key: str, name: str) -> "Tensor | _IntegerMatrix":
        weight = self._checked(name)
        if weight.dtype.startswith("float"):
            kind = TensorType.F32 if weight.dtype == "float32" else TensorType.F16
            tensor = Tensor(key, kind, weight.shape, weight.data, lambda: f"{self.file.digest}/{key}")
            # Gemma's norms multiply by 1 + w, and a GGUF stores that sum.
            return Tensor.from_array(key, tensor.to_array() + np.float32(1)) if name.endswith(".scale") else tensor
        scales = self._checked(f"{name}_quantized_scale")
        if len(weight.shape) != 2 or scales.dtype != "float32" or math.prod(scales.shape) != weight.shape[0]:
            raise damaged(self.file.path, f"{name} should be a matrix with one float32 scale for each row")
        matrix = _IntegerMatrix(
            weight.dtype == "int4", weight.shape, weight.data, scales.data.read_array().view(np.float32)
        )
        if not np.abs(matrix.scales).max() <= np.finfo(np.float16).max:
            raise damaged(self.file.path, f"{name} has a scale that is huge or not a number")
        return Tensor.from_array(key, matrix.to_array()) if weight.shape[1] % _BLOCK else matrix

    def _checked(self, name: str) -> Weight:
        if name not in self.weights:
            raise damaged(self.file.path, f"the tensor {name} is missing")
        dtype, shape, data = weight = self.weights[name]
        if dtype not in _BITS or min(shape, default=0) < 1 or math.prod(shape) * _BITS[dtype] != len(data) * 8:
            raise damaged(self.file.path, f"the {len(data):,} bytes of {name} do not hold {dtype} {list(shape)}")
        return weight

    def _regrouped(self, matrices: Mapping[str, "_IntegerMatrix"], cache: DiskCache) -> dict[str, Tensor]:
        def write(target: BinaryIO) -> None:
            for matrix in matrices.values():
                target.writelines(matrix.blocks())

        entry = cache_key(_BLOCKS_VERSION, self.file.digest)
        content = cache.obtain("blocks", entry, write)
        tensors = {}
        for key, matrix in matrices.items():
            data, content = np.split(content, [matrix.shape[0] * row_bytes(matrix.kind, matrix.shape[1])])
            tensors[key] = Tensor(key, matrix.kind, matrix.shape, np.asarray(data), partial(cache_key, entry, key))
        return tensors

    def _unsupported(self, what: str) -> ModelError:
        return ModelError(f"{self.file.path} holds {what}; use a GGUF or the Hugging Face checkpoint of the model")


@dataclass(frozen=True, eq=False)
class _IntegerMatrix:
    """Signed bytes, or `nibbles` that are offset by 8 and packed low one first. Each row has a scale."""

    nibbles: bool
    shape: tuple[int, ...]
    data: FileRange
    scales: np.ndarray

    @property
    def kind(self) -> TensorType:
        return TensorType.Q4_0 if self.nibbles else TensorType.Q8_0

    def to_array(self) -> np.ndarray:
        data = self.data.read_array()
        integers = _unpacked(data).view(np.int8) - 8 if self.nibbles else data.view(np.int8)
        return integers.reshape(self.shape) * self.scales[:, None]

    def blocks(self) -> Iterator[bytes]:
        """The same integers, 32 to a block behind their row's scale."""
        size = len(self.data) // self.shape[0]
        scales = self.scales.astype(np.float16).view(np.uint8).reshape(-1, 1, 2)
        step = max(1, _BYTES_AT_A_TIME // size)
        for start in range(0, self.shape[0], step):
            strip = self.data[start * size : (start + step) * size].read_array().reshape(-1, size)
            integers = (_unpacked(strip) if self.nibbles else strip).reshape(len(strip), -1, _BLOCK)
            if self.nibbles:  # Q4_0 pairs value i with value i + 16
                integers = integers[..., :16] | integers[..., 16:] << 4
            heads = np.broadcast_to(scales[start : start + step], (*integers.shape[:2], 2))
            yield np.concatenate([heads, integers], axis=2).tobytes()


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    """A byte for each nibble, low one first."""
    wide = pairs.astype("<u2")
    return ((wide | wide << 4) & 0x0F0F).view(np.uint8)
