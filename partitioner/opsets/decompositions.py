"""Ops that came after opset 11, each written in older ones.

These are the forms that exporters wrote before the op existed, so compilers know them. The function bodies
in onnx's schemas are not used: they compute shapes and cast at run time, which few NPUs can do.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from onnx_seam.graph.tensors import HALF_TYPES, float_limits
from partitioner.opsets.rewriter import NodeRewriter, Size

_EPSILON = 1e-5  # the default of every norm
_MAX_STORED_MASK = 1 << 20  # elements; a larger mask is computed
_GELU_CUBIC = 0.044715
_FIRST_GROUP_NORM = 18


def _gelu(step: NodeRewriter) -> None:
    x = step.input(0)
    if step.get("approximate") == b"tanh":
        cubic = step.add("Mul", step.add("Mul", step.add("Mul", x, x), x), step.scalar(_GELU_CUBIC, x))
        inner = step.add("Mul", step.add("Add", x, cubic), step.scalar(math.sqrt(2 / math.pi), x))
        curve = step.add("Tanh", inner)
    else:
        curve = step.add("Erf", step.add("Div", x, step.scalar(math.sqrt(2), x)))
    doubled = step.add("Mul", x, step.add("Add", curve, step.scalar(1, x)))
    step.replace(step.add("Mul", doubled, step.scalar(0.5, x)))


def _hard_swish(step: NodeRewriter) -> None:
    x = step.input(0)
    step.replace(step.add("Mul", x, step.add("HardSigmoid", x, alpha=1 / 6, beta=0.5)))


def _mish(step: NodeRewriter) -> None:
    x = step.input(0)
    step.replace(step.add("Mul", x, step.add("Tanh", step.add("Softplus", x))))


def _swish(step: NodeRewriter) -> None:
    x, alpha = step.input(0), step.get("alpha", 1)
    gate = step.add("Sigmoid", x if alpha == 1 else step.add("Mul", x, step.scalar(alpha, x)))
    step.replace(step.add("Mul", x, gate))


def _celu(step: NodeRewriter) -> None:
    x, alpha = step.input(0), step.get("alpha", 1)
    step.require(alpha > 0, "its alpha is not positive")
    factor = step.scalar(alpha, x)
    step.replace(
        step.add("Elu", x)
        if alpha == 1
        else step.add("Mul", step.add("Elu", step.add("Div", x, factor)), factor)
    )


def _or_equal(step: NodeRewriter) -> None:
    """Join the strict comparison and Equal with Or. The opposite one under a Not would be true for NaN."""
    a, b = step.node.input
    strict = step.add(step.node.op_type.removesuffix("OrEqual"), a, b)
    step.replace(step.add("Or", strict, step.add("Equal", a, b)))


def _cast_like(step: NodeRewriter) -> None:
    step.replace(step.add("Cast", step.input(0), to=step.dtype(step.input(1))))


# Norms


def _at_least_float32(step: NodeRewriter, name: str) -> str:
    """Cast half precision to float32, as a norm's sum of squares would overflow in it."""
    return step.cast(name, TensorProto.FLOAT) if step.dtype(name) in HALF_TYPES else name


def _normalized_axes(step: NodeRewriter) -> range:
    axis = step.get("axis", -1)
    return range(axis if axis < 0 else axis - len(step.shape(step.input(0))), 0)


def _root_of_mean(step: NodeRewriter, squares: str, axes: Sequence[int]) -> str:
    mean = step.add("ReduceMean", squares, step.constant(axes))
    return step.add("Sqrt", step.add("Add", mean, step.scalar(step.get("epsilon", _EPSILON), mean)))


def _standardized(step: NodeRewriter, x: str, axes: Sequence[int]) -> tuple[str, str, str]:
    """Return `x` with a mean of 0 and a variance of 1 over the axes, and its mean and its deviation."""
    mean = step.add("ReduceMean", x, step.constant(axes))
    centered = step.add("Sub", x, mean)
    deviation = _root_of_mean(step, step.add("Pow", centered, step.scalar(2, x)), axes)
    return step.add("Div", centered, deviation), mean, deviation


def _affine(step: NodeRewriter, x: str, scale: str, bias: str = "") -> str:
    y = step.add("Mul", x, step.cast(scale, step.dtype(x)))
    return step.add("Add", y, step.cast(bias, step.dtype(x))) if bias else y


def _layer_norm(step: NodeRewriter) -> None:
    x = step.input(0)
    unit, mean, deviation = _standardized(step, _at_least_float32(step, x), _normalized_axes(step))
    y = step.cast(_affine(step, unit, step.input(1), step.input(2)), step.dtype(x))
    stash = step.get("stash_type", TensorProto.FLOAT)
    step.replace(y, step.cast(mean, stash), step.cast(step.add("Reciprocal", deviation), stash))


