"""Drafts from a smaller model with the same vocabulary."""

import math

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Program
from ovenbird.base.errors import OptionError
from ovenbird.base.memory import Account
from ovenbird.generation.drawing import draw, log_normaliser
from ovenbird.loading.model import Model
from ovenbird.runtime.forward import forward_pass
from ovenbird.runtime.job import Job
from ovenbird.runtime.scheduler import Scheduler
from ovenbird.runtime.sequence import Sequence
from ovenbird.runtime.step import step
from ovenbird.settings import Settings

_MIN_CONFIDENCE = math.log(0.5)  # a draft ends once the small model itself doubts that all of it is right


def check_can_draft(model: Model, target: Model) -> None:
    pairs = zip(model.vocabulary.spellings, target.vocabulary.spellings, strict=False)  # padding may differ
    if not model.can_generate or any(ours != theirs for ours, theirs in pairs):
        message = f"draft: {model.name} does not have the vocabulary of {target.name}; choose one that does"
        raise OptionError(message, field="draft")


class DraftModel:
    """A scheduler of its own. It runs inside the main model's step, so it needs no driver."""

    def __init__(self, model: Model, program: Program, target: Model, account: Account) -> None:
        self.size = min(model.vocabulary_size, target.vocabulary_size)
        self.scheduler = Scheduler(program, account)
        self._forward = forward_pass(program, model.graph)

    def complete(self, job: Job) -> None:
        self.scheduler.add(job)
        while not job.done:
            step(self.scheduler, self._forward)
        if job.error:
            raise job.error


class ModelDrafter:
    """One reply's sequence in the draft model."""

    patience = 4

    def __init__(self, model: DraftModel, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._sequence = model.scheduler.cache.new_sequence()
        self._checked = 0

    def draft(self, tokens: list[int], count: int) -> list[int]:
        model = self._model
        if len(tokens) + count > model.scheduler.limits.context or max(tokens[self._checked :]) >= model.size:
            return []
        self._checked = len(tokens) - 1
        self._sequence.assign(tokens)
        self._sequence.set_checkpoints([len(tokens)])
        model.complete(_Drafting(self._sequence, self._settings, model.size, len(tokens) + count))
        return self._sequence.tokens[len(tokens) :]

    def close(self) -> None:
        self._model.scheduler.cache.close(self._sequence)


class _Drafting(Job):
    """Extends its sequence up to `stop`. It draws with the reply's seed, which makes agreement likelier."""

    def __init__(self, sequence: Sequence, settings: Settings, size: int, stop: int) -> None:
        super().__init__(sequence, len(sequence.tokens) - 1)
        self._settings = settings
        self._size = size
        self._stop = stop
        self._confidence = 0.0

    def receive(self, span: Span, rows: np.ndarray, seconds: float) -> bool:
        if not span.outputs:
            return False
        logits = rows[0, : self._size]
        self.first_output += 1
        token = draw(logits.copy(), self._settings, self.first_output)
        self.sequence.append(token)
        self._confidence += logits.item(token) - log_normaliser(logits)
        return len(self.sequence.tokens) == self._stop or self._confidence < _MIN_CONFIDENCE
