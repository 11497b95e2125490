"""The page can be read on any screen, on paper and from the keyboard."""

import io
import re

import pypdf
import pytest

from partitioner import partition
from tests.support.models import build, change_weight, save
from tests.verifier.report.page_queries import boxes, column, overflow, table
from verifier import verify

pytestmark = pytest.mark.slow


@pytest.fixture
def long_names():
    name = "/encoder/layer.11/attention/output/LayerNorm/ReduceMean_1_output_0"
    model = build("a = MatMul(x, w1)  y = MatMul(a, w2)")
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = name
    partition(save(model), cuts=[name])
    change_weight("parts/part_0.onnx", "w1", lambda w: -w)
    verify("model.onnx", "parts", config="int8", report="report")


def test_the_columns_that_matter_fit_at_any_width_and_the_rest_come_on_demand(long_names, visit):
    for width in (390, 1920, 1280, 1010, 700):
        page = visit(width=width)
        assert overflow(page) == 0, width
        cells = boxes(page, "#tensors td")
        assert all(box["left"] >= 0 and box["right"] <= width for box in cells)
        first = table(page, "tensors")[0]
        assert first.keys() >= {"Result", "Accumulated error", "SQNR", "Cosine", "Limit", "Reason"}
    assert "Mismatches" not in first
    page.get_by_label("All columns").check()
    assert table(page, "tensors")[0]["Mismatches"] == "8"


def test_chart_text_keeps_its_size_on_a_phone(long_report, visit):
    labels = boxes(visit(long_report, width=390), "svg text")
    assert len(labels) > 20 and min(box["height"] for box in labels) >= 11
    assert all(box["left"] >= 0 and box["right"] <= 390 for box in labels)


def test_on_paper_every_row_and_figure_is_there(long_report, visit):
    page = visit(long_report, scheme="dark")
    assert page.inner_text("#tensors-section output") == "10 of 102 tensors"
    errors = page.locator("#tensors td:nth-child(3)").all_text_contents()
    sheets = pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    texts = [sheet.extract_text() for sheet in sheets]
    text = " ".join(" ".join(texts).split())
    rows = re.findall(r"t\d+ part_\d+_.pu\.onnx(?: \u00b7 output)? (?:fail|exact) (\S+)", text)
    assert rows == errors and len(rows) == 102 and "102 of 102 tensors" in text
    assert len(re.findall(r"part_\d+_.pu\.onnx (?:fail|exact|inherited) .pu", text)) == 102
    assert all("SQNR" in sheet for sheet in texts if "would pass" in sheet), "the headings are repeated"
    page.emulate_media(media="print")
    try:
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
        for bar in (".bar i", ".bars i"):  # these are backgrounds, which printers drop unless told not to
            assert page.eval_on_selector(bar, "(bar) => getComputedStyle(bar).printColorAdjust") == "exact"
    finally:
        page.emulate_media(media="null")


def test_no_chart_is_cut_in_two_by_the_end_of_a_sheet(visit):
    body = "a = Mul(x, k1)  y = Mul(a, k2)"
    verify(build(body, k1=1.0, k2=1.0), build(body, k1=1.01, k2=1.1), layers=True, report="report")
    page = visit()
    for height in range(420, 640, 20):
        sheets = pypdf.PdfReader(io.BytesIO(page.pdf(width="800px", height=f"{height}px"))).pages
        (sheet,) = (text for each in sheets if "Error along the depth" in (text := each.extract_text()))
        assert "Higher is better" in sheet


def color(page, selector, name):
    text = page.eval_on_selector(selector, "(each, name) => getComputedStyle(each)[name]", name)
    return [int(level) / 255 for level in re.findall(r"\d+", text)]


def luminance(levels):
    linear = [level / 12.92 if level <= 0.04045 else ((level + 0.055) / 1.055) ** 2.4 for level in levels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_themes_have_the_contrast_of_wcag_aa_and_no_error_is_grey(long_report, visit, scheme):
    page = visit(long_report, scheme=scheme)
    paper = luminance(color(page, "body", "backgroundColor"))
    assert (paper < 0.05) == (scheme == "dark")
    for selector in ("h1", "p.soft", "nav .files a", ".status.fail", ".status.exact", ".status.inherited"):
        darker, lighter = sorted([paper, luminance(color(page, selector, "color"))])
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, selector
    assert page.locator("#errors .own circle").first.text_content() == "part_000_npu.onnx: 0"
    red, green, blue = color(page, "#errors .own circle", "fill")
    assert red <= green <= blue < red + 0.15


def test_the_filter_ignores_spaces_and_is_in_step_after_back(long_report, visit):
    page = visit(long_report)
    page.get_by_label("Filter the tensors by name").fill("  T10 ")
    page.get_by_label("Filter the tensors by result").select_option("fail")
    wanted = ["t10", "t100", "t101", "t102"]
    assert sorted(column(page, "tensors", "Tensor")) == wanted
    page.goto("about:blank")
    page.go_back()
    page.wait_for_function("() => document.querySelector('output').innerText === '4 of 102 tensors'")
    assert page.get_by_label("Filter the tensors by name").input_value() == "  T10 "
    assert sorted(column(page, "tensors", "Tensor")) == wanted


def test_a_long_table_opens_on_demand(long_report, visit):
    page = visit(long_report)
    assert column(page, "tensors", "Tensor")[:2] == ["t3", "t102"], "where the error enters, and the output"
    page.locator("#tensors-section").get_by_role("button", name="Show all 102").click()
    assert len(table(page, "tensors")) == 102


def test_the_filter_is_a_few_tab_presses_away(long_report, visit):
    page = visit(long_report)
    stops = []
    for _ in range(20):
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.ariaLabel"))
    assert "Filter the tensors by name" in stops


def test_the_chosen_columns_are_printed(long_names, visit):
    page = visit()
    page.get_by_label("All columns").check()
    text = " ".join(
        sheet.extract_text() for sheet in pypdf.PdfReader(io.BytesIO(page.pdf(format="A4"))).pages
    )
    assert len(re.findall(r"Mismatches\s+8\b", text)) == 2
