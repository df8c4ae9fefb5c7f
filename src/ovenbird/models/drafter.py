"""A model's own drafter, from the model's file or from one beside it, to a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from ovenbird import graph as g
from ovenbird.base.errors import GraphError
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph, Node, ops
from ovenbird.graph.passes.drafter import COMMON_LOGITS, HIDDEN, LOGITS, STORED, Features, with_drafter, with_own_slot
from ovenbird.models import architectures, media
from ovenbird.models.architecture import ANY
from ovenbird.models.layers.prediction import Prediction
from ovenbird.models.reader import Reader


@dataclass(frozen=True, kw_only=True, eq=False)
class BuiltDrafter:
    """A drafter's graph, with and without inputs for media.

    `tokens` has the id of each logit, for those of its outputs that lack some of the model's tokens.
    """

    graph: Graph
    with_media: Graph
    features: Features
    tokens: Mapping[str, np.ndarray]

    @cached_property
    def common(self) -> frozenset[int]:
        return frozenset(self.tokens[COMMON_LOGITS].tolist() if COMMON_LOGITS in self.tokens else ())

    @property
    def has_cache(self) -> bool:
        """If not, it reads the model's keys and values."""
        return STORED in self.graph.outputs

    def attached_to(self, model: Graph) -> Graph:
        return with_drafter(model, self.with_media if media.FEATURES in model.inputs else self.graph, self.features)


def has_prediction_layer(file: ModelFile) -> bool:
    """Some files count a layer that their converter left out."""
    return any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


def without_prediction_layers(file: ModelFile) -> ModelFile:
    layers = tuple({name.partition("nextn.")[0] for name in file.tensors if ".nextn." in name})
    return replace(file, tensors={name: each for name, each in file.tensors.items() if not name.startswith(layers)})


def is_drafter(file: ModelFile) -> bool:
    """Whether the file has a drafter and no model."""
    has_first_layer = any(name.startswith("blk.0.") for name in file.tensors)
    architecture = architectures.of_file(Fields(file.path, file.metadata))
    return bool(architecture.drafts_for) or (has_prediction_layer(file) and not has_first_layer)


def build_drafter(file: ModelFile, target: ModelFile, context_length: int, common: Sequence[range]) -> BuiltDrafter:
    """The drafter in `file` for the model in `target`, which may be the same. No matrix is read."""
    general = Fields(file.path, file.metadata)
    architecture = architectures.of_file(general)
    name = file.metadata["general.architecture"]
    target_name = target.metadata["general.architecture"]
    if architecture.build_drafter is None:
        raise general.unsupported(f"the drafter of a {name} model")
    if (architecture.drafts_for or name) not in (target_name, ANY):
        raise general.damaged(f"it is the drafter of a {architecture.drafts_for or name} model, not of {target_name}")

    if architecture.drafts_for:  # all of its layers count as predictors
        file = replace(file, metadata={**file.metadata, f"{name}.nextn_predict_layers": 0})
    else:  # its layer follows the model's, and it takes the model's embeddings and head
        file = replace(file, tensors={**file.tensors, **target.tensors})

    @cache
    def rows_of(head: ops.Weight) -> list[Node]:
        return [g.weight(head.tensor.slice_rows(ids.start, ids.stop)) for ids in common]

    def build(*, sees: bool) -> tuple[Graph, Prediction]:
        assert architecture.build_drafter
        own = Reader(file, name, context_length)
        own.media = media.MediaPorts(own.width, 0) if sees and not architecture.drafts_for else None
        prediction = architecture.build_drafter(own, Reader(target, target_name, context_length))
        head, x = prediction.logits.inputs
        assert isinstance(head.op, ops.Weight)
        outputs = {LOGITS: prediction.logits, HIDDEN: prediction.hidden}
        if common and prediction.tokens is None:
            outputs[COMMON_LOGITS] = g.concat([g.mul_mat(rows, x) for rows in rows_of(head.op)], -1)
        return with_own_slot(Graph(outputs)), prediction

    try:
        graph, prediction = build(sees=False)
        with_media, _ = build(sees=True)
    except GraphError as error:
        raise general.damaged(f"its drafter does not fit the model ({error})") from error
    tokens = {} if prediction.tokens is None else {LOGITS: prediction.tokens}
    if COMMON_LOGITS in graph.outputs:
        tokens[COMMON_LOGITS] = np.concatenate([np.arange(ids.start, ids.stop) for ids in common])
    return BuiltDrafter(graph=graph, with_media=with_media, features=prediction.features, tokens=tokens)
