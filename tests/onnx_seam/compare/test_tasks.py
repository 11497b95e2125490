"""Each kind of task, on outputs whose agreement can be worked out by hand."""

import numpy as np
import pytest

from onnx_seam.compare.tasks.agreement import Agreement
from onnx_seam.compare.tasks.base import Example
from onnx_seam.compare.tasks.reader import read_requests, read_tasks
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.util.errors import SeamError
from onnx_seam.util.option_groups import TaskOptions
from tests.support.models import build, normal

F = np.float32
IMAGE = {"image": np.zeros((1, 3, 64, 64), F)}
# Two cats and a dog. The parts keep the first cat, move the second too far, and call the dog a cat.
TRUTH = [(10, 10, 30, 30, 0.9, 0), (40, 40, 60, 60, 0.8, 0), (5, 40, 25, 60, 0.7, 1)]
FOUND = [(5, 40, 25, 60, 0.7, 0), (11, 10, 31, 30, 0.6, 0), (49, 40, 69, 60, 0.8, 0)]


def task_of(text, outputs, inputs=IMAGE):
    source = Graph(load_model(build("y = Neg(x)")))
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    (task,) = read_tasks(read_requests(TaskOptions(text)), Example(source, inputs, outputs))
    return task


def agreement(text, ref, got, inputs=IMAGE):
    ref, got = (each if isinstance(each, dict) else {"y": each} for each in (ref, got))
    task = task_of(text, ref, inputs)
    return task.agreement(task.score(ref, got, inputs).counts)


def centered(rows):
    corners = np.array(rows, F)[:, :4]
    return np.concatenate([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]], 1)


def head(rows, anchors, objectness=False):
    """Each object has a second, weaker anchor, which suppression must drop."""
    table = np.zeros((anchors, 7 + objectness), F)
    table[:, :4], table[:, 4:] = 8, 0.01
    for at, (box, (*_, score, label)) in enumerate(zip(centered(rows), rows, strict=True)):
        for anchor, shift, weight in ((at, 0, score), (at + 20, 1, score / 2)):
            table[anchor, :4] = box + shift
            table[anchor, 4 + objectness + label] = 1 if objectness else weight
            table[anchor, 4] = weight if objectness else table[anchor, 4]
    return table[None]


def queries(rows, softmax):
    boxes, logits = np.tile(F([0.5, 0.5, 0.1, 0.1]), (10, 1)), np.full((10, 3), -6, F)
    logits[len(rows) :, -1] = 6 if softmax else -6
    boxes[: len(rows)] = centered(rows) / 100
    for at, (*_, label) in enumerate(rows):
        logits[at, label] = 2
    return {"logits": logits[None], "pred_boxes": boxes[None]}


def triple(rows):
    table = np.array(rows, F)
    return {"a": table[:, :4], "b": table[:, 5].astype(np.int64), "c": table[:, 4]}


LAYOUTS = {
    "YOLOv8 head": lambda rows: head(rows, 84).transpose(0, 2, 1),
    "YOLOv8 head with 3 classes along axis 2": lambda rows: head(rows, 50),
    "YOLOv5 head with 3": lambda rows: head(rows, 252, objectness=True),
    "YOLOv5 head with 3 classes along axis 2": lambda rows: head(rows, 50, objectness=True),
    "rows of x1,y1,x2,y2,score,class": lambda rows: np.array([[*rows, (0,) * 6]], F),
    "rows of class,score,x1": lambda rows: np.array(rows, F)[:, [5, 4, 0, 1, 2, 3]],
    "rows of batch,x1": lambda rows: np.insert(np.array(rows, F)[:, [0, 1, 2, 3, 5, 4]], 0, 0, 1),
    "after a softmax, the last class for no object": lambda rows: queries(rows, softmax=True),
    "cx,cy,w,h in 'pred_boxes', scores in 'logits' after a sigmoid": lambda rows: queries(
        rows, softmax=False
    ),
    "x1,y1,x2,y2 in 'a', scores in 'c', labels in 'b'": triple,
}


@pytest.mark.parametrize("reading", LAYOUTS)
def test_detections_are_matched_by_class_and_overlap_in_every_layout(reading):
    encode = LAYOUTS[reading]
    assert reading in task_of("detection", encode(TRUTH)).reading
    assert agreement("detection", encode(TRUTH), encode(TRUTH[::-1])) == 1
    assert agreement("detection", encode(TRUTH), encode(FOUND)) == pytest.approx(2 * 1 / (3 + 3))
    assert agreement("detection", encode(TRUTH), encode(TRUTH[:2])) == pytest.approx(2 * 2 / (3 + 2))
    # The second cat overlaps by 11 / 29.
    assert agreement("detection:iou=0.37", encode(TRUTH), encode(FOUND)) == pytest.approx(2 * 2 / 6)


