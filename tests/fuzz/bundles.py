"""`.litertlm`, `.task` and weights-only `.bin` files, with edits everywhere but in the weights."""

from contextlib import suppress

from ovenbird import OvenbirdError
from ovenbird.base.options import Options
from ovenbird.loading.bundle import describe_bundle
from ovenbird.loading.model import load_model
from tests.formats.litert.test_bundle import _fuzzed_files
from tests.fuzz.running import use_model, written


def run(choices, folder, device):
    content, places = choices.pick(_fuzzed_files())
    for _ in choices.times(3):
        content = choices.patched(content, places)
    path = written(folder / "bundle", content)
    with suppress(OvenbirdError):
        assert describe_bundle(path)["file_bytes"] == len(content)
    vocabulary = load_model(path, Options(cache_dir=folder)).vocabulary
    assert isinstance(vocabulary.decode(vocabulary.encode("We planted é")), str)
    yield "loaded"  # one with its own graph goes no further on the reference device
    yield from use_model(path, device=device, cache_dir=folder)
