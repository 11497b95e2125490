import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from partitioner import SeamError, partition
from tests.support.judge import shape_of, views
from tests.support.models import DYNAMIC, THREE_LAYERS, TWO_LAYERS, build, move_out, save, snapshot


@pytest.fixture(autouse=True)
def source():
    return save(build(TWO_LAYERS, DYNAMIC, w1=(4, 128), w2=(128, 4)))


def test_the_table_gives_each_parts_figures(run):
    save(build("a = MatMul(x, w1)  y = MatMul(a, w1)"))
    status, out, err = run("partition", "model.onnx", "--cuts", "a")
    size = str(os.path.getsize("parts/part_1.onnx"))
    assert (status, err) == (0, "")
    assert out.splitlines()[2].split() == ["part_1.onnx", "1", size, "B", "a", "y", "32", "B", "64", "B"]
    assert "\x1b" not in out


def test_json_is_the_manifest_and_its_hashes_are_the_files(run, source):
    record = json.loads(run("partition", source, "--cuts", "cut", "--json").out)
    assert record == json.loads(Path("parts/manifest.json").read_text())
    assert (record["format"], record["source"]["name"]) == (1, "model.onnx")
    assert record["source"]["sha256"] == hashlib.sha256(source.read_bytes()).hexdigest()
    for part in record["parts"]:
        assert part["sha256"] == hashlib.sha256(Path("parts", part["file"]).read_bytes()).hexdigest()
    assert record["parts"][1]["inputs"] == [{"name": "cut", "dtype": "float32", "shape": ["batch", 128]}]


def test_a_dry_run_writes_nothing_and_knows_the_sizes(source):
    planned = partition(source, cuts="cut", dry_run=True)
    assert os.listdir() == ["model.onnx"]
    partition(source, cuts="cut")
    assert [part.bytes for part in planned.parts] == [
        os.path.getsize(f"parts/part_{n}.onnx") for n in range(2)
    ]


@pytest.mark.slow
def test_the_same_input_gives_the_same_bytes_in_any_process():
    save(build(THREE_LAYERS, DYNAMIC))
    for seed in "12":
        command = [
            sys.executable,
            "-m",
            "partitioner",
            "model.onnx",
            "--ops",
            "npu=MatMul,Sub",
            "--parts",
            "6",
            "-o",
            seed,
        ]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"PYTHONHASHSEED": seed})
    assert snapshot("1") == snapshot("2")


@pytest.mark.parametrize(
    "words",
    [["--shape", s] for s in ("x=5,4", "x=5x4", "x=[5,4]", "x= [5, 4]", "x=(5,4)")] + [["--dim", "batch=5"]],
)
def test_shapes_may_be_spelled_in_the_usual_ways(run, words):
    assert run("partition", "model.onnx", "--cuts", "cut", *words).status == 0
    assert shape_of(views()[1].inputs["cut"]) == [5, 128]


@pytest.mark.parametrize("words", [["a, cut"], ["a,", "cut"], [" a ,cut,"]])
def test_a_list_may_have_spaces(run, words):
    assert run("partition", "model.onnx", "--cuts", *words).status == 0
    assert len(views()) == 3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (b"<!doctype html><title>Not found</title>", "not an ONNX model"),
        (b"\x08\x09", "not a whole ONNX model"),
    ],
)
@pytest.mark.parametrize(
    "command", [["partition", "bad.onnx", "--cuts", "cut"], ["verify", "bad.onnx", "model.onnx"]]
)
def test_a_file_that_is_no_model_is_refused(refused, command, content, cause):
    Path("bad.onnx").write_bytes(content)
    assert cause in refused(*command)


def test_a_model_cut_short_anywhere_is_refused(source):
    whole = source.read_bytes()
    for length in (*range(1, len(whole), 37), *range(len(whole) - 80, len(whole))):
        source.write_bytes(whole[:length])
        with pytest.raises(SeamError, match="truncated"):
            partition(source, cuts="cut")
    assert os.listdir() == ["model.onnx"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cuts", "cutt"], "Did you mean 'cut'?"),
        (["--cuts", "x"], "leaves its part empty: it is an input"),
        (["--cuts", "w1"], "it is a weight"),
        (["--cuts", "y"], "leaves the last part empty"),
        (["--cuts", "cut,cut"], "leaves its part empty"),
        (["--cuts", ","], "names nothing"),
        ([], "nothing says where to split"),
        (["--cuts", "cut", "--parts", "2"], "cannot be combined"),
        (["--parts", "0"], "1 or more"),
        (["--parts", "4"], "Ask for 3 or fewer"),
        (["--max-size", "big"], "is not a size"),
        (["--cuts", "cut", "--shape", "z=1,4"], "not an input"),
        (["--cuts", "cut", "--shape", "x=1,5"], "but it is [batch,4]"),
        (["--cuts", "cut", "--dim", "bach=1"], "Did you mean 'batch'?"),
        (["--cutz", "cut"], "Did you mean '--cut"),
        (["--cuts", "cut", "-o", "model.onnx"], "is a file"),
    ],
)
def test_bad_arguments_get_a_cause_and_a_remedy(refused, words, message):
    assert message in refused("partition", "model.onnx", *words)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("cut = Add(x, b)  b = Neg(cut)  y = Sin(b)", "a cycle through the nodes 'Neg_b', 'Add_cut'"),
        ("cut = Sin(ghost)  y = Neg(cut)", "reads 'ghost', which nothing makes"),
        ("cut = Sin(x)  cut = Cos(x)  y = Neg(cut)", "'cut' is defined twice"),
        ("cut = Sin(x)  k = Constant<value_int=1>()  y = Add(cut, k)", "Check that the source model loads"),
        ("cut = Sin(x)  y = MatMul(cut, cut)", "would not load"),
    ],
)
def test_a_broken_graph_is_refused(refused, body, message):
    save(build(body))
    assert message in refused("partition", "model.onnx", "--cuts", "cut", "-o", "new/deep/parts")


