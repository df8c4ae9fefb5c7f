import numpy as np
import pytest

from ovenbird import ContextOverflowError, Engine, InputError, ModelError, OptionError
from tests.engines import ADAPTER, KINDS, TEMPLATE, computed, prompt, record_steps, tiny_engine
from tests.media.cases import asking, noise, seeing_engine
from tests.retrieval.cases import retrieval_engine
from tests.support import SMOLLM, expected_logits, fixture_path

QUESTION = [{"role": "user", "content": "Is the nest made of clay?"}]


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def summed(logits, tokens, start):
    """The log-probability of `tokens[start:]`."""
    return log_softmax(logits)[range(start - 1, len(tokens) - 1), tokens[start:]].sum()


def softmax(scores):
    return np.exp(log_softmax(np.array(scores)))


@pytest.mark.parametrize("kind", KINDS)
def test_scores_match_transformers_and_the_prompt_is_computed_once(kind):
    tokens, logits = expected_logits(kind)
    lengths = [0, 1, 2, 9, len(tokens) - 40]
    with tiny_engine(kind, chunk_size=16) as engine:
        steps = record_steps(engine)
        scores = engine.score(tokens[:40], (tokens[40 : 40 + length] for length in lengths))
        assert engine.stats().used_pages == 0
    assert scores.dtype == np.float32
    assert scores == pytest.approx([summed(logits, tokens[: 40 + length], 40) for length in lengths], rel=0.002)
    assert computed(steps) == 40 + sum(length - 1 for length in lengths[1:])


def test_a_score_has_the_same_bits_alone_among_hundreds_and_from_the_cache(engine):
    continuations = [prompt(3, seed) for seed in range(300)]
    together = engine.score(prompt(70), continuations)
    steps = record_steps(engine)
    assert engine.score(prompt(70), continuations[-1:]) == together[-1]
    assert computed(steps) == 1 + 2


def test_an_adapter_scores_as_it_predicts(engine):
    tokens = prompt(12)
    expected = summed(engine.logits(tokens, lora=ADAPTER, lora_scale=0.5), tokens, 8)
    assert engine.score(tokens[:8], [tokens[8:]], lora=ADAPTER, lora_scale=0.5) == pytest.approx(expected, rel=1e-5)
    assert engine.score(tokens[:8], [tokens[8:]]) != pytest.approx(expected, rel=1e-3)


def test_text_is_tokenized_as_if_it_were_one(engine):
    encode = engine.tokenizer.encode
    start = encode("We planted", add_bos=True)
    expected = engine.score(start, [encode("We planted the tree", add_bos=True)[len(start) :]])
    assert engine.score("We planted", [" the tree"]) == engine.score("We planted ", ["the tree"]) == expected
    end = engine.tokenizer.decode([engine.tokenizer.eos_id])
    as_token = engine.score(start, [[engine.tokenizer.eos_id]])
    assert engine.score(start, [end], parse_special=True) == as_token != engine.score(start, [end])
    assert engine.score("We", []).shape == (0,)


def test_a_bundle_scores_too():
    with Engine(fixture_path("litert/llama-f32.task"), threads=1) as engine:
        tokens = prompt(30)
        other = tokens[:20] + tokens[:5]
        expected = [summed(engine.logits(each), each, 20) for each in (tokens, other)]
        assert engine.score(tokens[:20], [tokens[20:], other[20:]]) == pytest.approx(expected, rel=1e-3)


def test_a_choice_is_the_whole_answer_with_its_end(engine):
    choices = ["yes", "yes, it is", "no"]
    chosen = engine.choose(QUESTION, choices)
    scores = []
    for choice in choices:
        tokens = engine.chat_tokens([*QUESTION, {"role": "assistant", "content": choice}], continue_final_message=True)
        tokens.append(engine.tokenizer.eos_id)
        scores.append(summed(engine.logits(tokens), tokens, 1))
    assert list(chosen) == choices
    assert list(chosen.values()) == pytest.approx(softmax(scores), rel=1e-3)
    assert engine.choose(QUESTION, ["yes"]) == {"yes": 1}


def test_choices_follow_what_the_template_writes_before_an_answer(engine):
    reasoning = TEMPLATE.replace("{{ m.content", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content")
    begun = [*QUESTION, {"role": "assistant", "content": "<think></think>", "prefix": True}]
    with tiny_engine(chat_template=reasoning) as thinker:
        assert thinker.choose(QUESTION, ["yn", "no"]) == engine.choose(begun, ["yn", "no"])


def test_choices_about_a_picture():
    def whole_answer(image, choice):
        messages = [*asking(image), {"role": "assistant", "content": choice, "prefix": True}]
        reply = engine.chat(messages, prompt_logprobs=0, logprobs=engine.vocabulary_size, max_tokens=1)
        ends = [each.logprob for each in reply.logprobs[0].alternatives if each.token in end_ids]
        return sum(each.logprob for each in reply.prompt_logprobs if each) + np.logaddexp.reduce(ends)

    with seeing_engine() as engine:
        end_ids = engine._model.vocabulary.end_ids
        for image in (noise(0), noise(1)):
            chosen = engine.choose(asking(image), ["cat", "dog"])
            assert list(chosen.values()) == pytest.approx(softmax([whole_answer(image, c) for c in chosen]), rel=1e-3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda engine: engine.score("a", "b"), InputError, "must be a list"),
        (lambda engine: engine.score([], ["b"]), InputError, "prompt is empty"),
        (lambda engine: engine.score("a", [b"b"]), InputError, "not bytes"),
        (lambda engine: engine.score("a", [[10**6]]), InputError, "not in the vocabulary"),
        (lambda engine: engine.score([5] * 500, [[5], [5] * 13]), ContextOverflowError, "continuation 1 needs 513"),
        (lambda engine: engine.score("a", ["b"], temperature=0), OptionError, "temperature has no effect"),
        (lambda engine: engine.choose(QUESTION, []), InputError, "one or more"),
        (lambda engine: engine.choose(QUESTION, ["a", "a"]), InputError, "twice"),
        (lambda engine: engine.choose(QUESTION, ["a", 1]), InputError, "string"),
        (lambda engine: engine.choose([], ["a"]), InputError, "empty"),
        (lambda engine: engine.choose(QUESTION, ["a", "~" * 600]), ContextOverflowError, "choice 1"),
    ],
)
def test_bad_input_is_refused_by_name(engine, call, error, message):
    with pytest.raises(error, match=message):
        call(engine)


def test_an_encoder_gives_no_scores():
    with retrieval_engine("roberta") as engine, pytest.raises(ModelError, match=r"Engine\.embed"):
        engine.score("a", ["b"])


@pytest.mark.peers
def test_a_real_model_scores_and_chooses_as_in_transformers():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)

    def theirs(start, rest):
        tokens = tokenizer.encode(start + rest)
        with torch.no_grad():
            return summed(model(torch.tensor([tokens])).logits[0].numpy(), tokens, len(tokenizer.encode(start)))

    start = "The capital of France is"
    continuations = [" Paris", " the city of Lyon.", " 東京"]
    choices = ["Yes", "No", "Yes, it is."]
    asked = tokenizer.apply_chat_template(QUESTION, tokenize=False, add_generation_prompt=True)
    with Engine(SMOLLM) as engine:
        assert engine.score(start, continuations) == pytest.approx([theirs(start, c) for c in continuations], abs=0.02)
        expected = softmax([theirs(asked, choice + "<|im_end|>") for choice in choices])
        assert list(engine.choose(QUESTION, choices).values()) == pytest.approx(expected, abs=0.005)
