"""What a stage can do to the typed graph that passes through it."""

import gc
from pathlib import Path

import numpy as np
import pytest

from onnx_seam.backends.base import BackendChoice
from onnx_seam.chain.builder import build_parts
from onnx_seam.chain.writer import write_parts
from onnx_seam.graph import protos
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from onnx_seam.shapes.typed_graph import TypedGraph
from onnx_seam.util.option_groups import SizeOptions
from partitioner import SeamError
from partitioner.planning.planner import make_plan
from partitioner.planning.request import Request
from partitioner.planning.wiring import wire_parts
from tests.support.judge import run_plain
from tests.support.models import DYNAMIC, build, noise, save


def typed(body, **weights):
    graph = Graph(load_model(save(build(body, DYNAMIC, **weights))))
    return TypedGraph.of(graph, SizeOptions(dim="batch=3"), BackendChoice())


def model(body):
    return load_model(build(body, DYNAMIC))


@pytest.fixture
def twice_rewritten():
    source = typed("a = Sin(x)  b = Identity(a)  c = Neg(b)  y = Exp(c)")
    once = source.rewritten(model("p = Sin(x)  c = Neg(p)  y = Exp(c)"), {"a": "p"})
    return once.rewritten(
        model("q = Sin(x)  b = Neg(q)  new = Identity(b)  y = Exp(new)"), {"p": "q", "c": "b"}
    )


def test_the_record_follows_each_source_name_through_every_rewrite(twice_rewritten):
    assert [twice_rewritten.current_name(name) for name in "xabcy"] == ["x", "q", None, "b", "y"]
    assert str(twice_rewritten.types["new"]) == "float32[3,4]"


@pytest.mark.parametrize(("name", "tensor"), [("a", "q"), ("Neg_c", "b"), ("new", "new")])
def test_a_cut_names_something_in_the_source_or_else_something_that_a_rewrite_exposed(
    twice_rewritten, name, tensor
):
    assert make_plan(twice_rewritten, Request(cuts=name)).placements[0].exports == (tensor,)


def test_a_cut_at_a_removed_tensor_is_refused_even_if_its_name_is_reused(twice_rewritten):
    with pytest.raises(SeamError, match="a rewrite removed 'b'"):
        make_plan(twice_rewritten, Request(cuts="b"))


def test_a_stage_can_add_a_weight_that_stays_on_disk_beside_the_sources():
    source = typed("a = MatMul(x, up)  y = MatMul(a, down)", up=(4, 512), down=(512, 4))
    added = noise("added", (512, 4))
    result = source.graph.model.with_weights([("added", added), ("small", np.ones(2, "f"))])
    result.proto.graph.node[1].input[1] = "added"
    assert result.proto.ByteSize() < 1000 and protos.weight_bytes(result.proto.graph.initializer[2]) == 8192
    rewritten = source.rewritten(result)
    del source, result
    gc.collect()
    parts, _ = build_parts(rewritten, wire_parts(rewritten.graph, make_plan(rewritten, Request(cuts="a"))))
    write_parts(parts, Path(), rewritten)
    x = noise("x", (3, 4))
    y = run_plain("part_1.onnx", run_plain("part_0.onnx", {"x": x}))["y"]
    np.testing.assert_allclose(y, x @ noise("up", (4, 512)) @ added, atol=1e-4)
