"""The types and shapes that parts declare where they meet."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from onnx_seam.chain.builder import BuildWarning
from onnx_seam.chain.writer import LoadWarning
from onnx_seam.graph import protos
from onnx_seam.shapes.op_schemas import OpInference
from partitioner import partition
from tests.support.judge import (
    assert_chain_equals_source,
    float_feeds,
    shape_of,
    split,
    views,
)
from tests.support.messages import facts
from tests.support.models import DYNAMIC, TWO_LAYERS, build, save
from tests.support.typing_checks import assert_types_hold
from verifier import verify

CONTRIB = {"com.microsoft": 1}


def cut_shape(model, **options):
    first, last = split(model, ["cut"], **options)
    assert first.outputs["cut"].type == last.inputs["cut"].type
    return shape_of(last.inputs["cut"])


def test_symbolic_sizes_reach_the_cut():
    io = "(float[batch,length,4] x) => (float[batch,length,4] y)"
    assert cut_shape(build(TWO_LAYERS, io)) == ["batch", "length", 4]


@pytest.mark.parametrize("stale", [[1, 4], [1, 4, 1], ["other", 9]])
def test_stale_value_info_is_ignored(stale):
    model = build(TWO_LAYERS, DYNAMIC)
    model.graph.value_info.extend(helper.make_tensor_value_info(name, 1, stale) for name in ("a", "cut"))
    assert cut_shape(model, plain=False) == ["batch", 4]
    clean = build(TWO_LAYERS, DYNAMIC)
    assert_chain_equals_source(clean, "parts", float_feeds(clean))


@pytest.mark.parametrize("unknown", [-1, "?"])
def test_minus_one_and_a_question_mark_mean_unknown(unknown):
    model = build(TWO_LAYERS)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.CopyFrom(helper.make_tensor_value_info(value.name, 1, [unknown, 4]))
    assert cut_shape(model) == [None, 4]


def test_types_pass_through_a_contrib_op():
    body = "a = com.microsoft.Gelu(x)  cut = Tanh(a)  y = MatMul(cut, w2)"
    assert cut_shape(build(body, DYNAMIC, domains=CONTRIB)) == ["batch", 4]


def test_a_size_that_depends_on_data_stays_dynamic_whatever_the_file_says():
    body = "mask = Greater(x, half)  cut = NonZero(mask)  at = Transpose(cut)  y = GatherND(x, at)"
    model = build(body, "(float[8,8] x) => (float[count] y)", half=0.5)
    model.graph.value_info.append(helper.make_tensor_value_info("cut", TensorProto.INT64, [2, 5]))
    assert cut_shape(model) == [2, None]


def test_an_unknown_rank_is_reported_and_not_guessed():
    model = build("cut = Squeeze(x)  b = Tanh(cut)  y = Reshape(b, rows)", DYNAMIC, rows=[-1, 4])
    assert cut_shape(model, checked=False) is None
    assert_chain_equals_source(model, "parts", float_feeds(model, size=1))
    warnings = partition(model, cuts="cut", dry_run=True).warnings
    assert facts(warnings[:1], BuildWarning.UNKNOWN_RANK)["tensors"] == "'cut'"


def test_a_shape_vector_crosses_with_the_tensor_that_it_describes():
    body = (
        "a = Tanh(x)  cut = Shape(a)  b = Reshape(a, flat)  c = Reshape(b, "
        "cut)  d = Expand(row, cut)  y = Add(c, d)"
    )
    _, last = split(build(body, DYNAMIC, flat=[-1], row=(4,)), ["cut"])
    assert {name: shape_of(value) for name, value in last.inputs.items()} == {"cut": [2], "a": ["batch", 4]}


def test_a_scalar_has_an_empty_shape():
    assert cut_shape(build("cut = ReduceMean<keepdims=0>(x)  y = Sub(x, cut)")) == []


def test_zero_is_a_real_size():
    io = "(float[2,4] x) => (float[2,4] y, float[0,4] cut)"
    assert cut_shape(build("cut = Slice(x, zero, zero)  y = Concat<axis=0>(cut, x)", io, zero=[0])) == [0, 4]


def test_shapes_computed_at_run_time_are_followed_in_an_old_opset():
    body = """s = Shape(x)  b = Gather(s, first)  n = Gather(s, second)  bn = Mul(b, n)
        rows = Unsqueeze<axes=[0]>(bn)
        target = Concat<axis=0>(rows, tail)  cut = Reshape(x, target)  y = Tanh(cut)"""
    model = build(body, "(float[b,n,6] x) => (float[?,?,?] y)", opset=11, first=0, second=1, tail=[2, -1])
    assert cut_shape(model) == ["b*n", 2, 3]
    assert shape_of(split(model, ["cut"], dim={"b": 3, "n": 3})[1].inputs["cut"]) == [9, 2, 3]


def test_a_default_that_can_be_overridden_fixes_no_shape():
    io = "(float[2,4] x, int64[2] target) => (float[?,?] y)"
    assert cut_shape(build("cut = Reshape(x, target)  y = Tanh(cut)", io, target=[4, 2])) == [None, None]


def test_pooling_with_ceil_mode_gets_the_size_that_runs():
    body = "cut = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)  y = Tanh(cut)"
    assert cut_shape(build(body, "(float[1,1,5] x) => (float[1,1,?] y)", opset=12)) == [1, 1, 3]


def test_a_shape_for_one_input_fixes_its_symbols_everywhere_and_verify_follows():
    model = build("cut = Tanh(x)  y = Add(cut, z)", "(float[n,4] x, float[n,4] z) => (float[n,4] y)")
    partition(save(model), cuts="cut", shape={"x": [5, 4]})
    assert {
        tuple(shape_of(value)) for part in views() for value in (part.inputs | part.outputs).values()
    } == {(5, 4)}
    result = verify("model.onnx", "parts")
    assert (result.verdict, result.warnings) == ("exact", [])


def test_an_unknown_custom_op_is_typed_by_the_file_and_warned_of():
    model = build("a = acme.Fancy(x)  cut = Tanh(a)  y = Neg(cut)", DYNAMIC, domains={"acme": 1})
    model.graph.value_info.append(helper.make_tensor_value_info("a", 1, ["batch", 4]))
    (warning,) = partition(model, cuts="cut").warnings
    unsupported = facts([warning], LoadWarning.UNSUPPORTED)
    assert unsupported["part"] == "part_0.onnx" and "Fancy" in unsupported["cause"]
    assert shape_of(views()[1].inputs["cut"]) == ["batch", 4]


def test_a_dtype_that_nothing_gives_is_refused(refused):
    save(build("cut = acme.Fancy(x)  y = Neg(cut)", domains={"acme": 1}))
    assert "'Fancy'" in refused("partition", "model.onnx", "--cuts", "cut")


@pytest.mark.parametrize(
    ("node", "shape", "weights"),
    [
        ('Resize(x, "", k)', "1,1,640,10", {"k": [1.0, 1.0, 0.7, 2.0]}),
        ('Einsum<equation="bij,bjk->bik">(k, x)', "n,4,4", {"k": (1, 4, 4)}),
        ('Einsum<equation="...ij,...jk">(k, x)', "n,4,4", {"k": (1, 4, 4)}),
        ("Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)", "2,5,n", {}),
        (
            'ConvTranspose<auto_pad="SAME_UPPER", strides=[2], output_padding=[1]>(x, k)',
            "1,1,9",
            {"k": (1, 1, 3)},
        ),
        ('MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3], dilations=[2]>(x)', "1,1,19", {}),
        ("Range(a, b, a)", "1", {"a": 0.1, "b": 1.1}),
        ("Squeeze(x, k)", "2,1,4", {"k": np.zeros(0, np.int64)}),
        ("Slice(x, a, b, k, a)", "4", {"a": [-1], "b": [2**63 - 1], "k": [0]}),
        ('Resize<axes=[-1,-2], keep_aspect_ratio_policy="not_larger">(x, , , k)', "1,1,4,4", {"k": [8, 5]}),
        ("Range(a, b, k)", "1", {"a": 0.3, "b": 12.3, "k": 1.0}),
        ("Concat<axis=1>(k, x)", "n,4", {"k": (1, 0)}),
        ("PRelu(x, k)", "1", {"k": (3,)}),
    ],
)
def test_where_onnx_and_the_runtime_disagree_the_next_part_accepts_the_real_tensor(node, shape, weights):
    model = build(
        f"cut = {node}  y = Neg(cut)", f"(float[{shape}] x) => (float[] y)", opset=23, ir=11, **weights
    )
    split(model, ["cut"], feeds=float_feeds(model, size=8), checked=False)


@pytest.mark.parametrize(
    ("node", "shape", "opset", "weights", "expected"),
    [
        ("cut = Unsqueeze<axes=[-1]>(x)", "3,2", 9, {}, [3, 2, 1]),
        ("cut = Squeeze<axes=[-1]>(x)", "3,1", 9, {}, [3]),
        ("cut = Slice(x, a, b)", "n,2", 10, {"a": [1], "b": [2]}, [None, 2]),
        ("cut = ConvTranspose<output_shape=[7,7]>(x, k)", "n,1,8,8", 18, {"k": (1, 2, 2, 2)}, ["n", 2, 7, 7]),
        ("cut = Range(a, b, k)", "1", 18, {"a": 0.5, "b": 20.5, "k": 0.5}, [40]),
        ("a, cut = SimplifiedLayerNormalization<axis=1>(x, k)", "2,3,4", 18, {"k": (3, 4)}, [2, 1, None]),
    ],
)
def test_a_reliable_size_is_still_declared(node, shape, opset, weights, expected):
    model = build(f"{node}  y = Neg(cut)", f"(float[{shape}] x) => (float[] y)", opset=opset, **weights)
    assert cut_shape(model, checked=False) == expected


def test_the_scores_of_attention_grow_with_a_dynamic_cache():
    body = "y, keys, values, cut = Attention(x, x, x, , past, past)  z = Neg(cut)"
    model = build(body, "(float[1,2,3,8] x, float[1,2,n,8] past) => (float[1,2,3,?] z)", opset=23, ir=11)
    assert cut_shape(model) == [1, 2, 3, None]


def test_two_nodes_that_share_constants_keep_their_own_shapes():
    body = "a = Slice(x, zero, one, zero)  b = Slice(x, zero, one, one)  y = Add(a, b)"
    _, last = split(build(body, "(float[3,5] x) => (float[3,5] y)", zero=[0], one=[1]), [["a", "b"]])
    assert [shape_of(value) for value in last.inputs.values()] == [[1, 5], [3, 1]]


def test_an_unreliable_size_inside_a_body_is_dynamic_outside_it():
    body = """s = SplitToSequence<keepdims=0>(x)
        m = SequenceMap<body = b (float[] p) => (float[] q) { q = Resize(p, "", k) }>(s)
        cut = SequenceAt(m, first)  y = Neg(cut)"""
    assert cut_shape(build(body, "(float[2,640] x) => (float[?] y)", k=[0.7], first=0)) == [None]


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_loop_may_carry_an_optional(is_plain):
    held = "optional(seq(float[2,4]))"
    body = f"""one = SequenceConstruct(x)  start = Optional(one)
        cut = Loop(n, , start) <body = b (int64 i, bool go, {held} held)
            => (bool again, {"seq(float[2,4])" if is_plain else held} r)
            {{ again = Identity(go)  v = OptionalGetElement(held)  more = SequenceInsert(v, x)
               r = {"Identity" if is_plain else "Optional"}(more) }}>
        all = {"Identity" if is_plain else "OptionalGetElement"}(cut)  y = ConcatFromSequence<axis=0>(all)"""
    _, last = split(build(body, "(float[2,4] x) => (float[?,4] y)", n=3), ["cut"])
    assert last.inputs["cut"].type.HasField("sequence_type" if is_plain else "optional_type")


def test_a_pooling_window_that_is_larger_than_its_input_leaves_the_size_dynamic():
    body = """cut = MaxPool<kernel_shape=[5], strides=[2], ceil_mode=1>(x)
        y = Concat<axis=2>(cut, x)"""
    assert cut_shape(build(body, "(float[1,1,3] x) => (float[1,1,?] y)")) == [1, 1, None]


def test_loops_within_loops_are_widened_together(monkeypatch):
    def nest(level):
        inner = f"g{level} = Concat<axis=0>(v{level}, row)"
        last = f"Loop(n, , g{level}) {nest(level + 1)}" if level < 12 else f"Identity(g{level})"
        signature = f"(int64 i{level}, bool c{level}, float[] v{level}) => (bool d{level}, float[] r{level})"
        return (
            f"<body = b{level} {signature} {{ d{level} = Identity(c{level})  {inner}  r{level} = {last} }}>"
        )

    calls, output_types = [], OpInference.output_types
    monkeypatch.setattr(OpInference, "output_types", lambda *given: calls.append(1) or output_types(*given))
    model = build(f"y = Loop(n, , x) {nest(1)}", "(float[2,4] x) => (float[?,4] y)", n=1, row=(1, 4))
    assert assert_types_hold(model, float_feeds(model))["y"].shape == (None, 4)
    assert len(calls) <= 3 * len(list(protos.all_nodes(model)))
