import math
from collections import Counter

import numpy as np
import pytest

from ovenbird import ModelError, OptionError, Settings
from ovenbird.generation.drawing import draw, largest, uniform
from ovenbird.generation.sampler import Penalties

FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.5, "top_k": 5},
    {"temperature": 1.0, "top_p": 0.6},
    {"temperature": 2.0, "top_p": 0.05},
    {"temperature": 1.3, "min_p": 0.1},
    {"temperature": 1.0, "top_p": 0.9, "min_p": 0.05},
    {"temperature": 1.5, "top_k": 20, "top_p": 0.7, "min_p": 0.02},
]
LOGITS = (np.random.default_rng(0).standard_normal(5001) * 3.5).astype(np.float32)


def by_sorting(logits, temperature, top_k=0, top_p=1.0, min_p=0.0):
    order = np.argsort(-logits)[: top_k or None]
    chances = np.exp((logits[order].astype(np.float64) - logits.max()) / temperature)
    chances /= chances.sum()
    chances *= (np.cumsum(chances) - chances < top_p) & (chances >= min_p * chances[0])
    result = np.zeros(len(logits))
    result[order] = chances / chances.sum()
    return result


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_draws_follow_the_filtered_distribution(filters):
    draws, settings = 3000, Settings(seed=7, **filters)
    counts = np.bincount([draw(LOGITS.copy(), settings, position) for position in range(draws)], minlength=len(LOGITS))
    expected = by_sorting(LOGITS, **filters) * draws
    assert not counts[expected == 0].any()
    assert np.all(np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 3)


@pytest.mark.peers
@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_the_filters_are_those_of_transformers(filters):
    import torch
    import transformers

    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    scores = torch.tensor(LOGITS[None], dtype=torch.float64)
    for name, value in filters.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    np.testing.assert_allclose(scores.softmax(-1)[0].numpy(), by_sorting(LOGITS, **filters), atol=1e-9)


def test_neighbouring_seeds_and_positions_are_unrelated():
    cells = Counter((int(uniform(s, p) * 4), int(uniform(s + 1, p - 1) * 4)) for s in range(60) for p in range(1, 61))
    assert all(abs(count - 225) < 65 for count in cells.values()) and len(cells) == 16


@pytest.mark.parametrize(("size", "count"), [(10, 3), (10, 50), (5001, 1), (5001, 40), (5001, 700)])
def test_largest_agrees_with_a_sort(size, count):
    logits = LOGITS[:size].round(1)  # with ties
    logits[::3] = -np.inf
    expected = [token for token in np.argsort(-logits, kind="stable")[:count] if np.isfinite(logits[token])]
    assert largest(logits, count).tolist() == expected


def test_penalties_and_biases():
    settings = Settings(repeat_penalty=2, presence_penalty=0.5, frequency_penalty=0.25, logit_bias={4: 3})
    penalties = Penalties(settings, 7, banned=[5], prompt=[6] + [0] * 63 + [1])
    penalties.accept([2, 2, 3])
    logits = np.array([4, -4, 8, 0, 1, 1, 4], np.float32)
    assert penalties.adjusted(logits).tolist() == [2, -8, 3, -0.75, 4, -math.inf, 4]


@pytest.mark.parametrize(("value", "error"), [(-np.inf, OptionError), (np.nan, ModelError), (np.inf, ModelError)])
def test_logits_that_allow_no_draw_are_an_error(value, error):
    with pytest.raises(error):
        draw(np.full(8, value, np.float32), Settings(), 0)
