"""Nomic Embed Text 1 and 1.5: BERT with RoPE and a gated feed-forward network."""

from functools import partial

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import bert
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.mapping import rope_settings
from ovenbird.models.layers.attention import self_attention
from ovenbird.models.layers.basic import gated_feed_forward
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs, embed
from ovenbird.models.reader import Reader

_DEFAULTS = bert.DEFAULTS | {
    "max_position_embeddings": 2048,
    # The rest are those of Nomic's own code.
    "causal": False,
    "moe_every_n_layers": 0,
    "parallel_block": False,
    "prenorm": False,
    "rotary_emb_fraction": 1,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
    "use_rms_norm": False,
}
_NAMES = {
    "emb_ln": "token_embd_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}
_ORIGINAL_FIELDS = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "max_trained_positions": "max_position_embeddings",
    "layer_norm_epsilon": "layer_norm_eps",
    "rotary_emb_base": "rope_theta",
    "activation_function": "hidden_act",
}


def build(model: Reader) -> Outputs:
    return bert.encoder(model, embed(model), partial(self_attention, rope=Rope()), gated_feed_forward)


def convert(conversion: Conversion) -> None:
    config = conversion.config
    bert.respell(conversion, _ORIGINAL_FIELDS)
    config.choice("hidden_act", ("swiglu", "silu"), "silu")
    bert.convert_encoder(conversion, _NAMES)
    rope = rope_settings(config)
    rope.choice("rope_type", ("default", "dynamic"), "default")  # which differ only beyond the trained context
    conversion.metadata["rope.freq_base"] = rope.number("rope_theta", 1000)


ARCHITECTURE = Architecture(
    "nomic-bert", build, convert, {"nomic_bert": _DEFAULTS}, custom_code=("modeling_hf_nomic_bert.NomicBert",)
)
