"""The example's page, and the manual's scripts, as a user meets them."""

import subprocess
import sys

import numpy as np
import pytest
from playwright.sync_api import expect

from partitioner import partition
from tests.support.decoders import fused_decoder
from tests.support.judge import run_plain
from tests.support.models import build, save
from tests.web.browser import EXAMPLE
from tests.web.support import manual_blocks, tied_table

pytestmark = pytest.mark.slow

expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        yield opened


def test_the_page_loads_a_folder_runs_the_values_given_and_recovers_from_errors(page, server, url):
    parts = tied_table().parts
    page.goto(f"{server.url}/?parts={url}absent")
    expect(page.get_by_role("alert")).to_contain_text("manifest.json: status 404")
    page.get_by_label("Parts folder").fill(url)
    page.get_by_role("button", name="Load").click()
    expect(page.locator("summary")).to_contain_text(f"model.onnx in {len(parts)} parts")

    page.get_by_label("n", exact=True).fill("2")
    for values, error in [("1, 2, 3", "holds 2 values"), ("1.5", "'ids' is int64"), ("250", ".onnx failed")]:
        page.get_by_label("Values of ids").fill(values)
        page.get_by_role("button", name="Run").click()
        expect(page.get_by_role("alert")).to_contain_text(error)
    page.get_by_label("Values of ids").fill("[3, 240]")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#results")).to_be_visible()
    expect(page.get_by_role("alert")).to_be_hidden()

    name, kind, least, greatest, first = page.locator("#outputs td").all_inner_texts()
    y = run_plain("model.onnx", {"ids": np.array([3, 240])})["y"]
    assert (name, kind) == ("y", "float32[2,250]")
    shown = [float(word) for word in (least, greatest, *first.split(", ")[:-1])]
    np.testing.assert_allclose(shown, [y.min(), y.max(), *y[0, :6]], rtol=1e-4)


def test_the_page_shows_names_as_text_and_fills_inputs_of_any_type(page, server, url):
    io = "(float16[2] h, bool b, string[2] s) => (float16[2] p, bool q, string[2] r)"
    model = build("p = Identity(h)  q = Not(b)  r = Identity(s)", io)
    model.graph.node[0].output[0] = model.graph.output[0].name = "<b>p</b>"
    partition(save(model), cuts="q")
    page.goto(f"{server.url}/?parts={url}")
    for name, values in {"h": "0.5", "b": "false", "s": "a b,c"}.items():
        page.get_by_label(f"Values of {name}").fill(values)
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#outputs td:first-child")).to_have_text(["<b>p</b>", "q", "r"])
    expect(page.locator("#outputs td:last-child")).to_have_text(["0.5, 0.5", "1", "a b, c"])


def test_the_manuals_script_prints_what_the_manual_and_python_say(tab, url):
    subprocess.run([sys.executable, EXAMPLE.parent / "demo.py", "."], check=True, capture_output=True)
    partition("model.onnx", max_size="6kB", rewrite=True, weights="shared", force=True)
    with tab.page.expect_console_message(lambda message: message.type == "log", timeout=60_000) as logged:
        tab.page.add_script_tag(type="module", content=manual_blocks("js")[0].replace('"parts/"', f'"{url}"'))
    scores = run_plain("model.onnx", {"image": np.ones((1, 3, 32, 32), np.float32)})["scores"]
    assert logged.value.text == manual_blocks("text")[0].strip()
    assert logged.value.text.endswith(f"{scores[0, 0]:.3f}")


def test_a_decoder_runs_at_the_sizes_that_the_page_starts_with(page, server, url):
    partition(save(fused_decoder()), cuts="packed")
    page.goto(f"{server.url}/?parts={url}")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#outputs")).to_contain_text("float32[1,2,1,8]")
    expect(page.get_by_label("past", exact=True)).to_have_value("0")


def test_the_results_can_be_read_at_a_phones_width(three_parts, page, server, url):
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(f"{server.url}/?parts={url}")
    page.get_by_role("button", name="Run").click()
    expect(page.locator("#results")).to_be_visible()
    assert all(
        cell.bounding_box()["x"] + cell.bounding_box()["width"] <= 360
        for cell in page.locator("#outputs td").all()
    )


def test_a_browser_with_no_gpu_is_told_so_and_the_ops_are_not_blamed(three_parts, page, server, url):
    page.add_init_script(
        "Object.defineProperty(navigator, 'gpu', { value: { requestAdapter: async () => null } })"
    )
    page.goto(f"{server.url}/?parts={url}&provider=webgpu")
    expect(page.get_by_role("alert")).to_contain_text("no WebGPU adapter")


def test_opened_as_a_file_the_page_says_that_it_needs_a_server(page):
    page.goto((EXAMPLE / "index.html").as_uri())
    expect(page.get_by_role("alert")).to_contain_text("Serve this folder")
