import logging

import numpy as np
import pytest

from ovenbird import InputError
from ovenbird import graph as g
from ovenbird.backends.batch import Batch, Span
from ovenbird.backends.cache import CacheLayout
from ovenbird.backends.compose.split import Placement, SplitProgram, cut
from ovenbird.backends.program import Limits
from ovenbird.backends.reference.program import ReferenceProgram
from tests.backends.openvino.programs import CONTEXT, feed, graph_of, program_of
from tests.support import expected_logits

LIMITS = Limits(64, 4, CONTEXT)


def everything(node):
    return True


def split_on_reference(graph, placement):
    layout = CacheLayout.plan(graph.slots, context=CONTEXT, chunk=LIMITS.tokens, memory=1 << 24)
    backends = [(name, lambda part, own: ReferenceProgram(part, own, LIMITS)) for name in ("host", "device")]
    return SplitProgram(graph, placement, backends, layout, LIMITS)


@pytest.mark.parametrize(
    ("layers", "expected"),
    [(0, {0: {None, 0, 1}}), (1, {0: {None, 0}, 1: {1}, 2: {None}}), (2, {1: {None, 0, 1}}), (99, {1: {None, 0, 1}})],
)
def test_the_last_layers_are_offloaded(layers, expected):
    stages = Placement(everything, layers).stages(graph_of("llama"))
    assert {stage: {node.layer for node in stages if stages[node] == stage} for stage in stages.values()} == expected


def test_branches_that_the_device_lacks_share_one_turn_on_the_host():
    x = g.scale(g.input("x", (4,)), 2)
    graph = g.Graph({"y": g.add(g.unary("tanh", x), g.scale(g.unary("tanh", g.scale(x, 3)), 4))})
    fragments = cut(graph, Placement(lambda node: node.op.name != "tanh").stages(graph))
    names = [[node.op.name for node in part.nodes if node.inputs] for part in fragments.values()]
    assert names == [["scale", "scale"], ["tanh", "tanh"], ["scale", "add"]]


@pytest.mark.parametrize(
    ("model", "placement"),
    [
        ("gemma4", Placement(everything, 1)),  # its last layer shares the keys and values of one on the host
        ("qwen35moe", Placement(lambda node: node.op.name not in ("mul_mat_id", "gated_delta_net"))),
    ],
)
def test_a_split_changes_no_bit_and_has_one_cache(model, placement):
    tokens, _ = expected_logits(model)
    whole = program_of(graph_of(model), device="reference", chunk_size=LIMITS.tokens)
    split = split_on_reference(graph_of(model), placement)
    assert (feed(split, tokens[:40]) == feed(whole, tokens[:40])).all()
    for group in range(2):
        arrays, expected = (program.cache.read(group, [1, 2], 0, 32) for program in (split, whole))
        assert list(arrays) == list(expected) and all((arrays[name] == expected[name]).all() for name in arrays)
        split.cache.write(group, [5], 0, arrays)
        split.cache.copy(group, 2, 6)
    split.recompile(g.Graph({"logits": g.scale(graph_of(model).outputs["logits"], 2)}))
    tables = [[5] if group.recurrent else [5, 6, 7] for group in split.cache.layout.groups]
    assert (feed(split, tokens[40:], 40, tables) == 2 * feed(whole, tokens[40:], 40)).all()


def test_held_inputs_and_outputs_that_are_leaves_or_share_an_inputs_key():
    held, x = g.input("held", (2,), held=True), g.input("x", (2,))
    doubled = g.scale(x, 2)
    graph = g.Graph({"x": doubled, "y": g.add(g.add(g.unary("relu", doubled), held), x), "same": x})
    split = split_on_reference(graph, Placement(lambda node: node.op.name != "relu"))
    split.run(Batch(), {"held": np.float32([10, 20]), "x": np.float32([0, 0])})
    results = split.run(Batch(), {"x": np.float32([-1, 1])})
    assert {key: array.tolist() for key, array in results.items()} == {"x": [-2, 2], "y": [9, 23], "same": [-1, 1]}


def test_a_bad_batch_is_refused_before_any_fragment_runs():
    split = split_on_reference(graph_of("qwen35"), Placement(everything, 1))
    with pytest.raises(InputError, match="page table"):
        split.run(Batch([Span([1], 0, [[1 << 30], [1]])]))
    assert not any(state.any() for state in split.cache.read(1, [1], 0, 1).values())


def test_the_log_says_what_runs_where(caplog):
    with caplog.at_level(logging.INFO, "ovenbird.backends.compose.split"):
        program_of(graph_of("llama"), offload_layers=1)
    first, second, third = (record.message for record in caplog.records if record.name.endswith("split"))
    assert first.startswith("cpu runs") and "layers 0 to 0" in first and third.startswith("cpu runs")
    assert second.startswith("openvino:CPU runs") and "layers 1 to 1" in second and "attention" in second
