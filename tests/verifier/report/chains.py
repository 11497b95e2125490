"""Split models that the tests of reports share."""

from pathlib import Path

from partitioner import partition
from tests.support.models import build, change_weight, save

NAMES = [
    "=1+1",
    "<script>document.title='owned'</script>",
    "-flag",
    "[/bold]{0}%s",
    "../up",
    "\u00e9\u4e2d\x1b[31m",
    "@x\n=y",
]


def chain_of(names):
    body = "".join(
        f"t{i + 1} = {'Sin' if i % 2 else 'Mul'}(t{i}{'' if i % 2 else f', k{i}'}) "
        for i in range(len(names) + 1)
    )
    model = build(
        body,
        f"(float[2,4] t0) => (float[2,4] t{len(names) + 1})",
        **{f"k{i}": 1.5 for i in range(0, len(names) + 1, 2)},
    )
    for position, name in enumerate(names):
        node = model.graph.node[position]
        node.name = node.output[0] = model.graph.node[position + 1].input[0] = name
    partition(save(model), cuts=names)
    change_weight(sorted(Path("parts").glob("*.onnx"))[2], "k2", lambda k: -k)


def alternating(count):
    """`count` parts, by turns a Mul on the NPU and a Sin on the CPU. The third has a wrong weight."""
    steps = (f"Sin(t{i})" if i % 2 else f"Mul(t{i}, k{i})" for i in range(count))
    body = " ".join(f"t{i + 1} = {step}" for i, step in enumerate(steps))
    weights = {f"k{i}": 1.5 for i in range(0, count, 2)}
    model = build(body, f"(float[2,4] t0) => (float[2,4] t{count})", **weights)
    third = partition(save(model), ops="npu=Mul").parts[2]
    change_weight(Path("parts", third.file), "k2", lambda k: -k)
