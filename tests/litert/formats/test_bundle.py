import struct
import zipfile
import zlib

import pytest
from ai_edge_litert import schema_py_generated as schema

from ovenbird import ModelError
from ovenbird.base.options import Options
from ovenbird.formats.open_file import OpenFile
from ovenbird.litert.formats.bundle import read_bundle
from ovenbird.loading.readers import load_model
from tests.litert.formats import writers
from tests.litert.formats.writers import GRAPH, TOKENIZER_JSON, bundle, edited_graph, fixture_member, gemma_bin, task
from tests.support import fixture_path


def fixture(name):
    return fixture_path(f"litert/{name}").read_bytes()


@pytest.mark.parametrize("name", ["llama-f32.task", "llama-int8-embedder.litertlm"])
def test_sections_are_views_of_the_mapped_file(name):
    read = read_bundle(file := OpenFile(fixture_path(f"litert/{name}")))
    assert read.model.decoder.section.data.file is file
    assert read.model.decoder.signatures["decode"].outputs["logits"] == ("float32", (1, 1, 288))


def test_a_zip_without_the_leading_zeros_is_a_task_too(tmp_path):
    assert read_bundle(OpenFile(writers.saved(tmp_path, task()))).text.start == "<s>"


def test_the_graph_for_the_cpu_is_chosen_among_several(tmp_path):
    for_gpu = (GRAPH, b"not for us", {"model_type": "TF_LITE_PREFILL_DECODE", "backend_constraint": "gpu"})
    assert read_bundle(OpenFile(writers.saved(tmp_path, bundle(None, for_gpu)))).model.decoder.signatures


def _only(graph, **items):
    return writers.litertlm((GRAPH, graph, items))


def _compressed(declared, content):
    return bundle(tokenizer=(TOKENIZER_JSON, struct.pack("<Q", declared) + zlib.compress(content)))


def _with_operator(**fields):
    return bundle(graph=edited_graph(lambda model: model.operatorCodes.append(schema.OperatorCodeT(**fields))))


def _with_input(name, **changes):
    def edit(model):
        for signature in model.signatureDefs:
            [entry] = [entry for entry in signature.inputs if entry.name == name]
            entry.name = changes.get("name_now", name)
            tensor = model.subgraphs[signature.subgraphIndex].tensors[entry.tensorIndex]
            tensor.shape = changes.get("shape", tensor.shape)

    return bundle(graph=edited_graph(edit))


BAD_FILES = {
    "GPU .bin": (lambda: gemma_bin("gemma", backend=b"gpu"), "only for GPUs or the web.*file for CPUs"),
    "web .litertlm": (lambda: _only(b"", model_type="tf_lite_artisan_text_decoder"), "only for GPUs or the web"),
    "GPU .litertlm": (lambda: _only(b"", backend_constraint="GPU"), "only for GPUs"),
    "GPU .task": (lambda: task(TF_LITE_PREFILL_DECODE=gemma_bin("gemma", backend=b"gpu")), "only for GPUs"),
    "NPU constraint": (lambda: _only(b"", backend_constraint="npu"), "only for an NPU"),
    "NPU operator": (lambda: _with_operator(builtinCode=32, customCode="DISPATCH_OP"), "only for an NPU"),
    "Phi-2": (lambda: gemma_bin("gemma", model_type=11), "Phi-2.*only Gemma.*GGUF"),
    "unknown type": (lambda: gemma_bin("gemma", model_type=99), "type 99"),
    "bare graph": (lambda: fixture_member("TF_LITE_PREFILL_DECODE"), "bare TFLite.*tokenizer.*litertlm"),
    "other zip": (lambda: task(TF_LITE_PREFILL_DECODE=None), "no language model's .task"),
    "no decoder": (lambda: _only(b"", model_type="tf_lite_embedder"), "no language model"),
    "no tokenizer": (lambda: task(TOKENIZER_MODEL=None), "no tokenizer"),
    "no metadata": (lambda: task(METADATA=None), "no metadata"),
    "next version": (lambda: writers.litertlm(version=2), r"version 2\.7\.0.*upgrade"),
    "external weights": (lambda: bundle(None, (writers.EXTERNAL_WEIGHTS, b"")), "outside its graph"),
    "deflated": (lambda: task(compression=zipfile.ZIP_DEFLATED), "compressed.*zip -0"),
    "cut header": (lambda: fixture("llama-int4b32.litertlm")[:20], "cut short.*header"),
    "cut .litertlm": (lambda: fixture("llama-int4b32.litertlm")[:-1], "cut short.*tf_lite_prefill_decode"),
    "cut .task": (lambda: fixture("llama-f32.task")[:500_000], "cut short.*zip directory"),
    "cut .bin": (lambda: gemma_bin("gemma")[:200_000], "cut short.*should end at byte"),
    "not a graph": (lambda: bundle(graph=bytes(64)), "not a TFLite model"),
    "bad metadata": (lambda: bundle(b"\xff"), "LlmMetadata cannot be read"),
    "bad SentencePiece": (lambda: task(TOKENIZER_MODEL=b"\x0a\xff"), "SentencePiece model cannot be read"),
    "huge tokenizer": (lambda: _compressed(1 << 40, b"{}"), "tokenizer is too large"),
    "zip bomb": (lambda: _compressed(100, bytes(1 << 24)), "does not unpack to the 100 bytes"),
    "stop beyond the vocabulary": (lambda: bundle(writers.proto((2, writers.token_ids(288)))), "names token 288"),
    "loop": (lambda: _with_operator(builtinCode=schema.BuiltinOperator.WHILE), "a loop"),
    "unknown input": (lambda: _with_input(b"mask", name_now="alibi"), "input alibi.*default options"),
    "no window": (lambda: _with_input(b"mask", name_now="local_mask"), "local mask.*no window"),
    "state": (lambda: _with_input(b"mask", name_now="kv_cache_c_3"), "recurrent state"),
    "other mask": (lambda: _with_input(b"mask", shape=[1, 1, 1, 129]), r"input mask, float32 \[1, 1, 1, 129\]"),
    "huge cache": (lambda: _with_input(b"kv_cache_k_0", shape=[1, 2, 128, 1 << 30]), "more than the free memory"),
    "no embedder": (lambda: _with_input(b"tokens", name_now="embeddings"), "no input for tokens"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_gets_a_message_that_names_it_and_the_cause(case, tmp_path):
    make, message = BAD_FILES[case]
    path = writers.saved(tmp_path, make())
    with pytest.raises(ModelError, match=message) as refusal:
        load_model(path, Options())
    assert str(path) in str(refusal.value)
