"""Finding and opening the image projector (`mmproj`) that belongs to a GGUF file.

A folder may hold many models. Another model's projector of the same width would load, and describe images wrongly,
so one is taken only if something shows that the two were published together.
"""

from contextlib import suppress
from pathlib import Path

from ovenbird.base.disk_cache import DiskCache, owned_by
from ovenbird.base.errors import ModelError
from ovenbird.base.options import Options
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading import hub_cache
from ovenbird.loading.hub_files import base_name, model_files, rank_projectors
from ovenbird.loading.ollama.projector import has_tower, tower_within
from ovenbird.loading.sources import Source


def is_projector(file: ModelFile) -> bool:
    return str(file.metadata.get("general.architecture")) == "clip"


def open_projector(path: Path, name: str, options: Options) -> ModelFile:
    """From an `mmproj` file, from a model's own file, or from the checkpoint of the model called `name`."""
    if path.is_dir() and not options.mmproj:
        from ovenbird.loading import converted

        with owned_by(path):
            return converted.open_projector(Source(name, path), options)
    file = read_gguf(path, DiskCache(options.cache_folder))
    if has_tower(file):
        return tower_within(file)
    if not is_projector(file):
        raise ModelError(f"{path} is not an image projector; such a file usually has mmproj in its name")
    return file


def find_projector(model: ModelFile) -> Path | None:
    """Look in the model's own file, beside it and, in a repository from the hub, in the folders above it."""
    if has_tower(model):
        return model.path
    path = model.path.absolute()
    snapshot = hub_cache.snapshot_of(path)
    folder = snapshot or path.parent
    listing = hub_cache.listing(snapshot) if snapshot else {file.name for file in folder.glob("*.gguf")}
    only_model = len({base_name(name) for name in model_files(listing)} | {base_name(path.name)}) == 1
    for name in rank_projectors(path.relative_to(folder).as_posix(), listing):
        with suppress(ModelError):  # half downloaded, for one
            projector = read_gguf(folder / name)
            if _fits(projector, model) and (snapshot or _is_named_for(projector, model, only_model)):
                return folder / name
    return None


def _fits(projector: ModelFile, model: ModelFile) -> bool:
    width = model.metadata.get(f"{model.metadata.get('general.architecture')}.embedding_length")
    return is_projector(projector) and str(projector.metadata.get("clip.vision.projection_dim", width)) == str(width)


def _is_named_for(projector: ModelFile, model: ModelFile, only_model: bool) -> bool:
    """A name like mmproj-F16.gguf says nothing, so it counts only if the folder has no other model."""
    title = str(model.metadata.get("general.name", ""))
    if title and title == str(projector.metadata.get("general.name")):
        return True
    name = base_name(projector.path.name)
    model_name = base_name(model.path.name)
    return name == model_name or (only_model and (name == "model" or model_name.startswith(name)))
