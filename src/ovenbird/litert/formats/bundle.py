"""Tells the three formats apart by their content, and reads each into the same value."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ovenbird.base.errors import ModelError
from ovenbird.formats.open_file import FileRange, OpenFile
from ovenbird.litert.formats import messages, settings
from ovenbird.litert.formats.flat import damaged
from ovenbird.litert.formats.gemma import GemmaWeights
from ovenbird.litert.formats.sections import DECODER, LITERTLM_MAGIC, Section, litertlm_sections, zip_sections
from ovenbird.litert.formats.tflite import MAGIC, FlatModel

# The graphs that turn tokens into one of the decoder's inputs, by the name of that input.
_EMBEDDERS = {"embeddings": "tf_lite_embedder", "per_layer_embeddings": "tf_lite_per_layer_embedder"}
_GPU_WEIGHTS = "tf_lite_artisan_text_decoder"
_NPU_OPERATOR = "DISPATCH_OP"
_PARAMETERS = "odml.infra.proto.LlmParameters"
_MAX_TOKENIZER_BYTES = 128 << 20
_LENGTH = struct.Struct("<Q")
_LOCAL_CACHES = (3, 4)  # the kinds of a local layer's keys and values
_TWO_WAY_TEXT = 2  # kinds of mask
_TWO_WAY_PICTURES = 3


@dataclass(frozen=True)
class Executor:
    """What a bundle says of its caches and masks. Older files say nothing.

    A picture's tokens may see each other in the global layers, and in the local ones, which see `window` positions.
    """

    time_axes: Mapping[str, int] = field(default_factory=dict)
    local_caches: frozenset[str] = frozenset()
    window: int = 0
    two_way_globally: bool = False
    two_way_locally: bool = False


@dataclass(frozen=True, eq=False)
class Graphs:
    """The TFLite models of a bundle. `media` are the sections for pictures and sound, which text does not need."""

    decoder: FlatModel
    embedders: Mapping[str, FlatModel]
    media: Mapping[str, Section]
    executor: Executor


@dataclass(frozen=True, eq=False)
class Bundle:
    """A LiteRT model file with its tokenizer and text settings.

    `tokenizer` is a SentencePiece model, or the text of a tokenizer.json.
    """

    file: OpenFile
    format: str
    sections: Sequence[Section]
    model: Graphs | GemmaWeights
    text: settings.TextSettings
    tokenizer: bytes | str = field(repr=False)


def read_bundle(file: OpenFile) -> Bundle:
    if file.starts_with(LITERTLM_MAGIC):
        return _with_graphs(file, "litertlm", litertlm_sections(file))
    if file.read(4, 4) == MAGIC:
        return _weights_only(file)
    return _with_graphs(file, "task", zip_sections(file))


def _with_graphs(file: OpenFile, kind: str, sections: Sequence[Section]) -> Bundle:
    usable = {section.name: section for section in sections if "cpu" in (section.backends or "cpu")}
    if DECODER not in usable:
        for section in sections:
            if section.name in (DECODER, _GPU_WEIGHTS):
                raise _other_hardware(file, "an NPU" if "npu" in section.backends else "GPUs or the web")
        raise ModelError(f"{file.path} holds no language model: it has no section {DECODER}")
    decoder = FlatModel.read(usable[DECODER])
    if _NPU_OPERATOR in decoder.custom_operators or "tf_lite_aux" in usable:
        raise _other_hardware(file, "an NPU")
    if not decoder.signatures:
        raise _other_hardware(file, "GPUs or the web")
    if "external_weights" in usable:
        raise ModelError(f"{file.path} keeps weights outside its graph, which is not supported; export it without that")
    embedders = {key: FlatModel.read(usable[name]) for key, name in _EMBEDDERS.items() if name in usable}
    media = {name: section for name, section in usable.items() if "vision" in name or "audio" in name}
    graphs = Graphs(decoder, embedders, media, _executor(usable.get("executor_metadata")))
    return Bundle(file, kind, sections, graphs, _text_settings(file, usable), _tokenizer(file, usable))


def _weights_only(file: OpenFile) -> Bundle:
    whole = Section(file, "weights", 0, file.size)
    model = FlatModel.read(whole)
    entries = model.entries()
    if model.signatures or _PARAMETERS not in entries:
        raise ModelError(
            f"{file.path} is a bare TFLite file, without a tokenizer or text settings; "
            "use the model's .litertlm or .task, or make one with `litert-torch export_hf`"
        )

    def entry(name: str) -> FileRange:
        if name not in entries:
            raise damaged(file.path, f"its metadata lacks {name}")
        return model.buffer(entries[name], name)

    if entry("backend")[:16].read() != b"cpu":
        raise _other_hardware(file, "GPUs or the web")
    parameters = messages.parse("LlmParameters", entry(_PARAMETERS), file.path)
    # This entry's buffer number is itself the value.
    weights = GemmaWeights(file, entries.get("odml.infra.LlmModelType", 0), parameters, model.weights())
    stored = entry("spm_vocab_model")
    _check_tokenizer_size(file, len(stored))
    tokenizer = stored.read()
    return Bundle(file, "bin", [whole], weights, settings.from_parameters(parameters), tokenizer)


def _other_hardware(file: OpenFile, hardware: str) -> ModelError:
    return ModelError(f"{file.path} is built only for {hardware}; use the model's file for CPUs, or a GGUF of it")


def _executor(section: Section | None) -> Executor:
    if section is None:
        return Executor()
    path = section.file.path
    executor = messages.parse("ExecutorMetadata", section.data, path).executor
    masks = executor.masks
    if _TWO_WAY_TEXT in (masks.global_kind, masks.local_kind):
        raise ModelError(f"{path} lets every token see those after it, which is not supported; use a GGUF of the model")
    local = [cache for cache in executor.caches if cache.kind in _LOCAL_CACHES]
    return Executor(
        time_axes={cache.name: cache.time_axis for cache in executor.caches if cache.time_axis},
        local_caches=frozenset(cache.name for cache in local),
        window=masks.window or max((cache.least_length for cache in local), default=0),
        two_way_globally=masks.global_kind == _TWO_WAY_PICTURES,
        two_way_locally=(masks.local_kind or masks.global_kind) == _TWO_WAY_PICTURES,
    )


def _text_settings(file: OpenFile, sections: Mapping[str, Section]) -> settings.TextSettings:
    if "llm_metadata" in sections:
        return settings.from_metadata(messages.parse("LlmMetadata", sections["llm_metadata"].data, file.path))
    if "metadata" in sections:
        return settings.from_either(sections["metadata"].verified(), file.path)
    raise damaged(file.path, "it has no metadata to say where a reply stops")


def _tokenizer(file: OpenFile, sections: Mapping[str, Section]) -> bytes | str:
    if "tokenizer_model" in sections:
        _check_tokenizer_size(file, len(sections["tokenizer_model"].data))
        return sections["tokenizer_model"].read()
    if "tokenizer_json" not in sections:
        raise damaged(file.path, "it has no tokenizer")
    _check_tokenizer_size(file, len(sections["tokenizer_json"].data))
    packed = sections["tokenizer_json"].data.read()
    try:
        (size,) = _LENGTH.unpack_from(packed)
        _check_tokenizer_size(file, size)
        inflater = zlib.decompressobj()
        content = inflater.decompress(packed[_LENGTH.size :], size + 1)
        if len(content) != size or not inflater.eof:
            raise damaged(file.path, f"its compressed tokenizer does not unpack to the {size:,} bytes that it declares")
        return content.decode("utf-8-sig")
    except (struct.error, zlib.error, UnicodeDecodeError) as error:
        raise damaged(file.path, f"its compressed tokenizer cannot be read ({error})") from error


def _check_tokenizer_size(file: OpenFile, size: int) -> None:
    if size > _MAX_TOKENIZER_BYTES:
        raise damaged(
            file.path, f"its tokenizer is too large, {size:,} bytes against a limit of {_MAX_TOKENIZER_BYTES:,}"
        )
