"""A two-layer attention model as a TFLite graph, in each of the forms that exporters write, and in NumPy."""

from dataclasses import dataclass

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tests.litert.formats import writers

HEADS, SIZE, LAYERS = 2, 4, 2
WIDTH = HEADS * SIZE
TABLE, PER_LAYER = np.random.default_rng(0).normal(0, 0.7, (2, 288, WIDTH)).astype(np.float32)
INT8_STEP = 1 / 32


@dataclass(frozen=True)
class Toy:
    """`orders` say how keys and values permute [1, position, heads, size]. `mask` is its type, or None."""

    prefills: tuple[int, ...] = (4, 16)
    capacity: int = 50
    orders: tuple[tuple[int, ...], ...] = ((0, 2, 1, 3), (0, 2, 3, 1))
    names: tuple[str, ...] = ("tokens", "input_pos", "mask", "kv_cache_k_{}", "kv_cache_v_{}")
    mask: str | None = "float32"
    embedders: bool = False
    cache_type: str = "float32"

    def logits(self, tokens):
        x = TABLE[tokens] + self.embedders * PER_LAYER[tokens]
        for _ in range(LAYERS):
            weights = np.exp(x @ self._stored(x).T) * np.tri(len(tokens))
            x = x + weights / weights.sum(axis=1, keepdims=True) @ self._stored(x * -0.5)
        return x @ TABLE.T

    def _stored(self, rows):
        return np.clip(np.rint(rows / INT8_STEP), -128, 127) * INT8_STEP if self.cache_type == "int8" else rows

    def bundle(self, *extra):
        graph = _Model()
        for key, length in {**{f"prefill_{length}": length for length in self.prefills}, "decode": 1}.items():
            self._decoder(graph.signature(key), length, with_logits=key == "decode")
        if self.embedders:
            extra += (_embedder("tf_lite_embedder", TABLE), _embedder("tf_lite_per_layer_embedder", PER_LAYER))
        return writers.bundle(None, *extra, graph=writers.pack(graph.model))

    def _decoder(self, g, length, with_logits):
        tokens, positions, mask, *caches = self.names
        rows, scores = (length, WIDTH), (length, self.capacity)
        if self.embedders:
            parts = [g.input(name, "float32", 1, *rows) for name in ("embeddings", "per_layer_embeddings")]
            x = g.reshape(g.op("ADD", (1, *rows), *parts), rows)
        else:
            x = g.reshape(g.op("GATHER", (1, *rows), TABLE, g.input(tokens, "int32", 1, length)), rows)
        positions = g.input(positions, "int32", length)
        if self.mask:
            mask = g.reshape(g.input(mask, self.mask, 1, 1, *scores), scores, self.mask)
        else:
            column = g.reshape(positions, (length, 1), "int32")
            mask = g.op("LESS_EQUAL", scores, np.arange(self.capacity, dtype=np.int32), column, dtype="bool")
        if self.mask != "float32":
            mask = g.op("SELECT_V2", scores, mask, np.float32([0]), np.float32([-1e9]))
        first = g.op("SLICE", (1,), positions, np.int32([0]), np.int32([1]), dtype="int32")
        for layer in range(LAYERS):
            new = (x, g.op("MUL", rows, x, np.float32([-0.5])))
            keys, values = (
                self._cached(g, name.format(layer), order, added, length, first)
                for name, order, added in zip(caches, self.orders, new, strict=True)
            )
            products = g.op("BATCH_MATMUL", scores, x, keys, options=schema.BatchMatMulOptionsT(adjY=True))
            weights = g.op("SOFTMAX", scores, g.op("ADD", scores, products, mask), options=schema.SoftmaxOptionsT(1.0))
            x = g.op("ADD", rows, x, g.op("BATCH_MATMUL", rows, weights, values, options=schema.BatchMatMulOptionsT()))
        if with_logits:
            logits = g.op("BATCH_MATMUL", (1, len(TABLE)), x, TABLE.T.copy(), options=schema.BatchMatMulOptionsT())
            g.output("logits", g.reshape(logits, (1, 1, len(TABLE))))

    def _cached(self, g, name, order, added, length, first):
        """Write the rows into the cache, and return all of it as [position, width]."""
        part, whole = (np.array([1, count, HEADS, SIZE]) for count in (length, self.capacity))
        update = g.op("TRANSPOSE", part[list(order)], g.reshape(added, part), np.int32(order))
        corner = g.op("MUL", (4,), first, np.int32(np.equal(order, 1)), dtype="int32")
        shape = whole[list(order)]
        dtype = self.cache_type
        if dtype == "int8":
            update = g.op("QUANTIZE", part[list(order)], update, dtype=dtype)
        cache = g.op("DYNAMIC_UPDATE_SLICE", shape, g.input(name, dtype, *shape), update, corner, dtype=dtype)
        g.output(name, cache)
        if dtype == "int8":
            cache = g.op("DEQUANTIZE", shape, cache)
        return g.reshape(g.op("TRANSPOSE", whole, cache, np.int32(np.argsort(order))), (self.capacity, WIDTH))


def _embedder(name, table):
    """It takes one token at a time."""
    graph = _Model()
    g = graph.signature("embedder")
    g.output("embeddings", g.op("GATHER", (1, 1, WIDTH), table, g.input("token_ids", "int32", 1, 1)))
    return writers.GRAPH, writers.pack(graph.model), {"model_type": name}


class _Model:
    def __init__(self):
        lists = {name: [] for name in ("operatorCodes", "subgraphs", "signatureDefs")}
        self.model = schema.ModelT(version=3, buffers=[schema.BufferT()], **lists)

    def signature(self, key):
        """What follows is added to this signature."""
        self._graph = schema.SubGraphT(name=key, tensors=[], operators=[], inputs=[], outputs=[])
        self._ports = schema.SignatureDefT([], [], key, len(self.model.subgraphs))
        self.model.subgraphs.append(self._graph)
        self.model.signatureDefs.append(self._ports)
        return self

    def input(self, name, dtype, *shape):
        self._graph.inputs.append(tensor := self._tensor(dtype, shape))
        self._ports.inputs.append(schema.TensorMapT(name, tensor))
        return tensor

    def output(self, name, tensor):
        self._graph.outputs.append(tensor)
        self._ports.outputs.append(schema.TensorMapT(name, tensor))

    def op(self, name, shape, *inputs, dtype="float32", options=None):
        code = getattr(schema.BuiltinOperator, name)
        self.model.operatorCodes.append(schema.OperatorCodeT(deprecatedBuiltinCode=min(code, 127), builtinCode=code))
        tensors = [item if isinstance(item, int) else self._constant(item) for item in inputs]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, tensors, [self._tensor(dtype, shape)])
        if options:
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T"))
        self._graph.operators.append(operator)
        return operator.outputs[0]

    def reshape(self, tensor, shape, dtype="float32"):
        return self.op("RESHAPE", shape, tensor, np.int32(shape), dtype=dtype)

    def _constant(self, values):
        self.model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
        return self._tensor(values.dtype.name, values.shape, len(self.model.buffers) - 1)

    def _tensor(self, dtype, shape, buffer=0):
        index = len(self._graph.tensors)
        self._graph.tensors.append(
            schema.TensorT([int(n) for n in shape], getattr(schema.TensorType, dtype.upper()), buffer, f"t{index}")
        )
        if dtype == "int8":
            self._graph.tensors[-1].quantization = schema.QuantizationParametersT(scale=[INT8_STEP], zeroPoint=[0])
        return index
