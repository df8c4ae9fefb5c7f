"""Fair queueing: how the plans of several engines share one set of threads.

A chat step may take 10 ms and an embedding step a second, so taking turns would starve the chat. They share time
instead. Each plan counts the ticks that it has used, and waiting plans queue in that order. The running plan is
preempted, between two chunks, once it is a time slice ahead of the first in the queue.

All of this is native code, which no Python signal handler can interrupt, so an exception never leaves a lock held.
"""

from ovenbird.backends.cpu.codegen.control import Variable, load_acquire, repeat, store_release, when
from ovenbird.backends.cpu.codegen.maths import clamp, maximum
from ovenbird.backends.cpu.codegen.values import Pointer, Value
from ovenbird.backends.cpu.threads.shared import (
    BUSY,
    CONTESTED_UNTIL,
    MUTEX,
    PLAN_GATE,
    PLAN_NEXT,
    PLAN_USED,
    QUEUE,
    SLICE_TICKS,
    VIRTUAL_TIME,
    acquire,
    free_lock,
    new_held_lock,
    release,
    ticks,
)
from ovenbird.backends.shared.language import I64

SLICE_SECONDS = 0.004
NEVER_RAN = 2**62  # a new plan's used time, which `take_turn` brings down to the present: it has no credit
_MAX_CREDIT_SLICES = 8  # how much of the time that a plan left unused it may claim later
_CONTESTED_SLICES = 250  # how long after a plan had to wait the pool expects it back


def take_turn(pool: Pointer, plan: Pointer) -> None:
    """Wait until the threads are this plan's."""
    acquire(pool, pool[MUTEX])
    present = load_acquire(pool + VIRTUAL_TIME)
    plan[PLAN_USED] = clamp(plan[PLAN_USED], present - pool[SLICE_TICKS] * _MAX_CREDIT_SLICES, present)
    with when(pool[BUSY].differs(0)):
        gate = new_held_lock(pool)
        plan[PLAN_GATE] = gate
        _enqueue(pool, plan)
        store_release(pool + CONTESTED_UNTIL, ticks() + pool[SLICE_TICKS] * _CONTESTED_SLICES)
        release(pool, pool[MUTEX])
        acquire(pool, gate)
        acquire(pool, pool[MUTEX])  # so whoever opened the gate is done with it
        free_lock(pool, gate)
    pool[BUSY] = 1
    release(pool, pool[MUTEX])


def end_turn(pool: Pointer) -> None:
    """Hand the threads to the first plan in the queue, if there is one."""
    acquire(pool, pool[MUTEX])
    first = pool[QUEUE]
    pool[BUSY] = first.differs(0).to(I64, signed=False)
    with when(first.differs(0)):
        store_release(pool + QUEUE, Pointer.at(first, I64)[PLAN_NEXT])
        release(pool, Pointer.at(first, I64)[PLAN_GATE])
    release(pool, pool[MUTEX])


def charge(pool: Pointer, plan: Pointer, spent: Value) -> Value:
    """Add to the running plan's used time. Returns whether it must now give way."""
    used = plan[PLAN_USED] + maximum(spent, 0)  # two cores' counters may disagree
    plan[PLAN_USED] = used
    store_release(pool + VIRTUAL_TIME, maximum(pool[VIRTUAL_TIME], used))
    least_used = Variable(used)
    # Only the running plan takes others off the queue, so the first stays valid without the mutex.
    first = load_acquire(pool + QUEUE)
    with when(first.differs(0)):
        least_used.value = Pointer.at(first, I64)[PLAN_USED]
    return used > least_used.value + pool[SLICE_TICKS]


def is_contested(pool: Pointer, now: Value) -> Value:
    return now < load_acquire(pool + CONTESTED_UNTIL)


def _enqueue(pool: Pointer, plan: Pointer) -> None:
    link = Variable((pool + QUEUE).address)
    with repeat() as searching:
        following = Pointer.at(link.value, I64).load()
        searching.leave_if(following.equals(0))
        searching.leave_if(Pointer.at(following, I64)[PLAN_USED] > plan[PLAN_USED])
        link.value = (Pointer.at(following, I64) + PLAN_NEXT).address
    plan[PLAN_NEXT] = Pointer.at(link.value, I64).load()
    store_release(Pointer.at(link.value, I64), plan.address)
