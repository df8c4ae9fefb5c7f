"""/v1/completions"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import Field

from ovenbird import Chunk, Engine, Reply
from ovenbird.server import limits
from ovenbird.server.errors import ApiError
from ovenbird.server.openai.choices import ChoicesRequest
from ovenbird.server.openai.generation import Prompt, finite, text_logprobs
from ovenbird.server.openai.request import Json, Texts, listed


class CompletionRequest(ChoicesRequest):
    INPUT, ID_PREFIX, OBJECT, STREAMED_OBJECT = "prompt", "cmpl-", "text_completion", "text_completion"
    NEUTRAL: ClassVar = {**ChoicesRequest.NEUTRAL, "best_of": 1, "suffix": ""}

    prompt: Texts = Field(examples=["Once upon a time"])
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    echo: bool = False

    def prompts(self) -> Sequence[Prompt]:
        prompts = listed(self.prompt)
        if len(prompts) * self.n > limits.CHOICES:
            raise ApiError(f"{len(prompts) * self.n:,} choices are over the limit of {limits.CHOICES}", param="prompt")
        return prompts

    def settings(self) -> Json:
        if self.echo and self.logprobs is not None:
            raise ApiError(
                "a prompt's own log-probabilities are not reported; leave out echo or logprobs", param="echo"
            )
        return {"max_tokens": self.max_tokens, "logprobs": self.logprobs}

    def choice(self, engine: Engine, index: int) -> "_TextChoice":
        prompt = listed(self.prompt)[index // self.n]
        return _TextChoice(prompt if isinstance(prompt, str) else engine.tokenizer.decode(prompt), self.echo)


class _TextChoice:
    def __init__(self, prompt: str, echo: bool) -> None:
        self._echo = prompt if echo else ""
        self._offset = len(prompt)

    def opening(self) -> Iterator[Json]:
        if self._echo:
            yield {"text": self._echo}

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        if chunk.text or chunk.logprobs or chunk.reply:
            ending = chunk.reply.finish_reason if chunk.reply else None
            yield {"text": chunk.text, "logprobs": self._logprobs(chunk), "finish_reason": ending}

    def whole(self, reply: Reply) -> Json:
        return {
            "text": self._echo + reply.text,
            "logprobs": self._logprobs(reply),
            "finish_reason": reply.finish_reason,
        }

    def _logprobs(self, source: Chunk | Reply) -> Json | None:
        logprobs = text_logprobs(source)
        if logprobs is None:
            return None
        offsets = []
        for chosen in logprobs:
            offsets.append(self._offset)
            self._offset += len(chosen.text)
        return {
            "tokens": [chosen.text for chosen in logprobs],
            "token_logprobs": [finite(chosen) for chosen in logprobs],
            "top_logprobs": [{one.text: finite(one) for one in (*top.alternatives, top)} for top in logprobs],
            "text_offset": offsets,
        }
