"""What the page says, in a real browser."""

import re
import shlex
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas
import pytest
from onnxruntime.quantization import quantize_dynamic

from partitioner import partition
from tests.support.decoders import accumulator
from tests.support.models import DYNAMIC, THREE_LAYERS, build, change_weight, int8_rounded, normal, save
from tests.verifier.report.chains import NAMES, chain_of
from tests.verifier.report.page_queries import boxes, column, commands, overflow, points, sort_by, table
from verifier import verify
from verifier.report.charts import ERRORS, Point, Series, chart

pytestmark = pytest.mark.slow


def test_names_stay_text_and_nothing_is_fetched(visit):
    chain_of([*NAMES, "</script><img src=x>"])
    verify("model.onnx", "parts", report="report", layers=True)
    page = visit()
    assert page.title() == "fail: model.onnx" and page.locator("img").count() == 0
    assert set(NAMES) < set(column(page, "tensors", "Tensor"))
    assert "-flag (Mul) in part_2.onnx" in page.inner_text("#culprit")
    assert "<script>document.title='owned'</script> from part_1.onnx" in page.inner_text("#part-details")


def test_the_limits_are_those_that_applied_and_the_sqnr_is_the_worst(three_parts, visit):
    Path("limits.toml").write_text('[[rule]]\ntensor = "y"\nmin_sqnr = 12\n[[rule]]\ntensor = "d"\natol = 2')
    change_weight("parts/part_1.onnx", "w2", int8_rounded)
    verify("model.onnx", "parts", config="limits.toml", samples=8, report="report")
    page, stored = visit(), pandas.read_csv("report/tensors.csv").query("tensor == 'y' and mode == 'chained'")
    rows = {row["Tensor"]: row for row in table(page, "tensors")}
    assert (rows["y"]["Limit"], rows["d"]["Limit"]) == ("SQNR \u2265 12 dB", "atol 2, rtol 0.001")
    assert rows["y"]["SQNR"] == f"{stored.sqnr_db.min():.1f} dB"
    assert page.locator("#limits p").all_inner_texts() == [
        "atol 0.0001 \u00d7 magnitude, rtol 0.001 for 2 tensors",
        "atol 2, rtol 0.001 for 1 tensor",
        "SQNR \u2265 12 dB for 1 tensor",
        "SQNR \u2265 6 dB on edge-case samples, for 1 tensor",
    ]


def test_the_first_click_on_a_column_puts_the_worst_first_and_a_nan_is_the_worst(visit):
    names, io = "abcd", "(float[2,4] x) => (float[2,4] a, float[2,4] b, float[2,4] c, float[2,4] d)"
    body = " ".join(f"{name} = Mul(x, k{name})" for name in names)
    source, candidate = (
        build(body, io, **{f"k{name}": k for name, k in zip(names, factors, strict=True)})
        for factors in ([1.0] * 4, [1.0, -1.5, np.nan, 1.00001])
    )
    verify(source, candidate, report="report")
    page = visit()
    assert column(page, "tensors", "Tensor") == list("cbda")
    assert column(page, "tensors", "Accumulated error")[0] == "NaN"
    page.get_by_label("All columns").check()
    for heading in ("Result", "Accumulated error", "Own error", "SQNR", "Cosine", "Limit used", "Mean error"):
        sort_by(page, "tensors", "Tensor")
        assert column(page, "tensors", "Tensor") == list(names)
        sort_by(page, "tensors", heading)
        assert column(page, "tensors", "Result")[:2] == ["fail", "fail"], heading
        assert heading == "Result" or column(page, "tensors", "Tensor")[0] == "c"
    sort_by(page, "tensors", "Mean error")
    assert column(page, "tensors", "Tensor") == list("adbc")


@pytest.mark.parametrize("size", [(1280, 720), (390, 844)])
def test_the_reproducer_is_in_the_first_screen_and_can_be_copied(three_parts, visit, run, size):
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 1.1)
    verify("model.onnx", "parts", report="report")
    page = visit("report/report.html", *size)
    assert boxes(page, "#next .command")[0]["bottom"] < size[1]
    assert f"Run it in {Path.cwd()}" in page.inner_text("#next")
    page.locator("#next").get_by_role("button", name="Copy").first.click()
    page.get_by_role("button", name="Copied").wait_for()
    status, out, _ = run(*shlex.split(page.evaluate("navigator.clipboard.readText()")))
    assert status == 1 and "MatMul_c" in out and "(1 part on the CPU, 1 given sample" in out


def test_a_conversion_leads_to_its_layers(visit, run):
    quantize_dynamic(save(build(THREE_LAYERS, DYNAMIC)), "int8.onnx")
    verify("model.onnx", "int8.onnx", report="report")
    (command,) = commands(visit(), "#next")
    assert command == "verify model.onnx int8.onnx --layers"
    assert run(*shlex.split(command), "--report", "report").status == 0
    assert "most worth restoring is 'MatMul_" in visit().inner_text("#next")


