"""A model as requests see it."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Self, TypeVar

from ovenbird import Engine, Reply, Transcriber
from ovenbird.base.errors import ModelChangedError
from ovenbird.server.activity import Activity
from ovenbird.server.card import Card
from ovenbird.server.opener import Opener
from ovenbird.server.residency import Residency, Slot, Use
from ovenbird.server.salt import salt_of

_Runner = TypeVar("_Runner", Engine, Transcriber)
_T = TypeVar("_T")


@dataclass(kw_only=True, eq=False)
class Served(Generic[_Runner]):
    """A name that requests can ask for. It also answers to its `spellings`, such as the name of its file.

    `settings` are what its sessions start from. Names with the same weights share a `slot`, as an adapter does with its
    `base` model. Each request gets a copy, with its client's `cache_salt`, its own `use` of the model and its
    `activity`.
    """

    name: str
    spellings: tuple[str, ...]
    opener: Opener
    slot: Slot
    residency: Residency
    settings: Mapping[str, Any]
    truncate: bool
    on_reply: Callable[[str, Reply], None]
    base: "Served[Any] | None" = None
    only_jobs: tuple[str, ...] = ()  # if it is served for fewer than it can do
    cache_salt: str | None = salt_of()
    use: Use | None = None
    activity: Activity = field(default_factory=Activity)

    @property
    def card(self) -> Card:
        return self.opener.card

    @property
    def jobs(self) -> tuple[str, ...]:
        return self.only_jobs or self.card.jobs

    @property
    def abilities(self) -> list[str]:
        return sorted(self.card.abilities) if "chat" in self.jobs else []

    @property
    def is_loaded(self) -> bool:
        return self.opener in self.slot.runners

    @property
    def runner(self) -> _Runner:
        """The Engine or Transcriber, while the model is `in_use`."""
        runner: Any = (self.use.slot if self.use else self.slot).runners.get(self.opener)
        return runner

    @asynccontextmanager
    async def in_use(self, keep_alive: float | None = None) -> AsyncIterator[Self]:
        """Load the model if need be, and keep it loaded. `keep_alive` is how long it stays afterwards."""
        await self.slot.workers.run(self._notice_changes)
        admission = self.residency.acquire(self.slot, self.opener)
        try:
            if not admission.done():
                began = time.monotonic()
                await asyncio.wrap_future(admission)
                self.activity.load_seconds = time.monotonic() - began
            self.slot.activities.add(self.activity)
            served = replace(self, use=admission.result())
            with served._retired_if_changed():
                if served.runner is None:
                    await served.run(served._open_beside)
                if keep_alive is not None:
                    self.residency.set_keep_alive(self.slot, keep_alive)
                yield served
        finally:
            self.slot.activities.discard(self.activity)
            admission.cancel()
            admission.add_done_callback(self._release_if_admitted)

    @contextmanager
    def running(self, call: Callable[..., _T], *arguments: Any) -> Iterator[Future[_T]]:
        """`Workers.running`. A cancelled call takes a moment to end, so it has a use of its own."""
        with self.slot.workers.running(call, *arguments) as future:
            if self.use:
                own = self.residency.retain(self.use)
                future.add_done_callback(lambda _: self.residency.release(own))
            yield future

    async def run(self, call: Callable[..., _T], *arguments: Any) -> _T:
        """Make a blocking call, which is cancelled if the request is."""
        with self.running(call, *arguments) as future:
            return await asyncio.wrap_future(future)

    @contextmanager
    def sending(self) -> Iterator[None]:
        """For the time that it takes the client to accept one event."""
        assert self.use
        self.use.sending_since = time.monotonic()
        try:
            yield
        finally:
            self.use.sending_since = None

    def _notice_changes(self) -> None:
        runner = self.slot.runner
        if runner and runner.files_changed():
            self.residency.retire(self.slot, runner)
        if not self.is_loaded:
            self.opener.catch_up()

    @contextmanager
    def _retired_if_changed(self) -> Iterator[None]:
        assert self.use
        try:
            yield
        except ModelChangedError:
            self.residency.retire(self.slot, self.use.slot.runner)
            raise

    def _open_beside(self) -> None:
        assert self.use
        with self.opener.opening.taken():
            if self.runner is None:
                runners = self.use.slot.runners
                runners[self.opener] = self.opener.open_beside(self.use.slot.runner)

    def _release_if_admitted(self, admission: Future[Use]) -> None:
        if not admission.cancelled() and not admission.exception():
            self.residency.release(admission.result())
