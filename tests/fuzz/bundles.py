"""`.litertlm`, `.task` and weights-only `.bin` files, with edits to their settings or to any byte but the weights."""

from contextlib import suppress
from functools import cache

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ovenbird import OvenbirdError
from ovenbird.base.options import Options
from ovenbird.litert.formats.messages import message_class
from ovenbird.litert.model import describe
from ovenbird.loading.readers import load_model
from ovenbird.loading.sources import locate
from tests.fuzz.choices import EDGES, FLOATS
from tests.fuzz.running import use_model, written
from tests.litert.backend.toy import Toy
from tests.litert.formats import writers
from tests.litert.formats.writers import fixture_member, gemma_bin, proto, task
from tests.support import fixture_path

TEXTS = ("", "a", "We planted", "<s>", "</s>", "<unk>", "\0", "🦙", "{{", "{{ messages }}", "'\\")


@cache
def _int4(name):
    return writers.gemma_tensors(name, 4)[0]


@cache
def _seeds():
    """Each file, and the places of its bytes that are not zero and are not weights."""
    toy = Toy(prefills=(4,), embedders=True)
    graph = writers.pack(schema.ModelT.InitFromPackedBuf(fixture_member("TF_LITE_PREFILL_DECODE"), 0))
    files = [
        (toy.bundle(), [(0, 16500), (32768, 36000), (49152, 56000)]),
        (fixture_path("litert/llama-int4b32.litertlm").read_bytes(), [(0, 52000), (65536, 68000)]),
        (task(TF_LITE_PREFILL_DECODE=graph), [(0, 2000), (-4000, None)]),
        (gemma_bin("gemma2", _int4("gemma2")), [(0, 1 << 16), (-3700, None)]),
    ]
    for index, (content, parts) in enumerate(files):
        places = np.concatenate([np.arange(len(content))[start:stop] for start, stop in parts])
        files[index] = content, places[np.frombuffer(content, np.uint8)[places] > 0]
    return files


def _set_any_field(choices, message):
    field = choices.pick(message.DESCRIPTOR.fields)
    held = getattr(message, field.name)
    if field.message_type:
        _set_any_field(choices, held.add() if hasattr(held, "add") else held)
        return
    value = choices.pick({field.TYPE_STRING: TEXTS, field.TYPE_FLOAT: FLOATS}.get(field.type, (-1, *EDGES[:-1])))
    if hasattr(held, "append"):
        held.append(value)
    else:
        setattr(message, field.name, value)


def _message(choices, name):
    message = message_class(name)()
    for _ in choices.times(3):
        _set_any_field(choices, message)
    return message.SerializeToString()


def _bundle(choices):
    """Protobuf merges messages that follow one another, so a few fields can be added to a whole one."""
    match choices.below(8):
        case 0:
            return task(METADATA=_message(choices, choices.pick(("LlmMetadata", "LlmParameters"))))
        case 1 | 2:
            name = choices.pick(("gemma", "gemma2", "gemma3"))
            part = choices.pick(("Transformer", "LlmParameters"))
            added = _message(choices, part)
            return gemma_bin(name, _int4(name), added=proto((1, added)) if part == "Transformer" else added)
    content, places = choices.pick(_seeds())
    for _ in choices.times(2):
        content = choices.patched(content, places)
    return content


def run(choices, folder, device):
    path = written(folder / "bundle", content := _bundle(choices))
    with suppress(OvenbirdError):
        assert describe(locate(path), Options())["file_bytes"] == len(content)
    vocabulary = load_model(path, Options(cache_dir=folder)).vocabulary
    assert isinstance(vocabulary.decode(vocabulary.encode("We planted é")), str)
    yield "loaded"  # one with its own graph goes no further on the reference device
    yield from use_model(path, device=device, cache_dir=folder)
