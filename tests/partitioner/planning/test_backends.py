"""The backends that the accuracy search puts around real ones."""

import numpy as np
import onnx

from onnx_seam.backends.registry import create_backend, default_choice
from onnx_seam.graph.storage.reader import load_model
from partitioner.planning.accuracy.backends import CachingBackend, ResultCache


def test_one_value_given_to_different_inputs_is_not_one_run():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[1] a = {0}, float[1] b = {0}) => (float[1] y) { y = Sub(a, b) }""")
    backend = CachingBackend(create_backend(default_choice()), "cpu", ResultCache())
    session = backend.load(load_model(model))
    assert [session.run({name: np.float32([2])})["y"].item() for name in "ab"] == [2, -2]
