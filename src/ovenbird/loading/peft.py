"""PEFT's folders, read as changes to the matrices of a GGUF file."""

import math
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_json, read_safetensors
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quants import FLOAT_TYPES
from ovenbird.formats.tensor import Tensor
from ovenbird.loading.tuning import HEAD, TABLE, Rows, Tuning, factor_pairs
from ovenbird.models import architectures
from ovenbird.models.convert.mapping import interleaved_rows

if TYPE_CHECKING:
    from gguf import TensorNameMap

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"

_ADVICE = "merge it with PEFT"
_VARIANTS = (
    "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "arrow_config", "kasa_config",
    "layer_replication",
)  # fmt: skip
_CHANGED_BASE = ("pissa", "olora", "corda", "lora_ga", "astra")  # these start by taking a part out of the base weights
_OTHER_SENSES = re.compile(
    r"\.(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|embed_(vision|audio))\."
)
_MODULE = r"base_model\.model\.(?P<matrix>.+?)"
_HALF = re.compile(_MODULE + r"\.lora_(embedding_)?(?P<half>[AB])(\.weight)?")
_WHOLE = re.compile(_MODULE + r"(\.token_adapter)?(\.base_layer)?\.weight")
_ROWS = re.compile(_MODULE + r"(\.token_adapter)?\.trainable_tokens_delta")
_LENGTHS = re.compile(_MODULE + r"\.lora_magnitude_vector(\.weight)?")


def base_of(folder: Path) -> str:
    """The model that an adapter was trained on, as PEFT noted it."""
    config = read_json(folder / CONFIG)
    name = config.get("base_model_name_or_path")
    if not (isinstance(name, str) and name):
        raise ModelError(f"{folder / CONFIG} does not name its base model; give that as `base`")
    if (revision := config.get("revision")) not in (None, "main"):
        raise ModelError(f"{folder} was trained on revision {revision!s:.80} of {name:.200}; give a copy as `base`")
    return name


def read_peft(folder: Path, base: ModelFile) -> Tuning:
    """Only the metadata of `base` and the names of its tensors are read."""
    config = Fields(folder / CONFIG, read_json(folder / CONFIG))
    config.choice("peft_type", ["LORA", "TRAINABLE_TOKENS"])
    config.choice("bias", ["none"], "none")
    config.refuse(*(key for key in _VARIANTS if config.values.get(key)))
    if (start := str(config.values.get("init_lora_weights")).lower()).startswith(_CHANGED_BASE):
        raise config.unsupported(f"init_lora_weights = {start:.40}", "save it converted to a plain LoRA")
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        raise ModelError(f"{folder} has only pickled weights, which are unsafe to open; save them as safetensors")

    reader = _Reader(config, base, Tuning(folder))
    halves = {}
    for name, tensor in read_safetensors(folder / WEIGHTS).items():
        if not (_OTHER_SENSES.search(name) or reader.take(name, tensor)):
            halves[name] = tensor
    for module, a, b in factor_pairs(config, halves, _HALF):
        reader.add_factors(module, a, b)
    if config.values.get("use_dora") and reader.tuning.lengths.keys() != reader.tuning.changes.keys():
        raise config.damaged("use_dora is set, but a matrix has no magnitudes")
    if HEAD not in base.tensors:
        reader.follow_tying()
    return reader.tuning


