import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import graph as g
from ovenbird import run_graph
from ovenbird.graph.passes.convolution import CONVOLUTION
from ovenbird.graph.rewrite import rewrite
from tests.support import DEVICES


@dataclass(frozen=True)
class Case:
    batch: int = 1
    channels: int = 3
    filters: int = 4
    space: tuple = (6,)
    kernel: tuple = (3,)
    stride: tuple = (1,)
    padding: tuple = (0,)
    dilation: tuple = (1,)
    encoding: str = "f32"
    cast: bool = False
    patches_first: bool = False
    biased: bool = True

    def array(self, *shape):
        return np.random.default_rng(shape).standard_normal(shape, np.float32)

    @property
    def x(self):
        return self.array(self.batch, self.channels, *self.space)

    @property
    def kernels(self):
        return g.constant(self.array(self.filters, self.channels, *self.kernel), self.encoding)

    def graph(self):
        """The chain as ggml writes it, with the result as [batch, filters, *positions]."""
        patches = g.im2col(g.input("x", self.x.shape), self.kernel, self.stride, self.padding, self.dilation)
        rows, matrix = g.reshape(patches, (-1, patches.shape[-1])), g.reshape(self.kernels, (self.filters, -1))
        if self.cast:
            rows, matrix = g.unary("round_f16", rows), g.unary("round_f16", matrix)
        places, rank = patches.shape[:-1], len(self.kernel)
        if self.patches_first:
            y = g.permute(g.reshape(g.mul_mat(rows, matrix), (self.filters, *places)), (1, 0, *range(2, 2 + rank)))
        else:
            y = g.permute(
                g.reshape(g.mul_mat(matrix, rows), (*places, self.filters)), (0, rank + 1, *range(1, rank + 1))
            )
        if self.biased:
            y = g.add(y, g.reshape(g.constant(self.array(self.filters)), (self.filters, *[1] * rank)))
        return g.Graph({"y": y})

    def by_definition(self):
        x, kernels = self.x, self.kernels.op.tensor.to_array()
        if self.cast:
            x, kernels = x.astype(np.float16), kernels.astype(np.float16)
        x = np.pad(x.astype(float), [(0, 0), (0, 0), *((pad, pad) for pad in self.padding)])
        y = np.zeros(self.graph().outputs["y"].shape)
        for place in np.ndindex(y.shape[2:]):
            for tap in np.ndindex(self.kernel):
                at = np.multiply(place, self.stride) + np.multiply(tap, self.dilation)
                y[..., *place] += x[..., *at] @ kernels[..., *tap].T
        return y + self.biased * self.array(self.filters).reshape(-1, *[1] * len(self.kernel))


@st.composite
def cases(draw):
    rank = draw(st.integers(1, 2))
    kernel, stride, padding, dilation, spare = (
        draw(st.tuples(*[st.integers(low, high)] * rank)) for low, high in [(1, 4), (1, 3), (0, 3), (1, 3), (0, 12)]
    )
    axes = zip(kernel, padding, dilation, spare, strict=True)
    space = tuple(max(1, step * (size - 1) + 1 - 2 * pad) + extra for size, pad, step, extra in axes)
    sizes = [draw(st.integers(1, most)) for most in (3, 19, 35)]
    flags = [draw(st.booleans()) for _ in range(3)]
    return Case(*sizes, space, kernel, stride, padding, dilation, draw(st.sampled_from(["f32", "f16"])), *flags)


def op_names(graph):
    return [node.op.name for node in rewrite(graph, [CONVOLUTION]).nodes]


@given(cases())
def test_the_whole_chain_becomes_one_convolution(case):
    names = op_names(case.graph())
    assert names.count("conv") == 1
    assert not {"im2col", "mul_mat", "add"} & set(names)


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=20)
@given(case=cases())
def test_fused_equals_unfused(device, case):
    graph, inputs = case.graph(), {"x": case.x}
    unfused = run_graph(graph, inputs, device="reference")["y"]
    fused = run_graph(rewrite(graph, [CONVOLUTION]), inputs, device=device, threads=1)["y"]
    np.testing.assert_allclose(unfused, case.by_definition(), atol=1e-4)
    np.testing.assert_allclose(fused, unfused, atol=1e-4)


def chain(kernels=None):
    """Four filters at four positions, so that a bias along the wrong axis still broadcasts."""
    patches = g.im2col(g.input("x", Case().x.shape), (3,))
    rows = g.reshape(patches, (4, 9))
    return patches, rows, g.mul_mat(kernels or g.reshape(Case().kernels, (4, 9)), rows)


def is_left_alone(**outputs):
    graph = g.Graph(outputs)
    return rewrite(graph, [CONVOLUTION]) is graph


def test_weights_that_are_not_constant_are_left_alone():
    assert is_left_alone(y=chain(g.input("kernels", (4, 9)))[2])


def test_patches_with_another_reader_are_left_alone():
    patches, rows, product = chain()
    assert not is_left_alone(y=product)
    assert is_left_alone(y=product, other=patches)
    assert is_left_alone(y=product, other=g.scale(rows, 2))


def test_a_reshape_that_splits_patches_is_left_alone():
    assert is_left_alone(y=g.mul_mat(g.constant(np.ones((2, 12))), g.reshape(chain()[0], (3, 12))))


@pytest.mark.parametrize("shape", [(4, 1), (4, 4), (1,), (2, 1, 4)])
def test_only_a_per_channel_bias_is_folded(shape):
    addend = g.constant(np.arange(math.prod(shape)).reshape(shape) + 1)
    graph, inputs = g.Graph({"y": g.add(addend, chain()[2])}), {"x": Case().x}
    assert "add" in op_names(graph)
    before, after = (run_graph(one, inputs, device="reference")["y"] for one in (graph, rewrite(graph, [CONVOLUTION])))
    np.testing.assert_allclose(after, before, atol=1e-5)


def test_a_bias_stays_outside_a_product_that_is_read_elsewhere_or_rounded():
    product, bias = chain()[2], g.constant(np.arange(4))
    assert "add" not in op_names(g.Graph({"y": g.add(bias, product)}))
    assert "add" in op_names(g.Graph({"y": g.add(product, bias), "other": product}))
    assert "add" in op_names(g.Graph({"y": g.add(g.unary("round_f16", product), bias)}))
    assert "add" in op_names(g.Graph({"y": g.add(product, g.input("bias", (4,)))}))
