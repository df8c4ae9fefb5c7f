"""No GPU or NPU is at hand, so the CPU plugin stands in for them, with their passes, layouts and missing ops."""

import logging
import platform
from dataclasses import replace

import numpy as np
import pytest

from ovenbird import DeviceError, OptionError, run_graph
from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout, HostCache
from ovenbird.backends.openvino import paged
from ovenbird.backends.openvino.api import core, ov
from ovenbird.backends.openvino.devices import PLUGINS, Device, describe_device, list_devices
from ovenbird.backends.openvino.pools import DevicePools
from ovenbird.backends.openvino.ports import Form, Keeping
from ovenbird.backends.openvino.translate import translate
from ovenbird.backends.openvino.weights import Weights
from ovenbird.backends.standalone import lone_tables
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import Options
from ovenbird.graph.rewrite import rewrite
from tests.backends.openvino.programs import feed, graph_of, kernels, plugin_models, process_limited_to, program_of
from tests.support import expected_logits, relative_error


@pytest.fixture
def host_memory_as_the_devices(monkeypatch):
    """Like a device's, it starts with whatever was there."""
    monkeypatch.setattr(Device, "own_tensor", lambda _, shape: ov.Tensor(np.full(shape, np.nan, np.float16)))


def pose_as(monkeypatch, name, *traits):
    monkeypatch.setitem(PLUGINS, "CPU", replace(PLUGINS["CPU"], **{t: getattr(PLUGINS[name], t) for t in traits}))


@pytest.mark.parametrize("device", ["openvino:GPU.9", "openvino:TPU", "openvino:CPU.x"])
def test_a_missing_device_is_an_error_that_lists_those_present(device):
    assert "openvino:CPU" in list_devices()
    with pytest.raises(DeviceError, match=f"no device '{device}'.*cpu, reference, openvino:CPU"):
        program_of(graph_of("llama"), device=device)


def test_the_npu_is_static_only():
    assert describe_device(Options(device="openvino:npu")).mode == "static"
    with pytest.raises(OptionError, match="no mode 'stateful'; use static"):
        describe_device(Options(device="openvino:NPU", mode="stateful"))


def test_properties_reach_the_plugin_and_bad_ones_are_named():
    (model,) = plugin_models(program_of(graph_of("llama"), device_properties={"DYNAMIC_QUANTIZATION_GROUP_SIZE": "64"}))
    assert (model.get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE"), model.get_property("INFERENCE_NUM_THREADS")) == (
        64,
        1,
    )
    with pytest.raises(DeviceError, match="NO_SUCH_THING"):
        program_of(graph_of("llama"), device_properties={"NO_SUCH_THING": "1"})
    with pytest.raises(OptionError, match="device_properties"):
        program_of(graph_of("llama"), device_properties={"KV_CACHE_PRECISION": "u8"})


@pytest.mark.parametrize("model", ["qwen35moe", "gpt2"])
def test_the_npus_setup_sends_the_ops_that_it_lacks_to_cpu(model, monkeypatch, caplog):
    pose_as(monkeypatch, "NPU", "mode", "passes", "missing_ops", "half")
    tokens, expected = expected_logits(model)
    with caplog.at_level(logging.INFO, "ovenbird"):
        program = program_of(graph_of(model), chunk_size=16)
    rows = [program.run(Batch([Span(tokens[a:b], a, [[1]] * len(program.cache.layout.groups))]))["logits"].copy()
            for a, b in [(0, 16), (16, 21), (21, 22)]]  # fmt: skip
    assert relative_error(np.concatenate(rows), expected[[15, 20, 21]]) < 0.005
    on_cpu = " ".join(message for message in caplog.messages if message.startswith("cpu runs"))
    assert ("mul_mat_id" in on_cpu and "gated_delta_net" in on_cpu) == (model == "qwen35moe")


@pytest.mark.parametrize(("scheme", "kind"), [("q4_128", "i4"), ("q4_row", "i4"), ("q8_row", "i8")])
def test_requantised_weights_are_logged_and_reach_the_plugin_in_wide_groups(scheme, kind, caplog):
    values = np.random.default_rng(0).standard_normal((24, 256))
    graph = g.Graph({"y": g.mul_mat(g.constant(values, "f16"), g.input("x", (g.Axis.TOKENS, 256)))})
    program = program_of(graph, requantize=scheme)
    assert scheme in caplog.text and "loses accuracy" in caplog.text
    assert [types[1] for name, types in kernels(program) if name == "FullyConnected"] == [kind]
    rounded = rewrite(graph, describe_device(Options(device="openvino", requantize=scheme)).passes)
    model = translate(
        rounded,
        Form(Keeping.FED),
        PLUGINS["NPU"],
        weights := Weights(rounded, DiskCache(Options().cache_folder), keep=False),
    )
    scales = [op for op in model.get_ops() if op.get_type_name() == "Constant" and op.get_element_type() == ov.Type.f32]
    assert weights and [np.prod(list(op.shape)) for op in scales] == [48 if scheme == "q4_128" else 24]
    x = {"x": values[:3].astype(np.float32)}
    expected = run_graph(rounded, x, device="reference")["y"]
    assert relative_error(program.run(Batch([Span([0] * 3, 0, [])]), x)["y"], expected) < 0.01


