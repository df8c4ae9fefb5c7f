"""The reader of `.litertlm`, `.task` and weights-only `.bin` files. It imports the `litert` extra on first use."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovenbird.backends.program import Program
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import DeviceError, ModelError, OptionError, needing_extra
from ovenbird.base.options import Options
from ovenbird.formats.open_file import OpenFile
from ovenbird.loading.model import Model, model_from_file, sampling_defaults
from ovenbird.loading.sources import Source
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.litert.formats.bundle import Bundle, Graphs


def load(source: Source, options: Options) -> Model:
    name = source.name
    cache = DiskCache(options.cache_folder)
    bundle = _read(source.path, cache)
    from ovenbird.litert.formats.gemma import GemmaWeights
    from ovenbird.litert.text import read_text

    text = read_text(bundle)
    if isinstance(bundle.model, GemmaWeights):
        model = model_from_file(name, bundle.model.model_file(cache), options, text.vocabulary)
    else:
        model = _with_own_graph(name, bundle, bundle.model, text.vocabulary, options)
    defaults = sampling_defaults(name, bundle.text.sampling)
    return replace(model, chat_template=text.template, stop=text.stop, defaults=defaults)


def load_vocabulary(source: Source) -> Vocabulary:
    bundle = _read(source.path)
    from ovenbird.litert.text import read_text

    return read_text(bundle).vocabulary


def describe(source: Source, options: Options) -> dict[str, Any]:
    """It compiles and converts nothing."""
    bundle = _read(source.path)
    from ovenbird.litert.description import describe_bundle

    return describe_bundle(bundle)


def prepare(source: Source, options: Options) -> None:
    """A bundle's weights are packed for the signatures that an engine chooses, so there is nothing to do yet."""


def _read(path: Path, cache: DiskCache | None = None) -> "Bundle":
    with needing_extra("litert", path, ModelError):
        from ovenbird.litert.formats.bundle import read_bundle

    return read_bundle(OpenFile(path, cache))


def _with_own_graph(name: str, bundle: "Bundle", graphs: "Graphs", vocabulary: Vocabulary, options: Options) -> Model:
    from ovenbird.litert.backend.decoder import Decoder

    path = bundle.file.path
    decoder = Decoder.of(graphs)
    stated = bundle.text.context if 0 < bundle.text.context < decoder.capacity else decoder.capacity
    context = options.context_length or stated
    if context > decoder.capacity:
        raise OptionError(
            f"context_length={context} is more than the {decoder.capacity} tokens that the cache of {path} holds; "
            "lower it, or export the model with a larger --cache_length",
            field="context_length",
        )

    def compile_bundle(options: Options) -> Program:
        if options.device != "cpu":
            raise DeviceError(
                f"{path} carries its own graph, which runs only with device='cpu', not {options.device!r}; "
                "for other devices use a GGUF or the checkpoint of the model"
            )
        if options.cache_type != "f16":
            raise OptionError(f"the graph in {path} fixes the type of its cache; leave cache_type out")
        with needing_extra("litert", path, ModelError):
            from ovenbird.litert.backend.program import compile_decoder

        return compile_decoder(decoder, options, context)

    return Model(
        name=name,
        trained_context=stated,
        context_length=context,
        vocabulary_size=decoder.vocabulary_size,
        width=0,  # the graph returns no hidden states
        vocabulary=vocabulary,
        chat_template=None,
        digest=lambda: bundle.file.digest,
        compile=compile_bundle,
        files=(bundle.file,),
    )
