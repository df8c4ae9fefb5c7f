"""The memory through which the pool's threads talk, as 64-bit words, and the system calls that they make from it."""

import ctypes
import sys

from ovenbird.backends.cpu.codegen.control import call_address
from ovenbird.backends.cpu.codegen.values import Index, Pointer, Value, call
from ovenbird.backends.shared.language import I64
from ovenbird.base.options import MAX_THREADS

# What different threads write lies this far apart, so that they share no cache line.
LINE_WORDS = 16

# The pool. First what Python sets once: the addresses of `system_functions`, a lock, and the ticks in a time slice.
_YIELD, _NEW_LOCK, _FREE_LOCK, _ACQUIRE, _RELEASE, MUTEX, SLICE_TICKS = range(7)
STOP, PLAN, THREADS, WANTED = range(LINE_WORDS, LINE_WORDS + 4)
BUSY, QUEUE, VIRTUAL_TIME, CONTESTED_UNTIL = range(2 * LINE_WORDS, 2 * LINE_WORDS + 4)
DONE = 3 * LINE_WORDS
_LINES = 4 * LINE_WORDS
POOL_WORDS = _LINES + MAX_THREADS * LINE_WORDS

# A thread's line: its range of chunks, the step that they belong to, and the lock on which it sleeps.
LEFT, END, FUNCTION, ARGUMENTS, ASLEEP, BED = range(6)

# A plan is a header, then STEP_WORDS for each step.
PLAN_STEPS, PLAN_THREADS, PLAN_SCRATCH, PLAN_SCRATCH_BYTES, PLAN_TIMED, PLAN_BATCH = range(6)
PLAN_USED, PLAN_NEXT, PLAN_GATE = range(LINE_WORDS, LINE_WORDS + 3)
PLAN_HEADER_WORDS = 2 * LINE_WORDS
STEP_FUNCTION, STEP_ARGUMENTS, STEP_TICKS, STEP_WORDS = range(4)


def system_functions() -> list[int]:
    """Python's own C locks need no GIL, exist on every system, and may be released by any thread."""
    if sys.platform == "win32":
        offer_core = ctypes.windll.kernel32.SwitchToThread
    else:
        offer_core = ctypes.CDLL(None).sched_yield
    locks = [ctypes.pythonapi[f"PyThread_{verb}_lock"] for verb in ("allocate", "free", "acquire", "release")]
    return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in (offer_core, *locks)]


def line_of(pool: Pointer, thread: Index) -> Pointer:
    return pool + _LINES + thread * LINE_WORDS


def yield_core(pool: Pointer) -> None:
    call_address(pool[_YIELD])


def new_held_lock(pool: Pointer) -> Value:
    """A lock for one thread to sleep on, by acquiring it, until another releases it."""
    lock = call_address(pool[_NEW_LOCK])
    acquire(pool, lock)
    return lock


def free_lock(pool: Pointer, held: Value) -> None:
    release(pool, held)
    call_address(pool[_FREE_LOCK], held)


def acquire(pool: Pointer, lock: Value) -> None:
    call_address(pool[_ACQUIRE], lock, 1)


def release(pool: Pointer, lock: Value) -> None:
    call_address(pool[_RELEASE], lock)


def ticks() -> Value:
    return call("llvm.readcyclecounter", I64)
