"""A checkpoint's vision tower to an `mmproj` file that llama.cpp runs too."""

from pathlib import Path
from typing import Any

from ovenbird.base.errors import ModelError
from ovenbird.formats.checkpoint import read_checkpoint, read_json
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.convert_output import Progress, chosen_type, write_planned
from ovenbird.models import architectures
from ovenbird.models.convert.conversion import Planned


def tower_kind(folder: Path) -> str | None:
    """The kind of the checkpoint's tower, if it has one that Ovenbird runs."""
    try:
        return plan_projector(folder)[0]["clip.projector_type"] if has_vision_config(folder) else None
    except ModelError:
        return None


def has_vision_config(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("vision_config"))


def convert_projector(folder: Path, target: Path, quantize: str | None, name: str, progress: Progress | None) -> None:
    """Write `target` whole or not at all. Towers suffer from fewer than 8 bits, so no type is narrower than Q8_0."""
    from ovenbird.models.towers import FLOAT32_TENSORS

    metadata, tensors = plan_projector(folder)
    wanted = "q8_0" if quantize and quantize.lower().startswith("q") else quantize
    write_planned(target, metadata | {"general.name": name}, tensors, chosen_type(wanted), progress, FLOAT32_TENSORS)


def plan_projector(folder: Path) -> tuple[dict[str, Any], dict[str, Planned]]:
    """The projector's metadata and tensors, checked. No layer's matrix is read."""
    from ovenbird.models import towers
    from ovenbird.models.towers.conversion import TowerConversion

    config = Fields(folder / "config.json", read_json(folder / "config.json"))
    model_type = config.values.get("model_type")
    if not (kind := towers.of_checkpoint(model_type)):
        raise config.unsupported(f"the vision tower of {model_type!s:.40}", "docs/images.md lists those that are")
    text_width = architectures.of_checkpoint(config)[1].count("hidden_size")
    conversion = TowerConversion(config, _image_processor(folder), read_checkpoint(folder))
    if not conversion.has_weights:
        raise ModelError(f"{folder} was saved without the weights of its vision tower; use the whole checkpoint")
    towers.load(kind).convert(conversion)
    metadata: dict[str, Any] = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        "clip.use_gelu": True,
        "clip.vision.projection_dim": text_width,
    }
    metadata |= {f"clip.vision.{key}": value for key, value in conversion.metadata.items()}
    outlines = {name: planned.outline(name) for name, planned in conversion.tensors.items()}
    towers.build_tower(ModelFile(folder / "config.json", metadata, outlines, digest=str))
    return metadata, conversion.tensors


def _image_processor(folder: Path) -> Fields:
    """Version 5 of transformers saves its settings inside the processor's, and version 4 in a file of their own."""
    path = folder / "processor_config.json"
    if path.exists() and "image_processor" in (processor := Fields(path, read_json(path))):
        return processor.section("image_processor")
    path = folder / "preprocessor_config.json"
    return Fields(path, read_json(path) if path.exists() else {})
