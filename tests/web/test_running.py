"""`chain.run` in a browser, against Python's outputs and an InferenceSession's behaviour."""

import numpy as np
import pytest

from partitioner import partition
from tests.support.models import DYNAMIC, TWO_LAYERS, build, by_rate, noise, save
from tests.web.browser import Tab, arrays
from tests.web.support import X, assert_as_source, refusal

pytestmark = pytest.mark.slow

PAIR = {"x": noise("x", (2, 4))}
# Before each part runs, and after the last, note which tensors that the parts made still hold their data.
WATCHED = """
    const [made, log] = [{}, []];
    const isAlive = (name) => made[name].location !== "none";
    const note = () => log.push(Object.keys(made).filter(isAlive).sort().join(""));
    const create = async (...given) => {
      const session = await ort.InferenceSession.create(...given);
      const run = session.run.bind(session);
      session.run = async (...given) => {
        note();
        const outputs = await run(...given);
        Object.assign(made, outputs);
        return outputs;
      };
      return session;
    };
    const chain = await Chain.create({ ...ort, InferenceSession: { create } }, url);
    const error = await chain.run(feeds, fetches ?? undefined).then(() => "", (error) => error.message);
    note();
    return { log, error, feed: feeds.x.location };"""


def test_names_and_metadata_are_those_of_a_session_on_the_source(tab, url):
    io = "(float[batch,4] x, int64[2] unused, float[4,4] w2) => (float[batch,4] y, float[batch,4] a)"
    partition(save(build(TWO_LAYERS, io)), cuts="cut")
    body = """
        const both = [await Chain.create(ort, url), await ort.InferenceSession.create(`${url}../model.onnx`)];
        const members = Object.getOwnPropertyNames(ort.InferenceSession.prototype);
        const keys = ["inputNames", "outputNames", "inputMetadata", "outputMetadata"];
        const lacking = members.filter((name) => !(name in both[0]));
        return [lacking, ...both.map((one) => keys.map((key) => one[key]))];"""
    lacking, of_chain, of_session = tab.script(body, url)
    assert lacking == [] and of_chain == of_session


@pytest.mark.parametrize(
    ("fetches", "alive"),
    [
        (None, ["", "ab", "ad", "ae", "y"]),
        (["y", "b"], ["", "ab", "abd", "abe", "by"]),
        (["d"], ["", "b", "d"]),
    ],
)
def test_a_tensor_is_freed_after_its_last_reader_and_only_the_needed_parts_run(tab, url, fetches, alive):
    body = "a = Neg(x)  b = Tanh(a)  d = Sin(b)  e = Cos(d)  y = Add(e, a)"
    partition(save(build(body, DYNAMIC)), cuts="b,d,e")
    assert tab.script(WATCHED, url, X, fetches=fetches) == {"log": alive, "error": "", "feed": "cpu"}


def test_a_part_that_fails_is_named_and_leaves_no_tensor_behind(tab, url):
    model = build("a = Neg(x)  y = Gather(a, at)", "(float[n,4] x, int64[1] at) => (float[1,4] y)")
    partition(save(model), cuts="a")
    seen = tab.script(WATCHED, url, X | {"at": np.array([7])}, fetches=None)
    assert seen["error"].startswith("part_1.onnx failed") and seen["log"] == ["", "a", ""]


def test_fetches_may_be_an_object_that_holds_a_tensor_to_fill(three_parts, tab, url):
    body = """
        const chain = await Chain.create(ort, url);
        const y = new ort.Tensor(new Float32Array(12), [3, 4]);
        const outputs = await chain.run(feeds, { y, a: null }, { tag: "mine" });
        const withOptions = await chain.run(feeds, { tag: "mine" });
        return [Object.keys(outputs), outputs.y === y, sent({ y }), sent(withOptions)];"""
    names, is_mine, filled, with_options = tab.script(body, url, X)
    assert (names, is_mine, filled) == (["y", "a"], True, with_options)
    assert_as_source(arrays(filled), X)


def test_tensors_of_every_kind_cross(tab, url):
    body = """
        half = Cast<to=10>(whole)  flag = Cast<to=9>(whole)  small = Cast<to=3>(whole)
        total = ReduceSum<keepdims=0>(x)
        text = Identity(words)  none = Neg(empty)
        h = Identity(half)  f = Not(flag)  s = Cast<to=7>(small)  t = Neg(total)
        w = Identity(text)  n = Neg(none)"""
    io = (
        "(float[3,4] x, int64[3] whole, string[2] words, float[0,2] empty, float[3] state) => (float16[3] h, "
        "bool[3] f, int64[3] s, float t, string[2] w, float[0,2] n, float[3] state)"
    )
    partition(save(build(body, io)), cuts=["half flag small total text none".split()])
    feeds = X | {
        "whole": np.array([0, -3, 100]),
        "words": np.array(["", "\u00e9\u4e2d"], object),
        "empty": np.zeros((0, 2), np.float32),
        "state": noise("state", 3),
    }
    assert_as_source(tab.run(url, feeds), feeds)


