"""Which models are in memory: loading on demand, use counts, and unloading the idle and the least recently used.

A request holds a `Use` of its model, and a model is unloaded only when it has none. One thread does all the loading
and unloading, in the order of the requests. When a load overdraws the process's memory budget, the budget calls
`_reclaim`, which closes the least recently used idle model. If all are busy, it waits for one. A steady trickle could
keep every model busy for ever, so new requests may then have to queue behind the load: `_admits` says when.
"""

import gc
import logging
import math
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from ovenbird.base.errors import ModelChangedError, OvenbirdError
from ovenbird.base.memory import BUDGET
from ovenbird.loading import hub
from ovenbird.server import limits
from ovenbird.server.activity import Activity
from ovenbird.server.errors import ApiError
from ovenbird.server.opener import Opener
from ovenbird.server.workers import Workers

log = logging.getLogger(__name__)

_STALL_SECONDS = 0.5  # A client that takes longer to accept an event has stopped reading.


@dataclass(eq=False)
class Slot:
    """The place in memory of one model's weights. If it is `pinned`, it never yields that to another model.

    `runner` is the Engine or Transcriber that `opener` gave, or None while the model is not loaded. `runners` has it
    too, with those that other names have opened beside it.
    """

    opener: Opener
    usual_keep_alive: float
    pinned: bool = False
    runner: Any = None
    runners: dict[Opener, Any] = field(default_factory=dict)
    uses: set["Use"] = field(default_factory=set)
    activities: set[Activity] = field(default_factory=set)
    workers: Workers = field(default_factory=Workers)
    asked_keep_alive: float | None = None  # by a request, until the model is unloaded
    last_used: float = 0.0

    @property
    def name(self) -> str:
        return self.opener.source.label

    @property
    def users(self) -> int:
        return len(self.uses)

    @property
    def keep_alive(self) -> float:
        """The seconds that it stays loaded when idle."""
        return self.usual_keep_alive if self.asked_keep_alive is None else self.asked_keep_alive

    @property
    def expires(self) -> float:
        """When it is due to be unloaded, on the monotonic clock."""
        return (time.monotonic() if self.users else self.last_used) + self.keep_alive


@dataclass(eq=False)
class Use:
    """One request's hold on a loaded model."""

    slot: Slot
    began: float = field(default_factory=time.monotonic)
    sending_since: float | None = None

    @property
    def is_stalled(self) -> bool:
        since = self.sending_since
        return since is not None and time.monotonic() - since > _STALL_SECONDS


