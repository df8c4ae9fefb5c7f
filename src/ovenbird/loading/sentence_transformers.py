"""What a sentence-transformers folder adds to its checkpoint: pooling, projections, prompts and a length limit."""

import re
from pathlib import Path
from typing import Any

from ovenbird.formats.checkpoint import WEIGHTS, read_checkpoint, read_json
from ovenbird.formats.fields import Fields
from ovenbird.models import Architecture
from ovenbird.models.convert.conversion import Conversion, Planned
from ovenbird.models.head import ACTIVATIONS, FIRST_DENSE, RANK_POOLING
from ovenbird.models.reader import POOLINGS

_TRANSFORMER_SETTINGS = "sentence_*_config.json"  # sentence_bert_config.json, and its older names
MODULE_FILES = (
    "modules.json",
    _TRANSFORMER_SETTINGS,
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*_Dense/config.json",
    f"*_Dense/{WEIGHTS}",
    f"*_LayerNorm/{WEIGHTS}",
)

# What sentence-transformers passes on to transformers, over the checkpoint's own settings.
_ARGUMENTS = (
    *("config_args", "config_kwargs", "model_args", "model_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs"),
)
_HARMLESS_ARGUMENTS = (
    *("add_pooling_layer", "attn_implementation", "dtype", "torch_dtype", "use_cache"),
    *("padding_side", "safe_serialization", "trust_remote_code", "use_fast"),
)
_INSTRUCTION = re.compile(r"(?<=<Instruct>: ).*")
_POOLING_MODES = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls", "lasttoken": "last"}


def convert_modules(folder: Path, conversion: Conversion, architecture: Architecture) -> None:
    """Add what follows the transformer, and the way in which texts are prepared for it."""
    path = folder / "modules.json"
    if path.exists():
        listed = read_json(path, list)
        modules = Fields(path, {"modules": listed}).entries("modules", len(listed))
        _convert_chain(folder, modules, conversion, architecture)
    _convert_transformer(folder, conversion)
    settings = _optional(folder / "config_sentence_transformers.json")
    _convert_prompts(settings, conversion, architecture)
    if "truncate_dim" in settings:
        conversion.metadata["embedding.dimensions"] = settings.count("truncate_dim")


def _convert_chain(folder: Path, modules: list[Fields], conversion: Conversion, architecture: Architecture) -> None:
    metadata = conversion.metadata
    metadata["normalize_embeddings"] = False
    dense_layers = int(f"dense_{FIRST_DENSE}.weight" in conversion.tensors)  # the model may end with one of its own
    previous = None
    for module in modules:
        values = dict(module.section("").items())
        kind = str(values.get("type"))
        if kind.startswith("sentence_transformers."):  # any other is the publisher's own code, whatever its name
            kind = kind.rpartition(".")[2]
        place = folder / Path(str(values.get("path"))).name
        if kind == "Pooling":
            _convert_pooling(place, conversion)
        elif kind == "Dense" and previous in ("Pooling", "Dense", "LayerNorm"):
            _convert_dense(place, f"dense_{FIRST_DENSE + dense_layers}", conversion)
            dense_layers += 1
        elif kind == "LayerNorm" and previous == "Dense":
            _take_weights(place, "norm", f"dense_{FIRST_DENSE + dense_layers - 1}.norm", conversion)
        elif kind == "Normalize":
            metadata["normalize_embeddings"] = True
        elif kind == "LogitScore" and _asks_our_question(folder, architecture):
            metadata["classifier.output_labels"] = ["yes", "no"]
        elif kind != "Transformer":
            raise module.unsupported(f"the sentence-transformers module {kind:.40}", "docs/retrieval.md says which are")
        previous = kind


def _convert_pooling(place: Path, conversion: Conversion) -> None:
    """Older releases have a flag for each mode, and newer ones name it."""
    path = place / "config.json"
    values = read_json(path)
    modes = [key.removeprefix("pooling_mode_") for key, on in values.items() if key.startswith("pooling_mode_") and on]
    config = Fields(path, {"pooling_mode": " and ".join(modes)} | values)
    conversion.metadata["pooling_type"] = POOLINGS.index(_POOLING_MODES[config.choice("pooling_mode", _POOLING_MODES)])
    if not config.flag("include_prompt", True):
        conversion.metadata["embedding.pools_prompt"] = False


