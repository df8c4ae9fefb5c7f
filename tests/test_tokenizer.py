import numpy as np
import pytest

from ovenbird import InputError, ModelError, Tokenizer
from tests.support import SMOLLM, fixture_path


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
