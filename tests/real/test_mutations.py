"""Plant faults in real models' parts. Plain onnxruntime says which matter. Use -s for the counts."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from partitioner import partition
from tests.real.samples import SAMPLES, repeatable
from tests.support.judge import part_files, run_files
from tests.support.models import save
from verifier import verify

ROUNDS = {"minilm": 7, "ocr_det": 7, "minilm_int8": 4, "piper": 3}
PROBABILITIES = {"sigmoid_0.tmp_0"}  # the detector's output, which is near 0 on noise
ELEMENTWISE = ("Add", "Sub", "Mul", "Div")


def readers(graph, name):
    return [node for node in graph.node if name in node.input]


def weights(graph):
    held = [(tensor.name, tensor) for tensor in graph.initializer]
    held += [(node.output[0], node.attribute[0].t) for node in graph.node if node.op_type == "Constant"]
    return [
        (name, t)
        for name, t in held
        if t.data_type == onnx.TensorProto.FLOAT and numpy_helper.to_array(t).any()
    ]


def times(factor):
    def plant(graph, rng):
        name, tensor = rng.choice(weights(graph))
        tensor.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(tensor) * np.float32(factor), tensor.name)
        )
        return readers(graph, name)

    return plant


def swap_operands(graph, rng):
    node = rng.choice(
        [
            node
            for node in graph.node
            if node.op_type in ("Sub", "Div", "Pow", "Concat") and len(set(node.input)) > 1
        ]
    )
    node.input.reverse()
    return [node]


def change_attribute(graph, rng):
    changes = {"alpha": "f", "epsilon": "f", "axis": "i", "axes": "ints", "pads": "ints", "perm": "ints"}
    options = [(node, item) for node in graph.node for item in node.attribute if item.name in changes]
    node, item = rng.choice(
        [(node, item) for node, item in options if node.op_type not in ("Gather", "Unsqueeze", "Concat")]
    )
    if changes[item.name] == "f":
        item.f += 0.25
    elif changes[item.name] == "i":
        item.i -= 1
    elif item.name == "axes":
        item.ints[0] -= 1
    else:
        item.ints[0], item.ints[-1] = (
            item.ints[-1] + (item.name == "pads"),
            max(item.ints[0] - (item.name == "pads"), 0),
        )
    return [node]


def drop_node(graph, rng):
    """The nodes that read it now read its input, so they are where the error enters."""
    outputs, fixed = {value.name for value in graph.output}, {name for name, _ in weights(graph)}
    droppable = (*ELEMENTWISE, "Relu", "LeakyRelu", "Erf", "Sqrt", "Softmax", "Clip", "Tanh")
    node = rng.choice(
        [node for node in graph.node if node.op_type in droppable and node.output[0] not in outputs]
    )
    bypass = next((name for name in node.input if name not in fixed), node.input[0])
    after = readers(graph, node.output[0])
    for reader in after:
        reader.input[:] = [bypass if name == node.output[0] else name for name in reader.input]
    graph.node.remove(node)
    return after


def cross_wire(graph, rng):
    position = rng.choice([at for at, node in enumerate(graph.node) if node.op_type in ELEMENTWISE])
    node = graph.node[position]
    earlier = [
        other.output[0]
        for other in graph.node[:position]
        if other.op_type in (*ELEMENTWISE, "Conv", "MatMul")
    ]
    node.input[0] = rng.choice([name for name in earlier if name not in node.input][-4:])
    return [node]


FAULTS = [times(1.1), times(0), swap_operands, change_attribute, drop_node, cross_wire]


def moves_a_boundary(files, feeds, clean, probabilities=PROBABILITIES):
    """Past the default tolerance at its widest: atol scaled by the tensor's largest value, or its range."""
    try:
        values = run_files(files, feeds)
    except Exception:
        return True
    return any(
        values[name].shape != ref.shape
        or not np.allclose(
            values[name], ref, 1e-3, 1e-4 * np.abs(ref, dtype=float).max(initial=name in probabilities)
        )
        for name, ref in clean.items()
    )


@pytest.mark.real
def test_planted_faults_are_all_seen_and_blamed_on_the_right_part_and_node():
    rng, counts = random.Random(0), Counter()
    for name, rounds in ROUNDS.items():
        source, feeds = repeatable(name), SAMPLES[name]
        partition(source, name, parts=6, balance="compute")
        files = part_files(name)
        assert verify(source, name, inputs=[feeds]).verdict == "exact"
        clean = run_files(files, feeds)
        for plant in FAULTS * rounds:
            while True:
                file = rng.choice(files)
                original, part = Path(file).read_bytes(), onnx.load(file)
                try:
                    guilty = {node.name for node in plant(part.graph, rng)}
                except IndexError:
                    continue  # this part has no place for this fault
                if part.SerializeToString() != original:
                    break
            save(part, file)
            result = verify(source, name, inputs=[feeds])
            assert result.structure == "modified", (name, guilty)
            counts["planted"] += 1
            if moves_a_boundary(files, feeds, clean):
                assert (result.verdict, result.blame and result.blame.part) == ("fail", file.name), (
                    name,
                    guilty,
                )
                counts["past tolerance"] += 1
                assert result.blame.node in guilty, (name, guilty, result.blame)
                counts["would not run"] += bool(result.problems)
            elif name == "ocr_det" and moves_a_boundary(files, feeds, clean, ()):
                assert result.verdict == "fail" and result.blame.node in guilty, (guilty, result.blame)
                counts["hidden by saturation"] += 1
            file.write_bytes(original)
    print(dict(counts))
    assert counts["planted"] >= 100 and counts["past tolerance"] >= 80
