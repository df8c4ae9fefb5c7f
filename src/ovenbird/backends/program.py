"""What the rest of the engine knows of a backend, and of the program that it makes of a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ovenbird.backends.batch import Batch
from ovenbird.backends.cache import Cache, CacheLayout
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.rewrite import Pass

Arrays = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Limits:
    """The most that a program takes: tokens and sequences in one batch, and tokens in one sequence."""

    tokens: int
    sequences: int
    context: int


class Program(Protocol):
    """A compiled graph and its cache memory. One thread uses it at a time."""

    limits: Limits
    cache: Cache

    def run(self, batch: Batch, inputs: Arrays | None = None, outputs: Sequence[str] | None = None) -> Arrays:
        """Advance every span's cache, and return the named outputs (all by default), valid until the next run.

        A run for a drafter's outputs leaves the model's cache and outputs as they are: see `Graph.for_outputs`.
        `inputs` has an array for each of the graph's inputs; a held one may be left out once it has been given.
        """

    def recompile(self, graph: Graph) -> None:
        """Switch to a graph with the same slots, such as one with adapters added, and keep the cache."""

    def profile(self, enabled: bool) -> Mapping[str, float]:
        """Turn the timing of ops on or off. Returns the seconds spent in each kind of op since the last call."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Backend:
    """One way of running graphs. `compile` may return a program with tighter limits. It applies `passes` first."""

    compile: Callable[[Graph, Options, CacheLayout, Limits], Program]
    passes: Callable[[Options], tuple[Pass, ...]] = lambda _: ()
    machine: Callable[[Options], object] = lambda _: None  # what decides its bits, besides our code and the options
    cache_types: tuple[str, ...] = ("f16",)
    has_devices: bool = False  # its name may be followed by a colon and one of them
