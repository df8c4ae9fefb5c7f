"""EmbeddingGemma: Gemma 3 with attention in both directions. Its projections after pooling are in `models.head`."""

from collections.abc import Mapping
from typing import Any

from ovenbird.models.architecture import Architecture
from ovenbird.models.architectures import bert, gemma, gemma2, gemma3
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.stack import Outputs
from ovenbird.models.reader import Reader


def claims(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "gemma3_text" and bool(config.get("use_bidirectional_attention"))


def build(model: Reader) -> Outputs:
    model.assume({"attention.causal": False})
    model.assume({"attention.scale": model.count("attention.key_length", 256) ** -0.5})
    return gemma.gemma_decoder(model, gemma.scaled_embeddings(model), gemma2.sandwich_layer(gemma3.attention))


def convert(conversion: Conversion) -> None:
    conversion.config.update({"is_causal": True})  # its own flag decides, and its window is the whole width
    gemma3.convert(conversion)
    bert.declare_encoder(conversion)


ARCHITECTURE = Architecture("gemma-embedding", build, convert, claims=claims)
