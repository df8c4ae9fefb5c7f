"""An agent's long session, replayed across restarts of the server and changes of model."""

import random

import pytest

from tests.server.dialects import CONVERSATIONS, MESSAGES, request, token_counts, tool, tool_exchange
from tests.server.serving import HELLO, TINY_OPTIONS, serving, variant
from tests.support import fixture_path

TURNS = 200
CONTEXT = 7680
TURNS_BETWEEN_RESTARTS = 25
ON_THE_OTHER_MODEL = [*range(60, 80), *range(160, 170)]
UNLOADED_BEFORE = range(12, TURNS, 25)


def script_of(path):
    """What the agent adds before each request: mostly a call and its result, and now and then the user's next wish."""
    chance = random.Random(0)

    def text(length):
        return "".join(chance.choices("abcdefghijklmnop", k=length))

    yield [{"role": "system", "content": text(300)}, {"role": "user", "content": f"Mend {text(100)}."}]
    for turn in range(1, TURNS):
        if turn % 30:
            result = text(300 if turn % 17 == 0 else chance.randrange(5, 40))
            yield tool_exchange(path, f"call_{turn}", "read", {"file": text(4)}, result)
        else:
            yield [{"role": "assistant", "content": "Done."}, {"role": "user", "content": f"Now {text(40)}."}]


def with_long_context(name, folder):
    """Among several models, none is served with more context than its file declares."""
    original = fixture_path(f"models/{name}/model.gguf")
    return variant(folder / f"{name}.gguf", {f"{name}.context_length": CONTEXT}, original)


class Agent:
    """It sends its whole history with each request, and knows nothing of the context."""

    def __init__(self, path):
        self._path = path
        self._script = script_of(path)
        self._history = []

    def next_request(self, model):
        self._history += next(self._script)
        return request(self._path, self._history, model=model, tools=[tool(self._path, "read", {"type": "object"})])


@pytest.mark.peers  # for its length
@pytest.mark.parametrize(("main", "other"), [("llama", "qwen35"), ("qwen35", "gemma3"), ("gemma3", "llama")])
def test_it_never_fails_and_computes_little_more_than_its_new_tokens(tmp_path, cache_dir, main, other):
    """The session goes through the dialects in turn: they render the same prompt."""
    agents = {path: Agent(path) for path in CONVERSATIONS}
    files = [with_long_context(name, tmp_path) for name in (main, other)]
    options = TINY_OPTIONS | {"context_length": CONTEXT, "cache_dir": cache_dir, "disk_cache": 1 << 30}
    computed = []
    for start in range(0, TURNS, TURNS_BETWEEN_RESTARTS):
        with serving(*files, options=options, defaults={"overflow": "drop_oldest"}) as server:
            for turn in range(start, start + TURNS_BETWEEN_RESTARTS):
                if turn in UNLOADED_BEFORE:  # Someone else wants the other model, and the agent's has to make room.
                    server.ollama.generate(main, keep_alive=0)
                    server.chat(model=other, messages=HELLO, max_tokens=1)
                model = other if turn in ON_THE_OTHER_MODEL else main
                bodies = {path: agent.next_request(model) for path, agent in agents.items()}
                path = CONVERSATIONS[turn % len(CONVERSATIONS)]
                response = server.http.post(path, json=bodies[path])
                assert response.status_code == 200, response.text
                prompt, cached = token_counts(path, response.json())
                computed.append(prompt - cached)
            new_tokens = server.http.post(f"{MESSAGES}/count_tokens", json=bodies[MESSAGES]).json()["input_tokens"]
    assert new_tokens >= 4 * CONTEXT
    assert sum(computed) <= 2.5 * new_tokens
