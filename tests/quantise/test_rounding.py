import gguf
import numpy as np
import pytest

from ovenbird import OptionError
from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.quantise.grids import GRIDS
from ovenbird.quantise.rounding import Rounder
from tests.support import fixture_path

SEARCHED = [kind for kind in GRIDS if kind != TensorType.Q8_0]
ROUNDER = Rounder(Options(threads=1))
each_type = pytest.mark.parametrize("kind", SEARCHED, ids=lambda kind: kind.name)


def rounded(values, kind, guide=None, rounder=ROUNDER):
    """The values as the `gguf` package reads them back, and the loss that the kernel reports."""
    data, loss = rounder.round(Tensor.from_array("matrix", values), kind, guide)
    return gguf.quants.dequantize(data.reshape(len(values), -1), gguf.GGMLQuantizationType(kind)), loss


@each_type
def test_the_error_is_less_than_llama_cpps(kind):
    original = read_gguf(fixture_path("quants/BF16.gguf")).tensors
    theirs = read_gguf(fixture_path(f"quants/{kind.name}.gguf")).tensors
    name = next(name for name, tensor in theirs.items() if tensor.type == kind and name.startswith("blk."))
    values = original[name].to_array()
    ours, loss = rounded(values, kind)
    assert loss == pytest.approx(np.square(ours - values).sum(), rel=1e-3)
    assert loss < np.square(theirs[name].to_array() - values).sum()


@each_type
def test_unusual_rows(kind):
    noise = np.random.default_rng(0).standard_normal(256)
    spike = np.eye(256)[7] * 300
    rows = np.float32([noise, 0 * noise, 0 * noise + 0.3, 0 * noise - 2, abs(noise) + 5, spike, noise * 1e3])
    errors = np.linalg.norm(rounded(rows, kind)[0] - rows, axis=1) / np.linalg.norm(rows, axis=1).clip(1e-9)
    assert errors[1] == 0
    assert errors.max() < 1.3 * errors[0] + 0.02
    assert abs(rounded(rows * 1e-30, kind)[0]).max() < 1e-20


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
@pytest.mark.parametrize("kind", [TensorType.Q4_0, TensorType.Q4_K], ids=lambda kind: kind.name)
def test_a_value_that_a_type_cannot_hold_is_an_error(kind, value):
    values = np.ones((3, 256), np.float32)
    values[2, 100] = value
    with pytest.raises(OptionError, match=f"matrix.*{kind.name} cannot hold"):
        rounded(values, kind)


def test_the_result_depends_neither_on_threads_nor_on_how_the_values_were_stored():
    values = np.random.default_rng(0).integers(-100, 100, (1100, 512)).astype(np.float32)
    expected = ROUNDER.round(Tensor.from_array("", values), TensorType.Q4_K).data
    for stored in (TensorType.F16, TensorType.BF16):
        found = Rounder(Options(threads=3)).round(Tensor.from_array("", values, stored), TensorType.Q4_K).data
        assert np.array_equal(found, expected)
