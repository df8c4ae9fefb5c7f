"""One memory budget for all the models in the process.

Weights come first. Caches grow into what is left, a page at a time; when nothing is, they reuse their own pages.
"""

import os
import weakref
from collections.abc import Callable

from ovenbird.base.errors import OptionError
from ovenbird.base.host import free_memory
from ovenbird.base.sizes import parse_size

_SHARE_OF_FREE = 0.9  # the rest is for activations, Python and other programs


class Budget:
    """The memory that all the process's models may take together.

    `limit` is the user's, in bytes. Without one, OVENBIRD_MEMORY or else the machine's free memory decides.

    Each of `reclaimers` closes one model that nobody is using, and returns False if it has none.
    """

    def __init__(self) -> None:
        self.limit: int | None = None
        self.reclaimers: list[Callable[[], bool]] = []
        self._accounts: set[weakref.ref[Account]] = set()  # weak, so that dropping a model frees its part
        self._total = 0

    @property
    def left(self) -> int:
        """Negative when models were opened that do not fit together."""
        return self._total - sum(max(account.reserved, account.used) for account in self._open_accounts())

    def open(self, weights: int) -> "Account":
        """Make room for a model's weights, as far as the reclaimers can."""
        self._total = self.capacity()
        if weights > self._total:  # they stay in their file, and the system keeps as much of it as it can
            weights = self._total - self._total // 8
        account = Account(self, weights)
        try:
            self._accounts.add(weakref.ref(account, self._accounts.discard))
            account.reserve(weights)
        except BaseException:
            account.close()
            raise
        return account

    def capacity(self) -> int:
        """The most that all models may take together, those that are open included."""
        used = sum(account.used for account in self._open_accounts())
        return self._chosen_limit() or int(_SHARE_OF_FREE * (free_memory() + used))

    def room(self) -> int:
        """The most that one new model could take."""
        free = free_memory()
        return min(free, self._chosen_limit() or free)

    def cache_share(self, weights: int) -> int:
        """The most that a new model's cache may grow to."""
        return cache_share(self.room(), weights)

    def reclaim(self) -> None:
        while self.left < 0 and any(reclaimer() for reclaimer in self.reclaimers):
            pass

    def _open_accounts(self) -> list["Account"]:
        return [account for reference in self._accounts.copy() if (account := reference())]

    def _chosen_limit(self) -> int | None:
        text = os.environ.get("OVENBIRD_MEMORY")
        try:
            return self.limit or (parse_size(text) if text else None)
        except ValueError as error:
            raise OptionError(f"OVENBIRD_MEMORY: {error}") from None


class Account:
    """One model's part of the budget: the bytes that it has `used`, or those `reserved` for it if they are more."""

    def __init__(self, budget: Budget, used: int) -> None:
        self.used = used
        self.reserved = 0
        self._budget = budget

    @property
    def left(self) -> int:
        """How many more bytes the model may use."""
        return max(0, self._budget.left) + max(0, self.reserved - self.used)

    def reserve(self, size: int) -> None:
        self.reserved += size
        self._budget.reclaim()

    def close(self) -> None:
        self.used = self.reserved = 0


def cache_share(room: int, weights: int) -> int:
    """Half of what the weights leave."""
    return max((room - weights) // 2, room // 8)  # weights that take more than that are read from disk in part


BUDGET = Budget()
