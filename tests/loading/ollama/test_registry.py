"""Pulling from a stand-in for Ollama's registry. In tests/server/programs, the real `ollama` pulls from it too."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovenbird import Engine, ModelError
from ovenbird.base.options import Options
from ovenbird.loading import pulling
from ovenbird.loading.sources import locate, resolve
from tests.cli.invoking import invoke
from tests.loading.stand_ins import digest_of
from tests.server.serving import variant, wait_until
from tests.support import fixture_path

WEIGHTS = fixture_path("models/llama/model.gguf").read_bytes()
BLOB = (f"/storage/{digest_of(WEIGHTS)}",)
HEADERS = len(WEIGHTS) * 3 // 4  # more than is read of it to say whether it runs


def listed():
    return {model["name"]: model["store"] for model in json.loads(invoke("list", "--json").stdout)}


def blobs(machine):
    return {path.name: path.stat().st_size for path in machine.store.glob("blobs/*")}


def files_in(folder):
    return {path: (path.stat().st_ctime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("typed", "published"),
    [
        ("tiny3.2", "library/tiny3.2:latest"),
        ("ollama:tiny:1b", "library/tiny:1b"),
        ("ollama:me/tiny", "me/tiny:latest"),
        ("127.0.0.1:{port}/me/tiny:1b", "me/tiny:1b"),
    ],
)
def test_a_model_is_pulled_by_the_name_that_people_know(registry, machine, typed, published):
    registry.add(published, system=b"Be brief.", params=b'{"top_k": 3}')
    typed = typed.format(port=registry.server_port)
    with pytest.raises(ModelError, match=f"ovenbird pull {typed}"):
        Engine(typed)
    assert not registry.requests, "only a pull asks the registry"
    pulled = invoke("pull", typed)
    assert "runs here" in pulled.stderr and "Downloading model" in pulled.stderr
    assert list(listed().values()) == ["ovenbird"]
    registry.requests.clear()
    for name in (typed, typed.removeprefix("ollama:").upper(), *listed()):
        assert locate(name).path.read_bytes() == WEIGHTS
    with Engine(typed, device="reference") as engine:
        assert engine.defaults.top_k == 3
    assert not registry.requests and not machine.ollama.exists()
    invoke("rm", typed)
    assert (listed(), blobs(machine)) == ({}, {})


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_pull_that_is_cut_off_leaves_no_model_and_is_resumed(registry, machine, honours_ranges):
    registry.add("library/tiny:latest")
    registry.cut = BLOB
    assert "the next pull goes on from here" in invoke("pull", "tiny", status=1).stderr
    assert (listed(), list(blobs(machine).values())) == ({}, [len(WEIGHTS) // 2])
    registry.cut = ()
    registry.honours_ranges = honours_ranges
    invoke("pull", "tiny")
    assert locate("tiny").path.read_bytes() == WEIGHTS
    assert not honours_ranges or registry.ranges[-2] == (len(WEIGHTS) // 2, len(WEIGHTS))


@pytest.mark.peers
def test_a_pull_that_is_killed_leaves_no_model_and_is_resumed_or_cleared(registry, machine):
    registry.add("library/tiny:latest")
    registry.stalled = BLOB
    with subprocess.Popen([sys.executable, "-m", "ovenbird", "pull", "tiny"], stderr=subprocess.DEVNULL) as pull:
        try:
            wait_until(lambda: registry.has_stalled or pull.poll() is not None)
            wait_until(lambda: len(WEIGHTS) // 2 in blobs(machine).values() or not blobs(machine))
            assert "unfinished" not in invoke("cache", "list").stdout, "it is still going on"
            assert "is being pulled" in invoke("rm", "tiny", status=1).stderr
        finally:
            pull.kill()
    assert listed() == {}
    assert "unfinished downloads" in invoke("cache", "list").stdout
    (partial,) = machine.store.glob("blobs/*")
    for command in (("rm", "tiny"), ("cache", "clear")):
        invoke(*command)
        assert not blobs(machine)
        partial.write_bytes(WEIGHTS[: len(WEIGHTS) // 2])
    registry.stalled = ()
    assert f"{len(WEIGHTS) / 2048:.0f}" in invoke("pull", "tiny").stderr.partition("to download")[0]
    assert locate("tiny").path.read_bytes() == WEIGHTS


def test_a_wrong_digest_is_thrown_away_and_the_earlier_model_stays(registry, machine):
    registry.add("library/tiny:latest", system=b"old")
    invoke("pull", "tiny")
    before = blobs(machine)
    registry.add("library/tiny:latest", system=b"newer")
    registry.spoiled = (f"/storage/{digest_of(b'newer')}",)
    assert "does not have its digest" in invoke("pull", "tiny", status=1).stderr
    assert (locate("tiny").modelfile().system, blobs(machine)) == ("old", before)
    registry.spoiled = ()
    invoke("pull", "tiny")
    assert locate("tiny").modelfile().system == "newer"
    assert digest_of(b"old").replace(":", "-") not in blobs(machine)


@pytest.mark.parametrize("suffix", ["", ".partial"])
def test_a_damaged_blob_or_start_is_fetched_again(registry, machine, suffix):
    registry.add("library/tiny:latest")
    (machine.store / "blobs").mkdir(parents=True)
    (machine.store / "blobs" / (digest_of(WEIGHTS).replace(":", "-") + suffix)).write_bytes(bytes(len(WEIGHTS) - 9))
    invoke("pull", "tiny")
    assert locate("tiny").path.read_bytes() == WEIGHTS


def test_models_share_blobs_even_when_they_are_pulled_at_once(registry):
    names = ["a", "a", "b", "c"]
    for name in names:
        registry.add(f"library/{name}:latest", system=name.encode())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: pulling.pull(resolve(name), Options(), str), names))
    invoke("rm", "a")
    invoke("rm", "b")
    assert locate("c").path.read_bytes() == WEIGHTS


def test_what_ollama_has_is_not_downloaded_and_its_store_is_never_written(registry, ollama, machine, monkeypatch):
    ollama("registry.ollama.ai/library/tiny/latest", config=b'{"model_format": "gguf"}', model=WEIGHTS)
    before = files_in(machine.ollama)
    assert "could not be checked" in invoke("pull", "tiny").stderr
    registry.add("library/tiny:latest")
    assert "up to date in Ollama's store" in invoke("pull", "tiny").stderr
    registry.add("library/tiny:latest", system=b"An update.")
    invoke("pull", "tiny")
    assert listed() == {"ollama:tiny:latest": "ovenbird"}
    assert registry.sent < HEADERS
    invoke("rm", "tiny")
    monkeypatch.setenv("OVENBIRD_MODELS", str(machine.ollama))
    assert "never writes" in invoke("pull", "tiny", status=1).stderr
    assert files_in(machine.ollama) == before


def test_a_manifest_list_and_a_token_that_stays_with_the_registry(registry):
    child = registry.add("library/child:latest", system=b"gguf")
    registry.blobs[digest_of(child)] = child
    children = [{"runner": "mlx", "digest": digest_of(b"")}, {"runner": "llamacpp", "digest": digest_of(child)}]
    registry.manifests["library/tiny:latest"] = json.dumps({"manifests": children}).encode()
    registry.token = "anyone"
    invoke("pull", "tiny")
    assert (locate("tiny").modelfile().system, registry.leaked) == ("gguf", False)


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "was not found"),
        (b"<html>", "is no registry"),
        (b'{"layers": []}', "no GGUF file"),
        (b'{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../x"}]}', "damaged list"),
        (b" " * (5 << 20), "over the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_one_message(registry, machine, manifest, message):
    registry.manifests["library/tiny:latest"] = manifest
    assert message in invoke("pull", "tiny", status=1).stderr
    assert not machine.store.exists()


def test_a_model_that_cannot_run_is_refused_from_its_header(registry, machine, tmp_path):
    exotic = variant(tmp_path / "exotic.gguf", {"general.architecture": "exotic"})
    registry.add("library/tiny:latest", model=exotic.read_bytes())
    assert "'exotic' is not supported" in invoke("pull", "tiny", status=1).stderr
    assert registry.sent < HEADERS and not machine.store.exists()


@pytest.mark.parametrize("typed", ["absent.gguf", "models/sub/typo", "./tiny", "a b"])
def test_a_mistyped_path_is_not_sent_to_the_registry(registry, typed):
    assert "no such file or folder" in invoke("pull", typed, status=1).stderr
    assert not registry.requests
