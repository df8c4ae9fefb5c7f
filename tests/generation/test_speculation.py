import itertools
import logging
from types import SimpleNamespace

import pytest

from ovenbird import Engine, OptionError
from ovenbird.generation.speculation.drafter import Drafter, Guess
from ovenbird.generation.speculation.lookup import LookupDrafter
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence
from tests.engines import KINDS, alone, computed, memory_for, prompt, record_steps, started, tiny_engine
from tests.support import SMOLLM, fixture_path

FEW_TOKENS = {"logit_bias": {10: 520, 11: 500}, "temperature": 10}  # the text repeats itself, though not always


def model(kind):
    return fixture_path(f"models/{kind}/model.gguf")


class Scripted(Drafter):
    """It knows the whole text, and spoils every fifth token of it."""

    chances = (0.99,)
    free = True

    def __init__(self, text):
        self.text = text

    def guesses(self, job):
        for position in range(len(job.sequence.tokens), len(self.text)):
            yield Guess(self.text[position] ^ (position % 5 == 0), 0)


def job_with(tokens):
    return Job(Sequence((), tokens=tokens), 0)


def use_drafter(engine, drafter):
    engine._generator._new_drafters = lambda _: [drafter]


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_drafts_change_no_token(kind):
    settings = {"max_tokens": 100, "logprobs": 1, **FEW_TOKENS}
    with tiny_engine(kind, draft=None) as engine:
        chunks = list(started(engine, prompt(30), **settings).stream())
    reply, plain = chunks[-1].reply, alone(prompt(30), kind, **settings)
    assert (reply.tokens, reply.text, reply.logprobs) == (plain.tokens, plain.text, plain.logprobs)
    assert [token for chunk in chunks for token in chunk.tokens] == reply.tokens
    assert 0 < reply.usage.accepted_tokens < reply.usage.drafted_tokens
    assert plain.usage.drafted_tokens == 0


@pytest.mark.parametrize(("draft", "drafts"), [("auto", False), ("lookup", True)])
def test_a_device_whose_bits_depend_on_the_batch_drafts_only_when_asked(draft, drafts):
    with tiny_engine(device="reference", draft=draft) as engine:
        reply = started(engine, [10] * 20, logit_bias={10: 100}, max_tokens=30).predict()
    assert (reply.usage.drafted_tokens > 0) == drafts


@pytest.mark.parametrize(
    "kind", ["qwen35", "mamba2", "lfm2", pytest.param("qwen4exp", marks=pytest.mark.peers), "gemma3"]
)
def test_a_wrong_draft_is_taken_back_with_nothing_computed_or_copied_again(kind):
    settings = {"max_tokens": 60, "logprobs": 1}
    plain = alone(prompt(5), kind, **settings)
    with tiny_engine(kind) as engine:
        use_drafter(engine, Scripted(prompt(5) + plain.tokens))
        steps, copies = record_steps(engine), []
        cache = engine._runner.driver._cache
        cache._copy = lambda *pages, copy=cache._copy: (copies.append(pages), copy(*pages))
        reply = started(engine, prompt(5), **settings).predict()
    usage = reply.usage
    assert (reply.tokens, reply.logprobs) == (plain.tokens, plain.logprobs)
    assert 20 < usage.accepted_tokens < usage.drafted_tokens
    assert computed(steps) == 5 + 59 + usage.drafted_tokens - usage.accepted_tokens
    assert not copies


@pytest.mark.parametrize(
    "options", [{"chunk_size": 1}, {"chunk_size": 3}, {"device": "openvino"}, {"cache_memory": 0}], ids=str
)
def test_drafts_fit_whatever_room_there_is(options):
    if "cache_memory" in options:
        options = {"cache_memory": memory_for("qwen35", 100)}
    with tiny_engine("qwen35", **options) as engine:
        plain = started(engine, prompt(5), max_tokens=30, temperature=0).predict()
        use_drafter(engine, Scripted(prompt(5) + plain.tokens))
        streams = [started(engine, prompt(5), max_tokens=30, temperature=0).stream() for _ in range(3)]
        assert [list(stream)[-1].reply.tokens for stream in streams] == [plain.tokens] * 3


