"""LoRA adapters, from llama.cpp's GGUF files and from PEFT's folders, checked against the model that they are for."""

import hashlib
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_json, read_safetensors
from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.gguf_header import MAGIC
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.quants import FLOAT_TYPES, FORMATS
from ovenbird.formats.tensor import Tensor
from ovenbird.graph.passes.lora import LowRank, adaptable_matrices
from ovenbird.loading.model import Model
from ovenbird.models import architectures
from ovenbird.models.convert.mapping import interleaved_rows

MAX_RANK = 1024

_COMPARED_ROWS = 256
_ADVICE = "merge the adapter into its model"
_PEFT_CONFIG = "adapter_config.json"
_PEFT_WEIGHTS = "adapter_model.safetensors"
_PEFT_VARIANTS = (
    "use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config", "kasa_config",
    "layer_replication", "trainable_token_indices",
)  # fmt: skip
_CHANGED_BASE = ("pissa", "olora", "corda", "lora_ga", "astra")  # these start by taking a part out of the base weights
_OTHER_SENSES = re.compile(
    r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
_PEFT_HALF = re.compile(r"base_model\.model\.(?P<matrix>.+)\.lora_(?P<half>[AB])\.weight")
_PEFT_COPY = re.compile(r"base_model\.model\.(?:\w+\.)*(?P<module>lm_head|embed_tokens)\.base_layer\.weight")
_GGUF_HALF = re.compile(r"(?P<matrix>.+)\.lora_(?P<half>[ab])")


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that fits its model.

    `weights` has the change to each matrix, with alpha folded in. `digest` hashes them, whatever the format.
    """

    path: Path
    digest: str
    weights: Mapping[str, LowRank] = field(repr=False)


class _Change(NamedTuple):
    matrix: str
    down: np.ndarray
    up: np.ndarray
    factor: float


def load_adapter(path: str | os.PathLike[str], model: Model) -> Adapter:
    """`path` is a GGUF file, or a PEFT folder or a file in it."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    if model.graph is None or model.file is None:
        raise ModelError(
            f"{model.name} carries its own graph, to which {path} cannot be added; use a GGUF of the model"
        )
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        changes = _read_peft(path, model.file)
    elif path.name in (_PEFT_CONFIG, _PEFT_WEIGHTS) and not OpenFile(path).starts_with(MAGIC):
        changes = _read_peft(path.parent, model.file)
    else:
        changes = _read_gguf(path, model.file)

    shapes = adaptable_matrices(model.graph)
    weights = {}
    digest = hashlib.sha256()
    for matrix, down, up, factor in sorted(changes, key=lambda change: change.matrix):
        is_embedding = matrix.startswith("token_embd")
        if matrix == "output.weight" and matrix not in shapes:
            matrix = "token_embd.weight"  # tied; an adapter changes only its matmul, never its lookup
        if is_embedding or matrix not in shapes:
            raise ModelError(
                f"{path} changes {matrix}, which {model.name} lacks or cannot adapt; is it the right base?"
            )
        if (found := (len(up), down.shape[1])) != shapes[matrix]:
            raise ModelError(f"{path} is for another model: its {matrix} is {found}, not {shapes[matrix]}")
        with np.errstate(all="ignore"):
            up = up * np.float32(factor)
        if not (np.isfinite(down).all() and np.isfinite(up).all()):  # even at scale 0 they would reach other sessions
            raise ModelError(f"{path}: the change to {matrix} has values that are not finite; the adapter is damaged")
        pair = LowRank(Tensor.from_array(f"{matrix}.lora_a", down), Tensor.from_array(f"{matrix}.lora_b", up))
        weights[matrix] = pair
        digest.update(f"{matrix} {pair.down.digest} {pair.up.digest}".encode())
    if not weights:
        raise ModelError(f"{path} changes no weight of the text model")
    return Adapter(path, digest.hexdigest(), weights)


def _read_gguf(path: Path, base: ModelFile) -> Iterator[_Change]:
    file = read_gguf(path)
    fields = Fields(path, file.metadata)
    architecture = base.metadata["general.architecture"]
    if "adapter.type" not in fields:
        raise ModelError(f"{path} is not an adapter: it has no adapter.type")
    fields.choice("adapter.type", ["lora"])
    fields.refuse("adapter.alora.invocation_tokens")
    if (meant := str(file.metadata.get("general.architecture"))) != architecture:
        raise ModelError(f"{path} is for a {meant:.40} model, and {base.path} is a {architecture} one")
    alpha = fields.number("adapter.lora.alpha", 0, least=0)
    for matrix, down, up in _pairs(fields, file.tensors, _GGUF_HALF):
        yield _Change(matrix, down, up, alpha / len(down) if alpha else 1)


def _read_peft(folder: Path, base: ModelFile) -> Iterator[_Change]:
    config = Fields(folder / _PEFT_CONFIG, read_json(folder / _PEFT_CONFIG))
    config.choice("peft_type", ["LORA"])
    config.choice("bias", ["none"], "none")
    config.refuse(*(key for key in _PEFT_VARIANTS if config.values.get(key)))
    if (start := str(config.values.get("init_lora_weights")).lower()).startswith(_CHANGED_BASE):
        raise config.unsupported(f"init_lora_weights = {start:.40}", "save it converted to a plain LoRA")
    if not (folder / _PEFT_WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise ModelError(f"{folder} has only pickled weights, which are unsafe to open; save them as safetensors")
    tensors = {
        name: t for name, t in read_safetensors(folder / _PEFT_WEIGHTS).items() if not _OTHER_SENSES.search(name)
    }
    for name in list(tensors):
        if (copy := _PEFT_COPY.fullmatch(name)) and not _equals_base(tensors.pop(name), copy["module"], base):
            raise config.unsupported(f"an adapter with its own values for {copy['module']}", _ADVICE)
    names = _name_map(base)
    changed = architectures.of_file(Fields(base.path, base.metadata)).changed_matrices
    for module, down, up in _pairs(config, tensors, _PEFT_HALF):
        # Conversion fuses the delta net's matrices and reorders their heads.
        matrix = None if ".linear_attn." in module else _gguf_name(names, module)
        if matrix is None or matrix.rpartition(".")[2] in changed:
            raise config.unsupported(f"adapting {module}", _ADVICE)
        divisor = math.sqrt(len(down)) if config.flag("use_rslora", False) else len(down)
        yield _Change(f"{matrix}.weight", down, _in_gguf_order(up, matrix, base), _alpha(config, module) / divisor)


def _equals_base(copy: Tensor, module: str, base: ModelFile) -> bool:
    """PEFT saves the base's own matrix beside an adapter on `lm_head`. One that was resized or trained differs."""
    is_untied_head = module == "lm_head" and "output.weight" in base.tensors
    original = base.tensors["output.weight" if is_untied_head else "token_embd.weight"]
    if copy.shape != original.shape or copy.type not in FLOAT_TYPES:
        return False
    rows = range(0, copy.rows, max(1, copy.rows // _COMPARED_ROWS))
    ours = np.concatenate([original.slice_rows(row, row + 1).to_array() for row in rows])
    theirs = np.concatenate([copy.slice_rows(row, row + 1).to_array() for row in rows])
    bits = 8 * original.row_bytes / original.shape[-1]
    tolerance = max(0.01, 3 / 2**bits)  # what rounding to so few bits may cost
    return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours))


def _pairs(
    fields: Fields, tensors: Mapping[str, Tensor], pattern: re.Pattern[str]
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each changed matrix's name, with its two factors."""
    halves: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        half = pattern.fullmatch(name)
        readable = tensor.type in FLOAT_TYPES or tensor.type in FORMATS
        if not half or len(tensor.shape) != 2 or not readable or "token_embd" in name:
            raise fields.unsupported(f"an adapter with the {tensor.type.name} tensor {name}", _ADVICE)
        halves[half["matrix"]][half["half"].lower()] = tensor
    for matrix, pair in halves.items():
        if len(pair) < 2 or pair["a"].shape[0] != pair["b"].shape[1] or 0 in pair["a"].shape + pair["b"].shape:
            raise fields.damaged(f"the factors of {matrix} are incomplete or of different ranks")
        if (rank := pair["a"].shape[0]) > MAX_RANK:
            raise fields.unsupported(f"the rank {rank:,} of {matrix}", f"the limit is {MAX_RANK:,}")
        yield matrix, pair["a"].to_array().copy(), pair["b"].to_array()


def _name_map(base: ModelFile) -> gguf.TensorNameMap:
    name = base.metadata["general.architecture"]
    known = {spelling: key for key, spelling in gguf.MODEL_ARCH_NAMES.items()}
    architecture = known.get(name, gguf.MODEL_ARCH.LLAMA)  # the package may be older than the architecture
    return gguf.get_tensor_name_map(architecture, int(base.metadata[f"{name}.block_count"]))


def _gguf_name(names: gguf.TensorNameMap, module: str) -> str | None:
    module = module.replace("language_model.", "")
    if module == "lm_head":  # the map leaves it out for architectures that always tie it
        return "output"
    spellings = (module, f"model.{module}", module.partition(".")[2])
    return next(filter(None, map(names.get_name, spellings)), None)


def _alpha(config: Fields, module: str) -> float:
    """PEFT takes the first key of `alpha_pattern` that ends the module's name."""
    overrides = config.section("alpha_pattern")
    for key in (name.removeprefix(overrides.prefix) for name in overrides.values):
        if not re.fullmatch(r"[\w.]+", key):
            raise config.unsupported(f"the regular expression {key!r:.80} in alpha_pattern", "list the modules by name")
        if f".{module}".endswith(f".{key}"):
            return overrides.number(key)
    return config.number("lora_alpha", 8)


def _in_gguf_order(up: np.ndarray, matrix: str, base: ModelFile) -> np.ndarray:
    architecture = base.metadata["general.architecture"]
    if not architectures.of_file(Fields(base.path, base.metadata)).interleaves_pairs or not matrix.endswith(
        (".attn_q", ".attn_k")
    ):
        return up
    sizes = Fields(base.path, base.metadata, f"{architecture}.")
    usual_size = sizes.count("embedding_length") // sizes.count("attention.head_count")
    heads = max(1, len(up) // sizes.count("attention.key_length", usual_size))
    return up if len(up) % (2 * heads) else up[interleaved_rows(len(up), heads)]  # a wrong shape is refused later
