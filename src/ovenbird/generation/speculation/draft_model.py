"""Drafts from a smaller model with the same vocabulary."""

import os
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import OptionError
from ovenbird.base.options import Options
from ovenbird.generation.speculation.drafter import Drafter, Guess, guess_from
from ovenbird.loading.model import Model
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import locate
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Namespace, Sequence
from ovenbird.settings import Settings


def load_draft_model(name: str | os.PathLike[str], target: Model, options: Options) -> Model:
    quantize = options.quantize if locate(name).format.quantizable else None
    model = load_model(name, replace(options, quantize=quantize, context_length=None))
    pairs = zip(model.vocabulary.spellings, target.vocabulary.spellings, strict=False)  # padding may differ
    if not model.can_generate or any(ours != theirs for ours, theirs in pairs):
        message = f"draft: {model.name} does not have the vocabulary of {target.name}; choose one that does"
        raise OptionError(message, field="draft")
    return model


class ModelDrafter(Drafter):
    """One reply's sequence in a draft model. `size` is the number of tokens that both models have."""

    def __init__(self, runner: ModelRunner, size: int, settings: Settings) -> None:
        self._driver = runner.driver
        self._size = size
        self._settings = settings
        self._sequence: Sequence | None = None
        self._tokens: list[int] = []

    def guesses(self, job: Job) -> Iterator[Guess]:
        sequence = job.sequence
        # The draft model is shown padding in place of media, and of tokens that it lacks.
        self._tokens += [int(token) if token < self._size else 0 for token in sequence.tokens[len(self._tokens) :]]
        self._sequence = self._sequence or self._driver.new_sequence(Namespace(salt=sequence.namespace.salt))
        tokens = self._tokens.copy()
        while len(tokens) < self._driver.limits.context:
            step = _NextLogits(self._sequence, tokens, self._size, certain=len(self._tokens))
            step.persistent = not self._sequence.tokens  # the prompt, which is worth having after a restart
            self._driver.run([step])
            guess = guess_from(step.logits, self._settings, len(tokens))
            tokens.append(guess.token)
            yield guess

    def close(self) -> None:
        if self._sequence:
            self._driver.retire(self._sequence)


class _NextLogits(Job):
    """The job that computes the logits after `tokens`, of which those past the first `certain` are guesses."""

    logits: np.ndarray

    def __init__(self, sequence: Sequence, tokens: list[int], size: int, certain: int) -> None:
        super().__init__(sequence, len(tokens) - 1)
        self._tokens = tokens
        self._size = size
        self._certain = certain

    def begin(self) -> None:
        self.sequence.assign(self._tokens)
        self.sequence.set_branch_points([self._certain])

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        if span.outputs:
            self.logits = rows["logits"][0, : self._size].copy()
        return super().receive(span, rows, seconds)
