"""Samples as people save them. Each test compares the values that were read with those that were written."""

import json
import os
from collections import UserDict
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnx_seam.data.adapter import Adjustment, InputAdapter, InputWarning
from onnx_seam.data.loader import DataLoader
from onnx_seam.graph.index import Graph
from onnx_seam.graph.storage.reader import load_model
from partitioner import SeamError, extract, partition
from tests.support.messages import facts, kinds
from tests.support.models import TWO_LAYERS, build, change_weight, noise, save
from verifier import Chain, verify

ONE, TWO = "float[1,4] x", "float[1,4] x, int64[1,4] mask"
X = [noise(str(number), (1, 4)) for number in range(12)]
MASK = [np.arange(4)[None] + number for number in range(12)]
PAIRS = [{"x": x, "mask": mask} for x, mask in zip(X, MASK, strict=True)]


def read(declared, inputs, **defaults):
    graph = Graph(load_model(build("y = Constant<value_int=1>()", f"({declared}) => (int64 y)", **defaults)))
    adapter = InputAdapter(graph, graph.inputs | graph.defaults)
    return list(DataLoader(inputs, adapter)), adapter


def assert_read(declared, inputs, expected, notes=(), skipped=(), **defaults):
    """`notes` lists the kinds of adjustment, or maps each to its cases."""
    samples, adapter = read(declared, inputs, **defaults)
    assert [sample.keys() for sample in samples] == [sample.keys() for sample in expected]
    for got, wanted in zip(samples, expected, strict=True):
        for name, value in wanted.items():
            assert isinstance(got[name], np.ndarray)
            np.testing.assert_array_equal(got[name], value, strict=True)
    assert kinds(adapter.notes) == list(notes)
    for kind in notes if isinstance(notes, dict) else ():
        assert facts(adapter.notes, kind)["cases"] == notes[kind]
    assert kinds(adapter.warnings) == [InputWarning.SKIPPED] * bool(skipped)
    paths = facts(adapter.warnings, InputWarning.SKIPPED)["paths"] if skipped else []
    assert sorted(map(Path, paths)) == sorted(Path("s", name) for name in skipped)


