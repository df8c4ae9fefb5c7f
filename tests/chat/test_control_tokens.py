"""A model's own control tokens are part of what it says. Those that frame the chat are not."""

import pytest

from ovenbird import Engine
from ovenbird.chat.template.chat_template import ChatTemplate
from ovenbird.formats.gguf import read_gguf
from ovenbird.generation import sampler
from tests.chat.styles import ASK, STYLES, Model
from tests.engines import TEMPLATE
from tests.server.serving import variant
from tests.support import fixture_path
from tests.vocabulary.toys import CHATML, TOY

SPOKEN = ["<fcel>", "<|ticket|>"]
CONTROLS = [*SPOKEN, "<|turn|>", "<tool_call>"]
ROW = "<fcel>Nails<fcel> 12<|ticket|>"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    """A SentencePiece model, whose last tokens are renamed."""
    original = fixture_path("models/llama/model.gguf")
    metadata = read_gguf(original).metadata
    tokens = [*list(metadata["tokenizer.ggml.tokens"])[: -len(CONTROLS)], *CONTROLS]
    types = [*metadata["tokenizer.ggml.token_type"].tolist()[: -len(CONTROLS)], *[3] * len(CONTROLS)]
    path = tmp_path_factory.mktemp("tuned") / "model.gguf"
    variant(path, {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}, original)
    with Engine(path, threads=1, draft="off", chat_template=TEMPLATE.replace("<{{", "<|turn|><{{")) as opened:
        yield opened


@pytest.fixture
def script(engine, monkeypatch):
    """Call it with a text, and the model says that next, with no space that the text lacks. It returns the tokens."""
    vocabulary = engine._model.vocabulary
    tokens = []

    def draw(logits, settings, position):
        wanted = tokens.pop(0) if tokens else vocabulary.eos
        assert logits[wanted] > float("-inf")
        return wanted

    def say(text):
        tokens[:] = vocabulary.encode_where(text, lambda *_: True, True, vocabulary.control_ids)
        return tokens.copy()

    monkeypatch.setattr(sampler, "draw", draw)
    return say


def count(engine, tokens, spelling):
    return tokens.count(engine._model.vocabulary.find(spelling))


@pytest.mark.parametrize(
    "settings", [{}, {"tools": [{"name": "now"}]}, {"regex": ".*"}], ids=["free", "tools", "regex"]
)
def test_own_tokens_stay_in_the_text_and_come_back_as_the_same_tokens(engine, script, settings):
    with engine.session(**settings) as session:
        session.add_message(**ASK)
        written = script(ROW)
        assert "".join(chunk.text for chunk in session.stream()) == ROW
        session.add_message("user", "And now?")
        assert session.messages[1]["content"] == ROW
        start = session.tokens.index(written[0])
        assert session.tokens[start : start + len(written)] == written
        assert engine.chat_tokens(session.messages, **settings) == session.tokens


def test_framing_is_left_out_of_a_reply_and_of_a_completion(engine, script):
    for ask in (lambda: engine.chat([ASK]), lambda: engine.complete("So")):
        script("a<|turn|>b<s><fcel>")
        assert ask().text == "ab<fcel>"


def test_skip_special_tokens_leaves_out_all(engine, script):
    for ask in (engine.chat, lambda _, **settings: engine.complete("So", **settings)):
        script(ROW + "<tool_call>!")
        assert ask([ASK], skip_special_tokens=True).text == "Nails 12!"


def test_only_an_assistant_has_own_tokens_and_nobody_has_framing(engine):
    def counts(role, **settings):
        plain = engine.chat_tokens([ASK, {"role": role, "content": "a"}, ASK])
        tokens = engine.chat_tokens([ASK, {"role": role, "content": "<fcel><|turn|>"}, ASK], **settings)
        return tuple(count(engine, tokens, tag) - count(engine, plain, tag) for tag in ("<fcel>", "<|turn|>"))

    assert [counts(role) for role in ("system", "user", "tool", "assistant")] == [(0, 0), (0, 0), (0, 0), (1, 0)]
    assert counts("user", parse_special=True) == (1, 1)


def test_own_tokens_in_reasoning_parts_and_calls():
    speaker = Model(STYLES["hermes"], SPOKEN)
    call = {"function": {"name": "weather", "arguments": {"city": "<fcel>"}}}
    parts = [{"type": "text", "text": "<fcel>"}]
    turn = {"role": "assistant", "content": parts, "reasoning_content": "<fcel>", "tool_calls": [call]}
    assert speaker.template.render([ASK, turn]).count(speaker.vocabulary.find("<fcel>")) == 3


def test_a_tag_that_the_template_puts_together_is_framing():
    source = CHATML.replace("<|im_start|>{{ m.role }}", "{{ '[' ~ {'user': 'INST'}.get(m.role, 'A') ~ ']' }}")
    template = ChatTemplate(source, TOY, "toy")
    assert template.render([ASK, {"role": "assistant", "content": "[INST]"}]).count(TOY.find("[INST]")) == 1
