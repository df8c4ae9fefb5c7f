"""The LoRA adapters that an engine's sessions name."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from ovenbird.loading.model import Model
from ovenbird.runner.forward import LoraHandle
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.settings import Settings

if TYPE_CHECKING:
    from ovenbird.loading.adapters import Adapter


class Adapters:
    """The adapter files that an engine has read. A second session with the same one reads nothing."""

    def __init__(self, model: Model, runner: ModelRunner) -> None:
        self._model = model
        self._runner = runner
        self._known: dict[object, Adapter] = {}  # by their files' stamps

    def acquire(self, settings: Settings) -> LoraHandle:
        """A handle on the adapter that `settings` name, if any. Its first use compiles it into the program."""
        self._runner.driver.check_open()
        if (path := settings.lora) is None:
            return LoraHandle()
        from ovenbird.loading.adapters import load_adapter

        stamp = _stamp(path)
        adapter = self._known.get(stamp) or load_adapter(path, self._model)
        absolute = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
        handle = LoraHandle(adapter.digest, absolute)
        self._runner.add_adapter(handle, adapter.weights)
        kept = {key: each for key, each in self._known.items() if self._runner.has_adapter(each.digest)}
        self._known = kept | {stamp: adapter}
        return handle


def _stamp(path: str) -> object:
    """Changes whenever the adapter does, be it one file or PEFT's pair. A path that cannot be read matches nothing."""
    given = Path(path)
    try:
        files = [given, *(given if given.is_dir() else given.parent).glob("adapter_*")]
        return tuple((s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files))
    except (OSError, ValueError):
        return object()
