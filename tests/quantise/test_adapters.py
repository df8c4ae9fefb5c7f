import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ovenbird import Engine, ModelError, OptionError, convert
from ovenbird.formats.gguf import read_gguf
from tests.cli.invoking import invoke
from tests.support import DEVICES, fixture_path, relative_error

LLAMA = fixture_path("models/llama/model.gguf")
CHECKPOINT = fixture_path("models/llama/checkpoint")
TOKENS = [*range(10, 30), 200, 287, 40]


def logits_of(model, tokens=TOKENS, device="reference", **adapter):
    with Engine(model, device=device, threads=1) as engine:
        return engine.logits(tokens, **adapter)


def error_from_peft(model, **adapter):
    expected = np.load(fixture_path("lora/expected.npz"))
    return relative_error(logits_of(model, expected["tokens"].tolist(), **adapter), expected["logits"])


@pytest.fixture
def folder(tmp_path):
    """The PEFT fixture, naming its base."""
    folder = shutil.copytree(fixture_path("lora/peft"), tmp_path / "peft")
    configure(folder, base_model_name_or_path=str(CHECKPOINT))
    return folder


def configure(folder, tensors=(), **fields):
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text("utf-8")) | fields))
    weights = folder / "adapter_model.safetensors"
    save_file(load_file(weights) | {f"base_model.model.{key}": array for key, array in dict(tensors).items()}, weights)


@pytest.mark.parametrize(("base", "adapter"), [(CHECKPOINT, "adapter.gguf"), (LLAMA, "peft")])
def test_a_merged_model_matches_peft(base, adapter, tmp_path):
    invoke("convert", base, tmp_path / "out.gguf", "--lora", fixture_path(f"lora/{adapter}"))
    assert error_from_peft(tmp_path / "out.gguf") < 0.002


def test_a_peft_folder_becomes_an_adapter_or_with_a_type_a_model(folder, tmp_path):
    (adapter,) = convert(folder, tmp_path / "adapter.gguf")
    assert read_gguf(adapter).tensors.keys() == read_gguf(fixture_path("lora/adapter.gguf")).tensors.keys()
    assert error_from_peft(LLAMA, lora=adapter) < 0.002
    assert error_from_peft(*convert(folder, tmp_path / "model.gguf", quantize="f16")) < 0.002


@pytest.mark.parametrize("device", DEVICES)
def test_trained_tokens_give_the_same_logits_merged_or_as_an_adapter(folder, tmp_path, device):
    before = logits_of(LLAMA, lora=folder)
    rows = np.random.default_rng(0).normal(size=(2, 128)).astype(np.float32) / 8
    tensors = {"model.embed_tokens.token_adapter.trainable_tokens_delta": rows}
    configure(folder, tensors, trainable_token_indices=[287, 200])
    (model,) = convert(folder, tmp_path / "model.gguf", quantize="f32")
    assert np.array_equal(read_gguf(model).tensors["token_embd.weight"].to_array()[[287, 200]], rows)
    (adapter,) = convert(folder, tmp_path / "adapter.gguf")
    expected = logits_of(model)
    assert relative_error(logits_of(LLAMA, device=device, lora=adapter), expected) < 0.005
    assert relative_error(before, expected) > 0.05


def test_a_grown_vocabulary_is_merged_with_its_tokenizer(folder, tmp_path):
    tables = read_gguf(LLAMA).tensors
    grown = {
        f"{module}.weight": np.vstack([tables[name].to_array()] * 2)[:289]
        for module, name in (("model.embed_tokens", "token_embd.weight"), ("lm_head", "output.weight"))
    }
    configure(folder, grown, modules_to_save=["embed_tokens", "lm_head"])
    with pytest.raises(ModelError, match="convert --lora"):
        convert(folder, tmp_path / "out.gguf")
    with pytest.raises(ModelError, match="no tokenizer says"):
        convert(LLAMA, tmp_path / "out.gguf", lora=folder)
    tokenizer = json.loads((CHECKPOINT / "tokenizer.json").read_text("utf-8"))
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 288, "content": "<nest>", "special": False})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Engine(*convert(LLAMA, tmp_path / "out.gguf", lora=folder), device="reference") as engine:
        assert engine.tokenizer.encode("<nest>") == [288]
        assert np.array_equal(engine.logits([5, 288]), engine.logits([5, 0]))


def test_what_does_not_fit_is_refused(folder, tmp_path):
    out = tmp_path / "out.gguf"
    with pytest.raises(OptionError, match="is an adapter itself"):
        convert(folder, out, lora=folder)
    with pytest.raises(OptionError, match="base is for a PEFT folder"):
        convert(LLAMA, out, base=LLAMA)
    with pytest.raises(ModelError, match=r"another model|right base"):
        convert(fixture_path("quants/BF16.gguf"), out, lora=folder)
    configure(folder, base_model_name_or_path=str(tmp_path / "moved"))
    with pytest.raises(ModelError, match=r"trained on .*moved; give that as `base`"):
        convert(folder, out)
    tensors = {"model.embed_tokens.token_adapter.trainable_tokens_delta": np.ones((1, 128), np.float32)}
    for tokens, message in (([288], "another model"), ([1, 2], "must list the 1")):
        configure(folder, tensors, trainable_token_indices=tokens)
        with pytest.raises(ModelError, match=message):
            convert(LLAMA, out, lora=folder)
    assert not out.exists()


# Each way to train with PEFT, and whether the result can be an adapter.
TUNINGS = {
    "tokens": ({"trainable_token_indices": [200, 287]}, True),
    "embeddings": ({"target_modules": ["q_proj", "embed_tokens", "lm_head"]}, True),
    "tied": ({"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}, True),
    "dora": ({"use_dora": True}, False),
    "table": ({"modules_to_save": ["embed_tokens"]}, False),
    "tied table": ({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, False),
    "new tokens": ({"trainable_token_indices": [288, 289]}, False),
}


@pytest.mark.peers
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tuning", TUNINGS)
@pytest.mark.parametrize("name", ["llama", "gemma3"])  # the second ties its embeddings, and scales them
def test_each_way_of_training_matches_peft(name, tuning, tmp_path):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    checkpoint, folder, tokens = fixture_path(f"models/{name}/checkpoint"), tmp_path / "peft", TOKENS
    base = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    if tuning == "new tokens":
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        tokenizer.add_tokens(["<nest>", "<clay>"])
        tokenizer.save_pretrained(folder)
        base.resize_token_embeddings(290)
        tokens = [*TOKENS, 289, 288]
    fields, can_be_adapter = TUNINGS[tuning]
    tuned = get_peft_model(base, LoraConfig(**{"r": 3, "target_modules": ["q_proj", "down_proj"]} | fields)).eval()
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, tuned.parameters()):
            parameter += 0.03 * torch.randn_like(parameter)
        expected = tuned(torch.tensor([tokens])).logits[0].numpy()
    tuned.save_pretrained(folder)

    assert (
        relative_error(logits_of(*convert(folder, tmp_path / "model.gguf", quantize="f16"), tokens), expected) < 0.005
    )
    if can_be_adapter:
        (adapter,) = convert(folder, tmp_path / "adapter.gguf")
        assert relative_error(logits_of(checkpoint, lora=adapter), expected) < 0.005
        if name == "llama":
            from llama_cpp import Llama

            peer = Llama(str(LLAMA), lora_path=str(adapter), logits_all=True, n_ctx=64, n_threads=1, verbose=False)
            peer.eval(tokens)
            assert relative_error(peer.scores[: len(tokens)], expected) < 0.01
