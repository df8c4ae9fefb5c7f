"""The job that writes a reply."""

import time
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.tokens import Placeholder
from ovenbird.generation.output import Output
from ovenbird.generation.prompt_scores import PromptScorer, Scores
from ovenbird.generation.sampler import Sampler, logprob
from ovenbird.generation.speculation.rounds import Round, Speculation
from ovenbird.media.inputs import MediaInputs
from ovenbird.results import FinishReason, Progress, Reply, Timings, Usage
from ovenbird.runtime.job import Errand, Job
from ovenbird.runtime.sequence import Sequence
from ovenbird.settings import Settings
from ovenbird.vocabulary.vocabulary import Vocabulary

MAX_UNREAD_CHUNKS = 256  # a stream that is this far ahead of its reader waits for it

# The next prompt often repeats this one up to its last few tokens, where a template opens the assistant's turn.
_PROMPT_TAIL = 8


@dataclass(frozen=True, kw_only=True)
class Prompt:
    """The request for a reply. `room` is the most tokens that it may have, and `started` the time of the call."""

    tokens: list[int]
    room: int
    settings: Settings
    vocabulary: Vocabulary
    started: float
    media: MediaInputs | None = None
    scorer: PromptScorer | None = None


@dataclass(slots=True)
class _Meter:
    prefill: float = 0.0
    decode: float = 0.0
    first_token: float = 0.0
    prompt_computed: int = 0
    prompt_reached: int = 0


