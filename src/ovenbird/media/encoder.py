"""What the encoder of every medium does, and the memory of recent results that they share."""

import logging
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from ovenbird.base.options import Options
from ovenbird.base.tokens import MediaSpan
from ovenbird.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)

MAX_KEPT_BYTES = 128 << 20

Salt = str | None
M = TypeVar("M", contravariant=True)


class Encoder(Protocol[M]):
    """The encoder of one modality. It lays a medium out as spans of a prompt, and computes each span's features."""

    @property
    def mark(self) -> str:
        """What a chat template writes for a medium."""

    def pieces(self, medium: M) -> list[str | MediaSpan]:
        """What takes the place of the `mark` in a prompt. The spans' parts count from 0."""

    def compile(self, runner: ModelRunner) -> None:
        """It is called once, before the first `encode`."""

    def encode(self, medium: M, span: MediaSpan, salt: Salt) -> np.ndarray:
        """A row for each of the span's tokens. Calls take turns, and whatever one keeps is for the same salt alone."""


class RecentArrays:
    """The arrays that were last used, up to `MAX_KEPT_BYTES`.

    They are kept apart by salt, as pages are, or a quick answer would tell one client what another has sent.
    """

    def __init__(self) -> None:
        self._kept: dict[tuple[Salt, Hashable], np.ndarray] = {}  # in order of last use

    def obtain(self, salt: Salt, key: Hashable, compute: Callable[[], np.ndarray]) -> np.ndarray:
        array = self._kept.pop((salt, key), None)
        if array is None:
            array = compute()
        self._kept[salt, key] = array
        while sum(kept.nbytes for kept in self._kept.values()) > MAX_KEPT_BYTES:
            del self._kept[next(iter(self._kept))]
        return array


def for_any_length(options: Options, tower: str) -> Options:
    """A tower may get any number of rows, which only OpenVINO's dynamic mode allows, and an NPU has not."""
    if options.device.upper().startswith("OPENVINO:NPU"):
        log.warning("the %s tower runs on cpu, since %s takes fixed shapes only", tower, options.device)
        return Options(threads=options.threads, cache_dir=options.cache_dir)
    return replace(options, mode=None, offload_layers=None, requantize=None)