class Residency:
    """The models that are in memory, and the thread that loads and unloads them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._loaded: list[Slot] = []
        self._waiting: dict[Slot, list[Future[Use]]] = {}
        self._short_since: float | None = None  # while a load waits for the memory of a busy model
        self._closed = False
        self._loader = threading.Thread(target=self._work, name="ovenbird-loader", daemon=True)
        self._loader.start()
        BUDGET.reclaimers.append(self._reclaim)

    @contextmanager
    def loaded_now(self, slot: Slot, opener: Opener) -> Iterator[None]:
        """For the server's start: load on the caller's thread, with downloads allowed and errors as they are."""
        use = self.retain(Use(slot))
        try:
            if slot.runner is None:
                self._install(slot, opener, opener.open())
            elif opener not in slot.runners:
                slot.runners[opener] = opener.open_beside(slot.runner)
            yield
        finally:
            self.release(use)

    def acquire(self, slot: Slot, opener: Opener) -> Future[Use]:
        """When the future succeeds, the weights are loaded, and the caller has a use of them to `release`."""
        admission: Future[Use] = Future()
        with self._changed:
            if self._closed:
                admission.set_exception(_stopping())
            elif self._admits(slot):
                _admit(slot, [admission])
            else:
                if slot.runner is None and slot not in self._waiting:
                    slot.opener = opener
                self._waiting.setdefault(slot, []).append(admission)
                admission.add_done_callback(self._notify)  # of a hang-up
                self._changed.notify_all()
        return admission

    def retain(self, use: Use) -> Use:
        """One more use, for a caller that has one."""
        with self._changed:
            another = Use(use.slot, use.began)
            use.slot.uses.add(another)
            return another

    def release(self, use: Use) -> None:
        with self._changed:
            slot = use.slot
            slot.uses.remove(use)
            slot.last_used = time.monotonic()
            if not slot.users and (self._short_since is not None or slot.keep_alive < math.inf):
                self._changed.notify_all()

    def retire(self, slot: Slot, runner: Any) -> None:
        """Empty the slot if it still has this runner, which finishes its requests in another and is then unloaded."""
        with self._changed:
            if runner is None or slot.runner is not runner:
                return
            log.info("%s has changed, and is opened again", slot.name)
            leaving = replace(slot, pinned=False, asked_keep_alive=0)
            for use in leaving.uses:
                use.slot = leaving
            self._loaded[self._loaded.index(slot)] = leaving
            slot.runner = None
            slot.runners = {}
            slot.uses = set()
            self._changed.notify_all()

    def set_keep_alive(self, slot: Slot, seconds: float) -> None:
        with self._changed:
            if slot.runner is not None:
                slot.asked_keep_alive = seconds
                self._changed.notify_all()

    def waiting(self) -> list[Slot]:
        """Those that are being loaded, or are in line to be."""
        with self._changed:
            return [slot for slot in self._waiting if slot.runner is None]

    def unload(self, slot: Slot) -> None:
        """Now, on the caller's thread, or else when its requests have ended."""
        with self._changed:
            if slot.runner is None or slot.users:
                self.set_keep_alive(slot, 0)
                return
            evicted = [self._evict(slot)]
        _free(evicted)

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
        opener = slot.opener
        try:
            with hub.offline():
                runner = opener.open()
        except ApiError as error:
            self._refuse(slot, error)
        except ModelChangedError as error:  # Its requests try again.
            self._refuse(slot, ModelChangedError(str(error)))
        except (OvenbirdError, OSError, MemoryError) as error:
            log.warning("%s cannot be loaded: %s", slot.name, str(error))  # its traceback keeps the file open
            self._refuse(slot, ApiError(f"{slot.name} cannot be loaded: {error}", status=500, code="model_not_loaded"))
        except Exception as error:
            self._refuse(slot, ApiError.of(error))
        else:
            self._install(slot, opener, runner)

    def _install(self, slot: Slot, opener: Opener, runner: Any) -> None:
        with self._changed:
            slot.runner = runner
            slot.runners = {opener: runner}
            slot.last_used = time.monotonic()
            self._loaded.append(slot)
            self._short_since = None
            self._admit_to_loaded()
            self._changed.notify_all()

    def _refuse(self, slot: Slot, error: OvenbirdError) -> None:
        with self._changed:
            self._short_since = None
            admissions = self._waiting.pop(slot)
        for admission in admissions:
            if admission.set_running_or_notify_cancel():
                admission.set_exception(error)

    def _admits(self, slot: Slot) -> bool:
        """Whether a new request may use the slot now.

        While a load waits for room, holding requests back lets a model fall idle. It gains nothing as long as the model
        has one that is older than the wait, which may be very long, or one whose client has stopped reading.
        """
        if slot.runner is None:
            return False
        if slot.pinned or self._short_since is None:
            return True
        return any(use.began <= self._short_since or use.is_stalled for use in slot.uses)

    def _admit_to_loaded(self) -> None:
        """Also forgets the models whose requests have all hung up."""
        for slot, admissions in list(self._waiting.items()):
            if self._admits(slot) or all(admission.cancelled() for admission in admissions):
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
        self._short_since = self._short_since or time.monotonic()
        deadline = self._short_since + limits.ROOM_WAIT_SECONDS
        while not has_idle():
            if is_pointless() or time.monotonic() > deadline:
                raise ApiError("other models are busy, and have the memory that this one needs; try again", status=503)
            for slot in list(filter(self._admits, self._waiting)):
                _admit(slot, self._waiting.pop(slot))
            self._changed.wait(_STALL_SECONDS / 2)

    def _idle(self) -> list[Slot]:
        return [slot for slot in self._loaded if not slot.users]

    def _evict(self, slot: Slot) -> Any:
        """Take a model out of service. The caller closes it, which is too slow to do under the lock."""
        log.info("unloading %s", slot.name)
        runner = slot.runner
        slot.runner = None
        slot.runners = {}
        slot.asked_keep_alive = None
        self._loaded.remove(slot)
        return runner


def _admit(slot: Slot, admissions: list[Future[Use]]) -> None:
    for admission in admissions:
        if admission.set_running_or_notify_cancel():
            use = Use(slot)
            slot.uses.add(use)
            admission.set_result(use)


def _free(runners: list[Any]) -> None:
    """Empties the list, since its maps and buffers are returned only with the last reference to a model."""
    runners.pop().close()
    gc.collect()


def _stopping() -> ApiError:
    return ApiError("the server is stopping", status=503)
