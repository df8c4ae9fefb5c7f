"""A model file to a graph."""

import logging
from dataclasses import dataclass

from ovenbird.base.errors import GraphError
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.graph import Graph, ops
from ovenbird.graph.passes.long_rope import LongRope
from ovenbird.models import architectures
from ovenbird.models.architecture import Architecture
from ovenbird.models.head import Head, is_reranker, read_head
from ovenbird.models.layers.rope import long_rope
from ovenbird.models.layers.stack import embedding_table
from ovenbird.models.media import MediaPorts
from ovenbird.models.reader import Reader

__all__ = ["Architecture", "BuiltModel", "build_model"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltModel:
    """A model's graph, and its sizes.

    The graph has the outputs "hidden" [outputs, width] and, unless it is an encoder's, "logits".
    `head` turns the hidden rows into an embedding or a reranker's score.
    A model that is not `causal` needs each sequence whole in one batch.
    """

    graph: Graph
    architecture: Architecture
    trained_context: int
    context_length: int
    vocabulary_size: int
    width: int
    head: Head
    causal: bool
    long_rope: LongRope | None


def build_model(file: ModelFile, context_length: int | None = None, deep_layers: int | None = None) -> BuiltModel:
    """Check the file against its architecture and build its graph. No matrix is read.

    With `deep_layers`, the graph also takes pictures from a tower that has features for so many of its first layers.
    """
    general = Fields(file.path, file.metadata)
    architecture = architectures.of_file(general)
    general.refuse("prism.hadamard.version")  # weights stored rotated, under the usual names
    model = Reader(file, file.metadata["general.architecture"], context_length)
    if deep_layers is not None:
        model.media = MediaPorts(model.width, deep_layers)
    if is_reranker(model):
        model.assume({"embeddings_only": True})
    try:
        graph = Graph(architecture.build(model))
        for_any_length = long_rope(model, graph)
    except GraphError as error:
        raise model.damaged(f"its {model.prefix}* fields do not fit together ({error})") from error
    causal = all(node.op.causal for node in graph.nodes if isinstance(node.op, ops.Attention))
    if causal and not model.flag("attention.causal", True):
        raise model.unsupported(f"{model.prefix}attention.causal = false")
    head = read_head(model)
    model.skip_part("mm.")  # the projector of a tower in the same file
    model.check_leftovers()
    if model.context_length > model.trained_context:
        log.warning("%s was trained on %d tokens; its text may degrade beyond them", file.path, model.trained_context)
    return BuiltModel(
        graph=graph,
        architecture=architecture,
        trained_context=model.trained_context,
        context_length=model.context_length,
        vocabulary_size=graph.outputs["logits"].dim(1) if "logits" in graph.outputs else embedding_table(model).dim(0),
        width=model.width,
        head=head,
        long_rope=for_any_length,
        causal=causal,
    )
