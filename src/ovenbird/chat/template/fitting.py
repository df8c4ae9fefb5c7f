"""Fitting any conversation to what a template can render, so that nothing raises and nothing is lost.

A conversation that the template takes as it is stays as it is. Each step asks the probe only when it meets its case.
"""

import hashlib
import json
import re
from typing import Any

from ovenbird.chat.formats.format import CallFormat
from ovenbird.chat.formats.parameters import properties_of
from ovenbird.chat.formats.writing import to_json, write_calls
from ovenbird.chat.reply.calls import OWN_CALL_ID
from ovenbird.chat.template.probe import Probe, Turn, with_parts

_INSTRUCTIONS = """You can call these tools:

{tools}

To call one, reply in this form, and wait for its result:

{example}

If none of them helps, answer as usual."""
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_LATE_SYSTEM = ("user assistant system user", "system user assistant system user", "user system user")
_NO_PARAMETERS = {"type": "object", "properties": {}}


class Fitter:
    """An adapter from any conversation to one that a template can render.

    `calls` is how the model writes calls. Unless it `speaks_own_calls`, the template sees nothing of tools.
    """

    def __init__(self, probe: Probe, calls: CallFormat, speaks_own_calls: bool) -> None:
        self._probe = probe
        self._calls = calls
        self._is_native = speaks_own_calls

    @property
    def _writes_calls(self) -> bool:
        return self._is_native and self._probe.writes_calls

    def decode_arguments(self, turn: Turn) -> Turn:
        """Arguments that are not a JSON object, because the call was cut short, go under the key "arguments"."""
        if "tool_calls" not in turn or (self._writes_calls and self._probe.wants_text_arguments):
            return turn
        return turn | {"tool_calls": [call | {"function": _decoded(call["function"])} for call in turn["tool_calls"]]}

    def fit(self, turns: list[Turn], tools: list[Any] | None) -> tuple[list[Turn], list[Any] | None]:
        """The template's `messages`, which still need `fit_content`, and its `tools`."""
        probe = self._probe
        if not probe.is_understood:
            return turns, tools
        turns = self._fit_results(self._fit_calls(self._identify_results(turns)))
        if tools and not (self._is_native and probe.lists_tools):
            turns = self._describe(tools, turns)
            tools = None
        elif tools and probe.needs_full_tools:
            tools = [_completed(tool) for tool in tools]
        turns = self._alternate(self._fit_system(turns, bool(tools)))
        if (
            all(turn["role"] != "user" for turn in turns)
            and turns[-1]["role"] != "system"
            and not probe.keeps("assistant")
        ):
            first = next(index for index, turn in enumerate(turns) if turn["role"] != "system")
            turns.insert(first, {"role": "user", "content": probe.filler})
        return turns, tools or probe.no_tools

    def _describe(self, tools: list[Any], turns: list[Turn]) -> list[Turn]:
        """No system message is made up: that would displace the template's own."""
        listing = "\n".join(to_json(tool["function"]) for tool in tools)
        example = write_calls(self._calls, [("TOOL_NAME", {"PARAMETER": "VALUE"})])
        text = {"role": "user", "content": _INSTRUCTIONS.format(tools=listing, example=example)}
        first, *rest = turns
        if first["role"] == "system":
            return [_joined(first, text), *rest]
        return [_joined(text, first), *rest] if first["role"] == "user" else [text, *turns]

    def _identify_results(self, turns: list[Turn]) -> list[Turn]:
        """Where the template needs it, a result that names no call gets the id of the next one that is unanswered."""
        fitted = []
        unanswered: list[str] = []
        for turn in turns:
            if turn["role"] != "tool":
                unanswered = [call["id"] for call in turn.get("tool_calls", ())]
            elif turn.get("tool_call_id") in unanswered:
                unanswered.remove(turn["tool_call_id"])
            elif unanswered and not self._probe.keeps("user call tool"):
                turn = turn | {"tool_call_id": unanswered.pop(0)}
            fitted.append(turn)
        return fitted

    def _fit_calls(self, turns: list[Turn]) -> list[Turn]:
        if not any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            return turns
        if not self._writes_calls:
            return [self._fold_calls(turn) for turn in turns]
        probe = self._probe
        if any(len(turn.get("tool_calls", ())) > 1 for turn in turns) and not probe.keeps("user calls result result"):
            turns = _one_call_each(turns)
        if probe.needs_short_ids:
            turns = [_with_short_ids(turn) for turn in turns]
        return [part for turn in turns for part in self._keep_text_beside_calls(turn)]

    def _fold_calls(self, turn: Turn) -> Turn:
        calls = turn.get("tool_calls", ())
        if calls and self._is_native and self._probe.ignores_calls:
            # Such a template leaves calls to the model's own text, which is put back. It never saw the others.
            calls = [call for call in calls if OWN_CALL_ID.fullmatch(call["id"])]
        folded = {key: value for key, value in turn.items() if key != "tool_calls"}
        if not calls:
            return folded
        written = write_calls(
            self._calls, [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        )
        return _joined(folded, {"content": written}, "\n")

    def _keep_text_beside_calls(self, turn: Turn) -> list[Turn]:
        if not (turn.get("tool_calls") and turn["content"]):
            return [turn]
        kind = "thought+text+call" if "thinking" in turn else "text+call"
        if self._probe.keeps(f"user {kind} result assistant user"):
            return [turn]
        return [{"role": "assistant", "content": turn["content"]}, turn | {"content": ""}]

    def _fit_results(self, turns: list[Turn]) -> list[Turn]:
        """Results that the template cannot render become part of a user's turn."""
        fitted: list[Turn] = []
        called: list[str] = []  # and not yet answered
        is_folded = False
        for turn in turns:
            was_folded = is_folded
            is_folded = turn["role"] == "tool" and not self._renders_result(turn, called)
            if turn["role"] != "tool" or is_folded:
                called = [call["id"] for call in turn.get("tool_calls", ())]
            elif called:
                called.remove(turn["tool_call_id"] if turn.get("tool_call_id") in called else called[0])
            if is_folded:
                opened = _joined({"role": "user", "content": "<tool_response>"}, {"content": turn["content"]}, "\n")
                turn = _joined(opened, {"content": "</tool_response>"}, "\n")
            if was_folded and turn["role"] == "user":
                turn = _joined(fitted.pop(), turn, "\n")
            fitted.append(turn)
        return fitted

    def _renders_result(self, turn: Turn, called: list[str]) -> bool:
        if turn.get("tool_call_id") in called:
            shapes = ["user call result"]
        else:
            shapes = ["user call tool"] if called else ["tool assistant user", "user assistant tool assistant user"]
        return self._is_native and all(map(self._probe.keeps, shapes))

    def _fit_system(self, turns: list[Turn], has_tools: bool) -> list[Turn]:
        """System messages are merged, or else said by the user. A late one stays where it is: the past is cached."""
        probe = self._probe
        count = next((index for index, turn in enumerate(turns) if turn["role"] != "system"), len(turns))
        leading = turns[:count]
        rest = turns[count:]
        if count > 1 and not probe.keeps("system system user"):
            leading = [_merged(leading)]
        is_late = any(turn["role"] == "system" for turn in rest)
        if is_late and not all(map(probe.keeps, _LATE_SYSTEM)):
            rest = _system_as_user(rest)
        if not leading:
            return rest
        # Some templates write the system message into the last turn, and only if that is the user's.
        shape = "system user" if rest and rest[-1]["role"] == "user" else "system user assistant"
        if not probe.keeps(("tools " if has_tools else "") + (shape if rest else "system")):
            return _system_as_user([*leading, *rest])
        return [*leading, *rest]

    def _alternate(self, turns: list[Turn]) -> list[Turn]:
        """Where the template insists on alternating roles, neighbours are merged or get a filler between them."""
        has_spoken = False
        fitted: list[Turn] = []
        for turn in turns:
            before = _kind(fitted[-1]) if fitted else "start"
            before = "start" if before == "system" and not has_spoken else before
            has_spoken |= turn["role"] != "system"
            shape = _IRREGULAR.get((before, _kind(turn)))
            if shape is None or self._probe.keeps(shape):
                fitted.append(turn)
            elif before == _kind(turn):
                fitted[-1] = _joined(fitted[-1], turn)
            else:
                role = "assistant" if turn["role"] == "user" else "user"
                fitted += [{"role": role, "content": self._probe.filler}, turn]
        return fitted

    def fit_content(self, turn: Turn) -> Turn:
        turn = self._probe.completed(turn)
        parts = turn["content"]
        if isinstance(parts, str) or self._probe.needs_parts or self._probe.takes_parts(turn["role"]):
            return turn
        if any(part["type"] != "text" for part in parts):  # media that the template is known to take
            return turn
        return turn | {"content": "\n".join(part["text"] for part in parts)}


# The neighbours that strict templates refuse, and a conversation that has them.
_IRREGULAR = {
    ("user", "user"): "user user",
    ("assistant", "assistant"): "user assistant assistant user",
    ("assistant", "call"): "user assistant call result assistant user",
    ("start", "assistant"): "assistant user",
    ("start", "call"): "call result assistant user",
    ("call", "user"): "user call user",
    ("tool", "user"): "user call result user",
}


def _kind(turn: Turn) -> str:
    return "call" if "tool_calls" in turn else str(turn["role"])


def _joined(first: Turn, second: Turn, joint: str = "\n\n") -> Turn:
    """One turn with the content of both, in the first one's role."""
    contents = [turn["content"] for turn in (first, second) if turn["content"]]
    if all(isinstance(content, str) for content in contents):
        return second | first | {"content": joint.join(contents)}
    parts = [list(with_parts(turn)["content"]) if turn["content"] else [] for turn in (first, second)]
    if all(parts) and parts[0][-1]["type"] == "text":
        parts[0][-1] = parts[0][-1] | {"text": parts[0][-1]["text"] + joint}
    return second | first | {"content": parts[0] + parts[1]}


def _merged(turns: list[Turn]) -> Turn:
    merged, *rest = turns
    for turn in rest:
        merged = _joined(merged, turn)
    return merged


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    fitted: list[Turn] = []
    previous = ""
    for turn in turns:
        role = turn["role"]
        if role == "system":
            turn = turn | {"role": "user"}
        if "system" in (previous, role) and turn["role"] == "user" and fitted and fitted[-1]["role"] == "user":
            turn = _joined(fitted.pop(), turn)
        fitted.append(turn)
        previous = role
    return fitted


def _decoded(function: dict[str, Any]) -> dict[str, Any]:
    try:
        arguments = json.loads(function["arguments"])
    except (ValueError, RecursionError):
        arguments = None
    return function | {"arguments": arguments if isinstance(arguments, dict) else {"arguments": function["arguments"]}}


def _completed(tool: dict[str, Any]) -> dict[str, Any]:
    """Missing keys go last, because templates print a tool in the order of its keys."""
    function = _described(tool["function"])
    parameters = function.get("parameters", _NO_PARAMETERS)
    properties = {name: _described(schema) for name, schema in properties_of(parameters).items()}
    return tool | {"function": function | {"parameters": parameters | {"properties": properties}}}


def _described(value: Any) -> Any:
    return value | {"description": value.get("description", "")} if isinstance(value, dict) else value


def _one_call_each(turns: list[Turn]) -> list[Turn]:
    """Each call gets a turn of its own, followed by its result: by its id, or else in order."""
    fitted: list[Turn] = []
    index = 0
    while index < len(turns):
        turn = turns[index]
        index += 1
        if len(turn.get("tool_calls", ())) < 2:
            fitted.append(turn)
            continue
        results = []
        while index < len(turns) and turns[index]["role"] == "tool":
            results.append(turns[index])
            index += 1
        ids = {call["id"] for call in turn["tool_calls"]}
        for call in turn["tool_calls"]:
            fitted.append(turn | {"tool_calls": [call]})
            turn = {"role": "assistant", "content": ""}
            own = (result for result in results if result.get("tool_call_id") == call["id"])
            unclaimed = (result for result in results if result.get("tool_call_id") not in ids)
            if result := next(own, None) or next(unclaimed, None):
                results.remove(result)
                fitted.append(result)
        fitted += results
    return fitted


def _with_short_ids(turn: Turn) -> Turn:
    def short(call_id: str) -> str:
        return call_id if _SHORT_ID.fullmatch(call_id) else hashlib.sha256(call_id.encode()).hexdigest()[:9]

    if turn["role"] == "tool":
        return turn | {"tool_call_id": short(turn.get("tool_call_id", ""))}
    if "tool_calls" in turn:
        return turn | {"tool_calls": [call | {"id": short(call["id"])} for call in turn["tool_calls"]]}
    return turn
