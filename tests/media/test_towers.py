"""Every kind of model that sees, against transformers."""

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.formats.gguf import read_gguf
from ovenbird.formats.picture import Size
from ovenbird.models.towers import build_tower
from tests.cli.invoking import invoke
from tests.media.cases import GREEDY, KINDS, MADE, check_reply, conversation, record_encodings, seeing_engine
from tests.support import DEVICES, fixture_path


def check_against_transformers(engine, kind, rows):
    check_reply(engine, conversation(kind), np.load(fixture_path(f"vision/{kind}/expected.npz")), rows)


@pytest.mark.parametrize(
    ("form", "device"),
    [
        *(("model.gguf", device) for device in DEVICES),
        ("checkpoint", "reference"),
        *(pytest.param("checkpoint", device, marks=pytest.mark.peers) for device in ("cpu", "openvino")),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_ids_logits_and_continuation(kind, form, device, rows):
    with seeing_engine(kind, form, device=device) as engine:
        check_against_transformers(engine, kind, rows)


@pytest.mark.parametrize("kind", ["qwen3vl", "smolvlm"])
def test_convert_writes_a_projector_that_is_found_again(kind, tmp_path, rows):
    invoke("convert", fixture_path(f"vision/{kind}/checkpoint"), tmp_path / "tiny.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mmproj-tiny.gguf", "tiny.gguf"]
    with Engine(tmp_path / "tiny.gguf", threads=1) as engine:
        check_against_transformers(engine, kind, rows)


@pytest.mark.parametrize(
    "device", ["reference", *(pytest.param(d, marks=pytest.mark.peers) for d in ("cpu", "openvino"))]
)
@pytest.mark.parametrize("form", ["model.gguf", "checkpoint"])
@pytest.mark.parametrize("kind", MADE)
def test_the_towers_that_are_made_here(kind, form, device, rows):
    with seeing_engine(kind, form, device=device) as engine:
        check_against_transformers(engine, kind, rows)


@pytest.mark.parametrize("kind", [pytest.param(k, marks=() if k == "mistral3" else pytest.mark.peers) for k in MADE])
def test_a_saved_session_goes_on_from_its_pictures(kind, tmp_path):
    expected = np.load(fixture_path(f"vision/{kind}/expected.npz"))["continuation"].tolist()
    with seeing_engine(kind, device="reference") as engine:
        session = engine.session(**GREEDY)
        session.add_messages(conversation(kind))
        session.save(tmp_path / "saved.session")
    with seeing_engine(kind, device="reference") as engine:
        session = engine.load_session(tmp_path / "saved.session")
        assert session.clone().predict().tokens == session.predict().tokens == expected


def test_pixtral_encodes_a_picture_once_however_its_rows_are_cut_into_steps(monkeypatch, rows):
    tiles = record_encodings(monkeypatch)
    with seeing_engine("mistral3", device="reference", chunk_size=32) as engine:
        check_against_transformers(engine, "mistral3", rows)
    assert len(tiles) == 2


@pytest.mark.parametrize("most", [1, 7, 64])
@pytest.mark.parametrize("kind", MADE)
def test_any_picture_keeps_to_its_tokens(kind, most):
    tower = build_tower(read_gguf(fixture_path(f"vision/{kind}/mmproj.gguf")), most)
    for size in ((1, 1), (1, 3000), (3000, 1), (3000, 20), (333, 333), (8160, 6120)):
        (tile,) = {piece.size for piece in tower.layout(Size(*size)) if not isinstance(piece, str)}
        assert 0 < tile.width * tile.height <= most * tower.token_side**2


def test_pixtral_12b(rows):
    with seeing_engine("pixtral", "checkpoint", device="reference") as engine:
        check_against_transformers(engine, "pixtral", rows)
