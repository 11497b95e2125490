"""The diagram of the plan, in a real browser."""

import itertools
from pathlib import Path

import pytest
from playwright.sync_api import expect

from partitioner import partition
from tests.support.models import DYNAMIC, THREE_LAYERS, build, save
from tests.verifier.report.chains import alternating
from tests.verifier.report.page_queries import boxes, column, overflow
from verifier import verify

pytestmark = pytest.mark.slow


def details(page):
    """Return what is said of the chosen part, by heading."""
    groups = page.locator("#part-details > div").all()
    return {group.locator("h3").inner_text(): group.locator("li").all_inner_texts() for group in groups}


def choose(page, number):
    page.locator(f"#plan [data-part='{number}'] .box").click(force=True)


def middle(box):
    return box["top"] + box["height"] / 2


def test_parts_lie_in_their_lanes_as_wide_as_their_weights_with_what_crosses(visit):
    body = "a = MatMul(x, big)  b = Tanh(a)  c = Add(a, b)  y = MatMul(c, small)"
    model = build(body, "(float[5,30] x) => (float[5,10] y)", big=(30, 4), small=(4, 10))
    partition(save(model), ops="npu=MatMul,Add")
    verify("model.onnx", "parts", report="report")
    page = visit()
    parts, lanes = boxes(page, "#plan .box"), boxes(page, "#plan .lane")
    assert page.locator("#plan .device").all_text_contents() == ["npu", "cpu"]
    assert list(map(middle, parts)) == pytest.approx([middle(lanes[at]) for at in (0, 1, 0)])
    big, none, small = (box["width"] for box in parts)
    assert (big - none) / (small - none) == pytest.approx(3, rel=0.01)
    # `a` is 20 floats, and it is still on its way when `b` joins it.
    assert page.locator("#plan .middle").all_text_contents() == ["80 B", "1 tensor", "160 B", "2 tensors"]
    assert page.locator("#plan .link").count() == 3
    page.select_option("#plan-width", "nodes")
    first, second, third = (box["width"] for box in boxes(page, "#plan .box"))
    assert first == pytest.approx(second) and third > first


def test_choosing_a_part_shows_its_wiring_its_ops_and_why_it_fell_back(visit):
    partition(save(build(THREE_LAYERS, DYNAMIC)), ops="npu=MatMul,Sub,LeakyRelu")
    verify("model.onnx", "parts", dim={"batch": 5}, report="report")
    page = visit()
    choose(page, 1)
    assert details(page) == {
        "Reads": ["a from part_0_npu.onnx\nfloat32[5,4], 80 B"],
        "Makes": ["b for part_2_npu.onnx\nfloat32[5,4], 80 B"],
        "Ops": ["Tanh"],
        "Why its nodes fell back to cpu": ["npu: Tanh is not among its ops: 'Tanh_b'"],
    }
    page.locator("#part-details").get_by_text("part_2_npu.onnx").click()
    assert sorted(line.partition("\n")[0] for line in details(page)["Reads"]) == [
        "a from part_0_npu.onnx",
        "b from part_1_cpu.onnx",
    ]
    assert details(page)["Ops"] == ["MatMul\u00a0\u00d72, Sub, LeakyRelu"]
    page.focus("#part-choice")
    page.keyboard.press("Home")
    assert details(page)["Reads"][0].startswith("x from the model's inputs")


def test_a_part_says_why_it_was_rewritten(visit):
    model = build("k = Sqrt(four)  a = Div(x, k)  y = Tanh(a)", four=4.0)
    partition(save(model), ops="npu=Mul,Tanh", rewrite=True)
    verify("model.onnx", "parts", report="report")
    assert "div_as_mul replaced 'Div_a', which a device rejects" in details(visit())["Rewritten"]


def test_a_missing_part_is_drawn_in_its_place(three_parts, visit):
    Path("parts/part_1.onnx").unlink()
    verify("model.onnx", "parts", report="report")
    page = visit()
    titles = [text.partition(",")[0] for text in page.locator("#plan .part title").all_text_contents()]
    assert titles == ["part_0.onnx: not run", "part_1.onnx: fail", "part_2.onnx: not run"]
    assert column(page, "parts", "Part") == ["part_0.onnx", "part_1.onnx", "part_2.onnx"]
    assert details(page)["Makes"][0].startswith("d for part_2.onnx")
    assert "partition the model again" in page.inner_text("#next")


def test_seven_hundred_parts_can_each_be_seen_and_chosen(visit):
    alternating(700)
    verify("model.onnx", "parts", samples=1, report="report")
    page = visit()
    assert page.evaluate("document.documentElement.scrollHeight") < 5000
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 720})
        page.wait_for_function(
            "() => document.querySelector('#plan svg').viewBox.baseVal.width <= innerWidth"
        )
        parts = boxes(page, "#plan .box")
        assert len(parts) == 700 and overflow(page) == 0
        assert all(box["width"] > 3.9 and 0 < box["left"] < box["right"] < width for box in parts)
        assert all(a["right"] < b["left"] or a["bottom"] < b["top"] for a, b in itertools.pairwise(parts))
    assert page.input_value("#part-choice") == "part_002_npu.onnx"
    choose(page, 555)
    assert details(page)["Reads"][0].startswith("t555 from part_554_npu.onnx")


def test_a_parts_link_can_be_followed_by_keyboard_typed_and_undone_with_back(long_report, visit):
    page = visit(long_report)
    page.locator("#tensors").get_by_role("link", name="part_101_cpu.onnx").focus()
    page.keyboard.press("Enter")
    expect(page.locator("#part-choice")).to_have_value("part_101_cpu.onnx")
    page.evaluate("location.hash = '#part-50'")
    expect(page.locator("#part-choice")).to_have_value("part_050_npu.onnx")
    for part in ("part_101_cpu.onnx", "part_002_npu.onnx"):
        page.go_back()
        expect(page.locator("#part-choice")).to_have_value(part)
    assert page.locator("a[tabindex]").count() == 0


def test_back_returns_to_a_part_that_was_chosen_in_the_diagram_or_the_list(long_report, visit):
    page = visit(long_report)
    page.select_option("#part-choice", "part_005_cpu.onnx")
    assert page.url.endswith("#part-5")
    page.locator("[data-part='20']").click()
    page.locator("#part-details").get_by_role("link", name="part_019_cpu.onnx").click()
    expect(page.locator("#part-choice")).to_have_value("part_019_cpu.onnx")
    page.go_back()
    expect(page.locator("#part-choice")).to_have_value("part_020_npu.onnx")


def test_every_reader_of_a_tensor_can_be_shown(visit):
    body = "t0 = Sin(x)  " + "  ".join(f"t{at + 1} = Add(t{at}, x)" for at in range(5)).replace("t5 =", "y =")
    partition(save(build(body.replace(", x)", ", t0)"))), cuts="t0,t1,t2,t3,t4")
    verify("model.onnx", "parts", report="report")
    page = visit()
    page.get_by_role("button", name="and 2 more").click()
    assert details(page)["Makes"][0].startswith(
        "t0 for " + ", ".join(f"part_{at}.onnx" for at in range(1, 6))
    )
