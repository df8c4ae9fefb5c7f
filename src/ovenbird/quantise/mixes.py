"""What a name such as Q4_K_M stands for: a type for most matrices, and finer ones for those that matter more.

The K and IQ mixes place their types where llama.cpp does, so that a name gives a file of the size that people expect.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ovenbird.base.errors import OptionError
from ovenbird.formats.quants import WEIGHT_TYPES
from ovenbird.formats.tensor import BLOCK_SIZES
from ovenbird.formats.tensor import TensorType as T

# llama.cpp needs these in float32, like every vector. They are small, and routers are sensitive.
_ALWAYS_F32 = ("norm.", "conv1d.", ".conv.", "ffn_gate_inp", "position_embd.", "token_types.", "cls.")
_TOWERS = ("v.", "a.", "mm.")  # which Ollama keeps in the model's file
# For rows that are no multiple of 256 long: a type with blocks of 32 that is at least as fine.
_NARROW = {T.Q2_K: T.IQ4_NL, T.Q3_K: T.IQ4_NL, T.IQ4_XS: T.IQ4_NL, T.Q4_K: T.Q5_0, T.Q5_K: T.Q5_1, T.Q6_K: T.Q8_0}
_ROLES = {
    "values": re.compile(r"\.attn_(v|qkv|qkv_gate|kv_b)\.weight"),
    "keys": re.compile(r"\.attn_k\.weight"),
    "attention_output": re.compile(r"\.attn_output\.weight"),
    "down": re.compile(r"\.ffn_down"),
}
_LAYER = re.compile(r"blk\.(\d{1,9})\.")


class Shaped(Protocol):
    """A tensor, or the plan of one."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def type(self) -> T: ...


class Place(NamedTuple):
    """A matrix's turn among the `layers` that have one in its role."""

    turn: int
    layers: int
    shares_keys: bool  # four or more query heads share a key head, so the values' matrix is small and matters more

    @property
    def is_early(self) -> bool:
        return self.turn < self.layers // 8

    @property
    def is_favoured(self) -> bool:
        """Half of the layers are: the first and last eighths, and every third between them."""
        return self.is_early or self.turn >= 7 * self.layers // 8 or (self.turn - self.layers // 8) % 3 == 2


Rule = Callable[[Place], T | None]


@dataclass(frozen=True)
class Mix:
    """A choice of types. Each rule may give the matrices in its role another than the `usual` one."""

    name: str
    usual: T
    output: T = T.Q6_K  # errors there reach the logits undamped
    values: Rule | None = None
    attention_output: Rule | None = None
    down: Rule | None = None

    @property
    def file_type(self) -> int:
        from gguf import LlamaFileType  # slow to import

        return LlamaFileType["ALL_F32" if self.usual == T.F32 else f"MOSTLY_{self.name}"]


def _always(kind: T) -> Rule:
    return lambda place: kind


def _early(kind: T) -> Rule:
    return lambda place: kind if place.is_early else None


def _favoured(place: Place) -> T | None:
    return T.Q6_K if place.is_favoured else None


def _shared(kind: T, otherwise: T | None = None) -> Rule:
    return lambda place: kind if place.shares_keys else otherwise


_MIXES = (
    Mix("Q2_K_S", T.Q2_K, values=_shared(T.Q4_K), down=_early(T.Q4_K)),
    Mix("Q2_K", T.Q2_K, values=_shared(T.Q4_K, T.Q3_K), attention_output=_always(T.Q3_K), down=_always(T.Q3_K)),
    Mix("Q3_K_S", T.Q3_K),
    Mix(
        "Q3_K_M",
        T.Q3_K,
        values=lambda place: T.Q5_K if place.turn < 2 else T.Q4_K,
        attention_output=_always(T.Q4_K),
        down=lambda place: T.Q5_K if place.turn < place.layers // 16 else T.Q4_K,
    ),
    Mix("Q3_K_L", T.Q3_K, values=_always(T.Q5_K), attention_output=_always(T.Q5_K), down=_always(T.Q5_K)),
    Mix("IQ4_XS", T.IQ4_XS, values=_shared(T.Q5_K), down=_early(T.Q5_K)),
    Mix("IQ4_NL", T.IQ4_NL, values=_shared(T.Q5_K), down=_early(T.Q5_K)),
    Mix("Q4_K_S", T.Q4_K, values=lambda place: T.Q5_K if place.turn < 4 else None, down=_early(T.Q5_K)),
    Mix("Q4_K_M", T.Q4_K, values=_favoured, down=_favoured),
    Mix("Q5_K_S", T.Q5_K),
    Mix("Q5_K_M", T.Q5_K, values=_favoured, down=_favoured),
    Mix("Q6_K", T.Q6_K),
    *(Mix(kind.name, kind, output=T.Q8_0) for kind in (T.Q4_0, T.Q4_1, T.Q5_0, T.Q5_1, T.Q8_0)),
    *(Mix(kind.name, kind, output=kind) for kind in (T.F16, T.BF16, T.F32)),
)
MIXES = {mix.name.lower(): mix for mix in _MIXES}
_SHORT_NAMES = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}


