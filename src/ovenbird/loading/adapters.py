"""LoRA adapters, from llama.cpp's GGUF files and from PEFT's folders, checked against the model that they are for."""

import hashlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.gguf_header import MAGIC
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import Tensor
from ovenbird.graph.passes.lora import LowRank, adaptable_matrices, lookup_key
from ovenbird.loading import peft
from ovenbird.loading.model import Model
from ovenbird.loading.tuning import HEAD, MAX_RANK, TABLE, Change, Tuning, factor_pairs

_COMPARED_ROWS = 256
_ADVICE = "merge it into its model with `ovenbird convert --lora`"
_GGUF_HALF = re.compile(r"(?P<matrix>.+)\.lora_(?P<half>[ab])")


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that fits its model.

    `weights` has the change to each matrix, with alpha folded in. `digest` hashes them, whatever the format.
    """

    path: Path
    digest: str
    weights: Mapping[str, LowRank] = field(repr=False)


def load_adapter(path: str | os.PathLike[str], model: Model) -> Adapter:
    """`path` is a GGUF file, or a PEFT folder or a file in it."""
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    weights = {}
    digest = hashlib.sha256()
    for matrix, (down, up) in sorted(low_rank_changes(path, model).items()):
        if matrix == TABLE:
            matrix = lookup_key(TABLE)
            down, up = up, down.T
        elif matrix == HEAD and model.file and HEAD not in model.file.tensors:
            matrix = TABLE
        pair = LowRank(Tensor.from_array(f"{matrix}.lora_a", down), Tensor.from_array(f"{matrix}.lora_b", up))
        weights[matrix] = pair
        digest.update(f"{matrix} {pair.down.digest} {pair.up.digest}".encode())
    return Adapter(path, digest.hexdigest(), weights)


def low_rank_changes(path: Path, model: Model) -> dict[str, Change]:
    """All that an adapter does, as additions to matrices. Raises if it does more."""
    if model.graph is None or model.file is None:
        raise ModelError(
            f"{model.name} carries its own graph, to which {path} cannot be added; use a GGUF of the model"
        )
    tuning = read_tuning(path, model.file)
    stored = {TABLE: TABLE, HEAD: HEAD if HEAD in model.file.tensors else TABLE}
    if tuning.lengths:
        raise ModelError(f"{path} has use_dora set, so it cannot be applied as the model runs; {_ADVICE}")
    for matrix, copy in (tuning.copies | tuning.trained).items():
        if matrix in tuning.trained or not _equals_base(copy, model.file.tensors[stored[matrix]]):
            module = "lm_head" if matrix == HEAD else "the embeddings"
            raise ModelError(f"{path} has its own values for {module}, or more tokens than {model.name}; {_ADVICE}")

    shapes = adaptable_matrices(model.graph)
    changes = dict(tuning.changes)
    for matrix in sorted(tuning.changes.keys() | tuning.rows.keys()):
        key = lookup_key(TABLE) if matrix == TABLE else stored.get(matrix, matrix)
        tuning.check_fits(matrix, shapes.get(key), model.name)
    for matrix, (tokens, values) in tuning.rows.items():
        if len(tokens) > MAX_RANK:
            raise ModelError(f"{path} trains {len(tokens):,} tokens, and the limit is {MAX_RANK:,}; {_ADVICE}")
        table = model.file.tensors[stored[matrix]]
        chosen = np.zeros((table.rows, len(tokens)), np.float32)
        chosen[tokens, range(len(tokens))] = 1
        parts = [Change(values - table.take(tokens).to_array(), chosen), *filter(None, [changes.get(matrix)])]
        changes[matrix] = Change(np.vstack([part.down for part in parts]), np.hstack([part.up for part in parts]))
    if not changes:
        raise ModelError(f"{path} changes no weight of the text model")
    return changes


def read_tuning(path: Path, base: ModelFile) -> Tuning:
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return peft.read_peft(path, base)
    if path.name in (peft.CONFIG, peft.WEIGHTS) and not OpenFile(path).starts_with(MAGIC):
        return peft.read_peft(path.parent, base)
    return _read_gguf(path, base)


def _read_gguf(path: Path, base: ModelFile) -> Tuning:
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
    tuning = Tuning(path)
    for matrix, a, b in factor_pairs(fields, file.tensors, _GGUF_HALF):
        factor = alpha / b.shape[1] if alpha else 1
        if matrix == TABLE:
            tuning.add(matrix, b.T, a, factor)
        else:
            tuning.add(matrix, a, b, factor)
    return tuning


def _equals_base(copy: Tensor, original: Tensor) -> bool:
    """PEFT saves the base's own matrix beside an adapter on `lm_head`. One that was resized or trained differs."""
    if copy.shape != original.shape:
        return False
    rows = range(0, copy.rows, max(1, copy.rows // _COMPARED_ROWS))
    ours = np.concatenate([original.slice_rows(row, row + 1).to_array() for row in rows])
    theirs = np.concatenate([copy.slice_rows(row, row + 1).to_array() for row in rows])
    bits = 8 * original.row_bytes / original.shape[-1]
    tolerance = max(0.01, 3 / 2**bits)  # what rounding to so few bits may cost
    return bool(np.linalg.norm(ours - theirs) <= tolerance * np.linalg.norm(ours))
