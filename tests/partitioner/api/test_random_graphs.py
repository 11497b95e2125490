from hypothesis import assume, given, settings
from hypothesis import strategies as st

from partitioner import SeamError
from tests.support.judge import part_files, split
from tests.support.random_graphs import graphs


@given(graphs(awkward=True), st.data())
def test_any_cuts_of_any_graph_give_a_chain_that_equals_the_source(model, data):
    made = [name for node in model.graph.node for name in node.output]
    names = st.lists(st.sampled_from(made), min_size=1, max_size=2)
    try:
        split(model, data.draw(st.lists(names, min_size=1, max_size=3)))
    except SeamError as error:
        assume("empty" not in error.cause)
        raise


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
