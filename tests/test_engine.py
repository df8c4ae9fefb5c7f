import gc
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from ovenbird import ContextOverflowError, Engine, InputError, ModelError, OptionError
from ovenbird.models.head import Head
from tests.engines import DEVICE, prompt, record_steps, started, tiny_engine
from tests.loading.test_convert import Checkpoint
from tests.support import expected_logits, fixture_path, relative_error

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["The cat sleeps on the sofa.", "A kitten naps on a couch.", "Interest rates rose again. " * 30, ""]


@pytest.mark.parametrize("kind", ["llama", "gemma3", "qwen35"])
def test_logits_match_transformers_whatever_the_chunks(kind):
    tokens, expected = expected_logits(kind)
    with tiny_engine(kind, chunk_size=33) as engine:
        started(engine, tokens).predict()
        assert relative_error(engine.logits(np.array(tokens)), expected) < 0.002
        assert engine.logits([]).shape == (0, engine.vocabulary_size)
        with pytest.raises(ContextOverflowError):
            engine.logits([5] * 513)
        assert engine.stats().used_pages == 0


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"threads": 0}, {"draft": 5}, {"chat_template": b"x"}, {"cache_memory": 1}], ids=str
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        tiny_engine(**options)


@pytest.mark.parametrize("messages", ["Hello", {"role": "user", "content": "Hello"}, [{"role": "pilot"}], None, []])
def test_chat_refuses_what_is_not_a_list_of_messages(messages):
    with tiny_engine() as engine, pytest.raises(InputError):
        engine.chat(messages)


def test_a_reply_from_a_gguf_file_needs_none_of_the_slow_imports():
    script = """
import sys
from ovenbird import Engine
Engine(sys.argv[1]).complete("Hello", max_tokens=2)
print(*{"gguf", "huggingface_hub", "pydantic", "PIL", "av", "openvino"} & set(sys.modules))
"""
    command = [sys.executable, "-c", script, fixture_path("models/llama/model.gguf")]
    for _ in range(2):  # the first start checks its kernels against the reference
        imported = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert imported == []


def test_an_encoder_embeds_in_batches_and_writes_no_text():
    with Engine(MINILM, device=DEVICE) as engine:
        steps, vectors = record_steps(engine), engine.embed(TEXTS)
        assert vectors.dtype == np.float32 and [len(step) for step in steps] == [4]
        assert np.array_equal(vectors, np.concatenate([engine.embed([text]) for text in TEXTS]))
        assert np.array_equal(vectors[:1], engine.embed([engine.embedding_tokens(TEXTS[0])]))
        assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-5)
        assert vectors[0] @ vectors[1] > 0.5 > 0.2 > vectors[0] @ vectors[2]
        with pytest.raises(ContextOverflowError, match="text 1"):
            engine.embed(["short", "long " * 600])
        with pytest.raises(ModelError, match="embed"):
            engine.session()


def test_a_causal_model_without_logits_embeds_and_writes_no_text(tmp_path):
    checkpoint = Checkpoint(tmp_path)
    checkpoint.change_weights(lambda weights: weights | {"lm_head.weight": None})
    checkpoint.write("1_Pooling/config.json", {"pooling_mode_lasttoken": True})
    checkpoint.write("modules.json", [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}])
    with Engine(checkpoint.folder, device="reference", cache_dir=tmp_path) as engine:
        assert not engine.can_generate and engine.embed(["We planted"]).shape == (1, engine.width)
        for use in (engine.session, lambda: engine.logits([1])):
            with pytest.raises(ModelError, match=r"Engine\.embed"):
                use()
    with pytest.raises(OptionError, match="draft"):
        tiny_engine(device="reference", cache_dir=tmp_path, draft=checkpoint.folder)


@pytest.mark.peers
def test_embeddings_match_transformers():
    from transformers import AutoModel, AutoTokenizer

    model, tokenizer = AutoModel.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    with Engine(MINILM, device=DEVICE) as engine:
        for text, vector in zip(TEXTS, engine.embed(TEXTS), strict=True):
            expected = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0).detach().numpy()
            assert vector @ expected / np.linalg.norm(expected) > 0.999


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_decoder_pools_as_declared_whatever_the_chunks(pooling):
    with tiny_engine(chunk_size=16) as engine:
        model = engine._model
        object.__setattr__(model, "head", Head(pooling="last", normalized=False))
        rows = engine.embed([prompt(40)[: n + 1] for n in range(40)])
        object.__setattr__(model, "head", Head(pooling=pooling, normalized=False))
        expected = {"mean": rows.mean(0), "cls": rows[0], "last": rows[-1]}[pooling]
        assert relative_error(engine.embed([prompt(40)])[0], expected) < 1e-4
        assert engine.embed([]).shape == (0, engine.width)


def test_opening_and_closing_leaks_neither_memory_nor_threads():
    def cycle(count):
        for _ in range(count):
            with tiny_engine(threads=2) as engine:
                started(engine, prompt(100), max_tokens=2).predict_async().result()
        for thread in threading.enumerate():
            if thread.name == "ovenbird-reply":
                thread.join()
        gc.collect()
        return psutil.Process().memory_info().rss, psutil.Process().num_threads()

    (memory, threads), (memory_after, threads_after) = cycle(10), cycle(100)
    assert memory_after - memory < 8 << 20 and threads_after <= threads + 1


def test_a_long_context_takes_memory_only_as_it_is_used():
    def growth(context_length):
        before = psutil.Process().memory_info().rss
        with tiny_engine(context_length=context_length) as engine:
            started(engine, prompt(5)).predict()
            assert engine.context_length == context_length
            return psutil.Process().memory_info().rss - before

    growth(512)
    assert growth(131_072) < 16 << 20  # its keys and values would take 64 MiB
