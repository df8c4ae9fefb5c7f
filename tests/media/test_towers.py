"""Every kind of model that sees, against transformers."""

import numpy as np
import pytest

from ovenbird import Engine
from tests.cli.invoking import invoke
from tests.media.cases import KINDS, check_reply, conversation, seeing_engine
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
