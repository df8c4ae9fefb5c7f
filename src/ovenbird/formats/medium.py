"""A medium: what a message may hold besides text."""

from typing import Literal, get_args

from ovenbird.formats.picture import Picture
from ovenbird.formats.sound.clip import Clip

Medium = Picture | Clip
Modality = Literal["vision", "audio"]  # as projector files and servers name them
MODALITIES: frozenset[Modality] = frozenset(get_args(Modality))


def modality_of(medium: Medium) -> Modality:
    return "vision" if isinstance(medium, Picture) else "audio"
