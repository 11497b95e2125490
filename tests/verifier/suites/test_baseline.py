from pathlib import Path

import numpy as np

from partitioner import partition
from tests.support.models import THREE_LAYERS, build, change_weight, normal, save
from verifier import verify
from verifier.suites import baseline


def regressions(before, after):
    assert before.passed and after.passed
    baseline.store(Path("case.json"), before)
    assert not list(baseline.regressions(Path("case.json"), before, baseline.Margins()))
    return list(baseline.regressions(Path("case.json"), after, baseline.Margins()))


def test_parts_that_are_no_longer_identical_are_noticed():
    partition(save(build("h = Neg(x)  y = Min(h, k)", k=1e30)), cuts="h")
    before = verify("model.onnx", "parts")
    change_weight("parts/part_1.onnx", "k", lambda k: k * 2)
    assert regressions(before, verify("model.onnx", "parts")) == [
        "the parts were identical to the source, and are now modified"
    ]


def test_work_leaving_a_device_is_noticed_and_work_coming_to_it_is_not():
    def split_by(ops):
        partition(save(build(THREE_LAYERS)), ops=f"npu={ops}", force=True)
        return verify("model.onnx", "parts")

    more, less = split_by("MatMul,Tanh,Sub"), split_by("MatMul,Tanh")
    assert regressions(more, less) == ["work has left npu: its nodes went from 5 to 4"]
    assert regressions(less, more) == []


def test_a_lost_channel_is_noticed_beside_larger_errors():
    body, io = "h = MatMul(x, w)  s = Sigmoid(h)  y = Mul(s, k)", "(float[100,16] x) => (float[100,24] y)"
    source, rounded, blind = (
        build(body, io, w=normal(16, 24) / 4, k=np.float32([box] * 4 + [1] * 19 + [last]))
        for box, last in ((640, 1), (650, 1), (650, 0))
    )
    (found,) = regressions(*(verify(source, parts, config="int8") for parts in (rounded, blind)))
    assert found.startswith("small_channel_error of output 'y'")
