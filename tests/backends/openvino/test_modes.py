import io
import logging
from contextlib import closing

import numpy as np
import pytest

from ovenbird import ContextOverflowError, Engine, InputError
from ovenbird.backends import compile_graph
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.openvino.devices import PLUGINS
from ovenbird.backends.openvino.static import StaticMode
from ovenbird.backends.openvino.translate import translate
from ovenbird.backends.openvino.weights import Weights
from ovenbird.backends.program import Limits
from ovenbird.base.disk_cache import DiskCache
from ovenbird.base.options import MODES, Options
from tests.backends.openvino.programs import CONTEXT, feed, graph_of, kernels, model_path, plugin_models, program_of
from tests.support import MODELS, expected_logits, fixture_path, relative_error

CHUNK = 24
# Between them: full, windowed, soft-capped and shared attention, sinks, experts, and the three recurrent ops.
USUAL = {
    "dynamic": ("llama", "gemma2", "gemma4", "mamba2", "qwen35moe", "gpt-oss"),
    "static": ("gemma2", "mixtral"),
    "stateful": ("gemma2", "gemma4", "mamba2"),
    "split": ("gemma4",),
}
MATRIX = [
    pytest.param(model, mode, marks=() if model in usual else pytest.mark.peers)
    for mode, usual in USUAL.items()
    for model in MODELS
]


@pytest.mark.parametrize(("model", "mode"), MATRIX)
def test_prompts_shorter_than_equal_to_and_longer_than_a_chunk_then_decode(model, mode):
    tokens, expected = expected_logits(model)
    options = {"offload_layers": 1} if mode == "split" else {"mode": mode}
    with closing(program_of(graph_of(model), chunk_size=CHUNK, **options)) as program:
        for length in (CHUNK - 5, CHUNK, len(tokens) - 3):
            parts = [feed(program, tokens[:length])]
            parts += [feed(program, tokens[at : at + 1], at) for at in range(length, length + 3)]
            assert relative_error(np.concatenate(parts), expected[: length + 3]) < 0.005


@pytest.mark.parametrize("model", ["gemma3", "gemma2", "qwen35"])
def test_a_batch_of_several_sequences_some_wanting_no_output(model):
    tokens, expected = expected_logits(model)
    with closing(program_of(graph_of(model))) as program:
        groups = program.cache.layout.groups
        a, b, c = ([pages[:1] if group.recurrent else pages for group in groups] for pages in ([7, 2, 5], [3], [6, 1]))
        nothing = program.run(Batch([Span(tokens[:9], 0, a, 0), Span(tokens[:40], 0, c, 0)]))["logits"]
        assert nothing.shape == (0, expected.shape[1])
        batch = Batch([Span(tokens[9:], 9, a, 12), Span(tokens[:5], 0, b, 0), Span(tokens[40:41], 40, c, 1)])
        wanted = np.concatenate([expected[-12:], expected[40:41]])
        assert relative_error(program.run(batch)["logits"], wanted) < 0.002


@pytest.mark.parametrize("model", ["gemma2", "mixtral", "qwen35"])
def test_the_static_models_have_no_dynamic_dimension(model):
    graph = graph_of(model)
    weights, forms = (
        Weights(graph, DiskCache(Options().cache_folder), keep=False),
        StaticMode.forms(graph, Limits(CHUNK, 1, CONTEXT), PLUGINS["NPU"]),
    )
    models = [translate(graph, form, PLUGINS["CPU"], weights) for form in forms]
    assert [list(model.input("tokens").shape) for model in models] == [[CHUNK], [1]]
    shapes = [output.get_partial_shape() for model in models for op in model.get_ops() for output in op.outputs()]
    assert all(shape.is_static for shape in shapes)


def test_padding_touches_neither_keys_and_values_nor_states():
    tokens, _ = expected_logits("qwen35")
    programs = [program_of(graph_of("qwen35"), mode="static", chunk_size=CHUNK)]
    programs.append(program_of(graph_of("qwen35"), device="reference"))
    for program in programs:
        feed(program, tokens[:5])
    for group in range(2):
        ours, theirs = (program.cache.read(group, [1], 0, 5) for program in programs)
        assert all(relative_error(ours[name].astype(float), theirs[name].astype(float)) < 0.002 for name in theirs)
    assert not any(rows.any() for rows in programs[0]._model.read(0, 5, CONTEXT).values())


@pytest.mark.parametrize(("mode", "kernel"), [("dynamic", "PagedAttention"), ("stateful", "ScaledDotProductAttention")])
def test_attention_is_one_fused_kernel(mode, kernel):
    kinds = [kind for kind, _ in kernels(program_of(graph_of("llama"), mode=mode))]
    assert kinds.count(kernel) == len(graph_of("llama").slots) and "Softmax" not in kinds


