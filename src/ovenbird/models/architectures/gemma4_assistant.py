"""Gemma 4's assistant: a drafter of a few narrow layers, which attend to the keys and values of Gemma 4 itself."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from ovenbird import graph as g
from ovenbird.graph import Axis, Node, ops
from ovenbird.graph.builder.attention import attend_to_cache
from ovenbird.graph.passes.drafter import FIRST_POSITION, PREVIOUS
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma, gemma2, gemma3, gemma4
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.layers.attention import project_out, read_heads, sliding_window
from ovenbird.models.layers.basic import flatten, heads, linear, rms_norm
from ovenbird.models.layers.prediction import Prediction
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embedding_table
from ovenbird.models.reader import Reader

_NAMES = {"pre_projection": "nextn.pre_projection", "post_projection": "nextn.post_projection"}


def build(model: Reader) -> Outputs:
    raise model.unsupported("an assistant without its model")


def build_drafter(model: Reader, target: Reader) -> Prediction:
    """Every guess of a draft is made at the position of the first."""
    slots = _shared_slots(target)
    model.positions = g.input(FIRST_POSITION, (Axis.TOKENS,), "int32")
    joined = g.concat([gemma.scaled_embeddings(target), g.input(PREVIOUS, (Axis.TOKENS, target.width))], -1)
    x = linear(model, "nextn.pre_projection", joined, model.width)
    layer = gemma2.sandwich_layer(partial(_attention, slots))
    for index in range(model.layers):
        block = model.block(index)
        x = g.mul(layer(block, x), block.weight("layer_output_scale.weight", 1))
    x = rms_norm(model, "output_norm", x)
    name = "output.weight" if model.has("output.weight") else "token_embd.weight"
    head = model.weight(name, embedding_table(target).dim(0), model.width)
    return Prediction(g.mul_mat(head, x), linear(model, "nextn.post_projection", x, target.width))


def _shared_slots(target: Reader) -> dict[bool, ops.KVSlot]:
    """The cache of the model's last layer with a window, and that of its last without."""
    slots = {slot.key: slot for slot in g.Graph(gemma4.build(target)).slots if isinstance(slot, ops.KVSlot)}
    blocks = [block for block in map(target.block, range(target.layers)) if block.name("attn") in slots]
    return {bool(sliding_window(block, gemma3.PERIOD)): slots[block.name("attn")] for block in blocks}


def _attention(slots: dict[bool, ops.KVSlot], block: Reader, x: Node) -> Node:
    slides = bool(sliding_window(block, gemma3.PERIOD))
    if slides not in slots:
        raise block.damaged(f"the model has no layer like its layer {block.layer}")
    rope, sizes = (gemma3.LOCAL_ROPE, read_heads(block, "_swa")) if slides else (Rope(), read_heads(block))
    q = heads(linear(block, "attn_q", x, sizes.queries * sizes.key_size), sizes.key_size)
    (q,) = rope.apply(block, rms_norm(block, "attn_q_norm", q))
    return project_out(block, flatten(attend_to_cache(q, slots[slides], scale=1)))


def convert(conversion: Conversion) -> None:
    """Some sizes have clusters of tokens, to spare most of the head. As in llama.cpp, they are left out."""
    gemma4.convert(conversion, _NAMES)
    projection = conversion.take("nextn.post_projection.weight", None, None)
    conversion.tensors["nextn.post_projection.weight"] = Planned.of(projection)
    conversion.metadata |= {"embedding_length_out": projection.rows, "nextn_predict_layers": conversion.layers}


def _shares_every_layer(config: Mapping[str, Any]) -> bool:
    shared = config.get("num_kv_shared_layers")
    return str(config["model_type"]).startswith("gemma4") and shared == config.get("num_hidden_layers", 0)


ARCHITECTURE = Architecture(
    "gemma4-assistant",
    build,
    convert,
    wrappers=("gemma4_assistant", "gemma4_unified_assistant"),
    claims=_shares_every_layer,
    build_drafter=build_drafter,
    drafts_for="gemma4",
)
