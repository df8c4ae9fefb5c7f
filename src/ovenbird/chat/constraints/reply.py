"""The grammar of a whole reply: free reasoning, then the answer or the calls."""

from typing import Any

from ovenbird.base.errors import OptionError
from ovenbird.chat.constraints.calls import CallGrammar, call_grammars
from ovenbird.chat.constraints.grammar import ANY_TEXT, Grammar
from ovenbird.chat.constraints.lark import literal
from ovenbird.chat.constraints.markers import sequence
from ovenbird.chat.constraints.schema import Origin
from ovenbird.chat.formats.markers import NAME, TAG, phrases, pieces, plainest
from ovenbird.chat.formats.quotations import FENCES, PLAIN_LINE, UNQUOTED
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.tools import Toolset

_SPACE = "/[ \\n]{1,4}/?"


def reply_rule(grammar: Grammar, format: ReplyFormat, settings: dict[str, Any]) -> str | None:
    """`settings` has whichever of json_schema, regex and grammar were given. None if the reply is free."""
    toolset = format.toolset
    if len(settings) > 1:
        raise OptionError(f"{' and '.join(settings)} cannot be used together; give one of them", field=[*settings][-1])
    if not settings and not (toolset and toolset.required):
        return _text_or_calls(grammar, format, toolset) if toolset else None

    choices = []
    for name, add in (("regex", grammar.regex), ("grammar", grammar.gbnf_or_lark)):
        if name in settings:  # it describes all of the answer, any calls included
            if toolset and toolset.required:
                raise OptionError(
                    f"{name} cannot be used with a tool_choice that demands a call; give one of them", field=name
                )
            choices.append(_as_content(format, add(settings[name], Origin(name))))
            toolset = None
    if "json_schema" in settings and not (toolset and toolset.required):
        choices.append(_as_content(format, grammar.schema(settings["json_schema"], Origin("json_schema"))))
    if toolset:
        choices.append(_only_calls(grammar, format, toolset))
    return f"{_leading_space(format)} {_reasoning(grammar, format)} ({' | '.join(choices)}) {_ending(format)}"


def _leading_space(format: ReplyFormat) -> str:
    return '" "?' if format.leading_space else ""


def _ending(format: ReplyFormat) -> str:
    return " ".join(f"({sequence(phrase)})?" for phrase in phrases(format.ending))


def _reasoning(grammar: Grammar, format: ReplyFormat) -> str:
    if not (format.reasoning and (format.reasoning_open or format.reasoning_expected)):
        return ""
    thought = grammar.shortest(f"{ANY_TEXT} {literal(format.reasoning.closer)}")
    closed = f"{thought} /\\n{{1,2}}/?" + (f" {sequence(format.joint)}" if format.joint else "")
    return closed if format.reasoning_open else f"(/[ \\n]/? {sequence(format.reasoning.opener)} {closed})?"


def _as_content(format: ReplyFormat, answer: str) -> str:
    if not format.content:
        return answer
    opener, closer = format.content[0]
    return f"(/[ \\n]/? {sequence(opener)})? {answer} ({sequence(closer)})?"


def _only_calls(grammar: Grammar, format: ReplyFormat, toolset: Toolset) -> str:
    run = grammar.rule(" | ".join(calls.run() for calls in call_grammars(grammar, toolset, format.calls)))
    no_content = ""
    if format.content and format.content[0].closer:
        no_content = f"({sequence(''.join([*format.content[0], format.joint]))})?"
    return f"{_SPACE} {no_content} {run}" + (f" {_SPACE}" if toolset.parallel else "")


