"""The GPUs of this machine, and which one a `device` option means."""

import json
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from ovenbird.backends.gpu.process import GpuProcess
from ovenbird.base.code import code_digest
from ovenbird.base.errors import DeviceError

MAX_BINDINGS = 16  # for one kernel

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "unknown", "CPU": "software"}
_APIS = ("Metal", "Vulkan", "D3D12")  # best first, for a card that has several
_LEAST_LIMITS = {
    "max-storage-buffers-per-shader-stage": MAX_BINDINGS,
    "max-compute-workgroup-storage-size": 32768,
    "max-compute-invocations-per-workgroup": 256,
}
_MAX_BINDING_BYTES = 1 << 30


@dataclass(frozen=True)
class Adapter:
    """A GPU, or a driver that imitates one, as one graphics API offers it.

    `binding_bytes` is the most that a kernel can see of one buffer.
    """

    name: str
    kind: str
    api: str
    driver: str = ""
    wgpu_version: str = ""
    features: frozenset[str] = frozenset()
    binding_bytes: int = 0

    @property
    def label(self) -> str:
        return f"{self.name} on {self.api}"

    @property
    def identity(self) -> object:
        """All that decides what the kernels compute on it."""
        code = code_digest("ovenbird.backends.gpu", "ovenbird.backends.shared")
        return self.label, self.driver, self.wgpu_version, code


@cache
def adapters() -> tuple[Adapter, ...]:
    """Those that can run the kernels, best first."""
    if not find_spec("wgpu"):
        raise DeviceError("device='gpu' needs wgpu, which has wheels for x86-64 and 64-bit Arm", field="device")
    found = []
    for info in json.loads(GpuProcess("the search for GPUs").call("describe_adapters").tobytes()):
        limits = info["limits"]
        if info["backend_type"] in _APIS and all(limits[name] >= least for name, least in _LEAST_LIMITS.items()):
            adapter = Adapter(
                name=info["device"],
                kind=_KINDS.get(info["adapter_type"], "unknown"),
                api=info["backend_type"],
                driver=info["description"],
                wgpu_version=info["wgpu"],
                features=frozenset(info["features"]),
                binding_bytes=min(
                    limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], _MAX_BINDING_BYTES
                ),
            )
            found.append(adapter)
    return tuple(sorted(found, key=lambda each: (list(_KINDS.values()).index(each.kind), _APIS.index(each.api))))


def find_adapter(device: str) -> Adapter:
    """For "gpu" the best real GPU, and for "gpu:TEXT" the best adapter whose label contains the text."""
    text = device.partition(":")[2].casefold()
    for adapter in adapters():
        if text in adapter.label.casefold() if text else adapter.kind != "software":
            return adapter
    present = ", ".join(repr(f"gpu:{adapter.label}") for adapter in adapters())
    advice = f"use device='cpu', or one of {present}" if present else "install its driver, or use device='cpu'"
    subject = f"no GPU's name contains {text!r}" if text else "there is no GPU with Metal, Vulkan or Direct3D 12"
    raise DeviceError(f"{subject}; {advice}", field="device")


def list_devices() -> dict[str, str]:
    """The values that `device` can take, each with a description."""
    found = {f"gpu:{each.label}": f"{each.kind} adapter; {each.driver}".rstrip("; ") for each in adapters()}
    best = next((each for each in adapters() if each.kind != "software"), None)
    return {"gpu": best.label, **found} if best else found
