"""Drafts from a smaller model with the same vocabulary."""

import math
import os
from dataclasses import replace

from ovenbird.backends.batch import Span
from ovenbird.backends.program import Arrays
from ovenbird.base.errors import OptionError
from ovenbird.base.options import Options
from ovenbird.generation.drawing import draw, log_normaliser
from ovenbird.loading.model import Model
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import locate
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.runtime.job import Job
from ovenbird.runtime.sequence import Sequence
from ovenbird.settings import Settings

_MIN_CONFIDENCE = math.log(0.5)  # a draft ends once the small model itself doubts that all of it is right


def load_draft_model(name: str | os.PathLike[str], target: Model, options: Options) -> Model:
    quantize = options.quantize if locate(name).format.quantizable else None
    model = load_model(name, replace(options, quantize=quantize, context_length=None))
    pairs = zip(model.vocabulary.spellings, target.vocabulary.spellings, strict=False)  # padding may differ
    if not model.can_generate or any(ours != theirs for ours, theirs in pairs):
        message = f"draft: {model.name} does not have the vocabulary of {target.name}; choose one that does"
        raise OptionError(message, field="draft")
    return model


class ModelDrafter:
    """One reply's sequence in the draft model. `size` is the number of tokens that both models have."""

    patience = 4

    def __init__(self, runner: ModelRunner, size: int, settings: Settings) -> None:
        self._driver = runner.driver
        self._size = size
        self._settings = settings
        self._sequence = runner.driver.new_sequence()
        self._checked = 0

    def draft(self, tokens: list[int], count: int) -> list[int]:
        if len(tokens) + count > self._driver.limits.context or max(tokens[self._checked :]) >= self._size:
            return []
        self._checked = len(tokens) - 1
        self._driver.run([_Drafting(self._sequence, tokens, self._settings, self._size, count)])
        return self._sequence.tokens[len(tokens) :]

    def close(self) -> None:
        self._driver.retire(self._sequence)


class _Drafting(Job):
    """Extends `tokens` by up to `count`. It draws with the reply's seed, which makes agreement likelier."""

    def __init__(self, sequence: Sequence, tokens: list[int], settings: Settings, size: int, count: int) -> None:
        super().__init__(sequence, len(tokens) - 1)
        self._tokens = tokens
        self._settings = settings
        self._size = size
        self._stop = len(tokens) + count
        self._confidence = 0.0

    def begin(self) -> None:
        self.sequence.assign(self._tokens)
        self.sequence.set_branch_points([len(self._tokens)])

    def receive(self, span: Span, rows: Arrays, seconds: float) -> bool:
        if not span.outputs:
            return False
        logits = rows["logits"][0, : self._size]
        self.first_output += 1
        token = draw(logits.copy(), self._settings, self.first_output)
        self.sequence.append(token)
        self._confidence += logits.item(token) - log_normaliser(logits)
        return len(self.sequence.tokens) == self._stop or self._confidence < _MIN_CONFIDENCE
