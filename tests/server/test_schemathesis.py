import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.serving import PATIENCE, TINY_ARGUMENTS, in_process
from tests.speech.sounds import TINY as WHISPER


@pytest.mark.peers
def test_no_generated_request_is_a_server_error(tmp_path, monkeypatch):
    monkeypatch.setenv("SCHEMATHESIS_HOOKS", str(Path(__file__).with_name("generated_requests.py")))
    # A short context keeps the replies short, whatever max_tokens is generated.
    with in_process(*TINY_ARGUMENTS, "--context-length=64", "--speech-model", WHISPER) as server:
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json"]
        command += ["--checks=not_a_server_error", "--phases=fuzzing", "--max-examples=25", "--seed=1"]
        command += ["--exclude-path-regex=^/(chat|completions|responses|embeddings|audio|rerank|models)"]  # aliases
        command += ["--suppress-health-check=too_slow", f"--request-timeout={PATIENCE}"]
        for mode in ("--mode=positive", "--mode=negative"):  # mixed, a route may get only invalid requests
            result = subprocess.run([*command, mode], capture_output=True, text=True, cwd=tmp_path, check=False)
            assert result.returncode == 0, result.stdout + result.stderr
        for route in ("chat/completions", "completions", "responses", "embeddings"):
            assert server.metric("ovenbird_requests_total", route=f"/v1/{route}", status="200") > 0
