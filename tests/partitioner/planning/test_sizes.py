import itertools
import os
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import numpy_helper

from onnx_seam.graph.tensors import stored_bytes
from onnx_seam.util.notation import parse_size
from partitioner import SeamError, partition
from tests.support.judge import split
from tests.support.models import build, move_out, save


def layers(sizes):
    """A chain whose node i holds sizes[i] kB."""
    body = " ".join(f"t{i + 1} = Gather<axis=0>(k{i}, t{i})" for i in range(len(sizes)))
    weights = {f"k{i}": np.arange(125 * size) % 100 for i, size in enumerate(sizes)}
    return build(body, f"(int64[2] t0) => (int64[2] t{len(sizes)})", **weights)


def blocks(count):
    """Residual blocks that are sixteen times as wide inside as between them."""
    body = " ".join(
        f"u{i} = MatMul(t{i}, up{i})  r{i} = Tanh(u{i})  d{i} = MatMul(r{i}, "
        f"down{i})  t{i + 1} = Add(d{i}, t{i})"
        for i in range(count)
    )
    weights = {
        f"{kind}{i}": shape for i in range(count) for kind, shape in (("up", (8, 128)), ("down", (128, 8)))
    }
    return build(body, f"(float[n,8] t0) => (float[n,8] t{count})", **weights)


def on_disk(plan):
    return [
        sum(os.path.getsize(f"parts/{name}") for name in (part.file, *(d.file for d in part.data)))
        for part in plan.parts
    ]


@pytest.mark.slow
@settings(max_examples=50)
@given(st.lists(st.integers(1, 20), min_size=4, max_size=9), st.integers(2, 4))
def test_balanced_parts_are_within_the_stated_slack_of_the_best(sizes, count):
    splits = ((0, *cuts, len(sizes)) for cuts in itertools.combinations(range(1, len(sizes)), count - 1))
    best = min(max(sum(sizes[a:b]) for a, b in itertools.pairwise(cuts)) for cuts in splits)
    plan = partition(layers(sizes), parts=count, dry_run=True)
    assert len(plan.parts) == count
    assert max(part.weight_bytes for part in plan.parts) <= best * 1000 * 1.15 * 1.01 + 300


@settings(max_examples=50)
@given(st.lists(st.integers(1, 9), min_size=2, max_size=9), st.integers(9, 20))
def test_a_cap_gives_the_fewest_parts_of_a_chain(sizes, cap):
    fewest, load = 1, 0
    for size in sizes:
        fewest, load = (fewest + 1, size) if load + size > cap else (fewest, load + size)
    plan = partition(layers(sizes), max_size=cap * 1000 + 900, dry_run=True)
    assert plan.parts_lower_bound <= len(plan.parts) == fewest


@pytest.mark.parametrize(
    "options", [{"parts": 4}, {"parts": 3}, {"max_size": "30kB"}, {"parts": 4, "balance": "compute"}]
)
def test_cuts_fall_between_blocks(options):
    parts = split(blocks(11), **options)
    assert len(parts) >= 3 and all(
        len(part.inputs) == 1 and next(iter(part.inputs))[0] == "t" for part in parts
    )


def test_compute_and_weights_balance_differently():
    body = "a = Gather(table, x)  b = MatMul(a, k)  c = MatMul(b, k)  d = MatMul(c, k)  y = MatMul(d, k)"
    model = build(body, "(int64[64] x) => (float[64,32] y)", table=(1000, 32), k=(32, 32))
    first_nodes = [
        partition(model, parts=2, balance=by, dry_run=True).parts[0].nodes for by in ("weights", "compute")
    ]
    assert first_nodes == [1, 3]


@pytest.mark.parametrize("external", [False, True])
def test_the_cap_holds_to_the_byte(external):
    model = blocks(4)
    for tensor in model.graph.initializer if external else ():
        move_out(tensor, "weights.bin")
    source = save(model)
    exact = max(on_disk(partition(source, parts=2)))
    assert len(partition(source, max_size=exact, force=True).parts) == 2
    tighter = partition(source, max_size=exact - 1, force=True)
    assert len(tighter.parts) == 3 and max(on_disk(tighter)) < exact


