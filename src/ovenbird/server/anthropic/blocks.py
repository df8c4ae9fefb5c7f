"""Anthropic's content blocks, as chat messages."""

import re
from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import Field

from ovenbird.server.attachments import file_part, image_part, text_part
from ovenbird.server.conversation import DataUrl, Function, Schema, call_entry, content_of
from ovenbird.server.request import Json, List, Shape, filled, other_than

# Claude Code opens its system prompt with this. It differs in every request, so no prefix would ever be cached.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:[^\n]*\n?")


class TextBlock(Shape):
    """A piece of text."""

    type: Literal["text"]
    text: str


class Base64Source(Shape):
    """A picture's bytes, in base64."""

    type: Literal["base64"]
    media_type: Annotated[str, Field(pattern=r"^image/[\w.+-]+$")]
    data: str


class UrlSource(Shape):
    """A file's bytes, as a data: URL."""

    type: Literal["url"]
    url: DataUrl


class ImageBlock(Shape):
    """A picture."""

    type: Literal["image"]
    source: Base64Source | UrlSource


class TextSource(Shape):
    """A document's plain text."""

    type: Literal["text"]
    data: str


class FileSource(Shape):
    """A document's bytes, in base64."""

    type: Literal["base64"]
    data: str


class ContentSource(Shape):
    """A document's content, as blocks of text and pictures."""

    type: Literal["content"]
    content: str | List[TextBlock | ImageBlock]


class DocumentBlock(Shape):
    """A document, with an optional title and a note on its context."""

    type: Literal["document"]
    source: TextSource | FileSource | UrlSource | ContentSource
    title: str | None = None
    context: str | None = None


class SearchResultBlock(Shape):
    """A passage that the client's own search found."""

    type: Literal["search_result"]
    title: str
    source: str
    content: List[TextBlock]


class ToolReferenceBlock(Shape):
    """The name of a tool that a search for tools found."""

    type: Literal["tool_reference"]
    tool_name: str


Readable = TextBlock | ImageBlock | DocumentBlock | SearchResultBlock | ToolReferenceBlock


class ToolResultBlock(Shape):
    """The result of one tool call."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | List[Readable] | None = None
    is_error: bool | None = None


class ToolUseBlock(Shape):
    """A tool call in an earlier reply."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ThinkingBlock(Shape):
    """The reasoning of an earlier reply."""

    type: Literal["thinking"]
    thinking: str


class OpaqueBlock(Shape):
    """A block from Anthropic's own servers, which alone can read it."""

    type: Literal[
        "redacted_thinking",
        "server_tool_use",
        "web_search_tool_result",
        "tool_search_tool_result",
        "code_execution_tool_result",
        "bash_code_execution_tool_result",
        "text_editor_code_execution_tool_result",
    ]


class FetchedPage(Shape):
    """A page that another server fetched. Its address is only text here."""

    type: Literal["web_fetch_result"]
    url: str
    content: DocumentBlock


class FetchError(Shape):
    """Why another server could not fetch a page."""

    type: Literal["web_fetch_tool_result_error"]
    error_code: str


class FetchResultBlock(Shape):
    """What came of a `web_fetch` in an earlier reply."""

    type: Literal["web_fetch_tool_result"]
    content: FetchedPage | FetchError


class ClientTool(Shape):
    """A tool that the client runs."""

    type: Literal["custom"] | None = None
    name: str
    description: str | None = None
    input_schema: Schema
    strict: bool | None = None

    def function(self) -> Function:
        return Function(name=self.name, description=self.description, parameters=self.input_schema, strict=self.strict)


class BuiltInTool(Shape):
    """A tool that Anthropic runs, or that only its models know, such as `web_search_20250305`."""

    type: Annotated[str, other_than("custom")]


class ToolName(Shape):
    """A tool that the request has defined. Those of MCP servers match none."""

    type: Literal["tool_reference", "mcp_tool_reference", "mcp_toolset_reference"]
    name: str = ""


class ToolDefinition(Shape):
    """A tool that is defined in the course of the conversation."""

    type: Literal["tool_definition"]
    definition: ClientTool | BuiltInTool


class ToolChangeBlock(Shape):
    """A tool that is offered from here on, or no longer."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ToolName | ToolDefinition


Block = Readable | ToolResultBlock | ToolUseBlock | ThinkingBlock | OpaqueBlock | FetchResultBlock | ToolChangeBlock


class Turn(Shape):
    """One message, which may hold several tool results."""

    role: Literal["user", "assistant", "system"]
    content: str | List[Block]

    @property
    def tool_changes(self) -> list[ToolChangeBlock]:
        return [block for block in _blocks(self.content) if isinstance(block, ToolChangeBlock)]

    def messages(self) -> Iterator[Json]:
        """Each tool result is a message of its own, before whatever else the turn says."""
        blocks = _blocks(self.content)
        results = [block for block in blocks if isinstance(block, ToolResultBlock)]
        for result in results:
            failure = [text_part("Error:")] if result.is_error else []
            content = content_of([*failure, *_parts(result.content)])
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}

        parts = list(_parts(blocks))
        calls = [call_entry(block.id, block.name, block.input) for block in blocks if isinstance(block, ToolUseBlock)]
        reasoning = "".join(block.thinking for block in blocks if isinstance(block, ThinkingBlock))
        if parts or calls or reasoning or not (results or self.tool_changes):
            extras = filled(tool_calls=calls, reasoning_content=reasoning)
            yield {"role": self.role, "content": content_of(parts), **extras}


def system_text(system: str | list[TextBlock]) -> str:
    texts = [system] if isinstance(system, str) else [block.text for block in system]
    return "\n\n".join(filter(None, (_BILLING_LINE.sub("", text) for text in texts)))


def _blocks(content: str | list | None) -> list[Block]:
    return [TextBlock(type="text", text=content)] if isinstance(content, str) else content or []


def _parts(content: str | list | None) -> Iterator[Json]:
    for block in _blocks(content):
        match block:
            case TextBlock(text=text) | ToolReferenceBlock(tool_name=text):
                yield text_part(text)
            case ImageBlock(source=Base64Source(media_type=media_type, data=data)):
                yield image_part(f"data:{media_type};base64,{data}")
            case ImageBlock(source=UrlSource(url=url)):
                yield image_part(url)
            case DocumentBlock():
                yield from _document_parts(block)
            case FetchResultBlock(content=FetchedPage(url=url, content=document)):
                yield text_part(f"Fetched from {url}:")
                yield from _document_parts(document)
            case FetchResultBlock(content=FetchError(error_code=code)):
                yield text_part(f"[A page could not be fetched: {code}.]")
            case SearchResultBlock():
                yield text_part(f"{block.title} ({block.source})")
                yield from _parts(block.content)


def _document_parts(document: DocumentBlock) -> Iterator[Json]:
    yield from (text_part(text) for text in (document.title, document.context) if text)
    match document.source:
        case TextSource(data=text):
            yield text_part(text)
        case FileSource(data=data) | UrlSource(url=data):
            yield file_part(data, document.title)
        case ContentSource(content=content):
            yield from _parts(content)
