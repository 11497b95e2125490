import pytest

from partitioner import partition
from tests.support.judge import split
from tests.support.models import TWO_LAYERS, build, snapshot

SKIPPING = (
    "early = MatMul(x, w1)  c0 = Tanh(early)  c1 = MatMul(c0, w2)  c2 = Sigmoid(c1)  y = Mul(c2, early)"
)


def test_only_the_cut_crosses_a_plain_chain():
    first, last = split(build(TWO_LAYERS), ["cut"])
    assert (set(first.outputs), set(last.inputs)) == ({"cut"}, {"cut"})
    assert (first.weights, last.weights) == ({"w1"}, {"w2"})


def test_a_skip_connection_crosses_and_is_not_recomputed():
    first, last = split(
        build("skip = MatMul(x, w1)  cut = Tanh(skip)  b = MatMul(cut, w2)  y = Sum(b, skip, x)"), ["cut"]
    )
    assert set(first.outputs) == {"cut", "skip"}
    assert set(last.inputs) == {"cut", "skip", "x"}
    assert last.ops == ["MatMul", "Sum"]


def test_a_long_skip_passes_by_the_parts_that_do_not_use_it():
    parts = split(build(SKIPPING), ["c0", "c1", "c2"])
    assert ["early" in part.inputs for part in parts] == [False, False, False, True]


def test_cuts_may_come_in_any_order():
    partition(build(SKIPPING), "sorted", cuts=["c0", "c1", "c2"])
    partition(build(SKIPPING), "shuffled", cuts=["c2", "c0", "c1"])
    assert snapshot("sorted") == snapshot("shuffled")


def test_interleaved_towers_are_pulled_apart():
    body = "l = MatMul(x, w1)  r = MatMul(z, w2)  right = Tanh(r)  left = Tanh(l)  y = Sub(left, right)"
    parts = split(build(body, "(float[2,4] x, float[2,4] z) => (float[2,4] y)"), ["left", "right"])
    assert [set(part.inputs) for part in parts] == [{"x"}, {"z"}, {"left", "right"}]


def test_a_list_of_names_is_one_boundary():
    first, _ = split(build("l = Sin(x)  r = Cos(x)  y = Sub(l, r)"), [["l", "r"]])
    assert first.ops == ["Sin", "Cos"]


def test_a_node_with_several_outputs_stays_whole():
    body = (
        "wide = MatMul(x, w1)  cut, sibling, spare = Split<axis=1, "
        "num_outputs=3>(wide)  b = Tanh(cut)  y = Mul(b, sibling)"
    )
    first, _ = split(build(body, w1=(4, 12)), ["cut"])
    assert set(first.outputs) == {"cut", "sibling"}


def test_dead_nodes_and_their_weights_are_dropped():
    parts = split(build(f"{TWO_LAYERS}  dead = MatMul(a, w3)  deader = Exp(dead)", orphan=(4, 4)), ["cut"])
    assert [part.weights for part in parts] == [{"w1"}, {"w2"}]


def test_a_cut_at_a_dead_tensor_keeps_it():
    first, _ = split(build(f"{TWO_LAYERS}  dead = Exp(a)"), ["dead"])
    assert set(first.outputs) == {"a", "dead"}


def test_unsorted_nodes_come_out_sorted():
    parts = split(build("y = Add(b, a)  b = MatMul(cut, w2)  cut = Tanh(a)  a = MatMul(x, w1)"), ["cut"])
    assert [part.ops for part in parts] == [["MatMul", "Tanh"], ["MatMul", "Add"]]


@pytest.mark.slow
def test_a_chain_of_five_thousand_nodes_needs_no_recursion():
    links = " ".join(f"t{i + 1} = {'Add' if i % 2 else 'Mul'}(t{i}, step)" for i in range(4998))
    parts = split(build(f"t0 = Sin(x) {links} y = Add(t4998, x)", step=0.999), ["t2499"])
    assert [len(part.ops) for part in parts] == [2500, 2500]


@pytest.mark.parametrize(("name", "ops"), [("Tanh_cut", ["MatMul", "Tanh"]), ("a", ["MatMul"])])
def test_a_name_is_a_tensor_or_else_a_node(name, ops):
    model = build(TWO_LAYERS)
    model.graph.node[2].name = "a"
    assert split(model, [name])[0].ops == ops
