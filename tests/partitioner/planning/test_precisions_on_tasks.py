"""`--precision` keeps a task on samples that it never saw, also where its own samples say little."""

import numpy as np
import pytest

from partitioner import partition
from tests.support.judge import run_chain, run_plain
from tests.support.models import build, normal, save

pytestmark = pytest.mark.slow

ON_CPU = {"precision": "cpu=w8a8,fp32", "task": "classification"}


@pytest.mark.parametrize("seed", range(6))
def test_a_confident_classifier_is_not_accepted_for_want_of_samples_in_doubt(seed):
    """The second feature makes the steps so coarse that 8 bits would change about 4% of the classes."""
    weight = np.float32([[0.5, -0.5], [0, 0]])
    model = build("a = MatMul(x, w)  y = Softmax(a)", "(float[n,2] x) => (float[n,2] y)", w=weight)
    rng = np.random.default_rng(seed)
    rows = np.float32([rng.normal(0, 20, 5064), rng.uniform(-300, 300, 5064)]).T
    partition(save(model), inputs=[{"x": row[None]} for row in rows[:64]], min_agreement=0.99, **ON_CPU)
    ref, got = run_plain(model, {"x": rows[64:]})["y"], run_chain({"x": rows[64:]})["y"]
    assert np.mean(ref.argmax(1) == got.argmax(1)) >= 0.99


def test_labels_are_kept_by_raising_only_what_moves_their_scores():
    """A large channel spoils the rounding before the last product, which has little of the compute."""
    body = """a = MatMul(x, u)  b = MatMul(a, v)  c = Add(b, far)  s = MatMul(c, w)
        y = ArgMax<axis=1, keepdims=0>(s)"""
    far = np.where(np.arange(64) == 0, 80, 0).astype("f")
    weights = {"u": normal(512, 512) / 23, "v": normal(512, 64, seed=1) / 23, "far": far}
    last = normal(64, 8, seed=2) * (far == 0)[:, None]
    model = build(body, "(float[n,512] x) => (int64[n] y)", w=last, **weights)
    inputs = [{"x": normal(2, 512, seed=seed)} for seed in range(128)]
    manifest = partition(save(model), inputs=inputs, min_agreement=0.9, **ON_CPU)
    other = {"x": normal(4000, 512, seed=99)}
    assert np.mean(run_plain(model, other)["y"] == run_chain(other)["y"]) >= 0.9
    assert manifest.precision_shares["cpu"]["w8a8"] > 0.8