def _rms_norm(step: NodeRewriter) -> None:
    x, scale = _at_least_float32(step, step.input(0)), step.input(1)
    unit = step.add("Div", x, _root_of_mean(step, step.add("Mul", x, x), _normalized_axes(step)))
    step.replace(step.cast(_affine(step, unit, scale), step.dtype(scale)))


def _group_norm(step: NodeRewriter) -> None:
    """Normalise each group. The scale and the bias are by group in the first version, and then by channel."""
    x = _at_least_float32(step, step.input(0))
    sizes = [0, *(step.size(x, axis) for axis in range(1, len(step.shape(x))))]
    groups, _, _ = _standardized(step, step.reshape(x, [0, step.get("num_groups"), -1]), [-1])

    def scaled(y: str, rank: int) -> str:
        return _affine(step, y, *(step.reshape(step.input(at), [-1, *[1] * (rank - 2)]) for at in (1, 2)))

    if step.version == _FIRST_GROUP_NORM:
        y = step.reshape(scaled(groups, 3), sizes)
    else:
        y = scaled(step.reshape(groups, sizes), len(sizes))
    step.replace(step.cast(y, step.dtype(step.input(0))))


# Masks and attention


def _triangle(step: NodeRewriter, rows: Size, columns: Size, diagonal: Size, *, is_upper: bool) -> str:
    """Add a boolean matrix that is true on a diagonal, and on all that lies above it or below it."""
    is_fixed = isinstance(rows, int) and isinstance(columns, int) and isinstance(diagonal, int)
    if is_fixed and int(rows) * int(columns) <= _MAX_STORED_MASK:
        offsets = np.arange(int(columns)) - np.arange(int(rows))[:, None]
        return step.constant(offsets >= int(diagonal) if is_upper else offsets <= int(diagonal), bool)

    def positions(size: Size) -> str:
        if isinstance(size, int):
            return step.constant(range(size))
        return step.add("Range", step.constant(0), step.add("Squeeze", size), step.constant(1))

    offset = step.add("Sub", positions(columns), step.add("Unsqueeze", positions(rows), step.constant([1])))
    return step.add("Not", step.add("Less" if is_upper else "Greater", offset, step.vector(diagonal)))


def _trilu(step: NodeRewriter) -> None:
    x, k = step.input(0), step.input(1)
    value = step.array(k) if k else np.array(0)
    diagonal = k if value is None else int(value.item())
    kept = _triangle(step, step.size(x, -2), step.size(x, -1), diagonal, is_upper=step.get("upper", 1))
    is_mask = step.dtype(x) == TensorProto.BOOL
    step.replace(step.add("And", kept, x) if is_mask else step.add("Where", kept, x, step.scalar(0, x)))


def _fixed_size(step: NodeRewriter, name: str, axis: int) -> int:
    size = step.shape(name)[axis]
    step.require(isinstance(size, int), "the number or the size of its heads is not fixed")
    return int(size or 0)