def test_a_detection_matches_only_one_and_the_threshold_can_be_set():
    ref, got = np.array(TRUTH[:1], F), np.array([TRUTH[0], (*TRUTH[0][:4], 0.3, 0)], F)
    assert agreement("detection", ref, got) == pytest.approx(2 / 3)
    assert agreement("detection:score=0.5", ref, got) == agreement("detection:nms=0.5", ref, got) == 1
    assert agreement("detection", ref[:0], ref[:0]) is None and agreement("detection", ref[:0], ref) == 0


def test_boxes_of_one_image_do_not_match_those_of_another():
    ref = np.array([[TRUTH[0]], [TRUTH[1]]], F)
    assert agreement("detection", ref, ref[::-1]) == 0


def test_classification_counts_rows_and_top_k_asks_for_the_sources_class():
    ref, got = (
        F([[3, 2, 1], [1, 2, 3], [1, 3, 2], [3, 1, 2]]),
        F([[3, 2, 1], [1, 3, 2], [3, 1, 2], [1, 1, 1]]),
    )
    inputs = {"x": np.zeros((4, 5), F)}
    assert [agreement(f"classification:k={k}", ref, got, inputs) for k in (1, 2, 3)] == [0.5, 0.75, 1]
    assert agreement("classification", ref[..., None, None], got[..., None, None], inputs) == 0.5
    assert agreement("classification", ref.argmax(1), got.argmax(1), inputs) == 0.5
    assert agreement("classification", F([[0.2], [0.6]]), F([[0.4], [0.4]]), {"x": ref[:2]}) == 0.5
    masked = {"attention_mask": np.array([[1, 1, 0, 0]])}
    assert agreement("classification", ref[None, [0, 1, 2, 2]], got[None, [0, 1, 2, 2]], masked) == 0.5


LABELS = np.repeat([[0, 0, 1, 1, 2, 2, 2, 2]], 8, 0)[None], np.repeat([[0, 1, 1, 1, 2, 2, 2, 3]], 8, 0)[None]


@pytest.mark.parametrize(
    "encode",
    [
        lambda each: each,
        lambda each: np.eye(4, dtype=F)[each],
        lambda each: np.moveaxis(np.eye(4, dtype=F)[each], -1, 1),
    ],
    ids=["labels", "classes last", "classes first"],
)
def test_segmentation_is_the_mean_iou_over_the_classes_of_either_side(encode):
    assert agreement("segmentation", *map(encode, LABELS)) == pytest.approx((1 / 2 + 2 / 3 + 3 / 4 + 0) / 4)


@pytest.mark.parametrize(
    ("low", "high", "option"), [(0.1, 0.9, ""), (-3, 0.2, ""), (0.1, 0.4, ":threshold=0.3")]
)
def test_one_channel_is_two_classes(low, high, option):
    ref, got = (np.where(each > 0, F(high), F(low))[:, None] for each in LABELS)
    assert agreement(f"segmentation{option}", ref, got) == pytest.approx((1 / 2 + 6 / 7) / 2)


def test_a_segmentation_takes_one_decision_for_each_pixel():
    scores = {"y": normal(1, 3, 8, 8)}
    task = task_of("segmentation", scores)
    assert task.decisions(task.score(scores, scores, IMAGE).counts) == 64


def test_embeddings_are_pooled_over_the_mask_by_default():
    ref, got = F([[[1, 0], [0, 1], [9, 9]]]), F([[[1, 0], [1, 0], [-9, 9]]])
    inputs = {"ids": np.array([[5, 6, 0]]), "attention_mask": np.array([[1, 1, 0]])}
    figures = [
        agreement(f"embedding{each}", ref, got, inputs) for each in ("", ":pooling=first", ":pooling=none")
    ]
    assert figures == pytest.approx([0.5**0.5, 1, 0.5])
    assert agreement("embedding", ref[0], got[0], {}) == pytest.approx(1 / 3)


def frames(text, blank):
    """A dash is the blank, which is the first class or the last."""
    symbols = "-abc" if blank == 0 else "abc-"
    return np.eye(4, dtype=F)[[symbols.index(each) for each in text]][None]


