"""Text that a model writes itself, to be calibrated on."""

from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

import numpy as np

from ovenbird.base.errors import TemplateError
from ovenbird.base.options import Options
from ovenbird.base.progress import reporter
from ovenbird.engine import Engine
from ovenbird.generation.streams import Stream
from ovenbird.quantise.texts import OPENINGS, QUESTIONS

_AT_ONCE = 16
_CHAT_PERIOD = 4  # one sequence in so many is a conversation, if the model has a template
_TOKEN_BYTES = 4


def write_sequences(model: Path, count: int, length: int, options: Options) -> np.ndarray:
    """`count` rows of `length` tokens, drawn nearly as the model predicts them. They are the same on every run."""
    report = reporter("Writing a text to calibrate on")
    sequences = np.zeros((count, length), np.int32)
    with Engine(
        model, context_length=length, draft="off", threads=options.threads, cache_dir=options.cache_dir
    ) as engine:
        for first in range(0, count, _AT_ONCE):
            rows = range(count)[first : first + _AT_ONCE]
            texts = [_prompt(engine, row)[: length // 2] for row in rows]
            streams = [_continued(engine, tokens, length, row) for row, tokens in zip(rows, texts, strict=True)]
            for chunks in zip_longest(*streams):  # a stream that is not read would drop out of the batch
                for tokens, chunk in zip(texts, chunks, strict=True):
                    tokens += chunk.tokens if chunk else []
                report(_TOKEN_BYTES * (first * length + sum(map(len, texts))), sequences.nbytes)
            # One of the model's own stop strings may end a text early, which is then repeated.
            sequences[rows] = [np.resize(tokens, length) for tokens in texts]
    report(sequences.nbytes, sequences.nbytes)
    return sequences


def _continued(engine: Engine, prompt: list[int], length: int, seed: int) -> Stream:
    return engine.complete(
        list(prompt),
        stream=True,
        max_tokens=length - len(prompt),
        seed=seed,
        temperature=1,
        top_k=0,
        top_p=1,
        min_p=0.005,  # which keeps a small model from drifting into noise
        repeat_penalty=1,
        ignore_eos=True,
    )


def _prompt(engine: Engine, row: int) -> list[int]:
    turn, place = divmod(row, _CHAT_PERIOD)
    if engine.chat_template and place == _CHAT_PERIOD - 1:
        with suppress(TemplateError):  # a broken template fails chat only
            return engine.chat_tokens([{"role": "user", "content": QUESTIONS[turn % len(QUESTIONS)]}])
    opening = row - turn if engine.chat_template else row
    return engine.tokenizer.encode(OPENINGS[opening % len(OPENINGS)], add_bos=True)
