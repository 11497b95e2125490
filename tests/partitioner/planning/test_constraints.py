"""Random profiles on random graphs, judged by brute force."""

import functools
import itertools
import random
from pathlib import Path
from typing import NamedTuple

import onnx
import pytest

from partitioner import SeamError, partition
from partitioner.planning import planner
from partitioner.planning.plan import Placement, Plan
from partitioner.planning.strategies.division import PartCounts
from tests.support.judge import split
from tests.support.models import build

OPS = ("Add", "Sub", "Mul")
WEIGHT_BYTES = 4000


class Rules(NamedTuple):
    ops: list[str]
    pins: list[str]
    least: int
    most: int | None
    holds: int | None  # how many weights its size cap has room for
    time: int | None


def profile(text):
    Path("profile.toml").write_text(text)
    return "profile.toml"


def random_job(seed, *, is_chain, limits):
    """Node `t3` makes the tensor of that name, and has a weight of its own unless it joins two branches."""
    generator = random.Random(seed)
    nodes = {}
    for at in range(generator.randint(3, 7)):
        earlier = ["x", *nodes]
        first = earlier[-1] if is_chain else generator.choice(earlier[-3:])
        second = generator.choice(earlier) if generator.random() < 0.3 and not is_chain else f"k{at}"
        nodes[f"t{at}"] = generator.choice(OPS), first, second
    devices, free = {}, dict(nodes)
    for name in [*generator.choice((["npu"], ["npu", "gpu"])), "cpu"]:
        ops = list(OPS) if name == "cpu" else generator.sample(OPS, generator.randint(1, 3))
        pins = [
            node
            for node in list(free)
            if free[node][0] in ops and generator.random() < 0.2 and free.pop(node)
        ]
        drawn = {
            "least": generator.randint(2, 3),
            "most": generator.randint(1, 2),
            "holds": generator.randint(1, 4),
        }
        chance = 0.2 if name == "cpu" else 0.6
        least, most, holds = (
            drawn[key] if key in limits and generator.random() < chance else None for key in drawn
        )
        devices[name] = Rules(ops, pins, least or 1, most, holds, generator.choice((None, 1, 3)))
    return nodes, devices, generator.choice((None, None, 2, 3)) if "most" in limits else None


def plan(nodes, devices, most, **options):
    """Return each part's device and nodes."""
    read = {name for node in nodes.values() for name in node[1:]}
    outputs = ", ".join(f"float[1000] {name}" for name in nodes if name not in read)
    body = " ".join(f"{name} = {op}({a}, {b})" for name, (op, a, b) in nodes.items())
    model = build(
        body, f"(float[1000] x) => ({outputs})", **{k: (1000,) for k in sorted(read) if k[0] == "k"}
    )
    lines = [f"max_parts = {most}"] if most else []
    for name, rules in devices.items():
        keys = {"ops": rules.ops, "pin": rules.pins, "min_island": rules.least, "max_parts": rules.most}
        keys |= {"max_size": rules.holds and rules.holds * WEIGHT_BYTES + 1500, "times.default": rules.time}
        lines += [f"[devices.{name}]", *(f"{key} = {value}" for key, value in keys.items() if value)]
    parts = partition(model, devices=profile("\n".join(lines)), force=True, **options).parts
    return [(p.device, {node.output[0] for node in onnx.load(f"parts/{p.file}").graph.node}) for p in parts]


def is_allowed(nodes, devices, device, part):
    rules = devices[device]
    pinned_elsewhere = {pin for other in devices if other != device for pin in devices[other].pins}
    return (
        all(nodes[name][0] in rules.ops and name not in pinned_elsewhere for name in part)
        and (len(part) >= rules.least or not part.isdisjoint(rules.pins))
        and sum(nodes[name][2][0] == "k" for name in part) <= (rules.holds or len(part))
    )


def is_within_quotas(devices, most, used):
    return len(used) <= (most or 99) and all(used.count(name) <= (devices[name].most or 99) for name in used)


def is_feasible(nodes, devices, most):
    @functools.cache
    def can_finish(done, used):
        rest = sorted(nodes.keys() - done)
        parts = (set(part) for size in range(len(rest)) for part in itertools.combinations(rest, size + 1))
        return is_within_quotas(devices, most, used) and (
            not rest
            or any(
                is_allowed(nodes, devices, device, part)
                and can_finish(done | part, tuple(sorted((*used, device))))
                for part in parts
                if all(read in done | part or read not in nodes for name in part for read in nodes[name][1:])
                for device in devices
            )
        )

    return can_finish(frozenset(), ())


def assert_meets_the_limits(nodes, devices, most, parts):
    assert all(is_allowed(nodes, devices, *part) for part in parts)
    assert is_within_quotas(devices, most, [device for device, _ in parts])
    assert sorted(name for _, part in parts for name in part) == list(nodes)


@pytest.mark.slow
@pytest.mark.parametrize("is_chain", [False, True])
@pytest.mark.parametrize("limits", [["most"], ["least", "most", "holds"]], ids=["max_parts", "all"])
def test_a_plan_meets_every_limit_and_is_refused_only_if_none_can(is_chain, limits):
    outcomes = []
    for seed in range(80):
        job = random_job(seed, is_chain=is_chain, limits=limits)
        outcomes.append(is_feasible(*job))
        if outcomes[-1]:
            assert_meets_the_limits(*job, plan(*job))
        else:
            with pytest.raises(SeamError, match=r"\((max_parts|min_island)\)"):
                plan(*job)
    assert 0 < outcomes.count(False) < 40


