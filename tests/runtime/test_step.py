"""The scheduler's choices, step by step, on a program with no model."""

import pytest

from ovenbird.backends.program import Limits
from ovenbird.base.errors import DeviceError, StateError
from ovenbird.base.tokens import MediaSpan
from ovenbird.runtime.job import Readout
from ovenbird.runtime.scheduler import MAX_TAKING_TURNS, PREFILL_BESIDE_DECODE, TURN_TOKENS
from ovenbird.runtime.step import MAX_DRAFT, MAX_SPECULATING
from tests.runtime.toy import GROUPS, WINDOW, Reply, Toy, text


def picture(length, name="a"):
    return MediaSpan(name, 0, length, two_way=True).placeholders()


def decoding(toy, count, tokens=100):
    jobs = [toy.start(text(2, seed), tokens) for seed in range(100, 100 + count)]
    toy.step()
    toy.steps.clear()
    return jobs


def raising(error):
    def fail(*_):
        raise error

    return fail


def test_a_prompt_is_cut_into_chunks_that_fill_each_step():
    toy = Toy(tokens=50)
    toy.finish(toy.start(text(120), 2))
    assert toy.steps == [[(0, 50)], [(50, 100)], [(100, 120)], [(120, 121)]]


def test_the_oldest_and_the_shortest_prompt_lead_by_turns():
    toy = Toy(tokens=50)
    toy.finish(toy.start(text(200)), toy.start(text(40, 1)), toy.start(text(20, 2)))
    assert toy.steps[:4] == [[(0, 50)], [(0, 20), (0, 30)], [(50, 100)], [(30, 40), (100, 140)]]


def test_decoding_goes_first_and_bounds_the_prompts_beside_it():
    toy = Toy()
    jobs = [*decoding(toy, 2, 5), toy.start(text(100)), toy.start(text(100, 1)), toy.start(text(100, 2))]
    toy.finish(*jobs)
    assert toy.steps[0] == [(2, 3), (2, 3), (0, 100), (0, PREFILL_BESIDE_DECODE + 3 - 100)]


def test_a_picture_that_needs_the_whole_step_is_not_starved_by_decoding():
    toy = Toy(tokens=64)
    [stream] = decoding(toy, 1)
    seeing = toy.start([*picture(64), 5])
    for _ in range(4):
        toy.step()
    assert seeing.done and not stream.done and [(0, 64)] in toy.steps
    toy.finish(stream, seeing)


def test_a_picture_is_never_cut_and_may_exceed_the_share_of_prompts():
    toy = Toy()
    toy.finish(*decoding(toy, 1, 6), toy.start([*text(10), *picture(200), 5]))
    assert [step[1] for step in toy.steps[:3]] == [(0, 10), (10, 210), (210, 211)]


def test_an_encoder_s_texts_are_packed_whole_and_share_nothing():
    toy = Toy(tokens=100)
    jobs = [Readout(toy.cache.new_sequence(tokens=text(n)), "logits", 1, range(n - 1, n)) for n in (60, 50, 40)]
    for job in jobs:
        job.chunkable = False
        job.cached = True
        toy.add(job)
    toy.finish()
    assert toy.steps == [[(0, 60), (0, 40)], [(0, 50)]]
    assert [job.result[0, 0] for job in jobs] == [toy.program.next_token(text(n)) for n in (60, 50, 40)]


@pytest.mark.parametrize("summed", [False, True])
def test_a_readout_has_just_its_rows_however_the_text_is_divided(summed):
    toy = Toy(tokens=7)
    job = toy.add(Readout(toy.cache.new_sequence(tokens=text(30)), "logits", 1, range(5, 17), summed=summed))
    toy.finish()
    expected = [toy.program.next_token(text(end)) for end in range(6, 18)]
    assert job.result.ravel().tolist() == ([sum(expected)] if summed else expected)
    assert job.error is None and toy.cache.pools[0].used == 0


def test_a_cancelled_readout_is_an_error_and_gets_no_rows():
    toy = Toy(tokens=7)
    job = toy.add(Readout(toy.cache.new_sequence(tokens=text(30)), "logits", 1, range(30)))
    toy.program.after_step = job.cancel
    toy.finish()
    assert isinstance(job.error, StateError) and job.first_output == 0


