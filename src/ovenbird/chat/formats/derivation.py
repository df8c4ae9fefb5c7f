"""Deriving a format from turns that a template has rendered: the markers are whatever stands between known words.

    <tool_call><function=zqfirst><parameter=zqkeya>zqvaluea</parameter></function></tool_call>

has the opener `<tool_call><function=`, the head `NAME>`, three markers for each argument, the tail `</function>` and
the closer `</tool_call>`. A second argument and a second call show where one marker ends and the next begins.
"""

import json
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

from ovenbird.chat.formats.format import (
    CDATA,
    Arguments,
    CallFormat,
    Format,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
    Tags,
)
from ovenbird.chat.formats.known import THINK
from ovenbird.chat.formats.markers import (
    COUNT,
    NAME,
    TAG,
    WORD,
    after_common_start,
    first_phrase,
    leading_space,
    phrases,
    pieces,
    without_prefix,
    without_suffix,
)
from ovenbird.chat.formats.samples import ANSWER, BRACKETED, FIRST, KEYS, NUMBER, NUMERIC, SECOND, THOUGHT, VALUES, Call

_VARYING = re.compile(rf"({TAG.pattern})|({FIRST.id}|{SECOND.id})|(?<![^\W_])[012]\b")  # ids, and counts of calls
_PYTHON = re.compile(rf"""\(\s*{KEYS[0]}\s*=\s*(['"]){VALUES[0]}\1\s*,\s*{KEYS[1]}\s*=\s*\1{VALUES[1]}\1\s*\)""")
_GEMMA = re.compile(rf"\{{\s*{KEYS[0]}:\s*(\S+?){VALUES[0]}\1,\s*{KEYS[1]}:\s*\1{VALUES[1]}\1\s*\}}")
_JSON = re.compile(rf'\{{\s*"{KEYS[0]}"\s*:\s*"{VALUES[0]}"\s*,\s*"{KEYS[1]}"\s*:\s*"{VALUES[1]}"\s*\}}')
_TAGGED = re.compile(f"{KEYS[0]}(.+?){VALUES[0]}(.+?){KEYS[1]}.+?{VALUES[1]}", re.DOTALL)


class Turns(Protocol):
    """A source of sample turns, as a template renders them."""

    @property
    def generation_prompt(self) -> str: ...

    @property
    def answers_at_once(self) -> bool:
        """Whether a plain answer stands directly after the whole generation prompt."""

    def turn(self, calls: list[Call], content: str = "", reasoning: str = "") -> str:
        """What a model would write for an assistant's message, up to its end token. Empty if the template fails."""


def derive_layout(turns: Turns, unrendered_reasoning: Callable[[], Tags | None]) -> Format:
    """All of the format but its calls. The function is asked for the tags of reasoning if none is rendered."""
    answer = turns.turn([], ANSWER, THOUGHT)
    if ANSWER not in answer:
        answer = turns.turn([], ANSWER)
    lead, _, end = answer.partition(ANSWER)
    reasoning, joint = _derive_reasoning(turns, lead if THOUGHT in lead else turns.turn([FIRST], "", THOUGHT))
    layout = Format(reasoning=reasoning or unrendered_reasoning(), joint=joint)
    opener = without_layout(lead.rpartition(THOUGHT)[2], layout).lstrip()
    if not opener:
        return layout
    closer = first_phrase(end) or (reasoning.closer if reasoning and joint else "")
    openers = [opener]
    before_call, found, _ = turns.turn([FIRST], ANSWER).partition(ANSWER)
    if found and FIRST.name not in before_call:  # text that comes before a call may have a channel of its own
        openers.append(without_layout(before_call, layout).lstrip() or opener)
    closers = [leading_space(end) + closer, closer] if closer else [""]  # the padding is no part of the answer
    content = tuple(dict.fromkeys(Tags(each, padded) for each in openers for padded in closers))
    return replace(layout, content=content, ending=without_prefix(end, closer).strip())


def _derive_reasoning(turns: Turns, text: str) -> tuple[Tags | None, str]:
    before, found, after = text.partition(THOUGHT)
    after = after.partition(FIRST.name)[0].strip()
    prompt = turns.generation_prompt.strip()
    # With nothing of its own before it, the reasoning was opened by the prompt, unless an answer may stand there too.
    is_opened = bool(prompt) and not turns.answers_at_once
    opener = before.strip() or (phrases(prompt)[-1] if is_opened else "")
    if not (found and opener and after):
        return None, ""
    if prompt and after.find(prompt) > 0:
        return Tags(opener, after.partition(prompt)[0].strip()), prompt
    return Tags(opener, first_phrase(after)), ""


