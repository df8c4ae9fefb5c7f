"""Gemma 3n's text: Gemma 4's shared keys and per-layer inputs, over several residual streams (AltUp).

Each layer predicts every stream from all of them, runs on the first, and corrects the others by how far off that
one's prediction was. A low-rank branch (LAuReL) runs beside attention. The first MLPs keep only their highest gates.
"""

import math
from functools import partial, reduce
from statistics import NormalDist

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma, gemma2, gemma3, gemma4
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.convert.mapping import all_but_every, convert_window
from ovenbird.models.layers.basic import flatten, gated, gated_feed_forward, heads, linear, rms_norm, split, sum_heads
from ovenbird.models.layers.stack import Outputs, Part, outputs, run_layers
from ovenbird.models.reader import Reader

_PERIOD = 5
_MAX_STREAMS = 16
_LEAST_MAGNITUDE = 1e-5**0.5
_DEFAULTS = gemma2.DEFAULTS | {
    "altup_active_idx": 0,
    "altup_num_inputs": 4,
    "final_logit_softcapping": 30,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 15,
    "rope_theta": 1e6,
    "sliding_window": 512,
}
_STACKS = {"altup_projections": "altup_proj", "altup_unembed_projections": "altup_unembd_proj"}
_NAMES = {
    **gemma2.NAMES,
    **gemma4.PER_LAYER_NAMES,
    **{f"{theirs}.{n}": f"{ours}.{n}" for theirs, ours in _STACKS.items() for n in range(_MAX_STREAMS)},
    "altup.correct_output_scale": "altup_correct_scale.weight",
    "altup.correction_coefs": "altup_correct_coef",
    "altup.prediction_coefs": "altup_predict_coef",
    "altup.modality_router": "altup_router",
    "altup.router_norm": "altup_router_norm",
    "laurel.linear_left": "laurel_l",
    "laurel.linear_right": "laurel_r",
    "laurel.post_laurel_norm": "laurel_post_norm",
}


def build(model: Reader) -> Outputs:
    model.refuse("altup.active_idx")
    head_size = model.count("attention.key_length")
    model.assume({"attention.key_length_swa": head_size, "attention.sliding_window_pattern": _PERIOD})
    count = model.count("altup.num_inputs", 4, least=2, most=_MAX_STREAMS)
    sharers = int(model.number("attention.shared_kv_layers", least=0))  # a float in the first files
    attention = gemma4.SharingAttention(model, sharers)

    x = gemma.scaled_embeddings(model)
    extras = gemma4.per_layer_inputs(model, x, model.count("embedding_length_per_layer_input"))
    first = heads(x, model.width)
    others = _projected(model, "altup_proj", g.concat([first] * (count - 1), 1), first)
    streams = run_layers(model, g.concat([first, others], 1), partial(_layer, attention, extras))
    first = g.narrow(streams, 1, 0, 1)
    others = _projected(model, "altup_unembd_proj", g.narrow(streams, 1, 1, count), first)
    mean = g.scale(g.add(flatten(first), sum_heads(others)), 1 / count)
    soft_cap = model.number("final_logit_softcapping", 30, least=0)
    return outputs(model, rms_norm(model, "output_norm", mean), soft_cap=soft_cap)


def _projected(model: Reader, name: str, streams: Node, first: Node) -> Node:
    """Each of [tokens, streams, width] by its own matrix, and brought to the magnitude of the `first` stream."""
    y = g.mul_mat_heads(model.weight(f"{name}.weight", streams.dim(1), model.width, model.width), streams)
    return g.mul(y, g.div(_magnitude(first), g.clamp(_magnitude(y), _LEAST_MAGNITUDE)))


def _magnitude(x: Node) -> Node:
    """Each row's root mean square, without the squares, which overflow float16."""
    return g.sum_rows(g.mul(g.scale(x, 1 / x.dim(-1)), g.rms_norm(x, 1e-12)))


def _layer(attention: Part, extras: Node, block: Reader, streams: Node) -> Node:
    count = streams.dim(1)
    each = [g.narrow(streams, 1, number, number + 1) for number in range(count)]
    mixing = heads(_coefficients(block, "altup_predict_coef", flatten(each[0]), count * count), count)
    predicted = reduce(g.add, map(g.mul, each, split(mixing, *[1] * count)), streams)

    x = _first(predicted)
    actual = _transformed(block, x, attention)
    surprise = heads(g.sub(actual, block.wanted(x)), block.width)
    strengths = heads(g.scale(_coefficients(block, "altup_correct_coef", actual, count), 1, 1), 1)
    corrected = g.add(block.wanted(predicted), g.mul(surprise, strengths))

    gate = g.mul(_first(corrected), block.weight("altup_correct_scale.weight", block.width))
    all_but_first = g.constant(np.arange(count)[:, None] > 0)
    return g.add(corrected, g.mul(heads(gemma4.own_input(block, gate, extras), block.width), all_but_first))


