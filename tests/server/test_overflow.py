"""Conversations that outgrow the context, in each dialect."""

import json
import re

import ollama
import pytest

from tests.server.dialects import (
    CHAT,
    CONVERSATIONS,
    MESSAGES,
    OLLAMA,
    RESPONSES,
    request,
    token_counts,
    tool,
    tool_exchange,
)
from tests.server.serving import TINY, TINY_OPTIONS, events, serving, variant

DROP = {"overflow": "drop_oldest"}
# Each turn opens with the BOS token, as SmolLM2's and Llama 2's do.
BOS_FIRST = (
    "{% for m in messages %}{{ bos_token }}{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)

each_dialect = pytest.mark.parametrize("path", CONVERSATIONS)


def chat_of(exchanges, word="z"):
    turns = []
    for number in range(exchanges):
        turns += [{"role": "user", "content": f"{number} {word * 100}"}, {"role": "assistant", "content": "Yes."}]
    return [*turns, {"role": "user", "content": "Well?"}]


def ask(server, path, turns, **fields):
    response = server.http.post(path, json=request(path, turns, **fields))
    assert response.status_code == 200, response.text
    return response.json()


@each_dialect
def test_the_answer_says_what_the_engines_rule_dropped(server, engine, path):
    turns = chat_of(30)
    expected = engine.chat(turns, max_tokens=1, **DROP)
    answer = ask(server, path, turns, **DROP)
    assert answer["dropped_indices"] == expected.dropped_indices != []
    assert token_counts(path, answer)[0] == expected.usage.prompt_tokens
    streamed = server.http.post(path, json=request(path, turns, stream=True, **DROP)).text
    assert json.loads(re.search(r'"dropped_indices":(\[.*?\])', streamed)[1]) == expected.dropped_indices
    assert "dropped_indices" not in ask(server, path, chat_of(1), **DROP)


@each_dialect
def test_the_cut_stays_for_many_turns(server, path):
    counts = [token_counts(path, ask(server, path, chat_of(exchanges, "q"), **DROP)) for exchanges in range(20, 32)]
    assert sum(cached < prompt - 250 for prompt, cached in counts[1:]) <= 2


@each_dialect
def test_the_task_stays_and_calls_go_with_their_results(server, path):
    turns = [{"role": "user", "content": "Read them all."}]
    for number in range(20):
        turns += tool_exchange(path, f"call_{number}", "read", {"file": number}, "z" * 100)
    apart = (
        {"instructions": "Be brief."} if path == RESPONSES else {"system": "Be brief."} if "messages" in path else {}
    )
    answer = ask(server, path, turns, tools=[tool(path, "read", {"type": "object"})], **apart, **DROP)
    dropped = answer["dropped_indices"]
    assert dropped == list(range(1, len(dropped) + 1))
    assert len(dropped) % 2 == 0


def test_all_the_items_of_a_dropped_reply_are_named(server):
    reply = [{"type": "reasoning", "content": "Hmm."}, {"role": "assistant", "content": "Yes."}]
    turns = [{"role": "user", "content": "z" * 1500}, *reply, {"role": "user", "content": "z" * 1000}]
    answer = ask(server, RESPONSES, turns, truncation="auto")
    assert (answer["dropped_indices"], answer["truncation"]) == ([0, 1, 2], "auto")


def test_ollamas_route_drops_unless_told_not_to_and_the_log_says_so(server, caplog):
    assert server.ollama.chat("model", chat_of(30), options={"num_predict": 1}).done
    assert "messages were dropped" in caplog.text
    assert server.http.post(OLLAMA, json=request(OLLAMA, chat_of(30), truncate=False)).status_code == 400


@pytest.mark.parametrize("flag", [None, "error", "drop_oldest"])
def test_the_servers_flag_is_over_a_dialects_default_and_under_a_requests_word(flag):
    def fits(path, **fields):
        return {200: True, 400: False}[server.http.post(path, json=request(path, chat_of(9), **fields)).status_code]

    options = TINY_OPTIONS | {"context_length": 256}
    with serving(TINY, options=options, defaults={"overflow": flag} if flag else {}) as server:
        for path in CONVERSATIONS:
            assert fits(path) == (flag == "drop_oldest" or (flag is None and path == OLLAMA))
            assert (fits(path, **DROP), fits(path, overflow="error")) == (True, False)
        assert (fits(OLLAMA, truncate=True), fits(OLLAMA, truncate=False)) == (True, False)
        assert (fits(RESPONSES, truncation="auto"), fits(RESPONSES, truncation="disabled")) == (True, False)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "words"),
    [
        (CHAT, "This model's maximum context length is 2048 tokens"),  # LiteLLM's
        (RESPONSES, "exceeds the context window"),  # LangChain's and OpenCode's
        (MESSAGES, "prompt is too long: {tokens} tokens > 2048 maximum"),  # Claude Code's
        (OLLAMA, "the input length exceeds the context length"),
    ],
)
def test_a_refusal_has_the_words_that_clients_look_for(server, engine, path, words, stream):
    refusal = server.http.post(path, json=request(path, chat_of(30), overflow="error", stream=stream))
    assert refusal.status_code == 400
    assert words.format(tokens=len(engine.chat_tokens(chat_of(30)))) in refusal.text
    assert path in (MESSAGES, OLLAMA) or refusal.json()["error"]["code"] == "context_length_exceeded"


def test_codex_gets_the_refusal_as_an_event(server):
    body = request(RESPONSES, chat_of(30), stream=True, client_metadata={"x-codex-installation-id": "1"})
    (event,) = events(server.http.post(RESPONSES, json=body))
    assert (event["type"], event["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")


@pytest.fixture(scope="module", params=[False, True], ids=["no BOS added", "BOS added"])
def bos_first(request, tmp_path_factory):
    model = variant(tmp_path_factory.mktemp("bos") / "model.gguf", {"tokenizer.ggml.add_bos_token": request.param})
    with serving(model, options=TINY_OPTIONS | {"chat_template": BOS_FIRST, "context_length": 256}) as server:
        yield server


def go_on(server, prompt, context):
    answer = server.ollama.generate("model", prompt, context=context, options={"regex": "Yes"})
    text = server.http.post("/detokenize", json={"tokens": answer.context}).json()["content"]
    return answer.context, text.replace("<s> ", "<s>")


def exchange(prompt):
    return f"<s>user\n{prompt}<|endoftext|>\n<s>assistant\nYes"


def test_generate_puts_the_whole_rendered_turn_after_its_context(bos_first):
    context, _ = go_on(bos_first, "One", None)
    assert go_on(bos_first, "Two", context)[1] == exchange("One") + exchange("Two")


def test_a_context_that_is_full_loses_its_oldest_exchanges_whole(bos_first, caplog):
    context = None
    lengths = []
    for last in range(24):
        context, text = go_on(bos_first, str(last), context)
        lengths.append(text.count("<s>user"))
        assert text == "".join(exchange(number) for number in range(last + 1 - lengths[-1], last + 1))
    assert 3 <= min(lengths[8:]) < max(lengths) - 2
    assert "exchanges were dropped" in caplog.text
    body = {"prompt": "More", "context": context * 4, "truncate": False}
    assert bos_first.http.post("/api/generate", json=body).status_code == 400
    with pytest.raises(ollama.ResponseError, match="context holds"):
        go_on(bos_first, "z" * 300, context)
