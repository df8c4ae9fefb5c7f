"""The real client against a stand-in for the hub."""

import json
import os
import subprocess
import sys
import time

import pytest
from typer.testing import CliRunner

from ovenbird import ModelError
from ovenbird.base.options import Options
from ovenbird.cli.app import build_app
from ovenbird.loading.drafters import with_found_drafter
from ovenbird.loading.hub_files import Reference, pick_files
from ovenbird.loading.readers import load_model
from tests.support import fixture_path

LISTING = [
    "README.md", "M-BF16.gguf", "M-F16.gguf", "M-Q4_K_M.gguf", "M-UD-Q4_K_M.gguf", "M-UD-Q4_K_XL.gguf", "M-IQ4_XS.gguf",
    "m.q4_0.gguf", "M-Q4_0_4_4.gguf", "mmproj-F16.gguf", "Q8_0/M-Q8_0-00001-of-00002.gguf",
    "Q8_0/M-Q8_0-00002-of-00002.gguf", "M-Q6_K.gguf", "M-Q6_K-00001-of-00002.gguf", "M-Q6_K_L.gguf", "7B-Q2_K.gguf",
    "13B-Q2_K.gguf", "ggml-base.bin", "ggml-base.en.bin", "ggml-base-q5_1.bin", "pytorch_model.bin", "m-int8.litertlm",
]  # fmt: skip


@pytest.mark.parametrize(
    ("pick", "expected"),
    [
        (None, ["M-Q4_K_M.gguf"]),
        ("F16", ["M-F16.gguf"]),
        ("Q4_0", ["m.q4_0.gguf"]),
        ("UD-Q4_K_M", ["M-UD-Q4_K_M.gguf"]),
        ("q4_k_xl", ["M-UD-Q4_K_XL.gguf"]),
        ("Q6_K", ["M-Q6_K.gguf"]),
        ("Q8_0", ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]),
        ("7B-Q2_K.gguf", ["7B-Q2_K.gguf"]),
        ("base", ["ggml-base.bin"]),
        ("base.en", ["ggml-base.en.bin"]),
        ("int8", ["m-int8.litertlm"]),
    ],
)
def test_a_quantisation_picks_its_files(pick, expected):
    assert pick_files(Reference("a/b", pick), LISTING) == expected


@pytest.mark.parametrize(("pick", "message"), [("Q4_K", "no file.*M-Q4_K_M"), ("Q2_K", "more than one.*13B.*7B")])
def test_an_unclear_pick_lists_the_choices(pick, message):
    with pytest.raises(ModelError, match=message):
        pick_files(Reference("a/b", pick), LISTING)


@pytest.mark.parametrize("text", ["models/typo.gguf", "./a/b", "../a", "a/b/c", "/a/b", "a", "a/b c"])
def test_a_mistyped_path_is_not_sent_to_the_hub(text):
    assert Reference.parse(text) is None


@pytest.mark.parametrize(
    ("pick", "listing", "expected"),
    [
        (
            "Q8_0",
            [f"{kind}X-Q8_0.gguf" for kind in ("dflash-", "dspark-", "eagle3-", "mtp-", "mmproj-", "")],
            "X-Q8_0.gguf",
        ),
        (None, ["X-F16.gguf", "X-Q8_0.gguf", "dflash-X-Q4_K_M.gguf"], "X-Q8_0.gguf"),
        (None, ["X-Q5_K_M.gguf", "X-Q6_K.gguf", "X-mmproj-F16.gguf", "X-imatrix.gguf"], "X-Q5_K_M.gguf"),
    ],
)
def test_the_choice_is_llama_cpps_and_never_a_drafter_or_a_projector(pick, listing, expected):
    assert pick_files(Reference("a/b", pick), listing) == [expected]


