"""What the rest of the engine knows about a backend."""

from collections.abc import Callable
from dataclasses import dataclass

from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.program import Limits, Program
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.rewrite import Pass


@dataclass(frozen=True)
class Backend:
    """`compile` may return a program with tighter limits. It applies `passes` to the graph first."""

    compile: Callable[[Graph, Options, CacheLayout, Limits], Program]
    passes: Callable[[Options], tuple[Pass, ...]] = lambda _: ()
    cache_types: tuple[str, ...] = ("f16",)
    has_devices: bool = False  # its name may be followed by a colon and one of them
