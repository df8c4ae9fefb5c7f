"""The job that writes a reply."""

import time
from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.chat.reply.reader import Delta, ReplyReader
from ovenbird.generation.sampler import Penalties, draw, largest, log_normaliser
from ovenbird.generation.speculation import Speculation
from ovenbird.results import Chunk, FinishReason, Logprob, Reply, Timings, ToolCallDelta, Usage
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.chat.constraints import Constraint

# The next prompt often repeats this one up to its last few tokens, where a template opens the assistant's turn.
_PROMPT_TAIL = 8


@dataclass(frozen=True, kw_only=True)
class Request:
    """All that a reply needs, made ready on the caller's thread. `room` is the most tokens that it may have."""

    prompt: list[int]
    room: int
    settings: Settings
    vocabulary: Vocabulary
    reader: ReplyReader
    has_stops: bool
    penalties: Penalties | None
    constraint: "Constraint | None"
    speculation: Speculation | None
    dropped_messages: int
    started: float


class Generation(Job):
    """`chunks` gets one chunk for each step if `streaming`, and in any case the last, which has the `reply`."""

    def __init__(self, sequence: Sequence, request: Request, *, streaming: bool) -> None:
        sequence.assign(request.prompt)
        super().__init__(sequence, len(request.prompt) - 1)
        if sequence.pages.length < self.wanted:
            sequence.marks = {max(sequence.pages.length, len(request.prompt) - _PROMPT_TAIL)}
        self.request = request
        self.streaming = streaming
        self.speculates = request.speculation is not None
        self.tokens: list[int] = []
        self.chunks: deque[Chunk] = deque()
        self.reply: Reply | None = None
        self._reason: FinishReason | None = None
        self._logprobs: list[Logprob] | None = None if request.settings.logprobs is None else []
        self._end_ids = () if request.settings.ignore_eos else request.vocabulary.end_ids
        self._unread: list[int] = []
        self._deltas: list[Delta] = []
        self._sent = 0  # tokens that are in chunks
        self._prompt_computed = self._prompt_reached = 0
        self._prefill = self._decode = self._sampling = self._first_token = 0.0

    def guess(self) -> list[int]:
        speculation, sequence = self.request.speculation, self.sequence
        is_decoding = self.tokens and sequence.pages.length == self.wanted == len(sequence.tokens) - 1
        if not (speculation and is_decoding):
            return []
        return speculation.guess(sequence.tokens, self.request.room - len(self.tokens) - 1)

    def receive(self, span: Span, rows: np.ndarray, seconds: float) -> bool:
        if self.tokens:
            self._decode += seconds
        else:
            self._prefill += seconds
            self._prompt_computed += len(span.tokens)
            self._prompt_reached = span.stop
        if not span.outputs:
            return False
        if not self.request.room:
            self._reason = "length"
            return True

        guess = self.sequence.tokens[self.wanted + 1 :]
        right = 0
        for logits in rows:  # each row is right only if the guessed tokens before it were
            token = self._sample(logits)
            self._reason = self._accept(token)
            if self._reason or right == len(guess) or token != guess[right]:
                break
            right += 1
        if guess and self.request.speculation:
            self.request.speculation.learn(len(guess), right)
            self._drop_guess()
        else:
            self.sequence.tokens.append(token)
        if self.streaming and not self._reason:
            self.chunks.append(self._chunk())
        return self._reason is not None

    def conclude(self) -> None:
        request, reader, speculation = self.request, self.request.reader, self.request.speculation
        if speculation:
            self._drop_guess()
            speculation.close()
        self._read()
        self._deltas.append(reader.finish())
        reason = "tool_calls" if self._reason == "stop" and reader.tool_calls else self._reason or "cancelled"
        cached = max(0, self._prompt_reached - self._prompt_computed)
        drafts = (speculation.drafted, speculation.accepted) if speculation else (0, 0)
        total = time.perf_counter() - request.started
        self.reply = Reply(
            text=reader.text,
            tokens=self.tokens.copy(),
            finish_reason=reason,
            logprobs=self._logprobs,
            reasoning=reader.reasoning,
            tool_calls=list(reader.tool_calls),
            usage=Usage(len(request.prompt), cached, len(self.tokens), reader.reasoning_tokens, *drafts),
            timings=Timings(self._prefill, self._decode, self._sampling, self._first_token or total, total),
            dropped_messages=request.dropped_messages,
        )
        if not self.error:
            self.chunks.append(self._chunk())

    def _sample(self, logits: np.ndarray) -> int:
        request, started = self.request, time.perf_counter()
        scores = request.penalties.adjusted(logits) if request.penalties else logits
        if scores is logits and (self._logprobs is not None or not logits.flags.writeable):
            scores = logits.copy()
        if request.constraint:
            request.constraint.mask(scores)
        token = draw(scores, request.settings, self.wanted + 1)
        if request.constraint:
            request.constraint.accept(token)
        if request.penalties:
            request.penalties.accept([token])
        if self._logprobs is not None:
            self._logprobs.append(_logprob(logits, token, request.settings.logprobs or 0, request.vocabulary))
        now = time.perf_counter()
        self._sampling += now - started
        self._first_token = self._first_token or now - request.started
        return token

    def _accept(self, token: int) -> FinishReason | None:
        request = self.request
        self.tokens.append(token)
        self.wanted += 1
        if token in self._end_ids:
            return "stop"
        self._unread.append(token)
        if self.streaming or request.has_stops:  # otherwise all are read at the end, when the caches are warm
            self._read()
        if request.reader.stopped or (request.constraint and request.constraint.done):
            return "stop"
        return "length" if len(self.tokens) == request.room else None

    def _read(self) -> None:
        deltas = list(map(self.request.reader.push, self._unread))
        self._unread.clear()
        if self.streaming:
            self._deltas += deltas

    def _drop_guess(self) -> None:
        """Leave in the sequence only what was really sampled, with the last token still to compute."""
        if self.tokens:
            self.sequence.truncate(self.wanted)
            self.sequence.tokens[self.wanted :] = self.tokens[-1:]

    def _chunk(self) -> Chunk:
        text = reasoning = ""
        calls: list[ToolCallDelta] = []
        for delta in self._deltas:
            text += delta.text
            reasoning += delta.reasoning
            calls += delta.tool_calls
        self._deltas.clear()
        sent, self._sent = self._sent, len(self.tokens)
        logprobs = None if self._logprobs is None else self._logprobs[sent:]
        return Chunk(text, self.tokens[sent:], logprobs, reasoning, calls, self.reply)


def _logprob(logits: np.ndarray, token: int, alternatives: int, vocabulary: Vocabulary) -> Logprob:
    normaliser = log_normaliser(logits)

    def entry(token: int, others: list[Logprob]) -> Logprob:
        spelling = vocabulary.token_bytes(token)
        return Logprob(token, spelling.decode(errors="replace"), spelling, float(logits[token]) - normaliser, others)

    likeliest = largest(logits, alternatives).tolist() if alternatives else []
    return entry(token, [entry(other, []) for other in likeliest])
