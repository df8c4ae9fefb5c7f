import os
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
from tests.backends.op_cases import CASES, run_steps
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
