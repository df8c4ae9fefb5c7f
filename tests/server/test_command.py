"""`ovenbird serve` as a process."""

import os
import plistlib
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
from typer.testing import CliRunner

from ovenbird.cli.app import build_app
from ovenbird.server.catalog import Catalog
from ovenbird.server.http import standalone
from tests.server.serving import HELLO, TINY_ARGUMENTS, in_process, in_thread, wait_until
from tests.support import ROOT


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


def test_what_outlasts_the_drain_time_is_dropped(catalog, gate, caplog):
    with ExitStack() as connections:
        with in_thread(catalog, drain_seconds=0.1) as server:
            chat = connections.enter_context(server.send("/v1/chat/completions", {"messages": HELLO}))
            gate.hold_at(1)
            embedding = connections.enter_context(server.send("/v1/embeddings", {"input": ["a"] * 100}))
            wait_until(lambda: server.sequences() > 1)
        assert chat.recv(1) == embedding.recv(1) == b""
    gate.open()
    wait_until(lambda: not catalog.served["model"].slot.users)
    assert (gate.steps, caplog.records) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "disk_cache", "defaults"),
    [
        ([], 10 << 30, {}),
        (["--disk-cache=0"], 0, {}),
        (["--disk-cache=2G", "--overflow=drop_oldest"], 2 << 30, {"overflow": "drop_oldest"}),
    ],
)
def test_the_disk_cache_is_on_unless_it_is_turned_off(arguments, disk_cache, defaults, monkeypatch):
    def serve(models, access, on_ready):
        with Catalog(models) as catalog:
            served = catalog.served["model"]
            opened.append((served.runner._options.disk_cache, served.settings))

    opened = []
    monkeypatch.setattr(standalone, "serve", serve)
    assert CliRunner().invoke(build_app(), ["serve", *TINY_ARGUMENTS, *arguments]).exit_code == 0
    assert opened == [(disk_cache, defaults)]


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


def service_file(language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs/service.md").read_text("utf-8"), re.DOTALL)[1]


def test_the_services_in_the_manual_start_the_same_server(monkeypatch):
    started = []
    monkeypatch.setattr(standalone, "serve", lambda models, access, _: started.append((models.manage, access.port)))
    for arguments in (
        re.search(r"ExecStart=\S+ (.*)", service_file("ini"))[1].split(),
        plistlib.loads(service_file("xml").encode())["ProgramArguments"][1:],
        re.search('-Argument "(.*)"', service_file("powershell"))[1].split(),
    ):
        assert CliRunner().invoke(build_app(), arguments).exit_code == 0
    assert started == [(True, 11434)] * 3


@pytest.mark.peers
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "ovenbird.service"
    unit.write_text(re.sub(r"ExecStart=\S+", f"ExecStart={sys.executable} -m ovenbird", service_file("ini")))
    checked = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert checked.returncode == 0 and unit.name not in checked.stderr, checked.stderr
