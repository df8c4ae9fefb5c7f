"""The options that decide how a model is loaded, compiled and run."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

from ovenbird.base.errors import OptionError

MODES = ("dynamic", "static", "stateful")
CACHE_TYPES = ("f16", "q8_0")
REQUANTIZE_SCHEMES = ("q4_128", "q4_row", "q8_row")
MAX_THREADS = 256
_RANGES = {
    "offload_layers": (0, 1 << 16),
    "context_length": (1, 1 << 24),
    "cache_memory": (1, 1 << 50),
    "threads": (1, MAX_THREADS),
    "chunk_size": (1, 8192),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """`None` means "choose for me". docs/python.md says what each one does."""

    device: str = "cpu"
    mode: str | None = None
    offload_layers: int | None = None
    context_length: int | None = None
    cache_memory: int | None = None
    cache_type: str = "f16"
    chunk_size: int | None = None
    threads: int | None = None
    cache_dir: str | os.PathLike[str] | None = None
    quantize: str | None = None
    requantize: str | None = None
    map_weights: bool | None = None
    device_properties: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not low <= value <= high):
                raise OptionError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
        if not isinstance(self.device, str):
            raise OptionError(f"device must be a name such as 'cpu' or 'openvino:GPU', not {self.device!r}")
        if self.mode is not None and self.mode not in MODES:
            raise OptionError(f"mode must be one of {', '.join(MODES)}, not {self.mode!r}")
        if self.cache_type not in CACHE_TYPES:
            raise OptionError(f"cache_type must be one of {', '.join(CACHE_TYPES)}, not {self.cache_type!r}")
        if self.requantize not in (None, *REQUANTIZE_SCHEMES):
            raise OptionError(f"requantize must be one of {', '.join(REQUANTIZE_SCHEMES)}, not {self.requantize!r}")
        if not isinstance(self.device_properties, Mapping):
            raise OptionError(f"device_properties must map names to values, not be {self.device_properties!r}")
        for name in ("mode", "offload_layers", "requantize", "device_properties"):
            if self.backend != "openvino" and getattr(self, name) not in (None, {}):
                raise OptionError(f"{name} applies to OpenVINO devices only; leave it out or set device='openvino'")

    @property
    def backend(self) -> str:
        return self.device.partition(":")[0]

    @property
    def cache_folder(self) -> Path:
        chosen = self.cache_dir or os.environ.get("OVENBIRD_CACHE_DIR")
        return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("ovenbird")

    @property
    def thread_count(self) -> int:
        from ovenbird.base.host import usable_cores

        return self.threads or min(usable_cores(), MAX_THREADS)
