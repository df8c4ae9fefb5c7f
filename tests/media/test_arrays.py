"""Pictures that are given as arrays."""

import numpy as np
import pytest

from ovenbird import InputError
from ovenbird.formats.picture import Picture
from tests.media.cases import GREEDY, asking, noise, outcome, seeing_engine

RGB = np.asarray(noise())
OPAQUE = np.dstack([RGB, np.full(RGB.shape[:2], 255, np.uint8)])


@pytest.mark.parametrize(
    "array",
    [RGB, OPAQUE, RGB / 255, RGB.astype(np.float32), RGB.astype(int), RGB * np.uint16(257), RGB.transpose(2, 0, 1)],
    ids=lambda array: f"{array.dtype}{array.shape}",
)
def test_each_usual_form_is_the_same_picture(array):
    assert Picture.of(array) == Picture.of(noise())


def test_grey_and_masks():
    grey = RGB[:, :, 0]
    assert (
        Picture.of(grey) == Picture.of(grey[:, :, None]) == Picture.of(grey[None]) == Picture.of(np.dstack([grey] * 3))
    )
    assert Picture.of(grey > 99) == Picture.of((grey > 99) * 255)


@pytest.mark.parametrize("array", [RGB[None], RGB[0, 0], RGB[:0], RGB[:, :, :2]], ids=lambda array: str(array.shape))
def test_other_shapes_are_refused(array):
    with pytest.raises(InputError, match="must have the shape"):
        Picture.of(array)


@pytest.mark.parametrize("array", [RGB / 254, RGB / 127.5 - 1, RGB * np.nan, RGB.astype(int) * 2, RGB.astype(str)])
def test_values_on_no_known_scale_are_refused(array):
    with pytest.raises(InputError, match="from 0 to 255, or fractions"):
        Picture.of(array)


def test_a_model_sees_an_array_as_it_sees_the_image():
    with seeing_engine() as engine:
        assert outcome(engine.chat(asking(RGB), **GREEDY)) == outcome(engine.chat(asking(noise()), **GREEDY))
