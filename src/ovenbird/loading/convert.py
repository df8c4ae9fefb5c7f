"""A checkpoint folder to a GGUF file that llama.cpp runs too."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.base.options import Options
from ovenbird.formats.checkpoint import INDEX, read_json
from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf_writer import Progress
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quantised import SETTINGS_FILES, read_scheme, read_weights
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.loading.convert_output import FilePlan, chosen_type
from ovenbird.loading.generation_config import generation_metadata, read_generation_config
from ovenbird.loading.sentence_transformers import MODULE_FILES, convert_modules
from ovenbird.models import Architecture, architectures, build_model
from ovenbird.models.architecture import ANY
from ovenbird.models.convert.classifier import is_classifier
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.convert.custom_code import check_custom_code
from ovenbird.models.convert.dry_run import refuse_variants
from ovenbird.models.convert.prediction import counting_prediction_layer
from ovenbird.models.drafter import build_drafter
from ovenbird.models.reader import POOLINGS
from ovenbird.vocabulary.importers.tokenizer_files import TOKENIZER_FILES, metadata_from_folder
from ovenbird.vocabulary.vocabulary import Vocabulary

log = logging.getLogger(__name__)

VERSION = 8  # of the output, for caches: raise it when a checkpoint would convert differently
CHECKPOINT_FILES = (
    "config.json",
    "generation_config.json",
    INDEX,
    *SETTINGS_FILES,
    *MODULE_FILES,
    "preprocessor_config.json",
    "processor_config.json",
    *TOKENIZER_FILES,
)

_HEADS = ("Classification", "QuestionAnswering", "Reward")


def check_checkpoint(folder: Path) -> None:
    """Refuse a model that cannot run, from its settings alone."""
    architecture, config = _read_config(folder)
    assert architecture.convert
    refuse_variants(architecture.convert, config)


def check_tokenizer(folder: Path) -> None:
    """Refuse a tokenizer that cannot run. It needs none of the weights."""
    Vocabulary.from_metadata(metadata_from_folder(folder), folder)


def convert_checkpoint(
    folder: Path,
    target: Path,
    quantize: str | None = None,
    *,
    name: str | None = None,
    progress: Progress | None = None,
    options: Options | None = None,
    for_cache: bool = False,
) -> None:
    """Write `target` whole or not at all. Weights keep their exact values unless `quantize` names a type.

    Everything is checked before any weight is written. `progress` gets the bytes written so far, and their total.
    """
    mix = chosen_type(quantize)
    plan = plan_checkpoint(folder, name)
    plan.write(target, plan.types(mix), mix, options or Options(), progress, for_cache=for_cache)


def plan_checkpoint(folder: Path, name: str | None = None) -> FilePlan:
    """The GGUF file that a checkpoint becomes, checked. No matrix is read."""
    architecture, config = _read_config(folder)
    checkpoint = read_weights(folder, architecture.integer_tensors, architecture.quantizations)
    conversion = Conversion(config, checkpoint, keeps_drafter=architecture.build_drafter is not None)
    try:
        metadata = _plan(folder, architecture, conversion)
    except ModelError as error:
        if not conversion.has_drafter:
            raise
        conversion = Conversion(config, checkpoint)
        metadata = _plan(folder, architecture, conversion)
        log.warning("%s is converted without its drafter: %s", folder, error)
    metadata = {"general.architecture": architecture.name, "general.name": name or folder.resolve().name} | metadata
    return FilePlan(metadata, conversion.tensors, architecture.float32_tensors)


def outline_checkpoint(folder: Path, quantize: str | None = None, name: str | None = None) -> ModelFile:
    """The file that `convert_checkpoint` would write, with zeros for the weights that change their type."""
    mix = chosen_type(quantize)
    plan = plan_checkpoint(folder, name)
    entries = plan.entries(plan.types(mix))
    tensors = {key: plan.tensors[key].outline(key) for key in entries}
    for key, entry in entries.items():
        if entry.type == TensorType.F32 != tensors[key].type:  # which is small, and building the graph may read it
            tensors[key] = Tensor(key, entry.type, entry.shape, np.zeros(entry.nbytes, np.uint8))
        elif entry.type != tensors[key].type:
            tensors[key] = Tensor(key, entry.type, entry.shape, np.broadcast_to(np.uint8(0), entry.nbytes))
    return ModelFile(folder, plan.labelled(entries, mix), tensors, digest=str)


def _plan(folder: Path, architecture: Architecture, conversion: Conversion) -> dict[str, Any]:
    """Fill in the conversion's tensors, check that they make a model, and return the file's metadata."""
    assert architecture.convert
    architecture.convert(conversion)
    convert_modules(folder, conversion, architecture)
    if architecture.drafts_for != ANY:
        _settle_output(conversion)
    conversion.config.check_leftovers()
    if conversion.has_drafter:
        conversion.metadata = counting_prediction_layer(conversion.metadata, conversion.layers)
    metadata: dict[str, Any] = {"general.architecture": architecture.name}
    for key, value in conversion.metadata.items():
        metadata[key if key.startswith("tokenizer.") else f"{architecture.name}.{key}"] = value
    if architecture.drafts_for == ANY:  # it has no tokenizer
        return metadata
    if architecture.drafts_for:  # it can be checked only against its model
        return metadata | metadata_from_folder(folder, conversion.config.count("vocab_size"))
    outlines = {name: planned.outline(name) for name, planned in conversion.tensors.items()}
    file = ModelFile(folder / "config.json", metadata, outlines, digest=str)
    built = build_model(file)
    if conversion.has_drafter:
        build_drafter(file, file, built.context_length, common=())
    metadata |= metadata_from_folder(folder, built.vocabulary_size)
    if built.causal and "logits" in built.graph.outputs:
        end_ids = metadata.get("tokenizer.ggml.eos_token_ids", [])
        metadata |= generation_metadata(read_generation_config(folder), built.vocabulary_size, end_ids)
    return metadata


def _read_config(folder: Path) -> tuple[Architecture, Config]:
    """The architecture, and the text model's settings with transformers' defaults filled in."""
    path = folder / "config.json"
    values = read_json(path)
    outer = Fields(path, values)
    if values.get("model_type") == "whisper":
        raise ModelError(f"{folder} is a Whisper speech model; use `ovenbird transcribe` or ovenbird.Transcriber")
    architecture, config = architectures.of_checkpoint(outer)
    read_scheme(folder, architecture.quantizations)  # which refuses what it cannot read
    has_head = any(head in str(outer.values.get("architectures")) for head in _HEADS)
    if has_head and not (architecture.has_cross_encoders and is_classifier(outer)):
        raise outer.unsupported(f"the head of {outer.values['architectures']!s:.80}")
    if not architecture.drafts_for:  # the code of a drafter cannot change a reply
        check_custom_code(outer, architecture.custom_code, embeds=(folder / "modules.json").exists())
    return architecture, config


def _settle_output(conversion: Conversion) -> None:
    """Keep tied embeddings once, and never let them stand in for an output matrix that is really missing."""
    config = conversion.config
    tensors = conversion.tensors
    tied = config.flag(config.spelling("tie_embedding", "tie_word_embeddings"), False)
    table = tensors.get("token_embd.weight")
    head = tensors.get("output.weight")
    if conversion.metadata.get("attention.causal") is False:
        conversion.metadata.setdefault("pooling_type", POOLINGS.index("mean"))  # as sentence-transformers assumes
        tensors.pop("output.weight", None)
    elif "Bidirectional" in str(config.values.get("architectures")):
        raise config.unsupported(f"the class {config.values['architectures']!s:.80}")
    elif head is None and not tied:
        if "pooling_type" not in conversion.metadata:
            raise config.damaged("lm_head.weight is missing, but tie_word_embeddings is not set")
        conversion.metadata["embeddings_only"] = True
    elif head and tied and (table is None or head.equals(table)):
        tensors["token_embd.weight"] = tensors.pop("output.weight")
