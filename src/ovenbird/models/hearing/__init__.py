"""Audio towers: what turns sound into rows for a language model's prompt. One module for each kind.

As in `towers`, a module is named as GGUF's `clip.audio.projector_type` names its kind. It has a `TOWER` class, the
`MODEL_TYPES` of the checkpoints that have such a tower, and `convert(conversion)` for them.
"""

from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.models.hearing import gemma4a, gemma4ua, qwen3a
from ovenbird.models.hearing.tower import AudioTower

KINDS = {"gemma4a": gemma4a, "gemma4ua": gemma4ua, "qwen3a": qwen3a}
FLOAT32_TENSORS = ("a.conv1d.", "a.conv2d.", ".conv_dw.", "a.position_embd.")  # llama.cpp needs these as floats


def of_checkpoint(model_type: object) -> str | None:
    return next((kind for kind, module in KINDS.items() if model_type in module.MODEL_TYPES), None)


def build_tower(file: ModelFile) -> AudioTower:
    """Check a projector's file and build its graphs for sound."""
    clip = Fields(file.path, file.metadata, "clip.")
    if not clip.flag("has_audio_encoder", False):
        raise clip.unsupported("a projector with no audio encoder", "name one that is for sound")
    return KINDS[clip.choice(clip.spelling("audio.projector_type", "projector_type"), KINDS)].TOWER(file)
