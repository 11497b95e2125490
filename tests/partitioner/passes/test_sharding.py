from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from partitioner import merge, partition
from tests.support.judge import run_chain, views
from tests.support.models import build, noise, save
from tests.support.rewriting import plan_of, rewrite, rules_of
from verifier import verify

CAP = 12_000
ROWS = "(float[n,32] x) => (float[n,250] y)"
IMAGES = "(float[1,32,3,3] x) => (float[1,c,h,w] y)"
IDS = "(int64[n] ids) => (float[n,32] y)"
EVERY_ROW = {"ids": np.arange(-250, 250)}
MICROSOFT = {"com.microsoft": 1}


def integers(name, shape, dtype=np.int8):
    return (noise(name, shape) * 127).astype(np.int8).view(dtype)


def sharded(model, cap=CAP, **options):
    """The model must not fit without sharding, and must with it. Return the bytes of all the parts."""
    assert model.ByteSize() > cap
    assert "shard_weight" in rules_of(rewrite(model, max_size=cap, **options))
    sizes = [file.stat().st_size for file in Path("parts").iterdir() if file.name != "manifest.json"]
    assert max(sizes) <= cap
    return sum(sizes)


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = MatMul(x, w)", {"w": (32, 250)}),
        ("t = Transpose(w)  p = MatMul(x, t)  y = Add(p, b)", {"w": (250, 32), "b": (250,)}),
        ("y = Gemm<alpha=0.5>(x, w, b)", {"w": (32, 250), "b": (1, 250)}),
        ("y = Gemm<transB=1>(x, w, b)", {"w": (250, 32), "b": (1,)}),
        (
            "b = MatMul(x, v)  c = Tile(b, r)  y = Gemm(x, w, c)",
            {"w": (32, 250), "v": (32, 2), "r": [1, 125]},
        ),
        ("t = Transpose(x)  p = MatMul(w, t)  y = Transpose(p)", {"w": (250, 32)}),
    ],
)
def test_a_product_is_sharded_by_its_outputs(body, weights):
    assert sharded(build(body, ROWS, **weights)) < 1.25 * 32 * 250 * 4


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ("axis=1", ()),
        ("axis=1", (250,)),
        ("axis=0", (32,)),
        ("axis=0, block_size=16", (2, 250)),
        ("axis=1, block_size=10", (32, 25)),
    ],
)
def test_a_quantized_weight_is_sharded_with_its_scales(settings, scale):
    weights = {"q": integers("q", (32, 250)), "s": noise("s", scale) / 100, "z": integers("z", scale)}
    sharded(
        build(
            f"w = DequantizeLinear<{settings}>(q, s, z)  y = MatMul(x, w)", ROWS, opset=21, ir=10, **weights
        ),
        6000,
    )


def test_four_bit_values_are_sharded_within_a_byte():
    model = build(
        "w = DequantizeLinear(q, s)  y = MatMul(x, w)", ROWS.replace("250", "251"), opset=21, ir=10, s=0.1
    )
    packed = integers("q", 16 * 251).tobytes()
    model.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, (32, 251), packed, raw=True))
    sharded(model, 3000)


@pytest.mark.parametrize(
    ("node", "weight", "bias"),
    [
        ("Conv<pads=[1,1,1,1]>", (25, 32, 3, 3), 25),
        ("Conv<group=4>", (100, 8, 3, 3), 100),
        ("ConvTranspose", (32, 25, 3, 3), 25),
    ],
)
def test_a_convolution_is_sharded_by_its_output_channels(node, weight, bias):
    sharded(build(f"y = {node}(x, w, b)", IMAGES, w=weight, b=(bias,)))


def test_matmul_n_bits_is_sharded_with_its_scales_and_zero_points():
    body = "y = com.microsoft.MatMulNBits<K=32, N=250, bits=4, block_size=16>(x, q, s, z)"
    weights = {"q": integers("q", (250, 2, 8), np.uint8), "s": (500,), "z": integers("z", 250, np.uint8)}
    sharded(build(body, ROWS, domains=MICROSOFT, **weights), 4000)
    merge("parts", "whole.onnx")
    for result in ("parts", "whole.onnx"):
        assert not any(line.startswith("quantised") for line in verify("model.onnx", result).change_summary)


@pytest.mark.parametrize("opset", [9, 18])
def test_a_table_is_sharded_by_rows_and_negative_indices_still_work(opset):
    sharded(build("y = Gather(w, ids)", IDS, opset=opset, w=(250, 32)), feeds=EVERY_ROW, tolerance=0)


def test_a_table_may_have_integers_and_be_read_along_another_axis():
    io = "(int32[a,b] ids) => (int8[4,a,b,8] y)"
    model = build("y = Gather<axis=1>(w, ids)", io, w=integers("w", (4, 250, 8)))
    sharded(model, 5000, feeds={"ids": np.arange(-250, 250, dtype=np.int32).reshape(2, -1)}, tolerance=0)


def test_a_block_quantized_table_is_sharded_by_rows():
    body = "y = com.microsoft.GatherBlockQuantized<block_size=16, bits=8>(q, ids, s)"
    model = build(body, IDS, domains=MICROSOFT, q=integers("q", (250, 32), np.uint8), s=(250, 2))
    sharded(model, 6000, feeds=EVERY_ROW, tolerance=0)