def written(files):
    """Fill the folder `s`. A value is bytes, a dict of arrays or an array, saved as the suffix says."""
    for name, value in files.items():
        path = Path("s", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if isinstance(value, bytes):
                file.write(value)
            elif path.suffix == ".json":
                file.write(json.dumps({key: array.tolist() for key, array in value.items()}).encode())
            elif isinstance(value, dict):
                np.savez(file, **value)
            elif path.suffix == ".pb":
                onnx.save_tensor(numpy_helper.from_array(value), file)
            elif path.suffix.lower() == ".npy":
                np.save(file, value)
            else:
                value.tofile(file)
    return "s"


def singles(count):
    return [{"x": x} for x in X[:count]]


# Folders


def test_every_kind_in_a_folder_is_read_in_natural_order():
    files = {"1.npz": {"x": X[0]}, "2/x.npy": X[1], "3.json": {"x": X[2]}, "4.NPY": X[3], "5.bin": X[4]}
    files |= {"6.pb": X[5], "7/input_0.pb": X[6], "7/more.npz": {"x": X[7]}, "10/deep/er.raw": X[8]}
    assert_read(ONE, written(files), singles(9), [Adjustment.RAW, Adjustment.PROTOBUF])


def test_links_are_followed_and_a_loop_is_named():
    written({"a/x.npy": X[0], "../store/b/x.npy": X[1], "../store/c.npz": {"x": X[2]}})
    os.symlink("../store/b", "s/b")
    os.symlink("../store/c.npz", "s/c.npz")
    os.symlink("..", "s/a/up")
    assert_read(ONE, "s", singles(3), skipped=["a/up"])
    os.symlink("../store/gone", "s/d")
    with pytest.raises(SeamError, match=r"is a link to .*gone, which does not exist"):
        read(ONE, "s")


def test_all_that_is_skipped_is_named_but_junk_and_the_outputs_of_test_data():
    quiet = [".DS_Store", "._a.npz", "Thumbs.db", "__MACOSX/a.npz", "model.onnx", "b/output_0.pb"]
    named = ["notes.txt", ".partial.npz", "c/cat.tiff", "weights.bin", "saved_model.pb"]
    files = dict.fromkeys(quiet + named, b"other") | {"config.json": b'{"size": {"x": 1}}'}
    written(files | {"a.npz": {"x": X[0]}, "b/input_0.pb": X[1]})
    os.mkdir("s/empty")
    assert_read(ONE, "s", singles(2), skipped=[*named, "config.json", "empty"])


@pytest.mark.parametrize(
    "stem", ["{name}{n}", "{name}_{n:03}", "{n}-{name}", "{name} ({n})", "run{n}_{name}_raw"]
)
def test_numbered_files_are_paired(stem):
    files = {
        stem.format(name=name, n=n) + ".npy": a for n, pair in enumerate(PAIRS) for name, a in pair.items()
    }
    assert_read(TWO, written(files), PAIRS, [Adjustment.GROUPED])


@pytest.mark.parametrize(
    ("declared", "files", "expected", "notes"),
    [
        (ONE, {"x.npy": X[0], "x1.npy": X[1], "x2.npy": X[2]}, singles(3), [Adjustment.GROUPED]),
        (ONE, {"x.bin": X[0], "x.npy": X[1]}, singles(2), [Adjustment.GROUPED, Adjustment.RAW]),
        (ONE, {"input_0.pb": X[0], "input_1.pb": X[1]}, singles(2), [Adjustment.PROTOBUF]),
        (TWO, {"x.npy": X[0], "mask.bin": MASK[0]}, PAIRS[:1], {Adjustment.RAW: ["'mask', as int64[1,4]"]}),
        (
            TWO,
            {"input_0.npy": X[0], "input_1.npy": MASK[0]},
            PAIRS[:1],
            {Adjustment.POSITIONAL: ["input_0.npy as 'x'", "input_1.npy as 'mask'"]},
        ),
        (
            TWO,
            {"a.npz": {"arr_0": X[0], "arr_1": MASK[0]}},
            PAIRS[:1],
            {Adjustment.POSITIONAL: ["arr_0 as 'x'", "arr_1 as 'mask'"]},
        ),
        (
            TWO,
            {"a.npz": {"arr_0": X[0], "mask": MASK[0]}},
            PAIRS[:1],
            {Adjustment.POSITIONAL: ["arr_0 as 'x'"]},
        ),
        (
            'float[1,4] in1, float[1,4] in11, float[1,4] "a/in1:0"',
            {"in1_5.npy": X[0], "in11_5.npy": X[1], "a_in1_0_5.npy": X[2]},
            [{"in1": X[0], "in11": X[1], "a/in1:0": X[2]}],
            [],
        ),
    ],
)
def test_files_make_samples_by_their_names(declared, files, expected, notes):
    assert_read(declared, written(files), expected, notes)


def test_a_default_is_given_by_a_file_only_together_with_the_input():
    files = {"a_w.npy": X[0], "x_1.npy": X[1], "w_1.npy": X[2]}
    expected = [{"x": X[0]}, {"x": X[1], "w": X[2]}]
    assert_read(f"{ONE}, float[1,4] w", written(files), expected, [Adjustment.GROUPED], w=(1, 4))


def test_an_array_that_is_named_for_none_of_several_inputs_is_skipped_with_a_warning():
    files = {"x.npy": X[0], "mask.npy": MASK[0], "labels.npy": MASK[1]}
    assert_read(TWO, written(files), PAIRS[:1], skipped=["labels.npy"])


@pytest.mark.parametrize(
    ("declared", "files", "message"),
    [
        (
            ONE,
            {"a/a.bin": X[0], "b/a.bin": bytes(15)},
            "has 15 bytes, but 'x' is float32[1,4], which takes 16",
        ),
        (ONE, {"a.bin": X[0].astype("d")}, "has 32 bytes"),
        ("float[n,4] x", {"a.bin": bytes(24)}, "a multiple of 16"),
        ("float[n,m] x", {"a.bin": X[0]}, "does not settle the shape"),
        ("bool[2] x", {"a.bin": b"\1\2"}, "other than 0 and 1"),
        (
            TWO,
            {"x_0.npy": X[0], "mask_0.npy": MASK[0], "x_1.npy": X[1]},
            "x_1.npy: the model also needs 'mask'",
        ),
        (TWO, {"a.npy": X[0], "b.npy": MASK[0]}, "holds one array, but the model needs 'x', 'mask'"),
        (TWO, {"a.npz": {"arr_0": X[0]}}, "no input named 'arr_0'"),
        (ONE, {"a.json": {"xx": X[0]}}, "Did you mean 'x'?"),
        (ONE, {"a.npz": {"x": X[0]}, "b.json": b'[{"x": [[1, 2, 3, 4]]},'}, "may be truncated"),
        (ONE, {"a.json": b'[{"x": [[1, 2, 3, 4]]}, [[5, 6, 7, 8]]]'}, "other than an object for each sample"),
        (ONE, {"a.json": b"", "cat.tiff": b""}, "holds no sample, only"),
    ],
)
def test_files_with_no_reading_or_several_are_refused(declared, files, message):
    with pytest.raises(SeamError) as caught:
        read(declared, written(files))
    assert message in str(caught.value)


# Kinds of file


def test_a_raw_files_length_settles_one_open_size():
    values = noise("x", (3, 4))
    assert_read("float[n,4] x", written({"a.bin": values}) + "/a.bin", [{"x": values}], [Adjustment.RAW])
    Path(written({"b.npy": values}), "b.npy").rename("b.bin")
    assert_read("float[n,4] x", "b.bin", [{"x": values}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_may_hold_any_text_and_have_a_byte_order_mark(encoding):
    words = ["caf\u00e9 {", "\u7b7b\U0001f600"]
    text = json.dumps([{"x": [word]} for word in words], ensure_ascii=False, indent=1).replace("\n", "\r\n")
    expected = [{"x": np.array([word], object)} for word in words]
    assert_read("string[1] x", written({"a.json": text.encode(encoding)}), expected)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("inputs", ["s", "s/b.json"])
def test_samples_in_another_encoding_are_refused_by_its_name_even_beside_good_ones(encoding, inputs):
    written({"a.npz": {"x": X[0]}, "b.json": json.dumps([{"x": X[1].tolist()}]).encode(encoding)})
    with pytest.raises(SeamError, match=rf"b\.json is in {encoding.upper()},") as caught:
        read(ONE, inputs)
    assert caught.value.remedy == "Save it as UTF-8."


def test_other_json_in_utf16_is_skipped_with_a_warning():
    files = {"a.npz": {"x": X[0]}, "config.json": '{"size": 1}'.encode("utf-16")}
    assert_read(ONE, written(files), singles(1), skipped=["config.json"])


# Dtypes and shapes


@pytest.mark.parametrize(
    ("declared", "given", "dtype"),
    [
        ("float", np.array([0.1, 1e-60, np.inf, np.nan]), "f"),
        ("float", np.array([0, 1, 255, 7], "B"), "f"),
        ("float16", np.array([0.1, 1, -65504, 7], "f"), "e"),
        ("bfloat16", np.array([0.5, 1, 3, 7]), ml_dtypes.bfloat16),
        ("double", np.array([0.1, 1, 3, 7], ">f"), "d"),
        ("int64", np.array([-(2**31), 1, 3, 7], "i"), np.int64),
        ("int32", np.array([2**31 - 1, -1, 3, 7], np.int64), "i"),
        ("int64", np.array([0.0, 1, -3, 7]), np.int64),
        ("int4", np.array([-8, 1, 3, 7]), ml_dtypes.int4),
        ("bool", np.array([0, 1, 1, 0]), bool),
        ("int64", np.array([True, False, True, True]), np.int64),
    ],
)
def test_values_that_fit_are_converted(declared, given, dtype):
    case = f"'x' from {given.dtype.name} to {np.dtype(dtype).name}"
    assert_read(
        f"{declared}[4] x", {"x": given}, [{"x": given.astype(dtype)}], {Adjustment.CONVERTED: [case]}
    )


@pytest.mark.parametrize(
    ("declared", "given"),
    [
        ("float", np.array([0, 1e39])),
        ("float", [0, 1e39]),
        ("float", np.array([0, 2**24 + 1])),
        ("float16", np.array([0, 70000], "f")),
        ("float8e4m3fn", np.array([0, 0.3], "f")),
        ("int32", np.array([0, 2**31])),
        ("uint64", np.array([0, -1])),
        ("int8", np.array([0, 200], "B")),
        ("int64", np.array([0, 1.5])),
        ("int64", [0, 1.5]),
        ("int64", np.array([0, np.nan])),
        ("int64", np.array([0, 2.0**63])),
        ("int4", np.array([0, 8])),
        ("bool", np.array([0, 2])),
    ],
)
def test_a_value_that_does_not_fit_is_refused_with_its_place(declared, given):
    with pytest.raises(SeamError, match=r"input 'x': the \w+ value \S+ at \[1\] does not fit"):
        read(f"{declared}[2] x", {"x": given})


@pytest.mark.parametrize("fields", [[("count", "i4")], [("low", "f2"), ("high", "f2")], [("big", ">f4")]])
def test_records_are_not_taken_for_the_bits_of_a_float(fields):
    with pytest.raises(SeamError, match=f"given records of '{fields[0][0]}'"):
        read(ONE, written({"a.npy": np.ones((1, 4), fields)}))


def test_the_tensors_of_a_sequence_are_converted_too():
    ((sample,), adapter) = read("seq(float[1,4]) x", {"x": [X[0].astype("d"), X[1][0]]})
    np.testing.assert_array_equal(np.array(sample["x"]), np.array(X[:2]), strict=True)
    assert kinds(adapter.notes) == [Adjustment.CONVERTED, Adjustment.BATCH_AXIS]


@pytest.mark.parametrize(
    ("declared", "given", "shape"),
    [("1,4", (4,), (1, 4)), ("n,m", (5,), (1, 5)), ("1", (), (1,)), ("time,batch,3", (5, 3), (5, 1, 3))],
)
def test_a_missing_batch_axis_is_added(declared, given, shape):
    values = noise("x", given)
    assert_read(
        f"float[{declared}] x", {"x": values}, [{"x": values.reshape(shape)}], [Adjustment.BATCH_AXIS]
    )


@pytest.mark.parametrize("join", [np.concatenate, np.stack])
def test_a_stack_for_a_batch_of_one_is_a_sample_for_each_row(join):
    given = {"x": join(X), "mask": join(MASK), "rate": np.arange(12), "gain": np.ones(12, "f")}
    expected = [pair | {"rate": np.array(n), "gain": given["gain"]} for n, pair in enumerate(PAIRS)]
    notes = {Adjustment.STACK: ["'x'", "'mask'", "'rate'"], Adjustment.REPEATED: ["'gain'"]}
    assert_read(f"{TWO}, int64 rate, float[12] gain", given, expected, notes)


@pytest.mark.parametrize(
    ("declared", "shapes", "message"),
    [
        ("float[1,4] x, float[1,4] z", [(8, 4), (3, 4)], "'z' is a stack of 3"),
        ("float[1,4] x, float[n,4] z", [(8, 4), (8, 4)], "may be a stack too"),
        ("float[2,4] x", [(8, 4)], "given float32[8,4]"),
        ("float[n,4] x", [(8, 2, 4)], "given float32[8,2,4]"),
        ("float[1,4] x", [(0, 4)], "given float32[0,4]"),
        ("float[2,4] x", [(4,)], "given float32[4]"),
        ("float[1,3,2,2] x", [(1, 2, 2, 3)], "given float32[1,2,2,3]"),
    ],
)
def test_a_shape_with_no_reading_or_several_is_refused(declared, shapes, message):
    with pytest.raises(SeamError) as caught:
        read(declared, {name: noise(name, shape) for name, shape in zip("xz", shapes, strict=False)})
    assert message in str(caught.value)


# The user's own code


class Refilled:
    """It has a length, as a DataLoader has."""

    def __len__(self):
        return 3

    def __iter__(self):
        sample = {"x": np.zeros((2, 4), "f")}
        for value in (-100, 1, 2):
            sample["x"][:] = value + np.arange(4)
            yield sample


@pytest.mark.parametrize("make", [Refilled, lambda: iter(Refilled())])
def test_a_generator_may_refill_one_array(make):
    partition(save(build("a = Neg(x)  y = Min(a, k)", k=5.0)), cuts="a")
    change_weight("parts/part_1.onnx", "k", lambda _: 10)
    result = verify("model.onnx", "parts", inputs=make())
    assert (result.verdict, result.blame.sample, result.run["samples"]) == ("fail", 0, 3)


def test_a_refilled_map_is_copied_too():
    def refilled(table={}):  # noqa: B006
        for value in (1.0, 2.0):
            table[7] = value
            yield {"x": table}

    assert read("map(int64, float) x", refilled())[0] == [{"x": {7: 1.0}}, {"x": {7: 2.0}}]


class OnDemand(UserDict):
    def __getitem__(self, name):
        return np.load(self.data[name])


@pytest.mark.parametrize(
    "make", [lambda: ({"x": np.load(name)} for name in ["gone.npy"]), lambda: [OnDemand(x="gone.npy")]]
)
def test_a_file_that_the_users_code_misses_is_named(make):
    source = save(build(TWO_LAYERS))
    with pytest.raises(SeamError, match=r"the code that makes the inputs failed: FileNotFound.*gone\.npy"):
        verify(source, source, inputs=make(), report="out")
    assert os.listdir() == ["model.onnx"]


# What the user is told


@pytest.fixture
def untidy_samples():
    save(build(TWO_LAYERS, "(float[1,4] x) => (float[1,4] y)"))
    stack = {"arr_0": np.concatenate(X[:5]).astype("d")}
    return written({"a.npz": stack, "b.npz": stack, "c.npy": X[0][0], "notes.txt": b""})


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        ["verify", "model.onnx", "model.onnx", "--inputs"],
        ["partition", "model.onnx", "--cuts", "cut", "--optimize", "onnxslim", "--inputs"],
        ["partition", "extract", "model.onnx", "-o", "sub.onnx", "--optimize", "onnxslim", "--model-inputs"],
    ],
)
def test_each_command_says_once_how_it_read_the_samples(run, untidy_samples, words):
    status, out, err = run(*words, untidy_samples)
    assert status == 0 and err.count("notes.txt") == 1
    assert [out.count(text) for text in ("arr_0 as 'x'", "float64 to float32", "a stack was")] == [1, 1, 1]
    assert ("11 given samples" if words[0] == "verify" else "only the first 8 samples") in out


def test_samples_limits_the_rows_of_a_stack_and_the_report_has_the_notes(untidy_samples):
    result = verify("model.onnx", "model.onnx", inputs=untidy_samples, samples=3, report="out")
    assert result.run["samples"] == 3 and len(result.notes) == 3
    assert json.loads(Path("out/report.json").read_text())["notes"] == result.notes


def test_extract_reads_a_generator_once_however_often_it_runs_the_model():
    model = build("n = NonZero(x)  s = Squeeze(n)  f = Cast<to=1>(s)  y = Neg(f)", f"({ONE}) => (float[] y)")
    (part,) = extract(model, "sub.onnx", inputs="s", outputs="f", model_inputs=iter(singles(2))).parts
    assert len(part.inputs[0].shape) == len(part.outputs[0].shape) == 2


def test_an_export_is_a_folder_of_samples(three_parts):
    first = verify("model.onnx", "parts", export="board")
    again = verify("model.onnx", "parts", inputs="board")
    assert (again.run["input_types"], again.notes, again.warnings) == (first.run["input_types"], [], [])


@pytest.mark.parametrize(
    "feed",
    [{"x": X[0].astype("d")}, {"x": MASK[0]}, {"x": X[0][0]}, {"x": np.concatenate(X)}, {"arr_0": X[0]}],
)
def test_a_chain_adjusts_nothing(feed):
    partition(build(TWO_LAYERS, "(float[1,4] x) => (float[1,4] y)"), cuts="cut")
    with pytest.raises(SeamError, match=r"expected float32\[1,4\]|no input named"):
        Chain("parts").run(None, feed)
