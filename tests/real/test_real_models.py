import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.inference import infer_types
from partitioner import partition
from tests.real.samples import SAMPLES, repeatable
from tests.support.availability import need_model
from tests.support.judge import (
    assert_chain_equals_source,
    assert_merges_again,
    part_files,
    run_plain,
    shape_of,
    views,
)
from tests.support.models import change_weight, noise, save
from tests.support.real_models import NPU_OPS
from verifier import verify

pytestmark = pytest.mark.real


@pytest.mark.parametrize("name", SAMPLES)
def test_named_cuts_are_exact_for_the_verifier_and_for_plain_onnxruntime(name):
    source = repeatable(name)
    graph = Graph(load_model(source))
    work = [index for index in graph.live if index not in graph.constant]
    places = [work[0]] if name == "silero" else work[len(work) // 4 : -1 : len(work) // 4][:3]
    plan = partition(source, cuts=[graph.writes[index][0] for index in places])
    assert all(tensor.shape is not None for part in plan.parts for tensor in part.inputs)
    assert verify(source, "parts", inputs=[SAMPLES[name]], exact=True).verdict == "exact"
    assert_chain_equals_source(source, "parts", SAMPLES[name])


@pytest.mark.parametrize("name", ["minilm_int8", "ocr_det", "piper"])
def test_no_npu_part_holds_another_op_and_plain_onnxruntime_agrees(name):
    source = repeatable(name)
    partition(source, ops={"npu": NPU_OPS})
    on_npu = {
        op
        for part, file in zip(views(), part_files("parts"), strict=True)
        if "npu" in file.name
        for op in part.ops
    }
    assert "Add" in on_npu and on_npu <= {*NPU_OPS, "Constant"}
    assert_chain_equals_source(source, "parts", SAMPLES[name])


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "silero"])
def test_every_inferred_type_holds_in_a_real_run(name):
    model = onnx.load(need_model(name))
    graph = Graph(load_model(need_model(name)))
    types = infer_types(graph)
    model.graph.output.extend(
        onnx.ValueInfoProto(name=tensor) for tensor in graph.producer if tensor not in graph.outputs
    )
    symbols = {}
    for tensor, value in (SAMPLES[name] | run_plain(model, SAMPLES[name])).items():
        spec = types[tensor]
        assert (spec.type_name(), len(spec.shape)) == (value.dtype.name, value.ndim), tensor
        for size, real in zip(spec.shape, value.shape, strict=True):
            assert real == (
                symbols.setdefault(size, real) if isinstance(size, str) else real if size is None else size
            ), tensor


def test_a_transformer_is_cut_on_its_residual_stream_and_stays_dynamic():
    partition(need_model("minilm"), parts=4)
    for part in views()[2:]:
        shapes = sorted(map(shape_of, part.inputs.values()), key=len)
        assert shapes == [["batch_size", "sequence_length", 384], ["batch_size", 1, 1, "sequence_length"]]


@pytest.mark.parametrize(
    ("name", "value"), [("silero", {"sr": 16000}), ("whisper_merged", {"use_cache_branch": 1})]
)
def test_a_model_inside_one_if_splits_in_three_and_merges_again(name, value):
    source = need_model(name)
    plan = partition(source, parts=3, value=value, weights="shared")
    assert min(part.weight_bytes for part in plan.parts) > source.stat().st_size / 20
    assert sum(file.stat().st_size for file in Path("parts").iterdir()) < source.stat().st_size
    assert verify(source, "parts", exact=True).verdict == "exact"
    feeds = SAMPLES.get(name) or whisper_step()
    assert_chain_equals_source(source, "parts", feeds)
    assert_merges_again(feeds, source, value=value)


def whisper_step():
    feeds = {"input_ids": np.array([[50258]]), "use_cache_branch": np.array([True])}
    for layer, side, kind in itertools.product(range(4), ("decoder", "encoder"), ("key", "value")):
        name = f"past_key_values.{layer}.{side}.{kind}"
        feeds[name] = noise(name, (1, 6, 5, 64))
    return feeds | {"encoder_hidden_states": noise("audio", (1, 5, 384))}


