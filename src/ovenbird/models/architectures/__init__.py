"""One module for each architecture, named as GGUF's `general.architecture` names it."""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def load(name: str) -> ModuleType:
    """The module has `build(reader)` for the graph, and `MODEL_TYPES` and `convert(conversion)` for checkpoints."""
    return importlib.import_module(f"{__name__}.{name}")
