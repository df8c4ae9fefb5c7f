"""The plan of a projector's GGUF file that is to be made from a checkpoint."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np

from ovenbird.formats.fields import Fields
from ovenbird.formats.tensor import Tensor
from ovenbird.models.convert.conversion import Planned
from ovenbird.models.convert.mapping import TANH_GELUS, interleaved_rows
from ovenbird.models.reader import MAX_LAYERS
from ovenbird.models.towers.tower import FILTERS

SIGLIP_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.out_proj": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
}
_OWNER = re.compile(
    r"""(?:model\.)?(?:
        (?:(?:vision_(?:tower|model|embedder)|visual|multi_modal_projector|connector|embed_vision)\.)+
      | (?=vision_(?:adapter|projection)\.)  # these stay in the name
    )""",
    re.VERBOSE,
)
_IN_LAYER = re.compile(r"(?:(?:encoder\.|transformer\.)?layers|blocks)\.(\d{1,9})\.(.+)")
_POOLING_HEAD = "head."  # SigLIP's, which no language model reads
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
CLIP_STATISTICS = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}


class TensorPlan:
    """One tower's `metadata` and `tensors` for a projector's GGUF file, taken from a checkpoint."""

    owner: ClassVar[re.Pattern[str]]  # the start of the names of its tensors
    in_layer: ClassVar[re.Pattern[str]]
    layer_prefix: ClassVar[str]

    def __init__(self, config: Fields, checkpoint: Mapping[str, Tensor]) -> None:
        self.config = config
        self.metadata: dict[str, Any] = {}
        self.tensors: dict[str, Planned] = {}
        self.has_weights = any(map(self.owner.match, checkpoint))
        self._checkpoint = checkpoint

    def rename(self, names: Mapping[str, str]) -> None:
        """Take the tower's tensors under GGUF's names. A key is a whole name, or a module whose suffixes are kept."""
        for full_name, tensor in self._checkpoint.items():
            if not (owner := self.owner.match(full_name)):
                continue
            name = full_name[owner.end() :].replace(".linear.", ".")
            layer = self.in_layer.fullmatch(name)
            prefix = f"{self.layer_prefix}{int(layer[1])}." if layer else ""
            name = layer[2] if layer else name
            module, _, suffix = name.rpartition(".")
            target = names.get(name, f"{names[module]}.{suffix}" if module in names else None)
            if target:
                self.tensors[prefix + target] = Planned.of(tensor)
            elif not name.startswith(_POOLING_HEAD):
                raise self.config.unsupported(f"a model with the tensor {full_name}")

    def take(self, name: str, *shape: int) -> np.ndarray:
        """Remove a tensor from the plan, and return its values in this shape."""
        if name not in self.tensors:
            raise self.config.damaged(f"the tensor that becomes {name} is missing")
        (source,) = self.tensors.pop(name).sources
        try:
            return source.to_array().reshape(shape)
        except ValueError:
            raise self.config.damaged(f"its sizes contradict the shape {list(source.shape)} of {source.name}") from None

    def add(self, name: str, values: np.ndarray) -> None:
        self.tensors[name] = Planned.of(Tensor.from_array(name, values))


class TowerConversion(TensorPlan):
    """The plan of a projector's GGUF file, made from a checkpoint.

    A tower's `convert` reads `config`, `vision` and `processor`, and fills `metadata` and `tensors`.
    The keys of `metadata` leave out "clip.vision.".
    """

    owner = _OWNER
    in_layer = _IN_LAYER
    layer_prefix = "v.blk."

    def __init__(self, config: Fields, processor: Fields, checkpoint: Mapping[str, Tensor]) -> None:
        super().__init__(config, checkpoint)
        self.processor = processor
        self.vision = config.section("vision_config")
        self.activation = "gelu"  # or "silu": GGUF has a flag for each

    def convert_sizes(self, activations: Sequence[str] = TANH_GELUS, **defaults: int) -> None:
        """Where a configuration is silent, transformers assumes the first of the `activations`, and `defaults`."""
        vision = self.vision
        activation = vision.choice(vision.spelling("hidden_activation", "hidden_act"), activations, activations[0])
        self.activation = "silu" if activation == "silu" else "gelu"
        layers = vision.spelling("depth", "num_hidden_layers")
        heads = vision.spelling("num_heads", "num_attention_heads")
        self.metadata |= {
            "embedding_length": vision.count("hidden_size", defaults["width"]),
            "feed_forward_length": vision.count("intermediate_size", defaults["inner"]),
            "block_count": vision.count(layers, defaults["layers"], most=MAX_LAYERS),
            "attention.head_count": vision.count(heads, defaults["heads"]),
            "attention.layer_norm_epsilon": vision.number(vision.spelling("rms_norm_eps", "layer_norm_eps"), 1e-6),
            "image_size": vision.count("image_size", 224),
            "patch_size": vision.count("patch_size", defaults["patch"]),
        }

    def convert_pixels(self, usual: Mapping[str, list[float]] = _HALVES, *, normalizes: bool = True) -> None:
        processor = self.processor
        if not (processor.flag("do_resize", True) and processor.flag("do_rescale", True)):
            raise processor.unsupported("an image processor that does not resize and rescale")
        if not math.isclose(processor.number("rescale_factor", 1 / 255), 1 / 255, rel_tol=1e-3):
            raise processor.unsupported("a rescale_factor other than 1/255")
        normalizes = processor.flag("do_normalize", normalizes)
        for key, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
            given = (
                [each.number("", least=-10) for each in processor.entries(key, 3)] if key in processor else usual[key]
            )
            self.metadata[key] = given if normalizes else [neutral] * 3
        if "resample" in processor:
            self.metadata["image_resize_algo"] = FILTERS[processor.count("resample", most=len(FILTERS))]

    def check_rope_base(self, usual: float) -> None:
        base = self.vision.section("rope_parameters").number("rope_theta", self.vision.number("rope_theta", usual))
        if base != usual:
            raise self.vision.unsupported(f"a tower whose rope_theta is not {usual}")

    def interleave_pairs(self) -> None:
        """Make RoPE's pairs neighbours in the queries and keys."""
        width = self.metadata["embedding_length"]
        heads = self.metadata["attention.head_count"]
        for name, planned in self.tensors.items():
            if ".attn_q." in name or ".attn_k." in name:
                if planned.shape[0] != width or width % (2 * heads):
                    raise self.config.damaged(f"its sizes contradict the shape of {planned.sources[0].name}")
                order = interleaved_rows(width, heads)
                self.tensors[name] = Planned(planned.shape, planned.sources, partial(np.take, indices=order, axis=0))

    def token_embedding(self, token: int) -> np.ndarray:
        """A row of the language model's table."""
        for name, table in self._checkpoint.items():
            if name.endswith("embed_tokens.weight") and token < table.rows:
                return table.slice_rows(token, token + 1).to_array()[0]
        raise self.config.damaged(f"it has no embedding of token {token}")

    def put_channels_first(self) -> None:
        """For a patch embedding that is a linear layer over pixels, where GGUF has a convolution's kernels."""
        patch = self.metadata["patch_size"]
        self.add("v.patch_embd.weight", self.take("v.patch_embd.weight", -1, patch, patch, 3).transpose(0, 3, 1, 2))
