"""The frame of chat and text completions: `n` choices and their usage, at once or as a stream."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from pydantic import Field

from ovenbird import Chunk, Engine, Reply
from ovenbird.server import limits
from ovenbird.server.catalog import Catalog
from ovenbird.server.openai.generation import GenerationRequest, Prompt
from ovenbird.server.openai.request import Answer, Json, Shape, new_id


class Choice(Protocol):
    """How an endpoint spells one reply: streamed, as an opening and then pieces, or whole."""

    def opening(self) -> Iterable[Json]: ...

    def pieces(self, chunk: Chunk) -> Iterable[Json]: ...

    def whole(self, reply: Reply) -> Json: ...


class StreamOptions(Shape):
    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    STREAMED_OBJECT: ClassVar[str]

    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream_options: StreamOptions = StreamOptions()

    @abstractmethod
    def prompts(self) -> Sequence[Prompt]: ...

    @abstractmethod
    def settings(self) -> Json: ...

    @abstractmethod
    def choice(self, engine: Engine, index: int) -> Choice: ...

    async def answer(self, catalog: Catalog) -> Answer:
        served, prompts = catalog.find(self.model, "chat"), self.prompts()
        count = len(prompts) * self.n
        kind = self.STREAMED_OBJECT if self.stream else self.OBJECT
        head: Json = {"id": new_id(self.ID_PREFIX), "object": kind, "created": int(time.time()), "model": served.name}
        if self.stream_options.include_usage:
            head["usage"] = None
        finished: dict[int, Reply] = {}
        async with self.generating(catalog, served, prompts, self.settings(), self.n) as chunks:
            choices = [self.choice(served.runner, index) for index in range(count)]
            for index, choice in enumerate(choices if self.stream else ()):
                for piece in choice.opening():
                    yield head | {"choices": [_indexed(index, piece)]}
            async for index, chunk in chunks:
                for piece in choices[index].pieces(chunk) if self.stream else ():
                    yield head | {"choices": [_indexed(index, piece)]}
                if chunk.reply:
                    finished[index] = chunk.reply
        replies = [finished[index] for index in range(count)]
        if not self.stream:
            whole = [_indexed(index, choices[index].whole(reply)) for index, reply in enumerate(replies)]
            yield head | {"choices": whole, "usage": self._usage(replies)}
        elif self.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage(replies)}

    def _usage(self, replies: Sequence[Reply]) -> Json:
        """A prompt counts once, however many choices it has."""
        each = [reply.usage for reply in replies]
        prompt = sum(usage.prompt_tokens for usage in each[:: self.n])
        completion = sum(usage.completion_tokens for usage in each)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in each[:: self.n])},
            "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in each)},
        }


def _indexed(index: int, choice: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | choice
