"""`ovenbird perplexity`, by the method of llama.cpp's tool, so that the two figures can be compared."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

import ovenbird
from ovenbird.base.errors import InputError
from ovenbird.cli.flags import ENGINE, SETTINGS, JsonFlag, ModelArgument, only, with_flags, without
from ovenbird.cli.terminal import note, read_text, show, show_json

if TYPE_CHECKING:
    import numpy as np

    from ovenbird.tokenizer import Tokenizer


class Score(NamedTuple):
    """A perplexity with its standard error, and the number of tokens that were scored."""

    perplexity: float
    standard_error: float
    tokens: int


@with_flags(
    adapter=only(SETTINGS, "lora", "lora_scale"), options=without(ENGINE, "context_length", "chat_template", "draft")
)
def perplexity(
    model: ModelArgument,
    file: Annotated[str, typer.Argument(metavar="FILE", help="The text; - for standard input.")],
    context_length: Annotated[int, typer.Option(min=8, metavar="N", help="The tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many chunks.")] = None,
    as_json: JsonFlag = False,
    *,
    adapter: dict[str, Any],
    options: dict[str, Any],
) -> None:
    """Measure how well a model predicts a text. Lower is better."""
    text = read_text(file).removesuffix("\n")
    with ovenbird.Engine(model, context_length=context_length, draft="off", **options) as engine:
        pieces = cut_into_chunks(engine.tokenizer, text, context_length)[:chunks]
        if not pieces:
            raise InputError(
                f"{file} has fewer than {context_length} tokens; use more text or a lower --context-length"
            )

        def progress(done: int, so_far: Score) -> None:
            note(f"chunk {done} of {len(pieces)}: {so_far.perplexity:.4f}")

        result = score(lambda chunk: engine.logits(chunk, **adapter), pieces, progress)
    if as_json:
        show_json({**result._asdict(), "chunks": len(pieces), "context_length": context_length})
    else:
        show(f"perplexity {result.perplexity:.4f} +/- {result.standard_error:.4f} over {result.tokens:,} tokens")


def cut_into_chunks(tokenizer: "Tokenizer", text: str, length: int) -> list[list[int]]:
    """Whole chunks of the text's tokens. Where the model wants a BOS, it takes the place of each one's first."""
    tokens = tokenizer.encode(text, add_bos=True)
    bos = tokenizer.encode("", add_bos=True)
    return [bos + tokens[start + len(bos) : start + length] for start in range(0, len(tokens) - length + 1, length)]


def score(
    logits_of: Callable[[list[int]], "np.ndarray"],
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
