"""Work stealing: how threads share a plan without the GIL.

The thread that calls `Lead` walks the steps. It runs a step of one chunk itself, and otherwise deals each thread a
range of adjacent chunks, which keeps a thread's reads sequential. The step ends when all chunks are counted as done,
so a thread that is asleep or descheduled, and holds no chunk, delays nobody.

A worker that finishes its range steals from the threads 1, 2, 4, 8... places after it. Only the leader looks at every
range, so that none is left over. With 64 threads that is 441 looks at others' ranges in a step, not 4,032.
"""

from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.control import (
    Variable,
    call_address,
    exchange,
    fence,
    fetch_add,
    load_acquire,
    loop,
    repeat,
    return_early,
    select,
    store_release,
    when,
)
from ovenbird.backends.cpu.codegen.maths import minimum
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value
from ovenbird.backends.cpu.compiler import Routine
from ovenbird.backends.cpu.kernels.kernel import COUNT_CHUNKS
from ovenbird.backends.cpu.threads import shared, turns
from ovenbird.backends.cpu.threads.shared import (
    ARGUMENTS,
    ASLEEP,
    BED,
    DONE,
    END,
    FUNCTION,
    LEFT,
    MUTEX,
    PLAN,
    PLAN_BATCH,
    PLAN_HEADER_WORDS,
    PLAN_SCRATCH,
    PLAN_SCRATCH_BYTES,
    PLAN_STEPS,
    PLAN_THREADS,
    PLAN_TIMED,
    STEP_ARGUMENTS,
    STEP_FUNCTION,
    STEP_TICKS,
    STEP_WORDS,
    STOP,
    THREADS,
    WANTED,
    line_of,
    ticks,
)
from ovenbird.backends.shared.language import F32, I32, I64, isa
from ovenbird.base.options import MAX_THREADS

_SPINS = 2000  # about 50 microseconds, after which a waiting thread offers its core to others
_YIELDS = 4000  # a few milliseconds without a plan, after which a worker goes to sleep
_CONTESTED_CHUNKS = 16  # dealt to a thread at a time while other plans want the pool, so that they can preempt


@dataclass(frozen=True)
class Lead(Routine):
    """The calling thread's routine, which runs a plan. A plan for one thread needs no turn, and runs beside others."""

    signature = (I64, I64, int)

    def define(self, pool: Pointer, plan: Pointer, batch: Value) -> None:
        threads = plan[PLAN_THREADS]
        plan[PLAN_BATCH] = batch
        with when(threads > 1):
            _begin(pool, plan)
        clock = Variable(ticks())
        with loop(0, plan[PLAN_STEPS]) as index:
            step = plan + PLAN_HEADER_WORDS + index * STEP_WORDS
            chunks = _run_chunk(plan, step[STEP_FUNCTION], step[STEP_ARGUMENTS], COUNT_CHUNKS, 0)
            most = select(turns.is_contested(pool, clock.value), threads * _CONTESTED_CHUNKS, chunks)
            with loop(0, chunks, most) as first:
                _run_chunks(pool, plan, step, first, minimum(first + most, chunks))
                now = ticks()
                spent = now - clock.value
                clock.value = now
                with when(plan[PLAN_TIMED].differs(0)):
                    step[STEP_TICKS] += spent
                with when(threads > 1), when(turns.charge(pool, plan, spent)):
                    _end(pool)
                    _begin(pool, plan)
                    clock.value = ticks()
        with when(threads > 1):
            _end(pool)


@dataclass(frozen=True)
class Follow(Routine):
    """A worker's whole life: take chunks as they are dealt, and sleep when none has come for a while."""

    signature = (I64, int)

    def define(self, pool: Pointer, thread: Value) -> None:
        line = line_of(pool, thread)
        line[BED] = shared.new_held_lock(pool)
        waited = Variable(0)
        with repeat() as serving:
            with when(load_acquire(line + LEFT) > 0):
                fetch_add(pool + DONE, _take_chunks(pool, thread, everywhere=False))
                waited.value = 0
            _wait(pool, waited)
            with when(waited.value > _SPINS):
                serving.leave_if(load_acquire(pool + STOP).differs(0))
                waited.value = select(load_acquire(pool + WANTED) > thread, _SPINS, waited.value)
                with when(waited.value > _SPINS + _YIELDS):
                    _sleep(pool, thread)
                    waited.value = 0
        shared.acquire(pool, pool[MUTEX])  # so `Control` is done with the bed
        shared.free_lock(pool, line[BED])
        shared.release(pool, pool[MUTEX])


OPEN, CLOSE, READ_CLOCK = range(3)


