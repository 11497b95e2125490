"""python -m benchmarks.task_agreement [MODEL ...]: check each kind of task against another implementation.

Each real model is quantised, and plain onnxruntime runs both forms on realistic inputs. The agreement that
`verify --task` gives is set beside that of pycocotools, jiwer or scikit-learn. It exits 1 if they differ.
"""

import contextlib
import io
import itertools
import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import jiwer
import numpy as np
import onnx
from onnx import helper
from onnxruntime import quantization
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn import metrics

from benchmarks import realistic
from benchmarks.campaign.conversions import with_initializers
from tests.support.calibration import Feeds
from tests.support.judge import run_session, session
from tests.support.real_models import real_model
from verifier import verify


def detections(head):
    """Decode a YOLOv8 head, with onnxruntime's NonMaxSuppression on each anchor's best class."""
    boxes, scores = head[:, :4].transpose(0, 2, 1), head[:, 4:]
    best = np.where(np.arange(scores.shape[1])[:, None] == scores.argmax(1), scores, 0)
    feeds = {"boxes": boxes, "scores": best, "most": np.int64([1000]), "iou": np.float32([0.45])}
    feeds["least"] = np.float32([0.25])
    node = helper.make_node("NonMaxSuppression", feeds, ["kept"], center_point_box=1)
    inputs = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), None)
        for n, v in feeds.items()
    ]
    graph = helper.make_graph([node], "nms", inputs, [onnx.ValueInfoProto(name="kept")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    for _, label, anchor in run_session(session(model), feeds)["kept"].tolist():
        x, y, width, height = boxes[0, anchor].tolist()
        box = [x - width / 2, y - height / 2, width, height]
        yield {
            "category_id": label,
            "bbox": box,
            "area": width * height,
            "iscrowd": 0,
            "score": float(best[0, label, anchor]),
        }


def coco_f1(ref, got, _):
    def dataset(heads):
        found = [each | {"image_id": at} for at, head in enumerate(heads) for each in detections(head)]
        coco = COCO()
        coco.dataset = {
            "images": [{"id": at} for at in range(len(heads))],
            "categories": [{"id": label} for label in range(heads[0].shape[1] - 4)],
            "annotations": [each | {"id": number} for number, each in enumerate(found, 1)],
        }
        coco.createIndex()
        return coco

    with contextlib.redirect_stdout(io.StringIO()):
        matching = COCOeval(dataset(ref), dataset(got), "bbox")
        matching.params.iouThrs, matching.params.areaRng = [0.5], [[0, 1e10]]
        matching.evaluate()
    matched = sum(np.count_nonzero(each["dtMatches"]) for each in matching.evalImgs if each)
    return 2 * matched / (len(matching.cocoGt.anns) + len(matching.cocoDt.anns))


def top_k(k):
    def accuracy(ref, got, _):
        labels, scores = np.concatenate(ref).argmax(1), np.concatenate(got).astype(float)
        scores -= np.arange(scores.shape[1]) * 1e-9  # of equal scores, it would take the last
        return metrics.top_k_accuracy_score(labels, scores, k=k, labels=range(scores.shape[1]))

    return accuracy


def mean_iou(ref, got, _):
    return metrics.jaccard_score(np.ravel(ref) > 0.5, np.ravel(got) > 0.5, average="macro")


def mean_cosine(ref, got, samples):
    def pooled(values):
        masks = (sample["attention_mask"][..., None] for sample in samples)
        return np.concatenate(
            [(value * mask).sum(1) / mask.sum(1) for value, mask in zip(values, masks, strict=True)]
        )

    return np.diag(metrics.pairwise.cosine_similarity(pooled(ref), pooled(got))).mean()


def one_minus_cer(ref, got, _):
    def texts(values):
        runs = (itertools.groupby(value[0].argmax(-1)) for value in values)
        return ["".join(chr(0x4E00 + label) for label, _ in each if label) for each in runs]

    return 1 - jiwer.cer(texts(ref), texts(got))


CHECKS = {
    "yolo": [("detection", "pycocotools", coco_f1)],
    "resnet50": [
        ("classification", "scikit-learn", top_k(1)),
        ("classification:k=3", "scikit-learn", top_k(3)),
    ],
    "ocr_det": [("segmentation", "scikit-learn", mean_iou)],
    "minilm": [("embedding", "scikit-learn", mean_cosine)],
    "ocr_rec": [("ctc", "jiwer", one_minus_cer)],
}


def quantize(name, samples, path):
    """Roughly, so that the figures are not all 1."""
    onnx.save(with_initializers(onnx.load(real_model(name))), path)
    if name == "minilm":
        quantization.quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    else:
        options = {
            "op_types_to_quantize": ["Conv"],
            "per_channel": name.startswith("ocr"),
            "reduce_range": True,
        }
        quantization.quantize_static(path, path, Feeds(samples), **options)


def main():
    print("| Model | `--task` | `verify` | The other | Which is |\n|---|---|--:|--:|---|")
    differing = []
    for name in sys.argv[1:] or CHECKS:
        samples = getattr(realistic, name)()
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "int8.onnx")
            quantize(name, samples, path)
            sessions = map(session, (real_model(name), path))
            ref, got = (
                [next(iter(run_session(each, sample).values())) for sample in samples] for each in sessions
            )
            tasks = [task for task, _, _ in CHECKS[name]]
            result = verify(
                real_model(name), path, inputs=samples, task=tasks, min_agreement=0, graph_optimization="off"
            )
        for (task, library, measure), own in zip(CHECKS[name], result.tasks, strict=True):
            other = measure(ref, got, samples)
            differing += [name] if abs(own.agreement - other) > 1e-6 else []
            print(f"| {name} | `{task}` | {own.agreement:.6f} | {other:.6f} | {library} |", flush=True)
    sys.exit(f"They differ on {', '.join(differing)}" if differing else 0)


if __name__ == "__main__":
    main()
