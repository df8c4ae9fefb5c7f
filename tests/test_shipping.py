"""What a program that uses the library meets outside Python: a type checker, and PyInstaller."""

import re
import subprocess
import sys

import pytest

from tests.engines import tiny_engine
from tests.support import fixture_path

pytestmark = pytest.mark.peers

TYPED = """
from pathlib import Path
from typing import Literal, assert_type

from ovenbird import Engine, Reply, SessionSettings
from ovenbird import Sesion  # wrong

engine = Engine("model.gguf", threads=2, cache_dir=Path("cache"), cache_type="q8_0", quantize=None)
Engine("model.gguf", thread=2)  # wrong
Engine("model.gguf", cache_type="q9")  # wrong
usual: SessionSettings = {"stop": ["."], "lora": Path("adapter"), "logit_bias": {5: -1}, "temperature": 1}
assert_type(engine.chat([], **usual), Reply)
engine.complete("a", parse_special=True, json_schema=Literal["a"], tools=[len], stop=".")
engine.chat([], temprature=0.5)  # wrong
engine.complete("a", temperature="hot")  # wrong
engine.session().predict(lora="adapter")  # wrong
engine.choose([], ["a"], temperature=0)  # wrong


async def main() -> None:
    assert_type(await engine.achat([]), Reply)
    async for chunk in engine.acomplete("a", stream=True):
        assert_type(chunk.text, str)
    await engine.session().apredict(max_token=5)  # wrong
"""

APP = """
import sys
from typing import Literal

import numpy as np

from ovenbird import DeviceError, Engine

gguf, seeing, bundle, cache = sys.argv[1:]
with Engine(gguf, cache_dir=cache, threads=1) as engine:
    print(engine.complete("We planted", temperature=0, max_tokens=8).tokens)
    print(engine.complete("We planted", json_schema=Literal["trees"]).text.strip())
with Engine(seeing, cache_dir=cache, device="reference") as engine:
    picture = {"type": "image", "image": np.zeros((64, 64, 3))}
    print(len(engine.chat([{"role": "user", "content": [picture]}], max_tokens=2, ignore_eos=True).tokens))
with Engine(bundle, cache_dir=cache, threads=1) as engine:
    print(len(engine.complete("We planted", max_tokens=3, ignore_eos=True).tokens))
try:
    Engine(gguf, cache_dir=cache, device="gpu:absent")  # The search for it runs in a process of its own.
except DeviceError as error:
    print(str(error).partition(";")[0])
"""

# PyInstaller would follow other libraries' optional imports into these for minutes. A user's environment lacks them.
_PEERS = (
    *("torch", "transformers", "ray", "scipy", "pandas", "pyarrow", "mistral_common", "fsspec", "opentelemetry"),
    *("pytest", "mypy", "setuptools", "openvino", "av"),
)


def test_mypy_finds_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "program.py"]
    report = subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout
    wrong = {number for number, line in enumerate(TYPED.split("\n"), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", report))) == wrong, report


def test_a_frozen_program_works(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    left_out = [f"--exclude-module={name}" for name in _PEERS]
    subprocess.run([sys.executable, "-m", "PyInstaller", *left_out, "app.py"], cwd=tmp_path, check=True)
    models = map(fixture_path, ["models/llama/model.gguf", "vision/qwen35/model.gguf", "litert/llama-f32.task"])
    printed = subprocess.check_output([tmp_path / "dist/app/app", *models, tmp_path / "cache"], text=True)
    with tiny_engine() as engine:
        tokens = engine.complete("We planted", temperature=0, max_tokens=8).tokens
    assert printed.splitlines() == [str(tokens), '"trees"', "2", "3", "no GPU's name contains 'absent'"]
