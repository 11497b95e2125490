"""What every rule must keep, on empty axes, exact multiples and large offsets, by plain onnxruntime."""

import itertools
import math
import re
import zlib

import numpy as np
import pytest

from onnx_seam.graph.storage.scratch import Scratch
from partitioner.passes.builder import op_name
from partitioner.passes.context import RewriteContext
from partitioner.passes.edits import apply_edits
from partitioner.passes.rules import RULES
from tests.support.judge import run_session, session
from tests.support.models import build, noise
from tests.support.rewriting import assert_close, ops_of, proto_of, typed


def eighths(*shape):
    """A weight whose products are exact, so that the order of a sum matters little."""
    return np.round(noise("eighths", shape) * 8) / np.float32(8)


WEIGHTS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "six": 6.0,
    "prime": 41.0,
    "far": 4096.0,
    "beyond": 4097.0,
    "huge": 12582912.0,
    "steep": 0.03,
    "root": math.sqrt(2),
    "epsilon": 1e-5,
    "never": -math.inf,
    "low": -1e9,
    "gain": noise("gain", (8,)),
    "shift": noise("shift", (8,)),
    "spread": np.abs(noise("spread", (8,))) + np.float32(0.5),
    "distant": np.full(8, 4096, np.float32),
    "matrix": (8, 8),
    "kernel": (8, 8, 1, 1),
    "picks": [1, 3, 5],
    "second": 1,
    "last": [-1],
    "heads": [0, 0, 2, 2, 2],
    "wider": [2, 1, 8],
    "twice": [1, 1, 2, 1, 1],
    "joined": [0, 4, -1, 8],
    "rest": [2, 4],
    "third": [2],
    "front": [0],
    "round": eighths(8, 8),
    "packed": eighths(8, 24) / np.float32(4096),
    "taps": eighths(8, 8, 2, 2),
    "line": eighths(8, 8, 3),
    "cube": eighths(8, 8, 1, 2, 2),
    "packed_bias": eighths(24),
    "rows": [-1, 8],
    "frames": [[0, 1, 2], [2, 3, 4], [4, 5, 6]],
    "full": [3, 3],
    "uneven": [2, 1],
    "fifth": [4],
    **{f"{op}_w": eighths(2, gates * 8, 8) for op, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))},
}
ROWS = ("n,8", "1,n,8", "batch,n,8", "batch,2,n,8", "2,3,8")
IMAGES = ("batch,8,h,w", "n,8,2,4", "2,n,2,4", "2,8,n")
CENTERED = "m = ReduceMean<axes=[-1]>(x)  d = Sub(x, m)  "
SCALED = "q = Mul(d, d)  v = ReduceMean<axes=[-1]>(q)  e = Add(v, epsilon)  r = Sqrt(e)  u = Div(d, r)  "
LAYER_NORM = CENTERED + SCALED + "g = Mul(u, gain)  y = Add(g, shift)"
RMS_NORM = "d = Identity(x)  " + SCALED + "y = Mul(u, gain)"
SWISH = "a = Add(x, three)  c = Clip(a, zero, six)  p = Mul(x, c)  y = Div(p, six)"
ATTENTION = (
    "t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  c = ReduceMax<axes=[2]>(mask)  k = Greater(c, zero)  "
    "m = Where(k, zero, {})  a = Add(s, m)  p = Softmax(a)  nan = IsNaN(p)  "
    "w = Where(nan, zero, p)  y = MatMul(w, x)"
)
MEANS = [
    *((f"y = ReduceMean<axes={axes}>(x)", ROWS) for axes in ([0], [1], [-1], [0, 1])),
    ("y = ReduceMean<axes=[1], keepdims=0>(x)", ROWS),
    ("y = ReduceMean<axes=[2], keepdims=0>(x)", ROWS[1:]),
    ("y = ReduceMean<axes=[2,3]>(x)", IMAGES[:3]),
]
POOLS = [("y = GlobalAveragePool(x)", IMAGES), ("y = AveragePool<kernel_shape=[2,4]>(x)", IMAGES[1:3])]
NORMALIZED = "y = BatchNormalization({}, gain, shift, {}, spread)"
SMALL_IMAGES = ("n,8,4,4", "batch,8,h,w")
# onnxruntime's own kernels for these norms lose digits far from 0, so a Sin comes first.
SKIP = "s = Sin(x)  y = com.microsoft.Skip{}LayerNormalization<epsilon=0.25>(s, s, gain)"
FUSED = [
    (SKIP.format(""), ROWS[1:3]),
    (SKIP.format("Simplified"), ROWS[1:3]),
    ("y = com.microsoft.BiasGelu(x, shift)", ROWS[:3]),
    ("y = com.microsoft.FastGelu(x)", ROWS[:3]),
]
INSTANCE_NORM = [
    ("s = Sin(x)  y = InstanceNormalization<epsilon=0.25>(s, gain, shift)", (*SMALL_IMAGES, "2,8,w"))
]
CASES = {  # for each rule: nodes, the shapes of x, and any opset but 17
    "fuse_layer_norm": [(LAYER_NORM, ROWS), (CENTERED + SCALED + "y = Identity(u)", ("2,n", "batch,8,h,w"))],
    "fuse_rms_norm": [(RMS_NORM, ROWS)],
    "decompose_layer_norm": [("y = LayerNormalization(x, gain, shift)", ROWS), (SKIP.format(""), ROWS[2:3])],
    "decompose_rms_norm": [("y = RMSNormalization(x, gain)", ROWS, 23)],
    "rms_norm_as_layer_norm": [(RMS_NORM, ROWS), ("y = RMSNormalization(x, gain)", ROWS, 23)],
    "instance_norm_as_layer_norm": INSTANCE_NORM,
    "decompose_instance_norm": INSTANCE_NORM,
    "as_standard_ops": [
        *FUSED,
        ("y = com.microsoft.QuickGelu(x)", ROWS[:1]),
        ("y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, round)", ROWS[:3]),
        ('y = com.microsoft.FusedGemm<activation="Relu">(x, round, shift)', ROWS[:1]),
        ('y = com.microsoft.FusedConv<activation="Relu">(x, taps)', SMALL_IMAGES),
        ("y = com.microsoft.Attention<num_heads=2>(x, packed, packed_bias)", ("batch,3,8",)),
    ],
    "drop_default_attributes": [("y = Softmax<axis=-1>(x)", ROWS[:2])],
    "einsum_as_matmul": [
        ('y = Einsum<equation="...i,ji">(x, round)', ROWS[:4]),
        ('s = Sign(x)  y = Einsum<equation="bij,bik->bkj">(x, s)', ROWS[1:3]),
        ('y = Einsum<equation="bij,jk->kb">(x, round)', ROWS[1:3]),
    ],
    "unroll_recurrence": [
        (f'y = {op}<hidden_size=8, direction="bidirectional">(x, {op}_w, {op}_w)', ("3,2,8",))
        for op in ("RNN", "GRU", "LSTM")
    ],
    "merge_axes": [
        ("g = Gather<axis=3>(x, frames)  t = Transpose<perm=[0,4,1,3,2]>(g)  y = Flatten(t)", ("n,2,3,8",)),
        (
            "u = Unsqueeze(x, fifth)  c = Concat<axis=4>(u, u)  y = ReduceMax<axes=[3], keepdims=0>(c)",
            ROWS[3:4],
        ),
        ("y = Conv(x, cube)", ("n,8,2,3,3",)),
    ],
    "keep_leading_axes": [
        (
            "s = Shape(x)  r = Reshape(x, rows)  g = Gemm(r, round, shift)  y = Reshape<allowzero=1>(g, s)",
            ROWS[1:4],
        )
    ],
    "window_as_2d": [
        ("y = Conv<pads=[1,1]>(x, line)", ("n,8,4", "batch,8,w")),
        ("y = MaxPool<kernel_shape=[2]>(x)", ("n,8,4",)),
    ],
    "conv_as_matmul": [("y = Conv<strides=[2,2]>(x, taps, shift)", SMALL_IMAGES[:1])],
    "stride_as_channels": [("y = Conv<strides=[2], pads=[1,1]>(x, line)", ("n,8,5",))],
    "stride_as_slice": [("y = Conv<strides=[2,4]>(x, taps)", SMALL_IMAGES)],
    "dilation_as_zeros": [("y = Conv<dilations=[2,2], pads=[1,1,1,1]>(x, taps)", SMALL_IMAGES)],
    "split_kernel": [("y = Conv<pads=[1,0,0,1]>(x, taps)", SMALL_IMAGES)],
    "conv_transpose_as_conv": [("y = ConvTranspose<strides=[2,2]>(x, taps, shift)", SMALL_IMAGES)],
    "depth_to_space_as_transpose": [
        (f"y = {op}(x)", SMALL_IMAGES[:1])
        for op in (
            "DepthToSpace<blocksize=2>",
            'DepthToSpace<blocksize=2, mode="CRD">',
            "SpaceToDepth<blocksize=2>",
        )
    ],
    "pool_as_chain": [
        ("y = MaxPool<kernel_shape=[5,5], pads=[2,2,2,2]>(x)", SMALL_IMAGES),
        ("y = GlobalAveragePool(x)", SMALL_IMAGES),
    ],
    "pool_as_conv": [
        ("y = AveragePool<kernel_shape=[2,2]>(x)", SMALL_IMAGES),
        ("y = GlobalAveragePool(x)", SMALL_IMAGES),
    ],
    "fuse_gelu": [("a = Div(x, root)  e = Erf(a)  s = Add(e, one)  p = Mul(x, s)  y = Mul(p, half)", ROWS)],
    "decompose_gelu": [(f'y = Gelu<approximate="{form}">(x)', ROWS, 20) for form in ("none", "tanh")],
    "fuse_hard_swish": [
        (SWISH, ROWS),
        ("b = Add(x, huge)  r = Sub(b, huge)  " + SWISH.replace("(x, t", "(r, t"), ROWS),
    ],
    "fuse_hard_sigmoid": [
        (SWISH, ROWS),
        ("s = Sub(x, far)  d = Div(s, steep)  y = Clip(d, zero, one)", ROWS),
        ("c = Clip(x, far, beyond)  y = Sub(c, far)", ROWS),
        ("b = Add(x, huge)  r = Sub(b, huge)  d = Div(r, six)  y = Clip(d, zero, one)", ROWS),
    ],
    "decompose_hard_swish": [("y = HardSwish(x)", ROWS)],
    "decompose_hard_sigmoid": [
        ("y = HardSigmoid(x)", ROWS),
        ("y = HardSigmoid<alpha=0.3, beta=-1228.5>(x)", ROWS),
    ],
    "remove_softmax_guard": [(ATTENTION.format("low"), ROWS[1:3])],
    "softmax_guard_from_mask": [(ATTENTION.format("never"), ROWS[1:3])],
    "lower_rank": [
        (
            "r = Reshape(x, heads)  t = Transpose<perm=[2,0,3,1,4]>(r)  y = Gather(t, second)",
            (*ROWS[1:3], "2,3,8"),
        )
    ],
    "repeat_as_concat": [
        ("u = Unsqueeze(x, third)  e = Expand(u, twice)  y = Reshape(e, joined)", ("batch,2,n,8", "1,2,3,8"))
    ],
    "gemm_as_matmul": [
        ("y = Gemm<transB=1, alpha=0.5, beta=2.0>(x, matrix, shift)", ROWS[:1]),
        ("y = Gemm<transA=1>(x, x, shift)", ROWS[:1]),
    ],
    "matmul_as_gemm": [
        ("p = MatMul(x, matrix)  y = Add(p, shift)", ROWS),
        ("t = Transpose(x)  p = MatMul(t, x)  y = Add(p, shift)", ROWS[:1]),
    ],
    "batch_norm_into_conv": [
        ("c = Conv(x, kernel)  " + NORMALIZED.format("c", mean), IMAGES[:2]) for mean in ("shift", "distant")
    ],
    "batch_norm_as_mul": [
        (NORMALIZED.format("x", mean), (*IMAGES[:2], "2,8,n")) for mean in ("shift", "distant")
    ],
    "mean_as_pool": MEANS + POOLS,
    "mean_as_matmul": MEANS,
    "pool_as_mean": POOLS,
    "div_as_mul": [(f"y = Div(x, {divisor})", ROWS) for divisor in ("prime", "two", "spread")],
    "pow_as_mul": [(f"y = Pow(x, {power})", ROWS) for power in ("two", "three", "six")],
    "neg_as_mul": [("y = Neg(x)", ROWS)],
    "expand_as_mul": [("y = Expand(x, wider)", ("3,8", "n,8"))],
    "remove_copy": [("c = Identity(x)  d = Dropout(c)  y = Abs(d)", ROWS)],
    "as_reshape": [
        *((f"y = Flatten<axis={axis}>(x)", ROWS) for axis in (0, 1, -1)),
        ("y = Unsqueeze(x, last)", ROWS),
        ("y = Unsqueeze(x, front)", ROWS),
        ("y = Flatten(x)", IMAGES),
    ],
    "reverse_as_slice": [
        (f"y = ReverseSequence(x, {lengths})", ("3,2,n",)) for lengths in ("full", "uneven")
    ],
    "constant_reshape": [("s = Shape<end=-1>(x)  c = Concat<axis=0>(s, rest)  y = Reshape(x, c)", ROWS)],
    "gather_as_slice": [(f"y = Gather<axis=-1>(x, {picks})", ROWS) for picks in ("picks", "second", "last")]
    + [("y = Gather<axis=1>(x, second)", ROWS[3:])],
}


