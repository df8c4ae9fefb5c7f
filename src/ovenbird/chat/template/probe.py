"""Learning what a template can do by running it on conversations whose every word is known."""

import json
import logging
import time
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from ovenbird.base.errors import TemplateError
from ovenbird.chat.formats.samples import FIRST, QUESTION, SECOND, TOOLS, Call
from ovenbird.chat.template import budget

log = logging.getLogger(__name__)

Turn = dict[str, Any]  # a message as a template sees it

_ASKED = [{"role": "user", "content": QUESTION}]
_FILLERS = ("", " ", "OK.")


class Probe:
    """The facts about a template, each found by running it on samples.

    A fact is found when it is first needed. `variables` are the template's options and special tokens.
    """

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self._source = source
        self._variables = variables
        self._seconds = 0.0
        self._kept: dict[str, bool] = {}
        self._parts: dict[str, bool] = {}
        self._media: dict[tuple[str, str], bool] = {}

    @cached_property
    def no_tools(self) -> list[Any] | None:
        """What to give as `tools` when there are none: a few templates loop over them regardless."""
        return [] if self._run(_ASKED, None) is None and self._run(_ASKED, []) is not None else None

    @cached_property
    def needs_parts(self) -> bool:
        """Whether content must be a list of parts."""
        return QUESTION not in (self._run(_ASKED, self.no_tools) or "") and QUESTION in (
            self._run([with_parts(_ASKED[0])], self.no_tools) or ""
        )

    @cached_property
    def needs_reasoning(self) -> bool:
        """Whether an assistant's turn must have a key for reasoning, even an empty one."""
        plain, thinking = (
            self._run([*_ASKED, {"role": "assistant", "content": "zq", **keys}], self.no_tools, prompt=False)
            for keys in ({}, {"reasoning_content": ""})
        )
        return plain is None and thinking is not None

    @cached_property
    def is_understood(self) -> bool:
        """Whether it renders a question. If not, no probe says anything of it, and it gets messages as they are."""
        return QUESTION in (self.render(_ASKED) or "")

    @cached_property
    def lists_tools(self) -> bool:
        return FIRST.name in (self.render(_ASKED, TOOLS) or "")

    @cached_property
    def needs_full_tools(self) -> bool:
        """Whether it fails on a tool that has no parameters, or lacks a description anywhere."""
        undescribed = {"type": "object", "properties": {"zq": {"type": "string"}}}
        functions = [{"name": FIRST.name}, {"name": SECOND.name, "description": "zq", "parameters": undescribed}]
        return self.render(_ASKED, [{"type": "function", "function": function} for function in functions]) is None

    @cached_property
    def wants_text_arguments(self) -> bool:
        """Most templates take a call's arguments as an object; a few join them to other strings."""
        as_object, as_text = (
            self.render([*_ASKED, _calling([FIRST], as_text)], self.tools, prompt=False) for as_text in (False, True)
        )
        return as_text is not None and (as_object is None or repr(FIRST.arguments) in as_object)

    @cached_property
    def ignores_calls(self) -> bool:
        """Whether it passes over an assistant's calls in silence."""
        text = self.render([*_ASKED, self.calling([FIRST])], self.tools, prompt=False)
        return text is not None and text == self.render([*_ASKED, self.calling([])], self.tools, prompt=False)

    @cached_property
    def needs_short_ids(self) -> bool:
        """Mistral's templates refuse any id but nine letters and digits."""
        turn = self.calling([FIRST._replace(id="call_1")])
        return self.render([*_ASKED, turn], self.tools, prompt=False) is None

    @cached_property
    def filler(self) -> str:
        """The least that a turn may say which is there only to make the roles alternate."""
        for text in _FILLERS:
            turns = [{"role": role, "content": text} for role in ("user", "assistant")]
            if self.render([*turns, *_ASKED]) is not None:
                return text
        return ""

    @cached_property
    def samples(self) -> str:
        """What it writes for a few conversations, which between them have every role."""
        plain = self._conversation("user assistant user")[0]
        system = self._conversation("system user")[0]
        agent = self._conversation("user thought+call result")[0]
        return "".join(filter(None, [self.render(plain), self.render(system), self.render(agent, self.tools)]))

    @property
    def tools(self) -> list[Any] | None:
        return TOOLS if self.lists_tools else None

    def takes_parts(self, role: str) -> bool:
        if role not in self._parts:
            parts = [{"type": "text", "text": text} for text in ("zqpartone", "zqparttwo")]
            text = self._render_parts(role, parts)
            is_printed = "'text'" in text or '"text"' in text
            self._parts[role] = all(part["text"] in text for part in parts) and not is_printed
        return self._parts[role]

    def takes_media(self, role: str, kind: str, mark: str) -> bool:
        """Whether it writes `mark` for a part of this type, such as "image". Qwen3-ASR's does, yet drops the text."""
        if (role, kind) not in self._media:
            text = self._render_parts(role, [{"type": kind}, {"type": "text", "text": "zqpartone"}])
            self._media[role, kind] = text.count(mark) == 1 and (self.takes_parts(role) or "zqpartone" not in text)
        return self._media[role, kind]

    def _render_parts(self, role: str, parts: list[dict[str, str]]) -> str:
        turn = {"role": role, "content": parts, "tool_call_id": FIRST.id}
        before = [*_ASKED, self.calling([FIRST])] if role == "tool" else _ASKED if role == "assistant" else []
        return self.render([*before, turn, *(_ASKED if role in ("system", "assistant") else [])]) or ""

    def keeps(self, shape: str) -> bool:
        """Whether all the text of a conversation like "system user call result" reaches the prompt.

        Beside the roles, `call` and `calls` are an assistant's one or two calls, `text+call` has content too,
        `thought+text+call` also reasoning, `result` answers the next call by its id, and
        `tool` is a result with no id. There are tools if there are calls, or if the shape starts with `tools`.
        """
        if shape not in self._kept:
            turns, words = self._conversation(shape)
            text = self.render(turns, self.tools if "call" in shape or shape.startswith("tools ") else None)
            self._kept[shape] = not self.is_understood or (text is not None and all(word in text for word in words))
        return self._kept[shape]

    def calling(self, calls: list[Call], content: str = "", reasoning: str = "") -> Turn:
        """An assistant's turn, with its reasoning under every key that templates use."""
        turn = _calling(calls, bool(calls) and self.wants_text_arguments) | {"content": content}
        return turn | dict.fromkeys(("reasoning_content", "thinking", "reasoning") if reasoning else (), reasoning)

    def render(self, turns: list[Turn], tools: list[Any] | None = None, prompt: bool = True, **more: Any) -> str | None:
        """None if the template fails."""
        return self._run([self.completed(turn) for turn in turns], tools or self.no_tools, prompt, **more)

    def completed(self, turn: Turn) -> Turn:
        """With what the template insists on finding in it."""
        if turn["role"] == "assistant" and self.needs_reasoning:
            turn = {"reasoning_content": ""} | turn
        return with_parts(turn) if self.needs_parts else turn

    def _run(self, turns: list[Turn], tools: list[Any] | None, prompt: bool = True, **more: Any) -> str | None:
        from ovenbird.chat.template.sandbox import compile_template, run_template

        if self._seconds > budget.SECONDS:  # all the probes share the time of one run
            return None
        template = compile_template(self._source)
        variables = {**self._variables, **more, "messages": turns, "tools": tools, "add_generation_prompt": prompt}
        started = time.thread_time()
        try:
            return run_template(template, variables)
        except TemplateError:
            return None
        finally:
            self._seconds += time.thread_time() - started
            if self._seconds > budget.SECONDS:
                log.warning("the chat template is too slow to probe, so its tools and reasoning may be misread")

    def _conversation(self, shape: str) -> tuple[list[Turn], list[str]]:
        turns: list[Turn] = []
        words: list[str] = []
        unanswered = [FIRST, SECOND]
        for index, kind in enumerate(shape.removeprefix("tools ").split()):
            word = f"zqword{index}"
            if "call" in kind:
                calls = [FIRST, SECOND] if kind == "calls" else [FIRST]
                turns.append(self.calling(calls, word if "text" in kind else "", "zq" if "thought" in kind else ""))
                words += [word] if "text" in kind else []
                words += [next(iter(call.arguments.values())) for call in calls if self.writes_calls]
            elif kind == "result":
                turns.append({"role": "tool", "content": word, "tool_call_id": unanswered.pop(0).id})
                words.append(word)
            else:
                turns.append({"role": kind, "content": word})
                words.append(word)
        return turns, words

    @cached_property
    def writes_calls(self) -> bool:
        text = self.render([*_ASKED, self.calling([FIRST])], self.tools, prompt=False)
        return text is not None and all(value in text for value in FIRST.arguments.values())


def with_parts(turn: Turn) -> Turn:
    content = turn["content"]
    return turn | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _calling(calls: list[Call], as_text: bool) -> Turn:
    written = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": json.dumps(call.arguments) if as_text else call.arguments},
        }
        for call in calls
    ]
    return {"role": "assistant", "content": ""} | ({"tool_calls": written} if calls else {})