class _Reader:
    def __init__(self, config: Fields, base: ModelFile, tuning: Tuning) -> None:
        self.tuning = tuning
        self._config = config
        self._base = base
        self._names = _name_map(base)
        self._changed = architectures.of_file(Fields(base.path, base.metadata)).changed_matrices

    def take(self, name: str, tensor: Tensor) -> bool:
        """Note a tensor that is no half of a low-rank pair. Returns whether it was one of those."""
        if _HALF.fullmatch(name) or tensor.type not in FLOAT_TYPES:
            return False
        if (found := _LENGTHS.fullmatch(name)) and len(tensor.shape) == 1:
            if (matrix := self._matrix(found["matrix"])) == TABLE:
                raise self._config.unsupported("DoRA on the embeddings", _ADVICE)
            self.tuning.lengths[matrix] = _in_gguf_order(tensor.to_array(), matrix, self._base)
            self.tuning.check_finite(matrix, self.tuning.lengths[matrix])
        elif (found := _ROWS.fullmatch(name)) and len(tensor.shape) == 2:
            matrix = self._embeddings(found["matrix"])
            self.tuning.rows[matrix] = Rows(self._trained_tokens(found["matrix"], tensor.rows), tensor.to_array())
            self.tuning.check_finite(matrix, self.tuning.rows[matrix].values)
        elif (found := _WHOLE.fullmatch(name)) and len(tensor.shape) == 2:
            saved = self._config.values.get("modules_to_save")
            is_trained = isinstance(saved, list) and any(found["matrix"].endswith(str(each)) for each in saved)
            (self.tuning.trained if is_trained else self.tuning.copies)[self._embeddings(found["matrix"])] = tensor
        else:
            return False
        return True

    def add_factors(self, module: str, a: np.ndarray, b: np.ndarray) -> None:
        matrix = self._matrix(module)
        divisor = math.sqrt(len(a)) if self._config.flag("use_rslora", False) else len(a)
        factor = _alpha(self._config, module) / divisor
        if matrix == TABLE:  # PEFT's factors are those of its transpose
            self.tuning.add(matrix, b.T, a.T, factor)
        else:
            self.tuning.add(matrix, a, _in_gguf_order(b, matrix, self._base), factor)

    def follow_tying(self) -> None:
        """Where the base ties its two uses of the embeddings, PEFT saves what they share once."""
        tuning = self.tuning
        shared: list[dict] = [tuning.copies, tuning.rows]
        if self._config.values.get("ensure_weight_tying"):
            shared += [tuning.trained, tuning.changes]
        for found in shared:
            if first := found.get(TABLE) or found.get(HEAD):
                found.setdefault(TABLE, first)
                found.setdefault(HEAD, first)

    def _matrix(self, module: str) -> str:
        # Conversion fuses the delta net's matrices and reorders their heads.
        matrix = None if ".linear_attn." in module else _gguf_name(self._names, module)
        if matrix is None and ".linear_attn." not in module:
            raise self._config.unsupported(f"adapting {module}", f"if this is the right base, {_ADVICE}")
        if matrix is None or matrix.rpartition(".")[2] in self._changed:
            raise self._config.unsupported(f"adapting {module}", _ADVICE)
        return f"{matrix}.weight"

    def _embeddings(self, module: str) -> str:
        """Conversion leaves these two as they are. Any other whole tensor may need a change that is not known here."""
        if (matrix := self._matrix(module)) not in (TABLE, HEAD):
            raise self._config.unsupported(f"an adapter with its own values for {module}", _ADVICE)
        return matrix

    def _trained_tokens(self, module: str, count: int) -> np.ndarray:
        tokens = self._config.values.get("trainable_token_indices") or self._config.values.get("token_indices")
        if isinstance(tokens, dict):
            tokens = next((listed for key, listed in tokens.items() if module.endswith(key)), None)
        is_valid = isinstance(tokens, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in tokens)
        if not (is_valid and tokens and len(tokens) == len(set(tokens)) == count):
            raise self._config.damaged(f"trainable_token_indices must list the {count} trained tokens of {module}")
        return np.array(tokens)


def _name_map(base: ModelFile) -> "TensorNameMap":
    import gguf  # slow to import

    name = base.metadata["general.architecture"]
    known = {spelling: key for key, spelling in gguf.MODEL_ARCH_NAMES.items()}
    architecture = known.get(name, gguf.MODEL_ARCH.LLAMA)  # the package may be older than the architecture
    return gguf.get_tensor_name_map(architecture, int(base.metadata[f"{name}.block_count"]))


def _gguf_name(names: "TensorNameMap", module: str) -> str | None:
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
        (".attn_q.weight", ".attn_k.weight")
    ):
        return up
    sizes = Fields(base.path, base.metadata, f"{architecture}.")
    usual_size = sizes.count("embedding_length") // sizes.count("attention.head_count")
    heads = max(1, len(up) // sizes.count("attention.key_length", usual_size))
    return up if len(up) % (2 * heads) else up[interleaved_rows(len(up), heads)]  # a wrong shape is refused later
