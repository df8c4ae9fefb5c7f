"""The reader of `.litertlm`, `.task` and weights-only `.bin` files. It imports the `litert` extra on first use."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ovenbird import graph as g
from ovenbird.backends.program import Program
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.errors import DeviceError, ModelError, OptionError, needing_extra
from ovenbird.base.options import Options
from ovenbird.formats.medium import Modality
from ovenbird.formats.open_file import OpenFile
from ovenbird.graph import Axis, Node
from ovenbird.loading.model import Model, model_from_file, sampling_defaults
from ovenbird.loading.sources import Source
from ovenbird.models.media import FEATURES, IS_TEXT, LOOKAHEAD
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.litert.backend.decoder import Decoder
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
    decoder = Decoder.of(graphs, options.context_length, bundle.text.context)
    encoders, problems = _encoders(bundle, decoder, vocabulary, options)
    two_way_tokens = max((encoder.two_way_tokens for encoder in encoders.values()), default=0)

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

        return compile_decoder(decoder, options, two_way_tokens)

    return Model(
        name=name,
        trained_context=decoder.longest,
        context_length=decoder.context,
        vocabulary_size=decoder.vocabulary_size,
        width=0,  # the graph returns no hidden states
        vocabulary=vocabulary,
        chat_template=None,
        digest=lambda: bundle.file.digest,
        compile=compile_bundle,
        files=(bundle.file,),
        inputs=_media_inputs(decoder.embedding_width) if encoders else {},
        encoders=encoders,
        modalities=frozenset(encoders),
        media_problems=problems,
    )


def _media_inputs(width: int) -> dict[str, Node]:
    return {
        FEATURES: g.input(FEATURES, (Axis.TOKENS, width)),
        IS_TEXT: g.input(IS_TEXT, (Axis.TOKENS, 1)),
        LOOKAHEAD: g.input(LOOKAHEAD, (Axis.TOKENS,), "int32"),
    }


def _encoders(
    bundle: "Bundle", decoder: "Decoder", vocabulary: Vocabulary, options: Options
) -> tuple[dict[Modality, Any], dict[Modality, str]]:
    """The encoders that run, and why the others do not. Text needs none of them."""
    from ovenbird.litert.media.audio import BundledAudio
    from ovenbird.litert.media.vision import BundledVision

    kinds: dict[Modality, type[BundledVision | BundledAudio]] = {"vision": BundledVision, "audio": BundledAudio}
    encoders: dict[Modality, Any] = {}
    problems: dict[Modality, str] = {}
    for modality, kind in kinds.items():
        if kind.SECTION not in decoder.graphs.media:
            problems[modality] = f"its bundle has no {modality} encoder for CPUs; use one that has, or the checkpoint"
            continue
        try:
            encoders[modality] = kind(bundle, decoder, vocabulary, options)
        except ModelError as error:
            problems[modality] = str(error)
    return encoders, problems
