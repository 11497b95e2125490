"""Layers are paired and measured from the engine's records alone, and checked by hand calculation."""

import time

import numpy as np
import pytest

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.loader import load_part
from onnx_seam.compare.runs import Candidate, Reference, Runtime
from onnx_seam.compare.tasks.custom import CustomTask
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.sensitivity.layer_costs import errors_with_layers_restored, measure_layers
from onnx_seam.sensitivity.layer_runner import LayeredChain, plan_layers
from tests.support.models import build, normal, save


def chain_with_gains(first, second):
    """The source multiplies by 1 twice. The part has other factors, and another name between them."""
    source = Graph(load_model(save(build("a = Mul(x, j)  y = Mul(a, k)", j=1.0, k=1.0))))
    path = save(build("inner = Mul(x, j)  y = Mul(inner, k)", j=first, k=second), "part.onnx")
    parts = [load_part("part.onnx", "cpu", path)]
    reference = Reference(source, Runtime.for_comparing(source, BackendChoice()), parts)
    return LayeredChain(reference, Candidate(reference, parts)), reference.run(0, {"x": normal(2, 4)})


def decibels(gain):
    return pytest.approx(-20 * np.log10(gain - 1), abs=0.01)


def test_each_layer_has_its_own_error_its_effect_and_the_error_so_far():
    chain, sample = chain_with_gains(1.1, 1.01)
    plan = plan_layers(chain, sample)
    assert plan.pairs == {"part.onnx": {"inner": "a", "y": "y"}}
    first, second = measure_layers(chain, plan, [sample], range(2))
    assert [first.own_error.db, first.effects.db, first.accumulated_error.db] == [decibels(1.1)] * 3
    assert [second.own_error.db, second.effects.db] == [decibels(1.01)] * 2
    assert second.accumulated_error.db == decibels(1.1 * 1.01)


def test_a_users_task_is_never_called_by_two_threads_at_once():
    running, counts = [], []

    def agreement(reference, candidate, inputs):
        running.append(None)
        time.sleep(0.1)
        counts.append(len(running))
        running.pop()
        return 1.0

    chain, sample = chain_with_gains(1.1, 1.01)
    chain.tasks = [CustomTask(kind="own:agreement", outputs=("y",), function=agreement)]
    measure_layers(chain, plan_layers(chain, sample), [sample], range(2))
    assert counts == [1, 1, 1]  # without an error, and with each layer's


def test_restoring_a_layer_leaves_the_error_of_the_others():
    chain, sample = chain_with_gains(1.1, 1.01)
    errors = errors_with_layers_restored(chain, plan_layers(chain, sample), [sample], ["a", "y"], [0, 1, 2])
    assert [each.db for each in errors] == [decibels(1.1 * 1.01), decibels(1.01), np.inf]


def test_samples_that_are_restored_together_each_keep_their_own_values():
    chain, sample = chain_with_gains(1.1, 1.01)
    samples = [sample, chain.reference.run(1, {"x": 3 * normal(2, 4, seed=1)})]
    (errors,) = errors_with_layers_restored(chain, plan_layers(chain, sample), samples, ["a"], [1])
    signal = sum(np.sum(each.feeds["x"] ** 2) for each in samples)
    assert errors.powers["y"] == pytest.approx((signal, signal * 0.01**2), rel=1e-3)
