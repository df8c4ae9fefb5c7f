"""The families whose tiny models are not committed, against transformers' logits."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

from ovenbird import Engine, ModelError
from ovenbird.formats.checkpoint import read_checkpoint
from ovenbird.formats.gguf import read_gguf
from ovenbird.loading.convert import check_checkpoint, convert_checkpoint
from ovenbird.loading.ollama.variants import respell
from ovenbird.models import build_model
from tests.engines import started
from tests.generation.test_own_drafter import draft_three
from tests.models.running import compiled, edited, llama_cpp_logits, outputs_of
from tests.support import fixture_path, relative_error

FAMILIES = (
    *("cohere2", "deepseek3", "ernie4_5-moe", "exaone4", "exaone4-windows", "falcon-h1", "gemma3n", "glm4", "glm4moe"),
    *("granitemoe", "hunyuan-dense", "llama4", "olmo2", "olmo3", "phi2", "qwen2moe", "qwen3next", "starcoder2"),
)
DEVICES = ["reference", *(pytest.param(device, marks=pytest.mark.peers) for device in ("cpu", "openvino"))]


def expected_of(family, name="expected.npz"):
    expected = np.load(fixture_path(f"families/{family}/{name}"))
    return expected["tokens"].tolist(), expected["logits"]


def gguf_of(family):
    return read_gguf(fixture_path(f"families/{family}/model.gguf"))


def converted(family, folder, quantize=None):
    checkpoint = fixture_path(f"families/{family}/checkpoint")
    check_checkpoint(checkpoint)
    convert_checkpoint(checkpoint, folder / "model.gguf", quantize)
    return read_gguf(folder / "model.gguf")


def assert_matches(family, file, device="reference"):
    tokens, expected = expected_of(family)
    assert relative_error(outputs_of(file, tokens, device=device), expected) < 0.002


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gguf_matches_in_prefill_and_in_decode(family, device):
    tokens, expected = expected_of(family)
    first = len(tokens) - 3 if device == "reference" else 1  # which takes long for each step
    with compiled(gguf_of(family), device) as run:
        prefill = run(tokens)
        steps = [run(tokens[:first]), *(run([token], start) for start, token in enumerate(tokens[first:], first))]
    assert relative_error(prefill, expected) < 0.002
    assert relative_error(np.concatenate(steps), prefill) <= (0 if device == "cpu" else 0.002)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpoint_matches(family, device, tmp_path):
    assert_matches(family, converted(family, tmp_path), device)


@pytest.mark.peers
@pytest.mark.parametrize("device", ["reference", "cpu", "openvino"])
def test_llama_4_beyond_its_first_chunk(device):
    tokens, expected = expected_of("llama4", "long.npz")
    with compiled(gguf_of("llama4"), device) as run:
        last_steps = len(tokens) - len(expected)
        for start in range(0, last_steps, 500):
            run(tokens[start : min(start + 500, last_steps)], start, rows=1)
        steps = [run(tokens[last_steps:-4], last_steps)]  # the chunk ends among these
        steps += [run([tokens[start]], start) for start in range(len(tokens) - 4, len(tokens))]
    assert relative_error(np.concatenate(steps), expected) < 0.002


@pytest.mark.peers
@pytest.mark.parametrize("family", sorted({*FAMILIES} - {"gemma3n", "exaone4-windows"}))  # it fixes their sizes
def test_llama_cpp_runs_a_converted_checkpoint(family, tmp_path):
    tokens, expected = expected_of(family)
    assert relative_error(llama_cpp_logits(converted(family, tmp_path, "f32").path, tokens), expected) < 0.002


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma3n", {"attention.shared_kv_layers": np.float32(2), "rope.freq_base_swa": None}),
        ("glm4", {"rope.dimension_count": None}),
        ("glm4moe", {"expert_gating_func": None, "expert_group_count": None, "expert_group_used_count": None}),
        ("ernie4_5-moe", {"expert_shared_count": None}),
        ("ernie4_5-moe", {"expert_shared_feed_forward_length": 17}),
        ("llama4", {"attention.rope_pattern": None}),
        ("olmo3", {"rope.freq_base_swa": None, "attention.sliding_window_pattern": None}),
        ("qwen2moe", {"expert_feed_forward_length": None}),
        ("qwen3next", {"attention.recurrent_layers": None, "full_attention_interval": None}),
    ],
)
def test_files_from_earlier_converters(family, settings):
    assert_matches(family, edited(gguf_of(family), settings))


@pytest.mark.peers
@pytest.mark.parametrize("family", ["deepseek3", "glm4moe", "qwen3next"])
def test_a_published_prediction_layer_drafts(family, tmp_path, monkeypatch):
    """transformers saves none, so a copy of the last layer stands in, under the published names."""
    folder = shutil.copytree(fixture_path(f"families/{family}/checkpoint"), tmp_path / "checkpoint")
    config = json.loads((folder / "config.json").read_text("utf-8"))
    tensors = {name: tensor.to_array() for name, tensor in read_checkpoint(folder).items()}
    count, norm = config["num_hidden_layers"], tensors["model.norm.weight"]
    join = np.tile(np.eye(len(norm), dtype=np.float32), 2)
    if family == "qwen3next":
        layer, prefix = "mtp.layers.0.", "mtp."
        own = {"fc": join, "pre_fc_norm_embedding": norm, "pre_fc_norm_hidden": norm, "norm": norm}
    else:
        layer = prefix = f"model.layers.{count}."
        own = {"eh_proj": join, "enorm": norm, "hnorm": norm, "shared_head.norm": norm}
        own |= dict.fromkeys(("embed_tokens", "shared_head.head"), tensors["model.embed_tokens.weight"])
        (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))
    tensors |= {name.replace(f"model.layers.{count - 1}.", layer): values for name, values in tensors.items()}
    tensors |= {f"{prefix}{name}.weight": values for name, values in own.items()}
    save_file(tensors, folder / "model.safetensors")

    draft_three(monkeypatch)
    tokens, expected = expected_of(family)
    with Engine(folder, threads=1, cache_dir=tmp_path / "cache") as engine:
        assert relative_error(engine.logits(tokens), expected) < 0.002
        reply = started(engine, tokens, temperature=0, max_tokens=4, ignore_eos=True).predict()
        assert list(reply.tokens) == engine.logits([*tokens, *reply.tokens])[-5:-1].argmax(-1).tolist()
    assert reply.usage.drafted_tokens > 0


def test_ollamas_olmo_3():
    file = edited(gguf_of("olmo3"), {"rope.freq_base_swa": None, "rope.scaling.attn_factor": 1.2079441})
    metadata = {key.replace("olmo2.", "olmo3."): value for key, value in file.metadata.items()}
    assert_matches("olmo3", respell(replace(file, metadata=metadata | {"general.architecture": "olmo3"})))


def test_ollamas_gemma_3n_has_more_embeddings_than_per_layer_ones():
    file = gguf_of("gemma3n")
    longer = np.pad(file.tensors["token_embd.weight"].to_array(), ((0, 8), (0, 0)))
    settings = {"head_dim": 16, "attention.key_length": None, "attention.value_length": None}
    assert_matches("gemma3n", respell(edited(file, settings, {"token_embd.weight": longer})))


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("falcon-h1", {"mamba_norm_before_gate": True}, "mamba_norm_before_gate"),
        ("gemma3n", {"altup_active_idx": 1}, "altup_active_idx = 1"),
        ("hunyuan-dense", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ("phi2", {"qk_layernorm": True}, "qk_layernorm = True"),
        ("starcoder2", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("deepseek3", {"scoring_func": "softmax"}, "scoring_func = 'softmax'"),
    ],
)
def test_a_variant_is_refused_from_its_configuration_alone(family, fields, message, tmp_path):
    config = json.loads(fixture_path(f"families/{family}/checkpoint/config.json").read_text("utf-8"))
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    with pytest.raises(ModelError, match=f"{message}.* is not supported"):
        check_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("family", "key", "value"), [("deepseek3", "expert_group_count", 5), ("gemma3n", "altup.active_idx", 1)]
)
def test_a_bad_field_is_named(family, key, value):
    with pytest.raises(ModelError, match=key):
        build_model(edited(gguf_of(family), {key: value}))


def test_a_peft_adapter_is_refused_for_a_matrix_that_has_a_multiplier_in_it():
    with (
        Engine(fixture_path("families/falcon-h1/model.gguf"), device="reference") as engine,
        pytest.raises(ModelError, match=r"adapting .*_proj is not supported"),
    ):
        engine.session(lora=fixture_path("lora/peft"))
