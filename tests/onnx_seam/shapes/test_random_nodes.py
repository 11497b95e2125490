"""Inferred types of random single nodes, against what onnxruntime computes."""

import pytest

from tests.support.judge import run_plain
from tests.support.random_nodes import FAMILIES, random_node
from tests.support.typing_checks import assert_types_hold

pytestmark = pytest.mark.slow

SEEDS = 120


def runnable_nodes(family):
    for seed in range(SEEDS):
        model, feeds = random_node(family, seed)
        try:
            run_plain(model, feeds)
        except Exception:  # onnxruntime's errors share no other base
            continue
        yield model, feeds


@pytest.mark.parametrize("family", FAMILIES)
def test_whatever_the_attributes_and_opset_a_node_runs_as_declared(family):
    outputs = [assert_types_hold(*case)["out0"].leaf for case in runnable_nodes(family)]
    assert len(outputs) > SEEDS / 2
    assert sum(spec.is_static for spec in outputs) > len(outputs) / 10, (
        "leaving every size unknown would pass too"
    )


def test_every_classical_op_keeps_its_rank():
    for model, feeds in runnable_nodes("classical"):
        types = assert_types_hold(model, feeds)
        if all(types[name].shape is not None for name in feeds):
            assert all(spec.shape is not None for spec in types.values()), model.graph.node[0].op_type
