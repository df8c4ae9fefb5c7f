"""What races share. A machine's speed drifts, so the sides take turns and are compared round by round."""

import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeVar

from benchmarks.models import ensure_model
from ovenbird import Engine

T = TypeVar("T")

_PAUSE_SECONDS = 0.1  # for the other side's spinning threads to fall asleep
_ORDINARY_TOKENS = range(1000, 24_000)  # in every model's vocabulary, and none of them special
_prompts = count()


@dataclass(frozen=True)
class Setup:
    """The settings of one run of the benchmark, from its command line."""

    folder: Path
    threads: int
    rounds: int
    files: Sequence[str] = ()
    ik: Path | None = None  # the llama-bench of ik_llama.cpp
    llama_tools: Path | None = None  # the folder with llama.cpp's programs

    def model(self, name: str) -> Path:
        """The GGUF file of a name in `benchmarks.models.FILES`, made on first use."""
        return ensure_model(self.folder, name)

    def open(self, model: Path, **options: object) -> Engine:
        """Without drafts: random weights repeat themselves, which would flatter the decode."""
        return Engine(model, threads=self.threads, draft="off", **options)

    def chosen(self, *usual: str) -> Sequence[str]:
        """The files that the command line names, or else the race's usual ones."""
        return self.files or usual


@dataclass(frozen=True)
class Result:
    """A race's figures, for each side and round. The target is for ours / peer, or with `difference` ours - peer."""

    work: str
    file: str
    unit: str
    ours: Sequence[float]
    peer: Sequence[float]
    peer_name: str = "llama.cpp"
    at_least: float | None = None
    at_most: float | None = None
    difference: bool = False
    note: str = ""

    @property
    def figures(self) -> list[float]:
        return [a - b if self.difference else a / b for a, b in zip(self.ours, self.peer, strict=True)]

    @property
    def figure(self) -> float:
        return statistics.median(self.figures)

    @property
    def met(self) -> bool:
        high_enough = self.at_least is None or self.figure >= self.at_least
        return high_enough and (self.at_most is None or self.figure <= self.at_most)


def alternate(rounds: int, *sides: Callable[[], T]) -> list[list[T]]:
    """Each side's results over the rounds. The order is reversed in every other round. Warm the sides up first."""
    results: list[list[T]] = [[] for _ in sides]
    turns = list(zip(sides, results, strict=True))
    for _ in range(rounds):
        for side, found in turns:
            time.sleep(_PAUSE_SECONDS)
            found.append(side())
        turns.reverse()
    return results


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def fresh_prompt(length: int) -> list[int]:
    """Random tokens that begin as no earlier prompt did, so that no engine can reuse a prefix."""
    number = next(_prompts)
    return [_ORDINARY_TOKENS[number], *random.Random(number).choices(_ORDINARY_TOKENS, k=length - 1)]
