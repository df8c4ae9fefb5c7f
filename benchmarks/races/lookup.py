"""Greedy decode with the default drafts against `draft="off"`, where the reply copies its prompt and where not."""

import time
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, Setup
from ovenbird import Engine, Reply

REPLY_TOKENS = 160
EDIT = '''\
Rename the variable `total` to `amount` in this function, and give me the whole function again.

```python
def invoice_total(items, tax_rate, discount_code=None):
    """Return what the customer owes, rounded to whole cents."""
    total = 0.0
    for item in items:
        if item.quantity <= 0:
            raise ValueError(f"invalid quantity for {item.name}")
        total += item.price * item.quantity
    if discount_code is not None:
        discount = lookup_discount(discount_code)
        if discount.expired:
            raise ValueError("the discount code has expired")
        total -= total * discount.fraction
    shipping = 0.0 if total > FREE_SHIPPING_THRESHOLD else SHIPPING_FEE
    return round(total * (1 + tax_rate) + shipping, 2)
```'''
PROSE = "Write a short story about a lighthouse keeper who finds a message in a bottle."
TASKS = {"copy and edit": (EDIT, 2.3), "free prose": (PROSE, 0.97)}


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        opened = partial(Engine, setup.model(file), threads=setup.threads)
        with opened() as guessing, opened(draft="off") as plain:
            for task, (question, target) in TASKS.items():
                messages = [{"role": "user", "content": question}]
                in_turns(messages, guessing, plain)
                rounds = [in_turns(messages, guessing, plain) for _ in range(setup.rounds)]
                (ours, _), (theirs, _) = rounds[0]
                assert ours.tokens == theirs.tokens, "speculation must not change the reply"
                usage = ours.usage
                note = f"{len(ours.tokens)} tokens; {usage.accepted_tokens} of {usage.drafted_tokens} guesses right"
                speeds = ([speed for _, speed in side] for side in zip(*rounds, strict=True))
                yield Result(f"Lookup, {task}", file, "tok/s", *speeds, "no drafts", at_least=target, note=note)


def in_turns(messages: list[dict[str, str]], *engines: Engine, length: int = REPLY_TOKENS) -> list[tuple[Reply, float]]:
    """Each engine's reply, and its tokens a second after the first.

    The machine's speed drifts within a reply by more than the few percent that are to be measured. So the engines take
    turns step by step: whichever has written least goes next.
    """
    streams = [engine.chat(messages, stream=True, temperature=0, max_tokens=length) for engine in engines]
    written = [len(next(stream).tokens) for stream in streams]
    seconds = [0.0] * len(engines)
    replies: dict[int, Reply] = {}
    while waiting := [side for side in range(len(engines)) if side not in replies]:
        side = min(waiting, key=written.__getitem__)
        started = time.perf_counter()
        chunk = next(streams[side])
        seconds[side] += time.perf_counter() - started
        written[side] += len(chunk.tokens)
        if chunk.reply:
            replies[side] = chunk.reply
    return [(replies[side], (written[side] - 1) / seconds[side]) for side in range(len(engines))]
