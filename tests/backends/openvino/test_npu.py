"""The real NPU plugin cuts the model up and checks its properties, but computes on the CPU."""

import io
from dataclasses import replace

import numpy as np
import pytest

from tests.backends.openvino.programs import process_limited_to
from tests.engines import KINDS, prompt, started, tiny_engine
from tests.models.running import compiled, edited, outputs_of, tiny
from tests.support import MODELS, expected_logits, relative_error

REHEARSAL = {"device": "openvino:NPU", "device_properties": {"NPUW_DEVICES": "CPU"}, "context_length": 128}
# The plugin gives the CPU no properties, so a processor that has bfloat16 computes in it. Others are within 0.002.
TOLERANCE = 0.05
SLOW = ("inkling2-loop",)  # it is cut into dozens of parts, and takes a minute to compile


def worst_error(kind):
    """Of a prefill and three decode steps."""
    tokens, expected = expected_logits(kind)
    with compiled(tiny(kind), chunk_size=32, **REHEARSAL) as run:
        logits = [run(tokens[:30], rows=1), *(run([tokens[position]], position) for position in range(30, 33))]
    return np.max([relative_error(row, expected[[position]]) for position, row in enumerate(logits, 29)])


@pytest.fixture(scope="module")
def without_bfloat16():
    """A process held to float32. In bfloat16 a token may get another expert, and then no tolerance holds."""
    with process_limited_to("AVX2") as pool:
        yield pool


@pytest.mark.parametrize("kind", [pytest.param(k, marks=[pytest.mark.peers] * (k in SLOW)) for k in MODELS])
def test_prefill_and_decode_match_transformers(kind, without_bfloat16):
    assert without_bfloat16.submit(worst_error, kind).result() < 0.003


def test_logits_of_a_whole_chunk_match_transformers():
    tokens, expected = expected_logits("llama")
    with tiny_engine(chunk_size=32, **REHEARSAL) as engine:
        assert relative_error(engine.logits(tokens[:33]), expected[:33]) < TOLERANCE


@pytest.mark.parametrize("kind", KINDS)
def test_clones_rewinds_and_saved_sessions_give_the_same_reply(kind):
    with tiny_engine(kind, chunk_size=32, **REHEARSAL) as engine:
        session = started(engine, prompt(40), temperature=0, max_tokens=4)
        session.predict()
        clone = session.clone()
        session.save(file := io.BytesIO())
        expected = session.predict().tokens
        session.rewind(44)
        others = clone, engine.load_session(io.BytesIO(file.getvalue())), session
        assert [other.predict().tokens for other in others] == [expected] * 3


def test_weights_at_an_address_that_other_weights_had_are_read_afresh():
    file, tokens = tiny("llama"), expected_logits("llama")[0][:1]
    memory = {name: tensor.data.copy() for name, tensor in file.tensors.items()}

    def in_that_memory():
        return edited(file, tensors={n: replace(t, stored=memory[n], identity=None) for n, t in file.tensors.items()})

    with compiled(in_that_memory(), **REHEARSAL):
        memory["blk.0.ffn_down.weight"][:] = 0
        second = in_that_memory()
        assert relative_error(outputs_of(second, tokens, **REHEARSAL), outputs_of(second, tokens)) < TOLERANCE
