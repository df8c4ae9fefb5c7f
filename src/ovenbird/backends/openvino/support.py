"""What the lowerings are known to get right. Any other op, attribute or variant is left to the `cpu` backend."""

from ovenbird.graph import Node, ops

_ATTRIBUTES: dict[type, str] = {
    ops.Weight: "tensor",
    ops.Input: "key held",
    ops.BatchInput: "field",
    ops.Unary: "function",
    ops.Binary: "function",
    ops.Scale: "factor bias",
    ops.Clamp: "low high",
    ops.RmsNorm: "epsilon",
    ops.Norm: "epsilon",
    ops.SoftMax: "",
    ops.SumRows: "",
    ops.MulMat: "",
    ops.MulMatId: "",
    ops.Im2col: "sweep",
    ops.Conv: "sweep",
    ops.GetRows: "",
    ops.TopK: "",
    ops.Take: "",
    ops.HeadIds: "",
    ops.Rope: "frequencies interleaved magnitude axes",
    ops.Attention: "scale slot causal soft_cap radius extras bias_start block_size blocks_kept within chunked",
    ops.SsmConv: "slot",
    ops.SsmScan: "slot",
    ops.GatedDeltaNet: "slot",
    ops.Reshape: "",
    ops.Permute: "axes",
    ops.Slice: "axis start",
    ops.View: "strides offset",
    ops.Concat: "axis",
    ops.Write: "strides offset",
    ops.KVSlot: "key heads key_size value_size window latent index_size",
    ops.StateSlot: "key shape",
}
_ATTENTION_INPUTS = {"sinks", "relative_bias", "lookahead", "index_queries", "index_keys", "bounds"}


def translatable(node: Node) -> bool:
    op = node.op
    if isinstance(op, ops.GetRows) and isinstance(node.inputs[1].op, ops.NgramIds):
        return False  # a table of n-grams is many gigabytes, and `cpu` reads its rows straight from the file
    if isinstance(op, ops.Attention) and not _ATTENTION_INPUTS.issuperset(op.extras):
        return False
    slot = getattr(op, "slot", None)
    return _is_listed(op) and (slot is None or _is_listed(slot))


def _is_listed(value: ops.Op | ops.Slot) -> bool:
    return type(value) in _ATTRIBUTES and set(ops.attributes(value)) <= set(_ATTRIBUTES[type(value)].split())
