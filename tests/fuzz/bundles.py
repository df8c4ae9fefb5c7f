"""`.litertlm`, `.task` and weights-only `.bin` files, with edits everywhere but in the weights."""

from contextlib import suppress
from functools import cache

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ovenbird import OvenbirdError
from ovenbird.base.options import Options
from ovenbird.loading.bundle import describe_bundle
from ovenbird.loading.model import load_model
from tests.backends.litert.toy import Toy
from tests.formats.litert import writers
from tests.formats.litert.writers import fixture_member, gemma_bin, task
from tests.fuzz.running import use_model, written
from tests.support import fixture_path


@cache
def _seeds():
    """Each file, and the places of its bytes that are not zero and are not weights."""
    toy = Toy(prefills=(4,), embedders=True)
    graph = writers.pack(schema.ModelT.InitFromPackedBuf(fixture_member("TF_LITE_PREFILL_DECODE"), 0))
    files = [
        (toy.bundle(), [(0, 16500), (32768, 36000), (49152, 56000)]),
        (fixture_path("litert/llama-int4b32.litertlm").read_bytes(), [(0, 52000), (65536, 68000)]),
        (task(TF_LITE_PREFILL_DECODE=graph), [(0, 2000), (-4000, None)]),
        (gemma_bin("gemma2", writers.gemma_tensors("gemma2", 4)[0]), [(0, 1 << 16), (-3700, None)]),
    ]
    for index, (content, parts) in enumerate(files):
        places = np.concatenate([np.arange(len(content))[start:stop] for start, stop in parts])
        files[index] = content, places[np.frombuffer(content, np.uint8)[places] > 0]
    return files


def run(choices, folder, device):
    content, places = choices.pick(_seeds())
    for _ in choices.times(3):
        content = choices.patched(content, places)
    path = written(folder / "bundle", content)
    with suppress(OvenbirdError):
        assert describe_bundle(path)["file_bytes"] == len(content)
    vocabulary = load_model(path, Options(cache_dir=folder)).vocabulary
    assert isinstance(vocabulary.decode(vocabulary.encode("We planted é")), str)
    yield "loaded"  # one with its own graph goes no further on the reference device
    yield from use_model(path, device=device, cache_dir=folder)
