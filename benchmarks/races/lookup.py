"""Greedy decode with the default drafts against `draft="off"`, where the reply copies its prompt and where not."""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Result, Setup, alternate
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
                sides = [partial(e.chat, messages, temperature=0, max_tokens=REPLY_TOKENS) for e in (guessing, plain)]
                for side in sides:
                    side()
                ours, theirs = alternate(setup.rounds, *sides)
                assert ours[0].tokens == theirs[0].tokens, "speculation must not change the reply"
                usage = ours[0].usage
                note = (
                    f"{usage.completion_tokens} tokens; {usage.accepted_tokens} of {usage.drafted_tokens} guesses right"
                )
                speeds = ([decode_speed(reply) for reply in side] for side in (ours, theirs))
                yield Result(f"Lookup, {task}", file, "tok/s", *speeds, "no drafts", at_least=target, note=note)


def decode_speed(reply: Reply) -> float:
    return (len(reply.tokens) - 1) / (reply.timings.total - reply.timings.first_token)
