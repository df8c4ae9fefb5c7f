"""What Ovenbird knows of one family of models."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ovenbird.graph import Node
from ovenbird.models.convert.config import Config
from ovenbird.models.convert.conversion import Conversion
from ovenbird.models.layers.prediction import Prediction
from ovenbird.models.reader import Reader

ANY = "*"


@dataclass(frozen=True, eq=False)
class Architecture:
    """A family of models: how to build its graph from a GGUF file, and how to convert its checkpoints to one.

    `model_types` has each `model_type` that it converts, with transformers' defaults for the fields that change the
    result. Of a field that `convert` does not read, any other value is refused.
    An outside package registers one under its `name` in the entry point group `ovenbird.architectures`.
    """

    name: str  # GGUF's `general.architecture`
    build: Callable[[Reader], dict[str, Node]]
    convert: Callable[[Conversion], None] | None = None
    model_types: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    _: KW_ONLY
    wrappers: tuple[str, ...] = ()  # multimodal model types whose text part computes just what this does
    claims: Callable[[Mapping[str, Any]], bool] | None = None  # takes a configuration of another's model type
    derived: Callable[[Config], Mapping[str, Any]] | None = None  # settings that transformers works out from others
    custom_code: tuple[str, ...] = ()  # the classes in `auto_map` that it implements, such as "modeling_phi3.Phi3"
    quantizations: tuple[str, ...] = ()  # the values of `quant_method` that it converts
    integer_tensors: tuple[str, ...] = ()  # the endings of the names of those that it needs from a checkpoint
    float32_tensors: tuple[str, ...] = ()  # parts of the names of its own matrices that are never quantised
    interleaves_pairs: bool = False  # conversion reorders the rows of Q and K, so an adapter's must follow
    changed_matrices: tuple[str, ...] = ()  # those that conversion changes otherwise, so that no PEFT adapter fits
    build_drafter: Callable[[Reader, Reader], Prediction] | None = None  # from the drafter's file and the model's
    drafts_for: str | None = None  # it is no model, but the drafter of those with this architecture, or of `ANY`
    two_way_tokens: int = 0  # the usual size of a picture whose tokens see each other
    takes_deep_features: bool = False  # a picture's features are also added after the first layers
    has_cross_encoders: bool = False  # its checkpoints may be classifiers that score a query and a document
    ranking_question: str | None = None  # for a reranker that answers "yes" or "no", with {query} and {document}