@pytest.mark.parametrize(
    ("address", "pick"),
    [
        ("https://huggingface.co/a/b", None),
        ("https://huggingface.co/a/b/tree/main", None),
        ("https://huggingface.co/a/b/blob/main/config.json", None),
        ("hf.co/a/b:Q8_0", "Q8_0"),
        ("https://huggingface.co/a/b/blob/main/Q8_0/X%2B-Q8_0.gguf", "Q8_0/X+-Q8_0.gguf"),
        ("https://huggingface.co/a/b/resolve/main/X-Q8_0.gguf?download=true", "X-Q8_0.gguf"),
        ("https://huggingface.co/a/b?show_file_info=X-Q8_0.gguf", "X-Q8_0.gguf"),
    ],
)
def test_a_pasted_address(address, pick):
    assert Reference.parse(address) == Reference("a/b", pick)


@pytest.mark.parametrize("name", ["owner/checkpoint", "owner/gguf:f16"])
def test_a_pulled_model_loads_with_no_traffic_and_no_client(hub, name, tmp_path):
    pulled = hub.python("-m", "ovenbird", "pull", name)
    assert pulled.returncode == 0, pulled.stderr
    assert pulled.stdout.startswith(str(tmp_path / "hub"))
    assert "Downloading" in pulled.stderr
    assert all(path.read_bytes() != b"unwanted" for path in tmp_path.glob("hub/*/blobs/*"))
    hub.requests.clear()
    script = f"""
import sys
from ovenbird.base.options import Options
from ovenbird.loading.readers import load_model
print(load_model({name!r}, Options()).name, "huggingface_hub" in sys.modules)
"""
    loaded = hub.python("-c", script)
    assert (loaded.stdout, loaded.stderr, hub.requests) == (f"{name} False\n", "", [])


def test_an_interrupted_download_is_completed(hub, tmp_path):
    hub.python("-m", "ovenbird", "pull", "owner/gguf:F16")
    (last,) = tmp_path.glob("hub/*/snapshots/*/F16/*-00003-of-00003.gguf")
    last.unlink()
    assert hub.python("-c", "import ovenbird; ovenbird.Tokenizer.load('owner/gguf:F16')").returncode == 0
    assert last.exists()


def test_a_connection_that_is_cut_leaves_no_half_file_in_use(hub, tmp_path):
    impatient = "import time; time.sleep = lambda _: None; import ovenbird.cli; ovenbird.cli.main()"
    hub.cut = ("model.safetensors",)
    cut = hub.python("-c", impatient, "pull", "owner/checkpoint")
    assert (cut.returncode, cut.stdout) == (1, "")
    assert cut.stderr.splitlines()[-1].startswith("error: cannot download owner/checkpoint")
    hub.cut = ()
    assert hub.python("-m", "ovenbird", "pull", "owner/checkpoint").returncode == 0
    (weights,) = tmp_path.glob("hub/*/snapshots/*/model.safetensors")
    assert weights.read_bytes() == hub.repositories["owner/checkpoint"]["model.safetensors"]


@pytest.fixture
def ovenbird(hub):
    """A function that runs a command in this process."""

    def run(*arguments):
        result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    return run


def unfinished(ovenbird):
    kinds = json.loads(ovenbird("cache", "list", "--json"))["kinds"]
    return {kind: counts["entries"] for kind, counts in kinds.items() if kind.startswith("unfinished")}


