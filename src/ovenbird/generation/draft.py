"""Guesses from a smaller model with the same vocabulary."""

import math
import os
from dataclasses import replace

from ovenbird.backends.batch import Batch
from ovenbird.base.errors import OptionError
from ovenbird.base.options import Options
from ovenbird.generation.sampler import draw, log_normaliser
from ovenbird.loading.model import Model, load_model
from ovenbird.loading.sources import kind_of, locate
from ovenbird.runtime.job import Job
from ovenbird.runtime.prefix_cache import Store
from ovenbird.runtime.scheduler import Scheduler
from ovenbird.settings import Settings

_MIN_CONFIDENCE = math.log(0.3)  # a guess ends with a token that the small model itself doubts


class DraftModel:
    """Only the thread that runs the main model's step uses it, so it needs no lock."""

    def __init__(self, name: str | os.PathLike[str], target: Model, options: Options) -> None:
        quantize = options.quantize if kind_of(locate(name).path) == "checkpoint" else None
        options = replace(options, quantize=quantize, offload_layers=None)
        model = load_model(name, replace(options, context_length=None))
        pairs = zip(model.vocabulary.spellings, target.vocabulary.spellings, strict=False)  # padding may differ
        if not model.can_generate or any(ours != theirs for ours, theirs in pairs):
            raise OptionError(
                f"draft: {model.name} does not have the vocabulary of {target.name}; choose one that does"
            )
        self.size = min(model.vocabulary_size, target.vocabulary_size)
        self.program = model.compile(options)
        self.store = Store(self.program.cache, self.program.limits)


class Drafter:
    """One reply's sequence in the draft model. It draws with the reply's seed, which makes agreement likelier."""

    def __init__(self, model: DraftModel, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._sequence = model.store.new()
        self._checked = 0

    def guess(self, tokens: list[int], count: int) -> list[int]:
        model, sequence = self._model, self._sequence
        if len(tokens) + count > model.store.limits.context or max(tokens[self._checked :]) >= model.size:
            return []
        self._checked = len(tokens) - 1
        sequence.assign(tokens)
        sequence.marks = {len(tokens)}
        job, scheduler = Job(sequence, len(tokens) - 1), Scheduler(model.store)
        scheduler.jobs.append(job)
        while len(sequence.tokens) < len(tokens) + count:
            [(_, span)] = scheduler.plan()
            rows = model.program.run(Batch([span]), None, ["logits"])["logits"]
            sequence.pages.length = span.stop
            if span.outputs:
                logits = rows[0, : model.size]
                job.wanted += 1
                sequence.tokens.append(draw(logits.copy(), self._settings, job.wanted))
                if logits[sequence.tokens[-1]] - log_normaliser(logits) < _MIN_CONFIDENCE:
                    break
        return sequence.tokens[len(tokens) :]

    def close(self) -> None:
        self._model.store.close(self._sequence)
