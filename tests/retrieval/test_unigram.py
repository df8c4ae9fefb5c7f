import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from ovenbird import ModelError
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_json
from ovenbird.vocabulary.vocabulary import Vocabulary
from tests.retrieval.cases import SHORT_TEXTS
from tests.support import fixture_path

DESCRIPTION = json.loads(fixture_path("retrieval/xlm-roberta/checkpoint/tokenizer.json").read_text("utf-8"))
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"


def metadata_of(**changes):
    return metadata_from_json(json.dumps(DESCRIPTION | changes), "tokenizer")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"pre_tokenizer": METASPACE},
        {"pre_tokenizer": METASPACE | {"prepend_scheme": "never"}},
        {"normalizer": {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]}},
    ],
    ids=["xlm-roberta", "keeps spaces", "adds no space", "named normalisers"],
)
def test_any_text_is_cut_as_the_tokenizers_library_cuts_it(changes):
    ours = Vocabulary.from_metadata(metadata_of(**changes), "tokenizer")
    theirs = Tokenizer.from_str(json.dumps(DESCRIPTION | changes))

    @given(st.text("".join(SHORT_TEXTS) + "▁\u00a0\u3000\x1c\u0301"))
    def check(text):
        assert ours.encode(text) == theirs.encode(text, add_special_tokens=False).ids

    check()


def test_decoding_undoes_encoding():
    vocabulary = Vocabulary.from_metadata(metadata_of(), "tokenizer")
    assert [vocabulary.decode(vocabulary.encode(text)) for text in SHORT_TEXTS[:3]] == SHORT_TEXTS[:3]


def test_a_damaged_character_map_is_an_error_and_never_a_panic():
    metadata = metadata_of()
    generator = np.random.default_rng(0)
    refused = 0
    for _ in range(200):
        damaged = metadata[CHARACTER_MAP].copy()
        damaged[generator.integers(len(damaged), size=3)] = generator.integers(256, size=3)
        try:
            Vocabulary.from_metadata(metadata | {CHARACTER_MAP: damaged}, "tokenizer").encode("".join(SHORT_TEXTS))
        except ModelError as error:
            assert "precompiled_charsmap" in str(error)
            refused += 1
    assert 0 < refused < 200


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalizer": {"type": "Replace", "pattern": {"String": "``"}, "content": '"'}}, "normaliser"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer"),
        ({"model": DESCRIPTION["model"] | {"byte_fallback": True}}, "byte fallback"),
    ],
)
def test_a_variant_that_would_be_cut_wrongly_is_refused(changes, message):
    with pytest.raises(ModelError, match=message):
        metadata_of(**changes)
