"""Small graphs that cover every op, on sizes that fit no tile, and a driver that feeds them several sequences."""

from contextlib import closing
from functools import partial
from typing import get_args

import numpy as np

from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.backends.shared.weights.samples import random_tensor
from ovenbird.base.options import Options
from ovenbird.formats.adjusted import Adjusted
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor, TensorType
from tests.support import fixture_path

T = g.Axis.TOKENS
CASES = {}
QUANTS = [
    "F16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4",
    "IQ3_S", "TQ1_0",
]  # fmt: skip
# The types of quantised checkpoints are generated. Between them these have each family, width and size of group.
CHECKPOINT_TYPES = [
    "INT4_G128", "INT8_G32", "INT3_G16", "INT2_G64", "AFFINE5_G64_F16", "AFFINE6_G32_BF16", "FP8_G128",
    "F8_E4M3", "NVFP4",
]  # fmt: skip

# Each step gives the number of new tokens for each of three sequences.
MIXED_STEPS = ((1, 0, 0), (37, 5, 0), (1, 1, 1), (0, 140, 3), (0, 1, 0), (2, 0, 1))
CONTEXT = 150


def case(function=None, *, name=None):
    CASES[name or function.__name__] = function
    return function


def values(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def constant(*shape, encoding="f32", seed=0):
    return g.constant(values(*shape, seed=seed), encoding)


def per_token(*shape, seed=0):
    """Values that depend on the token id alone, so that they are the same however the batches are cut."""
    return g.get_rows(constant(97, *shape, seed=seed), g.tokens())


def stored_weight(kind, *shape):
    """Blocks that llama.cpp quantised, in another shape."""
    if kind == "F16":
        return constant(*shape, encoding="f16")
    source = max(
        (t for t in read_gguf(fixture_path(f"quants/{kind}.gguf")).tensors.values() if t.type.name == kind),
        key=lambda t: t.rows,
    )
    size = np.prod(shape) * source.row_bytes // source.shape[-1]
    return g.weight(Tensor(kind, source.type, shape, np.resize(source.data, size)))


def run_steps(graph, device, steps=MIXED_STEPS, **options):
    """Each output's rows for each sequence. Sequences get interleaved pages, and every token is an output."""
    options = Options(device=device, cache_memory=64 << 20, chunk_size=CONTEXT, **{"threads": 2, **options})
    lengths, rows = [0] * len(steps[0]), {}
    with closing(compile_graph(graph, options, CONTEXT)) as program:
        for step in steps:
            spans = {index: _span(program, index, len(step), lengths[index], n) for index, n in enumerate(step) if n}
            parts = [list(spans)] if program.limits.sequences > 1 else [[index] for index in spans]
            for part in parts:
                batch = Batch([spans[index] for index in part])
                for key, array in program.run(batch).items():
                    if not graph.outputs[key].dynamic_axis:
                        rows[key, 0] = [array.copy()]
                        continue
                    for index, own in zip(part, np.split(array.copy(), batch.row_starts[1:-1]), strict=True):
                        rows.setdefault((key, index), []).append(own)
            lengths = np.add(lengths, step).tolist()
    return {key: np.concatenate(parts) for key, parts in rows.items()}


def _span(program, index, sequences, start, count):
    pages = [1 + index + sequences * entry for entry in range(-(-(start + count) // PAGE_TOKENS))]
    tables = [pages[:1] if group.recurrent else pages for group in program.cache.layout.groups]
    return Span([(7 * position + 31 * index) % 97 for position in range(start, start + count)], start, tables, count)


@case
def activations():
    x = g.scale(per_token(45), 4.0)
    return {name: g.unary(name, x) for name in get_args(g.ops.UnaryFunction)} | {
        "sqrt": g.unary("sqrt", g.unary("abs", x)),
        "clamp": g.clamp(x, -1, 2.5),
        "ceiling": g.clamp(x, high=1),
    }


@case
def broadcasts():
    x, positive = per_token(3, 37), g.unary("exp", per_token(3, 1, seed=1))
    return {
        "chain": g.div(g.sub(g.mul(g.add(x, constant(37)), constant(3, 1)), per_token(1, 37)), positive),
        "fixed": g.scale(g.add(constant(5, 1, 7), constant(2, 1)), -0.5, 3.0),
        "square": g.mul(x, x),
    }


@case
def row_ops():
    x = g.scale(per_token(2, 75), 3.0, 1.0)
    return {
        "rms_norm": g.mul(g.rms_norm(x, 1e-5), constant(75)),
        "norm": g.norm(g.unary("relu", x), 1e-5),
        "soft_max": g.soft_max(x),
        "sum_rows": g.sum_rows(g.mul(x, x)),
        "narrow": g.rms_norm(per_token(5), 1e-6),
        "vector": g.soft_max(constant(64)),
    }


@case
def float_matmuls():
    x = per_token(53)
    outputs = {kind: g.mul_mat(constant(41, 53, encoding=kind), x) for kind in ("f32", "f16", "bf16")}
    return outputs | {
        "heads": g.mul_mat(constant(1, 9), per_token(4, 9)),
        "vector": g.mul_mat(constant(7, 9), constant(9)),
    }


@case
def computed_matrices():
    matrix = g.permute(g.unary("tanh", constant(11, 35)), (1, 0))
    stack = g.mul_mat(g.scale(constant(3, 5, 13), 2.0), constant(3, 7, 13))
    return {"matrix": g.mul_mat(matrix, per_token(11)), "stack": stack}


def quantised(kind):
    weight = stored_weight(kind, 97, 512)
    return {"product": g.mul_mat(weight, per_token(512)), "rows": g.get_rows(weight, g.tokens())}


for _kind in QUANTS:
    case(partial(quantised, _kind), name=f"weights-{_kind}")


def experts(kind):
    x, scores = per_token(64), g.soft_max(per_token(6, seed=1))
    ids = g.top_k(scores, 3)
    shared = g.reshape(x, (T, 1, 64))
    gate, up = (g.mul_mat_id(constant(6, 96, 64, encoding=kind, seed=seed), shared, ids) for seed in (1, 2))
    down = g.mul_mat_id(constant(6, 37, 96, encoding=kind), g.mul(g.unary("silu", gate), up), ids)
    weighted = g.mul(down, g.reshape(g.take(scores, ids), (T, 3, 1)))
    biases = g.get_rows(constant(6, 96), ids)
    return {"ids": ids, "up": g.add(up, biases), "mixed": g.sum_rows(g.permute(weighted, (0, 2, 1)))}


def adjusted(kind, *shape):
    """A weight whose matrices each have a factor and an order of columns."""
    random = np.random.default_rng(shape)
    plain = random_tensor(TensorType[kind], shape, random)
    count = plain.rows // shape[-2]
    factors = random.uniform(0.5, 2, count).astype(np.float32)
    orders = np.array([random.permutation(shape[-1]) for _ in range(count)], np.int32)
    return g.weight(Adjusted(kind, plain.type, shape, plain.stored, None, factors, orders))


def adjusted_weights():
    table = adjusted("INT4_G128", 97, 128)
    x = per_token(128)
    ids = g.top_k(per_token(6, seed=1), 3)
    up = g.mul_mat_id(adjusted("FP8_G128", 6, 64, 128), g.reshape(x, (T, 1, 128)), ids)
    return {
        "rows": g.get_rows(table, g.tokens()),
        "product": g.mul_mat(table, x),
        "experts": g.mul_mat_id(adjusted("NVFP4", 6, 37, 64), up, ids),
        "heads": g.mul_mat_heads(adjusted("INT4_G128", 2, 9, 128), per_token(2, 128)),
    }


case(adjusted_weights, name="weights-adjusted")
case(partial(experts, "f16"), name="experts")
case(partial(experts, "q4_0"), name="weights-experts")


@case
def matrix_per_head():
    return {"out": g.mul_mat_heads(constant(5, 37, 64, encoding="f16"), per_token(5, 64))}


def per_token_ids(count, bound):
    """Distinct whole numbers below `bound` that depend on the token id alone."""
    return g.top_k(per_token(bound), count)


@case
def ngram_ids():
    multipliers = [291959220988793, 27448217319671349, 2**63 - 25]
    ids = g.ngram_ids(g.tokens(), multipliers, [101, 103, 107, 109], [0, 101, 204, 311], separator=35, key="ngrams")
    return {"ids": ids, "rows": g.unary("tanh", g.get_rows(constant(420, 8), ids))}


@case
def output_rows():
    return {"rows": g.unary("tanh", g.get_rows(g.narrow(per_token(2, 20), 2, 3, 14), g.output_rows()))}


@case
def rope():
    x, frequencies = per_token(3, 44), 1e4 ** -(np.arange(22) / 22)
    return {
        "halves": g.rope(x, g.positions(), frequencies, interleaved=False),
        "pairs": g.rope(x, g.positions(), frequencies, interleaved=True),
        "partial": g.rope(x, g.positions(), frequencies[:5], interleaved=False, magnitude=1.2),
        "axes": g.rope(x, per_token_ids(3, 9), frequencies, interleaved=False, axes=np.arange(22) % 3),
    }


def attention(heads, key_heads, size, value_size=None, **attributes):
    q, k, v = (
        per_token(heads, size),
        per_token(key_heads, size, seed=1),
        per_token(key_heads, value_size or size, seed=2),
    )
    return {"out": g.attention(q, k, v, scale=size**-0.5, key="layer", causal=True, **attributes)}


case(partial(attention, 6, 2, 64), name="attention")
case(partial(attention, 5, 1, 24, 40), name="attention-odd-sizes")
case(partial(attention, 2, 2, 16, window=19), name="attention-window")
case(partial(attention, 2, 2, 16, window=19, chunked=True), name="attention-chunks")
case(partial(attention, 4, 2, 32, soft_cap=1.5), name="attention-soft-cap")


@case
def attention_with_sinks():
    return attention(4, 2, 32, sinks=g.scale(constant(4), 3.0), window=130)


@case
def attention_with_a_bias_and_sinks_per_token():
    return attention(4, 2, 16, sinks=per_token(4), relative_bias=per_token(4, 41), bias_start=-40)


@case
def latent_attention():
    return {"out": g.attention(per_token(5, 60), per_token(1, 60, seed=1), 43, scale=0.2, key="layer", causal=True)}


@case
def sparse_attention():
    """The index is in whole numbers, so blocks tie exactly or not nearly."""
    queries, keys = (g.get_rows(g.constant(values(97, heads, 12).round()), g.tokens()) for heads in (3, 1))
    return attention(4, 2, 16, index=g.SparseIndex(queries, keys, 4, 3))


@case
def shared_keys():
    k, v = per_token(1, 16, seed=1), per_token(1, 16, seed=2)
    first = g.attention(per_token(2, 16), k, v, scale=0.3, key="layer", causal=True)
    return {"out": g.attention(first, k, v, scale=0.2, key="layer", causal=True)}


@case
def uncached_attention():
    k, v = constant(301, 2, 24, seed=1), constant(301, 2, 24, seed=2)
    return {"cross": g.attention(per_token(4, 24), k, v, scale=0.2), "self": g.attention(k, k, v, scale=0.1)}


@case
def ssm_conv():
    return {"out": g.ssm_conv(per_token(1061), constant(1061, 4), key="conv")}


@case
def ssm_scan():
    step, rate = g.unary("softplus", per_token(4)), g.constant(-np.exp(values(4)))
    b, c = per_token(2, 9, seed=1), per_token(2, 9, seed=2)
    return {"out": g.ssm_scan(per_token(4, 37), step, rate, b, c, key="state")}


@case
def gated_delta_net():
    q, k = (g.scale(g.rms_norm(per_token(2, 11, seed=seed), 1e-6), 11**-0.5) for seed in (1, 2))
    gate, beta = g.scale(g.unary("softplus", per_token(4)), -0.3), g.unary("sigmoid", per_token(4, seed=1))
    return {"out": g.gated_delta_net(q, k, per_token(4, 37), gate, beta, key="state")}


@case
def layouts():
    x, fixed = per_token(3, 10), constant(4, 5, 6)
    return {
        "reshaped": g.reshape(g.permute(x, (0, 2, 1)), (T, 5, 6)),
        "sliced": g.reshape(g.narrow(x, 1, 1, 3), (T, 20)),
        "joined": g.concat([g.unary("exp", x), g.narrow(x, 2, 2, 5)], 2),
        "view": g.view(g.permute(fixed, (2, 0, 1)), (3, 2, 7), (11, 0, 2), 5),
        "written": g.write(fixed, constant(3, 4), (2, 17), 9),
    }


@case
def convolutions():
    image, sweep = constant(2, 3, 11, 14), g.ops.Sweep((3, 2), (2, 1), (1, 2), (1, 3))
    sound = g.permute(constant(1, 50, 4), (0, 2, 1))
    return {
        "patches": g.im2col(image, (3, 2), (2, 1), (1, 2), (1, 3)),
        "image": g.conv(constant(37, 18, encoding="f16"), image, sweep, constant(37)),
        "sound": g.conv(constant(5, 12), sound, g.ops.Sweep((3,), (2,), (1,), (1,))),
    }
