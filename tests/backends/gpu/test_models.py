"""Whole models on a GPU, through the tests that they pass on the other backends."""

import json

import pytest

from tests.backends.gpu.test_ops import slow
from tests.cli.invoking import invoke
from tests.engines import KINDS, prompt, started, tiny_engine
from tests.generation import test_own_drafter as drafters
from tests.loading import test_quantised as quantised
from tests.media import cases as pictures
from tests.media import clips, test_audio_towers
from tests.media.conftest import rows  # noqa: F401 (a fixture)
from tests.media.test_towers import check_against_transformers
from tests.models import test_architectures as architectures
from tests.models.running import outputs_of, tiny
from tests.models.test_whisper import toy_results
from tests.server.serving import in_process
from tests.sessions import test_lora as lora
from tests.sessions import test_state_machine as sessions
from tests.speech.toy import write_toy
from tests.support import MODELS, SMOLLM, expected_logits, fixture_path, relative_error

QUESTION = "What is the capital of France?"


@pytest.mark.parametrize("model", [pytest.param(model, marks=() if model == "llama" else slow) for model in MODELS])
def test_a_gguf_matches_transformers_in_prefill_and_in_decode(model, gpu):
    architectures.test_a_gguf_matches_transformers_in_prefill_and_in_decode(model, gpu)


@slow
def test_mxfp4_experts(gpu, tmp_path):
    architectures.test_mxfp4_experts_match_transformers_and_convert_without_loss(gpu, tmp_path)


@slow
@pytest.mark.parametrize("kind", quantised.PUBLISHED)
def test_a_quantised_checkpoint_matches_its_library(kind, gpu, tmp_path):
    folder, tokens, expected = quantised.published(kind)
    logits = outputs_of(quantised.cached(folder, tmp_path / "model.gguf"), tokens, device=gpu)
    assert relative_error(logits, expected) < 0.002


@slow
def test_an_adapter_matches_peft(gpu):
    lora.test_logits_match_peft(gpu, "lora/adapter.gguf")


@slow
@pytest.mark.parametrize("model", ["llama", "gemma4", "qwen35"])
def test_some_layers_may_stay_on_cpu(model, gpu):
    tokens, expected = expected_logits(model)
    logits = outputs_of(tiny(model), tokens, device=gpu, offload_layers=1)
    assert relative_error(logits, expected) < architectures.tolerance(model)


@slow
@pytest.mark.parametrize("model", ["qwen3moe", "deepseek2", "gpt-oss"])
def test_experts_may_stay_on_cpu(model, gpu, caplog):
    tokens, expected = expected_logits(model)
    with caplog.at_level("INFO", "ovenbird.backends.compose.split"):
        logits = outputs_of(tiny(model), tokens, device=gpu, cpu_experts=True)
    assert relative_error(logits, expected) < architectures.tolerance(model)
    on_cpu = [message for message in caplog.messages if message.startswith("cpu runs")]
    assert len(on_cpu) == sum(name.endswith("ffn_down_exps.weight") for name in tiny(model).tensors)
    assert all("mul_mat_id" in message and "attention" not in message for message in on_cpu)


@slow
@pytest.mark.parametrize("kind", pictures.KINDS)
def test_a_model_that_sees_matches_transformers(kind, gpu, rows):  # noqa: F811
    with pictures.seeing_engine(kind, "model.gguf", device=gpu) as engine:
        check_against_transformers(engine, kind, rows)


@slow
@pytest.mark.parametrize("kind", clips.KINDS)
def test_a_model_that_hears_matches_transformers(kind, gpu, rows):  # noqa: F811
    with clips.hearing_engine(kind, device=gpu) as engine:
        test_audio_towers.check_against_transformers(engine, kind, rows)


@slow
def test_whisper_agrees_with_the_reference(gpu, tmp_path):
    toy = write_toy(tmp_path)
    for actual, expected in zip(toy_results(toy, device=gpu), toy_results(toy, device="reference"), strict=True):
        assert relative_error(actual, expected) < 0.002


@slow
@pytest.mark.parametrize("kind", KINDS)
def test_sessions_in_any_order_equal_a_lone_run_on_cpu(kind, gpu):
    options = sessions.too_small(kind) | {"device": gpu, "draft": "lookup"}
    with sessions.bare_program(kind) as program, tiny_engine(kind, **options) as engine:
        sessions.run(lambda: sessions.Sessions(engine, program, 0.05), 3)


@slow
@pytest.mark.parametrize("kind", drafters.KINDS)
def test_a_models_own_drafter_drafts_as_it_was_trained(kind, gpu):
    with drafters.engine_of(kind, device=gpu, draft="own") as engine:
        drafters.assert_drafts_as_trained(engine, kind)
        assert started(engine, prompt(5)).predict(max_tokens=12).tokens
        assert not engine._runner.drafting._failed


@slow
def test_compare_finds_no_fault(gpu):
    invoke("compare", fixture_path("models/llama/model.gguf"), "--device", gpu)


@slow
def test_devices_lists_it_and_bench_sets_it_against_its_own_limits(gpu):
    assert gpu in json.loads(invoke("devices", "--json").stdout)
    bench = ("bench", fixture_path("models/llama/model.gguf"), "--prompt-tokens", 16, "--max-tokens", 2, "--rounds", 1)
    shown = invoke(*bench, "--device", gpu, "--profile").stdout
    assert "of bandwidth" in shown and "float GOP/s" in shown and "mul_mat" in shown


@slow
def test_a_real_model_answers_through_run_and_serve(gpu):
    model = (SMOLLM, "--quantize", "q8_0", "--device", gpu)
    assert "Paris" in invoke("run", *model, QUESTION, "--temperature", 0, "--max-tokens", 8).stdout
    with in_process(*model) as server:
        reply = server.chat(model=SMOLLM, messages=[{"role": "user", "content": QUESTION}], temperature=0)
    assert "Paris" in reply.choices[0].message.content
