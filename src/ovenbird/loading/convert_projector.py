"""A checkpoint's vision tower to an `mmproj` file that llama.cpp runs too."""

from pathlib import Path

from ovenbird.formats.checkpoint import read_checkpoint, read_json
from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.loading.convert_output import Progress, chosen_type, write_planned
from ovenbird.models import architectures


def tower_kind(folder: Path) -> str | None:
    """The kind of the checkpoint's tower, if it has one that Ovenbird runs."""
    config = read_json(folder / "config.json")
    if not config.get("vision_config"):
        return None
    from ovenbird.models import towers

    return towers.of_checkpoint(config.get("model_type"))


def convert_projector(folder: Path, target: Path, quantize: str | None, name: str, progress: Progress | None) -> None:
    """Write `target` whole or not at all. Towers suffer from fewer than 8 bits, so no type is narrower than Q8_0."""
    from ovenbird.models import towers
    from ovenbird.models.towers.conversion import TowerConversion

    kind = tower_kind(folder)
    assert kind
    config = Fields(folder / "config.json", read_json(folder / "config.json"))
    text_width = architectures.of_checkpoint(config)[1].count("hidden_size")
    conversion = TowerConversion(config, _image_processor(folder), read_checkpoint(folder))
    towers.load(kind).convert(conversion)
    metadata = {
        "general.architecture": "clip",
        "general.type": "mmproj",
        "general.name": name,
        "clip.has_vision_encoder": True,
        "clip.projector_type": kind,
        "clip.use_gelu": True,
        "clip.vision.projection_dim": text_width,
    }
    metadata |= {f"clip.vision.{key}": value for key, value in conversion.metadata.items()}
    outlines = {name: planned.outline(name) for name, planned in conversion.tensors.items()}
    towers.build_tower(ModelFile(folder / "config.json", metadata, outlines, digest=str))
    wanted = "q8_0" if quantize and quantize.lower().startswith("q") else quantize
    write_planned(target, metadata, conversion.tensors, chosen_type(wanted), progress, towers.FLOAT32_TENSORS)


def _image_processor(folder: Path) -> Fields:
    """Version 5 of transformers saves its settings inside the processor's, and version 4 in a file of their own."""
    path = folder / "processor_config.json"
    if path.exists() and "image_processor" in (processor := Fields(path, read_json(path))):
        return processor.section("image_processor")
    path = folder / "preprocessor_config.json"
    return Fields(path, read_json(path) if path.exists() else {})
