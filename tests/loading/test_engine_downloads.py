import pytest

from ovenbird import Engine, OptionError
from tests.support import fixture_path

MODEL = fixture_path("models/llama/model.gguf")


def test_an_engine_opens_a_revision_and_reports_its_download(hub):
    old = fixture_path("models/qwen3/model.gguf").read_bytes()
    hub.repositories["owner/m"] = {"m-Q8_0.gguf": MODEL.read_bytes()}
    hub.repositories["owner/m@v1"] = {"m-Q8_0.gguf": old}
    reports = []
    with Engine(
        "owner/m", revision="v1", progress=lambda *report: reports.append(report), device="reference"
    ) as engine:
        assert engine.metadata["general.architecture"] == "qwen3"
    assert reports[-1] == ("Downloading m-Q8_0.gguf", len(old), len(old))


@pytest.mark.parametrize("options", [{"revision": "v1"}, {"progress": True}], ids=str)
def test_a_revision_of_a_file_and_a_progress_that_is_no_function_are_refused(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Engine(MODEL, **options)
