"""Gemma 3: Gemma 2 with normalised queries and keys, and five local layers, with their own RoPE, to each global one."""

from ovenbird.graph import Node
from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import gemma, gemma2
from ovenbird.models.convert import mapping
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.attention import self_attention, sliding_window
from ovenbird.models.layers.rope import Rope
from ovenbird.models.layers.stack import Outputs
from ovenbird.models.reader import Reader

MODEL_TYPES = {"gemma3_text": gemma2.DEFAULTS | {"max_position_embeddings": 131072, "rope_theta": 1e6}}
PERIOD = 6
LOCAL_ROPE = Rope(local=True)
_LAYERS_OF_27B = 62


def build(model: Reader) -> Outputs:
    from_ollama = "rope.freq_base" not in model
    if from_ollama:
        _assume_what_ollama_does(model)
    # Ollama's files of the windowed models carry Gemma 2's soft cap, which they were not trained with.
    capped = not (from_ollama and sliding_window(model.block(0), PERIOD))
    return gemma.gemma_decoder(model, gemma.scaled_embeddings(model), gemma2.sandwich_layer(attention), capped=capped)


def _assume_what_ollama_does(model: Reader) -> None:
    model.assume(
        {
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.key_length": 256,
            "rope.freq_base": model.number("rope.global.freq_base", 1e6),
            "rope.freq_base_swa": model.number("rope.local.freq_base", 1e4),
            "rope.scaling.factor": 8.0 if model.trained_context >= 131072 else 1.0,
        }
    )


def attention(block: Reader, x: Node) -> Node:
    """The tokens of a picture see each other."""
    window = sliding_window(block, PERIOD)
    scale = gemma2.query_scale(block, _LAYERS_OF_27B)
    rope = LOCAL_ROPE if window else Rope()
    lookahead = block.media.lookahead if block.media else None
    return self_attention(block, x, rope, head_norms=True, scale=scale, window=window, lookahead=lookahead)


def convert(conversion: Conversion) -> None:
    conversion.config.refuse("attn_logit_softcapping")
    gemma2.convert(conversion, conversion.config.count("sliding_window_pattern", PERIOD))
    convert_local_rope(conversion)


def convert_local_rope(conversion: Conversion) -> None:
    mapping.convert_local_rope(conversion, conversion.config.number("rope_local_base_freq", 1e4))


ARCHITECTURE = Architecture("gemma3", build, convert, MODEL_TYPES, wrappers=("gemma3",), two_way_tokens=256)
