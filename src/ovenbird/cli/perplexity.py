"""`ovenbird perplexity`, by the method of llama.cpp's tool, so that the two figures can be compared."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import ovenbird
from ovenbird.base.errors import InputError
from ovenbird.cli.flags import ENGINE, SETTINGS, JsonFlag, ModelArgument, only, with_flags, without
from ovenbird.cli.terminal import note, read_text, show, show_json

if TYPE_CHECKING:
    import numpy as np

    from ovenbird.engine import Engine
    from ovenbird.tokenizer import Tokenizer

Logits = Callable[[list[int]], "np.ndarray"]

# The reference gets only these. The others, such as `quantize`, are what it is to judge.
_PLACING_OPTIONS = ("threads", "cache_dir", "cache_memory", "map_weights")


class Score(NamedTuple):
    """A perplexity with its standard error, and the number of tokens that were scored."""

    perplexity: float
    standard_error: float
    tokens: int


class Departure(NamedTuple):
    """How far a model's predictions are from a reference's, over the scored tokens."""

    kl_divergence: float
    kl_standard_error: float
    top_token_agreement: float


class Comparison:
    """A model's logits beside a reference's. It notes how they differ as each chunk passes."""

    def __init__(self, logits_of: Logits, reference: Logits) -> None:
        self._logits_of = logits_of
        self._reference = reference
        self._divergences: list[float] = []
        self._agreements: list[bool] = []
        self._reference_losses: list[float] = []

    def logits(self, chunk: list[int]) -> "np.ndarray":
        from ovenbird.quantise.divergence import Predictions

        exact = self._reference(chunk)
        logits = self._logits_of(chunk)
        scored = slice(len(chunk) // 2, -1)
        expected = Predictions(exact[scored])
        self._divergences += expected.divergences(logits[scored]).tolist()
        self._agreements += expected.agreements(logits[scored]).tolist()
        self._reference_losses += expected.losses(chunk[len(chunk) // 2 + 1 :]).tolist()
        return logits

    @property
    def departure(self) -> Departure:
        spread = statistics.stdev(self._divergences) / math.sqrt(len(self._divergences))
        return Departure(statistics.fmean(self._divergences), spread, statistics.fmean(self._agreements))

    @property
    def reference_perplexity(self) -> float:
        return math.exp(statistics.fmean(self._reference_losses))


@with_flags(
    adapter=only(SETTINGS, "lora", "lora_scale"), options=without(ENGINE, "context_length", "chat_template", "draft")
)
def perplexity(
    model: ModelArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The text; - for standard input.")],
    context_length: Annotated[int, typer.Option(min=8, metavar="N", help="The tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many chunks.")] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also measure how far it is from this model, its original.")
    ] = None,
    as_json: JsonFlag = False,
    *,
    adapter: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Measure how well a model predicts a text. Lower is better."""
    text = read_text(file).removesuffix("\n")
    with ExitStack() as engines:
        engine = engines.enter_context(ovenbird.Engine(model, context_length=context_length, draft="off", **options))
        pieces = cut_into_chunks(engine.tokenizer, text, context_length)[:chunks]
        if not pieces:
            raise InputError(
                f"{file} has fewer than {context_length} tokens; use more text or a lower --context-length"
            )

        def progress(done: int, so_far: Score) -> None:
            note(f"chunk {done} of {len(pieces)}: {so_far.perplexity:.4f}")

        logits_of = partial(engine.logits, **adapter)
        comparison = None
        if reference is not None:
            placing = {name: value for name, value in options.items() if name in _PLACING_OPTIONS}
            original = ovenbird.Engine(reference, context_length=context_length, draft="off", **placing)
            _check_comparable(engine, engines.enter_context(original), text, pieces)
            comparison = Comparison(logits_of, original.logits)
        result = score(comparison.logits if comparison else logits_of, pieces, progress)

    figures: dict[str, float] = {**result._asdict(), "chunks": len(pieces), "context_length": context_length}
    lines = [f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} over {result.tokens:,} tokens"]
    if comparison:
        departure = comparison.departure
        figures |= {"reference_perplexity": comparison.reference_perplexity, **departure._asdict()}
        lines += [
            f"reference's perplexity {comparison.reference_perplexity:.4f}",
            f"KL divergence {departure.kl_divergence:.6f} +/- {departure.kl_standard_error:.6f}",
            f"same top token {departure.top_token_agreement:.2%}",
        ]
    if as_json:
        show_json(figures)
    else:
        show("\n".join(lines))


def _check_comparable(engine: "Engine", reference: "Engine", text: str, chunks: list[list[int]]) -> None:
    same_tokens = cut_into_chunks(reference.tokenizer, text, len(chunks[0]))[: len(chunks)] == chunks
    if not same_tokens or engine.vocabulary_size != reference.vocabulary_size:
        raise InputError(f"{reference.name} has another vocabulary than {engine.name}, so they cannot be compared")


def cut_into_chunks(tokenizer: "Tokenizer", text: str, length: int) -> list[list[int]]:
    """Whole chunks of the text's tokens. Where the model wants a BOS, it takes the place of each one's first."""
    tokens = tokenizer.encode(text, add_bos=True)
    bos = tokenizer.encode("", add_bos=True)
    return [bos + tokens[start + len(bos) : start + length] for start in range(0, len(tokens) - length + 1, length)]


def score(
    logits_of: Logits,
    chunks: Sequence[list[int]],
    progress: Callable[[int, Score], None] | None = None,
) -> Score:
    """Only the second half of a chunk counts, as it has context. `logits_of` may leave out the rows of the first."""
    import numpy as np

    count = 0
    total = 0.0
    squares = 0.0
    for done, chunk in enumerate(chunks, 1):
        targets = chunk[len(chunk) // 2 + 1 :]
        for row, target in zip(logits_of(chunk)[-len(targets) - 1 : -1], targets, strict=True):
            shifted = row - row.max()
            loss = math.log(np.exp(shifted).sum(dtype=np.float64)) - float(shifted[target])
            count += 1
            total += loss
            squares += loss * loss
        mean = total / count
        value = float(np.exp(mean))
        result = Score(value, value * math.sqrt(max(squares / count - mean * mean, 0) / (count - 1)), count)
        if progress:
            progress(done, result)
    return result