@pytest.mark.parametrize(("plugin", "fits"), [("NPU", True), ("CPU", False)])
def test_no_value_inside_a_float16_devices_model_overflows(plugin, fits):
    x = g.input("x", (3, 64))
    outputs = {"rms": g.rms_norm(x, 1e-6), "norm": g.norm(x, 1e-5), "softplus": g.unary("softplus", x)}
    inputs = {"x": (np.random.default_rng(0).uniform(-0.5, 1, (3, 64)) * [[30000], [1], [0.01]]).astype(np.float32)}
    graph = rewrite(g.Graph(outputs), PLUGINS[plugin].passes)
    model = translate(
        graph, Form(Keeping.FED), PLUGINS[plugin], Weights(graph, DiskCache(Options().cache_folder), keep=False)
    )
    model.add_outputs([op.output(0) for op in model.get_ops() if op.inputs() and op.get_type_name() != "Result"])
    results = list(core().compile_model(model, "CPU", dict(PLUGINS["CPU"].properties))(inputs["x"]).values())
    assert (max(np.abs(result).max() for result in results) < np.finfo(np.float16).max) == fits
    for actual, expected in zip(results, run_graph(outputs, inputs, device="reference").values(), strict=False):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_pools_in_a_devices_memory_grow_and_keep_their_rows(monkeypatch, host_memory_as_the_devices):
    pose_as(monkeypatch, "GPU", "remote", "passes", "half")
    tokens, expected = expected_logits("llama")
    program = program_of(graph_of("llama"))
    feed(program, tokens[:40], tables=[[1, 2]])
    program.cache.copy(0, 2, 9)
    program.cache.write(0, [30], 0, program.cache.read(0, [1], 0, 32))
    assert relative_error(feed(program, tokens[40:], 40, [[30, 9, 70]]), expected[40:]) < 0.002


def test_the_gpus_layout_has_two_blocks_to_a_page_and_transposed_keys(host_memory_as_the_devices):
    layout = CacheLayout.plan([g.ops.KVSlot("a", 2, 8, 4)], context=128, chunk=64, memory=1 << 20)
    pools, host, random = DevicePools(layout, PLUGINS["GPU"]), HostCache(layout), np.random.default_rng(0)
    for start, count in (0, 50), (37, 5):
        rows = {
            name: random.random((count, *shape)).astype(np.float16) for name, shape in layout.groups[0].arrays.items()
        }
        for cache in pools, host:
            cache.write(0, [3, 1], start, rows)
    expected = host.read(0, [3, 1], 0, 50)
    assert all((rows == expected[name]).all() for name, rows in pools.read(0, [3, 1], 0, 50).items())
    batch = Batch([Span([0] * 40, 0, [[3, 1]]), Span([0], 0, [[2]])])
    assert paged.tables(batch, layout, PLUGINS["GPU"])["blocks.all"].tolist() == [6, 7, 2, 4]
    tensors = pools.tensors_for(batch)
    assert (tensors["pool.a.keys"].data[7, :, :, 5] == expected["a.keys"][21]).all()
    assert (tensors["pool.a.values"].data[7, :, 5] == expected["a.values"][21]).all()


def test_a_gpus_norms_are_spelt_as_the_plugins_fused_kernel(monkeypatch):
    pose_as(monkeypatch, "GPU", "passes", "half", "fuses_norms")
    assert "RMS" in dict(kernels(program_of(graph_of("gemma3"))))


def test_attention_is_not_paged_on_arm(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    program = program_of(graph_of("llama"))
    tokens, expected = expected_logits("llama")
    assert relative_error(feed(program, tokens), expected) < 0.002
    assert "PagedAttention" not in dict(kernels(program))


def logits_in(precision):
    return feed(program_of(graph_of("llama"), precision=precision), expected_logits("llama")[0])


def test_bfloat16_changes_nothing_on_a_processor_without_it():
    with process_limited_to("AVX512_CORE_VNNI") as process:
        np.testing.assert_array_equal(*process.map(logits_in, ("f32", "bf16")))


def test_in_bfloat16_attention_is_paged_and_the_cache_is_still_float16_outside():
    """On a processor without bfloat16, the plugin computes in float32."""
    tokens, expected = expected_logits("llama")
    usual, chosen = (program_of(graph_of("llama"), precision=kind) for kind in ("f32", "bf16"))
    assert relative_error(feed(chosen, tokens), expected) < 0.03
    assert "PagedAttention" in dict(kernels(chosen))
    feed(usual, tokens)
    (table,) = lone_tables(usual.cache.layout, len(tokens))
    rows = usual.cache.read(0, table, 0, len(tokens))
    for name, actual in chosen.cache.read(0, table, 0, len(tokens)).items():
        assert actual.dtype == np.float16
        assert relative_error(actual.astype(np.float32), rows[name].astype(np.float32)) < 0.03
    chosen.cache.write(0, table, 0, {name: np.zeros_like(array) for name, array in rows.items()})
    chosen.cache.write(0, table, 0, rows)
    last = len(tokens) - 1
    assert relative_error(feed(chosen, tokens[last:], last), expected[last:]) < 0.03
