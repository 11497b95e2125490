"""One small decoder in each form in which caches are exported, with input names that give nothing away.

All have the same weights, so the form without a cache says what each of the others should give.
With a `window`, a token attends only to that many, so the fault shows once the text is longer.
"""

import re

import numpy as np

from tests.support.decoders import CONTRIB, VOCABULARY
from tests.support.models import build, normal

WIDTH, CAPACITY = 16, 32
NO_WINDOW = 1000
_WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed) / 3 for seed, name in enumerate(("wq", "wk", "wv"))}
_WEIGHTS |= {
    "table": normal(VOCABULARY, WIDTH),
    "places": normal(64, WIDTH),
    "head": normal(WIDTH, VOCABULARY),
}
_WEIGHTS |= {"axis": [1], "one": 1, "zero": 0, "low": -1e4, "scale": WIDTH**-0.5}
_PROJECTIONS = """
    p = Gather(places, at)  h = Add(e, p)  heads = Unsqueeze(h, axis)
    q = MatMul(heads, wq)  k = MatMul(heads, wk)  v = MatMul(heads, wv)"""
# The mask `seen` is true for the keys that hold a token which the query may see.
_ATTENTION = """
    later = Cast<to=7>(seen)  back = Constant<value_int=3>()  age = CumSum<reverse=1>(later, back)
    recent = LessOrEqual(age, window)  allowed = And(seen, recent)
    turned = Transpose<perm=[0,1,3,2]>(keys)  raw = MatMul(q, turned)  scores = Mul(raw, scale)
    masked = Where(allowed, scores, low)  weights = Softmax(masked)  by_head = MatMul(weights, values)
    mixed = Squeeze(by_head, axis)"""


def _decoder(inputs, outputs, body, window, hidden, length="n", opset=21, **weights):
    text = f"float[1,{length},{WIDTH}] x" if hidden else f"int64[1,{length}] x"
    embedding = "e = Identity(x)" if hidden else "e = Gather(table, x)"
    io = f"({text}{inputs}) => (float[1,{length},{VOCABULARY}] y{outputs})"
    body = f"{embedding} {body.replace('PROJECTIONS', _PROJECTIONS).replace('ATTENTION', _ATTENTION)}"
    body += "  y = MatMul(mixed, head)"
    known = _WEIGHTS | {"window": window or NO_WINDOW} | weights
    used = {name: known[name] for name in known if name in re.findall(r"\w+", body)}
    return build(body, io, **used, **CONTRIB | {"opset": opset})


def _caches(prefix, rows, outputs=None):
    names = outputs or (f"{prefix}1", f"{prefix}2")
    return "".join(f", float[1,1,{rows},{WIDTH}] {name}" for name in names)


def uncached(window=None, hidden=False, length="n"):
    body = """size = Shape<start=1, end=2>(x)  count = Squeeze(size)  row = Range(zero, count, one)
        at = Identity(row)  PROJECTIONS  keys = Identity(k)  values = Identity(v)
        column = Reshape(row, down)  seen = LessOrEqual(row, column)  ATTENTION"""
    return _decoder("", "", body, window, hidden, length, down=[1, 1, -1, 1])


def growing(window=None, hidden=False, new_rows=False):
    """Concat, with a position for each token."""
    body = """at = Identity(a)  PROJECTIONS  keys = Concat<axis=2>(s1, k)  values = Concat<axis=2>(s2, v)
        size = Shape<start=2, end=3>(keys)  count = Squeeze(size)  row = Range(zero, count, one)
        column = Reshape(a, down)  seen = LessOrEqual(row, column)  ATTENTION"""
    outputs = _caches("", "n", ("k", "v")) if new_rows else _caches("", "total", ("keys", "values"))
    return _decoder(", int64[1,n] a" + _caches("s", "p"), outputs, body, window, hidden, down=[1, 1, -1, 1])


def growing_by_rows(window=None, hidden=False):
    return growing(window, hidden, new_rows=True)


def fused(window=None, hidden=False, rows=(CAPACITY, CAPACITY)):
    """GroupQueryAttention on a shared buffer, with Olive's two counts."""
    body = f"""at = Identity(c)  PROJECTIONS
        q3 = Squeeze(q, axis)  k3 = Squeeze(k, axis)  v3 = Squeeze(v, axis)
        mixed, t1, t2 = com.microsoft.GroupQueryAttention
            <num_heads=1, kv_num_heads=1, local_window_size={window or -1}>(q3, k3, v3, s1, s2, a, b)"""
    inputs = ", int32[1,1] a, int32[1] b, int64[1,n] c" + _caches("s", rows[0])
    return _decoder(inputs, _caches("t", rows[1]), body, None, hidden)


def fused_growing(window=None, hidden=False):
    return fused(window, hidden, ("p", "total"))


