import pytest

from ovenbird.generation import sampler


@pytest.fixture
def rows(monkeypatch):
    """A list that gets the logits that each token is drawn from."""
    drawn_from, draw = [], sampler.draw

    def recording(logits, settings, position):
        drawn_from.append(logits.copy())
        return draw(logits, settings, position)

    monkeypatch.setattr(sampler, "draw", recording)
    return drawn_from
