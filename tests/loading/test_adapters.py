import json
import shutil
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file

from ovenbird import ModelError
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from ovenbird.graph.passes.lora import scale_key, with_adapters
from ovenbird.loading.adapters import load_adapter
from ovenbird.loading.readers import load_model
from tests.support import DEVICES, fixture_path, relative_error

Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def model():
    return load_model(fixture_path("models/llama/model.gguf"), Options())


@pytest.fixture
def peft(tmp_path):
    """A function that copies the PEFT fixture with changes to its tensors and its configuration."""

    def copy(tensors=None, **config):
        folder = shutil.copytree(fixture_path("lora/peft"), tmp_path / "peft", dirs_exist_ok=True)
        weights, settings = folder / "adapter_model.safetensors", folder / "adapter_config.json"
        changed = load_file(weights) | (tensors or {})
        save_file({name: values for name, values in changed.items() if values is not None}, weights)
        settings.write_text(json.dumps(json.loads(settings.read_text("utf-8")) | config))
        return folder

    return copy


def run(model, adapters, tokens, scales, device="reference"):
    """The logits of one sequence for each row of `scales`, all in one batch."""
    graph = with_adapters(model.graph, [adapter.weights for adapter in adapters])
    program = compile_graph(graph, Options(device=device, threads=1), 96)
    batch = Batch([Span(tokens, 0, [range(3 * n + 1, 3 * n + 4)], len(tokens)) for n in range(len(scales))])
    columns = np.repeat(np.array(scales, np.float32), len(tokens), axis=0).T
    logits = program.run(batch, {scale_key(i): column[:, None] for i, column in enumerate(columns)})["logits"].copy()
    program.close()
    return np.split(logits, len(scales))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["adapter.gguf", "peft"])
def test_logits_match_peft(model, name, device):
    expected = np.load(fixture_path("lora/expected.npz"))
    adapter = load_adapter(fixture_path(f"lora/{name}"), model)
    (logits,) = run(model, [adapter], expected["tokens"].tolist(), [[1]], device)
    assert relative_error(logits, expected["logits"]) < 0.002


def test_sequences_of_one_batch_each_get_their_own_adapter(model, peft):
    usual, double = load_adapter(fixture_path("lora/peft"), model), load_adapter(peft(lora_alpha=12), model)
    tokens = list(range(10, 30))
    first, second, doubled, neither = run(model, [usual, double], tokens, [[1, 0], [0, 1], [2, 0], [0, 0]])
    assert relative_error(first, run(model, [usual], tokens, [[1]])[0]) < 1e-3
    assert relative_error(second, doubled) < 1e-3 < 0.05 < relative_error(first, second)
    assert relative_error(neither, run(model, [], tokens, [[]])[0]) < 1e-3 < 0.05 < relative_error(first, neither)


def test_the_digest_follows_the_weights_and_not_the_format(model, peft):
    names = ("adapter.gguf", "peft", "peft/adapter_model.safetensors")
    (digest,) = {load_adapter(fixture_path(f"lora/{name}"), model).digest for name in names}
    assert load_adapter(peft(lora_alpha=3), model).digest != digest
    assert load_adapter(peft(lora_alpha=3, use_rslora=True), model).digest == digest  # 3 / sqrt(4) = 6 / 4


def test_alpha_pattern_changes_only_its_modules(model, peft):
    usual = load_adapter(fixture_path("lora/peft"), model).weights
    changed = load_adapter(peft(alpha_pattern={"1.mlp.up_proj": 12}), model).weights
    assert [name for name in usual if usual[name].up.digest != changed[name].up.digest] == ["blk.1.ffn_up.weight"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"bias": "all"}, "bias"),
        ({"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({"alora_invocation_tokens": [1]}, "alora"),
        ({"alpha_pattern": {"(a+)+b": 1}}, "regular expression"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"tensors": {"base_model.model.lm_head.weight": np.ones((4, 4), np.float32)}}, "lm_head"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": None}}, "incomplete"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": np.ones((77, 4), np.float32)}}, "another model"),
        ({"tensors": {f"{Q_PROJ}.lora_B.weight": np.full((128, 4), np.nan, np.float32)}}, "not finite"),
    ],
)
def test_what_would_give_wrong_text_is_refused_by_name(model, peft, changes, message):
    with pytest.raises(ModelError, match=message):
        load_adapter(peft(**changes), model)


