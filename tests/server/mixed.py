"""Requests to several models in all three dialects, some of which hang up."""

import json

from ovenbird import Engine
from tests.server.serving import events

QUESTIONS = [f"Family {number % 2} has a long common beginning. Member {number}." for number in range(6)]
MAX_TOKENS = 12


def solo_replies(files, options):
    """What each model says to each question when it has the process to itself."""
    replies = {}
    for name, file in files.items():
        with Engine(file, **options) as engine:
            for question in QUESTIONS:
                messages = [{"role": "user", "content": question}]
                replies[name, question] = engine.chat(messages, max_tokens=MAX_TOKENS, temperature=0).text
    return replies


def ask_at_random(server, solo, chance):
    """Make one request and check its answer, or one time in five hang up. Returns whether it was answered."""
    model, question = chance.choice(list(solo))
    path = chance.choice(list(_TEXT_OF))
    stream = chance.random() < 0.5
    body = {"model": model, "messages": [{"role": "user", "content": question}], "temperature": 0, "stream": stream}
    if chance.random() < 0.2:
        with server.send(path, body | {"ignore_eos": True}) as connection:
            for _ in range(chance.randrange(3) if stream else 0):  # at once, after the headers, or some tokens in
                connection.recv(512)
        return False
    # The threads share a client, which could close an idle connection just as one of them takes it.
    response = server.http.post(path, json=body | {"max_tokens": MAX_TOKENS}, headers={"Connection": "close"})
    assert response.status_code == 200, response.text
    is_sse = response.headers["content-type"].startswith("text/event-stream")
    pieces = events(response) if is_sse else [json.loads(line) for line in response.text.splitlines()]
    assert "".join(map(_TEXT_OF[path], pieces)) == solo[model, question]
    return True


def _openai_text(piece):
    (choice,) = piece["choices"]
    return choice.get("delta", choice.get("message")).get("content", "")


def _anthropic_text(piece):
    return "".join(block.get("text", "") for block in piece.get("content", [piece.get("delta", {})]))


_TEXT_OF = {
    "/v1/chat/completions": _openai_text,
    "/v1/messages": _anthropic_text,
    "/api/chat": lambda piece: piece["message"]["content"],
}
