"""Finding a template's format: the first known one that reads back what it renders, or else one derived from that."""

import json
import re
from dataclasses import dataclass, replace
from functools import cached_property

from ovenbird.chat.formats import known
from ovenbird.chat.formats.derivation import derive_calls, derive_layout, without_layout
from ovenbird.chat.formats.format import CallFormat, Format, Tags
from ovenbird.chat.formats.markers import (
    TAG,
    after_common_start,
    first_phrase,
    phrases,
    pieces,
    plainest,
    without_prefix,
    without_suffix,
)
from ovenbird.chat.formats.reply_format import ReplyFormat
from ovenbird.chat.formats.samples import ANSWER, FIRST, NESTED, PREFIX, QUESTION, THOUGHT, TOOLS, Call
from ovenbird.chat.reply.parser import ReplyParser
from ovenbird.chat.template.probe import Probe
from ovenbird.chat.tools import Toolset
from ovenbird.vocabulary.vocabulary import Vocabulary

_ASKED = {"role": "user", "content": QUESTION}
_THINKING_TAG = re.compile(r"</?((?:\w+[:|])?(?:think|thought|reason)[\w:]*)>")


@dataclass(frozen=True)
class Discovery:
    """A template's format, and what probing showed of its model."""

    format: Format
    reasons: bool  # there is some sign that the model writes reasoning
    speaks_own_calls: bool  # if not, its template is told nothing of tools, and it is taught the calls in `format`


def discover(probe: Probe, vocabulary: Vocabulary) -> Discovery:
    if _is_harmony(probe, vocabulary):
        knows_tools = probe.writes_calls or probe.lists_tools
        taught = () if knows_tools else (known.HERMES,)
        return Discovery(replace(known.HARMONY, calls=(*taught, *known.HARMONY.calls)), True, knows_tools)
    turns = _Turns(probe, vocabulary)
    layout = derive_layout(turns, lambda: _unrendered_reasoning(probe, vocabulary))
    reasons = layout.reasoning is not None
    layout = replace(layout, reasoning=layout.reasoning or known.THINK)
    format = None
    if probe.writes_calls:
        format = _rendered_format(turns, layout)
    elif probe.lists_tools and vocabulary.find(known.GLM4_ROLE) is not None:
        format = replace(known.GLM4, reasoning=layout.reasoning)
    elif probe.lists_tools:
        format = replace(layout, calls=_unrendered_calls(probe, vocabulary))
    speaks_own_calls = format is not None
    format = format or replace(layout, calls=(known.HERMES,))
    if not format.content and _drops_answer_tags(probe):
        format = replace(format, content=known.ANSWER)
    return Discovery(format, reasons, speaks_own_calls)


def _is_harmony(probe: Probe, vocabulary: Vocabulary) -> bool:
    """Its models write all that it allows, however little of that their template shows."""
    history = probe.render([_ASKED, probe.calling([], ANSWER), _ASKED]) or ""
    if "<|start|>assistant<|channel|>final" in history:
        return True
    return "<|start|>assistant<|message|>" in history and vocabulary.find("<|channel|>") is not None