def test_the_static_context_is_capped_unless_it_is_asked_for(caplog):
    options = {"device": "openvino", "mode": "static", "chunk_size": 1, "threads": 1}
    with caplog.at_level(logging.WARNING):
        assert compile_graph(graph_of("llama"), Options(**options), 5000).limits.context == 4096
    assert "context_length" in caplog.text
    program = compile_graph(graph_of("llama"), Options(context_length=5000, **options), 5000)
    assert program.limits.context == plugin_models(program)[0].input("past.blk.0.attn.keys").shape[0] == 5000


@pytest.mark.parametrize("page", [-1, 1 << 30])
def test_a_page_outside_the_pool_never_reaches_the_plugin(page):
    program = program_of(graph_of("llama"))
    with pytest.raises(InputError, match="page table"):
        program.run(Batch([Span([1], 0, [[page]])]))


def life_of_sessions(engine, prompt):
    """Turns, a clone, a rewind, and a save that is loaded again."""
    settings = {"temperature": 0, "ignore_eos": True, "max_tokens": 4, "logprobs": 0}
    first, other = engine.session(**settings), engine.session(**settings)
    first.add_query_chunk(prompt[:45])
    other.add_query_chunk(prompt[50:])
    replies = [first.predict(), other.predict(), first.predict()]
    clone = first.clone()
    clone.add_query_chunk(prompt[:3])
    replies += [clone.predict(), first.predict()]
    first.rewind(47)
    first.add_query_chunk(prompt[9:12])
    replies.append(first.predict())
    file = io.BytesIO()
    first.save(file)
    first.close()
    replies.append(other.predict())
    replies += [engine.load_session(io.BytesIO(file.getvalue())).predict(), clone.predict()]
    return [r.tokens for r in replies], [entry.logprob for r in replies for entry in r.logprobs]


@pytest.mark.parametrize("model", [pytest.param("gemma3", marks=pytest.mark.peers), "lfm2"])
@pytest.mark.parametrize(
    "options", [*({"mode": mode} for mode in MODES), {"mode": "stateful", "offload_layers": 1}], ids=str
)
def test_sessions_take_turns_clone_rewind_and_save(model, options):
    prompt, _ = expected_logits(model)
    shared = {"context_length": CONTEXT, "chunk_size": CHUNK, "threads": 1}
    with Engine(model_path(model), device="reference", **shared) as engine:
        expected_tokens, expected_logprobs = life_of_sessions(engine, prompt)
    with Engine(model_path(model), device="openvino", **shared, **options) as engine:
        tokens, logprobs = life_of_sessions(engine, prompt)
    assert tokens == expected_tokens
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=0.01)


@pytest.mark.parametrize("mode", MODES)
def test_prompts_at_the_edge_of_the_context(mode):
    tokens, expected = expected_logits("llama")
    with Engine(model_path("llama"), device="openvino", mode=mode, context_length=64, threads=1) as engine:
        session = engine.session(temperature=0, ignore_eos=True)
        with pytest.raises(ContextOverflowError, match=r"65.*64|64.*65"):
            session.add_query_chunk(tokens[:65])
            session.predict()
        session.rewind(0)
        session.add_query_chunk(tokens[:63])
        reply = session.predict()
        assert (list(reply.tokens), reply.finish_reason) == ([expected[62].argmax()], "length")
        assert relative_error(engine.logits(tokens[:64]), expected[:64]) < 0.002


@pytest.mark.parametrize("options", [*({"mode": mode} for mode in MODES), {"offload_layers": 1}], ids=str)
def test_an_adapter_and_profiling_keep_the_cache(options):
    tokens, expected = expected_logits("llama")
    adapted = np.load(fixture_path("lora/expected.npz"))
    with Engine(model_path("llama"), device="openvino", chunk_size=CHUNK, threads=1, **options) as engine:
        session = engine.session(temperature=0, logprobs=0, max_tokens=1)

        def check_after(length):
            session.rewind(min(len(session.tokens), length - 1))
            session.add_query_chunk(tokens[len(session.tokens) : length])
            reply, row = session.predict(), expected[length - 1]
            assert reply.logprobs[0].logprob == pytest.approx(-np.log(np.exp(row - row.max()).sum()), abs=0.005)
            session.rewind(length)
            return reply.usage.cached_tokens

        check_after(30)
        engine.profile(True)
        assert check_after(40) == 30
        seconds = engine.profile(False)
        assert seconds["mul_mat"] > 0
        logits = engine.logits(adapted["tokens"].tolist(), lora=fixture_path("lora/adapter.gguf"))
        assert relative_error(logits, adapted["logits"]) < 0.002
        assert check_after(50) == 40
