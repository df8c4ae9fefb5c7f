"""Writes Google's formats for tests. Field numbers are spelled out here, apart from the readers' own tables."""

import io
import struct
import zipfile

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ovenbird.formats.gguf import read_gguf
from tests.support import fixture_path

GRAPH, SENTENCEPIECE, METADATA, TOKENIZER_JSON, EXTERNAL_WEIGHTS, EXECUTOR = 3, 4, 5, 6, 7, 9


def proto(*fields):
    """A protobuf message from (number, value) pairs. A nested message is given as bytes."""

    def varint(number):
        number &= (1 << 64) - 1
        return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)

    def encode(number, value):
        if isinstance(value, int):
            return varint(number << 3) + varint(value)
        if isinstance(value, float):
            return varint(number << 3 | 5) + struct.pack("<f", value)
        data = value.encode() if isinstance(value, str) else value
        return varint(number << 3 | 2) + varint(len(data)) + data

    return b"".join(encode(*field) for field in fields)


def token_ids(*ids):
    return proto((1, proto(*((1, token) for token in ids))))


def fixture_member(name):
    """A part of the tiny Llama's `.task`, as Google's bundler wrote it."""
    with zipfile.ZipFile(fixture_path("litert/llama-f32.task")) as archive:
        return archive.read(name)


def task(*, compression=zipfile.ZIP_STORED, **changes):
    """The fixture's `.task` with some members replaced, or left out where they are None."""
    members = {name: fixture_member(name) for name in ("TF_LITE_PREFILL_DECODE", "TOKENIZER_MODEL", "METADATA")}
    with zipfile.ZipFile(target := io.BytesIO(), "w", compression) as archive:
        for name, content in (members | changes).items():
            if content is not None:
                archive.writestr(name, content)
    return target.getvalue()


def litertlm(*sections, version=1):
    """Each section is (type, content) or (type, content, items)."""
    builder, tables, body = flatbuffers.Builder(), [], b""

    def table(*slots):
        builder.StartObject(len(slots))
        for slot, (kind, value) in enumerate(slots):
            getattr(builder, f"Prepend{kind}Slot")(slot, value, 0)
        return builder.EndObject()

    def vector(offsets):
        builder.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    link, block = "UOffsetTRelative", 16384
    for kind, content, *items in sections:
        pairs = [(builder.CreateString(k), table((link, builder.CreateString(v)))) for k, v in dict(*items).items()]
        listed = vector([table((link, key), ("Uint8", 9), (link, value)) for key, value in pairs])
        body += bytes(-len(body) % block)
        start = block + len(body)
        tables.append(table((link, listed), ("Uint64", start), ("Uint64", start + len(content)), ("Uint8", kind)))
        body += content
    builder.Finish(table((link, 0), (link, table((link, vector(tables))))))
    header = builder.Output()
    return (struct.pack("<8s3I4xQ", b"LITERTLM", version, 7, 0, 32 + len(header)) + header).ljust(block, b"\0") + body


def bundle(metadata=None, *extra, graph=None, tokenizer=None):
    """A `.litertlm` of the fixture's graph and tokenizer, unless others are given."""
    return litertlm(
        (METADATA, proto((2, token_ids(2))) if metadata is None else metadata),
        tokenizer or (SENTENCEPIECE, fixture_member("TOKENIZER_MODEL")),
        (GRAPH, graph or fixture_member("TF_LITE_PREFILL_DECODE"), {"model_type": "tf_lite_prefill_decode"}),
        *extra,
    )


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def edited_graph(edit):
    """The fixture's graph after `edit` has changed its objects."""
    data = fixture_member("TF_LITE_PREFILL_DECODE")
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    for buffer in model.buffers:
        if buffer.offset:
            buffer.data, buffer.offset, buffer.size = np.frombuffer(data, np.uint8, buffer.size, buffer.offset), 0, 0
    edit(model)
    return pack(model)


