"""A conversation, through the model's chat template, to token ids."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import takewhile
from typing import Any

from ovenbird.base.errors import InputError, OptionError, TemplateError
from ovenbird.chat.formats.markers import plainest
from ovenbird.chat.formats.reply_format import MARKUP, ReplyFormat
from ovenbird.chat.messages import MAX_MESSAGES, Message
from ovenbird.chat.template.discovery import Discovery, discover
from ovenbird.chat.template.fitting import Fitter
from ovenbird.chat.template.framing import own_tokens
from ovenbird.chat.template.media import Marks, MediaFormat
from ovenbird.chat.template.probe import Probe, Turn
from ovenbird.chat.template.quoting import Guard, Quoter
from ovenbird.chat.tools import Toolset
from ovenbird.formats.medium import Medium
from ovenbird.vocabulary.importers.tokenizer_files import TEMPLATE_KEY
from ovenbird.vocabulary.vocabulary import Vocabulary

_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_TAIL_TOKENS = 64
_PROBED_OPTIONS = 16
_CUT = "zqcontinuehere "  # its space shows whether the template trims the end of a message


def template_source(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """A model's template; or, if it has another for conversations with tools, both by name."""
    default = metadata.get(TEMPLATE_KEY)
    tool_use = metadata.get(f"{TEMPLATE_KEY}.tool_use")
    if not isinstance(default, str) or not default:
        return None
    return {"default": default, "tool_use": tool_use} if isinstance(tool_use, str) else default


