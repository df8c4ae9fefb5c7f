"""Random Unicode through our tokenizers and llama.cpp's."""

import ctypes
import random
import unicodedata
from contextlib import contextmanager

import gguf
import pytest

from ovenbird.vocabulary.pretokenizers import FAMILIES
from ovenbird.vocabulary.spelling import spell_bytes
from tests.vocabulary.test_vocabulary import MORE, load

pytestmark = pytest.mark.peers

# Characters as old as this are classed alike by every Unicode table in play.
OLD = [chr(code) for code in range(1, 0x2FFFF) if unicodedata.ucd_3_2_0.category(chr(code)) not in ("Cn", "Cs", "Co")]
PIECES = [
    *"abcXYZ0123456789.,!?-_/()<[$+=^~|`'\" \t\r\n\v\x1c\x85\xa0\u2003\u2028\u3000",
    *"\u0301\u200c\u200d\u2581éÉßЖж²٣你好のカ한ह्…，。🦙",
    *("'s", "'LL", "'ve", "  ", "     ", "\n\n", "\r\n", " the", "Hello", "12345", "<s>", "<|endoftext|>", "<|end|>"),
]


def random_texts(count, alphabet=OLD, pieces=PIECES):
    draw = random.Random(0)
    for _ in range(count):
        yield "".join(draw.choice(alphabet if draw.random() < 0.15 else pieces) for _ in range(draw.randrange(40)))


@contextmanager
def llama_cpp_vocabulary(path):
    import llama_cpp

    parameters = llama_cpp.llama_model_default_params()
    parameters.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), parameters)
    assert model
    yield llama_cpp.llama_model_get_vocab(model)
    llama_cpp.llama_model_free(model)


def assert_same_tokens(path, texts):
    import llama_cpp

    ours, _ = load(path)
    buffer = (ctypes.c_int32 * 4096)()
    with llama_cpp_vocabulary(path) as theirs:
        for number, text in enumerate(texts):
            data, special = text.encode(), number % 2 == 1
            count = llama_cpp.llama_tokenize(theirs, data, len(data), buffer, len(buffer), False, special)
            assert ours.encode(text, parse_special=special) == buffer[:count], ascii(text)
        assert ours.add_bos == llama_cpp.llama_vocab_get_add_bos(theirs)
        ends = {token for token in range(len(ours)) if llama_cpp.llama_vocab_is_eog(theirs, token)}
        html_tag = set() if ours.is_control(ours.find("</s>")) else {ours.find("</s>")}  # llama.cpp stops at it too
        assert ours.end_ids == ends - html_tag


@pytest.mark.parametrize("names", FAMILIES, ids=lambda names: names.split()[0])
def test_every_pre_tokenizer(names, tmp_path):
    """Any two bytes merge here, so a boundary in the wrong place changes the tokens."""
    texts = list(random_texts(300))
    byte_level = FAMILIES[names].byte_level
    spelled = [spell_bytes(text.encode()) if byte_level else text.replace(" ", "\u2581") for text in texts]
    pairs = sorted({text[at : at + 2] for text in spelled for at in range(len(text) - 1)})
    random.Random(0).shuffle(pairs)
    unmerged = ["the", "Hello", "\n\n\n"]  # only reached by taking a word whole
    tokens = [*sorted(set("".join(spelled))), *pairs, *unmerged, "<|endoftext|>"]
    for number, name in enumerate(names.split()):
        writer = gguf.GGUFWriter(path := tmp_path / f"{name}.gguf", "llama")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(name)
        writer.add_token_list([*tokens, "<mask>"])
        writer.add_token_merges([" ".join(pair) for pair in pairs])
        writer.add_bos_token_id(len(tokens) - 1)
        writer.add_eos_token_id(len(tokens) - 1)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.close()
        assert_same_tokens(path, texts[:60] if number else texts)


@pytest.mark.parametrize(
    "name", ["llama-spm", "gpt-2", "deepseek-coder", *(p for p in MORE if "bert" not in p.name)], ids=str
)
def test_real_vocabularies(name):
    assert_same_tokens(load(name)[1], random_texts(1000))


def test_wordpiece():
    """Without Hangul, spacing marks and control characters, where we side with BERT's own tokenizer."""

    def is_agreed(piece):
        parts = unicodedata.normalize("NFD", piece)
        kinds = [unicodedata.category(part) for part in parts]
        is_simple = len(piece) > 1 or all(kind == "Mn" for kind in kinds[1:])
        return is_simple and not {"Mc", "Me", "Cc"} & set(kinds) and "\u2581" not in piece

    texts = random_texts(1000, list(filter(is_agreed, OLD[:0x3000])), [*filter(is_agreed, PIECES), "\n", "\t"])
    assert_same_tokens(load("bert-bge")[1], texts)
