"""What turns a text's hidden states into its embedding, its labels' probabilities, or a pair's score.

    hidden states -> pooling -> dense layers, if any -> unit length, for most embeddings

The layers see one row for each text, so they run on the host and need no backend.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ovenbird.formats.fields import Fields
from ovenbird.formats.tensor import Tensor
from ovenbird.models.reader import POOLINGS, Pooling, Reader

RANK_POOLING = 4  # GGUF's `pooling_type` of a reranker
FIRST_DENSE = 2  # sentence-transformers numbers its modules, and the encoder and the pooling come first
TOKEN_TYPES = "token_types"  # the graph input that tells a cross-encoder's query (0) from its document (1)

MAX_LABELS = 1 << 20
PROBLEM_TYPES = ("single_label_classification", "multi_label_classification", "regression")  # transformers' names

_erf = np.vectorize(math.erf, otypes=[np.float32])
ACTIVATIONS: Mapping[str, Callable[[np.ndarray], np.ndarray]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": lambda x: sigmoid(x),
}


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))  # which never overflows


@dataclass(frozen=True)
class Dense:
    """A linear layer and its activation. Its values are read from the file when they are first used."""

    weight: Tensor  # [out, in]
    bias: Tensor | None = None
    activation: str = "identity"

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = np.einsum("oi,i->o", self._matrix, x)  # BLAS would start threads that compete with the model's
        return ACTIVATIONS[self.activation](_plus(x, self.bias))

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.weight.to_array()


@dataclass(frozen=True)
class LayerNorm:
    """A layer norm of one row."""

    weight: Tensor
    bias: Tensor | None
    epsilon: float

    def __call__(self, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean()) / np.sqrt(x.var() + self.epsilon)
        return _plus(x * self.weight.to_array(), self.bias)


Layer = Dense | LayerNorm


@dataclass(frozen=True, kw_only=True)
class Head:
    """The pooling and the layers that turn hidden states into an embedding, a reranker's score or logits of labels.

    A score is one number, or the logits of "yes" and "no".
    """

    pooling: Pooling | None = None
    layers: tuple[Layer, ...] = ()
    normalized: bool = True
    reranks: bool = False
    labels: tuple[str, ...] = ()  # of a classifier
    problem_type: str = PROBLEM_TYPES[0]

    # How sentence-transformers prepares a text for this model.
    max_length: int | None = None
    dimensions: int | None = None  # how many of the first values are kept
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    pools_prompt: bool = True
    lowercase: bool = False

    def apply(self, pooled: np.ndarray) -> np.ndarray:
        for layer in self.layers:
            pooled = layer(pooled.astype(np.float32))
        return pooled

    def probabilities(self, pooled: np.ndarray) -> np.ndarray:
        """Of each label. They sum to 1 unless several labels may apply, and a regression's values are left raw."""
        logits = self.apply(pooled)
        if self.problem_type == "regression":
            return logits
        if self.problem_type == "multi_label_classification":
            return sigmoid(logits)
        return np.exp(logits - np.logaddexp.reduce(logits))

    def width(self, hidden_width: int) -> int:
        width = self.layers[-1].weight.shape[0] if self.layers else hidden_width
        return width if self.reranks or self.labels else min(width, self.dimensions or width)


def is_reranker(model: Reader) -> bool:
    """llama.cpp's files of cross-encoders show it by their last matrix alone."""
    return model.has("cls.output.weight") or model.count("pooling_type", 0, least=0) == RANK_POOLING


def read_head(model: Reader) -> Head:
    reranks = is_reranker(model)
    layers = _read_classifier(model) if model.has("cls.output.weight") else _read_projections(model)
    prompts = _read_prompts(model)
    pooling = _read_pooling(model, "classifier.pooling_type" if reranks else "pooling_type")
    if reranks and not (pooling or model.flag("attention.causal", True)):
        pooling = "cls"  # which llama.cpp's files of BERT and RoBERTa leave unsaid
    if pooling == "cls" and model.flag("attention.causal", True):
        problem = "its first token sees no other, so every text would get the same result"
        raise model.unsupported("first-token pooling in a causal model", problem)
    if layers and not (pooling or reranks):
        raise model.unsupported("a projection of each token with no pooling, as in ColBERT,")
    if not reranks:
        model.skip_part("cls.")  # a pooler, or the head that it was trained with
    head = Head(
        pooling=pooling,
        layers=tuple(layers),
        normalized=model.flag("normalize_embeddings", True),
        reranks=reranks,
        max_length=model.count("embedding.max_length", 0, least=0) or None,
        dimensions=model.count("embedding.dimensions", 0, least=0) or None,
        prompts=prompts,
        default_prompt=model.choice("embedding.default_prompt", [*prompts, ""], "") or None,
        pools_prompt=model.flag("embedding.pools_prompt", True),
        lowercase=model.flag("embedding.lowercase", False),
    )
    if reranks and not layers:
        raise model.damaged(f"{model.prefix}pooling_type says that it is a reranker, but cls.output.weight is missing")
    return _with_labels(head, model) if reranks else head