@pytest.mark.parametrize("index", [250, -251, -400])
def test_an_index_outside_the_table_is_still_an_error(index):
    partition(save(build("y = Gather(w, ids)", IDS, w=(250, 32))), max_size=CAP, rewrite=True)
    with pytest.raises(Exception, match="out of data bounds"):
        run_chain({"ids": np.array([index])})


def test_a_tied_weight_is_stored_once():
    io = "(int64[n] ids) => (float[n,2500] y)"
    model = build("e = Gather(w, ids)  t = Transpose(w)  y = MatMul(e, t)", io, w=(2500, 32))
    assert sharded(model, 100_000, feeds=EVERY_ROW, weights="shared") < 1.05 * model.ByteSize()


def test_a_weight_that_fits_is_left_whole():
    assert rules_of(rewrite(build("y = MatMul(x, w)", ROWS, w=(32, 250)), max_size=34_000)) == []


@pytest.mark.parametrize(
    ("ops", "plan"),
    [
        ('"MatMul", "Concat"', ["npu: MatMul", "npu: MatMul", "npu: MatMul Concat"]),
        ('"MatMul"', ["cpu: MatMul"]),
    ],
)
def test_a_device_gets_shards_only_if_it_can_join_them(ops, plan):
    profile = f"[devices.npu]\nops = [{ops}]\nmax_size = {CAP + 2000}"
    assert plan_of(rewrite(build("y = MatMul(x, w)", ROWS, w=(32, 250)), profile=profile)) == plan
    assert sum(len(view.weights) for view in views()) == len(plan)


@pytest.mark.parametrize("scales", [(), (100,)])
@pytest.mark.parametrize(
    ("node", "weight"),
    [
        ("QLinearMatMul(q, s, z, w, ws, wz, s, z)", (3, 3000)),
        ("QLinearConv(q, s, z, w, ws, wz, s, z, b)", (100, 32, 3, 3)),
        ("QLinearConv<group=4>(q, s, z, w, ws, wz, s, z, b)", (100, 8, 3, 3)),
    ],
)
def test_an_integer_op_is_sharded_with_its_scales(node, weight, scales):
    scales = scales and (max(weight),)
    weights = {
        "w": integers("w", weight),
        "ws": np.abs(noise("ws", scales)) / 100,
        "b": np.arange(100, dtype=np.int32),
    }
    weights |= {"wz": np.zeros(scales, np.int8), "s": 0.1, "z": np.array(128, np.uint8)}
    body = f"q = QuantizeLinear(x, s, z)  r = {node}  y = DequantizeLinear(r, s, z)"
    sharded(build(body, "(float[1,32,3,3] x) => (float[1,c,h,v] y)", **weights), 6000, tolerance=0)


def test_a_dynamically_quantized_convolution_is_sharded():
    body = "q, s, z = DynamicQuantizeLinear(x)  r = ConvInteger(q, w, z, wz)  y = Cast<to=1>(r)"
    weights = {"w": integers("w", (100, 32, 3, 3), np.uint8), "wz": np.array(7, np.uint8)}
    sharded(build(body, IMAGES, **weights), tolerance=0)


def test_a_weight_over_the_cap_is_refused_with_the_flag_to_try(refused):
    save(build("y = MatMul(x, w)", ROWS, w=(32, 250)))
    assert "add --rewrite" in refused("partition", "model.onnx", "--max-size", CAP)


@pytest.mark.parametrize("flags", [[], ["--rewrite"]])
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (build("y = Add(x, w)", "(float[32,250] x) => (float[32,250] y)", w=(32, 250)), "of type Add"),
        (build("y = Gather(w, ids)", IDS, opset=8, w=(250, 32)), "needs opset 9"),
        (build("y = MatMul(x, w)", "(float[1,4000] x) => (float[1,2] y)", w=(4000, 2)), "a cap of about 17."),
        (build("y = MatMul(x, w)", ROWS.replace(" x)", " x, float[32,250] w)"), w=(32, 250)), "overridden"),
    ],
)
def test_a_weight_that_cannot_be_sharded_is_refused_with_the_reason(refused, model, reason, flags):
    message = refused("partition", save(model), "--max-size", CAP, *flags)
    assert "the weight 'w'" in message and "--rewrite cannot shard it" in message and reason in message


@pytest.mark.parametrize("groups", [4, 32])
def test_a_grouped_conv_transpose_is_sharded_by_whole_groups(groups):
    body = f"y = ConvTranspose<group={groups}>(x, w, b)"
    sharded(build(body, IMAGES, w=(32, 16, 3, 3), b=(16 * groups,)))


@pytest.mark.parametrize(
    ("body", "weights", "reason"),
    [
        (
            "w = DequantizeLinear<axis=1, block_size=16>(q, s)  y = MatMul(x, w)",
            {"q": integers("q", (32, 250)), "s": (32, 16)},
            "250 values along the axis to cut do not fill whole blocks of 16",
        ),
        ("w = Tile(v, r)  y = MatMul(x, w)", {"v": (32, 125), "r": [1, 2]}, "by a node of type Tile"),
        ("y = Gemm<transB=1>(w, x)", {"w": (250, 32)}, "'x', is computed at run time"),
    ],
)
def test_the_reason_is_about_the_product_and_what_is_true_of_its_weight(refused, body, weights, reason):
    model = build(body, "(float[n,32] x) => (float[?,?] y)", opset=21, ir=10, **weights)
    assert reason in refused("partition", save(model), "--max-size", 8000, "--rewrite")
