"""Files respelled the way that Ollama's converter writes them must give what the originals do."""

import re
from dataclasses import replace

import numpy as np
import pytest

from ovenbird import Tokenizer
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.ollama.variants import respell
from ovenbird.loading.readers import load_model
from ovenbird.vocabulary.vocabulary import Vocabulary
from tests.models.running import edited, outputs_of, tiny
from tests.support import expected_logits, llama_cpp_path, relative_error, write_gguf
from tests.vocabulary.test_vocabulary import llama_cpp_cases
from tests.vocabulary.toys import toy_metadata

PRE = "tokenizer.ggml.pre"


def ids_as_scores(file):
    return np.arange(len(file.metadata["tokenizer.ggml.tokens"]), dtype=np.float32)


@pytest.mark.parametrize(
    ("name", "architecture", "fields"),
    [
        ("gemma-4", "gemma4", {"model": "llama", "pre": "gemma4", "add_space_prefix": None, "add_bos_token": False}),
        ("gemma-4", "gemma3", {"model": "llama", "pre": "default", "add_space_prefix": None, "add_bos_token": None}),
        ("llama-bpe", "llama", {"pre": "default", "add_bos_token": None}),
        ("llama-bpe", "llama", {"pre": None}),
        ("qwen2", "qwen2", {"pre": "default"}),
    ],
)
def test_real_vocabularies_give_llama_cpps_ids(name, architecture, fields):
    path = llama_cpp_path(f"models/ggml-vocab-{name}.gguf")
    original = read_gguf(path)
    changes = {f"/tokenizer.ggml.{key}": value for key, value in (fields | {"scores": ids_as_scores(original)}).items()}
    file = respell(edited(original, changes | {"/general.architecture": architecture}))
    vocabulary = Vocabulary.from_metadata(file.metadata, path)
    texts, expected = llama_cpp_cases(path)
    assert [vocabulary.encode(text) for text in texts] == expected
    assert vocabulary.add_bos == (name != "qwen2")


def test_gemma_4_merges_by_its_list_with_a_bos_and_no_added_space(tmp_path):
    tokens = ["<bos>", "a", "b", "c", "\u2581", "ab", "bc"]
    fields = {"model": "llama", "pre": "gemma4", "tokens": tokens, "merges": ["a b", "b c"], "bos_token_id": 0}
    fields |= {"scores": np.arange(len(tokens), dtype=np.float32), "add_bos_token": False}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()} | {"general.architecture": "gemma4"}
    ids = Tokenizer.load(write_gguf(tmp_path / "blob", metadata)).encode("abc", add_bos=True)
    assert [tokens[token] for token in ids] == ["<bos>", "ab", "c"]


@pytest.mark.parametrize(
    ("architecture", "fourth_token", "expected"),
    [("mistral3", "x", "tekken"), ("llama", "[INST]", "tekken"), ("llama", "x", "default")],
)
def test_a_default_pre_tokenizer_is_replaced_only_for_a_known_family(architecture, fourth_token, expected, tmp_path):
    metadata = toy_metadata(pre="default") | {"general.architecture": architecture}
    metadata["tokenizer.ggml.tokens"][3] = fourth_token
    assert respell(read_gguf(write_gguf(tmp_path / "blob", metadata))).metadata[PRE] == expected


def renamed(file, names, architecture=None):
    """`names` maps regular expressions to what they become in the names of tensors."""
    tensors = file.tensors
    for pattern, name in names.items():
        tensors = {re.sub(pattern, name, key): tensor for key, tensor in tensors.items()}
    usual = file.metadata["general.architecture"]
    metadata = {re.sub(rf"^{usual}\.", f"{architecture or usual}.", key): value for key, value in file.metadata.items()}
    return replace(file, tensors=tensors, metadata=metadata | {"general.architecture": architecture or usual})


def test_the_scale_of_gemma_4s_experts_applies(tmp_path, options):
    tokens, _ = expected_logits("gemma4")
    width = tiny("gemma4").metadata["gemma4.embedding_length"]
    shapes = {
        "ffn_gate_inp.weight": (4, width),
        "ffn_gate_up_exps.weight": (4, 64, width),
        "ffn_down_exps.weight": (4, width, 32),
        "ffn_down_exps.scale": (4,),
        "ffn_gate_inp.scale": (width,),
        **{f"{norm}.weight": (width,) for norm in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")},
    }
    experts = {f"blk.0.{name}": np.random.default_rng(0).normal(size=shape) for name, shape in shapes.items()}
    sizes = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
    usual = edited(tiny("gemma4"), sizes, experts)
    file = renamed(usual, {r"ffn_down_exps\.scale": "ffn_gate_inp.per_expert_scale"})
    logits = outputs_of(load_model(write_gguf(tmp_path / "blob", file.metadata, file.tensors), options).file, tokens)
    unscaled = edited(usual, tensors={"blk.0.ffn_down_exps.scale": None})
    assert relative_error(logits, outputs_of(usual, tokens)) == 0
    assert relative_error(logits, outputs_of(unscaled, tokens)) > 0.05


def test_gemma_3_out_of_the_store_has_its_local_rope_and_a_template(tmp_path, options):
    tokens, expected = expected_logits("gemma3")
    metadata = tiny("gemma3").metadata
    changes = {
        "rope.freq_base_swa": None,
        "rope.local.freq_base": metadata["gemma3.rope.freq_base_swa"],
        "/tokenizer.ggml.tokens": [*metadata["tokenizer.ggml.tokens"], "<image_soft_token>"],
        "/tokenizer.ggml.token_type": np.append(metadata["tokenizer.ggml.token_type"], 4),
    }
    file = edited(tiny("gemma3"), changes)
    model = load_model(write_gguf(tmp_path / "blob", file.metadata, file.tensors), options)
    assert relative_error(outputs_of(model.file, tokens), expected) < 0.002
    assert "<start_of_turn>" in model.chat_template
    assert max(model.vocabulary.encode("<image_soft_token>")) < model.vocabulary_size


def test_embedding_gemma(tmp_path, options):
    width = tiny("gemma3").metadata["gemma3.embedding_length"]
    up, down = (np.random.default_rng(0).normal(size=shape) for shape in [(32, width), (width, 32)])
    file = edited(tiny("gemma3"), {"pooling_type": 1}, {"dense.0.weight": up, "dense.1.weight": down})
    file = renamed(file, {"^output_norm": "norm"})
    model = load_model(write_gguf(tmp_path / "blob", file.metadata, file.tensors), options)
    pooled = np.ones(width, np.float32)
    expected = down @ up @ pooled
    assert not model.causal
    assert relative_error(model.head.apply(pooled), expected) < 1e-5