def test_layers_are_ranked_and_drawn(visit):
    body = "a = Mul(x, k1)  b = Neg(a)  c = Mul(b, k2)  y = Mul(c, k3)"
    source, candidate = build(body, k1=1.0, k2=1.0, k3=1.0), build(body, k1=1.001, k2=1.1, k3=1.01)
    verify(source, candidate, min_sqnr=3, layers=True, report="report")
    page = visit()
    assert [(row["Layer"], row["Effect"]) for row in table(page, "layers")] == [
        ("Mul_c", "20.0 dB"),
        ("Mul_y", "40.0 dB"),
        ("Mul_a", "60.0 dB"),
    ]
    longest, second, _ = (box["width"] for box in boxes(page, "#layers .bar i"))
    assert second / longest == pytest.approx(0.1, abs=0.01)
    own, curve = points(page, "depth", "own"), points(page, "curve", "accumulated")
    assert sorted(own, key=own.get) == ["Mul_c: 20.0 dB", "Mul_y: 40.0 dB", "Mul_a: 60.0 dB"]
    assert len(points(page, "depth", "accumulated")) == 4
    assert max(curve, key=curve.get) == "2 layers restored: 60.0 dB" and len(curve) == 3
    assert Path("report", page.get_by_role("link", name="layers.csv").get_attribute("href")).exists()
    assert overflow(visit(width=390)) == 0


def test_error_is_drawn_against_step_with_the_first_failure(visit):
    ones = [{"x": np.ones((1, 8), np.float32)}] * 30
    verify(accumulator(), accumulator(0.999), min_sqnr=40, steps=30, inputs=ones, report="report")
    counts = np.arange(1, 31)
    errors = counts - (1 - 0.999**counts) / 0.001
    failure, page = np.argmax(errors / counts > 0.01), visit()
    drawn = points(page, "steps-1", "accumulated")
    assert [float(words.split()[-1]) for words in drawn] == pytest.approx(errors, rel=0.01, abs=1e-5)
    assert list(drawn.values()) == sorted(drawn.values()) and len(points(page, "steps-2", "own")) == 30
    marked, dot = boxes(page, "#steps-1 .event line")[0], boxes(page, "#steps-1 .state circle")[failure]
    assert dot["left"] < marked["left"] < dot["right"]
    assert f"The first step that fails is step {failure}." in page.inner_text("#steps-section")
    assert table(page, "tensors")[0]["Step"] == "29" and ", in sample 0 at step " in page.inner_text(
        "#culprit"
    )
    assert overflow(visit(width=390)) == 0


def test_the_atol_that_a_row_offers_holds_for_every_sample(visit):
    models = build("y = Identity(x)"), build("a = Add(x, k)  y = Mul(a, m)", k=np.float32(0.01), m=1.002)
    # The small sample is further outside its tolerance, and the large one needs the larger atol.
    samples = [{"x": np.full((2, 4), value, np.float32)} for value in (0.1, 100)]
    verify(*models, inputs=samples, report="report")
    atol = float(re.search(r"--atol (\S+) would pass", visit().inner_text("#tensors"))[1])
    assert verify(*models, inputs=samples, atol=atol).passed


def test_one_costly_layer_makes_no_curve(visit):
    verify(*(build("y = Mul(x, k)", k=k) for k in (1.0, 1.1)), layers=True, report="report")
    assert "restored" not in visit().inner_text("#layers-section")


def test_a_long_chart_is_downsampled_and_keeps_its_worst_point():
    series = [Series("own", "", [Point(at, 5 if at == 4321 else 1, str(at)) for at in range(9000)])]
    (markers,) = (markers for _, markers in chart(series, ERRORS, range(9000), "step").series)
    assert len(markers) == 1000 and min(markers, key=lambda marker: marker.y).label == "4321"


def test_time_has_totals_and_shares_and_the_profile_reaches_the_page(visit):
    partition(save(build(THREE_LAYERS, DYNAMIC)), ops="npu=MatMul")
    result = verify("model.onnx", "parts", profile=True, report="report")
    page = visit()
    units = {"\u00b5s": 1e-6, "ms": 1e-3, "s": 1}
    totals = [
        float(n) * units[u] for n, u in map(str.split, page.locator("#time-section b").all_inner_texts())
    ]
    spent = np.sum([(part.seconds, part.load_seconds) for part in result.parts], axis=0)
    assert totals == pytest.approx(spent, rel=0.01)
    shares = {}
    for figure in page.locator(".breakdowns figure").all():
        lines = [line.split() for line in figure.locator(".share").all_inner_texts()]
        heading = figure.locator("h3").inner_text().partition(":")[0]
        shares[heading] = {words[0]: int(words[-1].strip("<>%")) for words in lines}
    assert shares["Running, by device"].keys() == {"npu", "cpu"}
    assert shares["Running, by op"].keys() == {"MatMul", "Tanh", "Sub", "LeakyRelu"}
    assert [sum(each.values()) for each in shares.values()] == pytest.approx([100] * 4, abs=5)


