"""What can be said of a model before it is downloaded, from its headers: whether it runs, and whether it fits."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from ovenbird.base.errors import ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.formats.adjusted import with_adjustments
from ovenbird.formats.checkpoint import INDEX, WEIGHTS, is_drafter_checkpoint, is_whisper_checkpoint, weights_opened_by
from ovenbird.formats.gguf_header import MAGIC, parse_header
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.open_file import OpenFile
from ovenbird.formats.tensor import Tensor
from ovenbird.loading import hub, hub_files
from ovenbird.loading.convert import outline_checkpoint
from ovenbird.loading.description import describe_file, verdict
from ovenbird.loading.hub_files import Reference
from ovenbird.loading.ollama.variants import respell
from ovenbird.loading.remote_file import NetworkError, RemoteFile
from ovenbird.models.drafter import is_drafter

if TYPE_CHECKING:
    from ovenbird.loading.ollama.registry import Registry

# As from `describe_file`. That of a model which is not here also has its `name`, and the bytes to `download`.
Report = dict[str, Any]


def refuse_if_unrunnable(report: Report) -> None:
    if "cannot_run" in report:
        raise ModelError(f"{report['name']} {verdict(report)}")


def describe_in_registry(registry: "Registry", options: Options) -> Report:
    report = _describe_gguf([registry.open_weights()], options)
    return {"name": str(registry.name), "download": registry.missing_bytes, **report}


def choose(repository: hub.Repository, reference: Reference, options: Options) -> tuple[Reference, Report]:
    """The model that is meant, and its report. Where the name leaves the quantisation open, it is one that fits.

    That is the usual one, or else the largest smaller one that fits, or else the smallest.
    """
    listing = repository.sizes
    if reference.pick or hub_files.is_checkpoint(reference, listing):
        return reference, describe_in_hub(repository, reference, options)
    models = hub_files.model_files(listing)
    sizes = {key: sum(listing.get(file, 0) for file in files) for key, files in models.items()}

    def judged(key: str) -> tuple[Reference, Report]:
        picked = reference._replace(pick=hub_files.shortest_pick(key, listing))
        return picked, describe_in_hub(repository, picked, options)

    first_files = {PurePosixPath(files[0]).name: key for key, files in models.items()}
    if (here := hub.find(reference)) and here.name in first_files:
        return judged(first_files[here.name])  # A second pull updates the model, and does not add another.
    usual_files = hub_files.pick_files(reference, listing)
    usual = next(key for key, files in models.items() if files == usual_files)
    chosen = judged(usual)
    if not (memory := chosen[1].get("memory")) or memory["fits"]:
        return chosen
    smaller = [
        key for key in models if hub_files.base_name(key) == hub_files.base_name(usual) and sizes[key] < sizes[usual]
    ]
    smaller.sort(key=sizes.__getitem__, reverse=True)
    hopeful = [key for key in smaller if memory["weights"] * sizes[key] < memory["available"] * sizes[usual]]
    for key in hopeful or smaller[-1:]:
        picked, report = judged(key)
        if "cannot_run" not in report:
            chosen = picked, report
            if report.get("memory", {}).get("fits"):
                break
    return chosen


def describe_in_hub(repository: hub.Repository, reference: Reference, options: Options) -> Report:
    if hub_files.is_checkpoint(reference, repository.sizes):
        report = _describe_checkpoint(repository, options)
    elif (files := hub_files.pick_files(reference, repository.sizes))[0].endswith(".gguf"):
        report = _describe_gguf([repository.open(file) for file in files], options)
    else:
        report = {}
    return {"name": str(reference), "download": repository.missing_bytes(reference), **report}


def _describe_gguf(shards: list[RemoteFile], options: Options) -> Report:
    if options.quantize:
        raise OptionError(f"quantize applies to checkpoints, and {shards[0].path} is a GGUF file; leave it out")
    headers = []
    tensors = {}
    for shard in shards:
        if not shard.starts_with(MAGIC):
            raise ModelError(f"{shard.path} is not a GGUF file: it starts with {shard.read(0, 16)!r}")
        metadata, placements = parse_header(shard)
        shard.header_size = min((place.start for place in placements), default=shard.size)
        headers.append(metadata)
        for place in placements:
            tensors[place.name] = Tensor(place.name, place.type, place.shape, shard.whole[place.start : place.stop])
    file = ModelFile(shards[0].path, headers[0], with_adjustments(tensors, shards[0].path), digest=str)
    with suppress(ModelError):  # Its architecture is unknown, as the report will say.
        if "adapter.type" in file.metadata or is_drafter(file):  # which can be judged only with its model
            return {}
    return _judged(lambda: respell(file), shards, options)


def _describe_checkpoint(repository: hub.Repository, options: Options) -> Report:
    folder = repository.settings_folder
    has_two_sets = WEIGHTS in repository.sizes and INDEX in repository.sizes  # The index would lead to the other.
    if is_whisper_checkpoint(folder) or is_drafter_checkpoint(folder) or has_two_sets:
        return {}
    files: list[RemoteFile] = []

    def open_file(path: Path) -> OpenFile:
        if path.parent != folder:  # A sentence-transformers module has come with the settings.
            return OpenFile(path)
        files.append(file := repository.open(path.name))
        file.header_size = 8 + int.from_bytes(file.read(0, 8), "little")
        return file

    with weights_opened_by(open_file):
        return _judged(lambda: outline_checkpoint(folder, options.quantize), files, options)


def _judged(outline: Callable[[], ModelFile], files: list[RemoteFile], options: Options) -> Report:
    """A fault that was found after some weights were guessed may be the guess's, so it is not reported."""
    try:
        report = describe_file(outline(), options.context_length)
    except NetworkError:
        raise
    except ModelError as error:
        report = {"cannot_run": str(error)}
    if any(file.was_guessed for file in files):
        report.pop("cannot_run", None)
    return report
