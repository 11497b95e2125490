"""Every step between opsets, up and down, with onnxruntime before and after it as the judge."""

import itertools
import re

import numpy as np
import pytest
from onnx import TensorProto, checker, defs

from onnx_seam.graph import protos
from onnx_seam.graph.protos import op_version
from partitioner.opsets import raising
from partitioner.opsets.decompositions import DECOMPOSITIONS
from partitioner.opsets.downgrades import DOWNGRADES
from partitioner.opsets.lowering import Lowering
from partitioner.opsets.raising import raise_opset
from partitioner.opsets.steps import CHECKED_OPS, CHECKED_OPSETS, OpsetError
from tests.support.judge import run_session, session
from tests.support.models import build, noise
from tests.support.rewriting import assert_close, typed

SIZES = [(2, 4, 6, 6), (1, 4, 7, 5), (1, 4, 2, 13), (1, 4, 1, 1), (0, 4, 6, 6), (2, 4, 0, 6), (2, 4, 6, 0)]
WEIGHTS = {
    "half": 0.5,
    "zero": 0,
    "one": 1,
    "two": 2,
    "yes": True,
    "first": [0],
    "second": [1],
    "last": [-1],
    "three": [3],
    "picks": [3, 0],
    "cell": [[0, 1]],
    "sides": [2, 3],
    "rows": [-1, 4],
    "steps": [-1, 1, 4],
    "sizes": [1, 3],
    "pads": [0, 0, 1, 0, 0, 0, 0, 2],
    "repeats": [1, 2, 1, 3],
    "spot": np.zeros((1, 1, 1, 1), np.int64),
    "start": (1, 1, 4),
    "dot": (1, 1, 1, 1),
    "plane": (1, 4, 1, 1),
    "off_on": [0.0, 1.0],
    "gain": np.abs(noise("gain", (4,))),
    "kernel": (4, 4, 3, 3),
    "point": (4, 4, 1, 1),
    "matrix": (4, 4),
    "integers": np.arange(16, dtype=np.uint8).reshape(4, 4),
    "level": np.uint8(3),
    "levels": np.arange(4, dtype=np.uint8),
    "none": np.zeros(0, np.float32),
    "grow": [1.0, 1.0, 1.7, 3.0],
    "shrink": [1.0, 1.0, 0.4, 0.75],
    "mixed": [1.0, 1.0, 0.6, 1.5],
    "wanted": [1.0, 1.0, 4.0, 4.0],
    "target": [2, 4, 4, 9],
    "region": [0.0, 0.0, 0.1, -0.2, 1.0, 1.0, 0.8, 1.1],
    "box": [[0.5, 1.0, 4.2, 3.0]],
    "grid": noise("grid", (2, 3, 3, 2)) * 1.2,
    "nothing": np.zeros(0, np.int64),
    "ends": [-1, 2],
    "margins": [1, 0, 2, 1],
    "stretch": [1.5, 0.6],
    "window": [0.1, -0.2, 0.8, 1.1],
    "area": [5, 3],
    "no": False,
    "sixty": 60.0,
    "pair": (2,),
    "line": (6,),
    "sheet": (6, 6),
    "past": (2, 2, 3, 6),
    "turns": (9, 3),
    "swings": (9, 3),
    "arcs": (9, 2),
    "places": np.arange(12).reshape(2, 6) % 9,
    "swap": [0, 1, 3, 2],
    "flat": [0, 0, 24],
    "abyss": -np.inf,
    "floor": float(np.finfo(np.float32).min),
    **{f"gates{count}": (1, 4 * count, 4) for count in (1, 3, 4)},
}
SAME_SPELLING = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor GlobalAveragePool
    GlobalMaxPool HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log LpNormalization Mish Neg
    MeanVarianceNormalization NonZero Reciprocal Relu Round Selu Shape Sigmoid Sign Sin Sinh Size Softplus
    Softsign Sqrt Tan Tanh ThresholdedRelu Transpose Unique Flatten Dropout Squeeze Clip ArgMax ArgMin"""
BINARY = "Add Sub Mul Div Pow Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mean Sum PRelu"
REDUCTIONS = "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare"
WINDOWS = [
    "kernel_shape=[2,2]",
    "kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]",
    'kernel_shape=[2,3], strides=[2,2], auto_pad="SAME_UPPER"',
    'kernel_shape=[2,3], strides=[3,2], auto_pad="SAME_LOWER"',
    "kernel_shape=[3,3], strides=[2,2], ceil_mode=1",
    "kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1",
    "kernel_shape=[2,2], dilations=[2,2]",
]
CONVS = [
    "pads=[1,0,1,2]",
    "dilations=[2,1]",
    *(f'strides=[2,2], auto_pad="SAME_{e}ER"' for e in ("UPP", "LOW")),
]
COORDINATES = "half_pixel pytorch_half_pixel align_corners asymmetric tf_crop_and_resize"
SCALES = ("grow", "shrink", "mixed")
ROWS = "r = Reshape(x, rows)  "
FITTED = "s = Shape(x)  f = Cast<to=1>(s)  m = Mul(f, mixed)  fit = Div(m, f)  "
STATE, FIXED = "float[n,4,h,w]", "float[2,4,6,6]"

# Each is tried from every opset in which it is valid. Its ops are all checked by it.
CASES = [
    *(f"y = {op}(x)" for op in SAME_SPELLING.split()),
    *(f"y = {op}(x, plane)" for op in BINARY.split()),
    *(
        f"y = Reduce{kind}{rest}"
        for kind in REDUCTIONS.split()
        for rest in ("(x)", "<axes=[2,3], keepdims=0>(x)", "<axes=[-1]>(x)")
    ),
    *(f"y = Reduce{kind}(x, sides)" for kind in ("Max", "Min", "LogSum", "LogSumExp")),
    *(
        f"y = {op}{axis}(x)"
        for op in ("Softmax", "LogSoftmax", "Hardmax")
        for axis in ("", "<axis=0>", "<axis=2>", "<axis=3>", "<axis=-1>", "<axis=-2>")
    ),
    *(f"y = {op}<{window}>(x)" for op in ("MaxPool", "AveragePool", "LpPool") for window in WINDOWS),
    *(f"y = AveragePool<{window}, count_include_pad=1>(x)" for window in WINDOWS),
    *(f"y = {op}<{settings}>(x, kernel, gain)" for op in ("Conv", "ConvTranspose") for settings in CONVS),
    "y = ConvTranspose<strides=[2,2], output_padding=[1,0]>(x, kernel)",
    "y = ConvTranspose<strides=[2,2], output_shape=[12,12]>(x, kernel)",
    *(f'y = Resize<mode="{mode}">(x, {scales})' for mode in ("nearest", "linear") for scales in SCALES),
    *(f'{FITTED} y = Resize<mode="{mode}">(x, fit)' for mode in ("nearest", "linear")),
    *(f'y = Upsample<mode="{mode}">(x, grow)' for mode in ("nearest", "linear")),
    *(f'y = Upsample<mode="{mode}", scales=[1.0,1.0,1.5,2.0]>(x)' for mode in ("nearest", "linear")),
    *(
        f'y = Resize<mode="{mode}", coordinate_transformation_mode="{coordinates}">(x, region, {sizes})'
        for mode in ("nearest", "linear", "cubic")
        for coordinates in COORDINATES.split()
        for sizes in ("mixed", "none, target")
    ),
    *(f'y = Pad<mode="{mode}", pads=[0,0,1,0,0,0,0,2]>(x)' for mode in ("constant", "edge", "reflect")),
    *(f'y = Pad<mode="{mode}">(x, pads, half)' for mode in ("constant", "edge", "reflect")),
    "y = Pad<pads=[0,0,-1,0,0,0,1,2], value=1.5>(x)",
    *(f"y = Clip<{bounds}>(x)" for bounds in ("min=0.0", "max=0.5", "min=-0.5, max=0.0")),
    "y = Clip(x, half)",
    "d = Cast<to=11>(x)  y = Pad<pads=[0,0,1,0,0,0,0,2], value=0.1>(d)",
    *(f"y = GridSample{mode}(x, grid)" for mode in ("", *(f'<mode="{m}">' for m in ("bilinear", "bicubic")))),
    'y = GridSample<mode="nearest", padding_mode="reflection">(x, grid)',
    *(f'y = RoiAlign<mode="{mode}", output_height=2>(x, box, first)' for mode in ("avg", "max")),
    "p, i = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)  "
    "y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, i)",
    "a, b = Split<axis=1>(x)  o = Concat<axis=1>(a, b)  c, d = Split<axis=2>(o)  y = Sub(c, d)",
    "a, y = Split<axis=1, split=[1,3]>(x)",
    "a, y = Split<axis=1>(x, sizes)",
    "y = Slice<starts=[1,-3], ends=[100,-1], axes=[1,3]>(x)",
    "y = Slice<starts=[0,1], ends=[1,3]>(x)",
    "y = Slice(x, three, first, last, last)",
    "u = Unsqueeze<axes=[4,0]>(x)  y = Squeeze<axes=[0]>(u)",
    "u = Unsqueeze(x, sizes)  y = Squeeze(u, second)",
    "v, y = TopK<k=3, axis=1>(x)",
    "v, y = TopK<axis=1>(x, three)",
    "y, unread = Dropout<ratio=0.3>(x)",
    "y = BatchNormalization<epsilon=0.1>(x, gain, gain, gain, gain)",
    "y = BatchNormalization<spatial=1>(x, gain, gain, gain, gain)",
    "y = InstanceNormalization(x, gain, gain)",
    "y = LRN<size=3>(x)",
    "y = DepthToSpace<blocksize=2>(x)",
    "y = SpaceToDepth<blocksize=2>(x)",
    "y = Gather<axis=1>(x, picks)",
    "y = GatherElements(x, spot)",
    "y = GatherND(x, cell)",
    "y = Scatter<axis=1>(x, spot, dot)",
    "y = ScatterElements<axis=1>(x, spot, dot)",
    "g = GatherND(x, cell)  u = Neg(g)  y = ScatterND(x, cell, u)",
    "k = Greater(gain, half)  y = Compress<axis=1>(x, k)",
    "k = Less(x, half)  y = Where(k, x, plane)",
    "y = Tile(x, repeats)",
    "s = Shape(x)  y = Expand(plane, s)",
    "s = Shape(x)  y = ConstantOfShape<value=float[1] {2.0}>(s)",
    "c = Constant<value=float[1] {2.0}>()  y = Mul(x, c)",
    "y = CumSum<reverse=1>(x, two)",
    "y = Mod<fmod=1>(x, half)",
    "i = Cast<to=7>(x)  y = Mod(i, two)",
    "i = Cast<to=7>(x)  e = Equal(i, one)  y = Cast<to=1>(e)",
    "i = Cast<to=7>(x)  y = OneHot(i, three, off_on)",
    'a = Abs(x)  i = Cast<to=2>(a)  y = BitShift<direction="LEFT">(i, level)',
    "y = CastLike(x, one)",
    "s = Size(x)  y = Range(one, s, two)",
    'y = Einsum<equation="nchw,cd->ndw">(x, matrix)',
    "q = QuantizeLinear(x, half, level)  y = DequantizeLinear(q, half, level)",
    "q = QuantizeLinear(x, gain, levels)  y = DequantizeLinear(q, gain, levels)",
    ROWS + "q = QuantizeLinear(r, half, level)  "
    "y = QLinearMatMul(q, half, level, integers, half, level, half, level)",
    ROWS + "y = MatMul(r, matrix)",
    ROWS + "y = Gemm<transB=1, beta=0.5>(r, matrix, gain)",
    ROWS + "y = EyeLike(r)",
    ROWS + "m = Gemm<transA=1>(r, r)  y = Det(m)",
    *(
        # onnxruntime aborts on a sequence of no steps, so one is added
        f"r = Reshape(x, steps)  c = Concat<axis=0>(r, start)  "
        f"y = {op}<hidden_size=4>(c, gates{count}, gates{count})"
        for op, count in (("RNN", 1), ("GRU", 3), ("LSTM", 4))
    ),
    "r = Reshape(x, steps)  y = ReverseSequence(r, three)",
    "b = Reshape(x, steps)  t = Transpose<perm=[1,0,2]>(b)  m = ReduceMax<axes=[2], keepdims=0>(t)  "
    "s = Unsqueeze<axes=[0]>(m)  y = NonMaxSuppression(t, s, three, half)",
    *(f"u = Unsqueeze(x, last)  y = DFT{axis}(u)" for axis in ("", "<axis=2>")),
    "y = Attention<is_causal=1>(x, x, x)",
    "o, rest = Split<axis=1, num_outputs=2>(x)  y = DeformConv(x, point, o)",
    "s = SplitToSequence<axis=1>(x)  y = SequenceAt(s, two)",
    "o = Optional(x)  k = OptionalHasElement(o)  g = OptionalGetElement(o)  y = Where(k, g, plane)",
    *(
        f"y = If(yes) <then_branch = a () => (float[] t) {{ t = {inner} }}, "
        "else_branch = b () => (float[] e) { e = Neg(x) }>"
        for inner in ("Softmax<axis=2>(x)", "Resize(x, shrink)", "Clip<min=0.0>(x)", "Abs(x)")
    ),
    "y = Loop(two, yes, x) <body = b (int64 i, bool on, float[] s) => (bool again, float[] t) "
    "{ again = Identity(on)  m = ReduceMax<axes=[1]>(s)  t = Sub(s, m) }>",
    "y = Loop(two, yes, x) <body = b (int64 i, bool on, float[] s) => (bool again, float[] t) "
    "{ again = Identity(on)  t = Sin(s) }>",
    "r = Reshape(x, steps)  c = Concat<axis=0>(r, start)  "
    "y = Scan(c) <num_scan_inputs=1, body = b (float[] s) => (float[] t) { t = Sin(s) }>",
]

COMPUTED = "s = Shape(x)  z = Gather(s, first)  o = Sub(z, z)  "  # `o` is [0], but is no constant
HEADS = "k, v = Split<axis=1, num_outputs=2>(x)  "
HIDDEN = "t = Transpose<perm=[0,2,1,3]>(x)  h = Reshape(t, flat)  "
MASK = "c = ReduceMax(x, second)  m = Less(c, half)  "
# These are only lowered.
NEWER_CASES = [
    *(
        f"y = {op}(x)"
        for op in ("Gelu", 'Gelu<approximate="tanh">', "Swish", "Swish<alpha=1.7>", "Celu<alpha=0.4>")
    ),
    *(f"r = Sqrt(x)  f = Floor(r)  y = {op}OrEqual(f, half)" for op in ("Greater", "Less")),
    *(f"f = Floor(x)  n = Neg(f)  y = {op}OrEqual(f, n)" for op in ("Greater", "Less")),
    "y = LayerNormalization(x, line)",
    "y = LayerNormalization<axis=2, epsilon=0.1>(x, sheet, sheet)",
    "a, y = LayerNormalization<axis=-2>(x, sheet)",
    'a, "", y = LayerNormalization(x, line, line)',
    "y = RMSNormalization(x, line)",
    "y = RMSNormalization<axis=2, epsilon=0.1>(x, sheet)",
    "y = GroupNormalization<num_groups=2, epsilon=0.1>(x, gain, gain)",
    *(f"y = Trilu<upper={upper}>(x{k})" for upper in (0, 1) for k in ("", ", two")),
    COMPUTED + "k = Squeeze(z)  n = Neg(k)  y = Trilu(x, n)",
    "b = Less(x, half)  y = Trilu<upper=0>(b)",
    *(f"y = Shape<{span}>(x)" for span in ("start=1", "end=-1", "start=-9, end=2", "start=3, end=1")),
    *(f"y = Reduce{kind}<keepdims=0>(x, ends)" for kind in REDUCTIONS.split()),
    *(f"y = ReduceSum<noop_with_empty_axes={noop}>(x, nothing)" for noop in (0, 1)),
    "y = ReduceMean<noop_with_empty_axes=1>(x)",
    "a = Identity(last)  n = Add(a, a)  y = ReduceMax(x, n)",
    "a = Constant<value_ints=[0]>()  y = Unsqueeze(x, a)",
    "y = Reshape<allowzero=1>(x, rows)",
    "s = Shape(x)  y = Reshape<allowzero=1>(x, s)",
    "s = Shape(x)  t = Gather(s, swap)  y = Reshape<allowzero=1>(x, t)",
    "s = Shape<start=2>(x)  r = Shape<end=2>(x)  t = Concat<axis=0>(s, r)  y = Reshape<allowzero=1>(x, t)",
    "a, b, y = Split<axis=1, num_outputs=3>(sheet)",
    "a, y = Split<axis=-1, num_outputs=2>(x)",
    "c = Concat<axis=1>(x, x)  a, b, y = Split<axis=1, num_outputs=3>(c)",
    COMPUTED + "n = Add(sizes, o)  a, b = Split<axis=1>(x, n)  y = Mul(a, b)",
    "y = Pad(x, margins, half, ends)",
    COMPUTED + 'n = Mul(margins, z)  y = Pad<mode="edge">(x, n, "", ends)',
    'y = Resize(x, "", mixed)',
    'y = Resize<mode="linear">(x, "", "", target)',
    'y = Resize<axes=[3,2]>(x, "", stretch)',
    'y = Resize<axes=[3,2], mode="linear">(x, "", "", area)',
    COMPUTED + 'n = Add(area, z)  y = Resize<axes=[-1,2]>(x, "", "", n)',
    'y = Resize<axes=[3,2], coordinate_transformation_mode="tf_crop_and_resize">(x, window, stretch)',
    "y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)",
    "y = Dropout<seed=1>(x, half, no)",
    "y = BatchNormalization<training_mode=0>(x, gain, gain, gain, gain)",
    "y = ArgMax<select_last_index=0>(x)",
    "y = Cast<to=10, saturate=1>(x)",
    "y = Pow(x, two)",
    'y = GridSample<mode="cubic">(x, grid)',
    'y = RoiAlign<coordinate_transformation_mode="output_half_pixel">(x, box, first)',
    "u = Unsqueeze(x, last)  y = DFT(u, two, two)",
    "y = QuantizeLinear<output_dtype=3>(x, half)",
    "q = QuantizeLinear<axis=-3>(x, gain)  y = DequantizeLinear<axis=-3>(q, gain)",
    "y = Attention<scale=0.3, softcap=2.0>(x, x, x)",
    HEADS + "y = Attention<is_causal=1>(x, k, v)",
    *(
        HEADS + f'{outputs} = Attention<is_causal=1>(x, k, v, "", past, past)'
        for outputs in ("y, a, b", "a, b, y")
    ),
    *(MASK + f"y = Attention<is_causal={causal}>(x, x, x, m)" for causal in (0, 1)),
    *(MASK + f"f = Where(m, c, {low})  y = Attention<is_causal=1>(x, x, x, f)" for low in ("abyss", "floor")),
    *(f'a, "", "", y = Attention<qk_matmul_output_mode={m}, softcap=2.0>(x, x, x, sheet)' for m in (0, 1, 3)),
    HIDDEN + "y = Attention<q_num_heads=4, kv_num_heads=4, softmax_precision=1>(h, h, h)",
    *(f"y = RotaryEmbedding<interleaved={way}>(x, turns, swings, places)" for way in (0, 1)),
    *(f"y = RotaryEmbedding<interleaved={w}, rotary_embedding_dim=4>(x, arcs, arcs, places)" for w in (0, 1)),
    HIDDEN
    + "c = Gather(turns, places)  s = Gather(swings, places)  y = RotaryEmbedding<num_heads=4>(h, c, s)",
    "y = If(yes) <then_branch = a () => (float[] t) { u = Softmax<axis=1>(x)  t = Gelu(u) }, "
    "else_branch = b () => (float[] t) { u = ReduceMax<keepdims=0>(x, second)  t = Softmax<axis=1>(u) }>",
    "y = Loop(two, yes, x) <body = b (int64 i, bool on, float[] s) => (bool again, float[] t) "
    "{ again = Identity(on)  a = Constant<value_ints=[1]>()  m = ReduceMax(s, a)  "
    "d = Sub(s, m)  t = Mish(d) }>",
]
# Older versions of these lack some dtypes.
TYPED_CASES = [
    *(
        f"b = Transpose<perm=[0,1,3,2]>(a)  y = {op}(a, b)"
        for op in "Add Sub Mul Max Min Equal LessOrEqual".split()
    ),
    *(f"y = {op}(a)" for op in "Relu ReduceMax ReduceMin Trilu IsInf Gelu HardSwish".split()),
    "b = CastLike(three, a)  y = Div(a, b)",
    "b = CastLike(two, a)  y = Clip(a, b)",
    "b = CastLike(two, a)  y = Pow(half, b)",
    "y = Pow(a, two)",
    "y = MaxPool<kernel_shape=[2,2]>(a)",
    "y = Pad(a, pads)",
    "y = CumSum(a, two)",
    *(f"g = CastLike(line, a)  y = {op}Normalization(a, g)" for op in ("Layer", "RMS")),
    "y = Attention<is_causal=1>(a, a, a)",
]
DTYPES = "FLOAT16 DOUBLE BOOL INT8 UINT8 INT16 UINT16 INT32 UINT32 INT64 UINT64".split()


def model_of(body, opset, state=STATE):
    used = {name: value for name, value in WEIGHTS.items() if re.search(rf"[( ]{name}[,)]", body)}
    model = build(body, f"({state} x) => (float[] y)", opset=opset, ir=7, **used)
    model.graph.output[0].ClearField("type")
    return model


def load(model):
    """Return a session, or None if onnxruntime has no such ops in that opset."""
    try:
        return session(model)
    except Exception:  # its errors have no common base
        return None


def results(loaded):
    """Return the output at each size at which the model runs."""
    found = {}
    for shape in SIZES:
        try:
            found[shape] = run_session(loaded, {"x": noise("x", shape) * 3})["y"]
        except Exception:
            continue
    return found


def refusal(model, opset, types):
    """Raise the model's opset in place, or return why not."""
    try:
        raise_opset(model, opset, types)
    except OpsetError as error:
        return str(error)
    return None


