"""Vision towers: what turns a picture into rows for a language model's prompt. One module for each kind.

A module is named as GGUF's `clip.projector_type` names its kind. It has a `TOWER` class, the `MODEL_TYPES` of the
checkpoints that have such a tower, and `convert(conversion)` for them.
"""

import importlib
import re
from types import ModuleType

from ovenbird.formats.fields import Fields
from ovenbird.formats.model_file import ModelFile
from ovenbird.models.towers.tower import Tower

KINDS = (
    "gemma3",
    "gemma4uv",
    "gemma4v",
    "idefics3",
    "lfm2",
    "muse-glimmer",
    "pixtral",
    "qwen2.5vl_merger",
    "qwen3vl_merger",
)
# llama.cpp convolves with the first and transposes the second, which it can do with floats alone.
FLOAT32_TENSORS = ("patch_embd.", "mm.input_projection.")


def load(kind: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{re.sub('[.-]', '_', kind)}")


def of_checkpoint(config: Fields) -> str | None:
    """By the model's type or, as LLaVA takes any tower, by the tower's."""
    types = (config.values.get("model_type"), dict(config.section("vision_config").items()).get("model_type"))
    return next((kind for each in types for kind in KINDS if each in load(kind).MODEL_TYPES), None)


def build_tower(file: ModelFile, max_tokens: int | None = None) -> Tower:
    """Check a projector's file and build its graph. `max_tokens` is the user's limit for one picture."""
    clip = Fields(file.path, file.metadata, "clip.")
    if not clip.flag("has_vision_encoder", False):
        raise clip.unsupported("a projector with no vision encoder", "name one that is for images")
    kind = clip.choice(clip.spelling("vision.projector_type", "projector_type"), KINDS)
    return load(kind).TOWER(file, max_tokens)