def _split_heads(step: NodeRewriter, x: str, heads: int) -> str:
    """Turn [batch, sequence, hidden] into [batch, sequence, heads, head size]."""
    return step.reshape(x, [0, 0, heads, _fixed_size(step, x, 2) // heads])


def _heads_first(step: NodeRewriter, position: int, attribute: str) -> str:
    x = step.input(position)
    if len(step.shape(x)) == 4:
        return x
    return step.add("Transpose", _split_heads(step, x, step.get(attribute)), perm=[0, 2, 1, 3])


def _attention(step: NodeRewriter) -> None:
    q = _heads_first(step, 0, "q_num_heads")
    k, v = (_heads_first(step, position, "kv_num_heads") for position in (1, 2))
    heads, kv_heads = _fixed_size(step, q, 1), _fixed_size(step, k, 1)
    scale = step.get("scale") or _fixed_size(step, q, 3) ** -0.5
    if step.input(4):
        k, v = (step.add("Concat", step.input(at), new, axis=2) for at, new in ((4, k), (5, v)))
    present = k, v
    if heads != kv_heads:
        shared = step.constant(np.arange(heads) // (heads // kv_heads))
        k, v = (step.add("Gather", each, shared, axis=1) for each in present)
    # Scaling comes first, as the plain product may overflow in half precision.
    scaled = step.add("Mul", q, step.scalar(scale, q))
    capped = product = step.add("MatMul", scaled, step.add("Transpose", k, perm=[0, 1, 3, 2]))
    if (softcap := step.get("softcap", 0)) > 0:
        cap = step.scalar(softcap, q)
        capped = step.add("Mul", step.add("Tanh", step.add("Div", product, cap)), cap)
    weights = _attention_weights(step, capped, q, k)
    y = step.add("MatMul", step.cast(weights, step.dtype(v)), v)
    if len(step.shape(step.input(0))) == 3:
        y = step.reshape(step.add("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, heads * _fixed_size(step, v, 3)])
    scores = {0: product, 1: capped, 3: weights}.get(step.get("qk_matmul_output_mode", 0), "")
    step.require(scores or not any(step.node.output[3:]), "it gives out its masked scores")
    step.replace(y, *present, scores)


def _attention_weights(step: NodeRewriter, scores: str, q: str, k: str) -> str:
    """Add the Softmax of the masked scores.

    A row with no key left gets zeros. As in onnxruntime, the lowest finite value masks as -inf does.
    """
    mask, dtype = step.input(3), step.dtype(scores)
    lowest = step.scalar(float(float_limits(dtype).min), scores)
    bias = zero = step.scalar(0, scores)
    if mask:
        is_boolean = step.dtype(mask) == TensorProto.BOOL
        bias = step.add("Where", mask, zero, lowest) if is_boolean else step.cast(mask, dtype)
    if step.get("is_causal"):
        past = step.size(step.input(4), 2) if step.input(4) else 0
        visible = _triangle(step, step.size(q, 2), step.size(k, 2), past, is_upper=False)
        bias = step.add("Where", visible, bias, lowest)
    masked = scores if bias == zero else step.add("Add", scores, bias)
    precise = step.cast(masked, step.get("softmax_precision") or dtype)
    weights = step.cast(step.add("Softmax", precise, axis=-1), dtype)
    if not mask:
        return weights
    has_key = step.add("Greater", step.add("ReduceMax", bias, step.constant([-1])), lowest)
    return step.add("Where", has_key, weights, zero)


def _rotary_embedding(step: NodeRewriter) -> None:
    x, ids = step.input(0), step.input(3)
    is_flat = len(step.shape(x)) == 3
    step.require(not is_flat or step.get("num_heads"), "it has no num_heads")
    heads = _split_heads(step, x, step.get("num_heads")) if is_flat else x
    size = _fixed_size(step, heads, 3)
    rotated = step.get("rotary_embedding_dim") or size
    half, is_interleaved = rotated // 2, step.get("interleaved")

    def angles(cache: str) -> str:
        step.require(step.shape(cache)[-1] == half, "its caches are not half as wide as what it rotates")
        rows = step.add("Gather", cache, ids) if ids else cache
        return step.add("Unsqueeze", rows, step.constant([2 if is_flat else 1]))

    cos, sin = angles(step.input(1)), angles(step.input(2))
    spans = [(0, rotated, 2), (1, rotated, 2)] if is_interleaved else [(0, half), (half, rotated)]
    a, b = (step.slice(heads, 3, *span) for span in spans)
    real = step.add("Sub", step.add("Mul", a, cos), step.add("Mul", b, sin))
    imaginary = step.add("Add", step.add("Mul", a, sin), step.add("Mul", b, cos))
    rest = [step.slice(heads, 3, rotated, size)] if rotated < size else []
    y = step.add("Concat", real, imaginary, *rest, axis=3)
    if is_interleaved:
        order = [*np.arange(rotated).reshape(2, half).T.flat, *range(rotated, size)]
        y = step.add("Gather", y, step.constant(order), axis=3)
    step.replace(step.reshape(y, [0, 0, _fixed_size(step, x, 2)]) if is_flat else y)


DECOMPOSITIONS: dict[tuple[str, int], Callable[[NodeRewriter], None]] = {
    ("Attention", 23): _attention,
    ("CastLike", 15): _cast_like,
    ("Celu", 12): _celu,
    ("Gelu", 20): _gelu,
    ("GreaterOrEqual", 12): _or_equal,
    ("GroupNormalization", 18): _group_norm,
    ("GroupNormalization", 21): _group_norm,
    ("HardSwish", 14): _hard_swish,
    ("LayerNormalization", 17): _layer_norm,
    ("LessOrEqual", 12): _or_equal,
    ("Mish", 18): _mish,
    ("RMSNormalization", 23): _rms_norm,
    ("RotaryEmbedding", 23): _rotary_embedding,
    ("Swish", 24): _swish,
    ("Trilu", 14): _trilu,
}
"""By the op and the version of it that each replaces."""
INEXACT_OPS = frozenset(op for op, _ in DECOMPOSITIONS) - {
    "CastLike",
    "GreaterOrEqual",
    "LessOrEqual",
    "Trilu",
}
"""Those whose decomposition rounds differently from a runtime's own kernel."""