@pytest.mark.parametrize("external", [False, True])
def test_a_default_holds_unless_it_is_overridden_and_then_every_part_gets_the_feed(tab, url, external):
    io = "(float[2,32] x, float[32,32] w) => (float[2,32] y)"
    model = build("a = MatMul(x, w)  b = MatMul(a, v)  y = MatMul(b, w)", io, w=(32, 32), v=(32, 32))
    partition(save(model), cuts="a,b", weights="shared" if external else "inside")
    plain = {"x": noise("x", (2, 32))}
    overriding = plain | {"w": noise("another", (32, 32))}
    assert_as_source(tab.run(url, plain), plain)
    assert_as_source(tab.run(url, overriding, overrides=["w"]), overriding)
    assert "create the chain with overrides: ['w']" in refusal(tab.run, url, overriding)
    assert "the feeds lack 'w'" in refusal(tab.run, url, plain, overrides=["w"])
    assert "The inputs with a default are 'w'" in refusal(tab.run, url, plain, overrides=["v"])


def test_a_fixed_input_may_be_left_out_or_repeated_but_not_changed(tab, url):
    partition(save(by_rate()), value={"sr": 16000}, parts=2)
    repeated = PAIR | {"sr": np.array(16000)}
    assert_as_source(tab.run(url, PAIR), repeated)
    assert_as_source(tab.run(url, repeated), repeated)
    assert "'sr' was fixed at 16000" in refusal(tab.run, url, PAIR | {"sr": np.array(8000)})


@pytest.mark.parametrize(
    ("dtype", "fixed", "other"),
    [
        ("float", np.float32([0.667, -np.inf, np.nan]), np.float32([0.667, np.inf, np.nan])),
        ("float", np.float32([2, 2, 2]), np.float32([2, 2])),
        ("float16", np.float16([0.1, 2, 3]), np.float16([0.1, 3, 2])),
        ("bool", np.array([True, False, True]), np.array([True, True, True])),
        ("string", np.array(["inf", "1", ""]), np.array(["inf", "1.0", ""])),
    ],
)
def test_a_fixed_value_of_any_type_is_told_from_another(tab, url, dtype, fixed, other):
    io = f"(float[2,4] x, {dtype}[3] k) => (float[2,4] y, {dtype}[3] z)"
    partition(save(build(f"{TWO_LAYERS}  z = Identity(k)", io)), value={"k": fixed.tolist()}, cuts="cut")
    assert_as_source(tab.run(url, PAIR | {"k": fixed}), PAIR | {"k": fixed})
    assert "'k' was fixed at" in refusal(tab.run, url, PAIR | {"k": other})


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("chain.run({})", "the feeds lack 'x'"),
        ("chain.run({ ...feeds, z: feeds.x })", "no input named 'z'\nThe inputs are 'x'."),
        ("chain.run({ x: [1, 2] })", "the feed 'x' is not a tensor"),
        ("chain.run(feeds, ['c'])", "no part gives out 'c'\nThe outputs are 'y'."),
        ("chain.run(feeds, 'y')", "fetches is not a list of names"),
        ("chain.run(feeds, { y: new ort.Tensor(new Float32Array(2)) })", "the tensor for it is float32[2]"),
        ("chain.release().then(() => chain.run(feeds))", "the chain has been released"),
        ("Chain.create(url)", "Call Chain.create(ort, url)"),
        ("Chain.create(ort, url, { overrides: 'x' })", "overrides is not a list of names"),
    ],
)
def test_a_wrong_call_gets_its_cause_and_a_remedy(three_parts, tab, url, call, expected):
    assert expected in refusal(
        tab.script, f"const chain = await Chain.create(ort, url); await {call}", url, X
    )


def test_in_a_worker_a_tensor_survives_for_its_later_readers_and_for_the_caller(browser, server, url):
    body = "a = Neg(x)  b = Add(a, x)  c = Sin(a)  y = Sum(a, b, c)"
    partition(save(build(body, "(float[n,4] x) => (float[n,4] y, float[n,4] b)")), cuts="a,b,c")
    twice = """
        const chain = await Chain.create(ort, url);
        await chain.run(feeds);
        return sent(await chain.run(feeds));"""
    assert_as_source(arrays(Tab(browser, server, proxy=True).script(twice, url, X)), X)


def test_a_fixed_float16_value_may_be_given_as_its_bits(tab, url):
    fixed = np.float16([0.1, -6e-8, np.inf])
    io = "(float[2,4] x, float16[3] k) => (float[2,4] y, float16[3] z)"
    partition(save(build(f"{TWO_LAYERS}  z = Identity(k)", io)), value={"k": fixed.tolist()}, cuts="cut")
    script = """async ([url, bits]) => {
        const { checkedFeeds } = await import("/checks.js");
        const manifest = await (await fetch(`${url}manifest.json`)).json();
        const k = { type: "float16", dims: [3], data: Uint16Array.from(bits) };
        return checkedFeeds({ k }, [], { manifest, inputNames: ["x"] }).size;
    }"""
    assert tab.page.evaluate(script, [url, fixed.view(np.uint16).tolist()]) == 1