@pytest.mark.parametrize(("kind", "draft"), [("llama", "llama"), ("llama", "mamba2"), ("qwen35", "gemma3")])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_draft_model_changes_no_token(kind, draft, temperature):
    settings = {"max_tokens": 40, "temperature": temperature}
    with tiny_engine(kind, draft=model(draft)) as engine:
        streams = [started(engine, prompt(30, seed), **settings).stream() for seed in range(2)]
        for seed, stream in enumerate(streams):
            assert list(stream)[-1].reply.tokens == alone(prompt(30, seed), kind, **settings).tokens


@pytest.mark.parametrize("kind", ["llama", "qwen35"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_model_guesses_its_own_reply(kind, temperature):
    reply = alone(prompt(30), kind, temperature=temperature).tokens
    with tiny_engine(kind, draft=model(kind)) as engine:
        *_, drafter = engine._new_drafters(engine.defaults.updated({"seed": 1, "temperature": temperature}))
        for written in (0, 2, 7):
            guesses = drafter.guesses(job_with(prompt(30) + reply[:written]))
            assert [guess.token for guess in itertools.islice(guesses, 4)] == reply[written : written + 4]


def test_a_drafter_that_fails_does_not_fail_the_reply(caplog):
    with tiny_engine() as engine, caplog.at_level(logging.WARNING):
        use_drafter(engine, Drafter())
        assert started(engine, prompt(30)).predict().tokens == alone(prompt(30)).tokens
    assert caplog.text.count("a drafter failed") == 1


def test_right_drafts_save_steps_and_never_outrun_a_stop():
    with tiny_engine(draft="lookup") as engine:
        steps, [x] = record_steps(engine), engine.tokenizer.encode("x")
        session = started(engine, [x] * 20, logit_bias={x: 100}, max_tokens=100)
        assert session.predict().tokens == [x] * 100 and len(steps) < 50
        assert session.predict(max_tokens=6).tokens == [x] * 6
        assert session.tokens == [x] * 126
        reply = started(engine, [x] * 20, logit_bias={x: 100}, stop="x" * 7).predict()
        assert (reply.tokens, reply.text) == ([x] * 7, "")


def looked_up(drafter, tokens):
    return [guess.token for guess in itertools.islice(drafter.guesses(job_with(tokens)), 3)]


def test_lookup_follows_the_longest_match():
    assert looked_up(LookupDrafter(), [1, 2, 3, 4, 5, 6, 7, 8, 9, 0, 3, 4, 5, 0, 0, 1, 2, 3, 4, 5]) == [6, 7, 8]
    assert looked_up(LookupDrafter(), [1, 2, 1, 2]) == [1, 2, 1]
    assert looked_up(LookupDrafter(), [1, 2, 3]) == []


def test_lookup_goes_on_with_a_copy_after_a_replaced_token():
    drafter, source = LookupDrafter(), list(range(20))
    assert looked_up(drafter, source + source[:10]) == [10, 11, 12]
    assert looked_up(drafter, source + source[:11] + [99]) == [12, 13, 14]


def test_a_draft_with_another_vocabulary_is_refused():
    with pytest.raises(OptionError, match="vocabulary"):
        Engine(SMOLLM, quantize="q8_0", draft=model("llama"))


def test_a_draft_model_reads_its_prompt_back_from_disk(cache_dir):
    computed_by_drafter = []
    for _ in range(2):
        with tiny_engine("mamba2", draft=model("llama"), disk_cache=1 << 24, cache_dir=cache_dir) as engine:
            *_, drafter = engine._new_drafters(engine.defaults)
            steps = record_steps(SimpleNamespace(_runner=SimpleNamespace(driver=drafter._driver)))
            next(drafter.guesses(job_with(prompt(300))))
            computed_by_drafter.append(computed(steps))
    assert computed_by_drafter[0] == 300 and computed_by_drafter[1] < 50
