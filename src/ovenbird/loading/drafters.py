"""Finding and opening a model's own drafter: in the model's file, in a file beside it, or in a checkpoint of its own.

A wrong drafter only makes replies slower. So one that was not asked for by name, and does not fit, is passed over.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from ovenbird.backends import compile_graph
from ovenbird.backends.program import Program
from ovenbird.base.disk_cache import DiskCache, owned_by
from ovenbird.base.errors import GraphError, ModelError
from ovenbird.base.options import Options
from ovenbird.formats.checkpoint import is_drafter_checkpoint
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading import hub_cache
from ovenbird.loading.hub_files import ASSISTANT, base_name, model_files, rank_drafters
from ovenbird.loading.model import Model
from ovenbird.loading.model_formats import CHECKPOINT, GGUF
from ovenbird.loading.ollama.prediction import as_drafter_file, has_ollamas_layer
from ovenbird.loading.sources import Source
from ovenbird.models.drafter import build_drafter, has_prediction_layer, is_drafter
from ovenbird.vocabulary.vocabulary import Vocabulary

log = logging.getLogger(__name__)

_SMALL_VOCABULARY = 16_384  # whose head is not worth trimming
_SHARE = 8  # one token in so many is common: 31,000 of Qwen3.5's
_BLOCK = 1024  # tokens


def with_found_drafter(model: Model, options: Options) -> Model:
    """The model with the drafter that was published with it, or as it is if there is none."""
    file = model.file
    if file is None or model.architecture is None:
        return model
    for source in _candidates(model, file):
        try:
            return with_drafter(model, source, options)
        except ModelError as error:
            log.warning("%s goes without this drafter: %s", model.name, error)
    return model


def with_drafter(model: Model, source: Source | None, options: Options) -> Model:
    """The model with the drafter at `source`, or with None the one in its own file."""
    assert model.file and model.graph
    file = _open(source, options) if source else model.file
    if has_ollamas_layer(file) and not has_prediction_layer(file):
        file = as_drafter_file(file)
    common = common_tokens(model.vocabulary, model.vocabulary_size)
    drafter = build_drafter(file, model.file, model.context_length, common)
    try:
        graph = drafter.attached_to(model.graph)
    except GraphError as error:
        raise ModelError(f"{file.path} is not a drafter for {model.name}: {error}") from error
    path = model.file.path

    def compile_both(options: Options) -> Program:
        model.check_unchanged()
        with owned_by(path):
            return compile_graph(graph, options, model.context_length)

    log.info("%s: drafting with %s", model.name, file.path)
    stamps = (*model.stamps, *(source.stamps() if source else ()))
    return replace(model, drafter=drafter, compile=compile_both, stamps=stamps)


def holds_drafter(source: Source) -> bool:
    """Whether this is a drafter that needs its model, and no model itself."""
    if source.format is GGUF:
        return is_drafter(read_gguf(source.path))
    return is_drafter_checkpoint(source.path)


def find_assistant(source: Source) -> Source | None:
    """A checkpoint's assistant is another checkpoint with a longer name, beside it or from the hub."""
    name = source.name + ASSISTANT
    folder = source.path.absolute()
    places = hub_cache.snapshots(name) if hub_cache.snapshot_of(folder / "config.json") else []
    places.append(folder.with_name(folder.name + ASSISTANT))
    return next((Source(name, place) for place in places if is_drafter_checkpoint(place)), None)


def common_tokens(vocabulary: Vocabulary, size: int) -> list[range]:
    """Ids that cover most English and code, or none if all should be used.

    Tokens are numbered in the order in which they were merged, so the commonest come first. Only single characters
    and the tokens that end a turn may lie anywhere.
    """
    if size <= _SMALL_VOCABULARY:
        return []
    characters = [vocabulary.find(chr(code)) for code in range(ord("!"), ord("~") + 1)]
    blocks = set(range(size // _SHARE // _BLOCK))
    blocks.update(token // _BLOCK for token in (*characters, *vocabulary.end_ids) if token is not None and token < size)
    runs = [list(run) for kept, run in groupby(range(max(blocks) + 1), blocks.__contains__) if kept]
    return [range(run[0] * _BLOCK, min((run[-1] + 1) * _BLOCK, size)) for run in runs]


def _candidates(model: Model, file: ModelFile) -> Iterator[Source | None]:
    assert model.architecture
    if model.architecture.build_drafter and (has_prediction_layer(file) or has_ollamas_layer(file)):
        yield None
    elif not file.path.is_dir():
        yield from (Source(path.name, path) for path in _files_beside(file.path.absolute()))
    elif assistant := find_assistant(Source(model.name, file.path)):
        yield assistant


def _files_beside(path: Path) -> Iterator[Path]:
    """Those of the model's name, or any if no other model lies there."""
    snapshot = hub_cache.snapshot_of(path)
    folder = snapshot or path.parent
    listing = hub_cache.listing(snapshot) if snapshot else {file.name for file in folder.glob("*.gguf")}
    name = base_name(path.name)
    only_model = {base_name(other) for other in model_files(listing)} <= {name}
    for file in rank_drafters(path.relative_to(folder).as_posix(), listing):
        if only_model or base_name(file) == name:
            yield folder / file


def _open(source: Source, options: Options) -> ModelFile:
    if source.format is not CHECKPOINT:
        return read_gguf(source.path, DiskCache(options.cache_folder))
    from ovenbird.loading.converted import open_checkpoint

    with owned_by(source.path):
        return open_checkpoint(source, options)
