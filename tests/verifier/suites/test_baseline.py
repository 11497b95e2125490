import json
from pathlib import Path

import numpy as np
import pytest

from partitioner import partition
from tests.support.messages import facts, kinds
from tests.support.models import THREE_LAYERS, build, change_weight, normal, save
from verifier import verify
from verifier.suites import baseline
from verifier.suites.baseline import Regression


def regressions(before, after, edit=lambda record: None):
    """Store the first result as a baseline, and check the second against it."""
    assert before.passed and after.passed
    baseline.store(Path("case.json"), before)
    record = json.loads(Path("case.json").read_text())
    edit(record)
    Path("case.json").write_text(json.dumps(record))
    assert not list(baseline.regressions(Path("case.json"), before, baseline.Margins()))
    return list(baseline.regressions(Path("case.json"), after, baseline.Margins()))


def as_the_earliest(record):
    """Take out the keys that the first baselines lacked."""
    del record["structure"], record["nodes_by_device"]
    for figures in (record["boundaries"], *record["outputs"].values()):
        del figures["small_channel_error"]


def split_by(ops):
    partition(save(build(THREE_LAYERS)), ops=f"npu={ops}", force=True)
    return verify("model.onnx", "parts")


def test_parts_that_are_no_longer_identical_are_noticed():
    partition(save(build("h = Neg(x)  y = Min(h, k)", k=1e30)), cuts="h")
    before = verify("model.onnx", "parts")
    change_weight("parts/part_1.onnx", "k", lambda k: k * 2)
    after = verify("model.onnx", "parts")
    assert kinds(regressions(before, after)) == [Regression.MODIFIED]
    assert regressions(before, after, as_the_earliest) == []


def test_work_leaving_a_device_is_noticed_and_work_coming_to_it_is_not():
    more, less = split_by("MatMul,Tanh,Sub"), split_by("MatMul,Tanh")
    (found,) = regressions(more, less)
    assert (found.kind, found.facts) == (
        Regression.WORK_LEFT,
        {"device": "npu", "unit": "nodes", "before": 5, "now": 4},
    )
    assert regressions(less, more) == []


@pytest.mark.parametrize(
    ("edit", "unit", "before"), [(lambda record: None, "nodes", 5), (as_the_earliest, "parts", 2)]
)
def test_a_device_that_loses_all_its_work_is_noticed_once_by_a_baseline_of_any_age(edit, unit, before):
    found = regressions(split_by("MatMul,Tanh,Sub"), split_by("Sin"), edit)
    assert facts(found, Regression.WORK_LEFT) == {"device": "npu", "unit": unit, "before": before, "now": 0}


def test_the_earliest_baselines_count_no_nodes():
    assert regressions(split_by("MatMul,Tanh,Sub"), split_by("MatMul,Tanh"), as_the_earliest) == []


def test_a_lost_channel_is_noticed_beside_larger_errors():
    body, io = "h = MatMul(x, w)  s = Sigmoid(h)  y = Mul(s, k)", "(float[100,16] x) => (float[100,24] y)"
    source, rounded, zeroed = (
        build(body, io, w=normal(16, 24) / 4, k=np.float32([box] * 4 + [1] * 19 + [last]))
        for box, last in ((640, 1), (650, 1), (650, 0))
    )
    results = [verify(source, parts, min_sqnr=10) for parts in (rounded, zeroed)]
    (found,) = regressions(*results)
    assert (found.kind, found.facts["figure"], found.facts["subject"]) == (
        Regression.ERROR,
        "small_channel_error",
        "output 'y'",
    )
    assert regressions(*results, as_the_earliest) == []
