"""What differs between OpenVINO's plugins. No GPU or NPU has run its entry."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ovenbird.backends.openvino.api import core, ov, shared_tensor
from ovenbird.backends.openvino.support import translatable
from ovenbird.base.errors import DeviceError, OptionError
from ovenbird.base.host import reserve
from ovenbird.base.options import MODES, Options
from ovenbird.graph import Node, ops
from ovenbird.graph.passes.adjustments import ADJUSTMENTS
from ovenbird.graph.passes.convolution import CONVOLUTION
from ovenbird.graph.passes.float16 import BOUNDED_SOFTPLUS, CENTRED_NORM
from ovenbird.graph.passes.requantize import requantize
from ovenbird.graph.rewrite import Pass


@dataclass(frozen=True)
class Device:
    """An OpenVINO plugin: what it can do, and the properties and passes that it needs."""

    name: str
    mode: str = "dynamic"
    modes: tuple[str, ...] = MODES
    properties: Mapping[str, Any] = field(default_factory=dict)
    passes: tuple[Pass, ...] = (ADJUSTMENTS, CONVOLUTION)
    missing_ops: tuple[type[ops.Op], ...] = ()
    missing_extras: frozenset[str] = frozenset()  # of attention
    repacks: bool = False  # it lays matrices out anew for some lengths of step
    shifts: bool = False  # its integer kernels take no zero point with a fraction
    pages: bool = True  # it has paged attention
    half: bool = False  # it computes in float16
    fuses_norms: bool = False  # into a kernel that squares in float32 all the same
    folds: bool = False  # it compiles alike stretches of a model once, with their constants as inputs
    remote: bool = False  # it has an allocator of its own
    block_tokens: int = 32  # in a block of paged attention
    keys_transposed: bool = False  # a block of keys is [heads, size, tokens]

    def supports(self, node: Node) -> bool:
        lacks_variant = isinstance(node.op, ops.Attention) and not self.missing_extras.isdisjoint(node.op.extras)
        return translatable(node) and not isinstance(node.op, self.missing_ops) and not lacks_variant

    def own_tensor(self, shape: tuple[int, ...]) -> Any:
        """Float16 memory on the device. The host reaches it only by copying."""
        return core().get_default_context(self.name).create_tensor(ov.Type.f16, ov.Shape(shape), {})

    def common_tensor(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[Any, np.ndarray]:
        """Zeroed memory that both the device and the host read in place, as a tensor and as an array."""
        if not self.remote:
            array = reserve(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)
            return shared_tensor(array), array
        tensor = core().get_default_context(self.name).create_host_tensor(ov.Type(dtype), ov.Shape(shape))
        tensor.data[...] = 0
        return tensor, tensor.data


_FLOAT16_PASSES = (ADJUSTMENTS, CONVOLUTION, BOUNDED_SOFTPLUS, CENTRED_NORM)

PLUGINS = {
    # Left alone, the plugin keeps K/V in 8 bits, computes in bfloat16 where it can, and pins its threads to the same
    # cores as every other process does. Its generator of fused kernels crashes on a static model with an adapter.
    "CPU": Device(
        "CPU",
        properties={
            "KV_CACHE_PRECISION": "f16",
            "ENABLE_CPU_PINNING": False,
            "SNIPPETS_MODE": "DISABLE",
        },
        repacks=True,
        shifts=True,
    ),
    # The factor scales activations down around each matrix product, whose sums would overflow float16.
    "GPU": Device(
        "GPU",
        properties={"KV_CACHE_PRECISION": "f16", "ACTIVATIONS_SCALE_FACTOR": "8"},
        passes=_FLOAT16_PASSES,
        half=True,
        fuses_norms=True,
        remote=True,
        block_tokens=16,
        keys_transposed=True,
    ),
    # NPUW compiles a repeated layer once. Its bank of weights has no name, so models do not share it: a bank knows a
    # weight by its address, and gives a later model the old values where freed memory has been used again.
    # The price is that prefill and decode each hold a copy.
    "NPU": Device(
        "NPU",
        mode="static",
        modes=("static",),
        properties={
            "NPU_USE_NPUW": "YES",
            "NPU_COMPILER_TYPE": "DRIVER",  # llama.cpp reports faster prefill with it, and hangs without it
            "NPU_COMPILER_DYNAMIC_QUANTIZATION": "YES",
            "NPUW_DEVICES": "NPU",
            "NPUW_FOLD": "YES",
            "NPUW_F16IC": "NO",  # with float16 between its parts, it refuses its own float32 tensors
            "NPUW_FUNCALL_FOR_ALL": "YES",
            "NPUW_FUNCALL_ASYNC": "YES",
            "NPUW_DQ": "YES",
            "NPUW_DQ_FULL": "NO",
        },
        passes=_FLOAT16_PASSES,
        missing_ops=(ops.MulMatId, ops.HeadIds, ops.TopK, ops.Take, ops.SsmScan, ops.GatedDeltaNet),
        missing_extras=frozenset({"relative_bias"}),  # NPUW fails to fold the layers that have it
        half=True,
        folds=True,
        remote=True,
    ),
}


def list_devices() -> dict[str, str]:
    """The `device` option and the full name of each device that is present."""
    return {f"openvino:{name}": core().get_property(name, "FULL_DEVICE_NAME").strip() for name in _present()}


def describe_device(options: Options) -> Device:
    """The device as the options set it up, whether it is present or not."""
    name = options.device.partition(":")[2].upper() or "CPU"
    if (plugin := PLUGINS.get(name.partition(".")[0])) is None:
        raise _absent(options)
    if options.mode not in (None, *plugin.modes):
        raise OptionError(f"{options.device} has no mode {options.mode!r}; use {' or '.join(plugin.modes)}")
    properties = dict(plugin.properties)
    if plugin.name == "CPU":
        properties["INFERENCE_PRECISION_HINT"] = "bf16" if options.precision == "bf16" and has_bfloat16() else "f32"
        properties["INFERENCE_NUM_THREADS"] = options.thread_count
        if options.threads:  # or the plugin takes no more threads than there are physical cores
            properties["ENABLE_HYPER_THREADING"] = True
        plugin = replace(plugin, pages=platform.machine().lower() in ("x86_64", "amd64"))  # on Arm it needs SVE
    if plugin.name == "NPU" and options.device_properties.get("NPUW_DEVICES") == "CPU":  # a rehearsal without one
        plugin = replace(plugin, remote=False)
    lossy = (requantize(options.requantize),) if options.requantize else ()
    return replace(
        plugin,
        name=name,
        mode=options.mode or plugin.mode,
        properties=properties | dict(options.device_properties),
        passes=plugin.passes + lossy,
    )


def find_device(options: Options) -> Device:
    device = describe_device(options)
    is_here = not device.remote and "." not in device.name
    # Listing the devices starts every plugin, which takes a second where there is a GPU.
    if not (is_here or any(device.name in (name, name.partition(".")[0]) for name in _present())):
        raise _absent(options)
    return device


def has_bfloat16() -> bool:
    """Other processors with AVX-512 accept the hint too, but then cannot compile paged attention."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _present() -> list[str]:
    return [name for name in core().available_devices if name.partition(".")[0] in PLUGINS]


def _absent(options: Options) -> DeviceError:
    present = ", ".join(["cpu", "reference", *(f"openvino:{name}" for name in _present())])
    return DeviceError(f"there is no device {options.device!r} here; those present are {present}")
