"""A checkpoint's towers to an `mmproj` file that llama.cpp runs too."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_json
from ovenbird.formats.fields import Fields
from ovenbird.formats.medium import Modality
from ovenbird.formats.model_file import ModelFile
from ovenbird.formats.quantised import read_weights
from ovenbird.loading.convert_output import Progress, chosen_type, write_planned
from ovenbird.models import architectures
from ovenbird.models.convert.conversion import Planned

Part = tuple[dict[str, Any], dict[str, Planned]]  # one tower's metadata and tensors


@dataclass
class ProjectorPlan:
    """The metadata and tensors of those of a checkpoint's towers that run, and the `problems` of its others."""

    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Planned] = field(default_factory=dict)
    modalities: frozenset[Modality] = frozenset()
    problems: dict[Modality, str] = field(default_factory=dict)


def tower_kind(folder: Path) -> str | None:
    """The kinds of the checkpoint's towers, if it has any that Ovenbird runs."""
    metadata = plan_projector(folder).metadata
    return " and ".join(kind for key, kind in metadata.items() if key.endswith("projector_type")) or None


def convert_projector(folder: Path, target: Path, quantize: str | None, name: str, progress: Progress | None) -> None:
    """Write `target` whole or not at all. Towers suffer from fewer than 8 bits, so no type is narrower than Q8_0."""
    from ovenbird.models import hearing, towers

    plan = plan_projector(folder)
    if not plan.modalities:
        raise ModelError(next(iter(plan.problems.values()), f"{folder} has no tower for pictures or sound"))
    wanted = "q8_0" if quantize and quantize.lower().startswith("q") else quantize
    metadata = {"general.architecture": "clip", "general.type": "mmproj", "general.name": name} | plan.metadata
    float32 = towers.FLOAT32_TENSORS + hearing.FLOAT32_TENSORS
    write_planned(target, metadata, plan.tensors, chosen_type(wanted), progress, float32)


def plan_projector(folder: Path) -> ProjectorPlan:
    """It is checked, but no layer's matrix is read."""
    path = folder / "config.json"
    config = Fields(path, architectures.without_thinker(read_json(path)))
    planners: dict[Modality, Callable[[Path, Fields], Part]] = {"vision": _plan_vision, "audio": _plan_audio}
    plan = ProjectorPlan()
    for modality, planner in planners.items():
        if not config.values.get(f"{modality}_config"):
            continue
        try:
            metadata, tensors = planner(folder, config)
        except ModelError as error:
            plan.problems[modality] = str(error)
            continue
        plan.metadata |= metadata
        plan.tensors |= tensors
        plan.modalities |= {modality}
    if plan.modalities == {"vision", "audio"}:  # llama.cpp would take a bare projector_type for both
        plan.metadata["clip.vision.projector_type"] = plan.metadata.pop("clip.projector_type")
    return plan


def _plan_vision(folder: Path, config: Fields) -> Part:
    from ovenbird.models import towers
    from ovenbird.models.towers.conversion import TowerConversion

    model_type = config.values.get("model_type")
    if not (kind := towers.of_checkpoint(config)):
        raise config.unsupported(f"the vision tower of {model_type!s:.40}", "docs/images.md lists those that are")
    conversion = TowerConversion(config, _processor(folder, "image_processor"), read_weights(folder))
    if not conversion.has_weights:
        raise ModelError(f"{folder} was saved without the weights of its vision tower; use the whole checkpoint")
    towers.load(kind).convert(conversion)
    metadata: dict[str, Any] = {
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        f"clip.use_{conversion.activation}": True,
        "clip.vision.projection_dim": _text_width(config),
    }
    metadata |= {f"clip.vision.{key}": value for key, value in conversion.metadata.items()}
    towers.build_tower(_outline(folder, metadata, conversion.tensors))
    return metadata, conversion.tensors


def _plan_audio(folder: Path, config: Fields) -> Part:
    from ovenbird.models import hearing
    from ovenbird.models.hearing.conversion import AudioConversion

    model_type = config.values.get("model_type")
    if not (kind := hearing.of_checkpoint(model_type)):
        raise config.unsupported(f"the audio tower of {model_type!s:.40}", "docs/sound.md lists those that are")
    conversion = AudioConversion(config, _processor(folder, "feature_extractor"), read_weights(folder))
    if not conversion.has_weights:
        raise ModelError(f"{folder} was saved without the weights of its audio tower; use the whole checkpoint")
    hearing.KINDS[kind].convert(conversion)
    metadata: dict[str, Any] = {
        "clip.has_audio_encoder": True,
        "clip.audio.projector_type": kind,
        "clip.audio.projection_dim": _text_width(config),
    }
    metadata |= {f"clip.audio.{key}": value for key, value in conversion.metadata.items()}
    hearing.build_tower(_outline(folder, metadata, conversion.tensors))
    return metadata, conversion.tensors


def _text_width(config: Fields) -> int:
    return architectures.of_checkpoint(config)[1].count("hidden_size")


def _outline(folder: Path, metadata: dict[str, Any], tensors: dict[str, Planned]) -> ModelFile:
    outlines = {name: planned.outline(name) for name, planned in tensors.items()}
    return ModelFile(folder / "config.json", metadata, outlines, digest=str)


def _processor(folder: Path, part: str) -> Fields:
    """Version 5 of transformers saves its settings inside the processor's, and version 4 in a file of their own."""
    path = folder / "processor_config.json"
    if path.exists() and part in (processor := Fields(path, read_json(path))):
        return processor.section(part)
    path = folder / "preprocessor_config.json"
    return Fields(path, read_json(path) if path.exists() else {})
