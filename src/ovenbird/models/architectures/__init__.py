"""The architectures: a module here for each of Ovenbird's own, and an entry point for each of another package's.

A module is named as GGUF's `general.architecture` names it, and ends with its `ARCHITECTURE`.
"""

import functools
import importlib
import pkgutil
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.fields import Fields
from ovenbird.models.architecture import Architecture
from ovenbird.models.convert.config import Config

ENTRY_POINT_GROUP = "ovenbird.architectures"


def of_file(metadata: Fields) -> Architecture:
    """Ovenbird's own come first. For one of those, no other is imported."""
    name = metadata.values.get("general.architecture")
    if isinstance(name, str) and name.replace("-", "_") in _module_names():
        return _own(name.replace("-", "_"))
    known = {each.name: each for each in all_architectures()}
    if not isinstance(name, str) or name not in known:
        raise _unknown(metadata, "general.architecture", name, known)
    return known[name]


def of_checkpoint(config: Fields) -> tuple[Architecture, Config]:
    """The architecture for a config.json, and its text model's settings with transformers' defaults filled in."""
    values = _text_part(without_thinker(config.values))
    owner = by_model_type().get(str(values.get("model_type")))
    if owner is None:
        raise _unknown(config, "model_type", values.get("model_type"), by_model_type())
    text = Config(config.source, values, owner.model_types[values["model_type"]])
    if owner.derived:
        text.update(owner.derived(text))
    claimants = (other for other in all_architectures() if other.claims and other.claims(text.values))
    return next(claimants, owner), text


def without_thinker(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """Qwen's own checkpoints of models that hear keep their settings one level down."""
    thinker = values.get("thinker_config")
    return {**thinker, "model_type": values.get("model_type")} if isinstance(thinker, dict) else values


@functools.cache
def all_architectures() -> tuple[Architecture, ...]:
    """Those that load. An outside package's fault is an error only for a model that no other architecture runs."""
    return (*map(_own, _module_names()), *(each for each in _outside().values() if isinstance(each, Architecture)))


def by_model_type() -> dict[str, Architecture]:
    """Ovenbird's own come first."""
    converting = [each for each in reversed(all_architectures()) if each.convert]
    return {model_type: each for each in converting for model_type in each.model_types}


@functools.cache
def _module_names() -> tuple[str, ...]:
    return tuple(module.name for module in pkgutil.iter_modules(__path__))


def _own(module: str) -> Architecture:
    return importlib.import_module(f"{__name__}.{module}").ARCHITECTURE


@functools.cache
def _outside() -> dict[str, Architecture | str]:
    """Each entry point's architecture, or what is wrong with it."""
    from importlib.metadata import entry_points

    found: dict[str, Architecture | str] = {}
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            loaded = entry.load()
        except (Exception, SystemExit) as error:
            found[entry.name] = f"{entry.value} cannot be loaded ({error!r:.200})"
        else:
            fits = isinstance(loaded, Architecture) and loaded.name == entry.name
            found[entry.name] = loaded if fits else f"{entry.value} is not an Architecture named {entry.name!r}"
    return found


def _unknown(fields: Fields, key: str, value: object, known: Iterable[str]) -> ModelError:
    if value is None:
        return fields.damaged(f"the field {key} is missing")
    advice = (
        f"use one of {', '.join(sorted(known))}. A package can add more: see docs/extending.md, and examples/gpt_neox"
    )
    if faults := [each for each in _outside().values() if isinstance(each, str)]:
        advice = f"{', and '.join(faults)}. Upgrade the package that registers it, or {advice}"
    return fields.unsupported(f"{key} = {reprlib.repr(value)}", advice)


def _text_part(values: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(layer := values.get("transformer_layer_config"), dict):  # a drafter from the speculators library
        return {"norm_before_residual": True, **values, **layer}
    text = values.get("text_config")
    is_wrapper = any(values.get("model_type") in each.wrappers for each in all_architectures())
    if not isinstance(text, dict) or not is_wrapper:
        return values
    tied = {"tie_word_embeddings": True} if values.get("tie_word_embeddings") else {}
    return {"model_type": f"{values['model_type']}_text", **text, **tied, "vision_config": values.get("vision_config")}