@pytest.mark.parametrize(("name", "head"), [("llama", "output.weight"), ("gemma", "token_embd.weight")])
def test_an_adapter_on_lm_head_with_pefts_copy_of_the_matrix(name, head, tmp_path):
    base = load_model(fixture_path(f"models/{name}/model.gguf"), Options())
    matrix = base.file.tensors[head].to_array()
    up = np.random.default_rng(0).normal(size=(len(matrix), 2)).astype(np.float32)

    def adapter(copy):
        tensors = {"lora_A": matrix[:2], "lora_B": up, "base_layer": copy}
        named = {f"base_model.model.lm_head.{key}.weight": values for key, values in tensors.items()}
        save_file(named, tmp_path / "adapter_model.safetensors")
        (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA", "lora_alpha": 2}')
        return load_adapter(tmp_path, base)

    plain, adapted = run(base, [adapter(matrix)], list(range(10, 30)), [[0], [1]])
    assert relative_error(adapted, plain + plain[:, :2] @ up.T) < 1e-3
    for other in (matrix * 1.1, matrix[1:]):
        with pytest.raises(ModelError, match="its own values for lm_head"):
            adapter(other)


def test_files_that_are_not_this_models_adapter(model, tmp_path):
    with pytest.raises(ModelError, match="not an adapter"):
        load_adapter(model.file.path, model)
    with pytest.raises(ModelError, match=r"absent\.gguf"):
        load_adapter(tmp_path / "absent.gguf", model)
    with pytest.raises(ModelError, match="for a llama model"):
        load_adapter(fixture_path("lora/adapter.gguf"), load_model(fixture_path("models/qwen3/model.gguf"), Options()))
    with pytest.raises(ModelError, match="is an adapter"):
        load_model(fixture_path("lora/adapter.gguf"), Options())


ODD_VALUES = st.sampled_from(
    [None, -1, 0, 10**400, 1e38, float("nan"), "", "x", True, [], [[]], {"q_proj": {}}, {"": 1}]
)
CONFIG_KEYS = st.sampled_from(["lora_alpha", "alpha_pattern", "use_rslora", "bias", "peft_type", "use_dora", "r"])


@given(st.dictionaries(CONFIG_KEYS, ODD_VALUES, max_size=2), st.integers(0, 2000), st.binary(min_size=1, max_size=4))
def test_any_damage_gives_an_adapter_or_a_model_error(model, tmp_path_factory, config, position, patch):
    folder = shutil.copytree(fixture_path("lora/peft"), tmp_path_factory.getbasetemp() / "fuzzed", dirs_exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"} | config))
    content = fixture_path("lora/adapter.gguf").read_bytes()
    (folder / "adapter.gguf").write_bytes(content[:position] + patch + content[position + len(patch) :])
    for path in (folder, folder / "adapter.gguf"):
        with suppress(ModelError):
            assert all(np.isfinite(pair.up.to_array()).all() for pair in load_adapter(path, model).weights.values())


@pytest.mark.peers
@pytest.mark.parametrize("name", ["qwen2", "qwen3", "gemma3", "granite", "smollm3", "phi3", "gpt2", "lfm2", "gemma4"])
def test_other_architectures_match_peft(name, tmp_path):
    assert error_from_peft(name, "all-linear", tmp_path) < 0.005


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore:.*(embedding|tie)")
@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_an_adapter_on_lm_head_matches_peft(name, tmp_path):
    assert error_from_peft(name, ["q_proj", "lm_head"], tmp_path) < 0.005
    assert "base_model.model.lm_head.base_layer.weight" in load_file(tmp_path / "adapter_model.safetensors")


def error_from_peft(name, targets, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(fixture_path(f"models/{name}/checkpoint"), dtype=torch.float32)
    config = LoraConfig(r=3, lora_alpha=1, use_rslora=True, target_modules=targets, init_lora_weights=False)
    adapted, tokens = get_peft_model(base, config).eval(), list(range(10, 30))
    adapted.save_pretrained(tmp_path)
    expected = adapted(torch.tensor([tokens])).logits[0].detach().numpy()
    model = load_model(fixture_path(f"models/{name}/model.gguf"), Options())
    graph = with_adapters(model.graph, [load_adapter(tmp_path, model).weights])
    program = compile_graph(graph, Options(device="reference"), 32)
    batch = Batch([Span(tokens, 0, [[1]] * len(program.cache.layout.groups), len(tokens))])
    logits = program.run(batch, {scale_key(0): np.ones((len(tokens), 1), np.float32)})["logits"]
    return relative_error(logits, expected)
