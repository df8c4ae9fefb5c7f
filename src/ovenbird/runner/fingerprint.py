"""What decides the bits of a cache, besides its tokens."""

from collections.abc import Callable
from functools import cached_property

from ovenbird.backends import find_backend
from ovenbird.backends.cache import Group
from ovenbird.base.code import code_digest
from ovenbird.base.disk_cache import cache_key
from ovenbird.base.options import OPTIONS, Options
from ovenbird.runner.network import Network

# What these change is in the weights' digests. So a cache outlasts a longer context, or a projector that has moved.
_IN_THE_GRAPHS = ("context_length", "mmproj")


class Fingerprint:
    """Digests of the code, the processor, the options and the weights. The first use may read all the weights."""

    def __init__(
        self, network: Network, media: list[Callable[[], str]], options: Options, groups: tuple[Group, ...]
    ) -> None:
        self._code = code_digest("ovenbird")  # now, since an upgrade may replace the files while this runs
        self._media = media  # the digest of the towers, which the runner adds at the first medium
        self._network = network
        self._options = options
        self._groups = groups

    @cached_property
    def of_text(self) -> str:
        options = self._options
        deciding = [name for name, declared in OPTIONS.items() if not declared.neutral and name not in _IN_THE_GRAPHS]
        return cache_key(
            self._code,
            find_backend(options).machine(options),
            [getattr(options, name) for name in deciding],
            self._network.digests(),
            self._groups,
        )

    @property
    def of_media(self) -> str:
        return cache_key(self._decoders, [digest() for digest in self._media])

    @cached_property
    def _decoders(self) -> list[str]:
        """The versions of the libraries that decode and resample media, as far as they are installed."""
        from importlib.metadata import distributions  # slow to import

        return [found.version for name in ("pillow", "av") for found in distributions(name=name)]