def test_each_idea_has_one_name_and_a_line_that_explains_it(three_parts, visit):
    change_weight("parts/part_1.onnx", "w2", lambda w: w * 1.1)
    verify("model.onnx", "parts", layers=True, report="report")
    page = visit()
    terms = {term.lower() for term in page.locator(".terms dt").all_inner_texts()}
    plain = {"tensor", "result", "reason", "type", "device", "nodes", "least", "greatest"}
    assert {heading.lower() for heading in page.locator("th").all_text_contents()} - terms <= plain
    assert {"exact", "pass", "fail", "inherited"} <= terms
    stored_names = re.findall(r"(.{10}) (?:chained|isolated)", page.inner_text("main"))
    assert stored_names == [" call this"] * 2
    assert {"chained", "isolated"} == set(pandas.read_csv("report/tensors.csv")["mode"])


def test_the_page_has_its_date_and_links_to_its_files(three_parts, visit):
    before = datetime.now().astimezone().replace(microsecond=0)
    verify("model.onnx", "parts", report="report")
    page = visit()
    date = datetime.fromisoformat(page.get_attribute("time", "datetime"))
    assert before <= date <= datetime.now().astimezone() and f"{date:%Y-%m-%d}" in page.inner_text("header")
    links = page.eval_on_selector_all("nav a", "(all) => all.map((link) => link.getAttribute('href'))")
    assert {link for link in links if Path("report", link).is_file()} == {"tensors.csv", "report.json"}
    assert all(page.locator(link).count() == 1 for link in links if link.startswith("#"))
    assert commands(page, "#repeat") == ["verify model.onnx parts"] and page.locator("#next").count() == 0


def test_no_command_is_offered_for_samples_in_memory(three_parts, visit):
    verify("model.onnx", "parts", inputs={"x": normal(2, 4)}, report="report")
    page = visit()
    assert commands(page, "#repeat") == [] and "objects in memory" in page.inner_text("#repeat")


def test_a_row_shows_the_sample_that_is_nearest_to_its_own_limit_and_every_limit_is_listed(visit):
    """At a batch of 1 the error is half as large again, but that edge case is allowed twice as much."""
    io, sizes = "(float[n,4] x) => (float[n,4] y)", "s = Shape<end=1>(x)  n = Cast<to=1>(s)  d = Add(n, one)"
    right, wrong = (
        build(f"{sizes}  r = Div(k, d)  g = Add(r, one)  y = Mul(x, g)", io, one=1.0, k=k)
        for k in (0.0, 0.021)
    )
    verify(right, wrong, inputs=[{"x": np.ones((2, 4), "f")}], min_sqnr=40, report="report")
    page = visit()
    assert column(page, "tensors", "Limit used") == ["0.7\u00d7"]
    assert "34 dB on edge-case samples" in page.inner_text("#limits") and "40 dB" in page.inner_text(
        "#limits"
    )


def test_the_own_error_of_a_row_is_that_of_the_sample_that_it_names(visit):
    io, body = "(float[2] x) => (float[2] y)", "a = Mul(x, k)  y = Mul(a, j)"
    partition(save(build(body, io, k=np.float32([1, 1]), j=np.float32([1, 1]))), cuts="a")
    change_weight("parts/part_0.onnx", "k", lambda _: np.float32([2, 1]))
    change_weight("parts/part_1.onnx", "j", lambda _: np.float32([1.125, 1.25]))
    verify("model.onnx", "parts", inputs=[{"x": np.float32(x)} for x in ([1, 0], [0, 1])], report="report")
    (row,) = (row for row in table(visit(), "tensors") if row["Tensor"] == "y")
    assert (row["Accumulated error"], row["Own error"]) == ("1.25", "0.125")


def test_the_share_of_the_limit_is_that_of_the_own_error_where_an_earlier_one_hides_it(visit):
    io, body = "(float[2] x) => (float[2] y)", "a = Mul(x, k)  y = Mul(a, j)"
    partition(save(build(body, io, k=np.float32([1]), j=np.float32([1]))), cuts="a")
    change_weight("parts/part_0.onnx", "k", lambda _: np.float32([0.875]))
    change_weight("parts/part_1.onnx", "j", lambda _: np.float32([1.25]))
    verify("model.onnx", "parts", inputs={"x": np.ones(2, "f")}, atol=0.2, rtol=0, report="report")
    (row,) = (row for row in table(visit(), "tensors") if row["Tensor"] == "y")
    assert (row["Result"], row["Limit used"], row["Sample"]) == ("fail", "1.25\u00d7", "0")  # 0.25, of 0.2


def test_advice_comes_with_a_command_that_follows_it(three_parts, visit, run):
    change_weight("parts/part_0.onnx", "w1", lambda w: w * np.float32(1.01))
    verify("model.onnx", "parts", atol=1e-6, report="report")
    (advised,) = (
        command for command in commands(visit(), "#next") if "1e-06" not in command and "--atol" in command
    )
    assert advised.count("--atol") == 1 and run(*shlex.split(advised)).status == 0


def test_the_chart_by_op_says_how_much_of_the_run_it_covers(visit):
    partition(save(build("a = MatMul(x, w1)  y = Tanh(a)")), ops="npu=MatMul")
    verify("model.onnx", "parts", backend="npu=reference", profile=True, report="report")
    assert "by op, in only 1 of 2 parts" in visit().inner_text("#time-section")
