"""The operations on the sizes of a model's inputs."""

import pytest

from onnx_seam.graph.tensors import TensorSpec
from onnx_seam.shapes.input_sizes import narrow_inputs, narrow_shape, with_shapes

INPUTS = {"x": TensorSpec(1, ("batch", 4)), "mask": TensorSpec(1, ("batch", None))}


@pytest.mark.parametrize(
    ("declared", "other", "expected"),
    [
        (("n", None, 3), (2, 5, 3), (2, 5, 3)),
        (("n", None, 3), ("a", "b", "c"), ("n", "b", 3)),
        ((0, "n"), (None, 0), (0, 0)),
        (None, ("n", 2), ("n", 2)),
    ],
)
def test_a_number_beats_a_symbol_and_a_symbol_beats_an_unknown(declared, other, expected):
    assert narrow_shape(declared, other) == expected


def test_a_symbol_that_one_input_fixes_is_fixed_in_all():
    assert with_shapes(INPUTS, {"x": (2, None)}) == {
        "x": TensorSpec(1, (2, 4)),
        "mask": TensorSpec(1, (2, None)),
    }


def test_inputs_are_narrowed_each_alone_and_only_by_shapes_that_fit():
    shapes = {"x": (2, 5), "mask": (3, "length"), "ghost": (1,)}
    assert narrow_inputs(INPUTS, shapes) == {"mask": TensorSpec(1, (3, None))}
