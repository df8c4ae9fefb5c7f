"""Speculative decoding: a cheap drafter proposes the next few tokens, so that one step can verify them all.

`rounds` has the algorithm, and `planner` chooses each draft's length. The other files are one drafter each.
"""

import os
from collections.abc import Callable
from dataclasses import replace

from ovenbird.base.errors import OptionError
from ovenbird.base.options import Options
from ovenbird.generation.speculation.draft_model import ModelDrafter, load_draft_model
from ovenbird.generation.speculation.drafter import Drafter
from ovenbird.generation.speculation.lookup import LookupDrafter
from ovenbird.generation.speculation.own import OwnDrafter
from ovenbird.loading.drafters import holds_drafter, with_drafter, with_found_drafter
from ovenbird.loading.model import Model
from ovenbird.loading.sources import locate
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.settings import Settings

NewDrafters = Callable[[Settings], list[Drafter]]

_DRAFT_SHARE = 0.25  # of `cache_memory`


def start_with_drafters(
    target: Model, options: Options, draft: str | os.PathLike[str]
) -> tuple[ModelRunner, NewDrafters]:
    """The target's runner, and what makes each reply's drafters."""
    if draft == "off" or (draft == "auto" and not _drafts_change_nothing(target, options)):
        return ModelRunner(target, options), lambda _: []
    target.check_generates()
    if draft == "auto":
        return _start(with_found_drafter(target, options), options)
    if draft == "lookup":
        return _start(target, options)
    if draft == "own":
        _check_runs_own_drafter(target, options)
        if not (found := with_found_drafter(target, options)).drafter:
            raise OptionError(f"{target.name} has no drafter of its own; use draft='lookup'", field="draft")
        return _start(found, options)
    if holds_drafter(source := locate(draft)):
        _check_runs_own_drafter(target, options)
        return _start(with_drafter(target, source, options), options)
    return _start_with_draft_model(target, options, draft)


def _start(target: Model, options: Options) -> tuple[ModelRunner, NewDrafters]:
    runner = ModelRunner(target, options)
    if drafting := runner.drafting:
        return runner, lambda settings: [LookupDrafter(), OwnDrafter(drafting, settings)]
    return runner, lambda _: [LookupDrafter()]


def _start_with_draft_model(
    target: Model, options: Options, draft: str | os.PathLike[str]
) -> tuple[ModelRunner, NewDrafters]:
    own = replace(_with_share(options, _DRAFT_SHARE), offload_layers=None, mmproj=None)
    model = load_draft_model(draft, target, own)
    runner = ModelRunner(target, _with_share(options, 1 - _DRAFT_SHARE))
    with runner.closed_on_error():
        draft_runner = runner.adopt(ModelRunner(model, own))
    size = min(model.vocabulary_size, target.vocabulary_size)
    return runner, lambda settings: [LookupDrafter(), ModelDrafter(draft_runner, size, settings)]


def _check_runs_own_drafter(target: Model, options: Options) -> None:
    if options.backend == "openvino" or options.splits_graph or target.graph is None:
        raise OptionError("a model's own drafter runs only on cpu, or with all of the model on gpu", field="draft")


def _drafts_change_nothing(model: Model, options: Options) -> bool:
    """Only our own kernels give a token the same bits, whatever else is in its step."""
    return model.can_generate and model.graph is not None and options.device == "cpu"


def _with_share(options: Options, share: float) -> Options:
    return replace(options, cache_memory=options.cache_memory and max(1, int(options.cache_memory * share)))
