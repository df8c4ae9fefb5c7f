"""The frame around the layers: embeddings in, logits out."""

from collections.abc import Callable

from ovenbird import graph as g
from ovenbird.base.errors import OptionError
from ovenbird.graph import Node
from ovenbird.models.layers.basic import biased, gated_feed_forward, linear, rms_norm, scaled, soft_capped
from ovenbird.models.reader import Reader

Part = Callable[[Reader, Node], Node]
Norm = Callable[[Reader, str, Node], Node]
Outputs = dict[str, Node]


def embedding_table(model: Reader) -> Node:
    return model.weight("token_embd.weight", model.count("vocab_size", 0, least=0) or None, model.width)


def embed(model: Reader, scale: float = 1.0) -> Node:
    """A picture's features take the place of its tokens' embeddings, and are not scaled."""
    x = scaled(g.get_rows(embedding_table(model), model.tokens), scale)
    return model.media.merged(x) if model.media else x


def learned_positions(model: Reader) -> Node:
    if model.context_length > model.trained_context:
        raise OptionError(f"{model.source} has positions for {model.trained_context:,} tokens; lower context_length")
    return g.get_rows(model.weight("position_embd.weight", model.trained_context, model.width), model.positions)


def run_layers(model: Reader, x: Node, layer: Part) -> Node:
    """`layer` is called once for each, with that layer's reader."""
    for index in range(model.layers):
        block = model.block(index)
        with g.in_layer(index):
            x = layer(block, x)
            if model.media and (features := model.media.after_layer(index)):
                x = g.add(x, block.wanted(features))
            x = g.named(x, f"blk.{index}.out")
    return x


def outputs(model: Reader, hidden: Node, *, scale: float = 1.0, soft_cap: float = 0.0) -> Outputs:
    """Without an output matrix of its own, a model uses its embeddings."""
    if model.flag("embeddings_only", False) or not model.flag("attention.causal", True):
        model.skip("output.weight", "output.bias")
        return {"hidden": hidden}
    table = embedding_table(model)
    if model.has("output.weight"):
        logits = linear(model, "output", hidden, table.dim(0))
    else:
        logits = biased(model, "output", g.mul_mat(table, hidden))
    logits = scaled(logits, scale)
    if soft_cap:
        logits = soft_capped(logits, soft_cap)
    return {"logits": g.named(logits, "logits"), "hidden": hidden}


def pre_norm_layer(
    mixer: Part, mlp: Part = gated_feed_forward, *, norm: Norm = rms_norm, second_norm: str = "ffn_norm"
) -> Part:
    """The usual layer: a part that mixes tokens, then an MLP, each after a norm."""

    def layer(block: Reader, x: Node) -> Node:
        x = g.add(block.wanted(x), mixer(block, norm(block, "attn_norm", x)))
        return g.add(x, mlp(block, norm(block, second_norm, x)))

    return layer


def post_norm_layer(mixer: Part, mlp: Part = gated_feed_forward) -> Part:
    """OLMo 2's layer: each part takes the residual stream as it is, and its result is normalised."""

    def layer(block: Reader, x: Node) -> Node:
        x = g.add(block.wanted(x), rms_norm(block, "post_attention_norm", mixer(block, x)))
        return g.add(x, rms_norm(block, "post_ffw_norm", mlp(block, x)))

    return layer


def parallel_layer(
    mixer: Part, mlp: Part = gated_feed_forward, *, norm: Norm = rms_norm, second_norm: str | None = None
) -> Part:
    """GPT-J's layer: the MLP works beside the mixer. They share one norm, unless there is a `second_norm`."""

    def layer(block: Reader, x: Node) -> Node:
        normed = norm(block, "attn_norm", x)
        x = block.wanted(x)
        for_mlp = norm(block, second_norm, x) if second_norm else block.wanted(normed)
        return g.add(g.add(x, mixer(block, normed)), mlp(block, for_mlp))

    return layer


def decoder(model: Reader, layer: Part, *, norm: Norm = rms_norm, last_norm: str = "output_norm") -> Outputs:
    """The usual decoder around `layer`."""
    return outputs(model, norm(model, last_norm, run_layers(model, embed(model), layer)))
