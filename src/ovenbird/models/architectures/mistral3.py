"""Mistral Small 3 and Ministral 3: Llama, with queries that grow beyond the original context."""

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import llama
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import rope_settings, usual_rope
from ovenbird.models.layers.attention import attend, project, project_out, query_growth, read_heads, sliding_window
from ovenbird.models.layers.rope import Rope, original_context
from ovenbird.models.layers.stack import Outputs, decoder, pre_norm_layer
from ovenbird.models.reader import Reader

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}
_OLLAMA_KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}


def build(model: Reader) -> Outputs:
    model.assume({usual: model.number(key, least=0) for key, usual in _OLLAMA_KEYS.items() if key in model})
    growth = query_growth(model, model.number("attention.temperature_scale", 0, least=0), original_context(model))

    def attention(block: Reader, x: Node) -> Node:
        q, k, v = project(block, x, read_heads(block))
        q, k = Rope(interleaved=True).apply(block, q, k)
        q = g.mul(q, growth) if growth else q
        return project_out(block, attend(block, q, k, v, window=sliding_window(block)))

    return decoder(model, pre_norm_layer(attention, llama.mlp))


def convert(conversion: Conversion) -> None:
    llama.convert(conversion)
    rope = rope_settings(conversion.config)
    conversion.metadata["attention.temperature_scale"] = rope.number("llama_4_scaling_beta", 0, least=0)
    if "original_max_position_embeddings" in rope:
        conversion.metadata["rope.scaling.original_context_length"] = rope.count("original_max_position_embeddings")


ARCHITECTURE = Architecture(
    "mistral3",
    build,
    convert,
    {"ministral3": {"head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262144}},
    derived=lambda config: usual_rope(config, _YARN),
    wrappers=("mistral3",),
    interleaves_pairs=True,
)
