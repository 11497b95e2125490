"""With a task, its agreement decides the verdict, the blame, the ranking and a plan."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization

from partitioner import SeamError, partition
from tests.support.calibration import Feeds
from tests.support.judge import run_plain
from tests.support.messages import kinds
from tests.support.models import build, normal, save
from tests.support.schemas import validate
from tests.support.stand_ins import SLOPPY, made_on
from verifier import verify
from verifier.api.verify import SetupNote
from verifier.suites.reader import read_suite
from verifier.suites.runner import run_case
from verifier.verdict.decision import Inconclusive

SAMPLES = [{"x": normal(8, 16, seed=seed)} for seed in range(6)]
IMAGES = [{"x": np.random.default_rng(seed).random((1, 3, 32, 32), np.float32)} for seed in range(4)]


def classifier(noise=0.0, gain=1.0):
    w = normal(16, 5) + noise * normal(16, 5, seed=1)
    body = "h = MatMul(x, w)  y = Tanh(h)  z = Mul(x, gain)"
    return build(body, "(float[8,16] x) => (float[8,5] y, float[8,16] z)", w=w / 4, gain=gain)


def share_of_equal_classes(first, second):
    picks = ([run_plain(model, each)["y"].argmax(1) for each in SAMPLES] for model in (first, second))
    return np.mean(np.equal(*picks))


def detector(bias=-1.5):
    """A YOLOv8 head of 21 anchors, whose boxes are up to 300 and whose scores are up to 1."""
    body = """f = Conv<strides=[1,1]>(x, k)  r = Reshape(f, rows)  t = MatMul(r, w)
        b = Slice(t, zero, four, one)  c = Slice(t, four, seven, one)
        moved = Tanh(b)  boxes = Add(moved, anchors)  logits = Add(c, bias)  scores = Sigmoid(logits)
        y = Concat<axis=1>(boxes, scores)"""
    anchors = np.float32([np.arange(21) * 14 + 10, np.arange(21) * 14 + 10, [12] * 21, [12] * 21])
    weights = {"k": normal(7, 3, 29, 29) / 25, "w": normal(16, 21) / 4, "anchors": anchors, "bias": bias}
    sizes = {"rows": [1, 7, 16], "zero": [0], "one": [1], "four": [4], "seven": [7]}
    return build(body, "(float[1,3,32,32] x) => (float[1,7,21] y)", **weights, **sizes)


def test_the_task_decides_its_output_and_the_others_keep_their_limits():
    source, noisy = classifier(), classifier(0.3)
    share, options = share_of_equal_classes(source, noisy), {"inputs": SAMPLES, "task": "y=classification"}
    result = verify(source, noisy, min_agreement=share, min_sqnr=60, **options)
    (task,) = result.tasks
    assert 0.5 < share < 1 and result.passed
    assert (task.kind, task.outputs, task.agreement) == ("classification", ["y"], share)
    stricter = verify(source, noisy, min_agreement=share + 0.01, **options)
    assert (stricter.verdict, stricter.blame.tensor) == ("fail", "h")
    assert verify(source, classifier(0.3, 1.1), min_agreement=share, **options).blame.tensor == "z"


def test_without_a_limit_the_task_is_only_reported():
    result = verify(classifier(), classifier(0.01), inputs=SAMPLES, task={"y": "classification"})
    assert result.verdict == "fail" and result.tasks[0].agreement > 0.9
    assert SetupNote.TASK_NOT_JUDGED in kinds(result.notes)
    with pytest.raises(SeamError, match="none was named"):
        verify(classifier(), classifier(), min_agreement=0.9)


def test_a_top_k_of_every_class_shows_nothing():
    result = verify(
        classifier(),
        classifier(0.3),
        inputs=SAMPLES,
        task="y=classification:k=5",
        min_agreement=0.9,
        min_sqnr=60,
    )
    assert kinds(result.advice) == [Inconclusive.IDLE_TASK] and not result.passed


def test_min_top1_is_the_same_metric():
    source, noisy = classifier(), classifier(0.3)
    first = verify(source, noisy, inputs=SAMPLES, min_top1=0.5).tasks[0]
    assert (first.kind, first.agreement) == ("classification", share_of_equal_classes(source, noisy))


def test_a_nan_fails_whatever_the_task_says():
    broken = classifier()
    broken.graph.node[1].op_type = "Log"
    assert not verify(classifier(), broken, inputs=SAMPLES, task="y=classification", min_agreement=0).passed


def test_a_boundary_is_left_to_the_task():
    partition(save(classifier(0.1)), cuts="h")
    result = verify(
        classifier(), "parts", inputs=SAMPLES, task=["y=classification", "z=embedding"], min_agreement=0.7
    )
    assert result.passed and [task.kind for task in result.tasks] == ["classification", "embedding"]


def test_no_detection_in_the_source_is_inconclusive():
    options = {"inputs": IMAGES, "task": "detection", "min_agreement": 0.9}
    result = verify(detector(-20.0), detector(-21.0), **options)
    assert (result.verdict, kinds(result.advice), result.tasks[0].agreement) == (
        "inconclusive",
        [Inconclusive.IDLE_TASK],
        None,
    )
    assert verify(detector(-20.0), detector(-20.0), **options).verdict == "exact"
    assert verify(detector(-20.0), detector(), **options).verdict == "fail"


def test_the_quantizer_that_joins_scores_with_boxes_is_blamed_ranked_first_and_drawn():
    quantization.quantize_static(
        save(detector()),
        "int8.onnx",
        Feeds(IMAGES),
        op_types_to_quantize=["Conv", "MatMul", "Concat"],
        reduce_range=True,
    )
    options = {"inputs": IMAGES, "min_agreement": 0.95, "report": "out"}
    result = verify("model.onnx", "int8.onnx", task="detection", layers=True, **options)
    assert min(row.metrics.sqnr_db for row in result.rows) > 30
    assert (result.verdict, result.blame.op, result.layers.costly[0].op) == ("fail", "Concat", "Concat")
    assert result.layers.costly[0].agreement < 0.8 < result.layers.curve[1].agreement
    validate("out/report.json", "report")
    (record,) = json.loads(Path("out/report.json").read_text())["tasks"]
    assert record["agreement"] == result.tasks[0].agreement and record["worst"]
    page = Path("out/report.html").read_text()
    assert 'class="box lost' in page and "data:image" not in page
    verify("model.onnx", "int8.onnx", task="detection:embed_images=1", **options)
    assert "data:image/jpeg" in Path("out/report.html").read_text()
    assert "base64" not in Path("out/report.json").read_text()


def test_the_page_shows_masks_and_both_decodings_as_text():
    io = "(float[1,3,32,32] x) => (float[1,3,32,32] y, float[1,96,32] t)"
    body = "y = Add(x, b)  t = Reshape(y, frames)"
    source, other = (build(body, io, b=normal(32) * gain, frames=[1, 96, 32]) for gain in (0, 0.2))
    other.graph.initializer[0].CopyFrom(build(body, io, b=normal(3, 1, 32) / 9).graph.initializer[0])
    Path("keys.txt").write_text("\n".join(f"<{at}>" for at in range(31)))
    verify(source, other, inputs=IMAGES, task=["y=segmentation", "t=ctc:alphabet=keys.txt"], report="out")
    page = Path("out/report.html").read_text()
    assert re.search(r'<path class="fail" d="M\d', page) and "<del>" in page and not re.search(r"<\d+>", page)


def halved_error(reference, candidate, inputs):
    return 1 - np.abs(reference["z"] - candidate["z"]).sum() / np.abs(inputs["x"]).sum() / 2


@pytest.mark.parametrize("task", [halved_error, f"{__name__}:halved_error"], ids=["itself", "by name"])
def test_a_function_gets_both_sides_and_the_inputs(task):
    result = verify(classifier(), classifier(gain=1.1), inputs=SAMPLES, task=task, min_agreement=0.96)
    assert (result.verdict, result.blame.tensor) == ("fail", "z")
    assert result.tasks[0].agreement == pytest.approx(0.95)


@pytest.mark.parametrize("body", ["raise SystemExit", "return float('nan')", "return 'good'"])
def test_a_function_that_goes_wrong_decides_nothing(body, refused, request, monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    module = f"own_{request.node.callspec.indices['body']}"
    Path(f"{module}.py").write_text(f"def score(reference, candidate, inputs):\n    {body}")
    assert f"the task {module}:score" in refused(
        "verify", save(classifier()), "model.onnx", "--task", f"{module}:score"
    )


@pytest.mark.slow
def test_workers_give_the_same_figure():
    save(detector()), save(detector(-1.7), "other.onnx")
    options = {"inputs": IMAGES, "task": "detection", "min_agreement": 0.5}
    serial, spread = (verify("model.onnx", "other.onnx", jobs=jobs, **options).tasks for jobs in (1, 2))
    assert serial == spread and serial[0].agreement < 1


@pytest.mark.slow
def test_partition_moves_only_what_the_task_needs_and_its_plan_passes():
    options = {
        "backend": SLOPPY,
        "provider": "npu=sim:moved=0.3,logits=0.9",
        "inputs": IMAGES,
        "task": "detection",
    }
    manifest = partition(save(detector()), min_agreement=0.95, **options)
    assert "moved" in made_on("npu") and "logits" not in made_on("npu")
    assert "--task detection --min-agreement 0.95" in " ".join(manifest.verify_flags)
    assert verify("model.onnx", "parts", min_agreement=0.95, **options).passed
    with pytest.raises(SeamError, match="detects nothing"):
        partition(save(detector(-40.0)), "idle", min_agreement=0.95, **options | {"provider": None})


def test_a_suite_takes_a_task_and_its_baseline_holds_the_agreement():
    np.savez("x.npz", x=np.stack([each["x"] for each in SAMPLES]).reshape(-1, 16)[:8])
    save(classifier())

    def failure(noise, task='"y=embedding"', update=False):
        save(classifier(noise), "part.onnx")
        Path("s.seam.toml").write_text(
            f'[[case]]\nsource = "model.onnx"\nparts = "part.onnx"\ninputs = "x.npz"\ntask = {task}\n'
            "min_agreement = 0.5\nmin_sqnr = 60\nbaseline = { error_slack = 9 }"
        )
        (case,) = read_suite(Path("s.seam.toml").absolute())
        return run_case(case, Path("out"), Path("stored.json"), update).failure

    assert failure(0.05, update=True) == failure(0.06) == ""
    assert "the agreement on embedding of y went from" in failure(0.4)
    with pytest.raises(SeamError, match="may not name a function"):
        failure(0.05, task='{ y = "os:system" }')


def test_the_channels_that_a_detection_does_not_read_keep_their_limits():
    def with_keypoints(gain):
        model = detector()
        model.graph.node[-1].input.append("points")
        model.graph.node.insert(-1, helper.make_node("Mul", ["boxes", "gain"], ["points"]))
        model.graph.initializer.append(numpy_helper.from_array(np.float32(gain), "gain"))
        model.graph.output[0].type.tensor_type.shape.dim[1].dim_value = 11
        return model

    options = {"inputs": IMAGES, "task": "detection", "min_agreement": 0.95, "min_sqnr": 20}
    near, far = (verify(with_keypoints(1), with_keypoints(gain), **options) for gain in (1.01, 0.5))
    assert near.passed and "4 further channels" in near.tasks[0].reading
    assert (far.verdict, far.tasks[0].agreement, far.blame.tensor) == ("fail", 1, "points")
