"""One module for each architecture, named as GGUF's `general.architecture` names it."""

import functools
import importlib
import pkgutil
from types import ModuleType


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__))


def load(name: str) -> ModuleType:
    """The module has `build(reader)` for the graph, and `convert(conversion)` for checkpoints.

    Its `MODEL_TYPES` maps each `model_type` that it converts to the defaults which transformers has for it.
    """
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


@functools.cache
def by_model_type() -> dict[str, str]:
    return {model_type: name for name in names() for model_type in load(name).MODEL_TYPES}