@dataclass(frozen=True)
class Control(Routine):
    """The routine that makes a pool ready, or tells its workers to end. It returns the processor clock's ticks."""

    signature = (I64, int)

    def define(self, pool: Pointer, command: Value) -> None:
        with when(command.equals(OPEN)):
            pool[MUTEX] = shared.new_held_lock(pool)
            shared.release(pool, pool[MUTEX])
        with when(command.equals(CLOSE)):
            shared.acquire(pool, pool[MUTEX])
            store_release(pool + STOP, 1)
            _wake(pool, MAX_THREADS)
            shared.release(pool, pool[MUTEX])
        return_early(command.equals(READ_CLOCK), ticks())


def _begin(pool: Pointer, plan: Pointer) -> None:
    turns.take_turn(pool, plan)
    pool[PLAN] = plan.address
    store_release(pool + THREADS, plan[PLAN_THREADS])
    store_release(pool + WANTED, plan[PLAN_THREADS])
    _wake(pool, plan[PLAN_THREADS])


def _end(pool: Pointer) -> None:
    store_release(pool + WANTED, 0)
    turns.end_turn(pool)


def _run_chunks(pool: Pointer, plan: Pointer, step: Pointer, first: Value, end: Value) -> None:
    threads = plan[PLAN_THREADS]
    count = end - first
    with when((count <= 1) | threads.equals(1)), loop(first, end) as chunk:
        _run_chunk(plan, step[STEP_FUNCTION], step[STEP_ARGUMENTS], chunk, 0)
    with when((count > 1) & (threads > 1)):
        store_release(pool + DONE, 0)
        dealt_to = minimum(threads, count)
        with loop(0, dealt_to) as thread:
            line = line_of(pool, thread)
            stop = count * (thread + 1) // dealt_to
            line[END] = first + stop
            line[FUNCTION] = step[STEP_FUNCTION]
            line[ARGUMENTS] = step[STEP_ARGUMENTS]
            store_release(line + LEFT, stop - count * thread // dealt_to)
        others = count - _take_chunks(pool, 0, everywhere=True)
        waited = Variable(0)
        with repeat() as waiting:
            waiting.leave_if(load_acquire(pool + DONE).equals(others))
            _wait(pool, waited)


def _take_chunks(pool: Pointer, thread: Index, *, everywhere: bool) -> Value:
    """Run what is left of this thread's range, then steal. Returns how many chunks that was."""
    threads = load_acquire(pool + THREADS)
    taken = Variable(0)
    distance = Variable(0)
    with repeat() as visiting:
        line = line_of(pool, (distance.value + thread) % threads)
        with repeat() as taking:
            taking.leave_if(load_acquire(line + LEFT) <= 0)
            left = fetch_add(line + LEFT, -1)
            taking.leave_if(left <= 0)
            # The step cannot end before this chunk is counted, so from here on its description stands still.
            _run_chunk(Pointer.at(pool[PLAN], I64), line[FUNCTION], line[ARGUMENTS], line[END] - left, thread)
            taken.value += 1
        distance.value += 1 if everywhere else select(distance.value > 0, distance.value, 1)
        visiting.leave_if(distance.value >= threads)
    return taken.value


def _run_chunk(plan: Pointer, function: Value, arguments: Value, chunk: Index, thread: Index) -> Value:
    scratch = Pointer.at(plan[PLAN_SCRATCH] + plan[PLAN_SCRATCH_BYTES] * thread, F32)
    return call_address(function, Pointer.at(arguments, I64), Pointer.at(plan[PLAN_BATCH], I32), chunk, scratch)


def _wait(pool: Pointer, waited: Variable) -> None:
    isa().pause()
    waited.value += 1
    with when(waited.value > _SPINS):
        shared.yield_core(pool)


def _sleep(pool: Pointer, thread: Value) -> None:
    """A worker says that it sleeps and then looks for work. `_wake` does the reverse, so none is missed."""
    line = line_of(pool, thread)
    store_release(line + ASLEEP, 1)
    fence()
    with when((load_acquire(pool + WANTED) > thread) | load_acquire(pool + STOP).differs(0)):
        _wake_one(pool, line)
    shared.acquire(pool, line[BED])


def _wake(pool: Pointer, threads: Index) -> None:
    fence()
    with loop(1, threads) as thread:
        _wake_one(pool, line_of(pool, thread))


def _wake_one(pool: Pointer, line: Pointer) -> None:
    with when(load_acquire(line + ASLEEP).differs(0)), when(exchange(line + ASLEEP, 0).differs(0)):
        shared.release(pool, line[BED])
