"""`ovenbird serve` as a process."""

import os
import socket

import psutil
import pytest
from typer.testing import CliRunner

from ovenbird.cli.app import build_app
from tests.server.serving import TINY_ARGUMENTS, in_process


def listening(process):
    return [each.laddr.ip for each in psutil.Process(process.pid).net_connections() if each.status == "LISTEN"]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_it_listens_on_loopback_and_sigterm_drains():
    with in_process(*TINY_ARGUMENTS, "--api-key=unused") as server:
        assert listening(server.process) == ["127.0.0.1"]
        assert server.http.get("/v1/models").status_code == 401
        stream = server.chat(
            stream=True, stream_options={"include_usage": True}, max_tokens=300, extra_body={"ignore_eos": True}
        )
        server.process.terminate()
        assert list(stream)[-1].usage.completion_tokens == 300
        assert server.process.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["--port={taken}"], "already in use"), (["--api-key= "], "--api-key"), (["--adapter=a.gguf"], "--adapter")],
)
def test_a_bad_start_is_one_message(arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        typed = [argument.format(taken=taken.getsockname()[1]) for argument in arguments]
        result = CliRunner().invoke(build_app(), ["serve", *TINY_ARGUMENTS, *typed])
    assert (result.exit_code, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
