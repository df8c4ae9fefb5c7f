import gc
import logging
import os
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ovenbird import Engine
from ovenbird.backends.openvino import compiled, weights
from ovenbird.base.disk_cache import DiskCache
from ovenbird.formats.gguf import read_gguf
from tests.backends.openvino.programs import feed, graph_of, program_of
from tests.support import expected_logits, fixture_path, relative_error

TOKENS = list(range(40))
UNSHARED = {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "128"}  # no other test's engine has this model compiled
KINDS = {"dynamic": "openvino-weights", "static": "openvino-model", "stateful": "openvino-model"}


@pytest.fixture
def model(tmp_path):
    return shutil.copyfile(fixture_path("quants/Q4_K.gguf"), tmp_path / "model.gguf")


@pytest.fixture
def work(monkeypatch):
    """What was done that a cache would have saved."""
    done = []

    def note(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: done.append(name) or original(*arguments))

    gc.collect()
    note(compiled, "translate")
    note(weights, "split_blocks")
    return done


def logits(model, folder, mode="dynamic", **options):
    options = {"device": "openvino", "mode": mode, "context_length": 64, "threads": 1} | options
    with Engine(model, cache_dir=folder, **options) as engine:
        return engine.logits(TOKENS)


def entries(folder, mode):
    return [entry.path for entry in DiskCache(folder).entries() if entry.kind == KINDS[mode]]


def test_threads_that_ask_at_once_share_one_compilation_which_goes_with_its_last_user(work, tmp_path):
    graph, together = graph_of("qwen2"), threading.Barrier(3)
    tokens, expected = expected_logits("qwen2")

    def open_and_run(length):
        together.wait()
        program = program_of(graph, cache_dir=tmp_path, device_properties=UNSHARED)
        rows = [feed(program, tokens[at : at + length], at) for at in range(0, len(tokens), length)]
        assert relative_error(np.concatenate(rows), expected) < 0.002
        return program

    with ThreadPoolExecutor(3) as pool:
        programs = list(pool.map(open_and_run, [3, 7, 50]))
    assert work == ["translate"]
    shared = weakref.ref(programs[0]._requests[programs[0]._form].compiled)
    for program in programs:
        assert shared() is not None
        program.close()
    assert shared() is None


def test_an_engine_runs_while_another_compiles(monkeypatch, tmp_path):
    running, compiling, may_finish = program_of(graph_of("llama")), threading.Event(), threading.Event()
    translate = compiled.translate

    def stalled(*arguments):
        compiling.set()
        may_finish.wait()
        return translate(*arguments)

    monkeypatch.setattr(compiled, "translate", stalled)
    with ThreadPoolExecutor(2) as pool:
        other = pool.submit(program_of, graph_of("granite"), cache_dir=tmp_path, device_properties=UNSHARED)
        try:
            assert compiling.wait(300)
            pool.submit(lambda: [feed(p, TOKENS) for p in (running, program_of(graph_of("llama")))]).result(300)
            assert not other.done()
        finally:
            may_finish.set()


@pytest.mark.parametrize("mode", KINDS)
def test_warm_equals_cold_and_damage_means_a_recompile(model, mode, work, tmp_path, caplog):
    cold = logits(model, tmp_path, mode)
    assert "split_blocks" in work
    work.clear()
    assert (logits(model, tmp_path, mode) == cold).all()
    assert work == (["translate"] if mode == "dynamic" else [])

    for damage in (
        lambda data: data[: len(data) // 2],
        lambda data: data[:5000] + bytes([data[5000] ^ 4]) + data[5001:],
    ):
        work.clear()
        entry = entries(tmp_path, mode)[-1]
        entry.write_bytes(damage(entry.read_bytes()))
        assert (logits(model, tmp_path, mode) == cold).all()
        assert "split_blocks" in work and "damaged" in caplog.text


@pytest.mark.parametrize("mode", ["dynamic", "stateful"])
def test_weights_that_change_in_place(model, mode, tmp_path):
    exact = {"device_properties": {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}}  # with VNNI, activations are rounded
    before = logits(model, tmp_path, mode, **exact)
    block = read_gguf(model).tensors["blk.0.ffn_down.weight"].data[:1440].tobytes()
    with model.open("r+b") as file:
        file.seek(model.read_bytes().index(block))
        file.write(bytes(len(block)))
    after = logits(model, tmp_path, mode, **exact)
    assert relative_error(after, before) > 0.01
    assert relative_error(after, logits(model, tmp_path, None, device="reference")) < 0.01


def test_options_are_part_of_the_key(model, tmp_path):
    exact, lossy = (logits(model, tmp_path, "stateful", requantize=scheme) for scheme in (None, "q4_128"))
    logits(model, tmp_path, "stateful", device_properties={"KV_CACHE_PRECISION": "f32"})
    assert len(entries(tmp_path, "stateful")) == 3 and 0.01 < relative_error(lossy, exact) < 0.6


@pytest.mark.parametrize("mode", ["dynamic", "stateful"])
def test_a_cache_that_cannot_be_written_is_only_a_warning(model, mode, tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        uncached = logits(model, model / "not a folder", mode)
    assert "cannot write to the cache" in caplog.text
    assert (uncached == logits(model, tmp_path, mode)).all()


def test_a_whole_blob_that_the_plugin_refuses_is_compiled_again(model, tmp_path, caplog):
    cold = logits(model, tmp_path, "stateful")
    DiskCache(tmp_path).store(KINDS["stateful"], entries(tmp_path, "stateful")[0].stem, lambda f: f.write(bytes(999)))
    assert (logits(model, tmp_path, "stateful") == cold).all() and "refuses" in caplog.text


def test_two_processes_race_and_neither_starts_telemetry(model, tmp_path):
    script = (
        "import sys, ovenbird\n"
        "engine = ovenbird.Engine(sys.argv[1], device='openvino', cache_dir=sys.argv[2], threads=1)\n"
        "print(engine.logits(range(9)).tobytes().hex())\n"
        "assert not [name for name in sys.modules if name.startswith('openvino_telemetry')]\n"
    )
    (home := tmp_path / "home").mkdir()
    command = [sys.executable, "-c", script, model, tmp_path / "cache"]
    for_windows = ("PYTHONPATH", "SYSTEMROOT", "PROCESSOR_ARCHITECTURE")
    needed = {name: os.environ[name] for name in for_windows if name in os.environ}
    environment = needed | dict.fromkeys(("HOME", "USERPROFILE", "LOCALAPPDATA"), str(home))
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) for _ in range(2)]
    first, second = (process.communicate()[0] for process in processes)
    assert [process.returncode for process in processes] == [0, 0] and first == second
    assert len(entries(tmp_path / "cache", "dynamic")) == 1 and not any(home.iterdir())
