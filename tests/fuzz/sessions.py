"""Saved sessions, with edits to the header's values and to the records, and then the right checksums."""

import copy
import dataclasses
import io
import json
from contextlib import suppress
from functools import cache

from ovenbird import OvenbirdError, Settings
from tests.engines import ADAPTER, KINDS, tiny_engine
from tests.fuzz.choices import EDGES, FLOATS
from tests.sessions.test_file import framed, places, records, saved
from tests.vocabulary.toys import TOOLS

SETTINGS = (
    {"stop": ["zzz"], "logit_bias": {9: -2}, "presence_penalty": 1, "logprobs": 2},
    {"json_schema": {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}},
    {"regex": "[a-z]{9}"},
    {"tools": [{"type": "function", "function": {"name": "now"}}]},
)
CALL = {"id": "a", "type": "function", "function": {"name": "now", "arguments": "{}"}}
VALUES = (
    *(None, True, False, -1, 1 << 64, 10**400, *range(48), *EDGES, *FLOATS),
    *(
        "",
        "a",
        "\0",
        "\ud800",
        "a" * 5000,
        "user",
        "assistant",
        "tool",
        "system",
        "required",
        "(",
        "root ::= root",
        str(ADAPTER),
    ),
    *([], [1], ["a"], [[]], [CALL], TOOLS, {}, {"a": 1}, {"9": -(10**400)}, {"999": 1}, {"$ref": "#"}, {"messages": 1}),
)
_engine = cache(lambda kind, device: tiny_engine(kind, device=device))


@cache
def _seed(kind, index):
    with _engine(kind, "reference").session(seed=1, max_tokens=3, **SETTINGS[index]) as session:
        session.add_message("user", "Hello there")
        session.predict()
        if index == 0:
            session.add_message("user", "Go on")
        return records(saved(session))


def _forge(choices, header):
    (holder, key), value = choices.pick(list(places(header))), copy.deepcopy(choices.pick(VALUES))
    if choices.below(10) == 9:
        del holder[key]
    elif isinstance(holder[key], dict) and choices.below(2):
        holder[key][choices.pick(dataclasses.fields(Settings)).name] = value
    else:
        holder[key] = value


def run(choices, folder, device):
    kind = choices.pick(KINDS)
    contents = list(_seed(kind, choices.below(len(SETTINGS))))
    header = json.loads(contents[0])
    for _ in choices.times(2):
        _forge(choices, header)
    contents[0] = json.dumps(header).encode()
    index = choices.below(len(contents) - 1)
    match choices.below(8):
        case 6:
            contents[index] = choices.patched(contents[index], range(len(contents[index])))
        case 7:
            contents[index : index + 1] = [contents[index]] * choices.pick((0, 2))
    with _engine(kind, device).load_session(io.BytesIO(framed(contents))) as session:
        yield "loaded"
        steps = (
            lambda: session.predict(max_tokens=1),
            lambda: session.rewind(choices.below(len(session.tokens) + 1)),
            lambda: session.add_message("user", "And then?"),
            lambda: session.add_query_chunk("so"),
            session.undo,
            lambda: (session.messages, saved(session)),
        )
        for _ in range(choices.below(4)):
            with suppress(OvenbirdError):
                choices.pick(steps)()
        assert session.predict(max_tokens=1).usage.prompt_tokens >= 1
        yield "ran"
