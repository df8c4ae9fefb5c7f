import pytest

from ovenbird.backends.cpu.kernels.selection import TopK
from ovenbird.backends.cpu.plan import Step
from ovenbird.backends.shared.buffers import Buffer, Extent, Storage

KERNEL = TopK(Extent(None), 8, 2)
X, OUT = (Buffer(Storage(32), (8,), (1,)) for _ in range(2))


def test_arguments_are_put_in_the_order_that_the_kernel_declares():
    assert Step("", KERNEL, out=OUT, x=(X, 8)).arguments == [X, 8, OUT]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": (X, 8)}, "takes x, out, and was given x"),
        ({"x": X, "out": OUT}, "x of TopK.run cannot be of type Buffer"),
        ({"x": (X, 8), "out": 4096}, "out of TopK.run cannot be of type int"),
    ],
)
def test_a_wrong_argument_is_refused_before_any_native_code_runs(arguments, message):
    with pytest.raises(TypeError, match=message):
        Step("", KERNEL, **arguments)
