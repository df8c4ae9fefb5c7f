"""A reply so far, and the chunks in which its caller receives it."""

from collections import deque
from typing import Any

from ovenbird.chat.reply.reader import Delta, ReplyReader
from ovenbird.results import Chunk, Logprob, Reply, ToolCallDelta


class Output:
    """A reply's tokens so far, and its queue of chunks.

    `send` makes a chunk of what was added since the last. Unless it is `streaming`, only the last one is sent.

    With no stream and no stop strings, the tokens are read at the end, which is faster: the caches are warm then.
    """

    def __init__(
        self,
        reader: ReplyReader,
        logprobs: list[Logprob] | None,
        dropped: dict[int, dict[str, Any]],
        *,
        streaming: bool,
        has_stops: bool,
    ) -> None:
        self.reader = reader
        self.dropped = dropped  # the messages that were given up for this reply, by their indices
        self.streaming = streaming
        self.tokens: list[int] = []
        self.chunks: deque[Chunk] = deque()
        self.prompt_logprobs: list[Logprob | None] | None = None
        self._logprobs = logprobs
        self._eager = streaming or has_stops
        self._unread: list[int] = []
        self._deltas: list[Delta] = []
        self._sent = 0  # tokens that are in chunks

    def add(self, token: int, *, is_text: bool) -> None:
        self.tokens.append(token)
        if is_text:
            self._unread.append(token)
        if self._eager:
            self._read()

    def finish(self, *, complete: bool) -> None:
        self._read()
        self._deltas.append(self.reader.finish(complete=complete))

    def send(self, reply: Reply | None = None) -> None:
        text = reasoning = ""
        calls: list[ToolCallDelta] = []
        for delta in self._deltas:
            text += delta.text
            reasoning += delta.reasoning
            calls += delta.tool_calls
        self._deltas.clear()
        logprobs = None if self._logprobs is None else self._logprobs[self._sent :]
        of_prompt = None if self._sent else self.prompt_logprobs
        self.chunks.append(Chunk(text, self.tokens[self._sent :], logprobs, reasoning, calls, reply, of_prompt))
        self._sent = len(self.tokens)

    def _read(self) -> None:
        deltas = list(map(self.reader.push, self._unread))
        self._unread.clear()
        if self.streaming:
            self._deltas += deltas
