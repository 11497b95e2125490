"""Classes of ops, by what they do to the values of their first operand.

Code that looks through ops starts from one of these, and adds or removes what is particular to it.
"""

from __future__ import annotations

COPIES = frozenset({"Identity", "Cast"})
"""The same values in the same shape, perhaps in another dtype."""

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
VIEWS = RESHAPES | {"Identity"}
"""The same bytes in another shape."""

ORDER_PRESERVING = VIEWS | COPIES
"""The same values in the same order."""

REARRANGING = VIEWS | {"Transpose", "Slice", "Split"}
"""Some or all of the values, each at most once."""

SELECTING = REARRANGING | {"Expand", "Tile", "Gather"}
"""Any of the values, each any number of times."""

DATA_MOVEMENT = SELECTING | {"Concat"}
"""No arithmetic: every value of the result is a value of some operand."""

SCALE_PRESERVING = DATA_MOVEMENT | {"Pad", "MaxPool", "Resize", "DepthToSpace", "SpaceToDepth"}
"""Quantised integers pass through these and keep their scale and zero point."""

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
CONVERTERS = COPIES | {QUANTIZE, DEQUANTIZE}
"""They change only how a value is stored."""

SHAPE_OPS = frozenset({"Shape", "Size"})
"""They read a tensor's sizes, and not its values."""

EXACT_OPS = DATA_MOVEMENT | SHAPE_OPS | {"Cast", "Constant"}
"""They do no arithmetic, so every device and every opset gives the same result."""

COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})
"""They compare two operands, value by value."""

PRODUCTS = frozenset({"Conv", "MatMul", "Gemm"})
"""They sum products of an activation and, mostly, a weight."""
