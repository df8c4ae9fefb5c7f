"""Aligning tokens, grouping them into words, and wrapping those into cues."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird import Segment, Transcript, Word
from ovenbird.speech.alignment import token_spans, warp
from ovenbird.speech.segments import group_words
from tests.speech.test_decoding import TOKENS, at

LONG = " And so, my fellow Americans, ask not what your country can do for you, ask what you can do now."


@given(st.integers(1, 7), st.integers(1, 12), st.integers(0, 1000))
def test_warping_finds_the_cheapest_path(rows, columns, seed):
    cost = np.random.default_rng(seed).standard_normal((rows, columns))

    @cache
    def cheapest(row, column):
        before = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        total, path = min((cheapest(*cell) for cell in before if min(cell) >= 0), default=(0, ()))
        return total + cost[row, column], (*path, (row, column))

    entries = dict(reversed(cheapest(rows - 1, columns - 1)[1]))
    assert warp(cost) == [entries[row] for row in range(rows)]


def test_a_token_is_spoken_where_it_is_attended_to_and_not_in_the_sound_around_it():
    attended = [300, 320, 350, 650, 670]  # by each token, to the one after it
    positions = np.arange(700)
    keys = np.stack([8 * np.exp(-np.abs(positions - peak) / 10) for peak in attended], axis=1)
    _, *spans = token_spans(np.eye(5)[:, None] * 5**0.5, [keys], [True] + [False] * 4)
    assert [span.start for span in spans] == pytest.approx([290, 310, 340, 640], abs=3)
    assert max(map(len, spans)) <= 60


@pytest.mark.parametrize(
    ("language", "expected"),
    [
        ("en", [' "Well,', " it's", " 3.5 -", " no."]),
        ("fr", [" « Ça", " va ? »"]),
        ("ja", ["「東", "京」、", "晴", "れ。"]),
        ("en", [" ..."]),
    ],
)
def test_words_keep_their_punctuation_and_whole_characters(language, expected):
    phrase = [at(0), *"".join(expected).encode(), at(1)]
    assert [group.text for group in group_words(phrase, TOKENS, language)] == expected


def cues(text, timed, **options):
    words = [Word(f" {word}", index, index + 0.5, 1) for index, word in enumerate(text.split())] if timed else []
    transcript = Transcript(text, "en", 30, [Segment(0, 0, 0, 30, text, [], 0, 0, 1, 0, words)])
    return [cue.splitlines()[1:] for cue in transcript.format("srt", **options).strip().split("\n\n")]


def test_a_long_cue_is_wrapped_between_words():
    [(_, *lines)] = cues(LONG, timed=False)
    assert (" ".join(lines), len(lines)) == (LONG.strip(), 3)
    assert max(map(len, lines)) <= 42
    assert cues(LONG, timed=False, width=0)[0][1:] == [LONG.strip()]
    assert cues("東京は晴れ。大阪は雨。", timed=False, width=5)[0][1:] == ["東京は晴", "れ。大阪は", "雨。"]


def test_timed_words_make_cues_of_two_lines():
    assert cues(" one two three four fifteenth", timed=True, width=7) == [
        ["00:00:00,000 --> 00:00:02,500", "one two", "three"],
        ["00:00:03,000 --> 00:00:04,500", "four", "fifteenth"],
    ]
