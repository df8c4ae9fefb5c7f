"""What happens when a kernel is wrong, memory runs out, or a device is lost."""

import os
import signal
import sys

import numpy as np
import pytest

from ovenbird import DeviceError, run_graph
from ovenbird import graph as g
from ovenbird.backends.gpu import device as devices
from ovenbird.backends.gpu.adapters import find_adapter
from ovenbird.backends.gpu.device import Dispatch, Region, Submission
from ovenbird.backends.gpu.kernels import rows
from ovenbird.backends.gpu.wgsl import reductions
from ovenbird.backends.gpu.wgsl.shader import SUBGROUPS, Shader
from tests.backends.gpu.test_ops import slow
from tests.backends.gpu.test_program import program_of
from tests.backends.op_cases import constant
from tests.engines import prompt, started, tiny_engine

NORM = {"y": g.rms_norm(constant(3, 100), 1e-5)}

# The GPU process runs this as it starts. A submission to a destroyed device makes wgpu's library abort.
FAULTS = """
from pathlib import Path
import wgpu
from wgpu.backends.wgpu_native import GPUDevice, GPUQueue

def submit(self, commands, original=GPUQueue.submit):
    if Path(__file__).with_name("lost").exists():
        self._device.destroy()
    original(self, commands)

def create_buffer(self, original=GPUDevice.create_buffer, **options):
    if Path(__file__).with_name("full").exists():
        raise wgpu.GPUOutOfMemoryError("Not enough memory left.")
    return original(self, **options)

GPUQueue.submit = submit
GPUDevice.create_buffer = create_buffer
"""


@pytest.fixture
def fresh_devices(gpu, monkeypatch):
    """For a test that spoils the open device."""
    monkeypatch.setattr(devices, "_open", {})


@pytest.fixture
def faults(fresh_devices, tmp_path, monkeypatch):
    """A folder. While it has a file named "lost" or "full", so is the device."""
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@slow
def test_wrong_kernels_are_refused(gpu, fresh_devices, monkeypatch, tmp_path):
    monkeypatch.setattr(rows, "SUM", reductions.MAXIMUM)
    with pytest.raises(DeviceError, match="computes norms and attention wrongly"):
        run_graph(NORM, device=gpu, cache_dir=tmp_path)


@slow
def test_wrong_subgroups_give_way_to_workgroup_memory(gpu, fresh_devices, monkeypatch, tmp_path, caplog):
    if SUBGROUPS not in find_adapter(gpu).features:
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
def test_a_session_goes_on_after_its_cache_could_not_grow(gpu, faults):
    with tiny_engine(device=gpu) as engine:
        session = started(engine, prompt(200))
        (faults / "full").touch()
        with pytest.raises(DeviceError, match="out of memory"):
            session.predict()
        (faults / "full").unlink()
        reply = session.predict()
    with tiny_engine(device=gpu) as engine:
        assert reply.tokens == started(engine, prompt(200)).predict().tokens


@slow
def test_a_device_that_is_lost_in_a_submission_loses_no_tokens_and_can_be_opened_again(gpu, faults):
    with tiny_engine(device=gpu) as engine:
        session = started(engine, prompt(5))
        reply = session.predict()
        (faults / "lost").touch()
        for _ in range(2):
            with pytest.raises(DeviceError, match=r"device is lost.*open the model again"):
                session.predict()
        assert session.tokens == prompt(5) + reply.tokens
    (faults / "lost").unlink()
    with tiny_engine(device=gpu) as engine:
        assert started(engine, prompt(5)).predict().tokens == reply.tokens


def test_an_invalid_dispatch_is_an_error(fresh_devices, device):
    bound = device.bind(device.compile(Shader(1, device.features)), [])
    with pytest.raises(DeviceError, match="failed"):
        device.run(Submission(dispatches=device.sequence([Dispatch(bound, 2**40)])))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no alarm signal")
def test_an_interrupt_leaves_the_device_usable(device):
    def interrupt(*_):
        raise KeyboardInterrupt

    values = np.arange(1 << 20, dtype=np.int32)
    buffer = device.allocate(values.nbytes)
    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            while True:
                device.write(values, buffer)
    finally:
        signal.signal(signal.SIGALRM, before)
    np.testing.assert_array_equal(device.run(Submission(reads=[Region(buffer, 0, buffer.size)])).view(np.int32), values)


def test_a_forked_process_is_refused_the_open_device(device, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        with pytest.raises(DeviceError, match="forked"):
            device.allocate(4)
        assert not device.process.is_sound
    assert device.process.is_sound
