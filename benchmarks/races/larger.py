"""A mixture under a memory budget of 60% of its file, so that its experts are read from the disk cache as needed.

The budget is Ovenbird's own, `OVENBIRD_MEMORY`. The system is free to cache the file, and llama.cpp has no limit, so
the speed is that of a model whose experts in use fit in memory. Memory is as Linux reports it, for a whole process.
"""

import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import generation
from benchmarks.harness import Result, Setup, alternate
from benchmarks.llama import Peer
from ovenbird import Engine

_SHARE = 0.6
_PROMPT = [1000]
_REPLY_TOKENS = 32


class _Round(NamedTuple):
    """Memory is in MiB: `first` is resident after one token, and `private` is what the system could never drop."""

    speed: float
    first: float
    private: float
    tokens: tuple[int, ...] = ()


def run(setup: Setup) -> Iterator[Result]:
    for file in setup.chosen("GLM-Flash-2B-Q4_K_M"):
        model = setup.model(file)
        size = model.stat().st_size
        with tempfile.TemporaryDirectory(dir=setup.folder) as cache:
            unlimited = _in_a_process(_ours, model, setup.threads, cache, "")
            limited = partial(_in_a_process, _ours, model, setup.threads, cache, str(int(_SHARE * size)))
            assert limited().tokens == unlimited.tokens, "the reply must not depend on where the weights lie"
            ours, peer = alternate(setup.rounds, limited, partial(_in_a_process, _peer, model, setup.threads))
        note = f"a budget of {_SHARE * size / 2**20:.0f} MiB for a file of {size / 2**20:.0f} MiB"
        for work, unit, field in [
            ("Decode with mapped experts", "tok/s", "speed"),
            ("Resident memory after one token", "MiB", "first"),
            ("Private memory after the reply", "MiB", "private"),
        ]:
            figures = ([getattr(found, field) for found in side] for side in (ours, peer))
            yield Result(work, file, unit, *figures, note=note)


def _in_a_process(side: Callable[..., _Round], *arguments: object) -> _Round:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(side, arguments)


def _ours(model: Path, threads: int, cache: str, budget: str) -> _Round:
    os.environ["OVENBIRD_MEMORY"] = budget
    with Engine(model, threads=threads, cache_dir=cache, context_length=256, draft="off") as engine:
        session = engine.session(seed=0, ignore_eos=True)
        session.add_query_chunk(_PROMPT)
        session.predict(max_tokens=1)
        first = _megabytes("VmRSS")
        speed = generation.our_decode(session, _REPLY_TOKENS)
        return _Round(speed, first, _megabytes("RssAnon"), tuple(session.tokens))


def _peer(model: Path, threads: int) -> _Round:
    with Peer(model, threads) as peer:
        context = peer.context(256, flash=True)
        context.feed(_PROMPT)
        first = _megabytes("VmRSS")
        speed = generation.peer_decoder(context)(_REPLY_TOKENS)
        return _Round(speed, first, _megabytes("RssAnon"))


def _megabytes(field: str) -> float:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) / 1024