def ops_in(body):
    return set(re.findall(r"= ([A-Z]\w+)", body))


def opsets_for(body):
    """Return the first opset, and each in which one of the ops changes."""
    newest = min(CHECKED_OPSETS[-1], defs.onnx_opset_version())
    changes = [n for n in range(8, newest + 1) if any(op_version(op, n) == n for op in ops_in(body))]
    return [7, *changes]


@pytest.mark.parametrize("body", CASES, ids=lambda body: " ".join(body.split())[:100])
def test_a_raised_node_gives_what_it_gave(body):
    opsets, compared = opsets_for(body), 0
    for old, following in itertools.pairwise(opsets):
        source = model_of(body, old)
        if not all(op_version(op, old) for op in ops_in(body)) or not (loaded := load(source)):
            continue
        expected, types = results(loaded), typed(source).types
        # A conversion may depend on where it ends, so try a single step, a few, and all of them.
        for new in {following, max(following, 17), opsets[-1]}:
            if not load(model_of("y = Neg(x)", new)):  # an older onnxruntime
                continue
            raised = model_of(body, old)
            if why := refusal(raised, new, types):
                assert "no conversion is tested" in why or (new == 13 and "not fixed" in why)
                continue
            found = results(session(raised))
            for shape, wanted in expected.items():
                assert shape in found, (old, new, shape)
                assert_close(found[shape], wanted, 1e-6, str((old, new, shape)))
                compared += 1
    assert compared


