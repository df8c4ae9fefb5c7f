import json

import pytest

from ovenbird.vocabulary import pretokenizers
from tests.support import fixture_path

SPLITS = json.loads(fixture_path("splits.json").read_text("utf-8"))


@pytest.mark.parametrize("names", pretokenizers.FAMILIES, ids=lambda names: names.split()[0])
def test_the_words_are_llama_cpps(names):
    family = pretokenizers.FAMILIES[names]
    assert [list(family.split(text)) for text in SPLITS["texts"]] == SPLITS[names.split()[0]]


@pytest.mark.parametrize("names", pretokenizers.FAMILIES, ids=lambda names: names.split()[0])
def test_a_long_text_has_the_same_words_in_pieces(names, monkeypatch):
    family, text = pretokenizers.FAMILIES[names], "it's a b.c d\n\n e f1 g1234 h, i  j 你好 k é l\nm n " * 3
    whole = list(family.split(text))
    monkeypatch.setattr(pretokenizers, "_PIECE", 1)
    assert list(family.split(text)) == whole