class ChatTemplate:
    """A model's chat template: it turns messages into token ids, and knows the format of the reply.

    Nothing is compiled until it is used, so a model whose template is missing or broken still completes text.

    `preamble` comes before every conversation. Its system message gives way to the conversation's own.
    """

    def __init__(
        self,
        source: str | Mapping[str, str] | None,
        vocabulary: Vocabulary,
        name: str,
        preamble: Sequence[Mapping[str, Any]] = (),
        media: MediaFormat | None = None,
    ) -> None:
        self._preamble = [Message.parse(message) for message in preamble]
        self._sources = {"default": source} if isinstance(source, str) else source or {}
        self._renderers = lru_cache(_PROBED_OPTIONS)(partial(_Renderer, vocabulary=vocabulary, media=media))
        self._vocabulary = vocabulary
        self._name = name
        self._media = media

    def render(
        self,
        messages: Sequence[Any],
        *,
        toolset: Toolset | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        follows_text: bool = False,
        parse_special: bool = False,
    ) -> list[int]:
        """With `continue_final_message`, the tokens end inside the last message, just after its text.

        With `follows_text`, other tokens come before these, and have the BOS and the preamble's examples.
        """
        if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
            raise InputError(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages")
        if taken := _RESERVED.intersection(options or ()):
            raise OptionError(
                f"template_options cannot set {min(taken)!r}, which is filled in for the template",
                field="template_options",
            )
        parsed = self._after_preamble([Message.parse(message) for message in messages], follows_text)
        tools = [tool.definition for tool in toolset.tools] if toolset else None
        renderer = self._renderer(toolset, options, parse_special)
        try:
            if continue_final_message:
                ids = renderer.render_open(parsed, tools)
            else:
                ids = renderer.render(parsed, tools, add_generation_prompt)
        except TemplateError as error:
            raise TemplateError(f"{self._name}: the chat template {error}") from error.__cause__
        except RecursionError:
            raise InputError("the tools, tool calls or template_options are nested too deeply") from None
        while self._vocabulary.add_bos and ids[:2] == [self._vocabulary.bos] * 2:
            del ids[0]
        if not follows_text:
            return self._vocabulary.with_bos(ids)
        return ids[1:] if ids[:1] == [self._vocabulary.bos] and not renderer.opens_turns_with_bos else ids

    def medium_length(self, medium: Medium) -> int:
        """The number of tokens that stand for a picture or a clip."""
        pieces = self._media.pieces(medium) if self._media else []
        return sum(
            len(self._vocabulary.encode(piece, parse_special=True)) if isinstance(piece, str) else piece.length
            for piece in pieces
        )

    @cached_property
    def raw_format(self) -> ReplyFormat:
        """What to expect after raw text. The template is not run for this."""
        return ReplyFormat(own_tokens=own_tokens(self._vocabulary, "".join(self._sources.values())))

    def reply_format(
        self, prompt: Sequence[int], toolset: Toolset | None = None, options: Mapping[str, Any] | None = None
    ) -> ReplyFormat:
        """What to expect after a prompt that `render` made."""
        renderer = self._renderer(toolset, options)
        format = renderer.reply_format
        assert format.reasoning
        opener, closer = format.reasoning
        tail = self._vocabulary.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        ends_any_message = any(closer == tags.closer for tags in format.content)
        is_closed = not ends_any_message and _ends_with_reasoning(tail, format)
        return replace(
            format,
            reasoning_expected=format.reasoning_expected and not is_closed,
            reasoning_open=format.reasoning_expected and tail.endswith(plainest(opener)),
            toolset=toolset,
        )

    def _after_preamble(self, messages: list[Message], follows_text: bool) -> list[Message]:
        own = list(takewhile(lambda message: message.role == "system", messages))
        given = [message for message in self._preamble if not (own if message.role == "system" else follows_text)]
        return [*own, *given, *messages[len(own) :]]

    def _renderer(
        self, toolset: Toolset | None, options: Mapping[str, Any] | None, parse_special: bool = False
    ) -> "_Renderer":
        source = (toolset and self._sources.get("tool_use")) or self._sources.get("default")
        if source is None:
            raise TemplateError(
                f"{self._name} has no chat template, so it is probably a base model; give it raw text "
                "(--raw, or add_query_chunk), or a template as chat_template"
            )
        return self._renderers(source, json.dumps(dict(options or {})), parse_special)


def _ends_with_reasoning(tail: str, format: ReplyFormat) -> bool:
    """Whether the prompt has closed the reasoning, or has opened the answer."""
    assert format.reasoning
    markers = (format.reasoning.closer, *(plainest(tags.opener).strip() for tags in format.content))
    return tail.endswith(tuple(filter(None, markers)))


class _Renderer:
    """One template with one set of options, which can change its format."""

    def __init__(
        self, source: str, options: str, parse_special: bool, vocabulary: Vocabulary, media: MediaFormat | None
    ) -> None:
        self._parse_special = parse_special
        self._source = source
        self._media_format = media
        self._options = json.loads(options)
        self._vocabulary = vocabulary
        special = {"bos_token": vocabulary.bos, "eos_token": vocabulary.eos}
        self._tokens = {name: "" if token is None else vocabulary.spellings[token] for name, token in special.items()}
        self._probe = Probe(source, {"documents": None, **self._options, **self._tokens})

    @cached_property
    def reply_format(self) -> ReplyFormat:
        vocabulary = self._vocabulary
        format = self._discovery.format
        controls = (vocabulary.spellings[token] for token in vocabulary.control_ids - vocabulary.end_ids)
        return ReplyFormat.of(
            format,
            markup=MARKUP.union(name for name in controls if name and name in format.markers),
            own_tokens=self._own_tokens,
            leading_space=vocabulary.adds_space,
            reasoning_expected=self._discovery.reasons,
        )

    @cached_property
    def opens_turns_with_bos(self) -> bool:
        """As Llama 2's does with <s>, and as ChatML does where <|im_start|> is the BOS."""
        turns = [{"role": role, "content": "?"} for role in ("user", "assistant", "user")]
        return (self._probe.render(turns) or "").count(self._tokens["bos_token"]) > 1

    @cached_property
    def _discovery(self) -> Discovery:
        return discover(self._probe, self._vocabulary)

    @cached_property
    def _fitter(self) -> Fitter:
        return Fitter(self._probe, self._discovery.format.calls[0], self._discovery.speaks_own_calls)

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._vocabulary, self._source, self._own_tokens)

    @cached_property
    def _own_tokens(self) -> frozenset[int]:
        return own_tokens(self._vocabulary, self._source + self._probe.samples + self._discovery.format.markers)

    def render(self, messages: list[Message], tools: list[Any] | None, prompts: bool) -> list[int]:
        text, quoter, marks = self._run(messages, tools, prompts)
        return marks.encode(text, quoter)

    def render_open(self, messages: list[Message], tools: list[Any] | None) -> list[int]:
        """A word is put at the end of the last message, and the rendering is cut there."""
        *earlier, last = messages
        if last.tool_calls or last.media:
            raise InputError(
                "a message with tool_calls, a picture or a clip cannot be continued; leave out continue_final_message",
                field="continue_final_message",
            )
        if last.reasoning and not last.text:
            return self._render_open_reasoning(earlier, last.reasoning, tools)
        text, quoter, marks = self._run([*earlier, replace(last, content=last.text + _CUT)], tools, prompts=False)
        cut = text.rfind(_CUT.strip())
        if cut < 0:
            raise TemplateError("leaves out the last message, so that cannot be continued")
        return marks.encode(text[:cut] if text.startswith(_CUT, cut) else text[:cut].rstrip(), quoter)

    def _render_open_reasoning(self, earlier: list[Message], reasoning: str, tools: list[Any] | None) -> list[int]:
        """Most templates render no reasoning without an answer, so it follows the prompt."""
        text, quoter, marks = self._run(earlier, tools, prompts=True, more=reasoning)
        assert self.reply_format.reasoning
        opener = plainest(self.reply_format.reasoning.opener)
        opened = text if text.rstrip().endswith(opener) else text + opener
        quoted = quoter.quote_message({"role": "assistant", "content": "", "reasoning": reasoning})
        return marks.encode(opened + quoted["reasoning"], quoter)

    def _run(
        self, messages: list[Message], tools: list[Any] | None, prompts: bool, more: str = ""
    ) -> tuple[str, Quoter, Marks]:
        """The text, in which the caller's strings, and `more`, are still to be quoted by the quoter."""
        from ovenbird.chat.template.sandbox import compile_template, run_template

        template = compile_template(self._source)
        marks = Marks(self._media_format, self._probe)
        turns = [self._fitter.decode_arguments(_as_turn(message, marks)) for message in messages]
        quoter = Quoter(self._guard, [self._source, turns, tools, self._options, more], self._parse_special)
        turns, tools = self._fitter.fit([quoter.quote_message(turn) for turn in turns], quoter.quote(tools))
        variables = {
            "documents": None,
            **quoter.quote(self._options),
            **self._tokens,
            "messages": [self._fitter.fit_content(marks.placed(turn)) for turn in turns],
            "tools": tools,
            "add_generation_prompt": prompts,
        }
        try:
            text = run_template(template, variables, verbatim=quoter.stand_ins)
        except TemplateError as error:
            raise TemplateError(quoter.restore(str(error))) from error
        bos = self._tokens["bos_token"]
        return text.lstrip() if bos and text.lstrip().startswith(bos) else text, quoter, marks


def _as_turn(message: Message, marks: Marks) -> Turn:
    turn = message.as_dict(marks.numbered)
    turn.pop("prefix", None)
    if message.reasoning:
        turn["thinking"] = message.reasoning  # the name that some templates use
    return turn
