"""Decode while another engine in the same process works through long prompts, against decode alone."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("360M-Q4_0"):
        yield _race(setup, file)


def _race(setup: Setup, file: str) -> Result:
    path = setup.model(file)
    seeds = count(1)
    with setup.open(path) as chat, setup.open(path) as bulk:
        _, session = generation.our_prefill(chat, 32)

        def decode() -> float:
            return generation.our_decode(session, seed=next(seeds))

        def prefill_until(finished: threading.Event) -> None:
            while not finished.is_set():
                generation.our_prefill(bulk)[1].close()

        def decode_beside_prefill() -> float:
            finished = threading.Event()
            with ThreadPoolExecutor(1) as other:
                prefills = other.submit(prefill_until, finished)
                try:
                    return decode()
                finally:
                    finished.set()
                    prefills.result()

        speeds = alternate(setup.rounds, decode_beside_prefill, decode)
    return Result("Decode beside another engine's prefill", file, "tok/s", *speeds, "alone", at_least=0.4)
