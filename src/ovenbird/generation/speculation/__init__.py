"""Speculative decoding: a cheap drafter proposes the next few tokens, so that one step can verify them all.

`drafter` has the loop that every drafter takes part in, and each other file is one kind of drafter.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ovenbird.base.options import Options
from ovenbird.generation.speculation.draft_model import ModelDrafter, load_draft_model
from ovenbird.generation.speculation.drafter import Drafter
from ovenbird.generation.speculation.lookup import LookupDrafter
from ovenbird.loading.model import Model
from ovenbird.runner.model_runner import ModelRunner
from ovenbird.settings import Settings

NewDrafter = Callable[[Settings], Drafter]

_DRAFT_SHARE = 0.25  # of `cache_memory`


def start_with_drafter(
    target: Model, options: Options, draft: str | os.PathLike[str] | None
) -> tuple[ModelRunner, NewDrafter | None]:
    """The target's runner, and what makes each reply's drafter."""
    if draft in (None, "off"):
        return ModelRunner(target, options), None
    if draft == "lookup":
        return ModelRunner(target, options), lambda _: LookupDrafter()
    own = replace(_with_share(options, _DRAFT_SHARE), offload_layers=None, mmproj=None)
    model = load_draft_model(draft, target, own)
    runner = ModelRunner(target, _with_share(options, 1 - _DRAFT_SHARE))
    with runner.closed_on_error():
        draft_runner = runner.adopt(ModelRunner(model, own))
    return runner, partial(ModelDrafter, draft_runner, min(model.vocabulary_size, target.vocabulary_size))


def _with_share(options: Options, share: float) -> Options:
    return replace(options, cache_memory=options.cache_memory and max(1, int(options.cache_memory * share)))
