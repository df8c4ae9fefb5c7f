"""What a server serves, and to whom."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovenbird.base.options import Options

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_STEPS = (
    f"`ovenbird pull {SMALL_MODEL}` fetches a small one, `ovenbird pull llama3.2` one of Ollama's, "
    "and `ovenbird search WORDS` finds more"
)
KEEP_ALIVE_SECONDS = 300.0
DISK_CACHE_BYTES = 10 << 30

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_CENTURY = 3e9
_NUMBER = r"\d{1,18}(?:\.\d{1,18})?"
_TERM = re.compile(rf"({_NUMBER})({'|'.join(_UNIT_SECONDS)})")
_DURATION = re.compile(rf"[-+]?(?:{_TERM.pattern}){{1,6}}")


@dataclass(frozen=True, kw_only=True)
class Models:
    """What a server serves. With no `model`, that is every local one.

    `options` go to `Engine`, and `defaults` fill in requests. `adapter` maps names to paths. `keep_alive` is the
    seconds that an idle model stays loaded, `memory` the bytes that all of them may take together, and `disk_cache`
    that option for those that write text. With `single_client`, no request's prompt is kept secret from the others.
    With `manage`, requests may change the local models, which are then all served. With `serves_pulled_copies`, a
    checkpoint is served in the type that it was pulled in.
    """

    model: str | None = None
    more_models: tuple[str, ...] = ()
    alias: str | None = None
    embedding_model: str | None = None
    speech_model: str | None = None
    speech_quantize: str | None = None
    adapter: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    defaults: Mapping[str, Any] = field(default_factory=dict)
    truncate: bool = False
    keep_alive: float | None = None
    memory: int | None = None
    disk_cache: int = 0
    single_client: bool = False
    manage: bool = False
    serves_pulled_copies: bool = False

    @property
    def is_single(self) -> bool:
        return bool(self.model) and not self.more_models

    @property
    def offers_local(self) -> bool:
        return self.manage or not self.model

    @property
    def cache_options(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name == "cache_dir"}

    @property
    def cache_folder(self) -> Path:
        return Options(**self.cache_options).cache_folder


@dataclass(frozen=True, kw_only=True)
class Access:
    """Where a server listens, and whom it lets in."""

    host: str = "127.0.0.1"
    port: int = 8080
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    max_requests: int = 256
    drain_seconds: int = 120

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def parse_duration(value: Any) -> float:
    """Seconds, from a number or from a text such as "90s" or "1h30m", as Ollama takes them. Negative is for ever."""
    if type(value) in (int, float):
        seconds = value
    elif isinstance(value, str) and re.fullmatch(f"[-+]?{_NUMBER}", value):
        seconds = float(value)
    elif isinstance(value, str) and _DURATION.fullmatch(value):
        seconds = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _TERM.findall(value))
        seconds = -seconds if value.startswith("-") else seconds
    else:
        raise ValueError("it must be a number of seconds, or a duration such as '10m' or '1h30m'")
    return float(seconds) if 0 <= seconds < _CENTURY else math.inf
