"""Making a named model of another model, as `ollama create` and `ollama cp` do."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovenbird.base.errors import InputError, ModelError
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading import named, pulling
from ovenbird.loading.model_formats import MODEL_SUFFIXES
from ovenbird.loading.ollama.modelfile import Modelfile
from ovenbird.loading.ollama.name import PREFIX, Name
from ovenbird.loading.projector import is_projector
from ovenbird.loading.removal import releasing
from ovenbird.loading.sources import Source, Wanted, resolve_name


def check_name(name: str) -> None:
    if not Name.parse(name) or name.count("/") > 1 or name.startswith(PREFIX) or name.lower().endswith(MODEL_SUFFIXES):
        form = "NAME, NAME:TAG or OWNER/NAME:TAG, in letters, digits and ._-, and not like a file's"
        raise InputError(f"{name!r:.100} cannot be a model's name, which is {form}", field="model")


def create(name: str, base: Source, modelfile: Modelfile, more: Mapping[str, Any], given: dict[str, Any]) -> None:
    """Write a model that is `base` with the Modelfile's instructions, and `more` keys. `given` are options for now.

    It copies the keys of a named base, so that changing or removing that one later does not change it.
    """
    check_name(name)
    own = {"source": base.full_name, **modelfile.as_keys(), **more}
    if "context_length" in own:
        metadata = base.metadata()
        trained = metadata.get(f"{metadata.get('general.architecture')}.context_length")
        own["context_length"] = modelfile.context_length(trained)
    keys = named.layered(base.named.keys if base.named else {}, own)
    options = Wanted(name, base.path, named.NamedModel(name, keys)).options(given)
    pulling.prepare(base, options)
    with releasing(options.cache_folder):
        named.save_named(name, keys)


def import_modelfile(name: str, modelfile: Modelfile, folder: Path, given: dict[str, Any], say: pulling.Say) -> None:
    """Its paths start at `folder`. As in Ollama, a model that it is made from is pulled if it is not here."""
    check_name(name)
    sources = [named.path_or_name(text, folder) for text in modelfile.sources]
    projectors = [text for text in sources if len(sources) > 1 and is_projector_file(Path(text))]
    models = [text for text in sources if text not in projectors]
    if len(models) != 1 or len(projectors) > 1:
        raise InputError("a Modelfile has one FROM line for its model, and at most one more for its projector")
    more = {"mmproj": projectors[0]} if projectors else {}
    for key, text in (("lora", modelfile.adapter), ("draft", modelfile.draft)):
        if text:
            more[key] = _existing(named.path_or_name(text, folder))
    if "quantize" in given:
        more["quantize"] = given["quantize"]
    (model,) = models
    wanted = Wanted(model, Path(_existing(model))) if Path(model).is_absolute() else resolve_name(model)
    base = wanted.find() or pulling.fetch(wanted, wanted.options(given), say)
    create(name, base, modelfile, more, given)


def is_projector_file(path: Path) -> bool:
    return path.is_absolute() and path.is_file() and is_projector(read_gguf(path))


def _existing(text: str) -> str:
    if not (Path(text).is_absolute() and Path(text).exists()):
        raise ModelError(f"{text}: no such file or folder; a Modelfile's paths start at its own folder")
    return text
