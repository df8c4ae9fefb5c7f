"""Every kind of model that sees, against transformers."""

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.generation import sampler
from tests.cli.invoking import invoke
from tests.media.cases import GREEDY, KINDS, conversation, seeing_engine
from tests.support import DEVICES, fixture_path, relative_error


@pytest.fixture
def rows(monkeypatch):
    """A list that gets the logits that each token is drawn from."""
    drawn_from, draw = [], sampler.draw

    def recording(logits, settings, position):
        drawn_from.append(logits.copy())
        return draw(logits, settings, position)

    monkeypatch.setattr(sampler, "draw", recording)
    return drawn_from


def check_against_transformers(engine, kind, rows):
    expected = np.load(fixture_path(f"vision/{kind}/expected.npz"))
    prompt = expected["tokens"].tolist()
    session = engine.session(**GREEDY)
    session.add_messages(conversation(kind))
    reply = session.predict()
    assert session.tokens[: reply.usage.prompt_tokens] == prompt
    assert reply.tokens == expected["continuation"].tolist()

    session.rewind(len(prompt))
    rows.clear()
    for back in (0, 1, 5):
        session.rewind(len(prompt) - back)
        session.predict(max_tokens=1)
    actual, wanted = np.array(rows), expected["logits"][[-1, -2, -6]]
    drawable = np.isfinite(actual)
    assert relative_error(actual[drawable], wanted[drawable]) < 0.005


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
