"""How a GGUF file stores the matrices of quantised checkpoints: as they are in the cache, else in llama.cpp's types."""

import re
from collections.abc import Mapping
from functools import partial

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.derived import ReadRows, adjustments, derived, widened
from ovenbird.formats.grouped import GROUPED
from ovenbird.formats.quants import split_blocks
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.models.convert.conversion import Planned

# The matrices beside which llama.cpp looks for a factor.
_MAY_HAVE_FACTOR = re.compile(
    r"""output\.weight | blk\.\d+\.(attn_(q|k|v|qkv|output|gate) | ffn_(gate|up|down)(_exps|_shexp)?
                                   | ssm_(in|out|alpha|beta))\.weight""",
    re.VERBOSE,
)
# The bits of ggml's plain block types, smallest first. The integers of the first three are centred on zero.
_CENTRED = {TensorType.Q4_0: 4, TensorType.Q5_0: 5, TensorType.Q8_0: 8}
_BIASED = {TensorType.Q4_1: 4, TensorType.Q5_1: 5}
_BLOCK = 32
_MAX_ROUNDING = 0.0005


def storable(
    tensors: Mapping[str, Planned], kinds: Mapping[str, TensorType], for_cache: bool
) -> tuple[dict[str, Planned], dict[str, TensorType]]:
    """The plan and the type to write for each tensor. One that keeps its blocks gets all that goes with them."""
    plans = dict(tensors)
    types = dict(kinds)
    for name, planned in tensors.items():
        if kinds[name] != planned.type:
            continue
        if not for_cache:
            plans[name], types[name] = _for_llama_cpp(name, planned)
        for other, values in _companions(name, plans[name]).items():
            if other in tensors:  # as Gemma 4's router has a factor for each expert already
                values = values * tensors[other].to_array()
            plans[other] = Planned.of(Tensor.from_array(other, values))
            types[other] = TensorType.F32
    return plans, types


def _companions(name: str, planned: Planned) -> dict[str, np.ndarray]:
    """See `formats.adjusted`. A stack has one source for each matrix, or one for all."""
    if planned.type != planned.sources[0].type:  # its pieces are computed from its sources' true values
        return {}
    stem = name.removesuffix(".weight")
    count = planned.shape[0] if len(planned.shape) == 3 else 1
    neutrals = {"scale": np.ones(1), "order": np.arange(planned.shape[-1])[None]}
    by_kind = zip(*map(adjustments, planned.sources), strict=True)
    found = {}
    for (ending, neutral), parts in zip(neutrals.items(), by_kind, strict=True):
        if any(part is not None for part in parts):
            joined = np.concatenate([neutral if part is None else part for part in parts])
            if count % len(joined):
                raise ModelError(f"{name} is made of quantised matrices that cannot be joined; add `quantize`")
            found[f"{stem}.{ending}"] = joined.repeat(count // len(joined), axis=0)
    return found


def _for_llama_cpp(name: str, planned: Planned) -> tuple[Planned, TensorType]:
    """The smallest of ggml's types that holds the same codes, and otherwise float16."""
    companions = _companions(name, planned)
    grouped = GROUPED.get(planned.type.name)
    is_shuffled = any(other.endswith(".order") for other in companions)
    if not grouped and not is_shuffled and (not companions or _MAY_HAVE_FACTOR.fullmatch(name)):
        return planned, planned.type
    if grouped and grouped.family != "FP8" and grouped.group >= _BLOCK and not companions:
        for kind, bits in (_CENTRED if grouped.family == "INT" else _BIASED).items():
            if bits >= grouped.bits and all(_fields(piece, kind) for piece in planned.pieces()):
                return Planned(planned.shape, tuple(_recoded(source, kind) for source in planned.sources)), kind
    return Planned(planned.shape, tuple(map(widened, planned.sources))), TensorType.F16


def _recoded(source: Tensor, kind: TensorType) -> Tensor:
    def blocks(whole: Tensor, rows: slice) -> np.ndarray:
        fields = _fields(whole.slice_rows(rows.start, rows.stop), kind)
        return np.hstack([field.view(np.uint8) for field in fields])

    def open() -> ReadRows:
        return partial(blocks, Tensor(source.name, source.type, source.shape, source.data))

    return derived(source.name, kind, source.shape, open)


def _fields(piece: Tensor, kind: TensorType) -> list[np.ndarray]:
    """The fields of the piece's blocks in that type, or none if it cannot hold them."""
    codes, scales, minimums = split_blocks(piece, _BLOCK)
    assert minimums is not None
    codes = codes.reshape(-1, _BLOCK).astype(np.int16)
    scales = scales.reshape(-1, 1)
    minimums = minimums.reshape(-1, 1)
    bits = (_CENTRED | _BIASED)[kind]
    floats = scales if kind in _CENTRED else np.hstack([scales, -minimums])
    if kind in _CENTRED:
        zero_points = np.divide(minimums, scales, out=np.full_like(scales, 1 << bits - 1), where=scales != 0)
        codes += (1 << bits - 1) - zero_points.astype(np.int16)
    with np.errstate(over="ignore"):
        halves = floats.astype(np.float16)
    is_close = np.linalg.norm(halves - floats) <= _MAX_ROUNDING * np.linalg.norm(floats)
    if not is_close or codes.min() < 0 or codes.max() >= 1 << bits:
        return []
    codes = codes.astype(np.uint8)
    if bits == 8:
        return [halves, codes ^ 128]
    nibbles = codes[:, :16] & 15 | codes[:, 16:] << 4
    return [halves, nibbles] if bits == 4 else [halves, np.packbits(codes >> 4, axis=1, bitorder="little"), nibbles]