def test_scored_prompts_share_a_step_s_rows_and_decoding_is_not_held_back():
    toy = Toy(max_outputs=10)
    decoding(toy, 1)
    for seed in range(2):
        toy.add(Readout(toy.cache.new_sequence(tokens=text(50, seed)), "logits", 1, range(20, 50)))
    toy.step()
    assert toy.steps == [[(2, 3), (0, 29), (0, 21)]]


def test_a_common_beginning_is_computed_once_but_less_than_a_page_is_not_waited_for():
    toy = Toy()
    toy.finish(toy.start([*text(32), 1]), toy.start([*text(32), 2]), toy.start([*text(31), 3, 3]))
    assert toy.steps == [[(0, 33), (0, 33)], [(32, 33)]]
    toy.finish(toy.start([*text(40, 1), 1]), toy.start([*text(40, 1), 2], adapter="other"))
    assert toy.steps[-1] == [(0, 41), (0, 41)]


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    toy = Toy(tokens=50)
    toy.cached(text(300))
    toy.steps.clear()
    toy.finish(toy.start(text(200, 1)), toy.start(text(100, 2)), toy.start([*text(300), 1]))
    assert [(300, 301), (0, 49)] in toy.steps[:2]


def test_jobs_are_admitted_in_order_while_their_pages_fit():
    toy = Toy(pages=6)
    jobs = [toy.start(text(length, seed), 3) for seed, length in enumerate([90, 90, 10, 10])]
    assert toy.scheduler.admitted() == jobs[:2]
    jobs[0].paused = True
    assert toy.scheduler.admitted() == jobs[1:]
    jobs[0].paused = False
    toy.finish(*jobs)


def test_the_oldest_job_runs_beyond_the_budget():
    toy = Toy()
    toy.account.used = 1 << 60
    jobs = [toy.start(text(70, seed), 2) for seed in range(2)]
    assert toy.scheduler.admitted() == jobs[:1]
    toy.finish(*jobs)


def test_jobs_take_turns_on_a_program_that_holds_fewer():
    toy = Toy(sequences=1)
    jobs = [toy.start([seed], TURN_TOKENS + 1) for seed in range(3)]
    order = [job for _ in range(3 * TURN_TOKENS + 3) for job, _ in toy.step()]
    assert order[: 3 * TURN_TOKENS] == [job for job in jobs for _ in range(TURN_TOKENS)]
    toy.finish(*jobs)
    for seed in range(MAX_TAKING_TURNS + 1):
        toy.start([seed])
    assert len(toy.scheduler.admitted()) == MAX_TAKING_TURNS


@pytest.mark.parametrize(
    ("kind", "pages", "limits"),
    [
        ("full", 32, Limits(512, 8, 1024)),
        ("full", 31, Limits(512, 8, 992)),
        ("window", 4, Limits(3 * 32 - WINDOW, 8, 1024)),
        ("window", 2, Limits(512, 8, 64)),
        ("state", 1, Limits(512, 8, 1024)),
    ],
)
def test_limits_are_tightened_until_one_sequence_fits(kind, pages, limits):
    toy = Toy(kind, pages=pages)
    assert toy.scheduler.limits == limits
    toy.finish(toy.start(text(min(limits.context, 300) - 2), 2))


@pytest.mark.parametrize("kind", GROUPS)
def test_pages_that_a_failed_step_has_written_are_not_trusted(kind):
    toy = Toy(kind)
    job = toy.start(text(20), 5)
    toy.step()
    toy.program.after_step = raising(error := DeviceError("lost"))
    toy.step()
    assert job.done and job.error is error
    toy.program.after_step = lambda: None
    toy.finish(toy.add(Reply(job.sequence, job.sequence.tokens, 3)))


