import numpy as np
import pytest

from tests.support.models import build, noise
from tests.support.rewriting import forms, plan_of, rewrite

WEIGHTS = {"g": (4,), "b": (4,), "c": (4,), "k": (3, 3, 1), "m": (4, 4), "qkv": (4, 12), "all": (12,)}
MASKS = {"mask": np.int32([[1, 1, 0], [1, 0, 0]]), "counts": np.int32([3, 1])}


def model(node, outputs="y"):
    results = ", ".join(f"float[] {name}" for name in outputs.split(", ") if name)
    io = f"(float[n,3,4] x, float[n,3,4] z, int32[n,3] mask, int32[n] counts) => ({results})"
    return build(f"{outputs} = com.microsoft.{node}", io, opset=17, domains={"com.microsoft": 1}, **WEIGHTS)


FEEDS = {name: noise(name, (2, 3, 4)) * 4 for name in "xz"} | MASKS


@pytest.mark.parametrize(
    ("node", "outputs", "ops"),
    [
        ("SkipLayerNormalization<epsilon=0.25>(x, z, g, b, c)", "y, , , sum", "Add Add LayerNormalization"),
        ("SkipSimplifiedLayerNormalization<epsilon=0.25>(x, z, g, b)", "y", "Add Add RMSNormalization"),
        ("Gelu(x)", "y", "Gelu"),
        ("BiasGelu(x, b)", "y", "Add Gelu"),
        ("FastGelu(x, b)", "y", "Add Gelu"),
        ("QuickGelu<alpha=1.0>(x)", "y", "Sigmoid Mul"),
        ("FusedMatMul<transA=1, alpha=0.5>(x, z)", "y", "Transpose MatMul Mul"),
        ("FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, z)", "y", "Transpose Transpose MatMul"),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1>(m, m, b)', "y", "Gemm LeakyRelu"),
        ('FusedConv<activation="Clip", activation_params=[-1.0, 2.0]>(x, k, , z)', "y", "Conv Add Clip"),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.3]>(x, k)', "y", "Conv HardSigmoid"),
    ],
)
def test_a_fused_op_is_spelt_in_standard_ones(node, outputs, ops):
    assert forms("as_standard_ops", model(node, outputs), FEEDS) == [ops]


@pytest.mark.parametrize(
    "node",
    [
        "Attention<num_heads=2>(x, qkv, all, mask)",
        "Attention<num_heads=2, scale=0.3, mask_filter_value=-20.0>(x, qkv, all, counts)",
        "MultiHeadAttention<num_heads=2>(x, z, z, all, mask)",
        "MultiHeadAttention<num_heads=2>(x, z, x)",
    ],
)
def test_attention_is_spelt_in_products(node):
    (found,) = forms("as_standard_ops", model(node), FEEDS)
    assert "Softmax MatMul" in found


@pytest.mark.parametrize(
    ("node", "outputs"),
    [
        ("SkipLayerNormalization(x, z, g, b)", "y, mean"),
        ("Attention<num_heads=2, unidirectional=1>(x, qkv, all)", "y"),
        ("MultiHeadAttention<num_heads=2>(x, z, z)", "y, keys, values"),
    ],
)
def test_an_op_that_does_more_stays(node, outputs):
    assert forms("as_standard_ops", model(node, outputs), FEEDS) == []


@pytest.mark.parametrize(
    ("node", "outputs", "ops"),
    [
        (
            "SkipSimplifiedLayerNormalization<epsilon=0.25>(x, z, g)",
            "y, , , sum",
            "Add Mul Concat LayerNormalization Slice",
        ),
        ("SkipLayerNormalization<epsilon=0.25>(x, z, g)", "y", "Add Sub Mul Div Sqrt ReduceMean"),
        ("FastGelu(x, b)", "y", "Add Mul Tanh"),
    ],
)
def test_a_device_without_the_standard_op_gets_a_form_that_it_has(node, outputs, ops):
    (part,) = plan_of(rewrite(model(node, outputs), ops, feeds=FEEDS))
    assert set(part.split()) == {"npu:", *ops.split()}


def test_an_old_encoder_of_any_length_has_its_mask_made_first():
    body = """a = com.microsoft.Attention<num_heads=2>(x, qkv, all, counts)
        h = com.microsoft.BiasGelu(a, b)  z = com.microsoft.Attention<num_heads=2>(h, qkv, all, counts)
        y = Add(z, x)"""
    io = "(float[2,length,4] x, int32[2] counts) => (float[2,length,4] y)"
    source = build(body, io, opset=11, domains={"com.microsoft": 1}, **WEIGHTS)
    inputs = [{name: FEEDS[name] for name in ("x", "counts")}]
    ops = "MatMul Add Mul Softmax Gelu Reshape Transpose"
    masks, rest = plan_of(rewrite(source, ops, feeds=FEEDS, inputs=inputs))
    assert "Range" in masks and rest.count("Softmax") == 2
