"""A ggml-style tensor graph: build a small one, or walk a model's. `ovenbird.run_graph` runs one."""

from ovenbird.graph import ops
from ovenbird.graph.builder.arithmetic import (
    add,
    clamp,
    div,
    mul,
    norm,
    rms_norm,
    scale,
    soft_max,
    sub,
    sum_rows,
    unary,
)
from ovenbird.graph.builder.attention import SparseIndex, attention
from ovenbird.graph.builder.layout import concat, get_rows, narrow, permute, reshape, take, top_k, view, write
from ovenbird.graph.builder.leaves import constant, input, named, output_rows, positions, tokens, weight
from ovenbird.graph.builder.matmul import conv, im2col, mul_mat, mul_mat_heads, mul_mat_id
from ovenbird.graph.builder.sequence import gated_delta_net, ngram_ids, rope, ssm_conv, ssm_scan
from ovenbird.graph.dump import to_dot, to_text
from ovenbird.graph.graph import Graph
from ovenbird.graph.node import Axis, DType, Node, in_layer

__all__ = [
    "Axis", "DType", "Graph", "Node", "SparseIndex", "add", "attention", "clamp", "concat", "constant", "conv", "div",
    "gated_delta_net", "get_rows", "im2col", "in_layer", "input", "mul", "mul_mat", "mul_mat_heads", "mul_mat_id",
    "named", "narrow", "ngram_ids", "norm", "ops", "output_rows", "permute", "positions", "reshape", "rms_norm", "rope",
    "scale", "soft_max", "ssm_conv", "ssm_scan", "sub", "sum_rows", "take", "to_dot", "to_text", "tokens", "top_k",
    "unary", "view", "weight", "write",
]  # fmt: skip
