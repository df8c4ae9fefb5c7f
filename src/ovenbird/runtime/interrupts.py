"""Holding back Ctrl-C while page tables are half updated."""

# `signal` is this module plus enum look-ups, which would be paid for at every token.
import _signal  # type: ignore[import-not-found]
import threading
from typing import Any


class Uninterrupted:
    """A block during which SIGINT is only noted. Its usual handler runs when the block ends."""

    __slots__ = ("_handler", "_noted")

    def __enter__(self) -> None:
        self._noted: tuple[Any, ...] | None = None
        self._handler = None
        if threading.get_ident() == threading.main_thread().ident and callable(_signal.getsignal(_signal.SIGINT)):
            self._handler = _signal.signal(_signal.SIGINT, self._note)

    def __exit__(self, *_: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._noted is not None:
                self._handler(*self._noted)

    def _note(self, *arguments: Any) -> None:
        self._noted = arguments
