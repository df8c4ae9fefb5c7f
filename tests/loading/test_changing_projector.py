"""A projector that is written to while it is being opened."""

import shutil

import pytest

from ovenbird import Engine
from ovenbird.base.errors import ModelChangedError
from ovenbird.models import towers
from tests.support import fixture_path


def test_the_model_is_refused_rather_than_opened_blind(tmp_path, monkeypatch):
    folder = shutil.copytree(fixture_path("vision/qwen35"), tmp_path / "vision", copy_function=shutil.copyfile)
    build_tower = towers.build_tower

    def overwritten_first(projector, *arguments):
        projector.path.write_bytes(b"")
        projector.check_unchanged()
        return build_tower(projector, *arguments)

    monkeypatch.setattr(towers, "build_tower", overwritten_first)
    with pytest.raises(ModelChangedError, match=r"mmproj\.gguf"):
        Engine(folder / "model.gguf")
