"""What real sizes have and the fixtures do not, in tiny models that transformers makes on the spot."""

import json
import shutil

import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.convert import convert_checkpoint
from tests.models.running import llama_cpp_logits, outputs_of, randomise
from tests.support import expected_logits, fixture_path, relative_error

pytestmark = pytest.mark.peers

SIZES = {
    "vocab_size": 288, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 16.0, "original_max_position_embeddings": 16}
GEMMA3 = {
    "head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "sliding_window_pattern": 2,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 500.0,
}  # fmt: skip
GEMMA4 = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8,
    "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 288,
}  # fmt: skip
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
QWEN35 = {
    "head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 16,
    "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}  # fmt: skip
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
MINISTRAL = {"head_dim": 16, "sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"]}
MAMBA2 = {"num_heads": 8, "head_dim": 16, "n_groups": 4, "state_size": 16, "chunk_size": 16}
MINISTRAL3 = {
    "head_dim": 32,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5, "beta_fast": 4.0},
}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 13.0]}
PHI4_MINI = {"original_max_position_embeddings": 16, "partial_rotary_factor": 0.75, "rope_scaling": LONGROPE}
GPT_OSS = {
    "head_dim": 16,
    "num_local_experts": 5,
    "num_experts_per_tok": 4,
    "sliding_window": 8,
    "rope_parameters": YARN,
}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 48, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8,
    "v_head_dim": 16, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32,
    "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
