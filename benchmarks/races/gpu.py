"""What decoding on `gpu` costs besides the kernels: the host's time and dispatches in a step, and the device's memory.

Any adapter will do. A software one would take seconds for a step, so there the dispatches get no workgroups:
that is the same work for the host, and the same memory.
"""

import gc
import statistics
import time
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from unittest.mock import patch

from benchmarks.harness import Result, Setup, fresh_prompt
from ovenbird import Engine
from ovenbird.backends.gpu.adapters import adapters
from ovenbird.backends.gpu.cache import GpuCache
from ovenbird.backends.gpu.device import Device, Dispatch, open_device
from ovenbird.backends.gpu.process import Handle

PROMPT_TOKENS = 512
STEPS = 64
LLAMA = "Llama-8B-Q4_K_M"  # the shape that has a target


def run(setup: Setup) -> Iterator[Result]:
    if not adapters():
        raise SystemExit("there is no adapter; tests/systems/on_software_gpu.sh sets up a software one")
    adapter = adapters()[0]
    for file in setup.chosen(LLAMA):
        path = setup.model(file)
        with setup.open(path, device=f"gpu:{adapter.label}") as engine:
            device = open_device(adapter)
            with patch.object(device, "sequence", wraps=partial(sequence, device)) as sequences:
                _, *times = (step_milliseconds(engine, device) for _ in range(1 + setup.rounds))  # the first compiles
            dispatches = len(sequences.call_args.args[0])
            memory, cache = device_bytes()
        layers = len({node.layer for node in engine.graph.nodes} - {None})
        note = f"{dispatches} dispatches for {layers} layers; {adapter.label}"
        budget = [1.0] * len(times)
        at_most = 1.0 if file == LLAMA else None
        yield Result("Host time of a decode step on gpu", file, "ms", times, budget, "1 ms", at_most=at_most, note=note)
        sizes = [(memory - cache) / 1e6], [path.stat().st_size / 1e6]
        note = f"besides {cache / 1e6:.0f} MB of cache"
        yield Result("Device memory on gpu", file, "MB", *sizes, "the file", at_most=1.1, note=note)


def sequence(device: Device, dispatches: Sequence[Dispatch]) -> Handle:
    if device.adapter.kind == "software":
        dispatches = [dispatch._replace(workgroups=0) for dispatch in dispatches]
    return Device.sequence(device, dispatches)


def step_milliseconds(engine: Engine, device: Device) -> float:
    """The median of a streamed step, from token to token, less the wait for the device."""
    with engine.session(temperature=0, ignore_eos=True) as session:
        session.add_query_chunk(fresh_prompt(PROMPT_TOKENS))
        clock = [time.perf_counter() - device.process.seconds_waited for _ in session.stream(max_tokens=STEPS)]
    assert len(clock) >= STEPS
    return 1000 * statistics.median(after - before for before, after in pairwise(clock))


def device_bytes() -> tuple[int, int]:
    """Those of all the buffers that exist, and of the cache's among them."""
    objects = gc.get_objects()
    caches = [each for each in objects if type(each) is GpuCache]
    cache = sum(storage.size for each in caches for storage in each.storages.values() if storage.handle)
    return sum(each.size for each in objects if type(each) is Handle), cache
