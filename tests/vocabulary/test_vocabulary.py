import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird import InputError, ModelError, OvenbirdError
from ovenbird.formats.gguf import read_gguf
from ovenbird.vocabulary.vocabulary import MAX_CHARACTERS, Vocabulary
from tests.support import fixture_path
from tests.vocabulary.toys import TOY, toy_metadata, toy_vocabulary

# A llama.cpp source tree has more vocabularies than the fixtures do.
SOURCE_TREE = os.environ.get("OVENBIRD_LLAMA_CPP")
MORE = sorted(path.with_suffix("") for path in Path(SOURCE_TREE).glob("models/*.gguf.inp")) if SOURCE_TREE else []


def load(name):
    path = name if isinstance(name, Path) else fixture_path(f"vocab/ggml-vocab-{name}.gguf")
    return Vocabulary.from_metadata(read_gguf(path).metadata, path), path


def llama_cpp_cases(path):
    """The texts that llama.cpp keeps beside a vocabulary, and their ids."""
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    return texts, [
        [int(token) for token in line.split()] for line in Path(f"{path}.out").read_text("utf-8").splitlines()
    ]


@pytest.mark.parametrize(
    "name", ["llama-spm", "gpt-2", "deepseek-coder", "bert-bge", *MORE], ids=lambda n: Path(n).stem
)
def test_llama_cpp_cases(name):
    vocabulary, path = load(name)
    texts, expected = llama_cpp_cases(path)
    assert [vocabulary.encode(text) for text in texts] == expected
    if "bert" not in path.name:
        assert [vocabulary.decode(ids) for ids in expected] == texts


@given(st.text())
def test_decoding_undoes_encoding(text):
    assert TOY.decode(TOY.encode(text)) == text


def test_control_tokens_only_on_request_and_added_tokens_always():
    assert TOY.encode("<|im_end|><think>", parse_special=True) == [TOY.eos, TOY.find("<think>")]
    assert TOY.encode("<|im_end|><think>") == [*b"<|im_end|>", TOY.find("<think>")]
    assert TOY.decode([TOY.bos, *b"a", TOY.find("<think>")], special=False) == "a<think>"


def test_merges_cannot_arrive_at_a_control_token():
    vocabulary = toy_vocabulary(merges=["B R", "BR E", "BRE A", "BREA K"])
    assert vocabulary.encode("BREAK") == list(b"BREAK")


def test_one_bos_if_the_model_wants_one():
    wants = toy_vocabulary(add_bos_token=True)
    assert wants.encode("a", add_bos=True) == wants.encode("<s>a", add_bos=True, parse_special=True) == [TOY.bos, 97]
    assert TOY.encode("a", add_bos=True) == wants.encode("a") == [97]
    assert toy_vocabulary(pre="llama-bpe").add_bos


def test_sentencepiece_adds_its_space_at_the_start_only():
    vocabulary, _ = load("llama-spm")
    assert vocabulary.encode("Hello") + vocabulary.encode(" world", continues=True) == vocabulary.encode("Hello world")
    text = "<s>Hello</s> again"
    assert vocabulary.decode(vocabulary.encode(text, parse_special=True)) == text


def test_end_tokens_come_from_every_source():
    vocabulary = toy_vocabulary(eos_token_id=1, eot_token_id=2, eos_token_ids=np.array([3, 10**6], np.int32))
    assert vocabulary.end_ids == {1, 2, 3, TOY.find("<|im_end|>")}


@pytest.mark.parametrize(
    ("kind", "neighbour", "template", "ends"),
    [
        (TokenType.USER_DEFINED, "<b>", "", False),
        (TokenType.NORMAL, "<b>", "", False),
        (TokenType.CONTROL, "<start_of_turn>", "", False),
        (TokenType.CONTROL, "<b>", "", True),
        (TokenType.NORMAL, "<b>", "{{ text }}</s>", True),
    ],
)
def test_an_html_tag_ends_a_reply_only_where_it_is_meant_to(kind, neighbour, template, ends):
    metadata = toy_metadata() | {"tokenizer.chat_template": template}
    metadata["tokenizer.ggml.tokens"][-2:] = [neighbour, "</s>"]
    metadata["tokenizer.ggml.token_type"][-1] = kind
    vocabulary = Vocabulary.from_metadata(metadata, "toy.gguf")
    assert (vocabulary.find("</s>") in vocabulary.end_ids) == ends
    assert vocabulary.is_control(vocabulary.find("</s>")) == (ends or kind == TokenType.CONTROL)


def test_an_embedding_model_gets_its_frame_once():
    vocabulary, _ = load("bert-bge")
    assert vocabulary.frame([7592]) == vocabulary.frame([101, 7592, 102]) == [101, 7592, 102]


def test_one_very_long_word():
    vocabulary, _ = load("gpt-2")
    assert vocabulary.encode("a" * 40_000) == vocabulary.encode("aaaa") * 10_000


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pre": "brand-new"}, "pre-tokenizer 'brand-new' is not supported"),
        ({"model": "rwkv"}, "'rwkv' is not supported"),
        ({"tokens": None}, "tokenizer.ggml.tokens"),
        ({"merges": None}, "tokenizer.ggml.merges"),
        ({"token_type": np.ones(3, np.int32)}, "token_type has 3 values"),
    ],
)
def test_bad_metadata_is_named(fields, cause):
    with pytest.raises(ModelError, match=f"toy.gguf: .*{cause}"):
        toy_vocabulary(**fields).encode("a")


@pytest.mark.parametrize("text", [b"a", None, "a\ud800", "a" * (MAX_CHARACTERS + 1)], ids=range(4))
def test_bad_text(text):
    with pytest.raises(InputError):
        TOY.encode(text)


KEYS = [*toy_metadata(), *(f"tokenizer.ggml.{key}" for key in ("scores", "unknown_token_id", "eos_token_ids"))]
VALUES = st.one_of(
    st.sampled_from(["llama", "bert", "gemma4", "", True, 1.5, [[]], [["a"]], np.full(400, np.nan), np.arange(400)]),
    st.integers(-1, 1 << 33),
    st.lists(st.text("a <\u2581\0", max_size=3), max_size=4),
)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=3))
def test_any_metadata_works_or_is_refused(changes):
    with suppress(OvenbirdError):
        vocabulary = Vocabulary.from_metadata(toy_metadata() | changes, "toy.gguf")
        ids = vocabulary.encode("hello a <s>\né", add_bos=True, parse_special=True)
        assert all(0 <= token < len(vocabulary) for token in ids)
        vocabulary.decode(range(len(vocabulary)))
