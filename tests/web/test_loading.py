"""`Chain.create` in a browser: what it fetches, reports and refuses."""

import json
import os
import shutil
from pathlib import Path

import pytest

from partitioner import partition
from tests.support.models import TWO_LAYERS, build, save
from tests.web.browser import arrays
from tests.web.support import EVERY_ROW, X, assert_as_source, part_sizes, refusal, tied_table

pytestmark = pytest.mark.slow

FORMAT_1 = Path(__file__).parents[1] / "project" / "fixtures" / "format1"
WITH_PROGRESS = """
    const reports = [];
    const chain = await Chain.create(ort, url, { onProgress: (report) => reports.push(report) });
    const outputs = sent(await chain.run(feeds));
    await chain.release();
    return [outputs, reports];"""


def assert_progress_covers_the_folder(reports):
    sizes = part_sizes()
    loaded = [report["loaded"] for report in reports]
    assert loaded == sorted(set(loaded))
    assert {report["total"] for report in reports} == {loaded[-1]} == {sum(sizes.values())}
    assert {report["file"] for report in reports} == set(sizes)


def edit_manifest(change):
    path = Path("parts/manifest.json")
    manifest = json.loads(path.read_text())
    change(manifest)
    path.write_text(json.dumps(manifest))


def flip_a_bit(file):
    path = Path("parts", file)
    content = path.read_bytes()
    path.write_bytes(bytes([content[0] ^ 1]) + content[1:])


def test_a_sharded_table_and_shared_weights_match_python_and_each_file_is_fetched_once(tab, url, server):
    manifest = tied_table()
    read = [data.file for part in manifest.parts for data in part.data]
    assert "shard_weight" in [rewrite.rule for rewrite in manifest.rewrites]
    assert read.count("shared_0.data") == 2
    outputs, reports = tab.script(WITH_PROGRESS, url, EVERY_ROW)
    assert_as_source(arrays(outputs), EVERY_ROW)
    assert_progress_covers_the_folder(reports)
    asked = [path.removeprefix(url) for path in server.asked if path.startswith(url)]
    assert sorted(asked) == sorted(["manifest.json", *part_sizes()])


def test_parts_of_the_first_release_run_with_progress(tab, url):
    shutil.copytree(FORMAT_1 / "parts", "parts")
    outputs, reports = tab.script(WITH_PROGRESS, url, X)
    assert_as_source(arrays(outputs), X, FORMAT_1 / "model.onnx")
    assert_progress_covers_the_folder(reports)


@pytest.mark.parametrize("ending", ["", "/manifest.json", "/?v=2"])
def test_the_url_is_the_folder_or_its_manifest(three_parts, tab, url, ending):
    assert_as_source(tab.run(url.rstrip("/") + ending, X), X)


@pytest.mark.parametrize("file", ["part_1.onnx", "shared_0.data"])
def test_a_wrong_hash_names_the_file(tab, url, file):
    tied_table()
    flip_a_bit(file)
    assert f"{file} is not the file in the manifest: its SHA-256 is" in refusal(tab.run, url, EVERY_ROW)


@pytest.mark.parametrize(("extra", "expected"), [(-1, "it has {} bytes, not"), (1, "it has more than")])
def test_a_wrong_size_is_given_as_the_cause(three_parts, tab, url, extra, expected):
    size = part_sizes()["part_1.onnx"] + extra
    Path("parts/part_1.onnx").write_bytes(bytes(size))
    assert expected.format(size) in refusal(tab.run, url, X)


def test_a_part_changed_on_purpose_runs_without_the_check(three_parts, tab, url):
    with Path("parts/part_1.onnx").open("ab") as file:
        file.write(b"\x32\x02hi")  # doc_string
    assert_as_source(tab.run(url, X, checkHashes=False), X)


def test_a_page_that_cannot_hash_says_so_and_does_not_skip_the_check(three_parts, tab, url):
    body = """
        Object.defineProperty(crypto, "subtle", { value: undefined, configurable: true });
        await Chain.create(ort, url).finally(() => delete crypto.subtle);"""
    assert "not in a secure context" in refusal(tab.script, body, url)


def test_parts_that_the_browser_cached_from_an_earlier_split_are_fetched_again(three_parts, tab, url):
    for path in Path("parts").iterdir():
        os.utime(path, (1e9, 1e9))  # a file this old is taken to stay fresh
    tab.run(url, X)
    partition("model.onnx", cuts="a,c", force=True)
    assert_as_source(tab.run(url, X), X)


