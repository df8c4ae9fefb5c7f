"""What `inspect`, `pull` and `search` say before anything is downloaded. The hub is a stand-in, its search too."""

import json

import numpy as np
import pytest
from safetensors.numpy import load, save

from ovenbird import Engine, ModelError, OptionError
from ovenbird.base.options import Options
from ovenbird.base.progress import listening
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import locate
from tests.cli.invoking import invoke
from tests.server.serving import variant
from tests.support import fixture_path

GGUF = fixture_path("models/llama/model.gguf")


def inspected(*arguments):
    return json.loads(invoke("inspect", *arguments, "--json").stdout)


def weights_in(folder):
    return [path.name for path in folder.rglob("*") if path.suffix in (".gguf", ".safetensors", ".entry")]


@pytest.fixture(autouse=True)
def plenty(monkeypatch):
    monkeypatch.setenv("OVENBIRD_MEMORY", "1G")


@pytest.mark.parametrize(
    ("name", "local", "flags"),
    [
        ("owner/checkpoint", "models/llama/checkpoint", []),
        ("owner/checkpoint", "models/llama/checkpoint", ["--quantize=q4_0", "--context-length=100"]),
        ("owner/gguf:F16", "split/llama-00001-of-00003.gguf", []),
        ("tiny", "models/llama/model.gguf", []),
    ],
)
def test_headers_say_all_that_the_files_would(hub, registry, tmp_path, name, local, flags):
    registry.add("library/tiny:latest")
    remote = inspected(name, *flags)
    here = inspected(fixture_path(local), *flags)
    assert (remote["memory"], remote["tensors"]) == (here["memory"], here["tensors"])
    assert 400_000 < remote["download"] < 500_000
    assert hub.sent + registry.sent < (0.4 if "checkpoint" in name else 0.9) * remote["download"]
    assert not weights_in(tmp_path), "nothing is downloaded or converted"
    shown = invoke("inspect", name, *flags).stdout
    assert "to download" in shown and "runs here" in shown


def test_a_long_header_takes_few_requests_and_small_tensors_are_true(hub, tmp_path):
    model = fixture_path("models/phi3-longrope/model.gguf")  # whose factors, if they were zeros, would be refused
    padded = variant(tmp_path / "long", {"general.tags": ["x" * 40] * 80_000}, model)
    hub.repositories["owner/long"] = {"m.gguf": padded.read_bytes()}
    assert inspected("owner/long")["memory"] == inspected(model)["memory"]
    assert len(hub.requests) < 12


def test_a_server_that_ignores_ranges_is_asked_for_no_weights(hub):
    hub.repositories["owner/long"] = {"m.gguf": fixture_path("models/phi3-longrope/model.gguf").read_bytes()}
    hub.honours_ranges = False
    for name in ("owner/long", "owner/checkpoint"):
        assert "cannot_run" not in inspected(name)
    assert sum(request.endswith((".gguf", ".safetensors")) for request in hub.requests) <= 4


def test_the_context_that_fits_is_the_engines(machine, monkeypatch):
    monkeypatch.setenv("OVENBIRD_MEMORY", "1M")
    memory = inspected(GGUF, "--context-length=9000")["memory"]
    with Engine(GGUF, device="reference", context_length=9000) as engine:
        assert (memory["fits"], memory["context_that_fits"]) == (False, engine.context_length)
    assert (
        f"for a context of {engine.context_length:,} of its 9,000"
        in invoke("inspect", GGUF, "--context-length=9000").stdout
    )


@pytest.mark.parametrize(
    ("room", "expected", "verdict"),
    [("Q4_K_M", "Q4_K_M", "runs here"), ("Q3_K_M", "Q3_K_M", "runs here"), (None, "Q2_K", "does not fit")],
)
def test_pull_chooses_a_quantisation_that_fits(hub, tmp_path, monkeypatch, room, expected, verdict):
    files = {"Q8_0": "Q8_0", "Q4_K_M": "Q6_K", "Q3_K_M": "Q4_0", "Q2_K": "Q2_K"}
    paths = {label: fixture_path(f"quants/{name}.gguf") for label, name in files.items()}
    hub.repositories["owner/many"] = {f"M-{label}.gguf": path.read_bytes() for label, path in paths.items()}
    hub.repositories["owner/many"]["Other-Q3_K_L.gguf"] = paths["Q3_K_M"].read_bytes() + b"\0"
    memory = inspected(paths[room], "--context-length=32")["memory"] if room else None
    budget = memory["weights"] + 4 * memory["cache_at_context_length"] if memory else 1000
    monkeypatch.setenv("OVENBIRD_MEMORY", str(budget))
    assert f"owner/many:{expected} (" in (said := invoke("pull", "owner/many", "--context-length=32").stderr)
    assert verdict in said
    monkeypatch.setenv("OVENBIRD_MEMORY", "1G")
    assert "up to date" in invoke("pull", "owner/many").stderr
    assert weights_in(tmp_path) == [locate("owner/many").path.name] == [f"M-{expected}.gguf"]


