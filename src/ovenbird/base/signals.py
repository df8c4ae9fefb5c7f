"""Holding back signal handlers while shared state is half updated.

Python runs a handler on the main thread, between any two lines. There it may raise, as Ctrl-C does, or call back into
code whose lock the thread already holds. Masking a signal does not help: another thread would receive it instead.
"""

# `signal` is this module plus enum look-ups, which would be paid for at every token.
import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from itertools import compress
from typing import Any, Self

_SIGNALS = sorted(_signal.valid_signals())


class DeferredSignals:
    """A block in which signals are only noted. Their handlers run when it ends. Off the main thread it does nothing."""

    __slots__ = ("_replaced", "active", "pending")

    def __enter__(self) -> Self:
        self.pending: dict[int, tuple[Callable[..., object], Any]] = {}
        self._replaced: list[tuple[int, Callable[..., object]]] = []
        self.active = threading.get_ident() == threading.main_thread().ident
        if self.active:
            try:
                self._replace_handlers()
            except BaseException:  # from a handler that was not replaced yet
                self.__exit__()
                raise
        return self

    def __exit__(self, *_: object) -> None:
        """Any step may be the one that raises, and the remaining steps are still taken."""
        self.active = False
        try:
            while self._replaced:
                _signal.signal(*self._replaced[-1])
                self._replaced.pop()
            while self.pending:
                number, (handler, frame) = self.pending.popitem()
                handler(number, frame)
        finally:
            if self._replaced or self.pending:
                self.__exit__()

    def _replace_handlers(self) -> None:
        for number in compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
            handler = _signal.getsignal(number)
            if isinstance(handler, _StandIn):
                if handler.block.active:  # an outer block holds this signal already
                    continue
                handler = handler.handler
            self._replaced.append((number, handler))
            _signal.signal(number, _StandIn(self, handler))


class _StandIn:
    def __init__(self, block: DeferredSignals, handler: Callable[..., object]) -> None:
        self.block = block
        self.handler = handler

    def __call__(self, number: int, frame: Any) -> None:
        if self.block.active:
            self.block.pending[number] = (self.handler, frame)
        else:
            self.handler(number, frame)
