"""A convolution that looks both ways along the sequence, for encoders."""

import numpy as np

from ovenbird import graph as g
from ovenbird.graph import Node
from ovenbird.graph.builder.sequence import MAX_TAPS
from ovenbird.models.layers.basic import biased, flatten, heads
from ovenbird.models.reader import Reader

_GAP = 30.0  # between two scores, which leaves the lower a weight of 1e-13


def convolve_centred(block: Reader, name: str, x: Node, taps: int) -> Node:
    """Each channel of [tokens, channels] by its own taps, of which the middle one meets the token itself.

    Only attention knows where each text of a batch ends, so it fetches the neighbours. All of a query's scores are 0,
    and a bias by offset picks one key. Past the text's end the sink wins instead, which gives the zeros of padding.
    """
    if taps > MAX_TAPS:
        raise block.unsupported(f"a convolution of {taps} taps")
    kernel = block.array(f"{name}.weight", x.dim(1), taps)
    radius = taps // 2
    count = block.divisor("attention.head_count", x.dim(1))
    values = heads(x, x.dim(1) // count)
    zeros = g.scale(values, 0)
    sinks = g.constant(np.full(count, -_GAP))
    y = g.mul(x, g.constant(kernel[:, radius]))
    for tap in range(taps):
        if tap == radius:
            continue
        bias = np.full((count, 2 * radius + 1), -2 * _GAP)
        bias[:, tap] = 0
        neighbours = g.attention(
            zeros,
            zeros,
            values,
            scale=1,
            key=block.name("conv"),
            radius=radius,
            sinks=sinks,
            relative_bias=g.constant(bias),
        )
        y = g.add(y, g.mul(flatten(neighbours), g.constant(kernel[:, tap])))
    return biased(block, name, y)
