import pytest

from benchmarks import harness, report
from benchmarks.harness import Result, alternate, fresh_prompt


def test_sides_take_turns_at_going_first(monkeypatch):
    monkeypatch.setattr(harness, "_PAUSE_SECONDS", 0)
    clock = iter(range(6))
    assert alternate(3, lambda: next(clock), lambda: next(clock)) == [[0, 3, 4], [1, 2, 5]]


def test_the_figure_compares_round_with_round():
    drifting = {"work": "Decode", "file": "1B-Q4_0", "unit": "tok/s", "ours": [20, 30, 90], "peer": [10, 30, 45]}
    assert Result(**drifting).figure == 2  # the ratio of the medians would be 1
    assert Result(**drifting, difference=True).figure == 10
    assert Result(**drifting, at_least=2).met
    assert not Result(**drifting, at_least=2.1).met
    assert not Result(**drifting, at_least=1, at_most=1.9).met


def test_no_two_prompts_share_a_prefix():
    assert len({fresh_prompt(4)[0] for _ in range(500)}) == 500


def test_results_of_separate_runs_make_one_table(tmp_path):
    path = tmp_path / "results.json"
    for file, speed in [("1B-Q8_0", 99), ("1B-Q8_0", 10), ("1B-Q4_0", 20)]:
        report.record(path, Result("Prefill", file, "tok/s", [speed], [10], at_least=1.1), 2)
    assert report.publish(path).count("MISSED") == 1
    table = path.with_suffix(".md").read_text("utf-8")
    assert "| Prefill | 1B-Q4_0 | 20.0 tok/s | llama.cpp: 10.00 tok/s | **2.00x** |" in table
    assert [word for word in ("at least", "9.90x") if word in table] == []


@pytest.mark.peers
def test_the_peer_computes_what_it_is_timed_for():
    from benchmarks.llama import Peer
    from tests.support import expected_logits, fixture_path, relative_error

    tokens, expected = expected_logits("qwen35")
    with Peer(fixture_path("models/qwen35/model.gguf"), 1) as peer:
        context = peer.context(256, flash=False)
        context.feed(tokens[:-1])
        state = context.save()
        for _ in range(2):
            context.restore(state)
            context.feed(tokens[-1:])
            assert relative_error(context.logits(1), expected[-1:]) < 0.005
