"""Which models are in memory: loading on demand, use counts, and unloading the idle and the least recently used.

A request holds its model by a use count, and a model is unloaded only at a count of zero. One thread does all the
loading and unloading, in the order of the requests. When a load overdraws the process's memory budget, the budget calls
`_reclaim`, which closes the least recently used idle model. If all are busy, it waits for one, and meanwhile new
requests queue behind it: otherwise a steady trickle could keep every model busy for ever.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ovenbird.base.errors import OvenbirdError
from ovenbird.base.memory import BUDGET
from ovenbird.loading import hub
from ovenbird.server import limits
from ovenbird.server.errors import ApiError

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Slot:
    """One model's place in memory. If it is `pinned`, it never yields that to another model.

    `runner` is an Engine or a Transcriber, or None while the model is not loaded.
    """

    name: str
    open: Callable[[], Any]
    usual_keep_alive: float
    pinned: bool = False
    runner: Any = None
    users: int = 0
    asked_keep_alive: float | None = None  # by a request, until the model is unloaded
    last_used: float = 0.0

    @property
    def keep_alive(self) -> float:
        """The seconds that it stays loaded when idle."""
        return self.usual_keep_alive if self.asked_keep_alive is None else self.asked_keep_alive

    @property
    def expires(self) -> float:
        """When it is due to be unloaded, on the monotonic clock."""
        return (time.monotonic() if self.users else self.last_used) + self.keep_alive


class Residency:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loaded: list[Slot] = []
        self._waiting: dict[Slot, list[Future[None]]] = {}
        self._short_of_room = False
        self._closed = False
        self._loader = threading.Thread(target=self._work, name="ovenbird-loader", daemon=True)
        self._loader.start()
        BUDGET.reclaimers.append(self._reclaim)

    @contextmanager
    def loaded_now(self, slot: Slot) -> Iterator[None]:
        """For the server's start: load on the caller's thread, with downloads allowed and errors as they are."""
        self.retain(slot)
        try:
            if slot.runner is None:
                self._install(slot, slot.open())
            yield
        finally:
            self.release(slot)

    def acquire(self, slot: Slot) -> Future[None]:
        """When the future succeeds, the model is loaded, and the caller has a use of it to `release`."""
        admission: Future[None] = Future()
        with self._changed:
            if self._closed:
                admission.set_exception(_stopping())
            elif slot.runner is not None and (slot.pinned or not self._short_of_room):
                _admit(slot, [admission])
            else:
                self._waiting.setdefault(slot, []).append(admission)
                admission.add_done_callback(self._notify)  # of a hang-up
                self._changed.notify_all()
        return admission

    def retain(self, slot: Slot) -> None:
        """One more use, for a caller that has one."""
        with self._changed:
            slot.users += 1

    def release(self, slot: Slot) -> None:
        with self._changed:
            slot.users -= 1
            slot.last_used = time.monotonic()
            if not slot.users and (self._short_of_room or slot.keep_alive < math.inf):
                self._changed.notify_all()

    def set_keep_alive(self, slot: Slot, seconds: float) -> None:
        with self._changed:
            if slot.runner is not None:
                slot.asked_keep_alive = seconds
                self._changed.notify_all()

    def close(self) -> None:
        BUDGET.reclaimers.remove(self._reclaim)
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._loader.join()
        for slot in list(self._waiting):
            self._refuse(slot, _stopping())
        for slot in self._loaded.copy():
            self._evict(slot).close()

    def _notify(self, _: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _work(self) -> None:
        while not self._closed:
            try:
                self._step()
            except Exception:
                log.exception("a model could not be unloaded")

    def _step(self) -> None:
        """Unload one model that has expired, or load one that is wanted, or wait until either is due."""
        with self._changed:
            self._admit_to_loaded()
            wanted = next(iter(self._waiting), None)
            first = min(self._idle(), key=lambda slot: slot.expires, default=None)
            seconds = first.expires - time.monotonic() if first else math.inf
            if first and seconds <= 0:
                expired = [self._evict(first)]
            elif wanted or self._closed:
                expired = []
            else:
                self._changed.wait(min(seconds, threading.TIMEOUT_MAX))
                return
        if expired:
            _free(expired)
        elif wanted:
            self._load(wanted)

    def _load(self, slot: Slot) -> None:
        try:
            with hub.offline():
                runner = slot.open()
        except ApiError as error:
            self._refuse(slot, error)
        except (OvenbirdError, OSError, MemoryError) as error:
            log.warning("%s cannot be loaded: %s", slot.name, str(error))  # its traceback keeps the file open
            self._refuse(slot, ApiError(f"{slot.name} cannot be loaded: {error}", status=500, code="model_not_loaded"))
        except Exception as error:
            self._refuse(slot, ApiError.of(error))
        else:
            self._install(slot, runner)

    def _install(self, slot: Slot, runner: Any) -> None:
        with self._changed:
            slot.runner = runner
            slot.last_used = time.monotonic()
            self._loaded.append(slot)
            self._short_of_room = False
            self._admit_to_loaded()
            self._changed.notify_all()

    def _refuse(self, slot: Slot, error: ApiError) -> None:
        with self._changed:
            self._short_of_room = False
            admissions = self._waiting.pop(slot)
        for admission in admissions:
            if admission.set_running_or_notify_cancel():
                admission.set_exception(error)

    def _admit_to_loaded(self) -> None:
        """Also forgets the models whose requests have all hung up."""
        for slot, admissions in list(self._waiting.items()):
            if slot.runner is not None or all(admission.cancelled() for admission in admissions):
                _admit(slot, self._waiting.pop(slot))

    def _reclaim(self) -> bool:
        """Close one model to make room. Only the loader waits for a busy one: others might be what it waits for."""
        with self._changed:
            if threading.current_thread() is self._loader:
                self._wait_for_an_idle_model()
            idle = [slot for slot in self._idle() if not slot.pinned]
            if not idle:
                return False
            evicted = [self._evict(min(idle, key=lambda slot: slot.last_used))]
        _free(evicted)
        return True

    def _wait_for_an_idle_model(self) -> None:
        wanted = next(iter(self._waiting.values()))  # The model that is being loaded is first in line.

        def has_idle() -> bool:
            users = [slot.users for slot in self._loaded if not slot.pinned]
            return not users or 0 in users

        def is_pointless() -> bool:
            return self._closed or all(admission.cancelled() for admission in wanted)

        if has_idle():
            return
        self._short_of_room = True
        self._changed.wait_for(lambda: has_idle() or is_pointless(), limits.ROOM_WAIT_SECONDS)
        if not has_idle():
            raise ApiError("other models are busy, and have the memory that this one needs; try again", status=503)

    def _idle(self) -> list[Slot]:
        return [slot for slot in self._loaded if not slot.users]

    def _evict(self, slot: Slot) -> Any:
        """Take a model out of service. The caller closes it, which is too slow to do under the lock."""
        log.info("unloading %s", slot.name)
        runner = slot.runner
        slot.runner = None
        slot.asked_keep_alive = None
        self._loaded.remove(slot)
        return runner


def _admit(slot: Slot, admissions: list[Future[None]]) -> None:
    for admission in admissions:
        if admission.set_running_or_notify_cancel():
            slot.users += 1
            admission.set_result(None)


def _free(runners: list[Any]) -> None:
    """Empties the list, since its maps and buffers are returned only with the last reference to a model."""
    runners.pop().close()
    gc.collect()


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)
