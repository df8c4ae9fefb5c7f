import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ovenbird import ContextOverflowError, Engine, InputError, ModelError
from tests.retrieval.cases import LONG_TEXT, QUERY, RERANKERS, SHORT_TEXTS, TEXTS, expected, retrieval_engine
from tests.support import fixture_path

LABELS = {"2": "contradiction", "0": "entailment", "1": "neutral"}
FACTORS = np.array([1, -2, 0.5], np.float32)


def checkpoint(kind, folder, **config):
    """A reranker with three labels, whose logits are its score times `FACTORS`."""
    shutil.copytree(fixture_path(f"retrieval/{kind}/checkpoint"), folder)
    weights = load_file(folder / "model.safetensors")
    for name, values in weights.items():
        if name.startswith("classifier.") and len(values) == 1:
            weights[name] = np.concatenate([values * factor for factor in FACTORS]).astype(values.dtype)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    old = json.loads((folder / "config.json").read_text("utf-8"))
    (folder / "config.json").write_text(json.dumps(old | {"id2label": LABELS, "label2id": None} | config))
    return folder


def classifier(kind, tmp_path, **config):
    return Engine(checkpoint(kind, tmp_path / "nli", **config), device="reference", cache_dir=tmp_path)


@pytest.mark.parametrize(
    ("kind", "problem_type", "function"),
    [
        (RERANKERS[0], None, lambda x: np.exp(x) / np.exp(x).sum(1, keepdims=True)),
        (RERANKERS[1], "multi_label_classification", lambda x: 1 / (1 + np.exp(-x))),
        (RERANKERS[2], "regression", lambda x: x),
    ],
)
def test_pairs_get_the_probabilities_of_transformers_logits(kind, problem_type, function, tmp_path):
    with classifier(kind, tmp_path, problem_type=problem_type) as engine:
        results = engine.classify(((QUERY, text) for text in TEXTS), truncate=True)
        assert engine.labels == tuple(results[0]) == ("entailment", "neutral", "contradiction")
    logits = expected(kind, "scores")[:, None] * FACTORS
    np.testing.assert_allclose([list(result.values()) for result in results], function(logits), atol=0.006)


def test_a_classifier_says_what_it_is_for(tmp_path):
    with classifier("bert-reranker", tmp_path, id2label=None, num_labels=3) as engine:
        assert engine.labels == ("LABEL_0", "LABEL_1", "LABEL_2") and not engine.can_rerank
        for use in (engine.session, lambda: engine.embed(["clay"]), lambda: engine.rerank(QUERY, ["clay"])):
            with pytest.raises(ModelError, match=r"Engine\.classify"):
                use()
        for texts, error in [("clay", InputError), ([[1, 2]], InputError), ([LONG_TEXT], ContextOverflowError)]:
            with pytest.raises(error):
                engine.classify(texts)
    with retrieval_engine("bert-reranker") as reranker, pytest.raises(ModelError, match=r"Engine\.rerank"):
        reranker.classify(["clay"])


@pytest.mark.parametrize("labels", [{"0": "a", "1": "b"}, {"0": "a", "1": "a", "2": "b"}, {"1": "a", "2": "b"}])
def test_labels_that_do_not_fit_the_weights_are_refused(labels, tmp_path):
    with pytest.raises(ModelError, match="labels"):
        classifier("bert-reranker", tmp_path, id2label=labels)


@pytest.mark.peers
@pytest.mark.parametrize("kind", RERANKERS[:3])
def test_single_texts_match_the_pipeline(kind, tmp_path):
    from transformers import pipeline

    with classifier(kind, tmp_path) as engine:
        ours = engine.classify(SHORT_TEXTS)
    theirs = pipeline("text-classification", str(tmp_path / "nli"), top_k=None, dtype="float32")(SHORT_TEXTS)
    assert ours == [pytest.approx({each["label"]: each["score"] for each in row}, abs=0.003) for row in theirs]