@pytest.mark.slow
def test_no_number_of_parts_makes_a_branching_graph_break_a_limit():
    refusals = []
    for seed in range(100):
        job, wanted = random_job(seed, is_chain=False, limits=["least", "holds"]), 2 + seed % 3
        try:
            parts = plan(*job, parts=wanted)
        except SeamError as error:
            refusals.append(error.cause)
            continue
        assert_meets_the_limits(*job, parts)
        assert len(parts) == wanted
    assert len(refusals) < 70
    assert all(cause.startswith("--parts is") or "(min_island)" in cause for cause in refusals)


def test_every_count_between_the_fewest_and_the_most_parts_is_possible():
    generator = random.Random(0)
    for _ in range(300):
        earliest, latest = (sorted(at + generator.randint(1, most) for at in range(9)) for most in (3, 6))
        possible = {9: {0}}
        for start in reversed(range(9)):
            ends = range(earliest[start], min(latest[start], 9) + 1)
            possible[start] = {count + 1 for end in ends for count in possible[end]}
        assert {count for count in range(10) if PartCounts(earliest, latest).allows(0, count)} == possible[0]


def matmuls(*widths):
    body = " ".join(f"t{at + 1} = MatMul(t{at}, k{at})" for at in range(len(widths) - 1))
    io = f"(float[1,{widths[0]}] t0) => (float[1,{widths[-1]}] t{len(widths) - 1})"
    return build(body, io, **{f"k{at}": shape for at, shape in enumerate(itertools.pairwise(widths))})


def test_min_island_holds_when_parts_are_balanced():
    devices = profile('[devices.npu]\nops = ["MatMul"]\nmin_island = 3')
    assert [len(part.ops) for part in split(matmuls(256, 64, 8, 8, 8, 8, 8), devices=devices, parts=2)] == [
        3,
        3,
    ]


def test_what_a_size_cap_leaves_too_small_goes_to_the_next_device():
    devices = profile('[devices.npu]\nops = ["MatMul"]\nmin_island = 3\nmax_size = "13kB"')
    result = partition(matmuls(*[32] * 8), devices=devices)
    assert sorted((part.device, part.nodes) for part in result.parts) == [("cpu", 1), ("npu", 3), ("npu", 3)]
    assert "min_island of npu (3)" in result.fallbacks[0].reason


@pytest.mark.parametrize(
    "rival", ['[devices.npu]\nops = ["Tanh"]', "[devices.cpu]\ntimes.Tanh = 1"], ids=["earlier", "faster"]
)
def test_a_device_takes_what_lies_between_its_pins_if_max_parts_needs_that(rival):
    own = '[devices.gpu]\nops = ["Relu", "Tanh"]\npin = ["a", "y"]\nmax_parts = 1\ntimes.Tanh = 2'
    result = partition(build("a = Relu(x)  b = Tanh(a)  y = Relu(b)"), devices=profile(f"{rival}\n{own}"))
    assert [part.device for part in result.parts] == ["gpu"]


def test_a_node_that_is_taken_back_may_leave_its_weights_preparation_behind():
    devices = profile(
        '[devices.npu]\nops = ["MatMul", "Transpose"]\n'
        '[devices.gpu]\nops = ["Relu", "MatMul"]\npin = ["a", "y"]\nmax_parts = 1'
    )
    parts = split(build("t = Transpose(w1)  a = Relu(x)  b = MatMul(a, t)  y = Relu(b)"), devices=devices)
    assert [part.ops for part in parts] == [["Transpose"], ["Relu", "MatMul", "Relu"]]


def test_max_parts_is_met_before_more_parts_are_shared_out():
    devices = profile('[devices.npu]\nops = ["Sin"]\nmax_parts = 1')
    model = build("a = Sin(x)  b = Neg(a)  c = Sin(b)  d = Neg(c)  y = Sin(d)")
    assert [part.device for part in partition(model, devices=devices, parts=3).parts].count("npu") == 1


@pytest.mark.parametrize(
    ("limit", "devices", "message"),
    [
        ('deny = ["Tanh"]', "npu npu", "npu rejects"),
        ('pin = ["y"]', "npu cpu", "pinned to npu"),
        ("min_island = 2", "npu cpu", "min_island"),
        ("max_parts = 1", "npu npu", "max_parts"),
        ("max_size = 10", "npu cpu", "over the cap"),
    ],
)
def test_no_strategy_can_break_a_limit(monkeypatch, limit, devices, message):
    def careless(limits, *_):
        placements = [Placement(device, (at,)) for at, device in enumerate(devices.split())]
        return Plan("careless", placements, support=limits.support)

    monkeypatch.setattr(planner, "plan_automatically", careless)
    with pytest.raises(SeamError, match=f"the plan is not valid.*{message}"):
        partition(build("a = Sin(x)  y = Tanh(a)"), devices=profile(f'[devices.npu]\nops = ["*"]\n{limit}'))
