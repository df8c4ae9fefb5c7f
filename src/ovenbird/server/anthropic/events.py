"""A reply as a message's content blocks, whole or as the events of a stream."""

from collections.abc import Callable, Iterator

from ovenbird import Chunk, Reply
from ovenbird.server.conversation import parsed_arguments
from ovenbird.server.request import Json, new_id

_SIGNATURE = "unsigned"  # Nothing checks it, but a thinking block must have one.
# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    """The writer of one reply as a message, whole or as events."""

    def __init__(self, model: str, max_tokens: int | None, dropped_fields: Callable[[Reply], Json]) -> None:
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens
        self._dropped_fields = dropped_fields
        self._index = -1
        self._open_kind: str | None = None

    def whole(self, reply: Reply) -> Json:
        content: list[Json] = []
        if reply.reasoning:
            content.append(_thinking(reply.reasoning))
        if reply.text:
            content.append({"type": "text", "text": reply.text})
        content += [_tool_use(call.id, call.name, parsed_arguments(call) or {}) for call in reply.tool_calls]
        return self._head | {"content": content, **self._ending(reply), **self._totals(reply)}

    def start(self, prompt_tokens: int) -> Json:
        """How much of the prompt is cached is known only later, so the last usage corrects this one."""
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return {"type": "message_start", "message": message}

    def events(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.reasoning:
            yield from self._continue(_thinking(""), chunk.reasoning)
        if chunk.text:
            yield from self._continue({"type": "text", "text": ""}, chunk.text)
        for call in chunk.tool_calls:
            if call.id:
                yield from self._open(_tool_use(call.id, call.name or "", {}))
            if call.arguments:
                yield self._delta("tool_use", call.arguments)
        if chunk.reply:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._ending(chunk.reply), **self._totals(chunk.reply)}
            yield {"type": "message_stop"}

    def _continue(self, empty_block: Json, text: str) -> Iterator[Json]:
        if self._open_kind != empty_block["type"]:
            yield from self._open(empty_block)
        yield self._delta(empty_block["type"], text)

    def _open(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._index += 1
        self._open_kind = block["type"]
        yield {"type": "content_block_start", "index": self._index, "content_block": block}

    def _delta(self, kind: str, text: str) -> Json:
        delta_type, field = _DELTAS[kind]
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": delta_type, field: text}}

    def _close(self) -> Iterator[Json]:
        if self._open_kind == "thinking":
            signature = {"type": "signature_delta", "signature": _SIGNATURE}
            yield {"type": "content_block_delta", "index": self._index, "delta": signature}
        if self._open_kind:
            yield {"type": "content_block_stop", "index": self._index}
        self._open_kind = None

    def _totals(self, reply: Reply) -> Json:
        return {"usage": _usage(reply), **self._dropped_fields(reply)}

    def _ending(self, reply: Reply) -> Json:
        stop_string = reply.stop_string if reply.finish_reason == "stop" else None
        if reply.finish_reason == "length":
            is_asked_for = reply.usage.completion_tokens == self._max_tokens
            reason = "max_tokens" if is_asked_for else "model_context_window_exceeded"
        elif reply.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_string}


def _thinking(text: str) -> Json:
    return {"type": "thinking", "thinking": text, "signature": _SIGNATURE if text else ""}


def _tool_use(call_id: str, name: str, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def _usage(reply: Reply) -> Json:
    """Here `input_tokens` leaves out the cached ones."""
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