def test_what_cannot_run_is_refused_from_its_header(hub, tmp_path):
    exotic = variant(tmp_path / "exotic", {"general.architecture": "exotic"})
    hub.repositories["owner/odd"] = {"m.gguf": exotic.read_bytes()}
    config = json.loads(hub.repositories["owner/checkpoint"]["config.json"]) | {"num_hidden_layers": 9}
    hub.repositories["owner/checkpoint"]["config.json"] = json.dumps(config).encode()
    for name in ("owner/odd", "owner/checkpoint"):
        assert "cannot run" in invoke("inspect", name).stdout
        assert "cannot run" in invoke("pull", name, status=1).stderr
        with pytest.raises(ModelError, match="cannot run"):
            Engine(name)
    assert not weights_in(tmp_path)


def test_a_variant_that_only_a_tensors_name_shows_is_refused_before_the_download(hub, tmp_path):
    files = hub.repositories["owner/checkpoint"] = {
        path.name: path.read_bytes() for path in fixture_path("quantised-checkpoints/awq/checkpoint").iterdir()
    }
    tensors = load(files["model.safetensors"]) | {"model.layers.0.mlp.act.scales": np.ones(8, np.float16)}
    files["model.safetensors"] = save(tensors)
    with pytest.raises(ModelError, match=r"mlp\.act\.scales is not supported"):
        Engine("owner/checkpoint")
    assert not weights_in(tmp_path)


def test_a_file_of_the_hubs_with_a_wrong_digest_is_thrown_away(hub, tmp_path):
    hub.spoiled = ("model.safetensors",)
    assert "does not have its digest" in invoke("pull", "owner/checkpoint", status=1).stderr
    assert not weights_in(tmp_path)
    hub.spoiled = ()
    invoke("pull", "owner/checkpoint")


@pytest.mark.parametrize("revision", ["v1", "a" * 40])
def test_a_revision_is_a_model_of_its_own(hub, revision):
    weights = GGUF.read_bytes()
    hub.repositories["owner/m"] = {"m-F16.gguf": weights, "m-Q8_0.gguf": weights + b"new"}
    hub.repositories[f"owner/m@{revision}"] = {"m-Q8_0.gguf": weights + b"old"}
    locate("owner/m:F16")
    heard = []
    with listening(lambda *report: heard.append(report)):
        old = locate("owner/m:Q8_0", revision=revision)
    assert (old.path.read_bytes()[-3:], heard[0][::2]) == (b"old", ("Downloading m-Q8_0.gguf", len(weights) + 3))
    assert locate("owner/m:Q8_0").path.read_bytes()[-3:] == b"new"
    hub.requests.clear()
    for name in (f"owner/m@{revision}", f"https://huggingface.co/owner/m/tree/{revision}"):
        assert load_model(name, Options()).file.path == old.path
    assert not hub.requests and f"owner/m@{revision}:Q8_0" in invoke("list").stdout
    invoke("rm", f"owner/m@{revision}")
    assert not old.path.exists() and "owner/m:Q8_0" in invoke("list").stdout
    with pytest.raises(ModelError, match="no such branch"):
        locate("owner/m@absent")
    with pytest.raises(OptionError, match="revision"):
        locate(GGUF, revision=revision)


def test_search(hub):
    hub.found = [
        {"id": "a/gguf", "downloads": 1200, "gguf": {"architecture": "qwen3", "total": 4_000_000_000}},
        {"id": "a/onnx", "downloads": 900, "tags": ["onnx"]},
        {"id": "a/gated", "gated": "manual", "config": {"model_type": "llama"}, "tags": ["safetensors"]},
        {"id": "a/odd", "config": {"model_type": "exotic"}, "safetensors": {"parameters": {}, "total": 135_000_000}},
        {"id": "a/beyond", "tags": ["gguf"]},
    ]
    rows = [line.split() for line in invoke("search", "small", "chat", "--limit=3").stdout.splitlines()[1:]]
    assert rows == [
        ["a/gguf", "gguf", "4.0B", "1,200", "qwen3"],
        ["a/gated", "checkpoint", "-", "0", "llama", "gated"],
        ["a/odd", "checkpoint", "135M", "0", "exotic", "unsupported"],
    ]
    assert (hub.query["search"], hub.query["sort"]) == (["small chat"], ["downloads"])
    hub.found = []
    assert "try fewer words" in invoke("search", "nothing").stderr
