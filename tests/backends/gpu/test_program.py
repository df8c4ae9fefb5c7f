"""What a step costs the host, the cache's own calls, and the choice of an adapter."""

from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from ovenbird import OptionError
from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.gpu import adapters
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.errors import DeviceError
from ovenbird.base.options import Options
from ovenbird.models import build_model
from tests.backends.gpu.test_ops import slow
from tests.backends.op_cases import CASES, attention, values
from tests.models.running import edited, tiny


@pytest.fixture
def calls(device, monkeypatch):
    """Counts each kind of request to the GPU process, and the dispatches in them."""
    counts = Counter()
    lengths = {}
    call = device.process.call

    def counting(method, *arguments):
        counts[method] += 1
        if method == "sequence":
            lengths[arguments[0]] = len(arguments[1])
        if method == "submit":
            counts["dispatches"] += lengths.get(arguments[1], 0)
        return call(method, *arguments)

    monkeypatch.setattr(device.process, "call", counting)
    return counts


def program_of(graph, device, **options):
    return closing(compile_graph(graph, Options(device=device, cache_memory=8 << 20, **options), 512))


def calls_in_a_step(file, gpu, calls, start, tokens=1):
    with program_of(build_model(file).graph, gpu) as program:
        for first in range(start, start + 3 * tokens, tokens):  # the first sets things up, and the second is planned
            calls.clear()
            span = Span([5] * tokens, first, lone_tables(program.cache.layout, start + 3 * tokens))
            program.run(Batch([span]), outputs=["logits"])
        return calls.copy()


@pytest.mark.parametrize(("start", "per_layer"), [(20, 8), (300, 9)], ids=["short", "split"])
def test_decode_is_one_submission_of_few_dispatches_and_makes_nothing(start, per_layer, gpu, calls):
    two = tiny("llama")
    one = edited(two, {"block_count": 1}, {name: None for name in two.tensors if name.startswith("blk.1.")})
    fewer, more = (calls_in_a_step(file, gpu, calls, start) for file in (one, two))
    assert more.pop("dispatches") - fewer["dispatches"] == per_layer
    assert more == {"submit": 1}


@slow
@pytest.mark.parametrize(("model", "most"), [("qwen35", 45), ("qwen35moe", 58), ("gemma4", 86)])
def test_small_kernels_are_merged(model, most, gpu, calls):
    """These are all the dispatches of a step, for four, four and six layers."""
    counts = calls_in_a_step(tiny(model), gpu, calls, 20)
    assert counts.pop("dispatches") <= most
    assert counts == {"submit": 1}


@slow
def test_much_work_is_cut_into_several_submissions(gpu, calls, monkeypatch):
    assert calls_in_a_step(tiny("llama"), gpu, calls, 0, 40)["submit"] == 1
    monkeypatch.setattr("ovenbird.backends.gpu.plan._MAX_WORK", 200_000)
    assert calls_in_a_step(tiny("llama"), gpu, calls, 0, 40)["submit"] > 2


def test_rows_of_the_cache_survive_a_partial_write_a_copy_and_growth(gpu):
    with program_of(g.Graph(CASES["latent_attention"]() | {"odd": odd_attention()}), gpu) as program:
        cache = program.cache
        arrays = {name: values(70, *shape).astype(np.float16) for name, shape in cache.layout.groups[0].arrays.items()}
        cache.write(0, [3, 1, 2], 0, {name: array[:41] for name, array in arrays.items()})
        cache.write(0, [3, 1, 2], 41, {name: array[41:] for name, array in arrays.items()})
        cache.copy(0, 1, 30)
        for name, array in cache.read(0, [3, 30, 2], 5, 70).items():
            np.testing.assert_array_equal(array, arrays[name][5:])


@slow
def test_a_quantised_cache_has_the_rows_of_cpus_and_takes_them_back_unchanged(gpu):
    graph = g.Graph(attention(2, 2, 150, 41))
    found = []
    for device in ("cpu", gpu):
        with program_of(graph, device, cache_type="q8_0") as program:
            program.run(Batch([Span(list(range(70)), 0, [[3, 1, 2]])]))
            found.append(program.cache.read(0, [3, 1, 2], 0, 70))
            program.cache.write(0, [4, 5, 6], 0, found[-1])
            found.append(program.cache.read(0, [4, 5, 6], 0, 70))
    for arrays in found[1:]:
        np.testing.assert_equal(arrays, found[0])


def odd_attention():
    x = g.input("x", (g.Axis.TOKENS, 2, 6))
    return g.attention(x, x, x, scale=1.0, key="odd", causal=True)


def test_gpu_alone_never_means_a_software_adapter(monkeypatch):
    software = adapters.Adapter("llvmpipe", "software", "Vulkan")
    real = adapters.Adapter("Radeon", "integrated", "Vulkan")
    monkeypatch.setattr(adapters, "adapters", lambda: (software,))
    assert adapters.find_adapter("gpu:LLVM") is software
    assert list(adapters.list_devices()) == ["gpu:llvmpipe on Vulkan"]
    with pytest.raises(DeviceError, match=r"there is no GPU.*'gpu:llvmpipe on Vulkan'"):
        adapters.find_adapter("gpu")
    monkeypatch.setattr(adapters, "adapters", lambda: (real, software))
    assert adapters.find_adapter("gpu") is real
    with pytest.raises(DeviceError, match="no GPU's name contains 'geforce'"):
        adapters.find_adapter("gpu:GeForce")


@pytest.mark.parametrize("options", [{"offload_layers": 1}, {"cpu_experts": True}])
def test_a_split_needs_a_device(options):
    with pytest.raises(OptionError, match="device='gpu'"):
        Options(**options)