@pytest.mark.parametrize("file", ["manifest.json", "part_2.onnx", "shared_1.data"])
def test_a_missing_file_is_named(tab, url, file):
    tied_table()
    Path("parts", file).unlink()
    assert f"{url}{file}: status 404" in refusal(tab.run, url, EVERY_ROW)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda manifest: manifest.update(format=2), "has format 2, and this runner reads up to 1"),
        (lambda manifest: manifest.update(parts=[]), "is not a manifest"),
        (lambda manifest: manifest["parts"][0].update(file="../model.onnx"), "outside its folder"),
        (lambda manifest: manifest["parts"].reverse(), "no part makes 'd' in time"),
        (lambda manifest: manifest["file_bytes"].update({"part_0.onnx": 2**50}), "--max-size"),
    ],
)
def test_a_bad_manifest_is_refused(three_parts, tab, url, change, expected):
    edit_manifest(change)
    assert expected in refusal(tab.run, url, X)


def test_overriding_needs_a_manifest_that_lists_the_defaults(tab, url):
    shutil.copytree(FORMAT_1 / "parts", "parts")
    assert "This manifest is too old" in refusal(tab.run, url, X, overrides=["w"])


def test_a_broken_connection_names_the_file(three_parts, tab, url):
    tab.page.route("**/part_1.onnx", lambda route: route.abort(), times=1)
    assert "part_1.onnx: Failed to fetch" in refusal(tab.run, url, X)
    tab.page.unroute_all()  # a route switches the browser's cache off


def test_a_web_page_in_place_of_the_manifest_is_refused(three_parts, tab, url):
    Path("parts/manifest.json").write_text("<!doctype html>")
    assert "is not valid JSON" in refusal(tab.run, url, X)


@pytest.mark.parametrize(
    "body",
    [
        "s = SequenceConstruct(x, x)  y = SequenceAt(s, at)",
        "s = Cast<to=16>(x)  y = Cast<to=1>(s)",
        "s = QuantizeLinear<output_dtype=22>(x, step)  y = DequantizeLinear(s, step)",
    ],
    ids=["sequence", "bfloat16", "int4"],
)
def test_a_boundary_that_a_browser_cannot_pass_is_refused_before_any_part_is_fetched(tab, url, server, body):
    partition(save(build(body, opset=21, ir=10, at=0, step=0.25)), cuts="s")
    assert "part_1.onnx reads 's'" in refusal(tab.run, url, X)
    assert not [path for path in server.asked if path.endswith(".onnx")]


def test_a_part_that_will_not_load_is_named_and_the_others_are_released(three_parts, tab, url):
    Path("parts/part_2.onnx").write_text("not a model")
    body = """
        let open = 0;
        const create = async (...given) => {
          const session = await ort.InferenceSession.create(...given);
          const release = session.release.bind(session);
          open++;
          return Object.assign(session, { release: () => (open--, release()) });
        };
        const counting = { ...ort, InferenceSession: { create } };
        return Chain.create(counting, url, { checkHashes: false }).catch((error) => [error.message, open]);"""
    message, still_open = tab.script(body, url)
    assert message.startswith("part_2.onnx will not load") and still_open == 0


@pytest.mark.parametrize(
    ("reaction", "expected"),
    [("stop.abort()", "AbortError"), ("{ throw new RangeError('mine') }", "RangeError")],
)
def test_a_signal_or_an_error_in_the_callback_stops_the_loading(three_parts, tab, url, reaction, expected):
    body = f"""
        const stop = new AbortController();
        const options = {{ signal: stop.signal, onProgress: () => {reaction} }};
        return Chain.create(ort, url, options).catch((error) => error.name);"""
    assert tab.script(body, url) == expected


def test_files_may_come_from_the_callers_own_fetch(three_parts, tab, url):
    body = """
        const moved = (address, options) => fetch(address.replace("/elsewhere/", url), options);
        return sent(await (await Chain.create(ort, "/elsewhere/", { fetch: moved })).run(feeds));"""
    assert_as_source(arrays(tab.script(body, url, X)), X)


def test_each_device_gets_its_own_session_options(tab, url):
    partition(save(build(TWO_LAYERS)), ops={"npu": ["MatMul"]})
    body = """
        const seen = [];
        const create = (bytes, options) =>
          (seen.push(options.logId), ort.InferenceSession.create(bytes, options));
        const options = { logId: "all", devices: { npu: { logId: "npu" } } };
        await Chain.create({ ...ort, InferenceSession: { create } }, url, options);
        return seen;"""
    assert tab.script(body, url) == ["npu", "all", "npu"]
    assert "The devices are 'npu', 'cpu'" in refusal(tab.run, url, X, devices={"gpu": {}})


def test_chains_may_load_and_run_at_the_same_time(tab, url):
    tied_table()
    body = """
        const chains = await Promise.all([Chain.create(ort, url), Chain.create(ort, url)]);
        const runs = [...chains, ...chains].map((chain) => chain.run(feeds));
        await Promise.all(chains.map((chain) => chain.release()));
        return (await Promise.all(runs)).map(sent);"""
    first, *others = tab.script(body, url, EVERY_ROW)
    assert_as_source(arrays(first), EVERY_ROW)
    assert others == [first] * 3
