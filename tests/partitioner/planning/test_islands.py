"""The strategies against brute force."""

import itertools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from partitioner import partition
from tests.support.judge import split
from tests.support.models import build
from tests.support.random_graphs import graphs

pytestmark = pytest.mark.slow

OPS = ["Sin", "Tanh", "Add", "Sub"]


def fewest_by_search(model, device_of):
    """Try every order of devices, and every set of nodes for each part, breadth first."""
    nodes = list(model.graph.node)
    reached = {frozenset()}
    count = 0
    while frozenset(range(len(nodes))) not in reached:
        count += 1
        for done, device in itertools.product(set(reached), set(map(device_of, nodes))):
            own = [at for at, node in enumerate(nodes) if at not in done and device_of(node) == device]
            for part in itertools.chain.from_iterable(
                itertools.combinations(own, n + 1) for n in range(len(own))
            ):
                made = {"x", *(nodes[at].output[0] for at in (*done, *part))}
                if all(made.issuperset(nodes[at].input) for at in part):
                    reached.add(done | set(part))
    return count


@given(graphs(most=9), st.sets(st.sampled_from(OPS), min_size=1))
def test_two_devices_get_the_fewest_parts_possible(model, ops):
    plan = partition(model, ops={"npu": sorted(ops)}, dry_run=True)
    assert (
        len(plan.parts) == plan.parts_lower_bound == fewest_by_search(model, lambda node: node.op_type in ops)
    )


@settings(max_examples=60)
@given(graphs(most=9))
def test_with_three_devices_the_lower_bound_is_one(model):
    plan = partition(model, ops={"a": ["Sin"], "b": ["Add"]}, dry_run=True)
    fewest = fewest_by_search(model, lambda node: {"Sin": "a", "Add": "b"}.get(node.op_type))
    assert plan.parts_lower_bound <= fewest <= len(plan.parts) <= fewest + 1


@given(
    graphs(most=8),
    st.lists(st.integers(0, 9), min_size=8, max_size=8),
    st.integers(0, 6),
    st.sampled_from([1, 10**9]),
)
def test_offloading_takes_the_least_total_time(model, times, transfer, scale):
    npu, cpu = (dict(zip(OPS, half, strict=True)) for half in (times[:4], times[4:]))
    lines = [f"transfer.per_tensor = {transfer * scale}", 'devices.npu.ops = ["Sin", "Add", "Sub"]']
    lines += [
        f"devices.{name}.times.{op} = {t * scale}"
        for name, each in (("npu", npu), ("cpu", cpu))
        for op, t in each.items()
    ]
    Path("timed.toml").write_text("\n".join(lines))
    nodes, outputs = list(model.graph.node), {value.name for value in model.graph.output}

    def total(offloaded):
        sides = {name: {False} for name in ("x", *outputs)}
        for node in nodes:
            for name in (*node.input, *node.output):
                sides.setdefault(name, set()).add(node.name in offloaded)
        work = sum((npu if node.name in offloaded else cpu)[node.op_type] for node in nodes)
        return work + transfer * sum(len(side) == 2 for side in sides.values())

    able = [node.name for node in nodes if node.op_type != "Tanh"]
    best = min(
        total(chosen) for size in range(len(able) + 1) for chosen in itertools.combinations(able, size)
    )
    kept_back = {
        name for item in partition(model, devices="timed.toml", dry_run=True).fallbacks for name in item.nodes
    }
    assert total(set(able) - kept_back) == best


@pytest.mark.parametrize(
    ("side", "crosses"),
    [("side = ReduceMax(big)", "side"), ("side = Expand(small, wide)", "small")],
)
def test_a_node_with_slack_goes_where_least_crosses(side, crosses):
    body = f"""big = Expand(x, wide)  small = ReduceMin(big)  {side}
        a = Sin(small)  y = Mul(a, side)"""
    parts = split(build(body, "(float[1,4] x) => (float[?,?] y)", wide=[1000, 4]), ops="npu=Sin")
    assert set(parts[2].inputs) == {"a", crosses}