class _Turns:
    """Renders an assistant's turns, and cuts off what is not the model's to write."""

    def __init__(self, probe: Probe, vocabulary: Vocabulary) -> None:
        self._probe = probe
        self._ends = [vocabulary.spellings[token] for token in vocabulary.end_ids]
        self._rendered: dict[str, str] = {}

    @cached_property
    def generation_prompt(self) -> str:
        return after_common_start(self._prompt, self._after_question([], prompt=False))

    @property
    def answers_at_once(self) -> bool:
        whole = self._after_question([self._probe.calling([], ANSWER)], prompt=False)
        return without_prefix(whole, self._prompt).lstrip().startswith(ANSWER)

    @cached_property
    def _prompt(self) -> str:
        return self._after_question([], prompt=True)

    def turn(self, calls: list[Call], content: str = "", reasoning: str = "") -> str:
        key = repr((calls, content, reasoning))
        if key not in self._rendered:
            whole = self._after_question([self._probe.calling(calls, content, reasoning)], prompt=False)
            self._rendered[key] = self._without_end(self._without_prompt(whole))
        return self._rendered[key]

    def _after_question(self, turns: list[dict[str, object]], prompt: bool) -> str:
        text = self._probe.render([_ASKED, *turns], self._probe.tools, prompt, enable_thinking=True)
        return (text or "").rpartition(QUESTION)[2]

    def _without_prompt(self, whole: str) -> str:
        text = after_common_start(whole, self._prompt)
        if without_prefix(whole, self._prompt) == whole and pieces(self._prompt):  # history is written otherwise
            before, found, after = text.partition(phrases(self._prompt)[-1])
            if found and PREFIX not in before:
                return after
        return text

    def _without_end(self, text: str) -> str:
        after_any_turn = self._after_question([], prompt=False)
        text = without_suffix(text, without_prefix(after_any_turn, first_phrase(after_any_turn)))
        last_word = max(0, text.rfind(PREFIX))
        ends = [found for end in self._ends if end and (found := text.find(end, last_word)) >= 0]
        return text[: min(ends, default=len(text))]


def _unrendered_reasoning(probe: Probe, vocabulary: Vocabulary) -> Tags | None:
    """Many templates drop old reasoning. Its tags show in the prompt, in what they drop, or in the vocabulary."""
    prompts = [probe.render([_ASKED], enable_thinking=on) or "" for on in (True, False)]
    for prompt in prompts:
        if match := _THINKING_TAG.search(prompt.rpartition(QUESTION)[2]):
            return Tags(f"<{match[1]}>", f"</{match[1]}>")
    for tags in known.REASONING:
        if tags.opener in prompts[0]:
            return tags
    for tags in known.REASONING:
        if vocabulary.find(tags.closer) is not None:
            return tags
    thinker = {"role": "assistant", "content": known.THINK.opener + THOUGHT + known.THINK.closer + ANSWER}
    history = probe.render([_ASKED, thinker, _ASKED]) or ""
    return known.THINK if ANSWER in history and THOUGHT not in history else None


def _drops_answer_tags(probe: Probe) -> bool:
    opener, closer = known.ANSWER[-1]
    history = probe.render([_ASKED, probe.calling([], opener + ANSWER + closer), _ASKED]) or ""
    return ANSWER in history and opener + ANSWER not in history


def _rendered_format(turns: _Turns, layout: Format) -> Format | None:
    for format in known.FORMATS:
        candidate = format if format.content else replace(layout, calls=format.calls)
        if _reads_back(turns, candidate, layout):
            return candidate
    derived = replace(layout, calls=derive_calls(turns, layout))
    return derived if _reads_back(turns, derived, layout) else None


def _reads_back(turns: _Turns, format: Format, layout: Format) -> bool:
    """Whether a rendered call comes back as itself, with no markup before it, and an answer's markers are the same."""
    reply_format = ReplyFormat.of(format, toolset=Toolset.parse(TOOLS), checks_arguments=False)
    for call in (FIRST, NESTED):
        parser = ReplyParser(reply_format)
        before, name, after = without_layout(turns.turn([call]), layout).partition(call.name)
        if parser.push(before + name).text:
            return False
        parser.finish(after)
        if [(read.name, json.loads(read.arguments)) for read in parser.tool_calls] != [(call.name, call.arguments)]:
            return False
    return not layout.content or layout.content[0].opener.strip() in plainest(format.markers)


def _unrendered_calls(probe: Probe, vocabulary: Vocabulary) -> tuple[CallFormat, ...]:
    """The formats whose first tag the prompt teaches, or else the vocabulary has; with no such sign, all of them."""
    prompt = probe.render([_ASKED], TOOLS) or ""
    tags = {format: TAG.findall(format.opener)[0] for format in known.UNRENDERED_CALLS}
    taught = [format for format, tag in tags.items() if tag in prompt]
    spelled = [format for format, tag in tags.items() if vocabulary.find(tag) is not None]
    return tuple(taught or spelled or tags)
