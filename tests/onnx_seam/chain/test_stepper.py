"""Stepping a sample along a chain of parts."""

import numpy as np

from onnx_seam.backends.base import BackendChoice
from onnx_seam.backends.registry import create_backend
from onnx_seam.backends.runner import Runner
from onnx_seam.chain.loader import find_parts
from onnx_seam.chain.parts import Stepper
from tests.support.judge import run_plain
from tests.support.models import noise


def test_each_tensor_is_held_until_its_last_reader_and_a_fork_goes_its_own_way(three_parts):
    parts, feeds = find_parts("parts").parts, {"x": noise("x", (2, 4))}
    first, second, third = (Runner(part.graph, create_backend(BackendChoice())) for part in parts)
    stepper = Stepper(parts, feeds, keep={"y"})
    assert stepper.advance(stepper.run(first)) == ["x"] and stepper.values.keys() == {"a", "b"}
    fork, zeros = stepper.fork(), np.zeros((2, 4), "f")
    np.testing.assert_array_equal(fork.run(second, instead={"b": zeros})["d"], -fork.values["a"])
    fork.advance({"d": zeros})
    for runner in (second, third):
        stepper.advance(stepper.run(runner))
    np.testing.assert_equal(stepper.values, run_plain("model.onnx", feeds))
    assert not fork.run(third)["y"].any()
