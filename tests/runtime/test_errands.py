"""What the driver does beside the steps, on a program with no model."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from types import SimpleNamespace

import pytest

from ovenbird.base.errors import StateError
from tests.runtime.toy import Reply, Toy, text

PATIENCE = 60
A_MOMENT = 0.03  # in which something that must wait is seen not to happen


class Gate:
    """Slow work that lasts until the test opens it."""

    def __init__(self, error=None):
        self.entered, self.opened = threading.Event(), threading.Event()
        self.error = error

    def __call__(self):
        self.entered.set()
        assert self.opened.wait(PATIENCE)
        if self.error:
            raise self.error

    def before(self, job):
        job.prepare = lambda _: None if self.entered.is_set() else self
        return job


@pytest.fixture
def toy():
    return Toy("full", "state", pages=20)


@pytest.fixture
def driver(toy):
    return toy.driver()


@pytest.fixture
def elsewhere():
    with ThreadPoolExecutor() as pool:
        yield pool.submit


def waits_for(gate, future):
    assert not wait([future], A_MOMENT).done
    gate.opened.set()
    return future.result(PATIENCE)


def test_other_jobs_run_during_an_errand_and_its_own_goes_on_afterwards(toy, driver, elsewhere):
    gate = Gate()
    slow, quick = gate.before(toy.job(text(5), 3)), toy.job(text(5, 1), 3)
    running = elsewhere(driver.run, [slow])
    assert gate.entered.wait(PATIENCE)
    driver.run([quick])
    waits_for(gate, running)
    toy.finish(slow, quick)


def test_an_errand_s_failure_is_its_job_s(toy, driver):
    gate = Gate(ValueError("no such picture"))
    gate.opened.set()
    with pytest.raises(ValueError, match="no such picture"):
        driver.run([gate.before(toy.job(text(5)))])


def test_a_cancelled_job_ends_at_once_but_closing_waits_for_its_errand(toy, driver, elsewhere):
    gate = Gate(ValueError())
    job = gate.before(toy.job(text(5)))
    running = elsewhere(driver.run, [job])
    assert gate.entered.wait(PATIENCE)
    job.cancel()
    running.result(PATIENCE)
    waits_for(gate, elsewhere(driver.close))
    driver.close()
    assert toy.program.closed == 1 and job.error is None


def test_closing_waits_for_a_caller_s_own_errand_and_refuses_another(toy, driver, elsewhere):
    def encode():
        with driver.errand():
            gate()

    gate = Gate()
    encoding = elsewhere(encode)
    assert gate.entered.wait(PATIENCE)
    waits_for(gate, elsewhere(driver.close))
    encoding.result()
    for refused in (encode, lambda: driver.submit(toy.job([1])), lambda: driver.allocate(driver.new_sequence(), 1)):
        with pytest.raises(StateError):
            refused()


def test_a_prefix_is_not_shared_while_a_step_writes_its_state(toy, driver, elsewhere):
    job = toy.job(text(40))
    toy.program.after_step = gate = Gate()
    running = elsewhere(driver.run, [job])
    assert gate.entered.wait(PATIENCE)
    sequence = driver.new_sequence(tokens=text(50))
    waits_for(gate, elsewhere(driver.reuse_prefix, sequence, 49))
    running.result(PATIENCE)
    assert sequence.computed == 40 and toy.cache.pinned == {sequence}


def test_a_job_with_a_listener_runs_with_no_caller(toy, driver):
    job = toy.job(text(5), 3)
    job.streaming = True
    heard, ended = [], threading.Event()
    job.listener = lambda: heard.append(len(job.tokens)) or (job.done and ended.set())
    job.paused = True
    driver.submit(job)
    assert not ended.wait(A_MOMENT)
    driver.resume(job)
    assert ended.wait(PATIENCE) and heard == [1, 2, 3]


def test_a_clone_shares_pages_and_is_pinned_only_on_request(toy, driver):
    driver.run([parent := toy.job(text(40))])
    loose, pinned = driver.new_sequence(), driver.new_sequence()
    driver.clone(parent.sequence, loose, text(45))
    driver.clone(parent.sequence, pinned, text(45), pin=True)
    assert (loose.computed, loose.tokens, toy.cache.pinned) == (40, text(45), {pinned})
    driver.unpin(pinned, keep=True)
    driver.pin(loose)
    assert (pinned.computed, toy.cache.pinned) == (40, {loose})
    driver.unpin(loose, keep=False)
    assert (loose.computed, toy.cache.pinned) == (0, set())
    driver.run([child := Reply(pinned, text(45), 2)])
    toy.finish(child)


def test_stats_count_jobs_and_pages_after_what_was_retired(toy, driver):
    driver.complete([toy.job(text(40))])
    driver.run([kept := toy.job(text(10, 1))])
    jobs = [toy.job(text(400, seed)) for seed in range(2, 6)]
    driver.submit(*jobs)
    driver.retire(jobs[3].sequence)
    full, state = (pool.group.page_bytes for pool in toy.cache.pools)
    counts = {"running": 1, "queued": 2, "used_pages": 2, "cached_pages": 3, "total_pages": 40}
    assert driver.stats() == counts | {"cache_bytes": 3 * full + 2 * state}
    assert jobs[3].done and jobs[3].cancelled and kept.sequence.computed == 10
    driver.close()
    assert all(job.done for job in jobs)


def test_an_import_takes_no_pages_from_a_job_and_keeps_the_state_that_it_replaces(toy, driver):
    job = toy.job(text(19 * 32), 5)
    driver.submit(job)
    driver.wait(lambda: job.tokens)
    sequence = driver.new_sequence(tokens=text(100, 1))
    assert not driver.allocate(sequence, 64) and driver.allocate(sequence, 32)
    assert job.sequence.computed == 19 * 32 and sequence in toy.cache.pinned
    sequence.advance(32)
    driver.retire(job.sequence)
    assert driver.allocate(sequence, 64)
    assert sequence.branch_points == {32} == {snapshot.length for snapshot in sequence.snapshots}


def test_a_borrower_waits_for_the_step_goes_before_the_next_and_holds_it_back(toy, driver, elsewhere):
    def borrow():
        with driver.exclusive():
            borrowing()
            return len(toy.steps)

    toy.program.after_step = stepping = Gate()
    borrowing = Gate()
    job = toy.job(text(5), 3)
    running = elsewhere(driver.run, [job])
    assert stepping.entered.wait(PATIENCE)
    assert elsewhere(driver.stats).result(PATIENCE)["running"] == 1  # a step does not hold the lock
    borrowed = elsewhere(borrow)
    while not driver._borrowers:
        assert not borrowing.entered.wait(0.001)
    stepping.opened.set()
    assert borrowing.entered.wait(PATIENCE)
    driver.resume(job)  # which wakes the caller that would step
    assert waits_for(borrowing, borrowed) == 1
    running.result(PATIENCE)


def test_a_store_is_asked_before_a_job_s_first_step_and_closing_waits_for_its_writes(toy, driver, elsewhere):
    fetched, writing = [], Gate()
    toy.scheduler.store = SimpleNamespace(
        fetch=lambda job: None if job in fetched else lambda: fetched.append(job),
        next_stop=lambda job, stop: min(stop, job.sequence.computed + 32),
        keep=lambda work, seconds: writing if work and work[0][0].done and 0 < seconds < PATIENCE else None,
    )
    driver.run([job := toy.job(text(40))])
    assert fetched == [job] and toy.steps == [[(0, 32)], [(32, 40)]]
    waits_for(writing, elsewhere(driver.close))
