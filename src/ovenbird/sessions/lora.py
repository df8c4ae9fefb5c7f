"""The LoRA adapters that are compiled into an engine's program, and their scales in each step."""

import os
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ovenbird.backends.program import Arrays
from ovenbird.graph.passes.lora import scale_key, with_adapters
from ovenbird.loading.model import Model
from ovenbird.runtime.driver import Runner
from ovenbird.runtime.scheduler import Work
from ovenbird.runtime.sequence import Adaptation

if TYPE_CHECKING:
    from ovenbird.loading.adapters import Adapter

MAX_UNUSED = 4  # each compiled adapter costs a little at every token, but compiling it again costs more


@dataclass(frozen=True, eq=False)
class Lease:
    """While one exists, its adapter stays in the program."""

    adaptation: Adaptation
    path: str


class Adapters:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._compiled: dict[str, Adapter] = {}  # by digest, in the order of their inputs
        self._known: dict[object, Adapter] = {}  # by their files' stamps, so that a second session reads nothing
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()

    def lease(self, path: str, scale: float, runner: Runner) -> Lease:
        from ovenbird.loading.adapters import load_adapter

        stamp = _stamp(path)
        adapter = self._known.get(stamp) or load_adapter(path, self._model)
        lease = Lease(Adaptation(adapter.digest, scale), os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111
        with runner.exclusive() as program:
            self._leases.add(lease)
            if adapter.digest not in self._compiled:
                assert self._model.graph
                leased = {held.adaptation.digest for held in self._leases}
                dropped = [digest for digest in self._compiled if digest not in leased][:-MAX_UNUSED]
                wanted = {key: a for key, a in self._compiled.items() if key not in dropped} | {adapter.digest: adapter}
                program.recompile(with_adapters(self._model.graph, [each.weights for each in wanted.values()]))
                self._compiled = wanted
            self._known = {key: a for key, a in self._known.items() if a.digest in self._compiled}
            self._known[stamp] = self._compiled[adapter.digest]
        return lease

    def inputs(self, work: Work) -> Arrays | None:
        """For each adapter, every token's scale: its session's, or 0."""
        if not self._compiled:
            return None
        counts = [len(span.tokens) for _, span in work]
        chosen = [job.sequence.adaptation for job, _ in work]
        return {
            scale_key(index): np.array(
                [each.scale if each and each.digest == digest else 0 for each in chosen], np.float32
            ).repeat(counts)[:, None]
            for index, digest in enumerate(self._compiled)
        }


def _stamp(path: str) -> object:
    """Changes whenever the adapter does, be it one file or PEFT's pair. A path that cannot be read matches nothing."""
    given = Path(path)
    try:
        files = [given, *(given if given.is_dir() else given.parent).glob("adapter_*")]
        return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files))
    except (OSError, ValueError):
        return object()