def _convert_dense(place: Path, name: str, conversion: Conversion) -> None:
    metadata = conversion.metadata
    config = Fields(place / "config.json", read_json(place / "config.json"))
    config.refuse("use_residual")
    config.choice("module_input_name", ("sentence_embedding",), "sentence_embedding")
    activation = str(config.values.get("activation_function", "Tanh")).rpartition(".")[2].lower()
    if activation not in ACTIVATIONS:
        raise config.unsupported(f"the activation_function {activation:.40}", f"use one of {', '.join(ACTIVATIONS)}")
    _take_weights(place, "linear", name, conversion)
    metadata |= {
        f"{name}.activation": activation,
        f"{name}_feat_in": config.count("in_features"),
        f"{name}_feat_out": config.count("out_features"),
    }
    if config.values.get("module_output_name") == "scores":  # the last layer of a cross-encoder made of modules
        metadata["classifier.pooling_type"] = metadata["pooling_type"]
        metadata["pooling_type"] = RANK_POOLING


def _take_weights(place: Path, module: str, name: str, conversion: Conversion) -> None:
    tensors = read_checkpoint(place)
    if f"{module}.weight" not in tensors:
        raise Fields(place / WEIGHTS, {}).damaged(f"the tensor {module}.weight is missing")
    for part in ("weight", "bias"):
        if f"{module}.{part}" in tensors:
            conversion.tensors[f"{name}.{part}"] = Planned.of(tensors[f"{module}.{part}"])


def _asks_our_question(folder: Path, architecture: Architecture) -> bool:
    """Other language models that score by their logits were trained on other questions than the one that we ask."""
    template = folder / "chat_template.jinja"
    if architecture.ranking_question is None:
        return False
    instruction = architecture.ranking_question.splitlines()[1].partition(".")[0]
    return not template.is_file() or instruction.encode() in template.read_bytes()


def _convert_transformer(folder: Path, conversion: Conversion) -> None:
    """The settings of the first module."""
    usual = folder / "sentence_bert_config.json"
    settings = _optional(usual if usual.exists() else min(folder.glob(_TRANSFORMER_SETTINGS), default=usual))
    settings.refuse("query_length", "document_length", "query_expansion")
    # A reranker's arguments are for its chat template, which `_asks_our_question` has checked.
    for key in () if conversion.metadata.get("classifier.output_labels") == ["yes", "no"] else _ARGUMENTS:
        if changed := [name for name, _ in settings.section(key).items() if name not in _HARMLESS_ARGUMENTS]:
            raise settings.unsupported(f"{key}.{changed[0]:.40}")
    if "message" in settings.section("modality_config") and "pooling_type" in conversion.metadata:
        raise settings.unsupported("embedding through a chat template (modality_config.message)")
    if "max_seq_length" in settings:
        length: Any = settings.count("max_seq_length")
    else:
        length = _optional(folder / "tokenizer_config.json").values.get("model_max_length")
    if type(length) is int and 0 < length < conversion.metadata["context_length"]:  # "no limit" is saved as 1e30
        conversion.metadata["embedding.max_length"] = length
    if settings.flag("do_lower_case", False):
        conversion.metadata["embedding.lowercase"] = True


def _convert_prompts(settings: Fields, conversion: Conversion, architecture: Architecture) -> None:
    prompts = dict(settings.section("prompts").items())
    if not all(isinstance(prompt, str) for prompt in prompts.values()):
        raise settings.damaged("each of its prompts must be a string")
    if prompts:
        conversion.metadata["embedding.prompt_names"] = list(prompts)
        conversion.metadata["embedding.prompts"] = list(prompts.values())
    # sentence-transformers always has the two prompts, which are empty unless the model gives them.
    default = settings.choice("default_prompt_name", {"query": "", "document": ""} | prompts | {"": ""}, "")
    if not prompts.get(default):
        return
    conversion.metadata["embedding.default_prompt"] = default
    if architecture.ranking_question and "classifier.output_labels" in conversion.metadata:
        question = _INSTRUCTION.sub(lambda _: prompts[default], architecture.ranking_question)
        conversion.metadata["tokenizer.chat_template.rerank"] = question


def _optional(path: Path) -> Fields:
    return Fields(path, read_json(path) if path.exists() else {})
