"""The LoRA adapters that are compiled into an engine's program, and their scales in each step."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.backends.program import Arrays, Program
from ovenbird.graph import Graph
from ovenbird.graph.passes.lora import scale_key, with_adapters
from ovenbird.loading.model import Model
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.scheduler import Work
from ovenbird.runtime.sequence import NO_LORA, LoraKey
from ovenbird.settings import Settings

if TYPE_CHECKING:
    from ovenbird.loading.adapters import Adapter

MAX_UNUSED = 4  # each compiled adapter costs a little at every token, but compiling it again costs more


@dataclass(frozen=True, eq=False)
class LoraHandle:
    """While one exists, its adapter stays in the program."""

    key: LoraKey = NO_LORA
    path: str | None = None


class Adapters:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._graph = model.graph
        self._compiled: dict[str, Adapter] = {}  # by digest, in the order of their inputs
        self._known: dict[object, Adapter] = {}  # by their files' stamps, so that a second session reads nothing
        self._handles: weakref.WeakSet[LoraHandle] = weakref.WeakSet()

    def acquire(self, settings: Settings, driver: Driver) -> LoraHandle:
        """A handle on the adapter that `settings` name, if any. Its first use compiles it into the program."""
        driver.check_open()
        if (path := settings.lora) is None:
            return LoraHandle()
        from ovenbird.loading.adapters import load_adapter

        stamp = _stamp(path)
        adapter = self._known.get(stamp) or load_adapter(path, self._model)
        absolute = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
        handle = LoraHandle(LoraKey(adapter.digest, settings.lora_scale), absolute)
        with driver.exclusive() as program:
            self._handles.add(handle)
            if adapter.digest not in self._compiled:
                self._compile(adapter, program)
            self._known = {key: each for key, each in self._known.items() if each.digest in self._compiled}
            self._known[stamp] = self._compiled[adapter.digest]
        return handle

    def use_graph(self, graph: Graph, program: Program) -> None:
        """Put the adapters on another graph of the same model."""
        program.recompile(with_adapters(graph, [each.weights for each in self._compiled.values()]))
        self._graph = graph

    def scales(self, work: Work) -> Arrays:
        """For each adapter, every token's scale: its session's, or 0."""
        if not self._compiled:
            return {}
        counts = [len(span.tokens) for _, span in work]
        chosen = [job.sequence.lora for job, _ in work]
        inputs = {}
        for index, digest in enumerate(self._compiled):
            scales = np.array([lora.scale if lora.digest == digest else 0 for lora in chosen], np.float32)
            inputs[scale_key(index)] = scales.repeat(counts)[:, None]  # [tokens, 1]
        return inputs

    def _compile(self, adapter: "Adapter", program: Program) -> None:
        assert self._graph
        in_use = {handle.key.digest for handle in self._handles}
        dropped = [digest for digest in self._compiled if digest not in in_use][:-MAX_UNUSED]
        wanted = {digest: each for digest, each in self._compiled.items() if digest not in dropped}
        wanted[adapter.digest] = adapter
        program.recompile(with_adapters(self._graph, [each.weights for each in wanted.values()]))
        self._compiled = wanted


def _stamp(path: str) -> object:
    """Changes whenever the adapter does, be it one file or PEFT's pair. A path that cannot be read matches nothing."""
    given = Path(path)
    try:
        files = [given, *(given if given.is_dir() else given.parent).glob("adapter_*")]
        return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files))
    except (OSError, ValueError):
        return object()
