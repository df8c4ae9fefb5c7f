"""Compiling a model, and any draft model, within the process's memory budget."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from ovenbird.backends import DEFAULT_CHUNK
from ovenbird.backends.batch import Batch
from ovenbird.backends.program import Arrays, Program
from ovenbird.base.memory import BUDGET, Account
from ovenbird.base.options import Options
from ovenbird.formats.mapped import Reading
from ovenbird.generation.draft import DraftModel, ModelDrafter, check_can_draft
from ovenbird.generation.generator import NewDrafter
from ovenbird.generation.speculation import LookupDrafter
from ovenbird.loading.model import Model, load_model
from ovenbird.loading.sources import locate
from ovenbird.models import architectures
from ovenbird.runtime.driver import Driver
from ovenbird.runtime.forward import forward_pass
from ovenbird.runtime.scheduler import Work

log = logging.getLogger(__name__)

_MAX_ENCODED_TOKENS = 8192
_RESERVED_TOKENS = 4096  # of cache, which other models cannot take
_DRAFT_SHARE = 0.25  # of `cache_memory`


def start_driver(
    model: Model, options: Options, resources: ExitStack, shared_inputs: Callable[[Work], Arrays]
) -> Driver:
    """The driver takes `resources` over, and frees them when it closes."""
    program, account = compile_model(model, options, resources)
    forward = forward_pass(program, model.graph, shared_inputs)
    reading = resources.enter_context(closing(Reading(model.mapped)))

    def guarded(batch: Batch, work: Work) -> Arrays:
        with reading:
            return forward(batch, work)

    return Driver(program, guarded, account, resources.pop_all().close)


def context_of(model: Model, driver: Driver, options: Options) -> tuple[int, str]:
    """The most tokens in one sequence, and the option that would allow more."""
    limits = driver.limits
    if not model.causal and limits.tokens < limits.context:
        return limits.tokens, "chunk_size"
    if limits.context < driver.program.limits.context:
        level = logging.WARNING if options.context_length else logging.INFO
        log.log(level, "the cache's memory holds %d tokens, so a session can be no longer", limits.context)
        return limits.context, "cache_memory"
    return limits.context, "context_length"


def compile_model(model: Model, options: Options, resources: ExitStack) -> tuple[Program, Account]:
    """Closing `resources` frees both."""
    if not model.causal and options.chunk_size is None:
        options = replace(options, chunk_size=min(model.context_length, _MAX_ENCODED_TOKENS))
    if model.projector and (least := _two_way_tokens(model, options)) > (options.chunk_size or DEFAULT_CHUNK):
        options = replace(options, chunk_size=least)
    account = resources.enter_context(closing(BUDGET.open(model.resident_bytes + _working_bytes(model, options))))
    program = resources.enter_context(closing(model.compile(options)))
    layout = program.cache.layout
    length = min(program.limits.context, _RESERVED_TOKENS)
    for group, capacity in zip(layout.groups, layout.capacities, strict=True):
        account.reserve(group.page_bytes * min(capacity, group.pages_needed(length, program.limits.tokens)))
    return program, account


def start_drafting(
    draft: str | os.PathLike[str], target: Model, options: Options, resources: ExitStack
) -> tuple[NewDrafter, Options]:
    """What makes each reply's drafter, and the options that are left for the target."""
    if draft == "lookup":
        return lambda _: LookupDrafter(), options
    quantize = options.quantize if locate(draft).format.quantizable else None
    own = replace(_with_share(options, _DRAFT_SHARE), quantize=quantize, offload_layers=None, mmproj=None)
    model = load_model(draft, replace(own, context_length=None))
    check_can_draft(model, target)
    program, account = compile_model(model, own, resources)
    return partial(ModelDrafter, DraftModel(model, program, target, account)), _with_share(options, 1 - _DRAFT_SHARE)


def _working_bytes(model: Model, options: Options) -> int:
    """About what a step's activations and the tokenizer's tables take."""
    activations = 16 * 4 * (options.chunk_size or DEFAULT_CHUNK) * model.width
    return min(activations + 256 * model.vocabulary_size, model.resident_bytes // 4)


def _two_way_tokens(model: Model, options: Options) -> int:
    """How many tokens of a picture may have to be computed in one step."""
    usual = architectures.declared(model.metadata["general.architecture"], "TWO_WAY_TOKENS", 0)
    return min(usual and max(usual, options.image_tokens or 0), _MAX_ENCODED_TOKENS)


def _with_share(options: Options, share: float) -> Options:
    return replace(options, cache_memory=options.cache_memory and max(1, int(options.cache_memory * share)))
