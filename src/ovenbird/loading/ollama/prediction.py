"""Qwen3.5's prediction layer as Ollama's converter stores it: under `mtp.`, half-way between checkpoint and GGUF."""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.tensor import Tensor
from ovenbird.models.convert.prediction import MODULES

_EXPERT = re.compile(r"mlp\.experts\.(\d{1,6})\.(gate|up|down)_proj\.weight")


def has_ollamas_layer(file: ModelFile) -> bool:
    return "mtp.fc.weight" in file.tensors


def as_drafter_file(file: ModelFile) -> ModelFile:
    """That layer alone, as an `mtp-` file from llama.cpp's converter has it."""
    prefix = f"{file.metadata['general.architecture']}."
    fields = Fields(file.path, file.metadata, prefix)
    layers = fields.count("block_count")
    tensors: dict[str, Tensor] = {}
    experts: defaultdict[str, dict[int, Tensor]] = defaultdict(dict)
    for stored_name, tensor in file.tensors.items():
        if not (name := _name_in_layer(stored_name)):
            continue
        if expert := _EXPERT.fullmatch(name):
            experts[f"ffn_{expert[2]}_exps.weight"][int(expert[1])] = tensor
        elif name.endswith("norm.weight"):  # the other layers' have had their 1 added
            tensors[name] = Tensor.from_array(name, tensor.to_array() + 1)
        else:
            tensors[name] = tensor
    tensors |= {name: _stacked(name, numbered, fields) for name, numbered in experts.items()}

    metadata = {**file.metadata, prefix + "block_count": layers + 1, prefix + "nextn_predict_layers": 1}
    if isinstance(key_heads := metadata.get(prefix + "attention.head_count_kv"), np.ndarray):
        metadata[prefix + "attention.head_count_kv"] = int(key_heads.max(initial=0))  # recurrent layers have none
    renamed = [replace(tensor, name=f"blk.{layers}.{name}") for name, tensor in tensors.items()]
    return replace(file, metadata=metadata, tensors={tensor.name: tensor for tensor in renamed})


def _name_in_layer(name: str) -> str | None:
    if name.startswith("mtp.layers.0."):
        return name.removeprefix("mtp.layers.0.")
    module = name.removeprefix("mtp.").removesuffix(".weight")
    return f"nextn.{MODULES[module]}.weight" if name.startswith("mtp.") and module in MODULES else None


def _stacked(name: str, numbered: dict[int, Tensor], fields: Fields) -> Tensor:
    parts = [numbered[number] for number in sorted(numbered)]
    if max(numbered) != len(parts) - 1 or len({(part.type, part.shape) for part in parts}) > 1:
        raise fields.damaged(f"the experts of the prediction layer's {name} are incomplete or unlike each other")
    first = parts[0]
    data = np.concatenate([part.data for part in parts])
    return Tensor(name, first.type, (len(parts), *first.shape), data, lambda: f"{first.digest} and the other experts")