def _with_labels(head: Head, model: Reader) -> Head:
    count = head.width(model.width)
    labels = read_strings(model, "classifier.output_labels") or [f"LABEL_{index}" for index in range(count)]
    if len(labels) != count or len(set(labels)) < count:
        raise model.damaged(f"its classifier has {count} outputs, so its labels must be {count} different names")
    reranks = count == 1 or labels == ["yes", "no"]
    is_causal = model.flag("attention.causal", True)
    if is_causal and not reranks:
        raise model.unsupported(f"a decoder that is a classifier with {count} labels")
    if is_causal or count == 1:
        return head
    problem_type = model.choice("classifier.problem_type", PROBLEM_TYPES, PROBLEM_TYPES[0])
    return replace(head, reranks=reranks, labels=tuple(labels), problem_type=problem_type)


def _read_pooling(model: Reader, key: str) -> Pooling | None:
    return POOLINGS[model.count(key, 0, least=0, most=len(POOLINGS) - 1)]


def _read_classifier(model: Reader) -> list[Layer]:
    layers: list[Layer] = []
    if model.has("cls.weight"):
        activation = model.choice("classifier.activation", ACTIVATIONS, "tanh")
        epsilon = model.number("attention.layer_norm_epsilon", 1e-5)
        layers = _read_dense(model, "cls", model.width, activation, epsilon)
    elif not model.flag("attention.causal", True):  # llama.cpp's converter drops BERT's
        raise model.unsupported(
            "a cross-encoder without its pooler (cls.weight)",
            "its scores would be wrong. Open the checkpoint that it was made from, or convert that with Ovenbird",
        )
    return layers + _read_dense(model, "cls.output", _width_after(layers, model), "identity")


def _read_projections(model: Reader) -> list[Layer]:
    layers: list[Layer] = []
    number = FIRST_DENSE
    while model.has(f"dense_{number}.weight"):
        activation = model.choice(f"dense_{number}.activation", ACTIVATIONS, "identity")
        layers += _read_dense(model, f"dense_{number}", _width_after(layers, model), activation)
        number += 1
    return layers


def _read_dense(model: Reader, name: str, width: int, activation: str, epsilon: float = 1e-5) -> list[Layer]:
    """The layer, and the norm that follows it in some models."""
    weight = model.tensor(f"{name}.weight", None, width)
    size = weight.shape[0]

    def bias_of(layer: str) -> Tensor | None:
        return model.tensor(f"{layer}.bias", size) if model.has(f"{layer}.bias") else None

    layers: list[Layer] = [Dense(weight, bias_of(name), activation)]
    if model.has(f"{name}.norm.weight"):
        layers.append(LayerNorm(model.tensor(f"{name}.norm.weight", size), bias_of(f"{name}.norm"), epsilon))
    return layers


def _width_after(layers: list[Layer], model: Reader) -> int:
    return layers[-1].weight.shape[0] if layers else model.width


def _read_prompts(model: Reader) -> dict[str, str]:
    names = read_strings(model, "embedding.prompt_names")
    prompts = read_strings(model, "embedding.prompts")
    if len(names) != len(prompts):
        raise model.damaged(f"{model.prefix}embedding.prompts must have one text for each of embedding.prompt_names")
    return dict(zip(names, prompts, strict=True))


def read_strings(model: Fields, key: str) -> list[str]:
    if key not in model:
        return []
    strings: list[Any] = list(model.values[model.prefix + key]) if model.is_list(key) else [None]
    if not all(isinstance(string, str) for string in strings):
        raise model.damaged(f"the field {model.prefix}{key} must be a list of strings")
    return strings


def _plus(x: np.ndarray, bias: Tensor | None) -> np.ndarray:
    return x if bias is None else x + bias.to_array()