def test_constants_and_duplicated_weights_count_towards_the_cap():
    model = build(
        "a = MatMul(x, tied)  b = MatMul(a, own)  y = MatMul(b, tied)",
        "(float[2,32] x) => (float[2,32] y)",
        tied=(32, 32),
        own=(32, 32),
    )
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["own"], value=model.graph.initializer.pop())
    )
    plan = partition(model, max_size="5kB")
    assert [part.duplicated_bytes for part in plan.parts] == [0, 0, 4096] and max(on_disk(plan)) <= 5000
    assert len(partition(model, max_size="9kB", force=True).parts) == 1


def test_a_weight_over_the_cap_is_named(refused):
    save(layers([1, 8, 1]))
    assert "the weight 'k1' of node 'Gather_t2' is 8,000 bytes" in refused(
        "partition", "model.onnx", "--max-size", "5kB"
    )


def test_sizes_combine_with_devices():
    parts = split(blocks(2), ops="npu=MatMul,Tanh", parts=6)
    assert len(parts) == 6 and all(part.ops == ["Add"] or "Add" not in part.ops for part in parts)
    capped = partition("model.onnx", ops="npu=MatMul,Tanh", max_size="5kB", force=True)
    assert len(capped.parts) == 6 and max(on_disk(capped)) <= 5000
    with pytest.raises(SeamError, match="the devices need 4"):
        partition("model.onnx", ops="npu=MatMul,Tanh", parts=3, dry_run=True)


def test_the_distance_from_the_lower_bound_is_reported(run):
    save(layers([10, 10, 10]))
    assert "33.3% above the lower bound" in run("partition", "model.onnx", "--parts", "2").out
    assert (
        "3 parts; the lower bound is 2" in run("partition", "model.onnx", "--max-size", "16kB", "--force").out
    )
    assert Path("parts/part_2.onnx").exists()


@pytest.mark.parametrize(
    ("text", "count"),
    [("200MB", 2 * 10**8), ("1.5 gb", 15 * 10**8), ("64MiB", 2**26), ("7", 7), (2e9, 2 * 10**9)],
)
def test_units_are_decimal_unless_they_say_otherwise(text, count):
    assert parse_size(text) == count


@pytest.mark.parametrize(
    "number", [number for number in onnx.TensorProto.DataType.values() if number not in (0, 8)]
)
def test_every_dtype_is_as_large_as_onnx_packs_it(number):
    tensor = numpy_helper.from_array(np.ones((3, 5), onnx.helper.tensor_dtype_to_np_dtype(number)))
    assert stored_bytes(tensor) == len(tensor.raw_data)


def test_strings_count_their_bytes_and_an_unknown_dtype_is_an_error():
    assert stored_bytes(numpy_helper.from_array(np.array(["ab", "\u00e9"], object))) == 4
    assert stored_bytes(numpy_helper.from_array(np.ones(15, ml_dtypes.int4))) == 8
    with pytest.raises(SeamError, match="unknown ONNX data type number 99"):
        stored_bytes(onnx.TensorProto(data_type=99, dims=[1]))


def test_weights_that_are_combined_before_use_can_be_spread_over_parts():
    weights = dict.fromkeys(("p", "q", "r"), (32, 32))
    model = build(
        "pq = Add(p, q)  all = Add(pq, r)  y = MatMul(x, all)",
        "(float[2,32] x) => (float[2,32] y)",
        **weights,
    )
    assert [part.weights for part in split(model, max_size="10kB")] == [{"p", "q"}, {"r"}]


def test_a_refusal_names_a_cap_that_is_enough():
    model = layers([4, 40, 8])
    with pytest.raises(SeamError, match="the weight 'k1'") as refusal:
        partition(model, max_size="2kB")
    assert partition(model, max_size=refusal.value.remedy.partition("above ")[2].partition(",")[0]).parts
