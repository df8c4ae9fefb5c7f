"""A setting that is declared is a field of every request for text."""

import pytest

from ovenbird.formats.gguf import read_gguf
from ovenbird.server.dialects import JSON_ROUTES
from ovenbird.server.sampling import GenerationRequest
from ovenbird.settings import SETTINGS
from tests.server.dialects import CONVERSATIONS, OLLAMA, request, token_counts
from tests.server.serving import TINY, serving, variant

OWN_SHAPES = {"logprobs", "prompt_logprobs", "tools", "tool_choice", "parallel_tool_calls"}


def test_each_setting_is_taken_or_refused():
    for kind in JSON_ROUTES.values():
        if issubclass(kind, GenerationRequest):
            assert SETTINGS.keys() - OWN_SHAPES <= {*kind.model_fields, *kind.NEUTRAL}


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_parse_special(server, engine, path):
    turns = [{"role": "user", "content": "<|endoftext|>"}]
    fields = {"options": {"parse_special": True}} if path == OLLAMA else {"parse_special": True}
    length, _ = token_counts(path, server.http.post(path, json=request(path, turns, **fields)).json())
    assert length == len(engine.chat_tokens(turns, parse_special=True)) < len(engine.chat_tokens(turns))


def test_skip_special_tokens(tmp_path):
    _, *others = read_gguf(TINY).metadata["tokenizer.ggml.tokens"]
    changes = {"tokenizer.ggml.tokens": ["<fcel>", *others], "tokenizer.ggml.padding_token_id": 2}
    with serving(variant(tmp_path / "model.gguf", changes)) as server:
        for skip, text in ((False, "<fcel>"), (True, "")):
            answer = server.chat(logit_bias={"0": 100}, max_tokens=1, extra_body={"skip_special_tokens": skip})
            assert answer.choices[0].message.content == text