class Generation(Job):
    """The job that writes a reply.

    Its output gets a chunk for each step if it is streaming, and in any case the last, which has the `reply`.
    """

    persistent = True

    def __init__(
        self, sequence: Sequence, prompt: Prompt, sampler: Sampler, output: Output, speculation: Speculation | None
    ) -> None:
        super().__init__(sequence, 0 if prompt.scorer else len(prompt.tokens) - 1)
        self.streaming = output.streaming
        self.speculates = speculation is not None
        self.drafts_in_cache = speculation is not None and speculation.writes_cache
        self.tokens = output.tokens
        self.chunks = output.chunks
        self.reader = output.reader
        self.reply: Reply | None = None
        self._prompt = prompt
        self._sampler = sampler
        self._output = output
        self._speculation = speculation
        self._round: Round | None = None
        self._reason: FinishReason | None = None
        self._meter = _Meter()
        if prompt.scorer:
            output.prompt_logprobs = prompt.scorer.scores

    @property
    def progress(self) -> Progress:
        """Any thread may read it. What the cache had is known after the first step."""
        reached = self._meter.prompt_reached
        cached = max(0, reached - self._meter.prompt_computed)
        return Progress(len(self._prompt.tokens), reached, cached, len(self.tokens))

    def begin(self) -> None:
        sequence = self.sequence
        sequence.assign(self._prompt.tokens)
        sequence.prompt_ends.add(len(sequence.tokens))
        if sequence.computed > self.first_output:
            sequence.truncate(self.first_output)
        if sequence.pending > 1:
            sequence.set_branch_points([max(sequence.computed, len(sequence.tokens) - _PROMPT_TAIL)])
        if self._prompt.scorer:
            self._prompt.scorer.begin()

    def is_ready(self) -> bool:
        scorer = self._prompt.scorer
        if scorer is None or self.tokens:
            return True
        is_ready = scorer.catch_up()
        self.first_output = len(scorer.scores) - 1
        return is_ready

    def draft(self, costs: list[float]) -> list[int]:
        if not (self._speculation and self.tokens):
            return []
        room = self._prompt.room - len(self.tokens)
        self._round = self._speculation.round(self, costs[:room], self._choose)
        return next(self._round)

    def prepare(self, positions: range) -> Errand | None:
        return self._prompt.media.prepare(positions) if self._prompt.media else None

    def fill_inputs(self, span: Span, inputs: Arrays) -> None:
        if self._prompt.media:
            self._prompt.media.fill(span, inputs)

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        logits = rows["logits"]
        if self.tokens:
            self._meter.decode += seconds
        else:
            self._meter.prefill += seconds
            self._meter.prompt_computed += len(span.tokens)
            self._meter.prompt_reached = span.stop
            logits = self._score_prompt(logits)
        if not len(logits):
            return False
        if self._prompt.room:
            self._extend(logits)
        else:
            self._reason = "length"
        if self.streaming and not self._reason:
            self._output.send()
            self.paused = len(self.chunks) >= MAX_UNREAD_CHUNKS
        return self._reason is not None

    def conclude(self) -> None:
        if self._prompt.scorer:
            self._prompt.scorer.close()
        if self._speculation:
            self._round = None
            self.sequence.keep_draft(0)
            self._speculation.close()
        self._output.finish(complete=self._reason == "stop")
        self.reply = self._reply()
        if self._sampler.constraint and self._reason == "stop" and not self.reader.stopped:
            self._sampler.constraint.check(self.reader.whole.text, self.reader.tool_calls)
        if not self.error:
            self._output.send(self.reply)

    def _score_prompt(self, rows: np.ndarray) -> np.ndarray:
        """Take the rows that predict tokens of the prompt, and return the rest."""
        prompt = self._prompt
        scored = prompt.tokens[self.first_output + 1 : self.first_output + 1 + len(rows)]
        if prompt.scorer:
            scores: Scores = []
            for logits, token in zip(rows, scored, strict=False):
                entry = logprob(logits, token, prompt.scorer.alternatives, prompt.vocabulary)
                scores.append(None if isinstance(token, Placeholder) else entry)
            prompt.scorer.extend(scores)
        self.first_output += len(scored)
        return rows[len(scored) :]

    def _extend(self, rows: np.ndarray) -> None:
        """Add the token that the first row predicts, and those of a draft that the other rows confirm."""
        if self._round is None:
            token, _ = self._choose(rows[0])
            self.sequence.append(token)
            return
        with suppress(StopIteration):
            self._round.send(rows)
        self._round = None

    def _choose(self, logits: np.ndarray) -> tuple[int, bool]:
        self.first_output += 1
        token = self._sampler.sample(logits, self.first_output)
        self._reason = self._accept(token)
        if not self._meter.first_token:
            self._meter.first_token = time.perf_counter() - self._prompt.started
        return token, self._reason is not None

    def _accept(self, token: int) -> FinishReason | None:
        prompt = self._prompt
        is_end = token in prompt.vocabulary.end_ids and not prompt.settings.ignore_eos
        self._output.add(token, is_text=not is_end)
        if is_end or self.reader.stopped or self._sampler.done:
            return "stop"
        return "length" if len(self.tokens) == prompt.room else None

    def _reply(self) -> Reply:
        reader = self.reader
        meter = self._meter
        cached = max(0, meter.prompt_reached - meter.prompt_computed)
        drafts = (self._speculation.drafted, self._speculation.accepted) if self._speculation else (0, 0)
        total = time.perf_counter() - self._prompt.started
        prefill = meter.prefill + (self._prompt.media.seconds if self._prompt.media else 0)
        return Reply(
            text=reader.text,
            tokens=self.tokens.copy(),
            finish_reason="tool_calls" if self._reason == "stop" and reader.tool_calls else self._reason or "cancelled",
            logprobs=self._sampler.logprobs,
            reasoning=reader.reasoning,
            tool_calls=list(reader.tool_calls),
            usage=Usage(len(self._prompt.tokens), cached, len(self.tokens), reader.reasoning_tokens, *drafts),
            timings=Timings(prefill, meter.decode, self._sampler.seconds, meter.first_token or total, total),
            dropped_messages=len(self._output.dropped),
            dropped=list(self._output.dropped.values()),
            dropped_indices=list(self._output.dropped),
            prompt_logprobs=self._output.prompt_logprobs,
            stop_string=reader.stop_string,
        )
