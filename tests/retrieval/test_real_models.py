"""Published models against sentence-transformers, transformers and tokenizers."""

import random

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.base.options import Options
from ovenbird.loading.readers import load_model
from tests.models.running import outputs_of
from tests.support import relative_error

pytestmark = pytest.mark.peers

XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
TEXTS = [
    "The rufous hornero builds a nest of clay that looks like an oven.",
    "セアカカマドドリは、粘土でかまどのような形の巣を作ります。ﾊﾝｶｸ１２３",
    "Der Rosttöpfer baut aus Lehm ein Nest, das größer ist als ein Fußball.",
    "Birds 🐦‍⬛ at home 🏠👨‍👩‍👧 in 🇦🇷!",
    "",
    " ".join(f"In {1900 + year} the pair built nest number {year} on the gate." for year in range(80)),
]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_vectors_match_sentence_transformers(name):
    from sentence_transformers import SentenceTransformer

    truth = SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1)
    with Engine(name) as engine:
        error = max(map(relative_error, engine.embed(TEXTS, truncate=True), truth))
    print(f"{name}: {error:.2g}")
    assert error < 0.01


def test_scores_match_sentence_transformers():
    import torch
    from sentence_transformers import CrossEncoder

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query = "Which bird builds with clay?"
    truth = CrossEncoder(name, device="cpu", activation_fn=torch.nn.Identity()).predict([(query, t) for t in TEXTS])
    with Engine(name) as engine:
        error = np.abs(engine.rerank(query, TEXTS, truncate=True) - truth).max()
    print(f"{name}: {error:.2g}")
    assert error < 0.05


def test_hidden_states_match_transformers():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(XLM_ROBERTA)
    theirs = transformers.AutoModel.from_pretrained(XLM_ROBERTA).requires_grad_(False)
    ours = load_model(XLM_ROBERTA, Options())
    text = " ".join(TEXTS[:4])
    truth = theirs(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].numpy()
    ids = ours.vocabulary.frame(ours.vocabulary.encode(text))
    error = max(map(relative_error, outputs_of(ours.file, ids, "hidden", device="cpu"), truth))
    print(f"{XLM_ROBERTA}: {error:.2g}")
    assert error < 0.01


def test_unigram_matches_transformers_on_random_text():
    import transformers

    theirs = transformers.AutoTokenizer.from_pretrained(XLM_ROBERTA)
    ours = load_model(XLM_ROBERTA, Options()).vocabulary
    scripts = [range(32, 33), range(0x500), range(0x2000, 0x3400), range(0x4E00, 0x5000), range(0xFB00, 0x1F700)]
    generator = random.Random(0)
    for _ in range(2000):
        text = "".join(chr(generator.choice(generator.choice(scripts))) for _ in range(20))
        assert ours.frame(ours.encode(text)) == theirs.encode(text), ascii(text)
