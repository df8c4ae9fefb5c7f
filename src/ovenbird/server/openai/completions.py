"""/v1/completions"""

import codecs
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import Field

from ovenbird import Chunk, Engine, Logprob, Reply, Tokenizer
from ovenbird.server import limits
from ovenbird.server.conversation import TopLogprobs
from ovenbird.server.errors import ApiError
from ovenbird.server.generate import Infill, Prompt
from ovenbird.server.logprobs import finite, text_logprobs
from ovenbird.server.openai.choices import ChoicesRequest
from ovenbird.server.openai.content import ResponseFormat
from ovenbird.server.request import Json, Texts, listed
from ovenbird.server.served import Served


class CompletionRequest(ChoicesRequest):
    """A request to continue raw texts or token ids."""

    INPUT = "prompt"
    ID_PREFIX = "cmpl-"
    OBJECT = STREAMED_OBJECT = "text_completion"
    EMPTY_PIECE: ClassVar = {"text": ""}
    NEUTRAL: ClassVar = {**ChoicesRequest.NEUTRAL, "suffix": "", "tools": []}
    SHAPED_FIELDS: ClassVar = {"json_schema": "response_format"}
    DEFAULTS: ClassVar = {"max_tokens": 16}

    prompt: Texts = Field(examples=["Once upon a time"])
    suffix: str | None = None
    logprobs: TopLogprobs | None = None
    echo: bool = False
    response_format: ResponseFormat | None = None

    async def prompts(self, served: Served[Engine]) -> Sequence[Prompt]:
        prompts = listed(self.prompt)
        if len(prompts) * self.n > limits.CHOICES:
            raise ApiError(f"{len(prompts) * self.n:,} choices are over the limit of {limits.CHOICES}", field="prompt")
        if self.suffix is None:
            return prompts
        prefixes = [prompt for prompt in prompts if isinstance(prompt, str)]
        if self.echo or not prefixes:
            raise ApiError("this needs a prompt that is text, and no echo", field="suffix")
        return [Infill(prefix, self.suffix) for prefix in prefixes]

    def shaped_settings(self) -> Json:
        return {
            "logprobs": self.logprobs,
            "prompt_logprobs": self.logprobs if self.echo else None,
            **(self.response_format.settings() if self.response_format else {}),
        }

    def choice(self, engine: Engine, prompt: Prompt, tokens: list[int]) -> "_TextChoice":
        if isinstance(prompt, Infill):
            prompt = prompt.prefix
        text = prompt if isinstance(prompt, str) else engine.tokenizer.decode(tokens)
        return _TextChoice(engine.tokenizer, text, tokens, echo=self.echo, scored=self.logprobs is not None)


class _TextChoice:
    def __init__(self, tokenizer: Tokenizer, prompt: str, tokens: list[int], *, echo: bool, scored: bool) -> None:
        self._tokenizer = tokenizer
        self._prompt = prompt
        self._tokens = tokens
        self._echo = echo
        self._scored = scored
        self._offset = len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def opening(self) -> Iterator[Json]:
        if self._echo and not self._scored:
            self._echo = False
            yield {"text": self._prompt}

    def pieces(self, chunk: Chunk) -> Iterator[Json]:
        if self._echo:
            self._echo = False
            yield {"text": self._prompt, "logprobs": self._prompt_logprobs(chunk)}
        if chunk.text or chunk.logprobs or chunk.reply:
            ending = chunk.reply.finish_reason if chunk.reply else None
            yield {"text": chunk.text, "logprobs": self._logprobs(chunk), "finish_reason": ending}

    def whole(self, reply: Reply) -> Json:
        logprobs = self._logprobs(reply)
        if self._echo and logprobs:
            logprobs = {key: first + logprobs[key] for key, first in self._prompt_logprobs(reply).items()}
        text = self._prompt + reply.text if self._echo else reply.text
        return {"text": text, "logprobs": logprobs, "finish_reason": reply.finish_reason}

    def _logprobs(self, source: Chunk | Reply) -> Json | None:
        # With `echo` they are read by position, as lm-evaluation-harness does, so even an end token keeps its place.
        logprobs = source.logprobs if self._echo else text_logprobs(source)
        if logprobs is None:
            return None
        return _columns(logprobs) | {"text_offset": [self._advance(chosen.bytes) for chosen in logprobs]}

    def _advance(self, piece: bytes) -> int:
        """The offset of the character that `piece` begins in."""
        self._offset += len(self._decoder.decode(piece[:1]))
        unfinished, _ = self._decoder.getstate()
        start = self._offset if unfinished or not piece else self._offset - 1
        self._offset += len(self._decoder.decode(piece[1:]))
        return start

    def _prompt_logprobs(self, source: Chunk | Reply) -> Json:
        """Nothing comes before the first token, so it has no score."""
        tokenizer = self._tokenizer
        first, *rest = self._tokens
        columns = _columns([scored for scored in source.prompt_logprobs or () if scored])
        has_unwritten_bos = first == tokenizer.bos_id and not self._prompt.startswith(tokenizer.decode([first]))
        return {
            "tokens": [_spelling(tokenizer.piece(first)), *columns["tokens"]],
            "token_logprobs": [None, *columns["token_logprobs"]],
            "top_logprobs": [None, *columns["top_logprobs"]],
            "text_offset": [0, *tokenizer.offsets(rest)] if has_unwritten_bos else tokenizer.offsets(self._tokens),
        }


def _columns(logprobs: Sequence[Logprob]) -> Json:
    return {
        "tokens": [_spelling(chosen.bytes) for chosen in logprobs],
        "token_logprobs": [finite(chosen) for chosen in logprobs],
        "top_logprobs": [_top(chosen) for chosen in logprobs],
    }


def _top(chosen: Logprob) -> dict[str, float]:
    top = {_spelling(one.bytes): finite(one) for one in reversed(chosen.alternatives)}  # Of two alike, the likelier.
    return dict(reversed(top.items())) | {_spelling(chosen.bytes): finite(chosen)}


def _spelling(piece: bytes) -> str:
    """A part of a character is written as OpenAI writes it."""
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
