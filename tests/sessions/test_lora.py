import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ovenbird import ModelError
from ovenbird.runner.forward import MAX_UNUSED_ADAPTERS
from tests.engines import ADAPTER, alone, prompt, record_steps, started, tiny_engine
from tests.support import fixture_path, relative_error


def other_adapter(folder, factor):
    shutil.copytree(fixture_path("lora/peft"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    weights = folder / "adapter_model.safetensors"
    save_file({name: array * factor for name, array in load_file(weights).items()}, weights)
    return folder


@pytest.mark.parametrize("device", ["cpu", "openvino"])
@pytest.mark.parametrize("adapter", ["lora/adapter.gguf", "lora/peft"])
def test_logits_match_peft(device, adapter):
    expected = np.load(fixture_path("lora/expected.npz"))
    with tiny_engine(device=device) as engine:
        assert relative_error(engine.logits(expected["tokens"], lora=fixture_path(adapter)), expected["logits"]) < 0.002


def test_one_prompt_under_each_adapter_equals_its_cold_run(engine, tmp_path):
    choices = [{"lora": ADAPTER}, {"lora": other_adapter(tmp_path, 2)}, {}, {"lora": ADAPTER, "lora_scale": 0.5}]
    cold = [alone(prompt(70), logprobs=0, **choice) for choice in choices]
    assert len({reply.logprobs[0].logprob for reply in cold}) == 4
    assert [started(engine, prompt(70), logprobs=0, **choice).predict() for choice in choices] == cold

    steps = record_steps(engine)
    streams = [started(engine, prompt(70), logprobs=0, **choice).stream() for choice in choices]
    together = [list(stream)[-1].reply for stream in streams]
    assert [reply.logprobs for reply in together] == [reply.logprobs for reply in cold]
    assert {len(step) for step in steps} == {4} and {reply.usage.cached_tokens for reply in together} == {69}


def test_an_adapter_that_changes_on_disk_is_read_again_and_unused_ones_leave(engine, tmp_path):
    kept = started(engine, prompt(5), lora=ADAPTER)
    results = {engine.logits([5], lora=other_adapter(tmp_path, n)).tobytes() for n in range(2, MAX_UNUSED_ADAPTERS + 4)}
    assert len(results) == MAX_UNUSED_ADAPTERS + 2 == len(engine._runner._forward.adapters)
    assert kept.predict().tokens == alone(prompt(5), lora=ADAPTER).tokens


def test_a_missing_adapter_is_refused_at_once(engine, tmp_path):
    with pytest.raises(ModelError, match="absent"):
        engine.session(lora=tmp_path / "absent.gguf")
