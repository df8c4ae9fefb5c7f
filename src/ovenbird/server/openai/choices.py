"""The frame of chat and text completions: `n` choices and their usage, at once or as a stream."""

import time
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, Protocol

from pydantic import Field

from ovenbird import Chunk, Engine, Reply
from ovenbird.server import limits
from ovenbird.server.generate import Prompt, generate, timings
from ovenbird.server.request import Answer, Json, Shape, new_id
from ovenbird.server.sampling import GenerationRequest
from ovenbird.server.served import Served


class Choice(Protocol):
    """A route's spelling of one reply: streamed, as an opening and then pieces, or whole."""

    def opening(self) -> Iterable[Json]: ...

    def pieces(self, chunk: Chunk) -> Iterable[Json]: ...

    def whole(self, reply: Reply) -> Json: ...


class StreamOptions(Shape):
    """The extras that a stream should carry."""

    include_usage: bool | None = None


class ChoicesRequest(GenerationRequest):
    """A request for `n` replies to each of its prompts."""

    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    STREAMED_OBJECT: ClassVar[str]
    EMPTY_PIECE: ClassVar[Json]

    n: int = Field(1, ge=1, le=limits.CHOICES)
    stream_options: StreamOptions = StreamOptions()
    return_progress: bool = False

    @abstractmethod
    async def prompts(self, served: Served[Engine]) -> Sequence[Prompt]: ...

    @abstractmethod
    def choice(self, engine: Engine, prompt: Prompt, tokens: list[int]) -> Choice: ...

    async def respond(self, served: Served[Engine]) -> Answer:
        prompts = await self.prompts(served)
        kind = self.STREAMED_OBJECT if self.stream else self.OBJECT
        head: Json = {"id": new_id(self.ID_PREFIX), "object": kind, "created": int(time.time()), "model": served.name}
        if self.stream_options.include_usage:
            head["usage"] = None

        async with generate(served, prompts, self.settings(served.settings), self.n) as replies:
            choices = [
                self.choice(served.runner, prompt, tokens)
                for prompt, tokens in zip(prompts, replies.prompt_tokens, strict=True)
                for _ in range(self.n)
            ]
            if not self.stream:
                finished = await replies.finished()
                whole = await served.run(_whole, choices, finished)
                yield head | {"choices": whole, "usage": self._usage(finished), **self.dropped_fields(finished[0])}
                return

            yield {}
            for index, choice in enumerate(choices):
                for piece in choice.opening():
                    yield head | {"choices": [_indexed(index, piece)]}
            if self.return_progress:
                async for progress in replies.prompt_progress():
                    yield head | {"choices": [_indexed(0, self.EMPTY_PIECE)], "prompt_progress": progress}
            ended: dict[int, Reply] = {}
            async for index, chunk in replies:
                ending = self.dropped_fields(chunk.reply) if chunk.reply else {}
                if chunk.reply and self.return_progress:
                    ending["timings"] = timings(chunk.reply)
                for piece in choices[index].pieces(chunk):
                    yield head | {"choices": [_indexed(index, piece)], **ending}
                if chunk.reply:
                    ended[index] = chunk.reply
        if self.stream_options.include_usage:
            yield head | {"choices": [], "usage": self._usage([ended[index] for index in sorted(ended)])}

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


def _whole(choices: Sequence[Choice], replies: Sequence[Reply]) -> list[Json]:
    return [_indexed(index, choice.whole(replies[index])) for index, choice in enumerate(choices)]


def _indexed(index: int, choice: Json) -> Json:
    return {"index": index, "logprobs": None, "finish_reason": None} | choice
