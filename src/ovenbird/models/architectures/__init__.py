"""One module for each architecture, named as GGUF's `general.architecture` names it.

A module has `build(reader)` for the graph and `convert(conversion)` for checkpoints. Its `MODEL_TYPES` maps each
`model_type` that it converts to the defaults which transformers has for it. It may also declare:

    NAME               its name, where that has an underscore and not a hyphen
    WRAPPERS           multimodal model types whose text part, given text alone, computes just what it does
    INTERLEAVES_PAIRS  true if conversion reorders the rows of Q and K, so that an adapter's must follow
    TWO_WAY_TOKENS     the most tokens that a picture usually has, if they may have to be computed in one step
    QUANTIZATIONS      the values of `quant_method` that it converts
    INTEGER_TENSORS    the endings of the names of a checkpoint's integer tensors that it needs
    claims(values)     whether a configuration is its own, although another module has the model type
    derived(config)    settings that transformers works out from others
"""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from ovenbird.formats.fields import Fields


@functools.cache
def _module_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def load(name: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


def declared(name: str, key: str, default: Any = ()) -> Any:
    """One of an architecture's optional declarations."""
    return getattr(load(name), key, default)


@functools.cache
def names() -> tuple[str, ...]:
    return tuple(declared(name, "NAME", name.replace("_", "-")) for name in _module_names())


def of_file(metadata: Fields) -> str:
    """A file's architecture. Only a refusal, which lists them all, imports the others."""
    name = metadata.values.get("general.architecture")
    if isinstance(name, str) and name.replace("-", "_") in _module_names():
        return name
    return metadata.choice("general.architecture", names())


@functools.cache
def by_model_type() -> dict[str, str]:
    return {model_type: name for name in names() for model_type in load(name).MODEL_TYPES}


def of_checkpoint(config: Fields) -> tuple[str, Fields]:
    """The architecture for a config.json, and its text model's settings with transformers' defaults filled in."""
    values = _text_part(config.values)
    model_type = Fields(config.source, values).choice("model_type", sorted(by_model_type()))
    name = by_model_type()[model_type]
    values = {**load(name).MODEL_TYPES[model_type], **values}
    if derived := declared(name, "derived", None):
        values |= derived(Fields(config.source, values))
    claimants = (other for other in names() if (claims := declared(other, "claims", None)) and claims(values))
    return next(claimants, name), Fields(config.source, values)


def _text_part(values: Mapping[str, Any]) -> Mapping[str, Any]:
    text = values.get("text_config")
    if not isinstance(text, dict) or not any(
        values.get("model_type") in declared(name, "WRAPPERS") for name in names()
    ):
        return values
    tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
    return {"model_type": f"{values['model_type']}_text", **text, **tied, "vision_config": values.get("vision_config")}
