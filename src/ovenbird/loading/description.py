"""What `inspect` says about a GGUF file or a checkpoint, from its header alone."""

import math
from collections.abc import Mapping
from typing import Any

from ovenbird.backends import DEFAULT_CHUNK, resident_bytes
from ovenbird.backends.cache import PAGE_TOKENS, CacheLayout, group_slots
from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.memory import BUDGET, cache_share
from ovenbird.base.sizes import readable_size
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.remote_file import NetworkError
from ovenbird.models import BuiltModel, build_model
from ovenbird.vocabulary.vocabulary import Vocabulary

_USEFUL_CONTEXT = 4096  # A model that has room for fewer tokens does not count as fitting.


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
        Vocabulary.from_metadata(file.metadata, str(file.path))
    except NetworkError:
        raise
    except ModelError as error:  # a file that cannot run is the one most worth a look
        report["cannot_run"] = str(error)
    return report


def verdict(report: Mapping[str, Any]) -> str:
    """Whether the model of a report runs here, in a sentence with no subject."""
    if "cannot_run" in report:
        return f"cannot run: {report['cannot_run']}"
    if "memory" not in report:
        return "cannot be checked until it is downloaded"
    memory = report["memory"]
    weights = readable_size(memory["weights"])
    available = readable_size(memory["available"])
    context = f"a context of {memory['context_that_fits']:,}"
    if memory["context_that_fits"] < memory["context_length"]:
        context += f" of its {memory['context_length']:,}"
    if memory["fits"]:
        return f"runs here: {weights} of weights and {context} tokens fit in {available} of memory"
    if memory["weights"] < memory["available"]:
        return f"barely fits: {weights} of weights leave room in {available} of memory for {context} tokens"
    return f"does not fit: {weights} of weights are more than {available} of memory, so it runs from the disk, slowly"


def _estimate_memory(file: ModelFile, context_length: int | None) -> dict[str, int]:
    """Bytes on the cpu backend: the weights that the graph uses, and one session's cache when its context is full."""
    built = build_model(file, context_length)
    groups = group_slots(built.graph.slots)
    growing = sum(group.page_bytes for group in groups if not group.recurrent and not group.window)
    weights = resident_bytes(built.graph)
    available = BUDGET.capacity()
    longest = _context_that_fits(built, cache_share(available, weights))
    return {
        "weights": weights,
        "cache_per_token": growing // PAGE_TOKENS,
        "context_length": built.context_length,
        "cache_at_context_length": sum(
            group.page_bytes * group.pages_needed(built.context_length, 1) for group in groups
        ),
        "available": available,
        "context_that_fits": longest,
        "fits": weights < available and longest >= (context_length or min(built.context_length, _USEFUL_CONTEXT)),
    }


def _context_that_fits(built: BuiltModel, memory: int) -> int:
    """The longest session that an engine would allow, with so many bytes for its cache."""
    context = built.context_length
    try:
        layout = CacheLayout.plan(built.graph.slots, context=context, chunk=DEFAULT_CHUNK, memory=memory)
    except OptionError:
        return 0
    for group, capacity in zip(layout.groups, layout.capacities, strict=True):
        if group.pages_needed(context, 1) >= capacity:  # One of its pages is the null page.
            context = (capacity - 1) * PAGE_TOKENS
    return context
