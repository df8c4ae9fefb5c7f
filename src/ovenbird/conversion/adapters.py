"""The two ways to ship a fine-tune: merged into its base model, or as a GGUF adapter."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovenbird.base.errors import ModelError
from ovenbird.formats.gguf_writer import Entry, write_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.loading.adapters import low_rank_changes, read_tuning
from ovenbird.loading.convert_output import FilePlan
from ovenbird.loading.model import Model
from ovenbird.loading.tuning import HEAD, TABLE, Change, Rows, Tuning
from ovenbird.models import build_model
from ovenbird.models.convert.conversion import Planned
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder
from ovenbird.vocabulary.own_pretokenizer import RULES_FIELD
from ovenbird.vocabulary.vocabulary import KEY_PREFIX

log = logging.getLogger(__name__)

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENS = "tokenizer.ggml.tokens"
_ENDS = "tokenizer.ggml.eos_token_ids"
_VOCABULARY_KEYS = tuple(KEY_PREFIX + key for key in ("model", "pre", RULES_FIELD, "scores", "merges", "token_type"))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Merged(Planned):
    """A matrix with a fine-tune's changes, which are made in float32 as its pieces are read."""

    base: Planned
    rows: Rows | None
    change: Change | None
    lengths: np.ndarray | None

    @property
    def type(self) -> TensorType:
        """A small change would be lost in the 8 bits of bfloat16."""
        return TensorType.F32 if self.base.type == TensorType.F32 else TensorType.F16

    def pieces(self) -> Iterator[Tensor]:
        start = 0
        for piece in self.base.pieces():
            stop = start + piece.rows
            values = piece.to_array().copy()
            if self.rows:
                inside = (start <= self.rows.tokens) & (self.rows.tokens < stop)
                values[self.rows.tokens[inside] - start] = self.rows.values[inside]
            if self.change:
                values += self.change.up[start:stop] @ self.change.down
            if self.lengths is not None:
                values *= (self.lengths[start:stop] / np.linalg.norm(values, axis=1).clip(1e-30))[:, None]
            yield Tensor.from_array(piece.name, values)
            start = stop

    def outline(self, name: str) -> Tensor:
        return self.base.outline(name)


def merged(plan: FilePlan, adapter: Path, base: Path) -> FilePlan:
    """The plan with an adapter's changes, and with the tokenizer that was saved beside it. No matrix is read whole."""
    tuning = read_tuning(adapter, _outline(plan, base))
    is_tied = HEAD not in plan.tensors
    originals = {HEAD: plan.tensors[TABLE], **plan.tensors}
    names = {*tuning.copies, *tuning.trained, *tuning.rows, *tuning.changes}
    if not names:
        raise ModelError(f"{adapter} changes no weight of the text model")
    tensors = dict(plan.tensors) | {name: _merged(tuning, name, originals.get(name), base) for name in sorted(names)}
    if is_tied and names & {TABLE, HEAD}:
        head = tensors.pop(HEAD, originals[HEAD])
        if not head.equals(tensors[TABLE]):
            tensors[HEAD] = head

    changed = _vocabulary(tuning, plan.metadata, tensors[TABLE].shape[0], plan.tensors[TABLE].shape[0])
    metadata = {key: value for key, value in plan.metadata.items() if not (changed and key in _VOCABULARY_KEYS)}
    encoded = {key: value for key, value in plan.encoded.items() if key not in changed}
    result = replace(plan, metadata=metadata | changed, tensors=tensors, encoded=encoded)
    build_model(_outline(result, adapter))
    return result


def _outline(plan: FilePlan, path: Path) -> ModelFile:
    return ModelFile(path, plan.metadata, {name: each.outline(name) for name, each in plan.tensors.items()}, digest=str)


def _merged(tuning: Tuning, name: str, original: Planned | None, base: Path) -> Planned:
    whole = tuning.trained.get(name) or tuning.copies.get(name)
    start = Planned.of(whole) if whole else original
    tuning.check_fits(name, start.shape if start else None, base)
    assert start
    return _Merged(
        start.shape,
        start.sources,
        base=start,
        rows=tuning.rows.get(name),
        change=tuning.changes.get(name),
        lengths=tuning.lengths.get(name),
    )


def _vocabulary(tuning: Tuning, metadata: Mapping[str, Any], size: int, base_size: int) -> dict[str, Any]:
    """The metadata that changes with the fine-tune's own tokenizer, if it has one."""
    if not _has_tokenizer(tuning.path):
        if size != base_size:
            raise ModelError(
                f"{tuning.path} has {size:,} tokens and its base {base_size:,}, but no tokenizer says what they are; "
                "save it into that folder with tokenizer.save_pretrained"
            )
        return {}
    changed = metadata_from_folder(tuning.path, size)
    if (key := f"{metadata['general.architecture']}.vocab_size") in metadata:
        changed[key] = size
    if _ENDS in metadata:  # the base's generation_config.json may have named more
        ends = np.union1d(metadata[_ENDS], changed.get(_ENDS, [])).astype(np.int32)
        changed[_ENDS] = ends[ends < size]
    return changed


def _has_tokenizer(path: Path) -> bool:
    return any((path / name).exists() for name in _VOCABULARY_FILES)


def write_adapter(folder: Path, model: Model, target: Path) -> None:
    """A PEFT folder as llama.cpp's kind of adapter. A trained token's row becomes a change of rank one."""
    changes = low_rank_changes(folder, model)
    assert model.file
    if HEAD not in model.file.tensors and changes.keys() & {TABLE, HEAD}:
        log.warning("%s changes tied embeddings, which llama.cpp cannot apply; merge it to run there", target)
    if _has_tokenizer(folder):
        theirs = metadata_from_folder(folder, model.vocabulary_size)[_TOKENS]
        if any(a != b and not a.startswith("[PAD") for a, b in zip(theirs, model.metadata[_TOKENS], strict=False)):
            log.warning("%s spells some tokens anew, which an adapter cannot record; merge it to keep that", folder)

    arrays = {}
    for matrix, (down, up) in sorted(changes.items()):
        arrays[f"{matrix}.lora_a"], arrays[f"{matrix}.lora_b"] = (up, down.T) if matrix == TABLE else (down, up)
    metadata = {
        "general.architecture": model.metadata["general.architecture"],
        "general.type": "adapter",
        "general.name": folder.resolve().name,
        "adapter.type": "lora",
        "adapter.lora.alpha": 0.0,  # none: each matrix's own is in its factors
    }
    entries = {name: Entry(TensorType.F32, array.shape) for name, array in arrays.items()}
    write_gguf(target, metadata, entries, (Tensor.from_array(name, array).data for name, array in arrays.items()))