def scattered(window=None, hidden=False):
    """TensorScatter at a write position, and Attention with a count of valid keys."""
    body = """at = Identity(a)  PROJECTIONS  t1 = TensorScatter(s1, k, a)  t2 = TensorScatter(s2, v, a)
        oldest = Sub(a, window)  allowed = Greater(row, oldest)
        by_head = Attention(q, t1, t2, allowed, , , b)  mixed = Squeeze(by_head, axis)"""
    inputs, row = ", int64[1] a, int64[1] b" + _caches("s", CAPACITY), np.arange(CAPACITY).reshape(1, -1)
    return _decoder(inputs, _caches("t", CAPACITY), body, window, hidden, 1, opset=24, row=row)


def indexed(window=None, hidden=False):
    """ScatterElements at each token's position, as a static cache from PyTorch is written."""
    body = """at = Identity(a)  PROJECTIONS  column = Reshape(a, down)
        size = Shape(k)  where = Expand(column, size)
        keys = ScatterElements<axis=2>(s1, where, k)  values = ScatterElements<axis=2>(s2, where, v)
        seen = LessOrEqual(row, column)  ATTENTION"""
    weights = {"down": [1, 1, -1, 1], "row": np.arange(CAPACITY)}
    outputs = _caches("", CAPACITY, ("keys", "values"))
    return _decoder(", int64[1,n] a" + _caches("s", CAPACITY), outputs, body, window, hidden, **weights)


def sliding(window=None, hidden=False):
    """A cache of fixed size that gives only its new rows, with a mask, as Qualcomm's exports have."""
    body = """at = Identity(a)  PROJECTIONS  keys = Concat<axis=2>(s1, k)  values = Concat<axis=2>(s2, v)
        flags = Cast<to=9>(m)  seen = Reshape(flags, across)  ATTENTION"""
    inputs = f", int64[1,1] a, int64[1,{CAPACITY + 1}] m" + _caches("s", CAPACITY)
    return _decoder(inputs, _caches("", 1, ("k", "v")), body, window, hidden, 1, across=[1, 1, 1, -1])


def appended(window=None, hidden=False):
    """The same, but a count says how many of the cache's first rows are valid."""
    body = """at = Identity(a)  PROJECTIONS  keys = Concat<axis=2>(s1, k)  values = Concat<axis=2>(s2, v)
        filled = Less(row, a)  seen = Concat<axis=3>(filled, itself)  ATTENTION"""
    weights = {"row": np.arange(CAPACITY).reshape(1, 1, 1, -1), "itself": np.ones((1, 1, 1, 1), bool)}
    inputs = ", int64[1] a" + _caches("s", CAPACITY)
    return _decoder(inputs, _caches("", 1, ("k", "v")), body, window, hidden, 1, **weights)


def cropped(window=None, hidden=False):
    """A cache of fixed size that the model itself slides, with a mask that is added to the scores."""
    body = """at = Identity(a)  PROJECTIONS
        keys = Concat<axis=2>(past_key, k)  values = Concat<axis=2>(past_value, v)
        present_key = Slice(keys, axis, end, rows)  present_value = Slice(values, axis, end, rows)
        seen = Greater(mask, half)  ATTENTION"""
    inputs = f", int64[1,1] a, float[1,1,1,{CAPACITY + 1}] mask" + _caches(
        "", CAPACITY, ("past_key", "past_value")
    )
    outputs = _caches("", CAPACITY, ("present_key", "present_value"))
    return _decoder(inputs, outputs, body, window, hidden, 1, end=[99], rows=[2], half=-0.5)


def with_added_mask(dtype, to_scores, **weights):
    """As `sliding`, with a mask of this type that `to_scores` turns into what is added to the scores."""
    body = f"""at = Identity(a)  PROJECTIONS  keys = Concat<axis=2>(s1, k)  values = Concat<axis=2>(s2, v)
        turned = Transpose<perm=[0,1,3,2]>(keys)  raw = MatMul(q, turned)  scores = Mul(raw, scale)
        {to_scores}  masked = Add(scores, added)  weights = Softmax(masked)  by_head = MatMul(weights, values)
        mixed = Squeeze(by_head, axis)"""
    inputs = f", int64[1,1] a, {dtype}[1,1,1,{CAPACITY + 1}] m" + _caches("s", CAPACITY)
    return _decoder(inputs, _caches("", 1, ("k", "v")), body, None, False, 1, **weights)


def blended():
    """A buffer whose row is replaced by a Where, as for a chip with no scatter."""
    body = """at = Identity(a)  PROJECTIONS  here = Equal(column, a)  keys = Where(here, k, s1)
        values = Where(here, v, s2)  seen = LessOrEqual(row, a)  ATTENTION"""
    weights = {"row": np.arange(CAPACITY).reshape(1, 1, 1, -1), "column": np.arange(CAPACITY).reshape(-1, 1)}
    outputs = _caches("", CAPACITY, ("keys", "values"))
    return _decoder(", int64[1] a" + _caches("s", CAPACITY), outputs, body, None, False, 1, **weights)


FORMS = [growing, growing_by_rows, fused, fused_growing, scattered, indexed, sliding, appended, cropped]
