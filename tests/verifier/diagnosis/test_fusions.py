"""A backend that is wrong only on nodes that it has together, with the group known in advance."""

import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.support.judge import run_plain, session
from tests.support.models import build, normal, save
from verifier import verify
from verifier.report.text import reproducer_command

IO = "(float[4,16] t0) => (float[4,16] y)"


class Faulty:
    """It rounds every result to float16. `provider` lists nodes, of which the last errs beside the others.

    A group that is listed twice errs twice over.
    With "drift", every result is also a little too large, so that the errors add up in step.
    """

    def __init__(self, provider=""):
        self._groups = [group.split("+") for group in provider.split("/")]
        self._gain = 1.002 if provider == "drift" else 1

    def load(self, path):
        with open("loads.log", "a") as log:
            print(path, file=log)
        model = onnx.load(path)
        present, nodes = {node.name for node in model.graph.node}, []
        faults = Counter(group[-1] for group in self._groups if present.issuperset(group))
        for node in model.graph.node:
            name, node.output[0] = node.output[0], f"{node.output[0]}/exact"
            gain = numpy_helper.from_array(
                np.float32(1.3 ** faults[node.name] if node.name in faults else self._gain)
            )
            nodes += [
                node,
                helper.make_node("Constant", [], [f"{name}/gain"], value=gain),
                helper.make_node("Mul", [node.output[0], f"{name}/gain"], [f"{name}/scaled"]),
                helper.make_node("Cast", [f"{name}/scaled"], [f"{name}/half"], to=onnx.TensorProto.FLOAT16),
                helper.make_node("Cast", [f"{name}/half"], [name], to=onnx.TensorProto.FLOAT),
            ]
        graph = model.graph
        graph.CopyFrom(helper.make_graph(nodes, "g", graph.input, graph.output, graph.initializer))
        return session(save(model, "altered.onnx"))


def blame_on_rotations(count, fault, min_sqnr=34, **options):
    """Verify a chain of rotations, which neither damp nor amplify an error. Also count the extra loads."""
    body = " ".join(f"t{i + 1} = MatMul(t{i}, k{i})" for i in range(count)) + f" y = Neg(t{count})"
    model = build(body, IO, **{f"k{i}": np.linalg.qr(normal(16, 16, seed=i))[0] for i in range(count)})
    backend = f"{__name__}:Faulty"
    result = verify(save(model), "model.onnx", backend=backend, provider=fault, min_sqnr=min_sqnr, **options)
    return result, len(Path("loads.log").read_text().splitlines()) - count


def named(blame):
    return [word.strip("'") for word in blame.reason.split() if word.startswith("'MatMul_")]


@pytest.mark.parametrize(
    "places", [(100, 101), (7, 190), (50, 52, 53, 57), (1, 30, 31, 99, 150, 200)], ids=str
)
def test_a_group_is_found_among_layers_that_all_round(places):
    group = [f"MatMul_t{at}" for at in places]
    result, loads = blame_on_rotations(200, "+".join(group))
    assert (result.blame.node, result.blame.is_spread) == (group[-1], False)
    assert named(result.blame) == group
    assert loads <= 5 + 13 * len(group)


@pytest.mark.parametrize("group", [["MatMul_t130"], ["MatMul_t130", "MatMul_t131", "MatMul_t133"]], ids=len)
def test_a_gross_fault_among_many_layers_is_found_without_loading_each(group):
    result, extra_loads = blame_on_rotations(200, "+".join(group))
    assert (result.blame.node, result.blame.is_spread) == (group[-1], False)
    assert extra_loads + 200 <= 60


def test_a_larger_fault_is_found_among_the_layers_that_screening_left_out():
    # Screening stops at the first, an error of 30%, which leaves most of the chain's 120% unexplained.
    result, _ = blame_on_rotations(60, "MatMul_t10/MatMul_t50/MatMul_t50")
    assert (result.blame.node, result.blame.is_spread) == ("MatMul_t50", False)


def test_one_of_many_repeats_of_a_faulty_fusion_is_named():
    result, _ = blame_on_rotations(40, "/".join(f"MatMul_t{at}+MatMul_t{at + 1}" for at in range(5, 35, 5)))
    first, second = (int(name.removeprefix("MatMul_t")) for name in named(result.blame))
    assert first % 5 == 0 and second == first + 1


def test_the_reproducer_holds_the_group_and_fails_again():
    result, _ = blame_on_rotations(12, "MatMul_t3+MatMul_t4+MatMul_t9", report="report")
    _, source, part, _, inputs, *_ = shlex.split(reproducer_command(result))
    for file in (source, part):
        assert [node.name for node in onnx.load(file).graph.node] == ["MatMul_t3", "MatMul_t4", "MatMul_t9"]
    stored = map(onnx.load_tensor, Path(inputs).glob("*.pb"))
    values = {tensor.name: numpy_helper.to_array(tensor) for tensor in stored}
    feeds = {name: values[name] for name in ("t2", "t8")}
    np.testing.assert_array_equal(run_plain(source, feeds)["t9"], values["t9"])
    wrong = Faulty("MatMul_t3+MatMul_t4+MatMul_t9").load(part).run(["t9"], feeds)[0]
    np.testing.assert_allclose(wrong, 1.3 * values["t9"], rtol=1e-3)


@pytest.mark.parametrize(("fault", "most_loads"), [("none", 5), ("drift", 15)])
def test_an_error_that_is_spread_is_still_called_so_after_few_trials(fault, most_loads):
    result, loads = blame_on_rotations(100, fault, min_sqnr=70)
    assert result.blame.is_spread and loads <= most_loads