def test_zeroed_query_weights_are_caught_with_no_flags():
    source = need_model("minilm")
    partition(source, parts=3)
    query = next(node for node in views()[2].proto.graph.node if node.name.endswith("query/MatMul"))
    change_weight("parts/part_2.onnx", query.input[1], lambda weight: weight * 0)
    blame = verify(source, "parts").blame
    assert (blame.part, blame.node) == ("part_2.onnx", query.name)


@pytest.mark.parametrize("tool", ["onnxscript", "onnxslim", "onnxsim"])
def test_each_optimizer_gives_parts_that_verify(tool):
    for name, count in (("minilm", 3), ("silero", 2)):
        plan = partition(need_model(name), name, parts=count, optimize=tool)
        assert plan.parts[-1].optimization.nodes_after < plan.parts[-1].optimization.nodes_before
        assert verify(need_model(name), name).passed


def test_fixed_sizes_and_folding_give_an_npu_fewer_static_parts():
    sizes = {"batch_size": 1, "sequence_length": 16}
    plan = partition(
        need_model("minilm"), ops={"npu": NPU_OPS}, dim=sizes, optimize="onnxscript", optimize_when="before"
    )
    assert len(plan.parts) <= 78
    assert all(
        isinstance(size, int) for part in plan.parts for tensor in part.inputs for size in tensor.shape
    )
    assert verify(need_model("minilm"), "parts").passed


def test_openvino_runs_a_real_model_within_the_float32_preset():
    partition(need_model("minilm"), parts=3)
    result = verify(need_model("minilm"), "parts", backend="openvino", config="fp32", samples=1)
    assert result.verdict == "pass"
    assert result.notes == ["OpenVINO ran on CPU in f32"]


def test_a_quantized_model_passes_its_preset_and_not_that_of_float32():
    models = need_model("minilm"), need_model("minilm_int8")
    assert verify(*models).verdict == "pass"
    assert verify(*models, config="fp32").blame.is_spread


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("silero", {"parts": 3, "value": {"sr": 16000}}),
        pytest.param("whisper_merged", {"parts": 1}, marks=pytest.mark.exported),  # too slow for every run
        *(
            pytest.param(name, {"parts": 4}, marks=pytest.mark.exported)
            for name in ("smol_q4", "smol_fp32", "distilgpt2_cache")
        ),
    ],
)
def test_a_loop_is_exact_over_30_steps_with_no_other_flag(name, split):
    partition(need_model(name), **split)
    result = verify(need_model(name), "parts", steps=30)
    assert (result.verdict, result.warnings, len(result.steps.points)) == ("exact", [], 30)


@pytest.mark.exported
@pytest.mark.parametrize("names", [("distilgpt2", "distilgpt2_cache"), ("distilgpt2_cache", "distilgpt2")])
def test_a_decoder_with_a_cache_passes_against_its_export_without_one(names):
    result = verify(*map(need_model, names), steps=20, samples=1)
    assert (result.verdict, result.warnings, result.steps.token_agreement) == ("pass", [], 1)


def test_whisper_switches_branch_and_keeps_its_cross_caches():
    source = need_model("whisper_merged")
    result = verify(source, source, steps=3, inputs={"input_ids": [[50258, 50259]]})
    assert (result.verdict, result.warnings, len(result.steps.carried)) == ("exact", [], 16)
    shapes = result.to_frame().query("tensor == 'present.0.decoder.key'")["shape"]
    assert list(shapes) == ["[1,6,2,64]", "[1,6,3,64]", "[1,6,4,64]"]


@pytest.mark.exported
def test_an_attention_window_in_one_layer_is_blamed_on_that_node():
    source = need_model("smol_q4")
    partition(source, parts=4)
    part = onnx.load("parts/part_2.onnx", load_external_data=False)
    attention = [node for node in part.graph.node if node.op_type == "GroupQueryAttention"][3]
    next(item for item in attention.attribute if item.name == "local_window_size").i = 24
    save(part, "parts/part_2.onnx")
    assert verify(source, "parts", steps=30).blame.node == attention.name
