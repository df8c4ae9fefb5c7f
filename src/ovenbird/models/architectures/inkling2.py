"""Inkling 2: no RoPE but a learned bias by distance, short convolutions everywhere, and attention over depth.

In place of one residual stream, layers form blocks, and each part reads a softmax mixture of the blocks' sums so far.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.graph import Node
from ovenbird.graph.builder.sequence import MAX_TAPS
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.conversion import Conversion, Planned, matrices_of
from ovenbird.models.convert.mapping import SIZES, drop_channel_axis, head_size, key_heads, layer_types
from ovenbird.models.layers.attention import read_heads, sliding_window
from ovenbird.models.layers.basic import flatten, gated, heads, linear, rms_norm, soft_capped, split, sum_heads
from ovenbird.models.layers.experts import SIGMOID, experts
from ovenbird.models.layers.stack import Outputs, embed, embedding_table
from ovenbird.models.reader import MAX_LAYERS, Reader

_COUNTS = {
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "vocab_size": "vocab_size",
    "vocab_size_unpadded": "unpadded_vocab_size",
}
_NUMBERS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "final_logit_softcapping": "final_logit_softcapping",
}
MODEL_TYPES = {
    "inkling2_text": {
        "conv_kernel_size": 4,
        "d_rel": 16,
        "final_logit_softcapping": 30,
        "log_scaling_alpha": 0.1,
        "max_position_embeddings": 1 << 20,
        "mlp_gate_softcap": 4,
        "mlp_up_softcap": 25,
        "qk_l2_clip_threshold": 512**0.5,
        "rel_l2_clip_threshold": 8,
        "rms_norm_eps": 1e-6,
        "scoring_func": "sigmoid",
        # The rest are those of the publisher's own code.
        "attn_res_normalize_values": True,
        "n_shared_experts": 0,
        "o_bias": False,
        "q_bias": False,
        "use_value_norm_no_gamma": True,
    }
}
FLOAT32_TENSORS = ("_conv.", "_clip.", "_query.", "attn_rel_bias.")
NAMES = {
    "embed": "token_embd",
    "embed_norm": "token_embd_norm",
    "norm": "output_norm",
    "unembed": "output",
    "attn_res.output_query": "output_res_query.weight",
    "attn_norm": "attn_norm",
    "attn.wq_du": "attn_q",
    "attn.wk_dv": "attn_k",
    "attn.wv_dv": "attn_v",
    "attn.wo_ud": "attn_output",
    "attn.wr_du": "attn_rel",
    "attn.gate_attn": "attn_gate",
    "attn.attn_sink_proj": "attn_sink_proj",
    "attn.q_l2_clip.scale": "attn_q_clip.weight",
    "attn.rel_l2_clip.scale": "attn_rel_clip.weight",
    "attn.rel_logits_proj.proj": "attn_rel_bias.weight",
    "attn_sconv": "attn_post_conv",
    "mlp_sconv": "ffn_post_conv",
    "mlp_norm": "ffn_norm",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "mlp.gate.bias": "exp_probs_b.bias",
    "mlp.experts.w13_weight": "ffn_gate_up_exps.weight",
    "mlp.experts.w2_weight": "ffn_down_exps.weight",
    **{f"{part}_input_norm": f"attn_{part}_inp_norm" for part in "qkv"},
    **{f"attn.{part}_sconv": f"attn_{part}_conv" for part in "kv"},
    **{f"attn.{part}_sconv.static_w": f"attn_{part}_conv.static" for part in "kv"},
    **{f"attn.{part}_sconv.weight_proj": f"attn_{part}_conv_proj.weight" for part in "kv"},
}
_DEPTH_EPSILON = 1e-6
_CLIP_EPSILON = 1e-6
_PERIOD = 6

Adjust = Callable[[str, Node], Node]  # changes the input of a layer's "q", "k", "v" or "ffn"


class Depth(NamedTuple):
    """The sums of the finished blocks of layers, the first being the embeddings, and the sum of the current one."""

    finished: tuple[Node, ...]
    current: Node


def build(model: Reader) -> Outputs:
    stack = Stack.of(model)
    return stack.finish(stack.run(stack.start(), range(model.layers)))


def mix_depth(block: Reader, name: str, count: int, depth: Depth) -> list[Node]:
    """For each of `count` learned queries, a softmax mixture of the normalised sums."""
    sums = g.concat([heads(g.rms_norm(x, _DEPTH_EPSILON), block.width) for x in (*depth.finished, depth.current)], 1)
    scores = g.mul_mat(block.weight(f"{name}.weight", count, block.width), sums)  # [tokens, sums, queries]
    weights = g.soft_max(g.scale(g.permute(scores, (0, 2, 1)), block.width**-0.5))
    return [sum_heads(g.mul(sums, heads(own, 1))) for own in split(flatten(weights), *[sums.dim(1)] * count)]


@dataclass(frozen=True)
class Stack:
    """The model's layers. `growth` [tokens, 1, 1] sharpens full attention as a sequence grows long."""

    model: Reader
    growth: Node

    @classmethod
    def of(cls, model: Reader) -> "Stack":
        model.assume({"expert_gating_func": SIGMOID})
        lengths = np.arange(1, model.context_length + 1, dtype=np.float32)[:, None]
        logarithms = np.log(np.maximum(lengths / model.count("attention.log_scale_floor"), 1))
        table = g.constant(1 + model.number("attention.log_scale_alpha", least=0) * logarithms, name="query_growth")
        return cls(model, heads(g.get_rows(table, model.positions), 1))

    def start(self) -> Depth:
        return Depth((), rms_norm(self.model, "token_embd_norm", embed(self.model)))

    def run(self, depth: Depth, layers: range) -> Depth:
        for index in layers:
            with g.in_layer(index):
                depth = self.layer(self.model.block(index), depth)
        return depth

    def layer(self, block: Reader, depth: Depth, adjust: Adjust | None = None, visit: str = "") -> Depth:
        """`visit` ends the names of the cache's slots, so that a layer which runs again has new ones."""
        window = sliding_window(block)
        count = 1 if window else 3
        inputs = mix_depth(block, "attn_res_query", count, depth) if block.layer else [depth.current] * count
        if window and not adjust:
            inputs = [rms_norm(block, "attn_norm", inputs[0])] * 3
        else:
            inputs = [
                rms_norm(block, "attn_norm" if window else f"attn_{part}_inp_norm", adjust(part, x) if adjust else x)
                for part, x in zip("qkv", inputs * (3 // count), strict=True)
            ]
        y = _convolve(block, "attn_post_conv", self._attention(block, inputs, window, visit), visit)
        if block.layer % block.count("attn_res.block_size"):
            depth = Depth(depth.finished, g.add(depth.current, y))
        else:
            depth = Depth((*depth.finished, depth.current), y)

        (x,) = mix_depth(block, "ffn_res_query", 1, depth)
        x = rms_norm(block, "ffn_norm", adjust("ffn", x) if adjust else x)
        y = _convolve(block, "ffn_post_conv", experts(block, x, partial(_capped_swiglu, block)), visit)
        return Depth(depth.finished, g.named(g.add(depth.current, y), block.name(f"out{visit}")))

    def finish(self, depth: Depth) -> Outputs:
        """Convolutions follow the last attention, so every row goes through every layer."""
        model = self.model
        (x,) = mix_depth(model, "output_res_query", 1, depth)
        hidden = rms_norm(model, "output_norm", model.block(model.layers - 1).wanted(x))
        padded = embedding_table(model).dim(0)
        logits = linear(model, "output", hidden, padded)
        logits = g.narrow(logits, 1, 0, model.count("vocab_size_unpadded", most=padded))
        if cap := model.number("final_logit_softcapping", 0, least=0):
            logits = soft_capped(logits, cap)
        return {"logits": g.named(logits, "logits"), "hidden": hidden}

    def _attention(self, block: Reader, inputs: Sequence[Node], window: int | None, visit: str) -> Node:
        x, for_keys, for_values = inputs
        count, key_count, size, _ = read_heads(block, "_swa" if window else "")
        limit = block.number("attention.qk_clip")

        def clipped_heads(name: str, size: int, limit: float) -> Node:
            y = heads(linear(block, name, x, count * size), size)
            y = _clip_length(g.mul(y, block.weight(f"{name}_clip.weight", count, size)), limit)
            return y if window else g.mul(y, self.growth)

        def convolved_heads(name: str, source: Node) -> Node:
            y = linear(block, name, source, key_count * size)
            if window:
                return heads(_convolve(block, f"{name}_conv", y, visit), size)
            return _convolve_dynamically(block, f"{name}_conv", heads(y, size), source, visit)

        # A token mixes a few learned profiles into a bias for each distance. Beyond the profiles' extent it is 0.
        extent = window or block.count("attention.relative_extent")
        rank = block.count("attention.relative_length")
        profiles = np.pad(block.array("attn_rel_bias.weight", extent, rank)[::-1], [(1, 0), (0, 0)])
        mixture = clipped_heads("attn_rel", rank, block.number("attention.relative_clip"))
        y = g.attention(
            clipped_heads("attn_q", size, limit),
            _clip_length(convolved_heads("attn_k", for_keys), limit),
            rms_norm(block, None, convolved_heads("attn_v", for_values)),
            scale=size**-0.5,
            key=block.name(f"attn{visit}"),
            causal=True,
            window=window,
            sinks=linear(block, "attn_sink_proj", x, count),
            relative_bias=g.mul_mat(g.constant(profiles, name=block.name("profiles")), mixture),
            bias_start=-extent,
        )
        y = gated("sigmoid", linear(block, "attn_gate", x, count * size), flatten(y))
        return linear(block, "attn_output", y, block.width)


def _clip_length(x: Node, limit: float) -> Node:
    """Shorten the rows whose length is above `limit` to that."""
    lengths = g.unary("sqrt", g.sum_rows(g.mul(x, x)))
    return g.div(x, g.clamp(g.scale(lengths, 1 / limit, _CLIP_EPSILON / limit), 1))


def _capped_swiglu(block: Reader, gate: Node, up: Node) -> Node:
    capped_gate = soft_capped(gate, block.number("activation.situ_beta"))
    return g.mul(gated("sigmoid", gate, capped_gate), soft_capped(up, block.number("activation.situ_linear_beta")))


def _convolve(block: Reader, name: str, x: Node, visit: str) -> Node:
    taps = block.count("shortconv.l_cache", least=2, most=MAX_TAPS)
    y = g.ssm_conv(x, block.weight(f"{name}.weight", x.dim(1), taps), key=block.name(name + visit))
    return g.scale(g.add(y, x), (taps + 1) ** -0.5)


def _convolve_dynamically(block: Reader, name: str, x: Node, source: Node, visit: str) -> Node:
    """Each token adds taps of its own, projected from `source`, to each head of [tokens, heads, size]."""
    taps = block.count("shortconv.l_cache", least=2, most=MAX_TAPS)
    channels = x.row_size
    # One convolution of several copies gives the fixed taps' result, and then x as it was 1, 2... tokens ago.
    delays = np.eye(taps)[-2::-1].repeat(channels, axis=0)
    kernel = g.constant(np.concatenate([block.array(f"{name}.weight", channels, taps), delays]), name=block.name(name))
    convolved = g.ssm_conv(g.concat([flatten(x)] * taps, 1), kernel, key=block.name(name + visit))
    y, *earlier = (heads(part, x.dim(2)) for part in split(convolved, *[channels] * taps))
    own_taps = split(heads(linear(block, f"{name}_proj", source, x.dim(1) * taps), taps), *[1] * taps)
    for tap, values in zip(own_taps, [x, *earlier], strict=True):
        y = g.add(y, g.mul(values, tap))
    return g.scale(g.add(y, x), (2 * taps + 1) ** -0.5)


def derived(config: Fields) -> dict[str, Any]:
    """The published checkpoints list their windowed layers by number."""
    if "layer_types" in config:
        return {}
    layers = range(config.count("num_hidden_layers", most=MAX_LAYERS))
    local = config.counts("local_layer_ids") or [index for index in layers if (index + 1) % _PERIOD]
    return {"layer_types": ["hybrid_sliding" if index in local else "hybrid" for index in layers]}


def convert(conversion: Conversion, names: dict[str, str] = NAMES) -> None:
    queries = {f"attn_res.mlp_queries.{n}": f"blk.{n}.ffn_res_query.weight" for n in range(conversion.layers)}
    queries |= {f"attn_res.attn_queries.{n - 1}": f"blk.{n}.attn_res_query.weight" for n in range(1, conversion.layers)}
    conversion.rename(names | queries)
    _convert_sizes(conversion)
    _convert_tensors(conversion)


def _convert_sizes(conversion: Conversion) -> None:
    config = conversion.config
    conversion.copy_counts(
        {
            **SIZES,
            **_COUNTS,
            "context_length": config.spelling("model_max_length", "max_position_embeddings"),
            "shortconv.l_cache": config.spelling("sconv_kernel_size", "conv_kernel_size"),
            "expert_feed_forward_length": config.spelling("moe_intermediate_size", "intermediate_size"),
            "attention.sliding_window": config.spelling("sliding_window", "sliding_window_size"),
            "expert_count": config.spelling("num_local_experts", "n_routed_experts"),
            "expert_used_count": "num_experts_per_tok",
        }
    )
    conversion.copy_numbers(
        _NUMBERS | {"expert_weights_scale": config.spelling("routed_scaling_factor", "route_scale")}
    )
    slides = [kind == "hybrid_sliding" for kind in layer_types(conversion, ("hybrid", "hybrid_sliding"))]
    usual = config.count("num_attention_heads"), key_heads(config)
    local = config.count("swa_num_attention_heads", usual[0]), config.count("swa_num_key_value_heads", usual[1])
    conversion.metadata |= {
        "attention.sliding_window_pattern": slides,
        "attention.head_count": [(local if sliding else usual)[0] for sliding in slides],
        "attention.head_count_kv": [(local if sliding else usual)[1] for sliding in slides],
        "rope.dimension_count": 0,
    }
    for key in ("attention.key_length", "attention.value_length"):
        conversion.metadata |= {key: head_size(config), f"{key}_swa": config.count("swa_head_dim", head_size(config))}


def _convert_tensors(conversion: Conversion) -> None:
    drop_channel_axis(conversion, "_conv.weight")
    for name in conversion.named("_conv.static"):  # [taps, channels], latest tap first
        conversion.add(name.replace("static", "weight"), conversion.take(name, None, None).to_array()[::-1].T)
    conversion.update("attn_rel_bias.weight", np.transpose)
    size = conversion.metadata["expert_feed_forward_length"]
    for name in conversion.named("ffn_gate_up_exps.weight"):  # the checkpoint's gate and up rows take turns
        stack = conversion.take(name, None, 2 * size, None)
        conversion.tensors[name] = Planned(stack.shape, matrices_of(stack), lambda x: np.concatenate([x[::2], x[1::2]]))


ARCHITECTURE = Architecture(
    "inkling2", build, convert, MODEL_TYPES, derived=derived, wrappers=("inkling2",), float32_tensors=FLOAT32_TENSORS
)
