"""How a bundle's graphs are to be driven, worked out from their signatures and checked before LiteRT sees them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ovenbird.base.errors import OptionError
from ovenbird.base.host import free_memory
from ovenbird.litert.backend.caches import CACHE, LOCAL_MASK, MASK, Caches
from ovenbird.litert.formats.bundle import Graphs
from ovenbird.litert.formats.tflite import FLOATS, FlatModel, Port, Signature

# Exporters have changed these names over time.
TOKENS = ("tokens", "token_ids")
POSITIONS = ("input_pos", "positions")
PARAMETERS = "param_tensor"  # a call's first position, its end, its end again, and zeros
EMBEDDINGS = "embeddings"

_USUAL_CONTEXT = 4096  # LiteRT-LM's, for a file that states none
_LEAST_PLACEHOLDER = 1024  # a smaller prime may divide a real size too, and such a cache is cheap as it is
_LENGTH_STEP = 256


class Step(NamedTuple):
    """A signature of the decoder that takes `length` tokens. `embedders` names each embedder's signature for it."""

    key: str
    length: int
    signature: Signature
    embedders: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Decoder:
    """A bundle's transformer graph, checked to be one that can be run, with caches that hold `context` tokens.

    `prefills` are in order of length. `longest` is the most context that the file allows.
    """

    graphs: Graphs
    decode: Step
    prefills: tuple[Step, ...]
    caches: Caches
    context: int
    longest: int
    vocabulary_size: int

    @classmethod
    def of(cls, graphs: Graphs, context: int | None = None, stated: int = 0) -> "Decoder":
        """`context` is the length that the user asks for, and `stated` the one in the file's metadata."""
        model = graphs.decoder
        for graph in (model, *graphs.embedders.values()):
            graph.check_ends()
        sizes = _cache_sizes(graphs)
        longest = max(caches.capacity for caches in sizes.values())
        context = context or _default_context(longest, stated)
        if context > longest:
            raise OptionError(
                f"context_length={context} is more than the {longest} tokens that the cache of "
                f"{model.section.file.path} holds; lower it, or export the model with a larger --cache_length",
                field="context_length",
            )
        # Attention reads the whole cache at every step, so the shortest that will do is the fastest.
        key = min((key for key in sizes if sizes[key].capacity >= context), key=lambda key: sizes[key].capacity)
        caches = sizes[key]
        length = math.ceil(context / _LENGTH_STEP) * _LENGTH_STEP
        if _is_placeholder(caches.capacity) and length < caches.capacity:
            model = model.resized(caches.capacity, length)
            graphs = replace(graphs, decoder=model)
            caches = replace(caches, capacity=length)

        decode = _step(graphs, key, key, caches)
        logits = decode.signature.outputs.get("logits")
        if decode.length != 1 or logits is None or logits.dtype not in FLOATS or logits.shape[:-1] != (1, 1):
            raise model.unsupported("a decode signature that does not turn one token into one row of logits")
        suffix = key.removeprefix("decode")
        keys = [other for other in model.signatures if other.startswith("prefill") and other.endswith(suffix)]
        steps = sorted((_step(graphs, other, key, caches) for other in keys), key=lambda step: step.length)
        # A call that is longer than a ring buffer would write some of its rows twice.
        prefills = tuple(step for step in steps if step.length <= (caches.ring or step.length))
        return cls(graphs, decode, prefills, caches, context, longest, logits.shape[-1])

    @property
    def embedding_width(self) -> int:
        """0 if the graph takes only tokens, and so no picture or sound."""
        port = self.decode.signature.inputs.get(EMBEDDINGS)
        return math.prod(port.shape) if port else 0


def _cache_sizes(graphs: Graphs) -> dict[str, Caches]:
    """The caches of each decode signature. A file with several lengths has `decode_cache_1024` and the like."""
    model = graphs.decoder
    keys = [key for key in model.signatures if key == "decode" or key.startswith("decode_cache_")]
    if not keys:
        raise model.unsupported(f"no signature named decode among {sorted(model.signatures)}")
    for key in keys:
        model.check_ports(key)
    return {key: Caches.of(graphs, model.signatures[key]) for key in keys}


def _is_placeholder(length: int) -> bool:
    """Google's "magic number": a prime, such as 32,003, that stands in the graph for any length up to its own."""
    return length > _LEAST_PLACEHOLDER and all(length % divisor for divisor in range(2, math.isqrt(length) + 1))


def _default_context(capacity: int, stated: int) -> int:
    if 0 < stated < capacity:
        return stated
    if not _is_placeholder(capacity):
        return capacity
    return min(capacity - capacity % _LENGTH_STEP, capacity if stated > 0 else _USUAL_CONTEXT)


def _step(graphs: Graphs, key: str, decode_key: str, caches: Caches) -> Step:
    model = graphs.decoder
    signature = model.signatures[key]
    decode = model.signatures[decode_key]
    check_buffers(model, key)
    length = next((math.prod(signature.inputs[name].shape) for name in POSITIONS if name in signature.inputs), 0)
    embedders = {
        name: _embedder(graphs, name, length, port)
        for name, port in signature.inputs.items()
        if name in graphs.embedders
    }
    if not length or not (embedders or signature.inputs.keys() & TOKENS):
        raise model.unsupported(f"no input for tokens or positions in {key}")
    for name in filter(CACHE.fullmatch, {**decode.inputs, **signature.inputs}):
        if not decode.inputs.get(name) == signature.inputs.get(name) == signature.outputs.get(name):
            raise model.unsupported(f"a signature {key} that does not take and return the whole of {name}")
    for name, port in signature.inputs.items():
        if not (name in embedders or CACHE.fullmatch(name) or _can_fill(name, port, length, caches)):
            raise model.unsupported(f"the input {name}, {port.dtype} {list(port.shape)}, in {key}")
    return Step(key, length, signature, embedders)


def _can_fill(name: str, port: Port, length: int, caches: Caches) -> bool:
    if name in TOKENS + POSITIONS:
        return port.dtype == "int32" and math.prod(port.shape) == length
    if name == PARAMETERS:
        return port.dtype == "int32" and math.prod(port.shape) >= 3
    widths = [caches.capacity]
    if name in LOCAL_MASK and caches.ring:  # a prefill attends to the ring as it was, and then to its own tokens
        widths = [caches.ring + length] + [caches.ring] * (length == 1)
    is_mask = name in MASK or (name in LOCAL_MASK and caches.window > 0)
    return is_mask and port.dtype in (*FLOATS, "bool") and port.shape in [(1, 1, length, width) for width in widths]


def _embedder(graphs: Graphs, name: str, length: int, wanted: Port) -> str:
    """The signature that fills this input, in one call or else in one for each token."""
    model = graphs.embedders[name]
    for count in (length, 1):
        for key, (inputs, outputs) in model.signatures.items():
            given = [(port.dtype, math.prod(port.shape)) for port in inputs.values()]
            made = [(port.dtype, math.prod(port.shape) * length) for port in outputs.values()]
            if given == [("int32", count)] and made == [(wanted.dtype, math.prod(wanted.shape) * count)]:
                check_buffers(model, key)
                return key
    raise model.unsupported(f"no signature that makes the decoder's {name} for {length} tokens")


def check_buffers(model: FlatModel, key: str) -> None:
    """Buffers are made from a signature's sizes. A cache is one buffer, though both an input and an output."""
    model.check_ports(key)
    inputs, outputs = model.signatures[key]
    size = sum(port.nbytes for port in (*inputs.values(), *outputs.values())) // 2
    if size > free_memory():
        raise model.unsupported(f"{size:,} bytes of cache and inputs in {key}, more than the free memory")