def test_what_a_killed_download_leaves_is_listed_and_removed(hub, ovenbird, tmp_path):
    hub.stalled = ("X-F16.gguf",)
    command = [sys.executable, "-m", "ovenbird", "pull", "owner/seeing:F16"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as pull:
        while not hub.has_stalled and pull.poll() is None:
            time.sleep(0.01)
        assert unfinished(ovenbird) == {}, "it is still going on"
        pull.kill()
    (left,) = tmp_path.glob("hub/*/blobs/*.incomplete")
    assert unfinished(ovenbird) == {"unfinished downloads": 1}
    ovenbird("cache", "clear")
    assert not left.exists()

    left.write_bytes(b"half")
    ovenbird("rm", "owner/seeing:F16")
    assert not list(tmp_path.glob("hub/*/blobs/*")), "the projector goes too"


def test_the_next_pull_sweeps_up_and_another_tools_download_is_left(hub, ovenbird, tmp_path):
    names = ["owner--seeing/blobs/a.1234abcd", "owner--seeing/blobs/resumable", "other--tools/blobs/a.1234abcd"]
    paths = [tmp_path / f"hub/models--{name}.incomplete" for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"half")
        os.utime(path, (1, 1))
    assert hub.python("-m", "ovenbird", "pull", "owner/seeing:F16").returncode == 0
    assert [path.exists() for path in paths] == [False, True, True]
    ovenbird("cache", "clear")
    assert [path.exists() for path in paths] == [False, False, True]


def test_what_a_killed_conversion_leaves_is_listed_and_removed(hub, ovenbird, tmp_path):
    checkpoint = str(fixture_path("models/llama/checkpoint"))
    killed = "import os; os.fsync = lambda _: os._exit(9); import ovenbird.cli; ovenbird.cli.main()"
    assert hub.python("-c", killed, "pull", checkpoint).returncode == 9
    assert unfinished(ovenbird) == {"unfinished models": 1}
    (left,) = tmp_path.glob("models/.*.partial")
    ovenbird("rm", checkpoint)
    assert not left.exists()

    left.write_bytes(b"half")
    ovenbird("pull", checkpoint)
    assert not left.exists()


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("gated/model", {}, "hf auth login"),
        ("owner/absent", {}, "check the name"),
        ("owner/exotic", {}, "'exotic' is not supported"),
        ("owner/words", {}, "WordLevel"),
        ("owner/modelopt", {}, "'W4A8_AWQ' is not supported"),
        ("owner/checkpoint", {"HF_HUB_OFFLINE": "1"}, "cannot download owner/checkpoint"),
    ],
)
def test_a_failure_is_one_message_before_any_weights_are_fetched(hub, name, variables, message):
    result = hub.python("-m", "ovenbird", "pull", name, **variables)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert not any("safetensors" in request for request in hub.requests)


def test_a_projector_comes_with_its_model_and_rm_deletes_only_our_downloads(hub, tmp_path):
    script = """
import pathlib, sys
from huggingface_hub import hf_hub_download
from ovenbird.base.options import Options
from ovenbird.loading import local, projector, readers, removal
cache = Options().cache_folder
def show():
    print(*sorted(found.name for found in local.local_models(cache, print)))
print(projector.find_projector(readers.load_model("owner/seeing:F16", Options()).file).name)
hf_hub_download("owner/seeing", "X-Q8_0.gguf")  # as another tool would
readers.load_model("owner/checkpoint", Options())
show()
for name in ("owner/seeing:F16", "owner/seeing:Q8_0", "owner/checkpoint"):
    removed = removal.remove(name, cache)
    print(removed.freed > 400_000, len(removed.left))
show()
"""
    result = hub.python("-c", script)
    everything = "owner/checkpoint owner/seeing:F16 owner/seeing:Q8_0"
    expected = ["mmproj-F16.gguf", everything, "True 0", "False 1", "True 0", "owner/seeing:Q8_0"]
    assert result.stdout.splitlines() == expected, result.stderr
    assert not list(tmp_path.glob("models/*.entry"))
    assert not list(tmp_path.glob("hub/*checkpoint/blobs/*"))


@pytest.mark.parametrize("name", ["owner/drafting", "owner/gemma"])
def test_a_drafter_comes_and_goes_with_its_model(hub, ovenbird, name, tmp_path):
    gemma = fixture_path("drafters/gemma4")
    files = {"X-F16.gguf": "model.gguf", "mtp-X-F16.gguf": "mtp-model.gguf"}
    hub.repositories["owner/drafting"] = {name: (gemma / file).read_bytes() for name, file in files.items()}
    for ending in ("", "-assistant"):
        paths = (gemma / f"checkpoint{ending}").iterdir()
        hub.repositories[f"owner/gemma{ending}"] = {path.name: path.read_bytes() for path in paths}
    assert hub.python("-m", "ovenbird", "pull", name).returncode == 0
    hub.requests.clear()
    assert with_found_drafter(load_model(name, Options()), Options()).drafter
    assert not hub.requests and "assistant" not in ovenbird("list")
    ovenbird("rm", name)
    assert not [path for path in (tmp_path / "hub").rglob("*") if path.suffix in (".gguf", ".safetensors")]