def _first(streams: Node) -> Node:
    return flatten(g.narrow(streams, 1, 0, 1))


def _coefficients(block: Reader, name: str, x: Node, size: int) -> Node:
    normed = g.scale(rms_norm(block, "altup_router_norm", x), 1 / block.width)
    modalities = g.unary("tanh", linear(block, "altup_router", normed, block.count("altup.num_inputs", 4)))
    return linear(block, name, modalities, size)


def _transformed(block: Reader, x: Node, attention: Part) -> Node:
    """Gemma 2's layer, with LAuReL beside its attention."""
    normed = rms_norm(block, "attn_norm", x)
    x = g.add(block.wanted(x), rms_norm(block, "post_attention_norm", attention(block, normed)))
    normed = block.wanted(normed)
    narrow = linear(block, "laurel_l", normed, block.tensor("laurel_l.weight", None, block.width).rows)
    laurel = g.add(normed, rms_norm(block, "laurel_post_norm", linear(block, "laurel_r", narrow, block.width)))
    x = g.scale(g.add(x, laurel), 0.5**0.5)
    deviations = block.number("activation_sparsity_scale", least=-math.inf)
    y = gated_feed_forward(block, rms_norm(block, "ffn_norm", x), partial(_sparse_geglu, deviations))
    return g.add(x, rms_norm(block, "post_ffw_norm", y))


def _sparse_geglu(deviations: float, gate: Node, up: Node) -> Node:
    """Of each gate, only what is so many standard deviations above their mean counts. Minus infinity keeps all."""
    if deviations > -math.inf:
        centred = g.sub(gate, g.sum_rows(g.scale(gate, 1 / gate.dim(-1))))
        gate = g.unary("relu", g.sub(centred, g.scale(_magnitude(centred), deviations)))
    return gated("gelu", gate, up)


def convert(conversion: Conversion) -> None:
    config = conversion.config
    gemma.convert(conversion, _NAMES, norms_from_zero=False)
    convert_window(conversion, all_but_every(conversion, _PERIOD))
    gemma3.convert_local_rope(conversion)
    conversion.copy_counts(
        {"altup.num_inputs": "altup_num_inputs", "embedding_length_per_layer_input": "hidden_size_per_layer_input"}
    )
    conversion.metadata |= {
        "altup.active_idx": 0,
        "attention.shared_kv_layers": config.count("num_kv_shared_layers", least=0),
        "activation_sparsity_scale": _sparsity_thresholds(conversion),
    }
    if not config.flag("altup_correct_scale", True):
        conversion.update("altup_correct_scale.weight", np.ones_like)
    width = config.count("hidden_size")
    for stack in _STACKS.values():
        names = [name for n in range(_MAX_STREAMS) if (name := f"{stack}.{n}.weight") in conversion.tensors]
        if matrices := tuple(conversion.take(name, width, width) for name in names):
            conversion.tensors[f"{stack}.weight"] = Planned((len(matrices), width, width), matrices)
    if embeddings := conversion.tensors.get("token_embd.weight"):
        _pad_per_layer_table(conversion, embeddings.shape[0])


def _sparsity_thresholds(conversion: Conversion) -> list[float]:
    """For each layer, the point of a standard normal distribution below which its share of the gates lies."""
    config = conversion.config
    key = "activation_sparsity_pattern"
    if key in config:
        shares = [entry.number("", least=0) for entry in config.entries(key, conversion.layers)]
    else:
        shares = [0.95 if index < 10 < conversion.layers else 0 for index in range(conversion.layers)]
    if max(shares) >= 1:
        raise config.damaged(f"the field {key} must hold numbers below 1")
    return [NormalDist().inv_cdf(share) if share else -math.inf for share in shares]


def _pad_per_layer_table(conversion: Conversion, tokens: int) -> None:
    """The tokens for pictures and sound have no rows there. As in transformers, they get the first."""
    table = conversion.take("per_layer_token_embd.weight", None, None)
    rows = (table.slice_rows(0, tokens), *[table.slice_rows(0, 1)] * (tokens - table.rows))
    conversion.tensors["per_layer_token_embd.weight"] = Planned((tokens, table.shape[1]), rows)


ARCHITECTURE = Architecture(
    "gemma3n",
    build,
    convert,
    {"gemma3n_text": _DEFAULTS},
    wrappers=("gemma3n",),
    float32_tensors=("altup_router", "altup_predict_coef", "altup_correct_coef"),
)
