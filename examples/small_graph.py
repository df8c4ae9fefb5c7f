"""Run a gated feed-forward layer with 8-bit weights on every backend: python examples/small_graph.py"""

import numpy as np

from ovenbird import graph as g
from ovenbird import run_graph

random = np.random.default_rng(0)


def linear(x: g.Node, width: int) -> g.Node:
    return g.mul_mat(g.constant(random.normal(0, 0.1, (width, x.dim(-1))), "q8_0"), x)


x = g.input("x", (g.Axis.TOKENS, 64))
normed = g.rms_norm(x, 1e-6)
layer = g.Graph({"y": g.add(x, linear(g.mul(g.unary("silu", linear(normed, 128)), linear(normed, 128)), 64))})
print(g.to_text(layer))

inputs = {"x": random.standard_normal((5, 64), np.float32)}
exact = run_graph(layer, inputs, device="reference")["y"]
for device in ("cpu", "openvino"):
    error = np.linalg.norm(run_graph(layer, inputs, device=device)["y"] - exact) / np.linalg.norm(exact)
    print(f"{device}: {error:.5f} from reference")
