"""A conversation, through the model's chat template, to token ids."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from ovenbird.base.errors import InputError, OptionError, TemplateError
from ovenbird.chat.messages import check_message
from ovenbird.chat.reply.reply_format import REASONING_TAGS, THINK, ReplyFormat
from ovenbird.chat.template.quoting import Guard, Quoter
from ovenbird.chat.template.tool_prompt import ToolPrompt
from ovenbird.chat.tools import Toolset
from ovenbird.vocabulary.importers.tokenizer_files import TEMPLATE_KEY
from ovenbird.vocabulary.vocabulary import Vocabulary

MAX_MESSAGES = 1 << 16

_RESERVED = {"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"}
_TAIL_TOKENS = 32


def template_source(metadata: Mapping[str, Any]) -> str | dict[str, str] | None:
    """A model's template; or, if it has another for conversations with tools, both by name."""
    default, tool_use = (metadata.get(key) for key in (TEMPLATE_KEY, f"{TEMPLATE_KEY}.tool_use"))
    if not isinstance(default, str) or not default:
        return None
    return {"default": default, "tool_use": tool_use} if isinstance(tool_use, str) else default


class ChatTemplate:
    """Nothing is compiled until it is used, so a model whose template is missing or broken still completes text."""

    def __init__(self, source: str | Mapping[str, str] | None, vocabulary: Vocabulary, name: str) -> None:
        sources = {"default": source} if isinstance(source, str) else source or {}
        self._variants = {key: _Variant(text, vocabulary) for key, text in sources.items()}
        self._vocabulary = vocabulary
        self._name = name

    def render(
        self,
        messages: Sequence[Any],
        *,
        toolset: Toolset | None = None,
        options: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
    ) -> list[int]:
        if not isinstance(messages, list | tuple) or not 0 < len(messages) <= MAX_MESSAGES:
            raise InputError(f"messages must be a list of 1 to {MAX_MESSAGES:,} messages")
        if taken := _RESERVED.intersection(options or ()):
            raise OptionError(f"template_options cannot set {min(taken)!r}, which is filled in for the template")
        variant = self._variant(toolset)
        tools = [tool.definition for tool in toolset.tools] if toolset else None
        try:
            ids = variant.render(messages, tools, dict(options or {}), add_generation_prompt)
        except TemplateError as error:
            raise TemplateError(f"{self._name}: the chat template {error}") from error.__cause__
        except RecursionError:
            raise InputError("the tools, tool calls or template_options are nested too deeply") from None
        while self._vocabulary.add_bos and ids[:2] == [self._vocabulary.bos] * 2:
            del ids[0]
        return self._vocabulary.with_bos(ids)

    def reply_format(self, prompt: Sequence[int], toolset: Toolset | None = None) -> ReplyFormat:
        """What to expect after a prompt that `render` made."""
        variant = self._variant(toolset)
        known = next((tags for tags in REASONING_TAGS if any(tag in variant.source for tag in tags)), None)
        tail = self._vocabulary.decode(prompt[-_TAIL_TOKENS:]).rstrip()
        return ReplyFormat(
            leading_space=self._vocabulary.adds_space,
            reasoning=known or THINK,
            reasoning_expected=known is not None and not tail.endswith(known.closer),
            reasoning_open=known is not None and tail.endswith(known.opener),
            toolset=toolset,
            syntax=variant.tool_prompt.syntax,
        )

    def _variant(self, toolset: Toolset | None) -> "_Variant":
        if variant := (toolset and self._variants.get("tool_use")) or self._variants.get("default"):
            return variant
        raise TemplateError(
            f"{self._name} has no chat template, so it is probably a base model; give it raw text "
            "(--raw, or add_query_chunk), or a template as chat_template"
        )


class _Variant:
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        self.source = source
        self._vocabulary = vocabulary

    @cached_property
    def tool_prompt(self) -> ToolPrompt:
        return ToolPrompt(self.source)

    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._vocabulary, self.source)

    def render(
        self, given: Sequence[Any], tools: list[Any] | None, options: dict[str, Any], prompts: bool
    ) -> list[int]:
        from ovenbird.chat.template.sandbox import compile_template, run_template

        template, vocabulary = compile_template(self.source), self._vocabulary
        messages = [self.tool_prompt.decode_arguments(check_message(message)) for message in given]
        for message in (message for message in messages if "reasoning_content" in message):
            message["thinking"] = message["reasoning_content"]  # the name that some templates use
        quoter = Quoter(self._guard, [self.source, messages, tools, options])
        tools = quoter.quote(tools)
        bos, eos = ("" if token is None else vocabulary.spellings[token] for token in (vocabulary.bos, vocabulary.eos))
        variables = {
            "documents": None,
            **quoter.quote(options),
            "messages": self.tool_prompt.fit([quoter.quote_message(message) for message in messages], tools),
            "tools": tools if self.tool_prompt.lists_tools else None,
            "add_generation_prompt": prompts,
            "bos_token": bos,
            "eos_token": eos,
        }
        try:
            text = run_template(template, variables, verbatim=quoter.stand_ins)
        except TemplateError as error:
            raise TemplateError(quoter.restore(str(error))) from error
        return quoter.encode(text.lstrip() if bos and text.lstrip().startswith(bos) else text)
