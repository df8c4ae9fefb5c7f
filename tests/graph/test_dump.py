import numpy as np

from ovenbird import graph as g


def small_graph(name):
    x = g.input("x", (g.Axis.TOKENS, 32))
    with g.in_layer(3):
        y = g.rms_norm(g.mul_mat(g.constant(np.ones((2, 32)), "q4_0", name), x), 1e-6)
    return g.Graph({"y": g.unary("silu", y)})


def test_text():
    assert g.to_text(small_graph("up")).splitlines() == [
        "%0 = weight(Q4_0): float32[2, 32]  # up, layer 3",
        "%1 = input(key='x', held=False): float32[tokens, 32]  # x",
        "%2 = mul_mat(%0, %1): float32[tokens, 2]  # layer 3",
        "%3 = rms_norm(%2, epsilon=1e-06): float32[tokens, 2]  # layer 3",
        "%4 = silu(%3): float32[tokens, 2]",
        "output 'y' = %4",
    ]


def test_dot_has_every_edge_and_a_cluster_for_each_layer():
    lines = [line.strip() for line in g.to_dot(small_graph("up")).splitlines()]
    assert [line for line in lines if "->" in line] == [
        f'"%{a}" -> "%{b}";' for a, b in [(0, 2), (1, 2), (2, 3), (3, 4)]
    ]
    cluster = lines[lines.index("subgraph cluster_3 {") + 2 : lines.index("}")]
    assert [line[:4] for line in cluster] == ['"%0"', '"%2"', '"%3"']


def test_a_name_stays_text():
    hostile, plain = small_graph('a"];\n\x1b[2J\\'), small_graph("a")
    for dump in (g.to_text, g.to_dot):
        assert dump(hostile).count("\n") == dump(plain).count("\n") and "\x1b" not in dump(hostile)
    assert 'a\\"];' in g.to_dot(hostile)
