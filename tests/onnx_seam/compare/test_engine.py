"""`verify`, the accuracy search and the checks of --rewrite and --optimize give one answer."""

import itertools
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_seam.backends.registry import default_choice
from onnx_seam.chain.loader import load_part
from onnx_seam.compare.engine import evaluate
from onnx_seam.compare.evaluation import Evaluation
from onnx_seam.compare.runs import Candidate, Reference, Runtime
from onnx_seam.compare.tolerances import DEFAULTS, Limits, Tolerances
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.option_groups import SizeOptions
from partitioner import partition
from partitioner.passes import selection
from partitioner.passes.builder import Rule
from partitioner.passes.optimize.optimizer import OptimizerProcess
from partitioner.planning.accuracy.evaluator import Goal, PlanEvaluator
from partitioner.planning.devices.profile import Profile
from tests.support.judge import run_plain
from tests.support.models import build, normal, save
from verifier import verify

ROWS, COLUMNS = 16, 6
HEADS = {
    "y = Neg(s)": "float",
    "y = Sigmoid(s)": "float",
    "y = Softmax(s)": "float",
    "y = Floor(s)": "float",
    "y = ArgMax<axis=1>(s)": "int64",
    "top, y = TopK(s, two)": "int64",
}
# The passes add zeros and constant rows by themselves, so the other two are given them.
NOISE = [{"x": normal(ROWS, COLUMNS, seed=seed)} for seed in range(2)]
CONSTANT_ROWS = np.resize(np.float32([1, -2, 0.5, 4]), ROWS)[:, None].repeat(COLUMNS, 1)
SAMPLES = [*NOISE, {"x": np.zeros((ROWS, COLUMNS), np.float32)}, {"x": CONSTANT_ROWS}]
BOXES_AND_SCORES = np.float32([900, 900, 900, 900, 0.25, 0.25])
_numbers = itertools.count()


def model(head, step, mix, factors):
    """`s` is x mixed, and then each column scaled by `step`."""
    io = f"(float[{ROWS},{COLUMNS}] x) => (float[{ROWS},{COLUMNS}] s, {HEADS[head]}[{ROWS},?] y)"
    body = f"m = MatMul(x, mix)  s = {step}(m, factors)  {head}"
    return build(body, io, mix=mix, factors=factors, two=[2])


def answers(head, mix, scales, errors):
    """Ask all four whether a Mul by `scales`, off by the shares `errors`, may stand for the right Div."""
    factors = (scales * (1 + np.float32(errors))).astype(np.float32)
    source = save(model(head, "Div", mix, 1 / scales), f"source{next(_numbers)}.onnx")
    changed = save(model(head, "Mul", mix, factors), f"changed{next(_numbers)}.onnx")

    with mock.patch.object(OptimizerProcess, "optimize", return_value=load_model(changed)):
        (part,) = partition(source, parts=1, optimize="onnxslim", inputs=NOISE, dry_run=True).parts

    def as_mul(builder, node):
        constant = builder.constant(factors, onnx.TensorProto.FLOAT)
        return {node.outputs[0]: builder.add("Mul", node.inputs[0], constant)}

    with mock.patch.object(selection, "RULES", (Rule("as_mul", ("Div",), as_mul, is_exact=True),)):
        ops = "npu=MatMul,Mul,Neg,Sigmoid,Softmax,Floor,ArgMax,TopK"
        (rewrite,) = partition(source, ops=ops, rewrite=True, inputs=NOISE, dry_run=True).rewrites

    typed = TypedGraph.of(Graph(load_model(source)), SizeOptions(), default_choice())
    accuracy = PlanEvaluator(typed, Profile(), Goal(DEFAULTS), SAMPLES).confirm(
        [load_part("p", "cpu", changed)]
    )
    return {
        "verify": verify(source, changed, inputs=SAMPLES).passed,
        "optimize": part.optimization.applied,
        "rewrite": rewrite.applied,
        "search": not accuracy.failing,
    }


@settings(max_examples=40)
@given(
    head=st.sampled_from(list(HEADS)),
    seed=st.integers(0, 9),
    scales=st.sampled_from([np.ones(COLUMNS, np.float32), BOXES_AND_SCORES, BOXES_AND_SCORES / 1024]),
    column=st.integers(0, COLUMNS - 1),
    error=st.sampled_from([0, 1e-7, 1e-5, 3e-4, 1e-3, 2e-3, 1e-2, 0.1, -1, np.inf]),
)
def test_the_four_checks_give_one_answer(head, seed, scales, column, error):
    errors = np.where(np.arange(COLUMNS) == column, error, 0)
    found = answers(head, normal(COLUMNS, COLUMNS, seed=seed), scales, errors)
    assert len(set(found.values())) == 1, found
    if not np.isfinite(error) or (abs(error) >= 0.1 and scales[column] >= 0.25):
        assert not found["verify"]
    if abs(error) <= 1e-5 and not any(op in head for op in ("Sigmoid", "Softmax", "Floor")):  # they amplify
        assert found["verify"]


def test_all_refuse_a_wrong_score_column_beside_large_boxes():
    mix, errors = np.eye(COLUMNS, dtype=np.float32), [0, 0, 0, 0, 0, 0.02]
    assert not any(answers("y = Neg(s)", mix, BOXES_AND_SCORES, errors).values())


def test_all_accept_a_rounding_that_breaks_a_tie_of_argmax():
    mix = np.zeros((COLUMNS, COLUMNS), np.float32)
    mix[0, :2] = 1  # so the first two scores are always equal
    assert all(answers("y = ArgMax<axis=1>(s)", mix, np.ones(COLUMNS, "f"), [0, 1e-6, 0, 0, 0, 0]).values())
    source, changed = (max(Path().glob(f"{side}*.onnx")) for side in ("source", "changed"))
    assert (run_plain(source, NOISE[0])["y"] != run_plain(changed, NOISE[0])["y"]).any()


@pytest.fixture
def negated():
    """A reference, and a candidate that gives -x for x."""
    source = Graph(load_model(save(build("y = Identity(x)"))))
    parts = [load_part("p", "cpu", build("y = Neg(x)"))]
    reference = Reference(source, Runtime.for_comparing(source, default_choice()), parts)
    return reference, Candidate(reference, parts)


def test_a_sample_can_be_evaluated_again(negated):
    sample = negated[0].run(0, {"x": normal(2, 4)})
    assert [evaluate(*negated, [sample], DEFAULTS).failing_tensors for _ in range(2)] == [["y"], ["y"]]


@pytest.mark.parametrize(("limit", "failing"), [(0.75, set()), (0.76, {1})])
def test_top1_is_a_rate_over_all_samples_however_they_were_divided(negated, limit, failing):
    """Negating a row of equal values keeps its top class, and negating a ramp does not."""
    flat, ramp = np.ones((2, 4), np.float32), np.arange(8, dtype=np.float32).reshape(2, 4)
    samples = [negated[0].run(number, {"x": x}) for number, x in enumerate([flat, ramp, flat, flat])]
    tolerances, merged = Tolerances(Limits(min_top1=limit)), Evaluation()
    for sample in samples:
        merged.merge(evaluate(*negated, [sample], tolerances))
    for evaluation in (merged, evaluate(*negated, samples, tolerances)):
        assert (evaluation.passed, evaluation.failing_samples) == (not failing, failing)