def test_a_missing_model_or_missing_weights_are_refused(refused):
    assert "does not exist" in refused("partition", "other.onnx", "--cuts", "cut")
    model = build(TWO_LAYERS)
    move_out(model.graph.initializer[0], "weights.bin")
    save(model)
    os.remove("weights.bin")
    assert "there is no file weights.bin" in refused("partition", "model.onnx", "--cuts", "cut")


def test_a_cut_inside_a_body_names_the_node_that_holds_it(refused):
    branch = "b () => (float[2,4] p) { inner = Sin(x)  p = Neg(inner) }"
    save(build(f"y = If(flag) <then_branch = {branch}, else_branch = {branch}>", flag=True))
    assert "inside a body of the If node 'If_y'" in refused("partition", "model.onnx", "--cuts", "inner")


@pytest.mark.parametrize("module", ["partitioner", "verifier"])
def test_help_imports_nothing_heavy(module):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", module, "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and f"{module}.cli" in imported
    assert not imported & {"onnx", "onnxruntime", "pandas", "numpy", "logging", "filelock"}


@pytest.mark.slow
def test_paths_with_spaces_and_accents_work_in_an_ascii_locale(source):
    folder = Path("mes mod\u00e8les")
    model = build("caf = MatMul(x, w1)  y = MatMul(caf, w2)", w1=(4, 128), w2=(128, 4))
    model.graph.node[0].output[0] = model.graph.node[1].input[0] = "caf\u00e9"
    move_out(model.graph.initializer[0], "donn\u00e9es.bin", folder)
    path = save(model, folder / "r\u00e9seau.onnx")
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    for words in (
        ["partitioner", path, "--cuts", "caf\u00e9", "-o", folder / "parts"],
        ["verifier", path, folder / "parts"],
    ):
        done = subprocess.run([sys.executable, "-m", *words], capture_output=True, env=ascii_locale)
        assert done.returncode == 0, done.stderr
    assert "caf\u00e9" in Path("reports/r\u00e9seau/tensors.csv").read_text("utf-8-sig")


def test_inspect_gives_the_ops_and_cut_points_that_really_work(run, source):
    facts = json.loads(run("partition", "inspect", source, "--json").out)
    assert facts["inputs"] == {"x": "float32[batch,4]"}
    assert facts["ops"][0] == {"op": "MatMul", "count": 2, "weight_bytes": 4096}
    assert facts["cut_points"]
    for point in facts["cut_points"]:
        _, last = partition(source, cuts=[point["cut"]], dry_run=True).parts
        assert list(point["crossing"]) == [tensor.name for tensor in last.inputs]
        assert (point["weight_bytes_before"], point["weight_bytes_after"]) == (2048, 2048)
    assert "best cut points" in run("partition", "inspect", source).out


def test_inspect_finds_names_and_explains_coverage(run, source):
    found = run("partition", "inspect", source, "--find", "tanh*").out
    assert found.splitlines()[1].split() == ["cut", "float32[batch,128]", "Tanh_cut", "Tanh"]
    out = run("partition", "inspect", source, "--ops", "npu=MatMul").out
    assert "npu: Tanh is not among its ops" in out and "2 (67%)" in out
    assert "supporting Tanh: 3 parts to 1" in out


@pytest.mark.parametrize(
    ("formula", "shown"),
    [
        ("floor(floor(height/2 - 1/2)/2) + 1", "f(height)"),
        ("batch*heads*(past_length + sequence_length)", "f(...)"),
        ("past_sequence_length + 1", "past_sequence_length + 1"),
        ("2*n + 1", "2*n + 1"),
    ],
)
def test_inspect_keeps_formulas_short_but_json_has_them_whole(run, formula, shown):
    model = build("y = Neg(x)", "(float[n] x) => (float[n] y)")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = formula
    for flags in ([], ["--find", "y"]):
        assert f"float32[{shown}]" in run("partition", "inspect", save(model), *flags).out
        assert formula in run("partition", "inspect", "model.onnx", "--json", *flags).out


@pytest.mark.slow
def test_a_plain_split_imports_none_of_the_optional_features(three_parts):
    script = "import sys, partitioner.cli; partitioner.cli.main(['model.onnx', '--parts', '2', '--force'])"
    done = subprocess.run(
        [sys.executable, "-c", f"{script}; print(*sys.modules)"], capture_output=True, text=True
    )
    assert "onnx_seam.chain.writer" in done.stdout
    for name in (
        "planning.accuracy",
        "data.sample_files",
        "passes.rules",
        "passes.merge",
        "onnxscript",
        "pandas",
    ):
        assert name not in done.stdout


def test_inspect_offers_no_cut_at_a_shape(run):
    model = save(
        build("size = Shape(x)  r = Reshape(x, size)  a = MatMul(r, w1)  y = MatMul(a, w2)", DYNAMIC)
    )
    cuts = [
        point["cut"] for point in json.loads(run("partition", "inspect", model, "--json").out)["cut_points"]
    ]
    assert "a" in cuts and "size" not in cuts


def test_verify_says_when_its_arguments_are_swapped(refused, source):
    partition(source, parts=2)
    assert f"The source comes first: verify {source} parts" in refused("verify", "parts", source)