def without_layout(text: str, layout: Format) -> str:
    """Without the markers of empty reasoning and content at its start."""
    content = [marker for tags in layout.content for marker in tags]
    for marker in (*(layout.reasoning or THINK), layout.joint, *content, layout.joint):
        text = without_prefix(text, marker)
    return text


def derive_calls(turns: Turns, layout: Format) -> tuple[CallFormat, ...]:
    """Empty if the arguments are in no style that is known here."""
    ending = turns.turn([], ANSWER).partition(ANSWER)[2]
    ending = layout.ending if layout.content else ending

    def rendered(calls: list[Call], content: str = "") -> str:
        text = _VARYING.sub(lambda match: match[1] or (WORD if match[2] else COUNT), turns.turn(calls, content))
        return without_layout(without_suffix(text, ending), layout)

    one = rendered([FIRST])
    format = _derive_call(one, turns) if FIRST.name in one else None
    if format is None:
        return ()
    format = replace(format, separator=_derive_separator(format, one, rendered([FIRST, SECOND])))
    before, found, _ = rendered([FIRST], ANSWER).partition(ANSWER)[2].partition(FIRST.name)
    after_text = without_suffix(without_layout(before, layout), format.head.partition(NAME)[0])
    if found and pieces(after_text) != pieces(format.opener):
        return format, replace(format, opener=after_text.strip())
    return (format,)


def _derive_call(text: str, turns: Turns) -> CallFormat | None:
    start = text.index(FIRST.name)
    style: Arguments
    if match := _JSON.search(text):
        if as_object := _derive_object(text, start, match):
            return as_object
        style = JsonArguments(indented="\n" in match[0])
    elif match := _PYTHON.search(text):
        style = PythonArguments()
    elif match := _GEMMA.search(text):
        style = GemmaArguments(match[1])
    elif match := _TAGGED.search(text):
        return _derive_tagged(text, start, match, turns)
    else:
        return None
    head = text[start : match.start()].replace(FIRST.name, NAME)
    if not head:
        return None
    return CallFormat(opener=text[:start].lstrip(), head=head, arguments=style, closer=text[match.end() :].rstrip())


def _derive_object(text: str, name: int, arguments: re.Match[str]) -> CallFormat | None:
    """If the name and the arguments are two values of one JSON object."""
    start = text.rfind("{", 0, min(name, arguments.start()))
    try:
        members, stop = json.JSONDecoder().raw_decode(text.replace(COUNT, "1" * len(COUNT)), max(start, 0))
        keys = [next(key for key in members if members[key] == value) for value in (FIRST.name, FIRST.arguments)]
    except (ValueError, TypeError, StopIteration):
        return None
    head = text[start : arguments.start()].replace(FIRST.name, NAME)
    tail = text[arguments.end() : stop]
    if NAME not in head:  # a grammar must know the tool before its arguments
        head = f'{{"{keys[0]}": "{NAME}", "{keys[1]}": '
        tail = "}"
    return CallFormat(
        opener=text[:start].lstrip(),
        head=head,
        arguments=JsonArguments(indented="\n" in arguments[0]),
        tail=tail,
        closer=text[stop:].rstrip(),
        keys=(keys[0], keys[1]),
    )


def _derive_tagged(text: str, start: int, match: re.Match[str], turns: Turns) -> CallFormat:
    value_opener, between = match.groups()
    end = text[match.end() :]
    shared = between.removesuffix(after_common_start(between, end))
    value_closer = leading_space(between) + (first_phrase(shared) or first_phrase(between))
    key_opener = between.removeprefix(value_closer)
    head = without_suffix(text[start : match.start()], key_opener).removesuffix(leading_space(key_opener))
    end = without_prefix(end, value_closer)
    tail = leading_space(end) + first_phrase(end)

    other = turns.turn([NUMERIC]).partition(next(iter(NUMERIC.arguments)))[2].partition(str(NUMBER))[0]
    differing = [(one, two) for one, two in zip(pieces(value_opener), pieces(other), strict=False) if one != two]
    other_opener = WORD.join(other.rsplit(differing[0][1], 1)) if differing else ""
    cdata = CDATA.opener in turns.turn([BRACKETED])
    return CallFormat(
        opener=text[:start].lstrip(),
        head=head.replace(FIRST.name, NAME),
        arguments=TaggedArguments(key_opener, value_opener, value_closer, other_opener, cdata),
        tail=tail,
        closer=end.removeprefix(tail).rstrip(),
    )


def _derive_separator(format: CallFormat, one: str, two: str) -> str | None:
    """What stands between the first call's tail and the second's head."""
    between, found, _ = two.partition(VALUES[1])[2].partition(SECOND.name)
    if not found:
        return None
    end_of_call = without_suffix(one.partition(VALUES[1])[2], format.closer)
    return without_suffix(without_prefix(between, end_of_call), format.head.partition(NAME)[0])
