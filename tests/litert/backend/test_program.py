import io
import json
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ovenbird import Engine, InputError, ModelError
from ovenbird.backends.batch import Batch, Span
from ovenbird.base.options import Options
from ovenbird.formats.open_file import OpenFile
from ovenbird.litert.backend.decoder import Decoder
from ovenbird.litert.backend.program import compile_decoder
from ovenbird.litert.backend.stages import plan
from ovenbird.litert.formats.bundle import read_bundle
from tests.litert.backend.toy import Toy
from tests.litert.formats import writers
from tests.litert.formats.writers import proto
from tests.support import expected_logits, fixture_path, relative_error

EXPECTED = json.loads(fixture_path("litert/expected.json").read_text("utf-8"))["files"]
TOKENS = np.random.default_rng(1).integers(0, 288, 128).tolist()
PAGES, OTHER_PAGES = [1, 2, 3, 4], [5, 6, 7, 8]


def program_of(path):
    decoder = Decoder.of(read_bundle(OpenFile(path)).model)
    return closing(compile_decoder(decoder, Options(threads=1, chunk_size=128)))


def logits(program, tokens, start=0, outputs=1, pages=PAGES):
    return program.run(Batch([Span(tokens, start, [pages], outputs)]))["logits"]


@pytest.mark.parametrize("name", EXPECTED)
def test_greedy_ids_are_litert_lms(name):
    with program_of(fixture_path(f"litert/{name}")) as program:
        for case in EXPECTED[name]["cases"]:
            ids, done = list(case["prompt_ids"]), 0
            for _ in case["greedy_ids"]:
                token, done = int(logits(program, ids[done:], done).argmax()), len(ids)
                ids.append(token)
            assert ids == case["prompt_ids"] + case["greedy_ids"]


@pytest.mark.parametrize("name", [name for name in EXPECTED if "f32" in name])
def test_float_graphs_match_transformers(name):
    tokens, expected = expected_logits(name.partition("-")[0])
    with program_of(fixture_path(f"litert/{name}")) as program:
        assert relative_error(logits(program, tokens, outputs=len(tokens)), expected) < 2e-5
        assert relative_error(logits(program, tokens, outputs=3), expected[-3:]) < 2e-5


@pytest.mark.parametrize("first", [0, 1, 5, 113, 120])
def test_a_prompt_may_end_at_the_last_row(first):
    with program_of(fixture_path("litert/llama-f32.task")) as program:
        one_by_one = logits(program, TOKENS, outputs=128)[-1:]
        if first:
            logits(program, TOKENS[:first], outputs=0)
        assert relative_error(logits(program, TOKENS[first:], first), one_by_one) < 2e-5


_TIME_FIRST = ((0, 1, 2, 3),) * 2
_OLD_NAMES = ("token_ids", "positions", "attn_mask", "k_cache_{}", "v_cache_{}")
FORMS = {
    "transposed": Toy(),
    "time first, boolean mask, older names": Toy(orders=_TIME_FIRST, mask="bool", names=_OLD_NAMES),
    "no mask, no prefill": Toy(orders=_TIME_FIRST, mask=None, prefills=()),
    "embedders": Toy(embedders=True),
}


def check_against_numpy(program, toy):
    """Two sequences take turns, so rows pass through the pages. The first ends at the last row."""
    one, other = TOKENS[: toy.capacity], TOKENS[::-1][: toy.capacity]
    for start, stop in [(0, 22), (22, 23), (23, toy.capacity)]:
        for tokens, pages in [(one, PAGES), (other, OTHER_PAGES)]:
            expected = toy.logits(tokens[:stop])[-1:]
            assert relative_error(logits(program, tokens[start:stop], start, pages=pages), expected) < 1e-4


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_graph(form, tmp_path):
    with program_of(writers.saved(tmp_path, FORMS[form].bundle())) as program:
        check_against_numpy(program, FORMS[form])


def test_an_int8_cache_with_a_placeholder_length_passes_through_pages_and_files(tmp_path):
    """Its graph makes its own mask from a constant with every position, which must be shortened too."""
    toy = Toy(cache_type="int8", capacity=32_003, mask=None)
    with Engine(writers.saved(tmp_path, toy.bundle()), threads=1) as engine:
        assert engine.context_length == 4096
        assert relative_error(engine.logits(TOKENS[:50]), toy.logits(TOKENS[:50])) < 1e-4
        session = engine.session(seed=1, max_tokens=10, ignore_eos=True, logprobs=0)
        session.add_query_chunk(TOKENS[:50])
        session.predict()
        session.save(file := io.BytesIO())
        unbroken = session.predict()
        engine.logits(TOKENS[::-1])
        resumed = engine.load_session(io.BytesIO(file.getvalue())).predict()
    assert (resumed.logprobs, resumed.usage.cached_tokens) == (unbroken.logprobs, 59)


def test_the_file_may_name_the_axis_of_positions(tmp_path):
    toy = Toy(orders=((0, 2, 3, 1), (0, 2, 1, 3)))
    axes = [(f"kv_cache_{kind}_{layer}", axis) for layer in (0, 1) for kind, axis in (("k", 3), ("v", 2))]
    executor = proto((1, proto(*((2, proto((3, name), (7, axis))) for name, axis in axes))))
    with program_of(writers.saved(tmp_path, toy.bundle((writers.EXECUTOR, executor)))) as program:
        check_against_numpy(program, toy)


def test_every_prefill_length_is_used(tmp_path):
    with program_of(writers.saved(tmp_path, Toy().bundle())) as program:
        logits(program, TOKENS[:21])
        assert program.profile(False).keys() == {"prefill_16", "prefill_4", "decode"}


def test_rows_come_back_from_their_pages_bit_for_bit():
    with program_of(fixture_path("litert/llama-f32.task")) as program:
        logits(program, TOKENS[:40])
        unbroken = logits(program, TOKENS[40:41], 40)
        program.cache.write(0, OTHER_PAGES, 0, program.cache.read(0, PAGES, 0, 40))
        logits(program, TOKENS[50:], pages=PAGES)
        assert np.array_equal(logits(program, TOKENS[40:41], 40, pages=OTHER_PAGES), unbroken)


def test_a_bad_batch_never_reaches_litert():
    with program_of(fixture_path("litert/llama-f32.task")) as program:
        for tokens, start, message in [([288], 0, "0 to 287"), ([-1], 0, "0 to 287"), ([1, 2], 127, "do not fit")]:
            with pytest.raises(InputError, match=message):
                logits(program, tokens, start)
        with pytest.raises(ModelError, match="only logits"):
            program.run(Batch([Span([1], 0, [PAGES])]), outputs=["hidden"])


@pytest.mark.parametrize(
    ("count", "room", "calls"),
    [(127, 999, [128]), (130, 999, [128, 1, 1]), (140, 999, [128, 32]), (60, 999, [32, 32]), (34, 35, [32, 1, 1])],
)
def test_plans_avoid_both_padding_and_small_calls(count, room, calls):
    assert plan(count, room, [1, 32, 128]) == calls


@given(st.integers(0, 600), st.integers(0, 200), st.sets(st.integers(2, 512), max_size=5))
def test_a_plan_covers_the_tokens_and_stays_in_the_cache(count, spare, lengths):
    calls = plan(count, count + spare, [1, *sorted(lengths)])
    assert count <= sum(calls) <= count + spare
    assert not calls or sum(calls[:-1]) < count
