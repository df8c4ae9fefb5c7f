"""Finding and opening the projector (`mmproj`) that belongs to a GGUF file: its towers for pictures and sound.

A folder may hold many models. Another model's projector of the same width would load, and describe images wrongly,
so one is taken only if something shows that the two were published together.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from ovenbird.base.disk_cache import DiskCache, owned_by
from ovenbird.base.errors import ModelChangedError, ModelError
from ovenbird.base.options import Options
from ovenbird.formats.fields import Fields
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.medium import MODALITIES, Modality
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading import hub_cache
from ovenbird.loading.convert_projector import plan_projector
from ovenbird.loading.hub_files import base_name, model_files, rank_projectors
from ovenbird.loading.model import Model
from ovenbird.loading.ollama.projector import has_tower, tower_within
from ovenbird.loading.ollama.variants import respell
from ovenbird.loading.sources import Source
from ovenbird.models import architectures
from ovenbird.vocabulary.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ovenbird.models.hearing.tower import AudioTower
    from ovenbird.models.towers.tower import Tower

AnyTower = TypeVar("AnyTower", "Tower", "AudioTower")


class Towers(NamedTuple):
    """A projector's towers. `problems` says why each other one cannot be used, the one that matters most first."""

    vision: "Tower | None"
    audio: "AudioTower | None"
    problems: dict[Modality, str]

    @property
    def modalities(self) -> frozenset[Modality]:
        return MODALITIES.difference(self.problems)


def is_projector(file: ModelFile) -> bool:
    return str(file.metadata.get("general.architecture")) == "clip"


def open_projector(path: Path, name: str, options: Options) -> ModelFile:
    """From an `mmproj` file, from a model's own file, or from the checkpoint of the model called `name`."""
    if path.is_dir() and not options.mmproj:
        from ovenbird.loading import converted

        with owned_by(path):
            return converted.open_projector(Source(name, path), options)
    return _projector_in(read_gguf(path, DiskCache(options.cache_folder)))


def open_towers(
    projector: ModelFile, model: ModelFile, vocabulary: Vocabulary | None = None, image_tokens: int | None = None
) -> Towers:
    """Those of the projector's towers that run, and are for this model."""
    from ovenbird.models import hearing, towers

    problems: dict[Modality, str] = {}

    def attempt(modality: Modality, build: Callable[[], AnyTower]) -> AnyTower | None:
        try:
            tower = build()
        except ModelChangedError:
            raise
        except ModelError as error:
            problems[modality] = str(error)
            return None
        if reason := _misfit(tower, model, vocabulary):
            problems[modality] = f"{projector.path} is the projector of another model than {model.path}: {reason}"
            return None
        return tower

    vision = attempt("vision", lambda: towers.build_tower(projector, image_tokens))
    audio = attempt("audio", lambda: hearing.build_tower(projector))
    if projector.metadata.get("clip.has_audio_encoder") and not projector.metadata.get("clip.has_vision_encoder"):
        problems = dict(reversed(problems.items()))
    return Towers(vision, audio, problems)


def with_projector(model: Model, source: Source, options: Options) -> Model:
    """A GGUF's model with the projector that came with it, or with the reason why that cannot be used."""
    assert model.file
    if options.mmproj or not (path := _projector_of(model.file, source)):
        return model
    try:
        towers = open_towers(open_projector(path, model.name, options), model.file, model.vocabulary)
    except ModelChangedError:  # Another try may well succeed, so the model must not go on without it.
        raise
    except ModelError as error:
        return replace(model, media_problems={"vision": str(error), "audio": str(error)})
    usable = towers.modalities
    return replace(model, projector=path if usable else None, modalities=usable, media_problems=towers.problems)


def modalities_of(source: Source) -> frozenset[Modality]:
    """Those for which a GGUF file or a checkpoint comes with a tower that runs, found without loading the model."""
    try:
        if source.path.is_dir():
            return plan_projector(source.path).modalities
        model = respell(read_gguf(source.path))
        path = _projector_of(model, source)
        return open_towers(_projector_in(read_gguf(path)), model).modalities if path else frozenset()
    except ModelError:
        return frozenset()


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


def _projector_of(model: ModelFile, source: Source) -> Path | None:
    if source.manifest and not has_tower(model):
        return source.manifest.blobs.get("projector")
    return find_projector(model)


def _projector_in(file: ModelFile) -> ModelFile:
    if has_tower(file):
        return tower_within(file)
    if not is_projector(file):
        raise ModelError(f"{file.path} is not an image projector; such a file usually has mmproj in its name")
    return file


def _misfit(tower: "Tower | AudioTower", model: ModelFile, vocabulary: Vocabulary | None = None) -> str | None:
    architecture = architectures.of_file(Fields(model.path, model.metadata))
    name = architecture.name
    fields = Fields(model.path, model.metadata, f"{name}.")
    width = tower.graph.outputs["features"].dim(1) // (1 + tower.deep_layers)
    # Ollama's files do not say how many layers take features.
    usual_depth = max(tower.deep_layers, 1) if architecture.takes_deep_features else 0
    if name not in tower.architectures:
        return f"it serves {' and '.join(tower.architectures)}, not {name}"
    if width != fields.count("embedding_length"):
        return f"its features are {width} wide, not {fields.count('embedding_length')}"
    if fields.count("n_deepstack_layers", usual_depth, least=0) != tower.deep_layers:
        return f"it has features for {tower.deep_layers} of the first layers"
    if vocabulary and vocabulary.find(re.split(r"(?<=[>\]])", tower.mark)[0]) is None:
        return f"the vocabulary cannot spell {tower.mark}"
    return None


def _fits(projector: ModelFile, model: ModelFile) -> bool:
    width = model.metadata.get(f"{model.metadata.get('general.architecture')}.embedding_length")
    widths = {str(projector.metadata.get(f"clip.{modality}.projection_dim", width)) for modality in MODALITIES}
    return is_projector(projector) and widths == {str(width)}


def _is_named_for(projector: ModelFile, model: ModelFile, only_model: bool) -> bool:
    """A name like mmproj-F16.gguf says nothing, so it counts only if the folder has no other model."""
    title = str(model.metadata.get("general.name", ""))
    if title and title == str(projector.metadata.get("general.name")):
        return True
    name = base_name(projector.path.name)
    model_name = base_name(model.path.name)
    return name == model_name or (only_model and (name == "model" or model_name.startswith(name)))
