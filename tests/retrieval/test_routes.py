import shutil
from contextlib import contextmanager

import numpy as np
import ollama
import openai
import pytest

from ovenbird.server.catalog import Catalog
from ovenbird.server.config import Models
from tests.retrieval.cases import LONG_TEXT, QUERY, SHORT_TEXTS, TEXTS, expected
from tests.server.serving import TINY, in_thread
from tests.support import fixture_path

EMBEDDER = str(fixture_path("retrieval/xlm-roberta/checkpoint"))
RERANKER = str(fixture_path("retrieval/bert-reranker/checkpoint"))
CLOSE = {"atol": 0.003}


@contextmanager
def serving(model, **fields):
    with (
        Catalog(Models(model=model, options={"device": "reference"}, **fields)) as catalog,
        in_thread(catalog) as server,
    ):
        yield server


@pytest.fixture(scope="module")
def server():
    with serving(RERANKER, alias="reranker", embedding_model=EMBEDDER) as server:
        yield server


def embed(server, texts, model="checkpoint", **fields):
    answer = server.lenient.embeddings.create(model=model, input=texts, extra_body=fields)
    return np.float32([item.embedding for item in answer.data])


def rerank(server, path="/v1/rerank", **fields):
    return server.http.post(path, json={"model": "rerank-v3.5", "query": QUERY, "documents": SHORT_TEXTS} | fields)


@pytest.mark.parametrize("text", [LONG_TEXT, LONG_TEXT * 10, "", [5] * 300], ids=["long", "huge", "empty", "ids"])
def test_a_text_that_does_not_fit_names_itself_and_both_ways_to_truncate(text, server):
    texts = [[5] if isinstance(text, list) else "clay"] * 20 + [text]
    with pytest.raises(openai.BadRequestError, match=r'text 20 .*"truncate": true.*--truncate'):
        embed(server, texts)
    assert len(embed(server, texts, truncate=True)) == 21


def test_the_servers_flag_truncates_unless_a_request_says_otherwise():
    with serving(RERANKER, alias="reranker", embedding_model=EMBEDDER, truncate=True) as server:
        np.testing.assert_allclose(embed(server, TEXTS), expected("xlm-roberta", "vectors"), **CLOSE)
        assert server.lenient.embeddings.create(model="checkpoint", input=LONG_TEXT).usage.prompt_tokens == 200
        assert rerank(server, documents=TEXTS).status_code == 200
        assert rerank(server, documents=TEXTS, truncate=False).status_code == 400
        with pytest.raises(openai.BadRequestError):
            embed(server, TEXTS, truncate=False)


def test_a_named_prompt_and_fewer_dimensions(server):
    start = expected("xlm-roberta", "queries")[:, :8]
    vectors = embed(server, TEXTS, truncate=True, prompt_name="query", dimensions=8)
    np.testing.assert_allclose(vectors, start / np.linalg.norm(start, axis=1, keepdims=True), **CLOSE)
    with pytest.raises(openai.BadRequestError, match="no prompt named") as refusal:
        embed(server, ["clay"], prompt_name="passage")
    assert refusal.value.param == "prompt_name"


@pytest.mark.parametrize(
    ("model", "ids"), [("text-embedding-ada-002", [5]), ("text-embedding-3-small", [[5]]), ("checkpoint", [[90_000]])]
)
def test_tiktokens_ids_are_refused(model, ids, server):
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        embed(server, ids, model)
    assert len(embed(server, ["clay"], model)) == 1


def test_a_chat_model_that_stands_in_gives_its_own_name_and_a_warning(caplog):
    with serving(TINY) as server:
        embed(server, ["clay"], "model")
        assert not caplog.text
        assert server.lenient.embeddings.create(model="nomic-embed-text", input="clay").model == "model"
        assert ollama.Client(server.url, trust_env=False).embed("nomic-embed-text", "clay").model == "model"
    assert caplog.text.count("'nomic-embed-text' is not served") == 1
    assert "--embedding-model" in caplog.text


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v1/reranking", "/v2/rerank"])
def test_reranking_gives_the_best_first(path, server):
    scores = expected("bert-reranker", "scores")[:-1]
    best = np.argsort(-scores)[:3]
    answer = rerank(server, path, top_n=3).json()
    assert [result["index"] for result in answer["results"]] == best.tolist()
    relevance = [result["relevance_score"] for result in answer["results"]]
    np.testing.assert_allclose(relevance, 1 / (1 + np.exp(-scores[best])), **CLOSE)
    assert answer["model"] == "reranker" and answer["usage"]["total_tokens"] > 50


def test_documents_as_objects_come_back_with_raw_scores(server):
    texts = SHORT_TEXTS * 4
    documents = [{"text": text} for text in texts]
    results = rerank(server, documents=documents, return_documents=True, raw_scores=True, top_n=99).json()["results"]
    results.sort(key=lambda result: result["index"])
    assert [result["document"] for result in results] == documents
    scores = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(scores, np.tile(expected("bert-reranker", "scores")[:-1], 4), **CLOSE)
    assert rerank(server, documents=[]).json()["results"] == []


@pytest.mark.parametrize(
    ("fields", "param", "message"),
    [
        ({"documents": ["clay"] * 20 + [LONG_TEXT]}, "documents", "document 20 with the query"),
        ({"documents": [LONG_TEXT * 10]}, "documents", "--truncate"),
        ({"documents": ["clay"] * 2049}, "documents", "2,048"),
        ({"documents": [{"image": "a.png"}]}, "documents[0].text", "required"),
        ({"top_n": -1}, "top_n", "0"),
        ({"query": None}, "query", "required"),
        ({"model": "checkpoint"}, "model", "use 'reranker'"),
    ],
)
def test_a_bad_request_to_rerank_names_its_field(fields, param, message, server):
    response = rerank(server, **fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert message in error["message"]


@pytest.mark.parametrize("source", ["checkpoint", "model.gguf"])
def test_qwen3_reranker_is_served(source, tmp_path):
    named = tmp_path / ("Qwen3-Reranker.gguf" if source == "model.gguf" else "Qwen3-Reranker")
    original = fixture_path(f"retrieval/qwen3-reranker/{source}")
    (shutil.copytree if original.is_dir() else shutil.copyfile)(original, named)
    with serving(str(named)) as server:
        results = rerank(server, raw_scores=True).json()["results"]
    scores = np.sort(expected("qwen3-reranker", "scores")[:-1])[::-1]
    np.testing.assert_allclose([result["relevance_score"] for result in results], scores, **CLOSE)
