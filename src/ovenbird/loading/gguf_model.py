"""The reader of GGUF files."""

from dataclasses import replace
from typing import Any

from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import ModelError
from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.description import describe_file
from ovenbird.loading.model import Model, model_from_file, sampling_defaults
from ovenbird.loading.ollama import chat
from ovenbird.loading.ollama.store import Manifest
from ovenbird.loading.ollama.variants import respell
from ovenbird.loading.projector import is_projector, with_projector
from ovenbird.loading.sources import Source
from ovenbird.vocabulary.vocabulary import Vocabulary


def load(source: Source, options: Options) -> Model:
    file = _open(source, options)
    if is_projector(file):
        raise ModelError(f"{source.path} is an image projector; open its model and give this file as `mmproj`")
    options = _with_own_context(source, file, options)
    model = with_projector(model_from_file(source.name, file, options), source, options)
    if source.manifest:
        return _with_manifest(model, source.manifest)
    template = model.chat_template or chat.template_of_blob(file.metadata)
    return replace(model, chat_template=template)


def load_vocabulary(source: Source) -> Vocabulary:
    return Vocabulary.from_metadata(_open(source, Options()).metadata, source.path)


def describe(source: Source, options: Options) -> dict[str, Any]:
    file = _open(source, options)
    return describe_file(file, _with_own_context(source, file, options).context_length)


def prepare(source: Source, options: Options) -> None:
    _open(source, options)


def _open(source: Source, options: Options) -> ModelFile:
    return respell(read_gguf(source.path, DiskCache(options.cache_folder)))


def _with_own_context(source: Source, file: ModelFile, options: Options) -> Options:
    trained = file.metadata.get(f"{file.metadata.get('general.architecture')}.context_length")
    return replace(options, context_length=options.context_length or source.modelfile().context_length(trained))


def _with_manifest(model: Model, manifest: Manifest) -> Model:
    """Its parameters and its adapter. The template and the messages may be a named model's, so `readers` sets those."""
    parameters = manifest.json("params")
    stop = parameters.get("stop")
    parameters["max_tokens"] = parameters.get("num_predict")
    for setting in ("max_tokens", "seed"):
        if parameters.get(setting) in (-1, -2):  # Ollama's words for "none"
            del parameters[setting]
    adapter = {"lora": str(manifest.blobs["adapter"])} if "adapter" in manifest.blobs else {}
    return replace(
        model,
        defaults={**model.defaults, **sampling_defaults(model.name, parameters), **adapter},
        stop=tuple(text for text in stop if isinstance(text, str) and text) if isinstance(stop, list) else model.stop,
    )
