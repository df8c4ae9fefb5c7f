"""Ovenbird runs language and speech models on the machine at hand."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

from ovenbird.base.errors import (
    BusyError,
    ContextOverflowError,
    DeviceError,
    GraphError,
    InputError,
    ModelChangedError,
    ModelError,
    OptionError,
    OvenbirdError,
    StateError,
    TemplateError,
)

if TYPE_CHECKING:
    from ovenbird.backends.standalone import run_graph
    from ovenbird.conversion import convert
    from ovenbird.engine import Engine
    from ovenbird.keywords import CallSettings, EngineOptions, ScoreSettings, SessionSettings
    from ovenbird.results import (
        Chunk,
        Logprob,
        Progress,
        Reply,
        Startup,
        Stats,
        Timings,
        ToolCall,
        ToolCallDelta,
        Usage,
    )
    from ovenbird.session import Session
    from ovenbird.settings import Settings
    from ovenbird.speech.transcriber import Transcriber
    from ovenbird.speech.transcript import Segment, Transcript, Word
    from ovenbird.tokenizer import Tokenizer

__version__ = "0.1.0"

__all__ = [
    "BusyError",
    "CallSettings",
    "Chunk",
    "ContextOverflowError",
    "DeviceError",
    "Engine",
    "EngineOptions",
    "GraphError",
    "InputError",
    "Logprob",
    "ModelChangedError",
    "ModelError",
    "OptionError",
    "OvenbirdError",
    "Progress",
    "Reply",
    "ScoreSettings",
    "Segment",
    "Session",
    "SessionSettings",
    "Settings",
    "Startup",
    "StateError",
    "Stats",
    "TemplateError",
    "Timings",
    "Tokenizer",
    "ToolCall",
    "ToolCallDelta",
    "Transcriber",
    "Transcript",
    "Usage",
    "Word",
    "convert",
    "run_graph",
]

# Imported on first use, so that `ovenbird --help` pays for none of them.
_HOMES = {
    "backends.standalone": ["run_graph"],
    "conversion": ["convert"],
    "engine": ["Engine"],
    "keywords": ["CallSettings", "EngineOptions", "ScoreSettings", "SessionSettings"],
    "results": [
        "Chunk",
        "Logprob",
        "Progress",
        "Reply",
        "Startup",
        "Stats",
        "Timings",
        "ToolCall",
        "ToolCallDelta",
        "Usage",
    ],
    "session": ["Session"],
    "settings": ["Settings"],
    "speech.transcriber": ["Transcriber"],
    "speech.transcript": ["Segment", "Transcript", "Word"],
    "tokenizer": ["Tokenizer"],
}

logging.getLogger(__name__).addHandler(logging.NullHandler())


def _import_on_first_use(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # a type checker would take any misspelt name for one that this provides
    __getattr__ = _import_on_first_use


def __dir__() -> list[str]:
    return __all__