@pytest.mark.parametrize("blank", [0, 3])
@pytest.mark.parametrize("is_time_first", [False, True])
def test_text_is_decoded_greedily_and_compared_by_edits(blank, is_time_first):
    ref, got = (frames(each, blank) for each in ("aa-ab--c--", "-aaabb----"))  # aabc and ab
    ref, got = (each.transpose(1, 0, 2) if is_time_first else each for each in (ref, got))
    assert agreement("ctc", ref, got) == agreement(f"ctc:blank={blank}", ref, got) == 1 - 2 / 4
    other_blank = f"ctc:blank={'-abc'.index('a') if blank == 0 else 0}"  # a: -b-c- and -b-
    assert agreement(other_blank, ref, got) == pytest.approx(1 - 2 / 5)


@pytest.mark.parametrize("text", ["a\nb\nc\n", "\ufeffa\r\nb\r\nc", "-\na\nb\nc\n\n"])
def test_an_alphabet_spells_the_decodings(text, tmp_path):
    (tmp_path / "keys.txt").write_bytes(text.encode())
    ref, got = {"y": frames("a-ab-c", 0)}, {"y": frames("a--b--", 0)}
    assert task_of("ctc:alphabet=keys.txt", ref).score(ref, got, IMAGE).view.texts == ("aabc", "ab")


@pytest.mark.parametrize(
    ("text", "outputs", "words"),
    [
        ("detektion", normal(1, 4), "Did you mean 'detection'"),
        ("detection:scor=1", normal(1, 4), "Did you mean 'score'"),
        ("detection:score=2", normal(1, 4), "from 0 to 1"),
        ("z=classification", normal(1, 4), "not an output"),
        ("classification:k=9", normal(1, 4), "from 1 to 4"),
        ("detection", normal(1, 20, 100), "cannot be read for detection"),
        ("detection", np.full((1, 8, 8), 0.5, F), "layout=yolov8 or"),
        ("detection", {"boxes": normal(1, 50, 4), "logits": normal(1, 50, 9) + 3}, "activation=softmax or"),
        ("embedding", {"a": normal(1, 4, 8), "b": normal(1, 8)}, "--task a=embedding or --task b=embedding"),
        ("segmentation", normal(1, 8, 8, 8), "axis=1 or"),
        ("classification", normal(1, 8, 8, 8), "axis=1 or"),
        ("ctc", normal(5, 7, 8), "layout=btc or"),
    ],
)
def test_what_cannot_be_worked_out_is_asked_for(text, outputs, words):
    with pytest.raises(SeamError, match=words):
        task_of(text, outputs)


def test_the_standard_error_of_a_mean_is_the_textbooks_however_samples_are_merged():
    ref, inputs = {"y": F([[1, 0]])}, {}
    task, angles = task_of("embedding", ref, inputs), np.linspace(0, 1, 20)
    whole, halves = Agreement(task, None), [Agreement(task, None), Agreement(task, None)]
    for number, angle in enumerate(angles):
        score = task.score(ref, {"y": np.array([[np.cos(angle), np.sin(angle)]])}, inputs)
        for metric in (whole, halves[number // 10]):
            metric.update(number, None, score)
    halves[0].merge(halves[1])
    cosines = np.cos(angles)
    assert (whole.value, whole.standard_error) == pytest.approx(
        (cosines.mean(), cosines.std(ddof=1) / 20**0.5)
    )
    assert (halves[0].value, halves[0].worst) == (whole.value, whole.worst) and whole.worst[0].sample == 19


IS_TOKEN = np.array([[1, 1, 0, 0], [1, 1, 1, 1]], bool)


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": IS_TOKEN.astype(int)},
        {"attention_mask": F(IS_TOKEN - 1) * 10000},
        {"attention_mask": F(IS_TOKEN - 1)[:, None, None] * 10000},
        {"src_key_padding_mask": ~IS_TOKEN},
        {"input_mask": IS_TOKEN},
    ],
)
def test_only_tokens_count_whichever_way_a_mask_marks_them(inputs):
    ref = normal(2, 4, 5)
    wrong_padding, wrong_token = np.where(IS_TOKEN[..., None], ref, -ref), ref.copy()
    wrong_token[0, 1] *= -1
    assert agreement("classification", ref, wrong_padding, inputs) == 1
    assert agreement("classification", ref, wrong_token, inputs) == 5 / 6
    assert agreement("embedding:pooling=none", ref, wrong_token, inputs) == pytest.approx(4 / 6)
    assert agreement("classification:mask=none", ref, wrong_padding, inputs) == 6 / 8


