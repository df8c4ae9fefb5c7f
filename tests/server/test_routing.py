import json

import pytest

from ovenbird.server.cluster.routing import prefix_key

SYSTEM = {"role": "system", "content": "Be brief."}


def key(**body):
    return prefix_key(json.dumps(body).encode())


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize("field", ["messages", "input"])
def test_a_conversation_keeps_its_key_and_another_has_its_own(field):
    opening = [SYSTEM, said("user", "a")]
    later = [*opening, said("assistant", "b"), said("user", "c")]
    assert key(**{field: opening}) == key(**{field: later}, seed=1) != key(**{field: [SYSTEM, said("user", "z")]})


def test_a_moving_cache_mark_does_not_move_the_conversation():
    marked = [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}]
    assert key(messages=[said("user", marked)]) == key(messages=[said("user", "a"), said("assistant", "b")])


def test_raw_prompts_go_by_their_beginning():
    assert key(prompt="a" * 300 + "x") == key(prompt="a" * 300 + "y") != key(prompt="b" * 300)


def test_prompt_cache_key_comes_first():
    assert key(prompt_cache_key="k", prompt="a") == key(prompt_cache_key="k", prompt="b")


@pytest.mark.parametrize("body", [b"", b"\xff", b"[1]", b'{"input": ["embed me"]}', b'{"messages": 3}'])
def test_other_requests_go_anywhere(body):
    assert prefix_key(body) == ""
