"""The real `ollama`: its commands against our server, and its own server against the stand-in for its registry."""

import re
import shutil
import socket
import subprocess

import pytest

from ovenbird import Engine
from ovenbird.loading.sources import locate
from tests.cli.invoking import invoke
from tests.server.serving import HELLO, TINY, in_process, wait_until

pytestmark = pytest.mark.peers

TURNS = "{{ range .Messages }}[{{ .Role }}] {{ .Content }}\n{{ end }}[assistant]"
LAYERS = {"template": TURNS.encode(), "params": b'{"temperature": 0, "num_predict": 6}', "license": b"A licence"}
LETTERS = ("--regex=[a-z]{6}",)  # which a terminal's wrapping leaves alone
MODELFILE = (
    'FROM {}\nSYSTEM """You are "a" pirate.\nArr."""\nPARAMETER num_ctx 128\nPARAMETER stop Z\nMESSAGE user Hi\n'
)


def test_its_commands_work_against_our_server(programs, registry, machine):
    def ollama(*arguments, status=0):
        return programs.run("ollama", *arguments, status=status)

    def rows(command):
        return {line.split()[0]: line for line in ollama(command).splitlines()[1:]}

    def answer_of(name):
        with Engine(name) as engine:
            return engine.chat(HELLO, regex=LETTERS[0].partition("=")[2]).text

    programs.find("ollama")
    registry.add("library/tiny:latest", **LAYERS)
    registry.add("library/other:1b", **LAYERS)
    with in_process("--manage", *LETTERS) as server:
        programs.variables["OLLAMA_HOST"] = server.url
        assert "success" in ollama("pull", "tiny")
        assert "not found" in ollama("pull", "absent", status=1)
        assert answer_of("tiny") in ollama("run", "tiny", "Hello")
        assert answer_of("tiny") in ollama("run", "other:1b", "Hello"), "which it pulls first"

        programs.write("work/Modelfile", MODELFILE.format("tiny"))
        ollama("create", "pirate")
        ollama("cp", "pirate", "parrot:v2")
        shutil.copy(TINY, programs.work)
        programs.write("work/Modelfile", f'FROM ./model.gguf\nTEMPLATE """{TURNS}"""\nPARAMETER temperature 0\n')
        ollama("create", "uploaded")
        assert rows("list").keys() == {"tiny:latest", "other:1b", "pirate", "parrot:v2", "uploaded"}
        assert answer_of("tiny") in ollama("run", "uploaded", "Hello")

        shown = ollama("show", "parrot:v2")
        for row in ("architecture +llama", "context length +128", "completion", 'stop +"Z"', "Arr.", "A licence"):
            assert re.search(row, shown), row
        assert ollama("show", "pirate", "--system").strip() == 'You are "a" pirate.\nArr.'
        programs.write("work/Modelfile", ollama("show", "pirate", "--modelfile"))
        ollama("create", "again")
        assert locate("again").modelfile().preamble == locate("pirate").modelfile().preamble

        assert answer_of("pirate") in ollama("run", "parrot:v2", "Hello")
        assert re.search(r"100% CPU +128 +4 minutes from now", rows("ps")["parrot:v2"])
        ollama("stop", "parrot:v2")
        assert "parrot:v2" not in rows("ps")
        ollama("rm", *rows("list"))
        assert (rows("list"), rows("ps"), list(machine.store.glob("blobs/*"))) == ({}, {}, [])
    assert not machine.ollama.exists()


def test_its_server_pulls_from_the_stand_in_what_we_do_and_reads_a_modelfile_alike(programs, registry, machine):
    def files(store):
        return {path.name: path.read_bytes() for path in (*store.glob("blobs/*"), *store.glob("manifests/*/*/*/*"))}

    def is_listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port)) or server.poll() is not None

    registry.add("library/tiny:latest", **LAYERS)
    name = f"127.0.0.1:{registry.server_port}/library/tiny"
    invoke("pull", name)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    programs.variables |= {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(machine.ollama)}
    programs.write("work/Modelfile", MODELFILE.format(name))
    with subprocess.Popen([programs.find("ollama"), "serve"], env=programs.variables) as server:
        try:
            wait_until(is_listening)
            programs.run("ollama", "pull", "--insecure", name)
            assert files(machine.ollama) == files(machine.store)
            programs.run("ollama", "create", "theirs")
        finally:
            server.terminate()
    invoke("create", "ours", "-f", programs.work / "Modelfile")
    ours, theirs = (locate(name).modelfile() for name in ("ours", "theirs"))
    assert (ours.preamble, ours.template) == (theirs.preamble, theirs.template)
    assert sorted(ours.parameter_pairs()) == sorted(theirs.parameter_pairs())
