"""What `inspect` says about a bundle, as JSON values."""

import math
from typing import Any

from ovenbird.backends.litert.decoder import Decoder
from ovenbird.formats.litert.bundle import Bundle, Graphs
from ovenbird.formats.litert.gemma import GemmaWeights


def facts(bundle: Bundle) -> dict[str, Any]:
    text = bundle.text
    settings = {
        "start": text.start,
        "stops": text.stops,
        "sampling": {name: float(f"{value:.6g}") for name, value in text.sampling.items() if math.isfinite(value)},
        "roles": {role: affixes._asdict() for role, affixes in text.roles.items()},
        "chat_template": text.template,
    }
    return {
        "format": bundle.format,
        "file_bytes": len(bundle.file.data),
        **(_of_weights(bundle.model) if isinstance(bundle.model, GemmaWeights) else _of_graphs(bundle.model)),
        "tokenizer": "tokenizer.json" if isinstance(bundle.tokenizer, str) else "SentencePiece",
        **{key: value for key, value in settings.items() if value},
        "sections": [{"name": section.name, "bytes": len(section.data)} for section in bundle.sections],
    }


def _of_graphs(graphs: Graphs) -> dict[str, Any]:
    decoder = Decoder.of(graphs)
    per_token = sum(math.prod(cache.row) for cache in decoder.caches.values()) * decoder.cache_dtype.itemsize
    weights = sum(len(model.section.data) for model in (graphs.decoder, *graphs.embedders.values()))
    return {
        "context_length": decoder.capacity,
        "vocabulary_size": decoder.vocabulary_size,
        "layers": len(decoder.caches) // 2,
        "prefill_lengths": [step.length for step in decoder.prefills],
        "cache_type": decoder.cache_dtype.name,
        "memory": {"weights": weights, "cache_per_token": per_token, "cache": per_token * decoder.capacity},
    }


def _of_weights(model: GemmaWeights) -> dict[str, Any]:
    return {
        "metadata": model.metadata,
        "tensors": [
            {"name": name, "type": dtype, "shape": list(shape), "bytes": len(data)}
            for name, (dtype, shape, data) in model.weights.items()
        ],
    }
