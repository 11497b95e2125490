import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

from partitioner import SeamError
from tests.support.judge import assert_merges_again, float_feeds, part_files, split
from tests.support.random_graphs import graphs
from tests.support.typing_checks import assert_types_hold

pytestmark = pytest.mark.slow


def needed_for(model, tensors):
    """Name the nodes that make the tensors, and all before them."""
    wanted, nodes = set(tensors), set()
    for node in reversed(model.graph.node):
        if wanted.intersection(node.output):
            nodes.add(node.name)
            inner = (each for item in node.attribute for each in item.g.node)
            wanted.update(name for each in (node, *inner) for name in each.input)
    return nodes


def leaves_a_part_empty(model, cuts):
    """Tell whether the other cuts hold all of one cut's nodes, or all cuts hold all that the outputs need."""
    held = [needed_for(model, cut) for cut in cuts]
    is_covered = any(own <= set().union(*held[:at], *held[at + 1 :]) for at, own in enumerate(held))
    return is_covered or needed_for(model, [value.name for value in model.graph.output]) <= set().union(*held)


@given(graphs(awkward=True), st.data())
def test_any_cuts_of_any_graph_give_a_chain_that_equals_the_source(model, data):
    made = [name for node in model.graph.node for name in node.output]
    names = st.lists(st.sampled_from(made), min_size=1, max_size=2)
    cuts = data.draw(st.lists(names, min_size=1, max_size=3))
    try:
        split(model, cuts)
    except SeamError as error:
        if not (error.cause.startswith("the cut at") and leaves_a_part_empty(model, cuts)):
            raise
        reject()  # so that refusals do not use up the examples
    assert_merges_again(float_feeds(model))


@given(graphs(awkward=True))
def test_every_tensor_of_any_graph_is_declared_as_it_runs(model):
    assert all(spec.is_static for spec in assert_types_hold(model, float_feeds(model)).values())


@settings(max_examples=60)
@given(
    graphs(awkward=True),
    st.sets(st.sampled_from(["Sin", "Add", "MatMul", "Transpose", "Split", "If", "Neg"]), min_size=1),
)
def test_any_device_split_equals_the_source_and_respects_the_device(model, ops):
    for part, file in zip(split(model, ops={"npu": sorted(ops)}), part_files("parts"), strict=True):
        assert "npu" not in file.name or set(part.ops) <= ops


@settings(max_examples=60)
@given(graphs(most=20, awkward=True), st.integers(700, 1500))
def test_any_size_cap_holds_on_disk(model, cap):
    split(model, max_size=cap)
    assert max(file.stat().st_size for file in part_files("parts")) <= cap
