import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import psutil
import pytest

from ovenbird import graph as g
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from tests.backends.op_cases import CASES, constant, per_token, run_steps
from tests.support import ROOT

GRAPH = g.Graph(CASES["float_matmuls"]())
OPEN_AND_RUN = "from tests.backends.cpu.test_threads import *; program = opened(3); first = run(program)\n"


def opened(threads):
    return compile_graph(GRAPH, Options(threads=threads), 200)


def run(program):
    return program.run(Batch([Span([5] * 200, 0, ())]))["f16"].copy()


def workers():
    return [thread for thread in threading.enumerate() if thread.name.startswith("ovenbird-cpu")]


def in_new_process(code):
    subprocess.run([sys.executable, "-c", OPEN_AND_RUN + code], cwd=ROOT, check=True, timeout=600)


def test_programs_with_different_thread_counts_share_the_pool():
    expected = run_steps(GRAPH, "cpu", threads=1)
    with ThreadPoolExecutor(4) as callers:
        for result in callers.map(lambda threads: run_steps(GRAPH, "cpu", threads=threads), [2, 9, 3, 1] * 5):
            np.testing.assert_equal(result, expected)


def test_idle_workers_sleep():
    def worker_seconds():
        ids = {worker.native_id for worker in workers()}
        return sum(each.user_time + each.system_time for each in psutil.Process().threads() if each.id in ids)

    with closing(opened(3)) as program:
        run(program)
        time.sleep(0.5)
        before = worker_seconds()
        time.sleep(0.5)
        assert len(workers()) >= 2
        assert worker_seconds() - before < 0.05


def test_the_last_program_to_close_ends_the_workers():
    in_new_process("assert len(workers()) == 2; program.close(); assert not workers()")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_gets_its_own_workers_and_nobody_has_to_close():
    in_new_process(
        "if os.fork() == 0: sys.exit(int((run(program) != first).any() or len(workers()) != 2))\n"
        "assert os.wait()[1] == 0 and (run(program) == first).all()"
    )


def test_sixty_four_threads_give_the_same_bits():
    in_new_process("assert (run(opened(64)) == first).all() and len(workers()) == 63")


def test_short_steps_go_on_in_the_middle_of_another_programs_long_step():
    """Counts and not times: were turns shared, one short step would end for each long one."""
    weight = constant(2048, 2048, encoding="f16")
    graph = g.Graph({"y": g.mul_mat(weight, per_token(2048))})
    with (
        closing(compile_graph(graph, Options(threads=2), 512)) as bulk,
        closing(compile_graph(graph, Options(threads=2), 512)) as chat,
        ThreadPoolExecutor(1) as other,
    ):
        one_token = Batch([Span([5], 0, ())])
        expected = chat.run(one_token)["y"].copy()
        long_steps = other.submit(lambda: [bulk.run(Batch([Span([5] * 512, 0, ())]))["y"].copy() for _ in range(8)])
        short_steps = 0
        while not long_steps.done():
            np.testing.assert_array_equal(chat.run(one_token)["y"], expected)
            short_steps += 1
        assert (np.array(long_steps.result()) == expected).all()
    assert short_steps > 8 * 4


def interrupt_often():
    """Raise from a timer's handler at ever different moments, while workers are started, woken and shared."""
    armed = False

    def handler(*_):
        nonlocal armed
        if armed:
            armed = False
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    programs = [opened(threads) for threads in range(2, 10)]
    rival = opened(2)
    expected = run(rival)
    interrupted = 0
    with ThreadPoolExecutor(1) as other:
        for number, delay in enumerate(np.random.default_rng(0).uniform(1e-6, 4e-4, 400)):
            beside = other.submit(run, rival)
            try:
                armed = True
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    programs[number // 50].run(Batch([Span([5] * 3, 0, ())]))
            except KeyboardInterrupt:
                interrupted += 1
            assert (beside.result(timeout=300) == expected).all()
        assert all((other.submit(run, program).result(timeout=300) == expected).all() for program in programs)
    assert interrupted == 400


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs timer signals")
def test_an_exception_from_a_signal_handler_leaves_the_pool_usable():
    in_new_process("interrupt_often()")