GRANITE_H = {
    "layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 16,
    "shared_intermediate_size": 48, "num_local_experts": 0, "num_experts_per_tok": 0, "attention_multiplier": 0.25,
}  # fmt: skip
GRANITE_MICRO = GRANITE_H | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
DEEPSEEK3 = LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
LFM2_MOE = EXPERTS | {
    "layer_types": ["conv", "full_attention"], "num_dense_layers": 0, "use_expert_bias": False, "norm_topk_prob": False,
    "routed_scaling_factor": 1.5,
}  # fmt: skip
NEMOTRON = {
    "head_dim": 32, "mamba_num_heads": 6, "mamba_head_dim": 16, "n_groups": 3, "ssm_state_size": 16, "chunk_size": 16,
    "n_routed_experts": 6, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48,
}  # fmt: skip
LFM3 = {
    "head_dim": 16,
    "layer_types": ["conv", "sliding_attention", "full_attention"],
    "num_hidden_layers": 3,
    "sliding_window": 8,
}
QWEN4_DENSE = QWEN35 | {
    "rope_parameters": QWEN35["rope_parameters"] | {"partial_rotary_factor": 0.25}, "hc_count": 3, "hc_lowrank": 16,
    "indexer_n_heads": 16, "indexer_head_dim": 8, "indexer_budget": 16, "indexer_compress_ratio": 2,
}  # fmt: skip
QWEN4 = QWEN4_DENSE | EXPERTS | {
    "shared_expert_intermediate_size": 48, "output_gate_type": "sigmoid", "ple_layer_ids": [1], "ngram_size": 5,
    "heads_per_ngram": 2, "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "eos_token_id": 35,
}  # fmt: skip
INKLING = {
    "num_hidden_layers": 4, "layer_types": ["hybrid_sliding", "hybrid"] * 2, "head_dim": 16, "swa_head_dim": 32,
    "swa_num_attention_heads": 2, "swa_num_key_value_heads": 1, "vocab_size": 320, "unpadded_vocab_size": 288,
    "sliding_window_size": 8, "rel_extent": 12, "log_scaling_n_floor": 16, "intermediate_size": 32,
    "n_routed_experts": 4, "num_experts_per_tok": 4, "route_scale": 2.0, "n_layers_per_attn_res_block": 1,
}  # fmt: skip
LOOP = {"loop_layer_index_start": 1, "loop_layer_index_end": 4, "loop_num_passes": 2, "loop_gate_rank": 8}
GROUPS = {"n_routed_experts": 12, "n_group": 3, "topk_group": 2}
V2_GROUPS = {"n_routed_experts": 15, "n_group": 5, "topk_group": 2, "topk_method": "group_limited_greedy"}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}
QWEN2_MOE = EXPERTS | {"shared_expert_intermediate_size": 48}
QWEN3_NEXT = QWEN2_MOE | {key: value for key, value in QWEN35.items() if key != "rope_parameters"}
GLM4_MOE = {"head_dim": 32, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
ERNIE_MOE = {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 32}
LLAMA4 = {
    "head_dim": 16, "intermediate_size_mlp": 48, "num_local_experts": 4, "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2, "attention_chunk_size": 10, "floor_scale": 6, "attn_scale": 0.5,
}  # fmt: skip
SCOUT = {"num_hidden_layers": 4, "head_dim": 16, "num_local_experts": 4, "no_rope_layers": [], "rope_parameters": {
    "rope_type": "llama3", "rope_theta": 5e5, "factor": 16.0, "original_max_position_embeddings": 64,
    "low_freq_factor": 1.0, "high_freq_factor": 1.0,
}}  # fmt: skip
FALCON_H1 = {
    "head_dim": 32, "mamba_d_ssm": 96, "mamba_n_heads": 6, "mamba_d_state": 16, "mamba_chunk_size": 16,
    "mamba_norm_before_gate": False, "embedding_multiplier": 5.7, "lm_head_multiplier": 0.04, "key_multiplier": 0.4,
    "attention_in_multiplier": 1.3, "mlp_multipliers": [0.9, 0.6], "ssm_multipliers": [0.35, 0.25, 0.35, 0.5, 0.35],
}  # fmt: skip
GEMMA3N = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8,
    "head_dim": 16, "hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 200, "num_kv_shared_layers": 2,
    "laurel_rank": 8, "altup_num_inputs": 3, "activation_sparsity_pattern": [0.9, 0.5, 0.0, 0.0],
    "intermediate_size": [96, 64, 96, 32],
}  # fmt: skip
HUNYUAN = {"head_dim": 32, "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "alpha": 50.0, "factor": 1.0}}
OLMO3 = ALTERNATING | {
    "rope_parameters": {"full_attention": YARN, "sliding_attention": {"rope_type": "default", "rope_theta": 1e3}}
}

# Each has its model type, its settings, and whether llama.cpp computes the same.
VARIANTS = {
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}, True),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 4.0}}, True),
    "mistral 7B v0.1": ("mistral", {"sliding_window": 8}, False),
    "ministral 8B": ("ministral", MINISTRAL, False),
    "ministral 3": ("ministral3", MINISTRAL3, True),
    "qwen2 with windows": ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, False),
    "yarn with its own magnitude": ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}}, True),
    "qwen3 moe, unnormalised": ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}, False),
    "gemma 2 27B": ("gemma2", {"head_dim": 32, "query_pre_attn_scalar": 16, "sliding_window": 8}, False),
    "gemma 3 4B": ("gemma3_text", GEMMA3, True),
    "gemma 4 E2B": ("gemma4_text", GEMMA4_SMALL, True),
    "gemma 4 12B": ("gemma4_unified_text", GEMMA4_LARGE, True),
    "gemma 4 26B": ("gemma4_text", GEMMA4_LARGE | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}, True),
    "phi-3 mini 4k": ("phi3", {"sliding_window": 8}, False),
    "phi-4 mini": ("phi3", PHI4_MINI | {"tie_word_embeddings": True}, True),
    "granite, tied": ("granite", {"tie_word_embeddings": True, "attention_multiplier": 0.0625}, True),
    "smollm3 with a pattern": ("smollm3", {"no_rope_layers": [0, 1]}, False),
    "qwen3.5 27B": ("qwen3_5_text", QWEN35, True),
    "qwen3.5 moe": ("qwen3_5_moe_text", QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 48}, True),
    "lfm2 1.2B": ("lfm2", {"full_attn_idxs": [1], "block_multiple_of": 48}, True),
    "lfm2 with biases": ("lfm2", {"full_attn_idxs": [0], "conv_bias": True}, False),
    "codestral mamba": ("mamba2", MAMBA2, True),
    "gpt-oss with truncated yarn": ("gpt_oss", GPT_OSS, True),
    "gpt-oss with other clamps": ("gpt_oss", GPT_OSS | {"swiglu_limit": 0.5, "swiglu_alpha": 1.0}, False),
    "deepseek v2 with plain yarn": ("deepseek_v2", LATENT | {"rope_parameters": YARN}, False),
    "deepseek v3 without groups": ("deepseek_v3", DEEPSEEK3, True),
    "glm flash with tied embeddings": ("glm4_moe_lite", LATENT | {"tie_word_embeddings": True}, True),
    "granite 4.0-h micro": ("granitemoehybrid", GRANITE_H, True),
    "granite 4.0 micro": ("granitemoehybrid", GRANITE_MICRO, False),
    "nemotron nano 2": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "M-*-M"}, True),
    "nemotron 3 super": ("nemotron_h", NEMOTRON | {"hybrid_override_pattern": "MEE*", "moe_latent_size": 32}, True),
    "lfm2 moe without a bias": ("lfm2_moe", LFM2_MOE, False),
    "lfm3, plain": ("lfm3", LFM3 | {"use_sandwich_norm": False, "use_attention_gate": False}, False),
    "qwen4 moe": ("qwen4_moe_text", QWEN4, True),
    "qwen4, dense": ("qwen4_text", QWEN4_DENSE, False),
    "inkling 2": ("inkling2_text", INKLING, True),
    "deepseek v2 with groups": ("deepseek_v2", LATENT | V2_GROUPS, False),
    "qwen3 moe with a dense layer": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}, False),
    "qwen2 moe with windows": ("qwen2_moe", QWEN2_MOE | {"use_sliding_window": True, "sliding_window": 8}, False),
    "qwen3-next 80B": ("qwen3_next", QWEN3_NEXT, True),
    "glm-4 32B": ("glm4", {"head_dim": 16, "attention_bias": False}, True),
    "glm-4.5 air, with groups": ("glm4_moe", GLM4_MOE | GROUPS | {"attention_bias": True}, True),
    "ernie 4.5 0.3B": ("ernie4_5", {"head_dim": 32}, True),
    "ernie 4.5 300B": ("ernie4_5_moe", ERNIE_MOE | {"moe_num_shared_experts": 0, "tie_word_embeddings": False}, True),
    "llama 4 with small chunks": ("llama4_text", LLAMA4, False),
    "llama 4 maverick, two experts": ("llama4_text", LLAMA4 | {"use_qk_norm": False, "num_experts_per_tok": 2}, False),
    "llama 4 scout": ("llama4_text", SCOUT | {"intermediate_size_mlp": 48}, True),
    "falcon-h1 0.5B, tied": ("falcon_h1", FALCON_H1 | {"tie_word_embeddings": True}, True),
    "gemma 3n, sliced": ("gemma3n_text", GEMMA3N, False),
    "granite moe, shared": ("granitemoeshared", {"shared_intermediate_size": 48, "attention_multiplier": 0.25}, True),
    "granite 3 moe": ("granitemoe", {"num_local_experts": 5, "attention_multiplier": 0.25}, True),
    "command a": ("cohere2", ALTERNATING, True),
    "exaone 4 32B": ("exaone4", ALTERNATING, False),
    "hunyuan 7B": ("hunyuan_v1_dense", HUNYUAN, True),
    "olmo 2 7B": ("olmo2", {"num_key_value_heads": 4}, True),
    "olmo 3": ("olmo3", OLMO3, True),
    "starcoder2 with a short window": ("starcoder2", {"sliding_window": 8, "tie_word_embeddings": False}, False),
    "phi-1.5": ("phi", {}, True),
    "inkling 2, looped to the end": ("inkling2_loop_text", INKLING | LOOP, True),
}  # fmt: skip

