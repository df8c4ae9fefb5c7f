"""Compiling a model within the process's memory budget, and all that then changes its program or its cache."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Protocol, TypeVar

from ovenbird.backends import compile_graph, resident_bytes
from ovenbird.backends.program import Arrays, Program
from ovenbird.base.memory import BUDGET, Account
from ovenbird.base.options import Options
from ovenbird.graph import Graph
from ovenbird.graph.passes.lora import AdapterWeights
from ovenbird.runner import transfer
from ovenbird.runner.drafting import DraftingPass
from ovenbird.runner.fingerprint import Fingerprint
from ovenbird.runner.forward import ForwardPass, LoraHandle
from ovenbird.runner.network import Network
from ovenbird.runner.transfer import Block
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.pages import Pages
from ovenbird.runtime.prefix_cache import PrefixCache
from ovenbird.runtime.scheduler import PrefixStore, Scheduler
from ovenbird.runtime.sequence import Sequence

log = logging.getLogger(__name__)


class _Closable(Protocol):
    def close(self) -> None: ...


Closable = TypeVar("Closable", bound=_Closable)

_RESERVED_TOKENS = 4096  # of cache, which other models cannot take
_MAX_LOGITS_BYTES = 32 << 20  # in one step, for prompts that are scored


class ModelRunner:
    """A compiled model at work: its program, its share of memory, and the driver that runs jobs on it.

    `context_length` is the most tokens in one sequence, and `limited_by` names the option that would allow more.
    """

    def __init__(self, network: Network, options: Options) -> None:
        options = replace(options, chunk_size=network.chunk_size(options))
        with ExitStack() as resources:
            account = BUDGET.open(network.resident_bytes + network.working_bytes(options))
            resources.callback(account.close)
            program = resources.enter_context(closing(network.compile(options)))
            _reserve_cache(account, program)
            self.drafting = DraftingPass(network, program) if network.drafter else None
            self._forward = self.drafting or ForwardPass(network, program)
            if long_rope := network.long_rope:
                self._forward.switch_graph(long_rope.graph)
            self._resources = resources.pop_all()
        self.graph = long_rope.graph if long_rope else network.graph
        self._networks = [network]  # with those of adopted runners
        self._accounts = [account]  # likewise
        self.groups = program.cache.layout.groups
        cache = PrefixCache(program.cache, account, long_rope.short_length if long_rope else None)
        scheduler = Scheduler(cache, program.limits, _MAX_LOGITS_BYTES // (4 * network.vocabulary_size))
        self.driver = Driver(program, self._forward, scheduler, self._resources.close)
        self.context_length, self.limited_by = self._context(network, options)
        self._media_digests: list[Callable[[], str]] = []
        if options.disk_cache and network.causal:
            scheduler.store = self._open_disk_cache(network, options)

    @property
    def memory_bytes(self) -> int:
        return sum(account.used for account in self._accounts)

    def files_changed(self) -> bool:
        return any(network.files_changed() for network in self._networks)

    def close(self) -> None:
        """Cancel every job, and free the model with all that it has adopted."""
        self.driver.close()

    @contextmanager
    def closed_on_error(self) -> Iterator[None]:
        """For the rest of a start, which may still fail."""
        with ExitStack() as on_error:
            on_error.callback(self.close)
            yield
            on_error.pop_all()

    def adopt(self, companion: Closable) -> Closable:
        """Take over what serves this model, such as its draft model, and close it when the runner closes."""
        with ExitStack() as resources:
            resources.callback(companion.close)
            with self.driver.exclusive():
                self._resources.push(resources.pop_all())
        if isinstance(companion, ModelRunner):
            self._networks += companion._networks
            self._accounts += companion._accounts
        elif isinstance(companion, Account):
            self._accounts.append(companion)
        return companion

    def compile_encoder(self, graph: Graph, options: Options, tokens: int) -> Program:
        """A second program, with no cache, for a medium's encoder. The model's jobs go on while it compiles."""
        self.adopt(BUDGET.open(resident_bytes(graph)))
        return self.adopt(compile_graph(graph, options, tokens, chunk=tokens))

    def take_media(self, graph: Graph, digest: Callable[[], str]) -> None:
        """Switch to the graph that has inputs for media. `digest` covers the weights that will compute them."""
        with self.driver.exclusive():
            self._media_digests[:] = [digest]
            self._forward.switch_graph(graph)

    def add_adapter(self, handle: LoraHandle, weights: AdapterWeights) -> None:
        with self.driver.exclusive():
            self._forward.add_adapter(handle, weights)

    def has_adapter(self, digest: str) -> bool:
        return digest in self._forward.adapters

    def export_cache(self, pages: Pages, blocks: Iterable[Block]) -> Iterator[Arrays]:
        """Each block of pinned pages, in the canonical layout. Steps go on between two blocks."""
        return transfer.export_cache(self.driver, pages, blocks)

    def import_cache(self, sequence: Sequence, stop: int, blocks: Iterable[tuple[Block, Arrays]]) -> bool:
        """Extend a sequence's cache to `stop`, and pin it. Returns False, with no block read, if there is no room."""
        return transfer.import_cache(self.driver, sequence, stop, blocks)

    def _open_disk_cache(self, network: Network, options: Options) -> PrefixStore:
        from ovenbird.runner.disk_prefixes import DiskPrefixes
        from ovenbird.runner.prefix_files import PrefixFiles

        assert network.path
        files = PrefixFiles(options.cache_folder, network.path, options.disk_cache)
        return DiskPrefixes(files, self.driver, Fingerprint(network, self._media_digests, options, self.groups))

    def _context(self, network: Network, options: Options) -> tuple[int, str]:
        limits = self.driver.limits
        if not network.causal and limits.tokens < limits.context:
            return limits.tokens, "chunk_size"
        if limits.context < self.driver.program.limits.context:
            level = logging.WARNING if options.context_length else logging.INFO
            log.log(level, "the cache's memory holds %d tokens, so a session can be no longer", limits.context)
            return limits.context, "cache_memory"
        return limits.context, "context_length"


def _reserve_cache(account: Account, program: Program) -> None:
    layout = program.cache.layout
    length = min(program.limits.context, _RESERVED_TOKENS)
    for group, capacity in zip(layout.groups, layout.capacities, strict=True):
        account.reserve(group.page_bytes * min(capacity, group.pages_needed(length, program.limits.tokens)))
