"""Fields as other servers' clients spell them."""

import logging

import pytest

from ovenbird.server.openai.chat import ChatRequest
from ovenbird.server.sampling import SETTING_OF
from ovenbird.settings import SETTINGS
from tests.server.serving import HELLO, TINY, WEATHER, serving

CHAT = "/v1/chat/completions"


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"repetition_penalty": 1.9}, {"repeat_penalty": 1.9}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"stop": [""], "mirostat": 0, "keep_alive": -1, "chat_id": "c", "typical_p": 1.0}, {}),
        ({"json_schema": WEATHER["parameters"]}, {"json_schema": WEATHER["parameters"]}),
        ({"logit_bias": [[70, 50], [71, False]]}, {"logit_bias": {70: 50}}),
    ],
)
def test_other_spellings_are_honoured(server, engine, fields, settings):
    usual = {"seed": 1, "max_tokens": 12}
    answer = server.http.post(CHAT, json={"messages": HELLO} | usual | fields).json()
    assert answer["choices"][0]["message"]["content"] == engine.chat(HELLO, **usual | settings).text


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"think": False}, {"enable_thinking": False}),
        ({"think": "high"}, {"enable_thinking": True, "reasoning_effort": "high"}),
        ({"reasoning": {"effort": "none"}}, {"enable_thinking": False, "reasoning_effort": "none"}),
        ({"reasoning": False}, {"enable_thinking": False}),
        ({"reasoning": {"enabled": True}}, {"enable_thinking": True}),
        ({"think": True, "chat_template_kwargs": {"enable_thinking": False}}, {"enable_thinking": False}),
    ],
)
def test_reasoning_is_asked_for_in_many_words(fields, options):
    settings = ChatRequest.parse({"messages": HELLO} | fields).settings({"template_options": {"from_flags": 1}})
    assert settings["template_options"] == {"from_flags": 1} | options


def test_a_prefix_message_is_continued(server, engine):
    start = {"role": "assistant", "content": "Well"}
    expected = engine.chat([*HELLO, start], max_tokens=8, seed=1, continue_final_message=True)
    for fields in ({"messages": [*HELLO, start | {"prefix": True}]}, {"extra_body": {"continue_final_message": True}}):
        answer = server.chat(**{"messages": [*HELLO, start], "seed": 1} | fields)
        assert (answer.choices[0].message.content, answer.usage.prompt_tokens) == (
            expected.text,
            expected.usage.prompt_tokens,
        )


def test_an_unknown_field_is_warned_of_once(server, caplog):
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            server.chat(extra_body={"never_seen": 1, "nor_this": 2}, user="harmless")
    assert [record.args[1] for record in caplog.records] == ["never_seen", "nor_this"]


def test_the_servers_max_tokens_applies_to_completions():
    def length(**fields):
        body = {"prompt": "z" * 1900, "ignore_eos": True} | fields
        return server.http.post("/v1/completions", json=body).json()["usage"]

    with serving(TINY, defaults={"max_tokens": 100}) as server:
        assert length()["completion_tokens"] == 100
        assert length(max_tokens=-1)["total_tokens"] == 2048


def test_request_fields_have_the_settings_ranges(server):
    described = server.http.get("/openapi.json").json()["components"]["schemas"]["ChatRequest"]["properties"]
    for field, name in SETTING_OF.items():
        assert (described[field].get("maximum"), described[field]["description"]) == (
            SETTINGS[name].domain.high,
            SETTINGS[name].help,
        )