SEEING = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_SEEING = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 64}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
WRAPPERS = {
    "gemma3": (GEMMA3, SEEING),
    "gemma4": (GEMMA4_SMALL, None),
    "llava": ({"model_type": "llama"}, SEEING),
    "mistral3": (MINISTRAL3 | {"model_type": "ministral3"}, SEEING | {"model_type": "pixtral"}),
    "smolvlm": ({"model_type": "llama"}, SEEING),
    "lfm2_vl": ({"model_type": "lfm2", "full_attn_idxs": [1]}, SEEING),
    "qwen2_5_vl": (MROPE, QWEN_SEEING),
    "qwen3_vl": (MROPE | {"head_dim": 16}, QWEN_SEEING | {"deepstack_visual_indexes": []}),
    "qwen3_vl_moe": (MROPE | EXPERTS | {"moe_intermediate_size": 24}, QWEN_SEEING | {"deepstack_visual_indexes": []}),
    "llama4": (LLAMA4, SEEING | {"intermediate_size": 64, "image_size": 28}),
    "qwen3_5": (QWEN35, QWEN_SEEING),
    "qwen3_5_moe": (VARIANTS["qwen3.5 moe"][1], QWEN_SEEING),
    "qwen4_moe": (QWEN4, QWEN_SEEING),
}


