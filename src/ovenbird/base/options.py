"""The options that decide how a model is loaded, compiled and run. Each is declared here alone."""

# ruff: noqa: RUF009 (`declare` makes a field)

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs

from ovenbird.base.declaration import PATH, Domain, declarations, declare, instance, one_of, whole
from ovenbird.base.errors import OptionError

MODES = ("dynamic", "static", "stateful")
CACHE_TYPES = ("f16", "q8_0")
REQUANTIZE_SCHEMES = ("q4_128", "q4_row", "q8_row")
MAX_THREADS = 256
MAX_CONTEXT = 1 << 24
_SWITCH = Domain(bool, "True or False", bool)
_OPENVINO_ONLY = ("mode", "requantize", "device_properties")


@dataclass(frozen=True, kw_only=True)
class Options:
    """An engine's options: how its model is loaded, compiled and run. `None` means "choose for me"."""

    device: str = declare(
        "cpu",
        instance("a name such as 'cpu' or 'openvino:GPU'", str),
        "Where the model runs: cpu, gpu, gpu:NAME, reference (plain NumPy), openvino, or openvino:NAME.",
    )
    context_length: int | None = declare(
        None,
        whole(1, MAX_CONTEXT),
        "The most tokens in a session, prompt and reply together.",
        unset="the trained length",
    )
    cache_memory: int | None = declare(
        None,
        whole(1, 1 << 50),
        "The most bytes for all sessions' caches, taken as they are used.",
        unset="half of the memory that the weights leave",
        neutral=True,
    )
    cache_type: str = declare(
        "f16",
        one_of(*CACHE_TYPES),
        "Keep keys and values as f16 or, on cpu and gpu, as the smaller and inexact q8_0.",
    )
    precision: str = declare(
        "f32",
        one_of("f32", "bf16"),
        "With bf16, a processor that has bfloat16 may round activations to it, which is faster and less exact.",
    )
    chunk_size: int | None = declare(
        None, whole(1, 8192), "The most tokens in one step.", unset="512, or an encoder's context", neutral=True
    )
    mmproj: str | os.PathLike[str] | None = declare(
        None,
        PATH,
        "The GGUF file with the model's vision and audio towers.",
        unset="the one that was published with the model",
    )
    image_tokens: int | None = declare(
        None,
        whole(1, 16384),
        "The most tokens for one picture. Fewer are faster, and see less.",
        unset="the model's own",
    )
    threads: int | None = declare(
        None,
        whole(1, MAX_THREADS),
        "How many threads compute.",
        unset="the physical cores that the process may use",
        neutral=True,
    )
    cache_dir: str | os.PathLike[str] | None = declare(
        None,
        PATH,
        "Where compiled code and converted models are kept.",
        unset="OVENBIRD_CACHE_DIR, or the user's cache folder",
        neutral=True,
    )
    disk_cache: int = declare(
        0,
        whole(0, 1 << 50),
        "The most bytes of computed prefixes to keep under cache_dir, encrypted; 0 is off.",
        neutral=True,
    )
    quantize: str | None = declare(
        None,
        instance("the name of a type, such as 'q8_0'", str),
        "For a checkpoint: convert its weights to this type, such as q8_0 or q4_0.",
        unset="the weights as they are",
    )
    map_weights: bool | None = declare(
        None,
        _SWITCH,
        "On cpu: keep packed weights under cache_dir and map them, so that processes share them.",
        unset="only if they do not fit in memory",
        neutral=True,
    )
    mode: str | None = declare(
        None, one_of(*MODES), "OpenVINO only: dynamic, static or stateful.", unset="what suits the device"
    )
    offload_layers: int | None = declare(
        None, whole(0, 1 << 16), "On gpu or OpenVINO: this many layers run there, and the rest on cpu.", unset="all"
    )
    cpu_experts: bool = declare(False, _SWITCH, "On gpu: a mixture's experts stay on cpu, and the rest moves.")
    requantize: str | None = declare(
        None,
        one_of(*REQUANTIZE_SCHEMES),
        "OpenVINO only: recode the weights for an NPU, with some loss, as q4_128, q4_row or q8_row.",
        unset="exact weights",
    )
    device_properties: Mapping[str, Any] = declare(
        {}, instance("a mapping from names to values", Mapping), "OpenVINO only: properties for its plugin."
    )

    def __post_init__(self) -> None:
        for name, declared in OPTIONS.items():
            value = getattr(self, name)
            if value is not None or declared.default is not None:
                object.__setattr__(self, name, declared.check(value))
        for name in _OPENVINO_ONLY:
            if self.backend != "openvino" and getattr(self, name) not in (None, {}):
                message = f"{name} applies to OpenVINO devices only; leave it out or set device='openvino'"
                raise OptionError(message, field=name)
        if self.offload_layers is not None and self.backend not in ("gpu", "openvino"):
            message = "offload_layers applies to gpu and OpenVINO devices only; leave it out or set device='gpu'"
            raise OptionError(message, field="offload_layers")
        if self.cpu_experts and self.backend != "gpu":
            raise OptionError("cpu_experts applies to gpu only; leave it out or set device='gpu'", field="cpu_experts")

    @property
    def splits_graph(self) -> bool:
        """Whether part of a model is to stay on cpu."""
        return self.offload_layers is not None or self.cpu_experts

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


OPTIONS = declarations(Options)
