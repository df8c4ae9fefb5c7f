"""A reply's chunks as the output items of a response, and as the events that announce them."""

import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from ovenbird import Chunk, Logprob, Reply
from ovenbird.server.conversation import whole_object
from ovenbird.server.errors import ApiError, Overflow
from ovenbird.server.logprobs import logprob_entries, text_logprobs
from ovenbird.server.openai.errors import error_message
from ovenbird.server.openai.response_tools import Toolbox, custom_input
from ovenbird.server.request import Json, new_id

_Kind = Literal["message", "reasoning", "function_call", "custom_tool_call"]


@dataclass
class _Item:
    """The output item that is being written."""

    kind: _Kind
    index: int
    id: str
    fields: Json
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def is_call(self) -> bool:
        return self.kind in ("function_call", "custom_tool_call")

    @property
    def place(self) -> Json:
        content = {} if self.is_call else {"content_index": 0}
        return {"item_id": self.id, "output_index": self.index, **content}

    def part(self) -> Json:
        text = "".join(self.pieces)
        if self.kind == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": list(self.logprobs)}

    def body(self, status: str) -> Json:
        head = {"id": self.id, "type": self.kind, "status": status, **self.fields}
        if self.kind == "function_call":
            return head | {"arguments": "".join(self.pieces)}
        if self.kind == "custom_tool_call":
            return head | {"input": custom_input("".join(self.pieces))}
        return head | {"content": [] if status == "in_progress" else [self.part()]}


_ID_PREFIXES = {"message": "msg_", "reasoning": "rs_", "function_call": "fc_", "custom_tool_call": "ctc_"}
_EVENT_STEMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class ResponseWriter:
    """The writer of one reply as a response's events. After the last of them, `response` is the whole answer."""

    def __init__(self, described: Json, toolbox: Toolbox, dropped_fields: Callable[[Reply], Json]) -> None:
        self._toolbox = toolbox
        self._dropped_fields = dropped_fields
        empty = {"error": None, "incomplete_details": None, "usage": None}
        self.response: Json = described | empty | {"status": "in_progress", "output": []}
        self._numbers = itertools.count()
        self._places = itertools.count()
        self._item: _Item | None = None
        self._held_logprobs: list[Logprob] = []

    async def events(self, chunks: AsyncIterator[Chunk], progress: AsyncIterator[Json] | None) -> AsyncIterator[Json]:
        yield self._event("created", response=self.response)
        yield self._event("in_progress", response=self.response)
        if progress:
            async for counts in progress:
                yield self._event("in_progress", response=self.response, prompt_progress=counts)
        async for chunk in chunks:
            for event in self._write(chunk):
                yield event

    def still_in_progress(self) -> Json | None:
        return self._event("in_progress", response=self.response) if self.response["status"] == "in_progress" else None

    def failure(self, error: ApiError) -> Json:
        code = error.code if isinstance(error, Overflow) else "server_error"
        self.response = self.response | {"status": "failed", "error": {"code": code, "message": error_message(error)}}
        return self._event("failed", response=self.response)

    def _write(self, chunk: Chunk) -> Iterator[Json]:
        # Tokens can come before their text does, as with the first bytes of a character.
        self._held_logprobs += text_logprobs(chunk) or ()
        if chunk.reasoning:
            yield from self._append("reasoning", chunk.reasoning, summary=[])
        if chunk.text:
            yield from self._append("message", chunk.text, role="assistant")
        for call in chunk.tool_calls:
            if call.id:
                yield from self._close("completed")
                tool = self._toolbox.called(call.name or "")
                kind: _Kind = "custom_tool_call" if tool.is_custom else "function_call"
                yield from self._append(kind, call.arguments, call_id=call.id, **tool.naming())
            elif self._item and self._item.is_call:
                yield from self._append(self._item.kind, call.arguments)
        if chunk.reply:
            yield from self._finish(chunk.reply)

    def _append(self, kind: _Kind, text: str, **fields: object) -> Iterator[Json]:
        if self._item is None or self._item.kind != kind:
            yield from self._close("completed")
            self._item = _Item(kind, next(self._places), new_id(_ID_PREFIXES[kind]), fields)
            yield self._event("output_item.added", output_index=self._item.index, item=self._item.body("in_progress"))
            if not self._item.is_call:
                yield self._event("content_part.added", **self._item.place, part=self._item.part())
        entries = logprob_entries(self._held_logprobs)
        self._held_logprobs = []
        if kind == "custom_tool_call":  # Its input is a string inside the arguments, and is sent when that is whole.
            self._item.pieces.append(text)
        elif text:
            self._item.pieces.append(text)
            self._item.logprobs += entries
            extra = {"logprobs": entries} if kind == "message" else {}
            yield self._event(f"{_EVENT_STEMS[kind]}.delta", **self._item.place, delta=text, **extra)

    def _close(self, status: str) -> Iterator[Json]:
        item = self._item
        self._item = None
        if item is None:
            return
        if item.is_call and status == "completed" and whole_object("".join(item.pieces)) is None:
            # The engine has withdrawn the call. Every item that was added must end, but this one is no output.
            item.pieces.clear()
            yield self._event("output_item.done", output_index=item.index, item=item.body("incomplete"))
            return
        body = item.body(status)
        done = f"{_EVENT_STEMS[item.kind]}.done"
        if item.kind == "function_call":
            yield self._event(done, **item.place, name=body["name"], arguments=body["arguments"])
        elif item.kind == "custom_tool_call":
            yield self._event("custom_tool_call_input.delta", **item.place, delta=body["input"])
            yield self._event(done, **item.place, input=body["input"])
        else:
            part = item.part()
            yield self._event(done, **item.place, **{key: part[key] for key in ("text", "logprobs") if key in part})
            yield self._event("content_part.done", **item.place, part=part)
        self.response = self.response | {"output": [*self.response["output"], body]}
        yield self._event("output_item.done", output_index=item.index, item=body)

    def _finish(self, reply: Reply) -> Iterator[Json]:
        status = "incomplete" if reply.finish_reason == "length" else "completed"
        if self._item is None:
            yield from self._append("message", "", role="assistant")
        yield from self._close(status)
        usage = reply.usage
        self.response = self.response | {
            "status": status,
            "completed_at": int(time.time()) if status == "completed" else None,
            "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
            **self._dropped_fields(reply),
        }
        yield self._event(status, response=self.response)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}
