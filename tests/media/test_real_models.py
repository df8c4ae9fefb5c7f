"""Published models read drawn words as they do in transformers."""

import pytest

from ovenbird import Engine
from tests.media.cases import asking, lettered

SIGN = lettered((512, 128), 56, "BAKERY OPEN")
PAGE = lettered((768, 192), 24, "The ovenbird builds a nest of clay.", "It lives in South America.")


@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "picture", "question", "words"),
    [
        ("HuggingFaceTB/SmolVLM-256M-Instruct", SIGN, "What does the sign say?", "bakery open"),
        ("ibm-granite/granite-docling-258M", PAGE, "Convert this page to docling.", "builds a nest of clay."),
    ],
    ids=["smolvlm", "docling"],
)
def test_drawn_words_are_read(name, picture, question, words):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    messages = asking(picture, question)
    processor = AutoProcessor.from_pretrained(name)
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(messages, **options)
    prompt = inputs["input_ids"][0].tolist()
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**inputs, do_sample=False, max_new_tokens=24, use_cache=True)[0, len(prompt) :].tolist()
    with Engine(name) as engine:
        assert engine.chat_tokens(messages) == prompt
        reply = engine.chat(messages, temperature=0, max_tokens=48)
    print(reply.text)
    assert words in reply.text.lower()
    assert reply.tokens[: len(expected) - 1] == expected[:-1]
