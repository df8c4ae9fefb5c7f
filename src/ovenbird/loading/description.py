"""What `inspect` says about a GGUF file or a converted checkpoint."""

import math
from typing import Any

from ovenbird.backends import resident_bytes
from ovenbird.backends.cache import PAGE_TOKENS, group_slots
from ovenbird.base.errors import ModelError
from ovenbird.formats.model_file import ModelFile
from ovenbird.models import build_model


def describe_file(file: ModelFile, context_length: int | None) -> dict[str, Any]:
    report = {
        "path": str(file.path),
        "metadata": file.metadata,
        "tensors": [
            {"name": name, "type": tensor.type.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            for name, tensor in file.tensors.items()
        ],
        "parameters": sum(math.prod(tensor.shape) for tensor in file.tensors.values()),
    }
    try:
        report["memory"] = _estimate_memory(file, context_length)
    except ModelError as error:  # a file that cannot run is the one most worth a look
        report["cannot_run"] = str(error)
    return report


def _estimate_memory(file: ModelFile, context_length: int | None) -> dict[str, int]:
    """Bytes on the cpu backend: the weights that the graph uses, and one session's cache when its context is full."""
    built = build_model(file, context_length)
    groups = group_slots(built.graph.slots)
    growing = sum(group.page_bytes for group in groups if not group.recurrent and not group.window)
    return {
        "weights": resident_bytes(built.graph),
        "cache_per_token": growing // PAGE_TOKENS,
        "context_length": built.context_length,
        "cache_at_context_length": sum(
            group.page_bytes * group.pages_needed(built.context_length, 1) for group in groups
        ),
    }
