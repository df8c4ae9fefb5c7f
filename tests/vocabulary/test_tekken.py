"""Checkpoints whose only tokenizer is Mistral's tekken.json."""

import base64
import json
import shutil
from importlib.resources import files

import pytest

from ovenbird import Engine, ModelError, Tokenizer
from ovenbird.vocabulary.importers.tekken import _USUAL_SPECIAL
from ovenbird.vocabulary.importers.tokenizer_files import metadata_from_folder
from tests.support import ROOT, fixture_path

SPECIAL = [*_USUAL_SPECIAL, "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}|"
    r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
WORDS = [b"he", b"ll", b"hell", b"hello", b"unused"]
TOOL = {"type": "function", "function": {"name": "weather", "description": "Today's", "parameters": {"type": "object"}}}
CALLS = [
    {"id": name, "type": "function", "function": {"name": "weather", "arguments": '{"city": "Tromsø"}'}}
    for name in ("abcdefgh1", "abcdefgh2")
]
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "hello [INST]"},
    {"role": "assistant", "content": "Hello!"},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": call["id"], "content": "It rains"} for call in CALLS),
]


def toy_checkpoint(folder, version):
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(fixture_path(f"models/llama/checkpoint/{name}"), folder / name)
    tokens = [*(bytes([byte]) for byte in range(256)), *WORDS]
    tekken = {
        "config": {"pattern": PATTERN, "default_vocab_size": 288, "default_num_special_tokens": 28, "version": version},
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
            for rank, token in enumerate(tokens)
        ],
    }
    if version not in ("v3", "v7"):
        tekken["special_tokens"] = [
            {"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(SPECIAL)
        ]
    (folder / "tekken.json").write_text(json.dumps(tekken))
    return folder


def test_a_checkpoint_with_only_tekken_runs_and_chats(tmp_path):
    with Engine(toy_checkpoint(tmp_path, "v7"), device="reference", cache_dir=tmp_path / "cache") as engine:
        assert engine.tokenizer.encode("hello hel", add_bos=True) == [1, 287, 28 + ord(" "), 284, 28 + ord("l")]
        with engine.session() as session:
            session.add_message("user", "hello")
            session.predict(max_tokens=1)
            assert list(session.tokens[:4]) == [1, 3, 287, 4]


def test_a_damaged_file_is_named(tmp_path):
    (tmp_path / "tekken.json").write_text('{"config": {"version": "v7"}}')
    with pytest.raises(ModelError, match=r"tekken\.json cannot be read"):
        metadata_from_folder(tmp_path)


@pytest.mark.peers
def test_tokens_equal_mistrals_own(tmp_path):
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    shutil.copyfile(files("mistral_common") / "data/tekken_240911.json", tmp_path / "tekken.json")
    text = (ROOT / "README.md").read_text("utf-8") + "naïve 你好，世界 🦙🚀 1234567 aaaaaaaaaaaaaaaaa \n\n\t  привет"
    expected = Tekkenizer.from_file(tmp_path / "tekken.json").encode(text, bos=True, eos=False)
    assert Tokenizer.load(tmp_path).encode(text, add_bos=True) == expected


@pytest.mark.peers
@pytest.mark.parametrize("version", ["v3", "v7", "v11", "v13"])
def test_a_conversation_equals_mistrals_own(version, tmp_path):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    folder = toy_checkpoint(tmp_path, version)
    request = ChatCompletionRequest.from_openai(MESSAGES, tools=[TOOL])
    expected = MistralTokenizer.from_file(folder / "tekken.json").encode_chat_completion(request).tokens
    with Engine(folder, device="reference", cache_dir=tmp_path / "cache", context_length=1024) as engine:
        session = engine.session(tools=[TOOL])
        session.add_messages(MESSAGES)
        session.predict(max_tokens=1)
        assert engine.tokenizer.decode(session.tokens[: len(expected)]) == engine.tokenizer.decode(expected)
        assert session.tokens[: len(expected)] == expected
