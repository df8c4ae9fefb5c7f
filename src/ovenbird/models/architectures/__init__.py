"""The architectures: a module here for each of Ovenbird's own, and an entry point for each of another package's.

A module is named as GGUF's `general.architecture` names it, and ends with its `ARCHITECTURE`.
"""

import functools
import importlib
import pkgutil
from collections.abc import Mapping
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.fields import Fields
from ovenbird.models.architecture import Architecture

ENTRY_POINT_GROUP = "ovenbird.architectures"


def find(name: str) -> Architecture | None:
    """Ovenbird's own come first. Only the one that is asked for is imported."""
    if name.replace("-", "_") in _module_names():
        return _own(name.replace("-", "_"))
    return _registered(name)


def of_file(metadata: Fields) -> Architecture:
    name = metadata.values.get("general.architecture")
    if isinstance(name, str) and (found := find(name)):
        return found
    known = {each.name: each for each in all_architectures()}
    return known[metadata.choice("general.architecture", tuple(known))]


def of_checkpoint(config: Fields) -> tuple[Architecture, Fields]:
    """The architecture for a config.json, and its text model's settings with transformers' defaults filled in."""
    values = _text_part(config.values)
    model_type = Fields(config.source, values).choice("model_type", sorted(by_model_type()))
    owner = by_model_type()[model_type]
    values = {**owner.model_types[model_type], **values}
    if owner.derived:
        values |= owner.derived(Fields(config.source, values))
    claimants = (other for other in all_architectures() if other.claims and other.claims(values))
    return next(claimants, owner), Fields(config.source, values)


@functools.cache
def all_architectures() -> tuple[Architecture, ...]:
    from importlib.metadata import entry_points

    outside = sorted(entry_points(group=ENTRY_POINT_GROUP).names)
    return (*map(_own, _module_names()), *filter(None, map(_registered, outside)))


def by_model_type() -> dict[str, Architecture]:
    return {model_type: each for each in reversed(all_architectures()) for model_type in each.model_types}


@functools.cache
def _module_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def _own(module: str) -> Architecture:
    return importlib.import_module(f"{__name__}.{module}").ARCHITECTURE


def _registered(name: str) -> Architecture | None:
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        advice = "upgrade or remove the package that registers it"
        try:
            found = entry.load()
        except Exception as error:
            raise ModelError(f"cannot load the architecture {name} from {entry.value} ({error!r}); {advice}") from error
        if not isinstance(found, Architecture) or found.name != name:
            raise ModelError(f"{entry.value} is not an Architecture named {name!r}; {advice}")
        return found
    return None


def _text_part(values: Mapping[str, Any]) -> Mapping[str, Any]:
    text = values.get("text_config")
    is_wrapper = any(values.get("model_type") in each.wrappers for each in all_architectures())
    if not isinstance(text, dict) or not is_wrapper:
        return values
    tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
    return {"model_type": f"{values['model_type']}_text", **text, **tied, "vision_config": values.get("vision_config")}