def test_an_interrupt_in_a_step_ends_its_jobs_and_is_raised():
    toy = Toy()
    job = toy.start(text(20))
    toy.program.after_step = raising(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        toy.step()
    assert isinstance(job.error, KeyboardInterrupt)


@pytest.mark.parametrize("method", ["receive", "conclude", "draft", "prepare"])
def test_a_job_s_own_failure_is_its_error(method):
    toy = Toy()
    faulty = toy.start(text(5), 9, guess=lambda _: [])
    heard = []
    faulty.listener = lambda: heard.append(faulty.done)
    toy.step()
    setattr(faulty, method, raising(error := ValueError()))
    other = toy.start(text(5, 1), 9)
    toy.finish(*[other] * (method != "prepare"))
    assert (faulty.error, faulty.listener, heard) == (error, None, [True])


def test_a_job_on_an_errand_sits_out_while_others_go_on():
    toy = Toy()
    asked = []
    waiting = toy.start(text(5), 2)
    waiting.prepare = lambda positions: None if asked else asked.append(positions) or print
    other = toy.start(text(7, 1), 2)
    toy.step()
    toy.step()
    assert other.done and asked == [range(5)] and not waiting.tokens
    waiting.errand = None
    toy.finish(waiting, other)


@pytest.mark.parametrize("kind", GROUPS)
@pytest.mark.parametrize("right", [0, 1, 3])
def test_drafts_are_taken_back_and_only_a_plain_state_is_computed_again(kind, right):
    toy = Toy(kind)
    job = toy.start(text(WINDOW + 20), 30, lambda tokens: [*toy.program.reply(tokens, 3)[:right], 1, 1, 1][:3])
    toy.finish(job)
    assert max(stop - start for [(start, stop)] in toy.steps[1:]) >= 4
    starts = [start for [(start, _)] in toy.steps]
    assert (len(set(starts)) < len(starts)) == (kind == "state" and right < 3)
    job.sequence.truncate(0)
    assert toy.cache.pools[0].used == 0


@pytest.mark.parametrize(
    ("kind", "sizes", "jobs", "longest"),
    [
        ("full", {}, 1, MAX_DRAFT),
        ("full", {"tokens": 12}, 3, 3),
        ("full", {"tokens": 12, "sequences": 1}, 3, 11),
        ("full", {"tokens": 2}, 1, 1),
        ("full", {"tokens": 3}, 2, 0),
        ("full", {}, MAX_SPECULATING, MAX_DRAFT),
        ("full", {}, MAX_SPECULATING + 1, 0),
        ("rolling", {}, 1, 7),
        ("rolling", {"pages": 14}, 2, 3),
    ],
)
def test_a_draft_is_no_longer_than_there_is_room_for(kind, sizes, jobs, longest):
    toy = Toy(kind, **sizes)
    replies = [toy.start([seed], 4, lambda _: []) for seed in range(jobs)]
    toy.finish(*replies)
    assert max((len(costs) - 1 for costs in replies[0].costs), default=0) == longest


def test_a_text_is_computed_again_when_it_becomes_long_but_not_for_a_draft():
    toy = Toy(short_length=10)
    job = toy.start(text(6), 8, lambda tokens: toy.program.reply(tokens, 6))
    toy.finish(job)
    assert toy.steps[:3] == [[(0, 6)], [(6, 7)], [(7, 10)]]
    assert [start for [(start, _)] in toy.steps].count(0) == 2
    assert job.sequence.namespace.is_long and not toy.cache.new_sequence(tokens=text(10)).namespace.is_long


def test_a_drafter_that_writes_the_cache_gets_the_pages_for_its_longest_draft():
    toy = Toy()
    tables = []
    job = toy.start(text(20), 4, lambda _: tables.append(len(job.sequence.pages.tables[0])) or [])
    job.drafts_in_cache = True
    toy.finish(job)
    assert set(tables) == {2}


def test_waiting_prompts_are_not_looked_up_at_every_step(monkeypatch):
    toy = Toy(tokens=50, sequences=50, pages=200)
    lookups, reuse = [], toy.cache.reuse_prefix
    monkeypatch.setattr(toy.cache, "reuse_prefix", lambda *given: lookups.append(1) or reuse(*given))
    toy.finish(*[toy.start(text(100, seed)) for seed in range(40)])
    assert len(lookups) <= 40 + 2 * len(toy.steps)
