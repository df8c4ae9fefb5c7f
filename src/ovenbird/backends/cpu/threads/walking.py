"""How threads share a plan without the GIL.

The thread that calls `Lead` walks the steps. It runs a step of one chunk itself, and otherwise deals each thread a
range of adjacent chunks, which keeps a thread's reads sequential. Whoever finishes its range takes chunks from the
others'. The step ends when all chunks are counted as done, so a thread that is asleep or descheduled, and holds no
chunk, delays nobody.
"""

from dataclasses import dataclass

from ovenbird.backends.cpu.codegen.compiler import Routine
from ovenbird.backends.cpu.codegen.control import (
    Variable,
    call_address,
    fetch_add,
    load_acquire,
    loop,
    repeat,
    select,
    store_release,
    when,
)
from ovenbird.backends.cpu.codegen.maths import isa
from ovenbird.backends.cpu.codegen.values import F32, I32, I64, Pointer, Value, call
from ovenbird.backends.cpu.kernels.kernel import COUNT_CHUNKS

# The pool's shared memory is 64-bit words. What different threads write lies LINE_WORDS apart.
LINE_WORDS = 16
YIELD, STOP, _WANTED, _THREADS, _BATCH, _SCRATCH, _SCRATCH_BYTES = range(7)
_DONE = LINE_WORDS
RANGES = 2 * LINE_WORDS  # a line for each thread
_LEFT, _END, _FUNCTION, _ARGUMENTS = range(4)

# A plan is a header, then STEP_WORDS for each step: its function, its arguments, and the ticks that it has taken.
PLAN_STEPS, PLAN_THREADS, PLAN_SCRATCH, PLAN_SCRATCH_BYTES, PLAN_TIMED, PLAN_HEADER_WORDS = range(6)
STEP_WORDS, STEP_TICKS = 3, 2

_SPINS = 2000  # about 50 microseconds, after which a waiting thread offers its core to others
_YIELDS = 4000  # a few milliseconds without a plan, after which a worker goes to sleep


@dataclass(frozen=True)
class Lead(Routine):
    signature = (I64, I64, int)

    def define(self, pool: Pointer, plan: Pointer, batch: Value) -> None:
        threads = plan[PLAN_THREADS]
        pool[_BATCH], pool[_SCRATCH], pool[_SCRATCH_BYTES] = batch, plan[PLAN_SCRATCH], plan[PLAN_SCRATCH_BYTES]
        store_release(pool + _THREADS, threads)
        store_release(pool + _WANTED, threads)
        clock = Variable(_ticks())
        with loop(0, plan[PLAN_STEPS]) as index:
            step = plan + PLAN_HEADER_WORDS + index * STEP_WORDS
            chunks = _run_chunk(pool, step[0], step[1], COUNT_CHUNKS, 0)
            with when((chunks <= 1) | threads.equals(1)), loop(0, chunks) as chunk:
                _run_chunk(pool, step[0], step[1], chunk, 0)
            with when((chunks > 1) & (threads > 1)):
                _share(pool, step, chunks, threads)
            with when(plan[PLAN_TIMED].differs(0)):
                now = _ticks()
                step[STEP_TICKS] += now - clock.value
                clock.value = now
        store_release(pool + _WANTED, 0)


@dataclass(frozen=True)
class Follow(Routine):
    """Takes chunks as they are dealt, and returns once none has come for a while."""

    signature = (I64, int)

    def define(self, pool: Pointer, thread: Value) -> None:
        waited = Variable(0)
        with repeat() as serving:
            with when(load_acquire(_range_of(pool, thread) + _LEFT) > 0):
                fetch_add(pool + _DONE, _take_chunks(pool, thread))
                waited.value = 0
            _wait(pool, waited)
            with when(waited.value > _SPINS):
                waited.value = select(load_acquire(pool + _WANTED) > thread, _SPINS, waited.value)
                serving.leave_if((waited.value > _SPINS + _YIELDS) | load_acquire(pool + STOP).differs(0))


def _share(pool: Pointer, step: Pointer, chunks: Value, threads: Value) -> None:
    store_release(pool + _DONE, 0)
    with loop(0, threads) as thread:
        dealt, end = _range_of(pool, thread), chunks * (thread + 1) // threads
        dealt[_END], dealt[_FUNCTION], dealt[_ARGUMENTS] = end, step[0], step[1]
        store_release(dealt + _LEFT, end - chunks * thread // threads)
    others, waited = chunks - _take_chunks(pool, 0), Variable(0)
    with repeat() as waiting:
        waiting.leave_if(load_acquire(pool + _DONE).equals(others))
        _wait(pool, waited)


def _take_chunks(pool: Pointer, thread: Value | int) -> Value:
    """Run what is left of this thread's range, then of the others'. Returns how many chunks that was."""
    threads, taken = load_acquire(pool + _THREADS), Variable(0)
    with loop(0, threads) as turn, repeat() as taking:
        dealt = _range_of(pool, (turn + thread) % threads)
        taking.leave_if(load_acquire(dealt + _LEFT) <= 0)
        left = fetch_add(dealt + _LEFT, -1)
        taking.leave_if(left <= 0)
        # The step cannot end before this chunk is counted, so from here on its description stands still.
        _run_chunk(pool, dealt[_FUNCTION], dealt[_ARGUMENTS], dealt[_END] - left, thread)
        taken.value += 1
    return taken.value


def _run_chunk(pool: Pointer, function: Value, arguments: Value, chunk: Value | int, thread: Value | int) -> Value:
    scratch = Pointer.at(pool[_SCRATCH] + pool[_SCRATCH_BYTES] * thread, F32)
    return call_address(function, Pointer.at(arguments, I64), Pointer.at(pool[_BATCH], I32), chunk, scratch)


def _range_of(pool: Pointer, thread: Value) -> Pointer:
    return pool + RANGES + thread * LINE_WORDS


def _wait(pool: Pointer, waited: Variable) -> None:
    isa().pause()
    waited.value += 1
    with when(waited.value > _SPINS):
        call_address(pool[YIELD])


def _ticks() -> Value:
    return call("llvm.readcyclecounter", I64)