def _text_or_calls(grammar: Grammar, format: ReplyFormat, toolset: Toolset) -> str | None:
    """The model is free until it opens a call outside a quotation, which it must then complete.

    Each stretch of text is one lexeme that ends as soon as a call has begun; the last stretch just ends.
    """
    grammars = call_grammars(grammar, toolset, format.calls)
    free = {calls.format.trigger for calls in grammars if calls.is_free} - {""}  # whichever spelling may follow
    grammars = [calls for calls in grammars if not (calls.is_free or calls.format.trigger in free)]
    if not grammars:
        return None
    tags = format.reasoning if format.reasoning_open or format.reasoning_expected else None
    not_reasoning = ""
    if tags and not format.reasoning_open:  # a call inside reasoning is only talk
        # With anything optional near its end, llguidance would search every state to see that no call can follow.
        bare_opener = sequence(plainest(tags.opener).strip())
        not_reasoning = f" & ~(/\\s*/ {bare_opener} {ANY_TEXT})"

    unquoted = _unquoted(grammar, format)
    rests: dict[str, list[str]] = {}
    for calls in grammars:
        for start, rest in _starts(format, calls, toolset, unquoted):
            rests.setdefault(start, []).append(rest)
    run = grammar.rule(
        " | ".join(
            f"{grammar.shortest(f'({start}){not_reasoning}')} ({' | '.join(rest)})" for start, rest in rests.items()
        )
    )
    text = grammar.terminal(ANY_TEXT)
    answer = f"{run}* {text}" if toolset.parallel else f"{run} {_ending(format)} | {text}"
    if tags is None:
        return answer
    opener = "" if format.reasoning_open else f"/\\s*/ {sequence(tags.opener)}"
    thought = grammar.shortest(f"{opener} {ANY_TEXT} {literal(tags.closer)}")
    return f"{thought} ({answer}) | {text}" if format.reasoning_open else f"{thought}? ({answer})"


def _unquoted(grammar: Grammar, format: ReplyFormat) -> str:
    """Text that does not end inside a quotation. One that is left open ends with its part of the turn."""
    block = grammar.terminal(" | ".join(rf"/{each.opener}\n(?:{each.inside}\n)*{each.closer}/" for each in FENCES))
    text = f'((/{PLAIN_LINE}/ | {block}) "\\n")* (/{UNQUOTED}/ | {block})'
    closers = _content_closers(format)
    return grammar.terminal(f"({ANY_TEXT} ({closers}))? {text}" if closers else text)


def _content_closers(format: ReplyFormat) -> str:
    return " | ".join(dict.fromkeys(literal(tags.closer) for tags in format.content if tags.closer))


def _starts(format: ReplyFormat, calls: CallGrammar, toolset: Toolset, unquoted: str) -> list[tuple[str, str]]:
    """Pairs of a pattern for the text up to where a call is certain, and the rule for what must follow."""
    trigger = calls.format.trigger
    others = [*(format.reasoning or ()), *(tags.opener for tags in format.content), format.joint]
    is_markup = TAG.search(trigger) or trigger.startswith("<")
    if is_markup and not any(other.startswith(trigger) for other in others):
        return [(f"{unquoted} {literal(trigger)}", calls.after_trigger())]

    # Nothing but a tool's name tells such a call from text.
    before = unquoted if trigger else _up_to_boundary(format)
    opener = sequence(calls.format.opener.strip())
    after_name = calls.format.head.partition(NAME)[2]
    groups: dict[str, list[str]] = {}
    for tool in toolset.allowed.values():
        head = calls.head(tool)
        exact = literal(head[-1]) if head[-1].isspace() and not pieces(after_name) else ""
        groups.setdefault(calls.arguments(tool), []).append(f"{sequence(head.rstrip())} {exact}")
    return [
        (f"{before} {opener} /\\s*/ ({' | '.join(heads)})", f"{_SPACE} {arguments} {calls.after_call}")
        for arguments, heads in groups.items()
    ]


def _up_to_boundary(format: ReplyFormat) -> str:
    """The text before a place where a new part of the turn may begin."""
    closers = _content_closers(format)
    joint = f"({sequence(format.joint)})?" if format.joint else ""
    return (f"({ANY_TEXT} ({closers}))? " if closers else "") + f"{joint} /\\s*/"