def newest_form(body, state, newest):
    """Return the case in the last opset up to `newest` in which onnxruntime loads it, and its results."""
    for opset in (opset for opset in reversed(opsets_for(body)) if opset <= newest):
        source = model_of(body, opset, state)
        if all(op_version(op, opset) for op in ops_in(body)) and (loaded := load(source)):
            return source, results(loaded)
    return None, {}


def lowered_forms(source, opsets):
    """Yield the model in each opset, or why it cannot be lowered to that."""
    graph = typed(source)
    for opset in opsets:
        result = protos.copied(source)
        try:
            Lowering(graph.graph, graph.types, opset).apply(result)
        except OpsetError as error:
            yield str(error)
        else:
            yield result


def assert_gives(model, expected, tolerance=1e-5):
    checked = protos.copied(model)
    checked.graph.ClearField("output")  # which has no type
    checker.check_model(checked)
    found = results(session(model))
    for shape, wanted in expected.items():
        assert shape in found, (model.opset_import[0].version, shape)
        assert_close(found[shape], wanted, tolerance, str((model.opset_import[0].version, shape)))


MAY_BE_REFUSED = re.compile(
    r"Optional|DeformConv|DFT|Einsum|GridSample|RoiAlign\b(?!<coord)|(Average|Lp)Pool.*(dilations=\[2|ceil|LOWER)"
    r"|Pool.*\[2,2\], strides.*ceil"
)


