"""Cuts fall between a transformer's layers. The stream after layer n is `t<n>`, and no name is read."""

import json

import pytest

from partitioner import partition
from tests.support.models import build, save


def attention(stream, out, memory=None):
    return f"""{out}q = MatMul({stream}, {out}w)  {out}k = Transpose({memory or stream})
        {out}s = MatMul({out}q, {out}k)  {out}m = Add({out}s, mask)  {out}p = Softmax({out}m)
        {out}v = MatMul({out}p, {memory or stream})  {out} = Add({out}v, {stream})"""


def feed_forward(stream, out):
    return f"{out}u = MatMul({stream}, {out}w)  {out}r = Tanh({out}u)  {out} = Add({stream}, {out}r)"


LAYERS = {
    "plain": lambda old, n: f"{attention(old, f'a{n}')}  {feed_forward(f'a{n}', f't{n}')}",
    "norm last": lambda old, n: (
        f"{attention(old, f'a{n}')}  {feed_forward(f'a{n}', f'b{n}')}  t{n} = LpNormalization(b{n})"
    ),
    "cross-attention": lambda old, n: (
        f"{attention(old, f'a{n}')}  {attention(f'a{n}', f'b{n}', 'audio')}  {feed_forward(f'b{n}', f't{n}')}"
    ),
}


def transformer(kind, count=9):
    body = " ".join(LAYERS[kind](f"t{n}", n + 1) for n in range(count))
    weights = {name: (32, 32) for n in range(count + 1) for s in "abt" if (name := f"{s}{n}w") in body}
    inputs = "float[16,32] t0, float[16,32] audio, float[16,16] mask"
    return build(body, f"({inputs}) => (float[16,32] t{count})", **weights)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("options", [{"parts": 2}, {"max_size": "45kB"}])
def test_an_even_cut_gives_way_to_one_between_layers(kind, options):
    parts = partition(transformer(kind), dry_run=True, **options).parts
    crossing = [tensor.name for part in parts[:-1] for tensor in part.outputs]
    assert crossing and set(crossing) <= {f"t{n}" for n in range(9)}


def test_a_layer_is_divided_where_the_balance_demands_it():
    parts = partition(transformer("plain", 3), parts=2, dry_run=True).parts
    assert parts[0].weight_bytes == parts[1].weight_bytes


def test_inspect_offers_the_places_between_layers(run):
    facts = json.loads(run("partition", "inspect", save(transformer("plain", 20)), "--json").out)
    assert len(facts["cut_points"]) >= 9
    assert {point["cut"] for point in facts["cut_points"]} <= {f"t{n}" for n in range(20)}
