from hypothesis import given, settings
from hypothesis import strategies as st

from ovenbird.chat.reply.stop_filter import StopFilter

STOPS = st.lists(st.text("ab", min_size=1, max_size=6), max_size=3)
PIECES = st.lists(st.text("abc", max_size=5), max_size=8)


def first_stop(text, stops, after=0):
    """Where the first stop to end after `after` starts, by brute force."""
    for end in range(after + 1, len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return end - max(lengths)
    return None


@settings(max_examples=400)
@given(STOPS, st.text("abc", max_size=4), PIECES)
def test_any_split_ends_just_before_the_stop(stops, earlier, pieces):
    stop_filter, whole = StopFilter(stops, earlier), earlier + "".join(pieces)
    text = "".join(map(stop_filter.push, pieces)) + stop_filter.finish()
    start = first_stop(whole, stops, len(earlier))
    assert (text, stop_filter.stopped) == (whole[len(earlier) : start], start is not None)


def test_only_a_possible_start_is_held():
    stop_filter = StopFilter(["END"])
    assert [stop_filter.push(text) for text in ("the E", "N", "d E")] == ["the ", "", "ENd "]
    assert stop_filter.finish() == "E"


def test_a_long_stop_that_keeps_almost_matching():
    stop_filter = StopFilter(["a" * 30_000 + "b"])
    assert "".join(map(stop_filter.push, "a" * 60_000 + "b")) == "a" * 30_000
    assert stop_filter.stopped
