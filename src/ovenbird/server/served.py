"""A model as requests see it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from ovenbird import Engine, Reply, Transcriber
from ovenbird.server.card import Card
from ovenbird.server.residency import Residency, Slot

_Runner = TypeVar("_Runner", Engine, Transcriber)
_T = TypeVar("_T")


@dataclass(kw_only=True, eq=False)
class Served(Generic[_Runner]):
    """A name that requests can ask for. It also answers to its `spellings`, such as the name of its file.

    `settings` are what its sessions start from. An adapter shares the `slot` of its `base` model.
    """

    name: str
    spellings: tuple[str, ...]
    card: Card
    slot: Slot
    residency: Residency
    settings: Mapping[str, Any]
    truncate: bool
    on_reply: Callable[[str, Reply], None]
    base: "Served[Any] | None" = None
    only_jobs: tuple[str, ...] = ()  # if it is served for fewer than it can do
    _workers: ThreadPoolExecutor = field(init=False, default_factory=lambda: ThreadPoolExecutor(4, "ovenbird-request"))

    @property
    def jobs(self) -> tuple[str, ...]:
        return self.only_jobs or self.card.jobs

    @property
    def abilities(self) -> list[str]:
        return sorted(self.card.abilities) if "chat" in self.jobs else []

    @property
    def is_loaded(self) -> bool:
        return self.slot.runner is not None

    @property
    def runner(self) -> _Runner:
        """The Engine or Transcriber, while the model is `in_use`."""
        return self.slot.runner

    @asynccontextmanager
    async def in_use(self, keep_alive: float | None = None) -> AsyncIterator[None]:
        """Load the model if need be, and keep it loaded. `keep_alive` is how long it stays afterwards."""
        admission = self.residency.acquire(self.slot)
        try:
            if not admission.done():
                await asyncio.wrap_future(admission)
            admission.result()
            if keep_alive is not None:
                self.residency.set_keep_alive(self.slot, keep_alive)
            yield
        finally:
            admission.cancel()
            admission.add_done_callback(self._release_if_admitted)

    def submit(self, call: Callable[..., _T], *arguments: Any) -> Future[_T]:
        """Make a blocking call on this model's own threads, where it holds up no other model's requests.

        A thread cannot be cancelled, so the call has a use of its own, which may outlast its request's.
        """
        future = self._workers.submit(call, *arguments)
        self.residency.retain(self.slot)
        future.add_done_callback(lambda _: self.residency.release(self.slot))
        return future

    async def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        return await asyncio.wrap_future(self.submit(call, *arguments))

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    def _release_if_admitted(self, admission: Future[None]) -> None:
        if not admission.cancelled() and not admission.exception():
            self.residency.release(self.slot)
