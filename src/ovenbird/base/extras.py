"""The optional dependencies, and what to say when one is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

from ovenbird.base.errors import OvenbirdError


@contextmanager
def needing_extra(extra: str, subject: object, kind: type[OvenbirdError]) -> Iterator[None]:
    """An import that fails in the block becomes an error of this `kind`."""
    try:
        yield
    except ImportError as error:
        advice = f'run `pip install ".[{extra}]"` in a clone of Ovenbird'
        raise kind(f"{subject} needs the {extra} extra ({error}); {advice}") from error
