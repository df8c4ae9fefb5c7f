"""Rotary position embeddings. Every kind of scaling comes down to a frequency per pair and one magnitude."""

import math
from dataclasses import dataclass

import numpy as np

from ovenbird import graph as g
from ovenbird.graph.passes.long_rope import LongRope, with_short_frequencies
from ovenbird.models.reader import Reader


@dataclass(frozen=True)
class Rope:
    """A layer's rotary position embedding.

    A `local` one belongs to a windowed layer: it has a base and a size of its own, and is never scaled.
    `damping` stands in for the file's `yarn_log_multiplier`, which takes back some of YaRN's magnitude.
    Where a picture's positions have three axes (M-RoPE), the pairs follow them in turn, or with `axes_in_runs` one
    run of pairs follows each.
    """

    interleaved: bool = False
    local: bool = False
    damping: float | None = None
    axes_in_runs: bool = False

    def apply(self, block: Reader, *tensors: g.Node) -> list[g.Node]:
        model = block.block(None)
        head_size = tensors[0].dim(-1)
        suffix = "_swa" if self.local else ""
        size = model.count(f"rope.dimension_count{suffix}", head_size, least=2, most=head_size)
        if size % 2:
            raise model.damaged(f"{model.prefix}rope.dimension_count{suffix} must be even, not {size}")
        base = model.number(f"rope.freq_base{suffix}", 10_000, least=1.001)
        frequencies = base_frequencies(base, size)
        magnitude = 1.0
        if not self.local:
            frequencies, magnitude = _stretched(model, frequencies / _factors(model, size // 2), base, self.damping)
        positions = model.positions
        axes: list[int] = []
        if model.media and "rope.dimension_sections" in model:
            positions = model.media.positions
            deal = _axes_in_runs if self.axes_in_runs else _axes_in_turn
            axes = deal(model.counts("rope.dimension_sections", 4), size // 2)
        return [
            g.rope(x, positions, frequencies, interleaved=self.interleaved, magnitude=magnitude, axes=axes)
            for x in tensors
        ]


def _axes_in_runs(sections: list[int], pairs: int) -> list[int]:
    """Qwen2-VL's M-RoPE: the first pairs follow the time, the next ones the row, and the rest the column."""
    return [(pair >= sections[0]) + (pair >= sections[0] + sections[1]) for pair in range(pairs)]


def _axes_in_turn(sections: list[int], pairs: int) -> list[int]:
    """Interleaved M-RoPE: pairs follow the time, the row and the column in turn, until an axis has had its share."""
    return [pair % 3 if pair // 3 < sections[pair % 3] else 0 for pair in range(pairs)]


def base_frequencies(base: float, size: int) -> np.ndarray:
    return base ** (-np.arange(0, size, 2) / size)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def original_context(model: Reader) -> int:
    return model.count("rope.scaling.original_context_length", model.trained_context)


def long_rope(model: Reader, graph: g.Graph) -> LongRope | None:
    """`graph` has the long factors if the context allows a long text. This has the short ones too, for the others."""
    if not model.has("rope_factors_long.weight"):
        return None
    short_length = original_context(model)
    pairs = model.tensor("rope_factors_long.weight", None).shape[0]
    long, short = (_divisors(model, f"rope_factors_{length}.weight", pairs) for length in ("long", "short"))
    if model.context_length <= short_length:
        return None
    return LongRope(with_short_frequencies(graph, (long / short).tolist()), short_length)


def _factors(model: Reader, pairs: int) -> np.ndarray:
    """Llama 3 and LongRoPE keep a divisor for each frequency in a tensor."""
    name = "rope_freqs.weight"
    if model.has("rope_factors_long.weight"):
        name = f"rope_factors_{'long' if model.context_length > original_context(model) else 'short'}.weight"
    elif not model.has(name):
        return np.ones(pairs)
    factors = _divisors(model, name, pairs)
    return np.where(factors < 1e20, factors, np.inf)  # files say "does not rotate" with a huge divisor


def _divisors(model: Reader, name: str, pairs: int) -> np.ndarray:
    factors = model.array(name, pairs)
    if not np.all(factors > 1e-6):
        raise model.damaged(f"the tensor {name} must hold positive numbers")
    return factors


def _stretched(model: Reader, frequencies: np.ndarray, base: float, damping: float | None) -> tuple[np.ndarray, float]:
    kind = model.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor = model.number("rope.scaling.factor", model.number("rope.scale_linear", 0, least=0), least=0) or 1.0
    magnitude = model.number("rope.scaling.attn_factor", 1)
    if kind == "linear":
        return frequencies / factor, magnitude
    if kind != "yarn":
        return frequencies, magnitude

    # YaRN keeps the pairs that rotate often within the original context, slows those that never complete a
    # rotation, and blends those in between.
    def pair_that_rotates(times: float) -> float:
        return len(frequencies) * math.log(original_context(model) / (2 * math.pi * times)) / math.log(base)

    first = pair_that_rotates(model.number("rope.scaling.yarn_beta_fast", 32))
    last = pair_that_rotates(model.number("rope.scaling.yarn_beta_slow", 1))
    if model.flag("rope.scaling.yarn_truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, 2 * len(frequencies) - 1)
    slowed = np.clip((np.arange(len(frequencies)) - first) / max(last - first, 0.001), 0, 1)
    if damping is None:
        damping = model.number("rope.scaling.yarn_log_multiplier", 0, least=0)
    magnitude *= yarn_magnitude(factor) / yarn_magnitude(factor, damping)
    return frequencies * (1 - slowed + slowed / factor), magnitude