_PARTS = {
    "attn_norm": "pre_layer_norm.scale",
    "post_attention_norm": "post_layer_norm.scale",
    "ffn_norm": "ff_layer.pre_layer_norm.scale",
    "post_ffw_norm": "ff_layer.post_layer_norm.scale",
    "attn_q_norm": "self_attention.q_norm.scale",
    "attn_k_norm": "self_attention.k_norm.scale",
    "attn_q": "self_attention.q.w",
    "attn_k": "self_attention.k.w",
    "attn_v": "self_attention.v.linear.w",
    "attn_output": "self_attention.post.w",
    "ffn_gate": "ff_layer.ffn_layer1_gate.w",
    "ffn_up": "ff_layer.ffn_layer1.w",
    "ffn_down": "ff_layer.ffn_layer2.w",
}
_OUTER = {"token_embd": "params.lm.softmax.logits_ffn.w", "output_norm": "params.lm.final_ln.scale"}
# Each fixture's model type, and its TransformerParameters beyond the sizes that they share.
_GEMMAS = {
    "gemma": (6, [(7, 2), (16, proto((3, 1), (5, 2)))]),
    "gemma2": (18, [(7, 2), (12, proto((2, 8.0))), (16, proto((3, 1), (4, 5.0), (5, 2), (6, 16)))]),
    "gemma3": (27, [(7, 6), (16, proto((3, 1), (5, 2), (6, 16), (7, 1))), (19, 5), (32, 1e6)]),
}


def gemma_tensors(name, bits=32):
    """A Gemma fixture's weights as MediaPipe stores them, and the exact values that they then have, by GGUF name."""
    stored, exact = {}, {}
    for key, tensor in read_gguf(fixture_path(f"models/{name}/model.gguf")).tensors.items():
        *layer, part, _ = key.split(".")
        target = f"params.lm.transformer.x_layers_{layer[1]}.{_PARTS[part]}" if layer else _OUTER[part]
        values = exact[key] = tensor.to_array()
        if values.ndim == 1 or bits == 32:
            stored[target] = (schema.TensorType.FLOAT32, values.shape, values - 1 if values.ndim == 1 else values)
            continue
        scales = np.abs(values).max(axis=1) / np.float32(2 ** (bits - 1) - 1)
        integers = np.round(values / scales[:, None]).astype(np.int8)
        exact[key] = integers * scales[:, None]
        nibbles = (integers + 8).astype(np.uint8)
        data = integers if bits == 8 else nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        stored[target] = (schema.TensorType.INT8 if bits == 8 else schema.TensorType.INT4, values.shape, data)
        stored[f"{target}_quantized_scale"] = (schema.TensorType.FLOAT32, scales.shape, scales)
    return stored, exact


def gemma_bin(name, tensors=None, *, model_type=None, backend=b"cpu", settings=(), added=b""):
    usual_type, own = _GEMMAS[name]
    transformer = proto((3, 128), (4, 64), (5, 32), (6, 4), (9, 2), (11, proto((1, 1), (2, 1))), *own, *settings)
    entries = {
        "odml.infra.proto.LlmParameters": proto((1, transformer), (2, 288), (4, 1), (5, "</s>")) + added,
        "spm_vocab_model": fixture_member("TOKENIZER_MODEL"),
        "backend": backend,
    }
    model, body = schema.ModelT(version=3, buffers=[schema.BufferT()], subgraphs=[schema.SubGraphT(tensors=[])]), b""
    start = 1 << 16

    def place(content):
        nonlocal body
        model.buffers.append(schema.BufferT(offset=start + len(body), size=len(content)))
        body += content + bytes(-len(content) % 64)
        return len(model.buffers) - 1

    for key, (kind, shape, values) in (tensors or gemma_tensors(name)[0]).items():
        tensor = schema.TensorT(name=key, type=kind, shape=list(shape), buffer=place(values.tobytes()))
        model.subgraphs[0].tensors.append(tensor)
    model.metadata = [schema.MetadataT(name=key, buffer=place(content)) for key, content in entries.items()]
    model.metadata.append(schema.MetadataT(name="odml.infra.LlmModelType", buffer=model_type or usual_type))
    return pack(model).ljust(start, b"\0") + body


def saved(folder, content, name="model"):
    """Without a suffix, since only the content may count."""
    (folder / name).write_bytes(content)
    return folder / name
