"""A model's own drafter, from the model's file or from one beside it, to a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from ovenbird import graph as g
from ovenbird.base.errors import GraphError
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph, Node, ops
from ovenbird.graph.passes.drafter import COMMON_LOGITS, HIDDEN, LOGITS, STORED, with_drafter, with_own_slot
from ovenbird.models import architectures, media
from ovenbird.models.reader import Reader


@dataclass(frozen=True, kw_only=True, eq=False)
class BuiltDrafter:
    """A drafter's graph, with and without inputs for media. `common` are the ids that `COMMON_LOGITS` are for."""

    graph: Graph
    with_media: Graph
    reads: str
    common: Sequence[range]

    @property
    def has_cache(self) -> bool:
        """If not, it reads the model's keys and values."""
        return STORED in self.graph.outputs

    def attached_to(self, model: Graph) -> Graph:
        return with_drafter(model, self.with_media if media.FEATURES in model.inputs else self.graph, self.reads)


def has_prediction_layer(file: ModelFile) -> bool:
    """Some files count a layer that their converter left out."""
    return any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


def without_prediction_layers(file: ModelFile) -> ModelFile:
    layers = tuple({name.partition("nextn.")[0] for name in file.tensors if ".nextn." in name})
    return replace(file, tensors={name: each for name, each in file.tensors.items() if not name.startswith(layers)})


def is_drafter(file: ModelFile) -> bool:
    """Whether the file has a drafter and no model."""
    has_first_layer = any(name.startswith("blk.0.") for name in file.tensors)
    return "nextn.pre_projection.weight" in file.tensors or (has_prediction_layer(file) and not has_first_layer)


def build_drafter(file: ModelFile, target: ModelFile, context_length: int, common: Sequence[range]) -> BuiltDrafter:
    """The drafter in `file` for the model in `target`, which may be the same. No matrix is read."""
    general = Fields(file.path, file.metadata)
    architecture = architectures.of_file(general)
    name = file.metadata["general.architecture"]
    target_name = target.metadata["general.architecture"]
    if architecture.build_drafter is None:
        raise general.unsupported(f"the drafter of a {name} model")
    if (architecture.drafts_for or name) != target_name:
        raise general.damaged(f"it is the drafter of a {architecture.drafts_for or name} model, not of {target_name}")

    if architecture.drafts_for:  # all of its layers count as predictors
        file = replace(file, metadata={**file.metadata, f"{name}.nextn_predict_layers": 0})
    else:  # its layer follows the model's, and it takes the model's embeddings and head
        file = replace(file, tensors={**file.tensors, **target.tensors})

    @cache
    def rows_of(head: ops.Weight) -> list[Node]:
        return [g.weight(head.tensor.slice_rows(ids.start, ids.stop)) for ids in common]

    def build(*, sees: bool) -> tuple[Graph, str]:
        assert architecture.build_drafter
        own = Reader(file, name, context_length)
        own.media = media.MediaPorts(own.width, 0) if sees else None
        logits, hidden, reads = architecture.build_drafter(own, Reader(target, target_name, context_length))
        head, x = logits.inputs
        assert isinstance(head.op, ops.Weight)
        outputs = {LOGITS: logits, HIDDEN: hidden}
        if common:
            outputs[COMMON_LOGITS] = g.concat([g.mul_mat(rows, x) for rows in rows_of(head.op)], -1)
        return with_own_slot(Graph(outputs)), reads

    try:
        graph, reads = build(sees=False)
        with_media, _ = build(sees=True)
    except GraphError as error:
        raise general.damaged(f"its drafter does not fit the model ({error})") from error
    return BuiltDrafter(graph=graph, with_media=with_media, reads=reads, common=common)
