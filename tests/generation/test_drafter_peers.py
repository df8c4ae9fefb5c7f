"""A model's own drafter against llama.cpp's, and under sessions in any order."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis.stateful import run_state_machine_as_test

from ovenbird.base.options import Options
from ovenbird.loading.convert import convert_checkpoint
from ovenbird.loading.readers import load_model
from tests.engines import started
from tests.generation.test_own_drafter import KINDS, draft_three, engine_of, folder, prompt, share_right
from tests.sessions.test_state_machine import CONTEXT, Sessions

pytestmark = pytest.mark.peers


@contextmanager
def llama_server(model, output):
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama.cpp's llama-server is not on PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    drafts = ["--spec-type", "draft-mtp", "--spec-draft-n-max", "3", "--spec-draft-p-min", "0"]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-c", "256", "-np", "1"]
    with subprocess.Popen([*command, *drafts], stdout=output, stderr=output) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def test_acceptance_is_llama_cpps_on_the_file_that_we_convert(monkeypatch, tmp_path):
    convert_checkpoint(folder("qwen35") / "checkpoint", model := tmp_path / "model.gguf")
    draft_three(monkeypatch)
    prompts = [prompt(number) for number in range(8)]
    with engine_of(model) as engine:
        ours = [started(engine, tokens, temperature=0, max_tokens=61).predict() for tokens in prompts]
    log = tmp_path / "server.log"
    with log.open("wb") as output, llama_server(model, output) as address:
        for tokens in prompts:
            request = json.dumps({"prompt": tokens, "temperature": 0, "n_predict": 61}).encode()
            # The toy language is not valid UTF-8, so the server refuses to send a reply. Its log has the counts.
            with suppress(urllib.error.HTTPError):
                urllib.request.urlopen(f"{address}/completion", request).close()
    counts = re.findall(rb"(\d+) accepted / +(\d+) generated", log.read_bytes())
    accepted, drafted = np.array(counts, int).sum(axis=0)
    print(f"accepted: {share_right(*ours):.3f}, and by llama.cpp {accepted / drafted:.3f}")
    assert share_right(*ours) == pytest.approx(accepted / drafted, abs=0.05) and accepted > drafted / 2


@pytest.mark.parametrize("kind", KINDS)
def test_every_result_equals_a_lone_run(kind, monkeypatch):
    draft_three(monkeypatch)
    bare = Options(threads=1, context_length=CONTEXT)
    with engine_of(kind) as roomy:
        memory = sum(group.page_bytes * (8 if group.recurrent else 10) for group in roomy._runner.groups)
    with (
        closing(load_model(folder(kind) / "model.gguf", bare).compile(bare)) as program,
        engine_of(kind, context_length=CONTEXT, chunk_size=48, cache_memory=memory) as engine,
    ):
        chosen = settings(max_examples=8, stateful_step_count=40, suppress_health_check=[HealthCheck.too_slow])
        run_state_machine_as_test(lambda: Sessions(engine, program, 0.0), settings=chosen)
