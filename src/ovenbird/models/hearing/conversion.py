"""The plan of an audio tower's part of a projector file, made from a checkpoint."""

import re
from collections.abc import Mapping
from typing import Any

from ovenbird.formats.fields import Fields
from ovenbird.formats.tensor import Tensor
from ovenbird.models.towers.conversion import TensorPlan


class AudioConversion(TensorPlan):
    """A tower's `convert` reads `audio` and `extractor`, and fills `metadata` and `tensors`.

    The keys of `metadata` leave out "clip.audio.".
    """

    owner = re.compile(r"(?:model\.|thinker\.)?(?:audio_tower|embed_audio|multi_modal_projector)\.")
    in_layer = re.compile(r"layers\.(\d{1,9})\.(.+)")
    layer_prefix = "a.blk."

    def __init__(self, config: Fields, extractor: Fields, checkpoint: Mapping[str, Tensor]) -> None:
        super().__init__(config, checkpoint)
        self.audio = config.section("audio_config")
        self.extractor = extractor


def require_published(settings: Fields, published: Mapping[str, Any]) -> None:
    """A projector file has no place for these settings, so no other value of them can be run."""
    for key, value in settings.items():
        if key in published and value != published[key]:
            raise settings.unsupported(f"an audio tower with {key} = {value!r:.40}")
