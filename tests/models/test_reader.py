"""Files that are damaged, unsupported, or written in another converter's dialect."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import ModelError, OptionError
from ovenbird.formats.tensor import Tensor, TensorType, row_bytes
from ovenbird.graph import ops
from ovenbird.models import build_model
from tests.models.running import edited, outputs_of, tiny
from tests.support import MODELS, expected_logits, relative_error

ONES = np.ones(128)


def unreadable(file):
    """`file` with matrices that fail when their bytes are touched."""

    class Unread(Tensor):
        def __post_init__(self):
            pass

    large = {name: t for name, t in file.tensors.items() if t.rows > 8 and not re.search("conv|rel_bias", name)}
    matrices = {name: Unread(name, t.type, t.shape, None) for name, t in large.items()}
    return edited(file, tensors=matrices)


def ops_of(file, kind, context_length=None):
    return [node.op for node in build_model(file, context_length).graph.nodes if isinstance(node.op, kind)]


def assert_matches(model, file):
    tokens, expected = expected_logits(model)
    assert relative_error(outputs_of(file, tokens), expected) < 0.005


def joined(file, layers, target, *parts, axis=0):
    """The changes that fuse `parts` into `target` in each layer."""
    changes = {}
    for layer in range(layers):
        names = [f"blk.{layer}.{part}" for part in parts]
        changes[f"blk.{layer}.{target}"] = np.concatenate([file.tensors[name].to_array() for name in names], axis)
        changes |= dict.fromkeys(names)
    return changes


@pytest.mark.parametrize("model", MODELS)
def test_building_reads_no_matrix(model):
    built = build_model(unreadable(tiny(model)))
    assert (built.vocabulary_size, built.causal, built.head.pooling) == (288, True, None)


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        ("llama", "embedding_length", 256),
        ("llama", "embedding_length", None),
        ("llama", "embedding_length", "128"),
        ("llama", "embedding_length", 128.0),
        ("llama", "feed_forward_length", 32),
        ("llama", "feed_forward_length", np.array([64, 64, 64])),
        ("llama", "vocab_size", 1000),
        ("llama", "block_count", 1),
        ("llama", "block_count", 0),
        ("llama", "block_count", 1 << 40),
        ("llama", "context_length", 0),
        ("llama", "attention.head_count", 8),
        ("llama", "attention.head_count", 0),
        ("llama", "attention.head_count_kv", 3),
        ("llama", "attention.head_count_kv", 4),
        ("llama", "attention.key_length", 1 << 20),
        ("llama", "attention.layer_norm_rms_epsilon", math.nan),
        ("llama", "attention.layer_norm_rms_epsilon", -1.0),
        ("llama", "rope.dimension_count", 64),
        ("llama", "rope.dimension_count", 31),
        ("llama", "rope.freq_base", 0.0),
        ("llama", "rope.freq_base", math.inf),
        ("llama", "rope.scaling.type", "dynamic"),
        ("mixtral", "expert_count", 5),
        ("mixtral", "expert_used_count", 5),
        ("gemma4", "attention.shared_kv_layers", 5),
        ("gemma4", "attention.sliding_window_pattern", np.array([True, False])),
        ("granite", "expert_count", 8),
        ("mamba2", "ssm.group_count", 3),
        ("qwen35", "ssm.time_step_rank", 3),
        ("qwen3", "pooling_type", 4),
        ("lfm2", "shortconv.l_cache", 4),
        ("lfm3", "attention.causal", False),
        ("gpt-oss", "rope.freq_base_swa", 500.0),
        ("deepseek2", "expert_group_count", 1000),
        ("deepseek2", "expert_gating_func", 3),
        ("deepseek2", "attention.temperature_scale", 0.1),
        ("qwen4exp", "ple.layers", np.array([0, 1])),
        ("qwen4exp", "ple.head_offsets", np.array([0, 101, 204, 500])),
        ("inkling2-loop", "loop.start", 1),
    ],
)
def test_a_bad_field_is_named_with_its_file(model, key, value):
    with pytest.raises(ModelError, match=rf"model\.gguf: .*\.{key}\b"):
        build_model(unreadable(edited(tiny(model), {key: value})))


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"/general.architecture": "rwkv7"}, {}, "'rwkv7' is not supported; use one of .*llama"),
        ({"/general.architecture": "__init__"}, {}, "is not supported"),
        ({"/general.architecture": None}, {}, "general.architecture is missing"),
        ({"/prism.hadamard.version": 1}, {}, "hadamard"),
        ({"block_count": 3}, {}, "blk.2.attn_norm.weight is missing"),
        ({}, {"blk.1.ffn_down.weight": None}, "blk.1.ffn_down.weight is missing"),
        ({}, {"blk.0.attn_norm.weight": np.ones((2, 128))}, r"attn_norm.weight has the shape \[2, 128\]"),
        ({}, {"blk.0.attn_sinks.weight": ONES}, "the tensor blk.0.attn_sinks.weight is not supported"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "attn_q_norm.weight is not supported"),
        ({}, {"blk.0.never_heard_of.it": ONES}, "never_heard_of.it is not supported"),
        ({}, {"blk.0.attn_q.scale": ONES}, "attn_q.scale is not supported"),
        ({}, {"dense_3.weight": ONES}, "dense_3.weight is not supported"),
        ({}, {"rope_freqs.weight": np.zeros(16)}, "rope_freqs.weight must hold positive numbers"),
    ],
)
def test_what_cannot_run_is_refused_by_name(fields, tensors, message):
    with pytest.raises(ModelError, match=message):
        build_model(edited(unreadable(tiny("llama")), fields, tensors))


@pytest.mark.parametrize("kind", ["Q8_1", "I32", "F64"])
def test_an_unsupported_weight_type_is_named(kind):
    name, data = "blk.1.ffn_up.weight", np.zeros(64 * row_bytes(TensorType[kind], 128), np.uint8)
    file = edited(tiny("llama"), tensors={name: Tensor(name, TensorType[kind], (64, 128), data)})
    with pytest.raises(ModelError, match=f"weight type {kind} of {name} is not supported"):
        build_model(unreadable(file))


VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-1, 300),
    st.sampled_from([1 << 24, 1 << 63, "yarn", "", ["a"], [[1]]]),
    st.floats(width=32),
    st.lists(st.integers(-1, 64), max_size=7).map(np.array),
)
OPTIONAL_KEYS = (
    "attention.causal", "attention.scale", "attention.sliding_window", "attention.sliding_window_pattern",
    "nextn_predict_layers", "pooling_type", "rope.scaling.factor", "rope.scaling.type", "rope.scaling.yarn_beta_fast",
)  # fmt: skip


@settings(max_examples=400)
@given(st.sampled_from(MODELS), st.data())
def test_any_metadata_gives_a_graph_or_a_model_error(model, data):
    file = tiny(model)
    own = [key.partition(".")[2] for key in file.metadata if not key.startswith(("general", "tokenizer"))]
    changes = data.draw(st.dictionaries(st.sampled_from([*own, *OPTIONAL_KEYS]), VALUES, min_size=1, max_size=2))
    try:
        built = build_model(unreadable(edited(file, changes)))
    except ModelError as error:
        assert str(file.path) in str(error)
    else:
        assert built.vocabulary_size == 288


@pytest.mark.parametrize("counted", [True, False])
def test_prediction_heads_and_vision_towers_are_left_alone(counted):
    names = ["blk.4.attn_norm.weight", "blk.4.nextn.enorm.weight", "mtp.fc.weight", "v.blk.0.attn_q.weight"]
    fields = {"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": np.arange(5) < 3}
    assert_matches("qwen35", edited(tiny("qwen35"), fields if counted else {}, dict.fromkeys(names, ONES)))


@pytest.mark.parametrize(
    ("model", "settings", "tensors", "message"),
    [
        ("qwen3", {}, {"linear.weight": ONES}, "the tensor linear.weight"),
        ("qwen3", {}, {"position_embd.weight": ONES}, "the tensor position_embd.weight"),
        ("lfm2", {"pooling_type": 2}, {}, "first-token pooling in a causal model"),
        ("lfm2", {}, {"dense_2.weight": np.ones((8, 128), np.float32)}, "as in ColBERT"),
        ("mamba2", {"attention.causal": False}, {}, "attention.causal = false"),
    ],
)
def test_nothing_that_shapes_the_result_is_passed_over(model, settings, tensors, message):
    with pytest.raises(ModelError, match=message):
        build_model(edited(tiny(model), settings, tensors))


def test_fused_matrices():
    qwen2, mixtral = tiny("qwen2"), tiny("mixtral")
    parts = [joined(qwen2, 2, f"attn_qkv.{s}", *(f"attn_{part}.{s}" for part in "qkv")) for s in ("weight", "bias")]
    assert_matches("qwen2", edited(qwen2, tensors=parts[0] | parts[1]))
    fused = joined(mixtral, 2, "ffn_gate_up_exps.weight", "ffn_gate_exps.weight", "ffn_up_exps.weight", axis=1)
    assert_matches("mixtral", edited(mixtral, tensors=fused))


def test_older_files_without_layer_patterns():
    assert_matches("smollm3", edited(tiny("smollm3"), {"attention.rope_pattern": None}))
    assert_matches("qwen35", edited(tiny("qwen35"), {"attention.recurrent_layers": None}))


def test_published_files_that_lack_newer_keys():
    assert_matches("gpt-oss", edited(tiny("gpt-oss"), {"rope.scaling.yarn_truncate": None}))
    assert_matches("deepseek2", edited(tiny("deepseek2"), {"expert_gating_func": None, "expert_group_count": None}))


def test_glm_flash_is_known_by_its_depth_and_vocabulary():
    file = tiny("glm47-flash")
    last = {name[6:]: tensor for name, tensor in file.tensors.items() if name.startswith("blk.2.")}
    tensors = {f"blk.{layer}.{name}": tensor for layer in range(3, 47) for name, tensor in last.items()}
    table = Tensor("token_embd.weight", TensorType.F16, (154_880, 128), np.zeros(154_880 * 256, np.uint8))
    tensors |= {"token_embd.weight": table, "output.weight": None}
    real = edited(file, {"block_count": 47, "vocab_size": 154_880, "expert_gating_func": None}, tensors)
    assert ops.Unary("sigmoid") in ops_of(real, ops.Unary)
    assert not ops_of(real, ops.SoftMax)


@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_older_deepseek_files_with_one_matrix_for_keys_and_values(kind):
    file = tiny("deepseek2")
    tensors = {}
    for layer in range(3):
        names = [f"blk.{layer}.attn_{part}_b.weight" for part in ("k", "v", "kv")]
        both = np.concatenate([file.tensors[names[0]].to_array().mT, file.tensors[names[1]].to_array()], axis=1)
        fused = Tensor.from_array(names[2], both.reshape(-1, 32), TensorType[kind])
        tensors |= dict(zip(names, [None, None, fused], strict=True))
    fields = {"attention.key_length_mla": None, "attention.value_length_mla": None, "attention.head_count_kv": 4}
    tokens, expected = expected_logits("deepseek2")
    error = relative_error(outputs_of(edited(file, fields, tensors), tokens), expected)
    assert error < (0.002 if kind == "F16" else 0.05)


def test_gemma4_ignores_keys_and_values_in_layers_that_share_them():
    unused = {f"blk.4.{name}.weight": ONES for name in ("attn_k", "attn_v", "attn_k_norm")}
    assert_matches("gemma4", edited(tiny("gemma4"), tensors=unused))


def renamed(file, names):
    return {new: replace(file.tensors[old], name=new) for old, new in names.items()} | dict.fromkeys(names)


def test_ollamas_gemma3():
    absent = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon"])
    file = edited(tiny("gemma3"), absent | {"rope.local.freq_base": 1e4, "final_logit_softcapping": 1.0})
    assert_matches("gemma3", file)
    larger = ops_of(edited(file, {"context_length": 131072}), ops.Rope)  # 4B and up stretch their global layers
    assert [op.frequencies[0] for op in larger[::2]] == [1, 1, 1, 1, 1, 1 / 8]


def test_ollamas_lfm2_and_qwen35():
    lfm2, qwen35 = tiny("lfm2"), tiny("qwen35moe")
    norm = renamed(lfm2, {"token_embd_norm.weight": "output_norm.weight"})
    assert_matches("lfm2", edited(lfm2, {"feed_forward_length": 96}, norm))
    steps = renamed(qwen35, {f"blk.{layer}.ssm_dt.bias": f"blk.{layer}.ssm_dt" for layer in range(3)})
    fields = {"attention.head_count_kv": np.array([0, 0, 0, 2]), "ssm.v_head_reordered": True, "feed_forward_length": 0}
    assert_matches("qwen35moe", edited(qwen35, fields, steps))


def test_both_spellings_of_ministral_give_one_graph():
    metadata = {key.replace("llama.", "mistral3."): value for key, value in tiny("llama").metadata.items()}
    file = replace(tiny("llama"), metadata=metadata | {"general.architecture": "mistral3"})
    yarn = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 64}
    usual = {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1}
    ollama = {"rope.scaling.mscale_all_dim": 1.0, "rope.scaling_beta": 0.1}
    digests = [build_model(edited(file, yarn | fields)).graph.digest for fields in (usual, ollama, {})]
    assert digests[0] == digests[1] != digests[2]
    assert ops_of(edited(file, yarn | usual), ops.Rope)[0].magnitude == 1


@pytest.mark.parametrize(("model", "layers", "divisor"), [("gemma2", 46, 64), ("gemma3", 62, 64), ("gemma3", 48, 32)])
def test_gemma_27b_scales_queries_by_width_over_heads(model, layers, divisor):
    first = {name[6:]: tensor for name, tensor in tiny(model).tensors.items() if name.startswith("blk.0.")}
    first |= {"attn_q.weight": np.ones((64, 128)), "attn_output.weight": np.ones((128, 64))}
    tensors = {f"blk.{layer}.{name}": tensor for layer in range(layers) for name, tensor in first.items()}
    file = edited(tiny(model), {"block_count": layers, "attention.head_count": 2}, tensors)
    assert {op.scale for op in ops_of(file, ops.Attention)} == {divisor**-0.5}


def test_longrope_follows_the_context_length():
    short, long = (ops_of(tiny("phi3-longrope"), ops.Rope, length)[0].frequencies for length in (64, 65))
    assert short[-1] / long[-1] == pytest.approx(4.6667 / 1.275, rel=1e-4)


def test_only_rope_reaches_beyond_the_trained_context(caplog):
    assert build_model(tiny("llama"), 1024).context_length == 1024
    assert "trained on 512 tokens" in caplog.text
    with pytest.raises(OptionError, match="positions for 256 tokens"):
        build_model(tiny("gpt2"), 257)
