"""Choosing a model, and the routes that do not generate."""

import numpy as np
import openai
import pytest

from ovenbird import ModelError, OptionError
from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from tests.server.serving import HELLO, TINY, TINY_OPTIONS, in_thread
from tests.support import fixture_path

ADAPTER = str(fixture_path("lora/adapter.gguf"))


def test_listing(server):
    (model,) = server.client.models.list()
    assert (model.id, model.context_length) == ("model", 2048)
    assert server.client.models.retrieve("model") == model
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve("owner/other")


@pytest.mark.parametrize("name", ["gpt-4o", "", TINY, "model.gguf", "Model:latest"])
def test_the_only_model_answers_to_any_plain_name(server, name):
    assert server.chat(model=name).model == "model"


@pytest.mark.parametrize("name", [str(fixture_path("models/qwen2/model.gguf")), "owner/repo", "x.gguf", "ollama:x"])
def test_a_request_cannot_name_a_file_or_repository(server, name):
    with pytest.raises(openai.NotFoundError) as refusal:
        server.chat(model=name)
    assert (refusal.value.param, refusal.value.code) == ("model", "model_not_found")


def test_adapters_aliases_and_defaults(engine):
    models = Models(model=TINY, alias="base", adapter={"tuned": ADAPTER}, options=TINY_OPTIONS, defaults={"top_k": 1})
    with Catalog(models) as catalog, in_thread(catalog) as server:
        texts = [server.chat(model=name).choices[0].message.content for name in ("base", "tuned")]
        assert [model.id for model in server.client.models.list()] == ["base", "tuned"]
        with pytest.raises(openai.NotFoundError, match="use 'base' or 'tuned'"):
            server.chat(model="tunde")
        with pytest.raises(openai.BadRequestError, match="not a model for embeddings"):
            server.client.embeddings.create(model="tuned", input="a")
    assert texts == [engine.chat(HELLO, max_tokens=8, temperature=0, lora=lora).text for lora in (None, ADAPTER)]
    assert texts[0] != texts[1]


@pytest.mark.parametrize(
    ("fields", "error", "cause"),
    [
        ({"adapter": {"a": "absent.gguf"}}, ModelError, "absent.gguf"),
        ({"adapter": {"model": ADAPTER}}, OptionError, "two models are named 'model'"),
        ({"defaults": {"temperature": -1}}, OptionError, "temperature"),
    ],
)
def test_a_bad_setup_is_refused_at_the_start(fields, error, cause):
    with pytest.raises(error, match=cause):
        Catalog(Models(model=TINY, options=TINY_OPTIONS, **fields))


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_the_engines(server, engine, encoding):
    texts = [f"text {number}" for number in range(20)]
    answer = server.lenient.embeddings.create(model="model", input=texts, **encoding)
    np.testing.assert_allclose([item.embedding for item in answer.data], engine.embed(texts), atol=1e-4)
    assert [item.index for item in answer.data] == list(range(20))
    assert answer.usage.prompt_tokens == sum(len(engine.embedding_tokens(text)) for text in texts)


def test_embeddings_of_token_ids(server, engine):
    answer = server.client.embeddings.create(
        model="model", input=[5, 6], encoding_format="float", dimensions=engine.width
    )
    np.testing.assert_allclose([item.embedding for item in answer.data], engine.embed([[5, 6]]), atol=1e-4)


def test_tokenize_and_back(server, engine):
    text = "tea ☕<|endoftext|>"
    tokens = server.http.post("/tokenize", json={"content": text}).json()["tokens"]
    assert tokens == engine.tokenizer.encode(text, parse_special=True)
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"content": text}
    pieces = server.http.post("/tokenize", json={"content": "<s>", "parse_special": False, "with_pieces": True}).json()
    assert [token["piece"] for token in pieces["tokens"]] == ["<", "s", ">"]
