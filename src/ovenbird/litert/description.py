"""What `inspect` shows of a bundle."""

import math
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.formats.bundle import Bundle, Graphs
from ovenbird.litert.formats.gemma import GemmaWeights

_KEY_AND_VALUE_BYTES = 4  # two float16s


def describe_bundle(bundle: Bundle) -> dict[str, Any]:
    text = bundle.text
    settings = {
        "start": text.start,
        "stops": text.stops,
        "sampling": {name: float(f"{value:.6g}") for name, value in text.sampling.items() if math.isfinite(value)},
        "roles": {role: affixes._asdict() for role, affixes in text.roles.items()},
        "chat_template": text.template,
    }
    return {
        "path": str(bundle.file.path),
        "format": bundle.format,
        "file_bytes": bundle.file.size,
        **(
            _of_weights(bundle.model)
            if isinstance(bundle.model, GemmaWeights)
            else _of_graphs(bundle.model, text.context)
        ),
        "tokenizer": "tokenizer.json" if isinstance(bundle.tokenizer, str) else "SentencePiece",
        **{key: value for key, value in settings.items() if value},
        "sections": [{"name": section.name, "bytes": len(section.data)} for section in bundle.sections],
    }


def _of_graphs(graphs: Graphs, stated: int) -> dict[str, Any]:
    signatures = list(graphs.decoder.signatures)
    try:
        decoder = Decoder.of(graphs, stated=stated)
    except ModelError as error:
        return {"signatures": signatures, "cannot_run": str(error)}
    weights = sum(len(model.section.data) for model in (graphs.decoder, *graphs.embedders.values()))
    caches = decoder.caches
    per_token = sum(math.prod(tensor.row) for tensor in caches.tensors.values()) * caches.dtype.itemsize
    return {
        "signatures": signatures,
        "context_length": decoder.longest,
        "vocabulary_size": decoder.vocabulary_size,
        "layers": len(caches.layers),
        "cache_type": caches.dtype.name,
        "memory": _memory(weights, per_token, decoder.context),
    }


def _of_weights(model: GemmaWeights) -> dict[str, Any]:
    metadata = model.metadata
    sizes = model.parameters.transformer
    context = metadata[f"{metadata['general.architecture']}.context_length"]
    per_token = sizes.layers * (sizes.kv_heads or sizes.heads) * sizes.head_size * _KEY_AND_VALUE_BYTES
    tensors = [
        {"name": name, "type": dtype, "shape": list(shape), "bytes": len(data)}
        for name, (dtype, shape, data) in model.weights.items()
    ]
    weights = sum(len(weight.data) for weight in model.weights.values())
    return {"metadata": metadata, "tensors": tensors, "memory": _memory(weights, per_token, context)}


def _memory(weights: int, per_token: int, context: int) -> dict[str, int]:
    """Bytes, counting every layer's cache in full."""
    full = per_token * context
    return {
        "weights": weights,
        "cache_per_token": per_token,
        "context_length": context,
        "cache_at_context_length": full,
    }