def find_mix(quantize: object) -> Mix:
    name = quantize.lower() if isinstance(quantize, str) else ""
    if mix := MIXES.get(_SHORT_NAMES.get(name, name)):
        return mix
    raise OptionError(f"quantize must be one of {', '.join(MIXES)}, not {quantize!r:.80}", field="quantize")


def output_name(tensors: Mapping[str, object]) -> str:
    """The matrix that makes the logits."""
    return "output.weight" if "output.weight" in tensors else "token_embd.weight"


def choose_types(
    mix: Mix | None,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Shaped],
    float32: tuple[str, ...] = (),
    *,
    calibrated: bool = False,
) -> dict[str, T]:
    """Each tensor's type in the file. `float32` has parts of the names of further matrices that are never quantised."""
    architecture = metadata["general.architecture"]
    wanted = _wanted_types(mix, metadata, tensors, calibrated) if mix else {}
    types = {}
    for name, tensor in tensors.items():
        is_number = tensor.type in WEIGHT_TYPES
        if not is_number or (architecture != "clip" and name.startswith(_TOWERS)):
            types[name] = tensor.type
        elif len(tensor.shape) == 1 or not name.endswith(".weight") or any(p in name for p in _ALWAYS_F32 + float32):
            types[name] = T.F32
        else:
            types[name] = _fitting(wanted.get(name, tensor.type), tensor)
    return types


def _fitting(kind: T, tensor: Shaped) -> T:
    choices = (kind, _NARROW.get(kind, kind))
    return next((each for each in choices if tensor.shape[-1] % BLOCK_SIZES[each][0] == 0), tensor.type)


def _wanted_types(
    mix: Mix, metadata: Mapping[str, Any], tensors: Mapping[str, Shaped], calibrated: bool
) -> dict[str, T]:
    def setting(key: str) -> int:
        value = metadata.get(f"{metadata['general.architecture']}.{key}", 0)
        return int(value if isinstance(value, int) else value[0])  # some models have one for each layer

    key_heads = setting("attention.head_count_kv")
    shares_keys = 0 < 4 * key_heads <= setting("attention.head_count")
    rules = {"values": mix.values, "attention_output": mix.attention_output, "down": mix.down}
    if calibrated and mix.name.startswith("IQ4"):
        del rules["down"]  # it guards against large inputs, which calibration sees
    if setting("expert_count") == 8 and mix.output == T.Q6_K:  # as in Mixtral, attention is a small part of the file
        rules |= {"values": _always(T.Q8_0), "keys": _always(T.Q8_0)}
        if mix.usual not in (T.Q5_K, T.Q6_K):
            rules["attention_output"] = _always(T.Q5_K)

    types = dict.fromkeys(tensors, mix.usual)
    for role, rule in rules.items():
        layers = {
            name: int(found[1]) for name in tensors if _ROLES[role].search(name) and (found := _LAYER.match(name))
        }
        numbers = range(max(layers.values(), default=0) + 1) if role == "down" else sorted(set(layers.values()))
        for name, layer in layers.items():
            if rule and (kind := rule(Place(numbers.index(layer), len(numbers), shares_keys))):
                types[name] = kind
    return types | {output_name(tensors): mix.output}
