"""A whole inference engine on one page: continuous batching over a paged cache, with greedy sampling.

It drives a compiled program directly, without the runtime, to show what the runtime adds: see docs/tour.md.
It uses Ovenbird's inner modules, which may change in any release.
"""

import argparse
from dataclasses import dataclass, field
from itertools import count

from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import PAGE_TOKENS
from ovenbird.base.options import Options
from ovenbird.loading.readers import load_model


@dataclass
class Sequence:
    tokens: list[int]
    computed: int = 0  # how many of the tokens have their keys and values in the cache
    page_table: list[int] = field(default_factory=list)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompts", nargs="*", default=["The capital of France is", "One, two, three,"])
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="one with plain attention")
parser.add_argument("--max-tokens", type=int, default=20)
arguments = parser.parse_args()

# Once: read the file, build the graph, and compile it for this processor.
options = Options()
model = load_model(arguments.model, options)
program = model.compile(options)

sequences = [Sequence(model.vocabulary.encode(prompt, add_bos=True)) for prompt in arguments.prompts]
running = sequences.copy()
free_pages = count(1)  # page 0 is reserved

for _ in range(arguments.max_tokens):
    # Schedule: a span for each sequence. The first is its whole prompt (prefill), and later ones are a token (decode).
    spans = []
    for sequence in running:
        while len(sequence.page_table) * PAGE_TOKENS < len(sequence.tokens):
            sequence.page_table.append(next(free_pages))
        spans.append(Span(sequence.tokens[sequence.computed :], sequence.computed, [sequence.page_table], outputs=1))

    # Run: one pass over the weights serves them all.
    logits = program.run(Batch(spans), outputs=["logits"])["logits"]  # [sequences, vocabulary]

    # Deliver: the likeliest token becomes the input of the next step.
    for sequence, row in zip(running, logits, strict=True):
        sequence.computed = len(sequence.tokens)
        sequence.tokens.append(int(row.argmax()))
    running = [sequence for sequence in running if sequence.tokens[-1] not in model.vocabulary.end_ids]
    if not running:
        break

for sequence in sequences:
    print(repr(model.vocabulary.decode(sequence.tokens)))
program.close()