def model_of(body, shape, opset=17):
    used = {name: value for name, value in WEIGHTS.items() if re.search(rf"[( ]{name}[,)]", body)}
    inputs = f"float[{shape}] x" + (f", float[{shape}] mask" if "mask" in body else "")
    return build(body, f"({inputs}) => (float[] y)", opset=opset, domains={"com.microsoft": 1}, **used)


def samples(shape, random):
    """Yield inputs. `n` and `batch` are also 0. The rules assume that a height and a width are not."""
    counts = [{"n": n} for n in (0, 1, 4)] if "n" in shape else [{}]
    for count in counts + [{"batch": 0}] * ("batch" in shape):
        sizes = [int(size) if size.isdigit() else count.get(size, 2) for size in shape.split(",")]
        multiples = random.integers(-8, 9, sizes)
        for x in (random.normal(size=sizes) * 3, multiples * 41, multiples / 2, 4096 + multiples / 64):
            yield {"x": x.astype(np.float32), "mask": random.normal(-1.5, 1, sizes).astype(np.float32)}


def rewritten(rule, model):
    """Yield the model after each edit that the rule would make."""
    context = RewriteContext(typed(model), (), Scratch())
    for each, (index, node) in itertools.product(RULES, context.nodes.items()):
        if (
            each.name == rule
            and each.is_tried_at(op_name(node))
            and (edit := each.safe_edit_at(context, index))
        ):
            yield proto_of(apply_edits(context.typed, [edit], context.scratch).after)


def count_comparisons(rule, tolerance, ending=None):
    """Compare every form of the rule with its source, on every sample that the source takes."""
    random, count = np.random.default_rng(zlib.crc32(rule.encode())), 0
    for body, shapes, *opset in CASES[rule]:
        for shape in shapes:
            source = model_of(body if ending is None else body.replace("y =", "z =") + ending, shape, *opset)
            loaded, expected = session(source), []
            for feeds in samples(shape, random):
                try:
                    expected.append((feeds, run_session(loaded, feeds)["y"]))
                except Exception:  # onnxruntime's errors have no common base
                    assert not feeds["x"].size
            for result in rewritten(rule, source):
                loaded = session(result)
                for feeds, wanted in expected:
                    where = f"{body} as {ops_of(result)} on {feeds['x'].shape}"
                    assert_close(run_session(loaded, feeds)["y"], wanted, tolerance, where)
                    count += 1
    return count


def test_every_rule_has_cases():
    assert CASES.keys() == {rule.name for rule in RULES}


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_keeps_the_values_wherever_the_source_runs(rule):
    assert count_comparisons(rule, 2e-5)


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_keeps_every_bit_before_a_floor(rule):
    count_comparisons(rule, 0, "  big = Mul(z, huge)  y = Floor(big)")
