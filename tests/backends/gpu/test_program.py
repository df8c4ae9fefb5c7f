"""What a step costs the host, the cache's own calls, and what happens when a device fails."""

from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import wgpu

from ovenbird import DeviceError, OptionError, run_graph
from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.gpu import device as devices
from ovenbird.backends.gpu.kernels import rows
from ovenbird.backends.gpu.wgsl import reductions
from ovenbird.backends.gpu.wgsl.shader import Shader
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.options import Options
from ovenbird.models import build_model
from tests.backends.gpu.test_ops import slow
from tests.backends.op_cases import CASES, constant, values
from tests.engines import prompt, started, tiny_engine
from tests.models.running import edited, tiny

NORM = {"y": g.rms_norm(constant(3, 100), 1e-5)}


@pytest.fixture
def calls(device, monkeypatch):
    """Counts dispatches, and the calls of some of wgpu's methods."""
    counts = Counter()

    def count(owner, name):
        original = getattr(owner, name)

        def counting(*arguments, **options):
            counts[name] += 1
            return original(*arguments, **options)

        monkeypatch.setattr(owner, name, counting)

    def commands(dispatches=(), record=device.commands):
        counts["dispatches"] += len(dispatches)
        return record(dispatches)

    monkeypatch.setattr(device, "commands", commands)
    count(type(device.handle.queue), "submit")
    count(type(device.handle), "_create_buffer")  # which wgpu's own helpers call too
    count(type(device.handle), "create_bind_group")
    return counts


@pytest.fixture
def fresh_devices():
    """For a test that spoils the open device."""
    devices.open_device.cache_clear()
    yield
    devices.open_device.cache_clear()


def program_of(graph, device, context=512):
    return closing(compile_graph(graph, Options(device=device, cache_memory=8 << 20), context))


def calls_in_a_step(file, gpu, calls, start, tokens=1):
    with program_of(build_model(file).graph, gpu) as program:
        for first in (start, start + tokens):
            calls.clear()
            span = Span([5] * tokens, first, lone_tables(program.cache.layout, start + 2 * tokens))
            program.run(Batch([span]), outputs=["logits"])
    return calls.copy()


@pytest.mark.parametrize(("start", "per_layer"), [(20, 9), (300, 10)], ids=["short", "split"])
def test_decode_is_one_submission_of_few_dispatches_and_makes_nothing(start, per_layer, gpu, calls):
    two = tiny("llama")
    one = edited(two, {"block_count": 1}, {name: None for name in two.tensors if name.startswith("blk.1.")})
    fewer, more = (calls_in_a_step(file, gpu, calls, start) for file in (one, two))
    assert more.pop("dispatches") - fewer["dispatches"] == per_layer
    assert more == {"submit": 1}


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


def odd_attention():
    x = g.input("x", (g.Axis.TOKENS, 2, 6))
    return g.attention(x, x, x, scale=1.0, key="odd", causal=True)


def test_gpu_alone_never_means_a_software_adapter(monkeypatch):
    software = devices.Adapter("llvmpipe", "software", "Vulkan", "", None)
    real = devices.Adapter("Radeon", "integrated", "Vulkan", "", None)
    monkeypatch.setattr(devices, "adapters", lambda: (software,))
    assert devices.find_adapter("gpu:LLVM") is software
    assert list(devices.list_devices()) == ["gpu:llvmpipe on Vulkan"]
    with pytest.raises(DeviceError, match=r"there is no GPU.*'gpu:llvmpipe on Vulkan'"):
        devices.find_adapter("gpu")
    monkeypatch.setattr(devices, "adapters", lambda: (real, software))
    assert devices.find_adapter("gpu") is real
    with pytest.raises(DeviceError, match="no GPU's name contains 'geforce'"):
        devices.find_adapter("gpu:GeForce")


@pytest.mark.parametrize("options", [{"offload_layers": 1}, {"cpu_experts": True}])
def test_a_split_needs_a_device(options):
    with pytest.raises(OptionError, match="device='gpu'"):
        Options(**options)


@slow
def test_wrong_kernels_are_refused(gpu, fresh_devices, monkeypatch, tmp_path):
    monkeypatch.setattr(rows, "SUM", reductions.MAXIMUM)
    with pytest.raises(DeviceError, match="computes norms and attention wrongly"):
        run_graph(NORM, device=gpu, cache_dir=tmp_path)


@slow
def test_wrong_subgroups_give_way_to_workgroup_memory(gpu, fresh_devices, monkeypatch, tmp_path, caplog):
    if not devices.find_adapter(gpu).has_subgroups:
        pytest.skip("this adapter has no subgroups")
    monkeypatch.setattr(rows, "SUM", reductions.SUM._replace(subgroup_function="subgroupMax"))
    actual = run_graph(NORM, device=gpu, cache_dir=tmp_path)["y"]
    np.testing.assert_allclose(actual, run_graph(NORM, device="reference")["y"], rtol=1e-5)
    assert "trying plainer kernels" in caplog.text


def test_a_tensor_beyond_a_binding_is_refused_with_advice(gpu, device):
    x = g.input("x", (g.Axis.TOKENS, device.binding_bytes // 1024))
    with pytest.raises(DeviceError, match="lower chunk_size"), program_of(g.Graph({"y": g.scale(x, 2.0)}), gpu):
        pass


@slow
def test_a_session_goes_on_after_its_cache_could_not_grow(gpu, device, monkeypatch):
    def refuse(**options):
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")

    with tiny_engine(device=gpu) as engine:
        session = started(engine, prompt(200))
        with monkeypatch.context() as patch, pytest.raises(DeviceError, match="out of memory"):
            patch.setattr(device.handle, "create_buffer", refuse)
            session.predict()
        reply = session.predict()
    with tiny_engine(device=gpu) as engine:
        assert reply.tokens == started(engine, prompt(200)).predict().tokens


@slow
def test_a_lost_device_loses_no_tokens_and_can_be_opened_again(gpu, fresh_devices, device):
    with tiny_engine(device=gpu) as engine:
        session = started(engine, prompt(5))
        reply = session.predict()
        device.handle.destroy()
        with pytest.raises(DeviceError, match="open the model again"):
            session.predict()
        assert session.tokens == prompt(5) + reply.tokens
    with tiny_engine(device=gpu) as engine:
        assert started(engine, prompt(5)).predict().tokens == reply.tokens


def test_an_invalid_dispatch_is_an_error(fresh_devices, device):
    shader = Shader(1, subgroups=False)
    pipeline = device.compile(shader)
    too_wide = devices.Dispatch(pipeline.handle, device.bind(pipeline, []), (2**31, 1))
    with pytest.raises(DeviceError, match="failed"), device.errors():
        device.submit(device.commands([too_wide]))


def test_a_forked_process_is_refused_before_it_can_hang(device):
    with pytest.raises(DeviceError, match="forked"):
        devices.Device(replace(device.adapter, process=0), subgroups=False)
