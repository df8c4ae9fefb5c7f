"""A model file as an architecture sees it: checked settings, and tensors whose shapes must agree with them."""

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np

from ovenbird import graph as g
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quants import WEIGHT_TYPES
from ovenbird.formats.tensor import Tensor, TensorType
from ovenbird.models.media import MediaPorts

log = logging.getLogger(__name__)

Pooling = Literal["mean", "cls", "last"]
POOLINGS: tuple[Pooling | None, ...] = (None, "mean", "cls", "last")  # in the order of GGUF's numbers
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096
_LAYER_TENSOR = re.compile(r"blk\.(\d{1,9})\.(.+)")
_OTHER_PARTS = re.compile(
    r"""(v|a|mm\.a|model\.vision_tower)\.   # towers, which Ollama keeps in the model's file
      | (nextn|mtp)\.                        # heads that draft tokens
      | .*(rot_embd|inv_freq|rope_freqs|rope_factors_)  # RoPE's tables, where the settings or no layer needs them
    """,
    re.VERBOSE,
)


class Reader(Fields):
    """A checked view of a model file's settings and tensors, which notes the tensors that are used.

    Keys are given without the architecture's name, and tensors without "blk.N.".
    The reader of a layer, from `block`, sees that layer's tensors, and its entry of any setting that is a list.
    """

    def __init__(self, file: ModelFile, architecture: str, context_length: int | None) -> None:
        super().__init__(file.path, file.metadata, f"{architecture}.")
        self.index: int | None = None
        self.width = self.count("embedding_length")
        self._stored_layers = self.count("block_count", most=MAX_LAYERS)
        self.layers = self._stored_layers - self.count("nextn_predict_layers", 0, least=0, most=self._stored_layers - 1)
        self.trained_context = self.count("context_length")
        self.context_length = context_length or self.trained_context
        self.tokens = g.tokens()
        self.positions = g.positions()
        self._output_rows = g.output_rows()
        self.media: MediaPorts | None = None
        self._tensors = file.tensors
        self._nodes: dict[str, g.Node] = {}
        self._accounted: set[str] = set()

    def block(self, index: int | None) -> Self:
        """The reader of one layer, or of the whole model for `None`."""
        block = copy.copy(self)
        block.index = index
        return block

    @property
    def layer(self) -> int:
        assert self.index is not None
        return self.index

    def ends_period(self, period: int) -> bool:
        return (self.layer + 1) % period == 0

    def assume(self, settings: Mapping[str, Any]) -> None:
        """Values for settings that some converters leave out."""
        self.values = {**{self.prefix + key: value for key, value in settings.items()}, **self.values}

    def name(self, name: str) -> str:
        """The full name of one of this layer's tensors or cache slots."""
        return name if self.index is None else f"blk.{self.index}.{name}"

    def wanted(self, x: g.Node) -> g.Node:
        """Once the last layer has mixed its tokens, only the rows whose results were asked for go on."""
        return g.get_rows(x, self._output_rows) if self.index == self.layers - 1 else x

    def has(self, name: str) -> bool:
        return self.name(name) in self._tensors

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        """The tensor, which must have this shape. `None` stands for any length."""
        name = self.name(name)
        if name not in self._tensors:
            raise self.damaged(f"the tensor {name} is missing")
        tensor = self._tensors[name]
        found = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape  # GGUF writers drop leading ones, or keep more
        while len(found) > len(shape) and found[0] == 1:
            found = found[1:]
        if len(found) != len(shape) or 0 in found or any(n not in (None, m) for n, m in zip(shape, found, strict=True)):
            implied = str(list(shape)).replace("None", "any")
            raise self.damaged(f"the tensor {name} has the shape {list(found)}, but {self._sizes()} imply {implied}")
        if tensor.type not in WEIGHT_TYPES:
            raise self.unsupported(f"the weight type {tensor.type.name} of {name}", "choose another quantisation")
        self._accounted.add(name)
        return tensor if found == tensor.shape else replace(tensor, shape=found)

    def weight(self, name: str, *shape: int | None) -> g.Node:
        """`tensor` as a node. A tensor that is used twice, like a tied embedding, is one node."""
        tensor = self.tensor(name, *shape)
        if tensor.name not in self._nodes:
            self._nodes[tensor.name] = g.weight(tensor)
        return self._nodes[tensor.name]

    def array(self, name: str, *shape: int) -> np.ndarray:
        """The values of a small tensor that shapes the graph, such as RoPE's factors."""
        return self.tensor(name, *shape).to_array().astype(np.float64)

    def integers(self, name: str) -> np.ndarray:
        """A vector of whole numbers, stored as such or as floats."""
        tensor = self._tensors.get(self.name(name))
        if tensor is None or tensor.type != TensorType.I64 or not tensor.nbytes:
            return np.nan_to_num(self.tensor(name, None).to_array()).clip(-1, 2**31).astype(np.int64)
        return tensor.data.view("<i8")

    def skip(self, *names: str) -> None:
        """Declare that these tensors, if they are there, have no effect."""
        self._accounted.update(map(self.name, names))

    def skip_part(self, prefix: str) -> None:
        """The same for every tensor whose name starts so."""
        self._accounted.update(name for name in self._tensors if name.startswith(prefix))

    def check_leftovers(self) -> None:
        """A tensor that the graph left out means a variant whose result would be wrong, unless it is another part's."""
        leftovers = [name for name in self._tensors if name not in self._accounted]
        in_layers = {name: match for name in leftovers if (match := _LAYER_TENSOR.fullmatch(name))}
        predictors = {int(match[1]) for match in in_layers.values() if match[2].startswith("nextn.")}
        for name in leftovers:
            match = in_layers.get(name)
            if _OTHER_PARTS.match(match[2] if match else name):
                continue
            if not match or int(match[1]) < self.layers:
                raise self.unsupported(f"a {self.prefix[:-1]} model with the tensor {name}")
            if int(match[1]) >= self._stored_layers and int(match[1]) not in predictors:
                raise self.damaged(f"{self.prefix}block_count is {self._stored_layers}, but it has the tensor {name}")
        if leftovers:
            log.info("%s: %d tensors are not used, such as %s", self.source, len(leftovers), leftovers[0])

    def _scalar(self, key: str, default: Any) -> Any:
        if self.index is not None and self.is_list(key):
            length = self.layers if len(self.values[self.prefix + key]) == self.layers else self._stored_layers
            return self.entry(key, length, self.index)._scalar("", None)
        return super()._scalar(key, default)

    def _sizes(self) -> str:
        """The settings that a shape may come from."""
        sizes = re.compile(r".*(_length|_count|_size|_kv|_swa|_rank|_kernel|_cache|_input)")
        keys = [key for key in self.values if key.startswith(self.prefix) and sizes.fullmatch(key)]
        keys = [key for key in keys if np.isscalar(self.values[key]) and "rope" not in key and "context" not in key]
        return f"the fields ({', '.join(f'{key} = {self.values[key]}' for key in keys[:16])})"
