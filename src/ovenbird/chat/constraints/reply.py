"""The grammar of a whole reply: free reasoning, then the answer or the calls."""

from typing import Any

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.calls import CallGrammar
from ovenbird.chat.constraints.grammar import ANY_TEXT, Grammar, literal
from ovenbird.chat.reply.reply_format import ReplyFormat
from ovenbird.chat.tools import Toolset


def reply_rule(grammar: Grammar, format: ReplyFormat, settings: dict[str, Any]) -> str | None:
    """`settings` has whichever of json_schema, regex and grammar were given. None if the reply is free."""
    answer = _answer(grammar, format, settings)
    if answer is None:
        return None
    lead = '" "? ' * format.leading_space
    if (tags := format.reasoning) and (format.reasoning_open or format.reasoning_expected):
        opener = "" if format.reasoning_open else literal(tags.opener)
        thought = grammar.shortest(f"{opener} {ANY_TEXT} {literal(tags.closer)}")
        lead += f"({thought} /\\n{{1,2}}/?)" + "?" * (not format.reasoning_open)
    return f"{lead} ({answer})"


def _answer(grammar: Grammar, format: ReplyFormat, settings: dict[str, Any]) -> str | None:
    toolset = format.toolset
    if len(settings) > 1:
        raise OptionError(f"{' and '.join(settings)} cannot be used together; give one of them")
    for name, add in (("regex", grammar.regex), ("grammar", grammar.gbnf_or_lark)):
        if name in settings:  # it describes all of the answer, any calls included
            if toolset and toolset.required:
                raise OptionError(f"{name} cannot be used with a tool_choice that demands a call; give one of them")
            return add(settings[name], name)
    text = grammar.schema(settings["json_schema"], "json_schema") if settings else None
    if toolset is None:
        return text
    if toolset.required or text:
        calls = CallGrammar(grammar, toolset, format.syntax).alone()
        return calls if toolset.required else f"{text} | {calls}"
    return _text_or_calls(grammar, format, toolset)


def _text_or_calls(grammar: Grammar, format: ReplyFormat, toolset: Toolset) -> str | None:
    """The model is free until it opens a call, which it must then complete."""
    if format.syntax.bare and not any(tool.strict for tool in toolset.tools):
        return None  # a bare call and an answer in JSON start alike, and we would have to rule out the answer
    calls = CallGrammar(grammar, toolset, format.syntax)
    if format.syntax.bare:
        return f"{calls.alone()} | /\\s*[^\\s{{<](?s:.*)/"
    up_to_call = f"({ANY_TEXT} {literal(format.syntax.opener)})"
    if format.reasoning and format.reasoning_expected and not format.reasoning_open:
        up_to_call += f" & ~({literal(format.reasoning.opener)} {ANY_TEXT})"  # a call inside reasoning is only talk
    call = f"{grammar.shortest(up_to_call)} {calls.after_opener}"
    text = grammar.terminal(ANY_TEXT)
    return f"({call})* {text}" if calls.repeats else f"{call} | {text}"
