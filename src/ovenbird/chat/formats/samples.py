"""The words that probes put through a template. No template has them by itself, so they show where each part goes."""

from typing import Any, NamedTuple

PREFIX = "zq"  # of every such word
QUESTION = "zqquestion"
THOUGHT = "zqthought"
ANSWER = "zqanswer"
KEYS = ("zqkeya", "zqkeyb")
VALUES = ("zqvaluea", "zqvalueb")
NUMBER = 73519


class Call(NamedTuple):
    """A sample tool call."""

    id: str
    name: str
    arguments: dict[str, Any]


FIRST = Call("zqcallid1", "zqfirst", dict(zip(KEYS, VALUES, strict=True)))
SECOND = Call("zqcallid2", "zqsecond", {KEYS[0]: "zqvaluec"})
NUMERIC = FIRST._replace(arguments={"zqnumber": NUMBER})
BRACKETED = FIRST._replace(arguments={KEYS[0]: "zq<zq"})
NESTED = FIRST._replace(arguments={"zqlist": [{"zqinner": "zq"}], **NUMERIC.arguments})

_TYPES = dict.fromkeys(KEYS, "string") | {"zqlist": "array", "zqnumber": "integer"}
_PROPERTIES: dict[str, Any] = {key: {"type": kind, "description": "A value"} for key, kind in _TYPES.items()}
_PROPERTIES["zqlist"]["items"] = {"type": "object"}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": call.name,
            "description": "A tool",
            "parameters": {"type": "object", "properties": _PROPERTIES, "required": []},
        },
    }
    for call in (FIRST, SECOND)
]
