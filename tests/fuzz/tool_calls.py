"""Replies in every tool syntax, spliced from real calls, markup and any text, and read in pieces of any size."""

import re

from tests.chat.test_reply import CASES, FRAGMENTS, calling, parse, read
from tests.vocabulary.toys import TOY

ODD = ("\\u", "\\ud800", '"\\ud800"', "NaN", "1e999", "9" * 5000, "[" * 1200, "true", "None", "\r\n", "\u2028", "🦙")
JOINT = re.compile(r'[:,] |["{}>\]\n]')


def run(choices, folder, device):
    syntax, reply, *_ = choices.pick(CASES)
    for _ in choices.times(4):
        joints = [0, *(match.end() for match in JOINT.finditer(reply))]
        place = choices.pick(choices.pick((joints, range(len(reply) + 1))))
        source = choices.pick((FRAGMENTS, ODD, None))
        insertion = choices.pick(source) if source else choices.raw(8).decode(errors="replace")
        reply = reply[:place] + insertion + reply[place + choices.pick((0, 0, 1, 2, 5, 20, len(reply))) :]
    layout, step = calling(syntax, parallel_tool_calls=not choices.below(2)), len(choices.times(7)) + len(reply) // 300
    text, reasoning, calls = whole = parse(layout, [reply])
    assert parse(layout, [reply[at : at + step] for at in range(0, len(reply), step)]) == whole
    assert calls or "<think>" in reply or text == reply
    "".join([text, reasoning, *(call.name + call.arguments for call in calls)]).encode()  # it can be sent
    if len(reply) < 400:
        tokens = TOY.encode(reply, parse_special=True)
        cut = choices.below(len(tokens) + 1)
        assert read(tokens[cut:], layout, earlier=tokens[:cut]).tool_calls == read(tokens, layout).tool_calls
    yield "ran"
