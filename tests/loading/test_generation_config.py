import numpy as np
import pytest

from ovenbird import Engine, ModelError
from ovenbird.loading.readers import load_model
from tests.loading.test_convert import Checkpoint, declare_pooling

PROMPT = [5, 9, 7, 5, 9]


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path)


def reply(checkpoint, **settings):
    checkpoint.write("generation_config.json", {"do_sample": False, "max_new_tokens": 12} | settings)
    with Engine(checkpoint.folder, device="reference", cache_dir=checkpoint.target.parent / "cache") as engine:
        return engine.complete(PROMPT)


def test_recommended_settings_are_kept_even_in_quotes(checkpoint, options, caplog):
    recommended = {"temperature": "0.6", "top_k": "20", "top_p": 0.5, "repetition_penalty": 1.25, "min_p": "odd"}
    checkpoint.write("generation_config.json", recommended | {"eos_token_id": [2, 5], "max_new_tokens": 9.0})
    model = load_model(checkpoint.folder, options)
    assert model.defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.5, "repeat_penalty": 1.25, "max_tokens": 9}
    assert {2, 5} <= model.vocabulary.end_ids
    assert model.token_rules is None
    assert "min_p = 'odd' cannot be used" in caplog.text


def test_an_older_checkpoint_has_them_in_config_json(checkpoint, options):
    (checkpoint.folder / "generation_config.json").unlink(missing_ok=True)
    checkpoint.configure(do_sample="False", typical_p=0.5, num_beams=1)
    assert load_model(checkpoint.folder, options).defaults == {"temperature": 0}


def test_suppressed_tokens_and_stop_strings(checkpoint):
    usual = reply(checkpoint)
    first, second = usual.tokens[:2]
    assert not {first, second} & set(reply(checkpoint, suppress_tokens=[first, 9999], bad_words_ids=[[second]]).tokens)
    stop = usual.text[len(usual.text) // 2]
    assert reply(checkpoint, stop_strings=stop).text == usual.text.partition(stop)[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_beams": 4}, "num_beams = 4 is not supported"),
        ({"do_sample": True, "typical_p": 0.2}, "typical_p = 0.2 is not supported"),
        ({"sequence_bias": {"(1, 2)": 3}}, "sequence_bias must be a list"),
        ({"sequence_bias": [[[288], 1.0]]}, "from 0 to 287"),
        ({"bad_words_ids": [[]]}, "must list some tokens"),
        ({"suppress_tokens": "all"}, "suppress_tokens must be a list"),
        ({"stop_strings": [1]}, "stop_strings must be"),
    ],
)
def test_what_cannot_be_followed_is_refused_unless_the_model_writes_no_text(settings, message, checkpoint):
    checkpoint.write("generation_config.json", settings)
    with pytest.raises(ModelError, match=rf"generation_config\.json: .*{message}"):
        checkpoint.convert()
    declare_pooling(checkpoint, {"pooling_mode": "mean"})
    checkpoint.change_weights(lambda weights: weights | {"lm_head.weight": None})
    assert "output.weight" not in checkpoint.convert().tensors


def test_the_rules_look_at_the_text_so_far(checkpoint, options):
    rules = {"sequence_bias": [[[9, 3], 2.5], [[8, 4], 1.0]], "bad_words_ids": [[5, 9, 6]], "no_repeat_ngram_size": 3}
    checkpoint.write("generation_config.json", rules | {"begin_suppress_tokens": [11], "min_new_tokens": 1})
    token_rules = load_model(checkpoint.folder, options).token_rules

    def changes(prompt_length):
        logits = np.zeros(288, np.float32)
        token_rules.apply(logits, PROMPT, prompt_length, [2])
        return {token: max(logits[token], -99) for token in logits.nonzero()[0]}

    assert changes(prompt_length=4) == {3: 2.5, 6: -99, 7: -99}
    assert changes(prompt_length=5) == {3: 2.5, 6: -99, 7: -99, 11: -99, 2: -99}


@pytest.mark.peers
def test_each_setting_of_transformers_is_accounted_for():
    from transformers import GenerationConfig

    from ovenbird.loading import generation_config as ours

    followed = {*ours._NUMBERS, *ours._COUNTS, "do_sample", "eos_token_id", "stop_strings", "sequence_bias"}
    followed |= {"suppress_tokens", "begin_suppress_tokens", "bad_words_ids"}
    bounds_of_a_call = {"max_length", "max_time", "forced_eos_token_id", "num_return_sequences"}
    for_beams = {"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups", "low_memory"}
    same_tokens = ("cache", "assistant", "compile", "output_", "lookbehind", "lookup", "matching", "mtp", "speculation")
    same_tokens += ("return_dict", "renormalize", "remove_invalid", "batching", "prefill", "version", "_from_model")
    unused_ids = {"pad_token_id", "bos_token_id", "decoder_start_token_id"}
    left = vars(GenerationConfig()).keys() - followed - bounds_of_a_call - for_beams - unused_ids
    left = {key for key in left if not any(part in key for part in same_tokens)}
    assert left == {*ours._OTHER_DECODING, *ours._OTHER_SAMPLING}


@pytest.mark.peers
def test_greedy_replies_match_transformers_under_each_rule(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    usual = reply(checkpoint).tokens
    for settings in [
        {"suppress_tokens": usual[:3]},
        {"begin_suppress_tokens": usual[:1]},
        {"bad_words_ids": [usual[1:3]]},
        {"sequence_bias": [[[usual[0], 77], 50.0], [[78], 3.0]]},
        {"sequence_bias": [[[78], 50.0]], "no_repeat_ngram_size": 2},
        {"sequence_bias": [[[2], 50.0]], "eos_token_id": 2, "min_new_tokens": 4},
        {"sequence_bias": [[[2], 50.0]], "eos_token_id": 2, "min_length": 8},
    ]:
        ours = reply(checkpoint, **settings).tokens
        model = AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=torch.float32)
        theirs = model.generate(torch.tensor([PROMPT]))[0, len(PROMPT) :].tolist()
        assert ours != usual
        assert [token for token in ours if token != 2] == [token for token in theirs if token != 2], settings
