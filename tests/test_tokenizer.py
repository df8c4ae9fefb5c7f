import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird import InputError, ModelError, Tokenizer
from tests.support import SMOLLM, fixture_path
from tests.vocabulary.toys import TOY, toy_metadata, toy_vocabulary


@pytest.mark.parametrize(
    "name", ["models/llama/checkpoint", "litert/llama-int4b32.litertlm", "split/llama-00002-of-00003.gguf"]
)
def test_every_form_of_a_model_has_the_same_tokens(name):
    text = "the quick brown fox"
    expected = Tokenizer.load(fixture_path("models/llama/model.gguf")).encode(text)
    assert len(expected) < len(text)
    assert Tokenizer.load(fixture_path(name)).encode(text) == expected


def test_a_vocabulary_only_file():
    tokenizer = Tokenizer.load(fixture_path("vocab/ggml-vocab-llama-spm.gguf"))
    assert (len(tokenizer), tokenizer.encode("Hello world", add_bos=True)) == (32000, [1, 15043, 3186])
    assert tokenizer.decode(np.array([1, 15043, 3186]), special=False) == "Hello world"


def test_a_hub_id():
    tokenizer = Tokenizer.load(SMOLLM)
    assert tokenizer.encode("<|im_end|>", parse_special=True) == [2]
    assert 2 not in tokenizer.encode("<|im_end|>")


@pytest.mark.parametrize("ids", [[-1], [10**6], [1.5], "text", 7])
def test_bad_ids(ids):
    with pytest.raises(InputError, match="token id"):
        Tokenizer.load(fixture_path("models/llama/model.gguf")).decode(ids)


def test_a_file_without_a_vocabulary():
    with pytest.raises(ModelError, match=r"adapter\.gguf.*tokenizer"):
        Tokenizer.load(fixture_path("lora/adapter.gguf"))


def test_pieces_and_offsets_where_a_character_spans_tokens():
    tokenizer = Tokenizer.load(fixture_path("vocab/ggml-vocab-llama-spm.gguf"))
    ids = tokenizer.encode("This is 媽!", add_bos=True)
    assert list(map(tokenizer.piece, ids)) == [b"<s>", b" This", b" is", b" ", b"\xe5", b"\xaa", b"\xbd", b"!"]
    assert (tokenizer.decode(ids), tokenizer.offsets(ids)) == ("<s>This is 媽!", [0, 3, 7, 10, 11, 11, 11, 12])


@given(st.text("helo\n{é媽🦙"))
def test_each_token_starts_in_the_character_at_its_offset(text):
    tokenizer = Tokenizer(TOY)
    ids = tokenizer.encode(text)
    character_of_byte = [place for place, character in enumerate(text) for _ in character.encode()]
    starts = np.cumsum([0, *(len(tokenizer.piece(token)) for token in ids)])[:-1]
    assert tokenizer.offsets(ids) == [character_of_byte[start] for start in starts]


def with_tokens(*spellings):
    tokens = [*toy_metadata()["tokenizer.ggml.tokens"], *spellings]
    return Tokenizer(toy_vocabulary(tokens=tokens, token_type=np.array([1] * 256 + [3] * (len(tokens) - 256))))


def test_fill_in_the_middle():
    qwen = with_tokens("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>")
    body = "<|fim_prefix|>a<|fim_suffix|>z<|fim_middle|>"
    assert qwen.decode(qwen.infill("a", "z")) == body
    project = "<|repo_name|>myproject\n<|file_sep|>b.py\nb<|file_sep|>filename\n"
    assert qwen.decode(qwen.infill("a", "z", files=[("b.py", "b")])) == project + body
    assert qwen.decode(qwen.infill("<|fim_middle|>", ""), special=False) == "<|fim_middle|>"
    codestral = with_tokens("[PREFIX]", "[SUFFIX]")
    assert codestral.decode(codestral.infill("a", "z", middle="b")) == "[SUFFIX]z[PREFIX]ab"
    assert (qwen.can_infill, Tokenizer(TOY).can_infill) == (True, False)
    with pytest.raises(InputError, match="no fill-in-the-middle tokens"):
        Tokenizer(TOY).infill("a", "z")