@pytest.fixture
def tokens():
    return expected_logits("llama")[0]


@pytest.fixture
def make(tmp_path, tokens):
    """Saves a random model and converts it. Gives the GGUF's path, and transformers' first output."""
    import torch
    import transformers

    def make(loader, model_type, settings, **saving):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
        model = randomise(getattr(transformers, loader).from_config(config, attn_implementation="eager"), model_type)
        with torch.no_grad():
            expected = model(input_ids=torch.tensor([tokens]))[0][0].numpy()
        model.save_pretrained(tmp_path, **saving)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(fixture_path(f"models/llama/checkpoint/{name}"), tmp_path / name)
        convert_checkpoint(tmp_path, tmp_path / "model.gguf")
        return tmp_path / "model.gguf", expected

    return make


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_matches_transformers(name, make, tokens):
    model_type, settings, llama_cpp_agrees = VARIANTS[name]
    path, expected = make("AutoModelForCausalLM", model_type, SIZES | settings)
    assert relative_error(outputs_of(read_gguf(path), tokens), expected) < 0.002
    if llama_cpp_agrees:
        assert relative_error(llama_cpp_logits(path, tokens), expected) < 0.005


@pytest.mark.parametrize(
    "name",
    ["qwen3 moe, unnormalised", "qwen3.5 moe", "qwen4 moe", "deepseek v2 with plain yarn", "lfm2 moe without a bias"],
)
def test_experts_saved_as_one_tensor_in_shards(name, make, tokens):
    model_type, settings, _ = VARIANTS[name]
    path, expected = make(
        "AutoModelForCausalLM", model_type, SIZES | settings, save_original_format=False, max_shard_size="100KB"
    )
    assert "experts.gate_up_proj" in (path.parent / "model.safetensors.index.json").read_text("utf-8")
    assert relative_error(outputs_of(read_gguf(path), tokens), expected) < 0.002


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_part_of_a_multimodal_model(wrapper, make, tokens):
    text, vision = WRAPPERS[wrapper]
    path, expected = make(
        "AutoModelForImageTextToText", wrapper, {"text_config": SIZES | text, "vision_config": vision}
    )
    assert relative_error(outputs_of(read_gguf(path), tokens), expected) < 0.002


@pytest.mark.parametrize("model_type", ["bert", "nomic_bert"])
def test_an_encoder_matches_transformers(model_type, make, tokens):
    sizes = {key: value for key, value in SIZES.items() if key != "num_key_value_heads"}
    path, expected = make("AutoModel", model_type, sizes)
    assert relative_error(outputs_of(read_gguf(path), tokens, "hidden"), expected) < 0.002