def test_a_later_sample_may_rule_a_reading_out():
    task = task_of("classification", F([[0.7]]))
    task.require_fit({"y": F([[0.1]])})
    with pytest.raises(SeamError, match="threshold=0"):
        task.require_fit({"y": F([[-2.2]])})
    empty, labels = np.zeros((1, 64, 64), F), np.repeat(F([0, 1, 2, 3]), 1024).reshape(1, 64, 64)
    task = task_of("segmentation", empty)
    task.require_fit({"y": labels})
    assert (
        task.agreement(task.score({"y": labels}, {"y": labels.clip(0, 1)}, IMAGE).counts) == (1 + 1 / 3) / 4
    )


def test_an_angle_beside_the_classes_is_not_one_of_them():
    def with_angle(rows):
        return np.concatenate([head(rows, 84), np.full((1, 84, 1), 0.9, F)], 2).transpose(0, 2, 1)

    assert agreement("detection", with_angle(TRUTH), with_angle(FOUND)) == pytest.approx(1 / 3)
    assert "with 2 classes" in task_of("detection:classes=2", with_angle(TRUTH)).reading


@pytest.mark.parametrize(
    "layout",
    [
        lambda rows: {"dets": F(rows)[None, :, :5], "labels": np.int64(rows)[None, :, 5]},
        lambda rows: {"y": np.insert(F(rows)[:, [5, 4, 0, 1, 2, 3]], 0, 0, 1)[None, None]},
    ],
    ids=["MMDeploy", "Caffe"],
)
def test_further_layouts_of_rows(layout):
    assert agreement("detection", layout(TRUTH), layout(FOUND)) == pytest.approx(1 / 3)


def test_a_count_of_detections_is_part_of_the_task():
    ref, fewer = (triple(TRUTH) | {"num_detections": F([count])} for count in (3, 2))
    assert "num_detections" in task_of("detection", ref).outputs
    assert agreement("detection", ref, fewer) == 4 / 5


def test_scores_with_the_classes_before_the_time_are_told_by_the_blank():
    ref, got = (
        np.eye(6, dtype=F)[np.array(frames)].T[None]
        for frames in ([0, 3, 0, 0, 4, 0, 0, 2], [0, 3, 0, 0, 0, 0, 0, 2])
    )
    ref, got = (each + F(np.random.default_rng(0).uniform(0, 0.1, each.shape)) for each in (ref, got))
    assert agreement("ctc", ref, got) == pytest.approx(2 / 3)


def test_a_line_full_of_text_keeps_its_classes_last_though_most_of_them_peak_in_the_last_frame():
    ref, got = (
        np.eye(50, dtype=F)[np.array(frames)][None] * 9 for frames in ([3, 4, 5, 6, 0], [3, 4, 7, 6, 0])
    )
    ref[:, -1] += 0.1
    assert agreement("ctc", ref, got) == 3 / 4


def test_padding_does_not_count_among_labels_whatever_the_mask_is_called():
    body = """f = Cast<to=1>(in1)  g = Sub(one, f)  h = Mul(g, low)  u = Unsqueeze(h, axis)
        t = Transpose<perm=[0,2,1]>(x)  p = MatMul(x, t)  s = Add(p, u)  a = Softmax(s)  v = MatMul(a, x)
        y = ArgMax<axis=2, keepdims=0>(v)"""
    io = "(float[1,4,8] x, int64[1,4] in1) => (int64[1,4] y)"
    source = Graph(load_model(build(body, io, one=1.0, low=-1e9, axis=np.array([1]))))
    inputs = {"x": np.zeros((1, 4, 8), F), "in1": np.array([[0, 0, 1, 1]])}
    ref, got = {"y": np.array([[5, 5, 1, 2]])}, {"y": np.array([[5, 5, 1, 3]])}
    for text in ("classification", "classification:mask=in1"):
        (task,) = read_tasks(read_requests(TaskOptions(text)), Example(source, inputs, ref))
        assert task.agreement(task.score(ref, got, inputs).counts) == 0.5


def test_a_mask_hides_no_class_of_a_multi_label_classifier_that_has_as_many_as_tokens():
    ref, got = F([[0.9, 0.1, 0.9, 0.9]]), F([[0.9, 0.1, 0.1, 0.1]])
    assert (
        agreement("classification:threshold=0.5", ref, got, {"attention_mask": np.array([[1, 1, 0, 0]])})
        == 0.5
    )