@pytest.mark.parametrize("body", [*CASES, *NEWER_CASES], ids=lambda body: " ".join(body.split())[:100])
def test_a_lowered_node_gives_what_it_gave(body):
    has_heads = bool(ops_in(body) & {"Attention", "RotaryEmbedding"})
    dynamic = "float[n,4,h,6]" if has_heads else STATE
    # At fixed sizes a conversion may take another way.
    for state in (dynamic, FIXED) if body in NEWER_CASES else (dynamic,):
        source, expected = newest_form(body, state, 24 if has_heads else CHECKED_OPSETS[-1])
        if source is None:  # its op has been removed
            assert ops_in(body) & {"Upsample", "Scatter"}
            continue
        assert expected
        opsets = {step - 1 for step in opsets_for(body) if 11 < step <= source.opset_import[0].version}
        for result in lowered_forms(source, opsets):
            if isinstance(result, str):
                assert MAY_BE_REFUSED.search(body), result
            else:
                assert_gives(result, expected)


@pytest.mark.parametrize("body", TYPED_CASES)
def test_a_dtype_that_the_older_op_lacks_is_computed_in_another(body):
    compared = 0
    for dtype in DTYPES:
        to = TensorProto.DataType.Value(dtype)
        values = "w = Mul(x, sixty)  i = Cast<to=7>(w)" if "INT" in dtype else "i = Relu(x)"
        typed_body = f"{values}  a = Cast<to={to}>(i)  {body}"
        source = model_of(typed_body, 23, FIXED)
        expected = results(loaded) if (loaded := load(source)) else None
        for result in lowered_forms(source, [11, 13]) if expected else ():
            if isinstance(result, str):
                assert dtype == "UINT64" or ("Pow(a" in body and "INT" in dtype), result
            else:
                assert_gives(result, expected, 4e-3 if dtype == "FLOAT16" else 1e-5)
                compared += 1
    assert compared


def test_every_op_that_may_be_converted_has_a_case():
    assert set().union(*map(ops_in, CASES)) >= CHECKED_OPS
    assert set().union(*map(ops_in, CASES + NEWER_CASES)) >= {op for op, _ in DECOMPOSITIONS}


def test_every_step_that_changes_a_node_on_the_way_up_has_a_conversion_down():
    assert {step for step in raising._CONVERSIONS if step[1] > 11} <= DOWNGRADES.keys()
