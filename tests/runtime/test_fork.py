"""Forking while other threads compute."""

import os
import subprocess
import sys

import pytest

from tests.speech.toy import write_toy
from tests.support import ROOT

SCRIPT = """
import faulthandler, os, random, sys, threading, time
import numpy as np
from ovenbird.backends.cpu import compiler
from ovenbird.base.options import Options
from ovenbird.loading.sources import locate
from ovenbird.models.whisper import build_whisper
from ovenbird.speech.loading import open_whisper
from ovenbird.speech.runner import Runner
from tests.engines import *
from tests.media.cases import asking, noise, seeing_engine

file = open_whisper(locate(sys.argv[1]), Options())
model = build_whisper(file)
whisper = Runner(model, file.files, (), Options(threads=2))
drafting = tiny_engine(threads=2, draft=fixture_path("models/llama/model.gguf"))
seeing = seeing_engine()

def transcribe(seed):
    mel = np.random.default_rng(seed).random((model.mel_bins, model.frames), np.float32)
    with whisper.hear(mel) as window:
        return window.read_out("logits", [1, 2, 3], 1).tolist()

def chat(seed):
    return started(drafting, prompt(9, seed)).predict().tokens

def look(seed):
    return seeing.chat(asking(noise(seed)), max_tokens=2, seed=1).tokens

def as_if_compiling():
    time.sleep(0.001)
    with compiler._loader().lock:
        pass

def repeat(work):
    for seed in range(1, 1 << 30):
        work(seed)
        if stopping.is_set():
            return

jobs = (transcribe, chat, look)
expected = [work(0) for work in jobs]
for owner in (whisper, drafting, seeing):
    record_steps(owner, as_if_compiling)
stopping = threading.Event()
threads = [threading.Thread(target=repeat, args=[work]) for work in jobs]
for thread in threads:
    thread.start()
faulthandler.dump_traceback_later(200, exit=True)
pauses = random.Random(0)
for _ in range(30):
    time.sleep(pauses.uniform(0, 0.01))
    if not (child := os.fork()):
        os._exit([work(0) for work in jobs] != expected)
    assert os.waitpid(child, 0)[1] == 0
stopping.set()
for thread in threads:
    thread.join()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows has no fork")
def test_a_fork_among_transcripts_drafts_and_pictures_hangs_neither_process(tmp_path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, write_toy(tmp_path)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert (result.returncode, result.stderr) == (0, "")
