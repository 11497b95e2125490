"""Models that only a vendor's runtime can load: with plugins, or with pieces already compiled."""

import hashlib
import os
import shutil
from pathlib import Path

import onnx
import pytest
from onnx import inliner

from onnx_seam.backends import ort
from onnx_seam.chain.loader import find_parts
from onnx_seam.chain.writer import LoadWarning
from partitioner import SeamError, extract, partition
from tests.support.judge import part_files, shape_of, views
from tests.support.messages import facts
from tests.support.models import build, editing, save, snapshot
from verifier.job.fixed_values import load_source
from verifier.verdict.hashes import as_written, parts_hasher
from verifier.verdict.structure import find_changes

DETECTOR = "(float[1,20,8] x) => (int32[1,1] count, float[1,10,4] boxes)"
PLUGIN = "b = MatMul(x, u)  s = MatMul(x, v)  count, boxes = EfficientNMS_TRT<max_output_boxes=10>(b, s)"


def detector(body=PLUGIN):
    return save(build(body, DETECTOR, opset=13, u=(8, 4), v=(8, 3)))


def test_a_plugin_in_the_default_domain_is_written_with_a_warning():
    (warning,) = partition(detector(), cuts=[["b", "s"]]).warnings
    assert warning.kind is LoadWarning.SOURCE_FAILS_TOO
    assert (warning.facts["part"], warning.facts["op"]) == ("part_1.onnx", "EfficientNMS_TRT")
    assert shape_of(views()[1].outputs["boxes"]) == [1, 10, 4]
    warnings = extract("model.onnx", "sub.onnx", inputs=["b", "s"]).warnings
    assert facts(warnings[:1], LoadWarning.SOURCE_FAILS_TOO)["op"] == "EfficientNMS_TRT"


@pytest.mark.parametrize(
    "node", ["y = Relu<vendor_hint=1>(cut)", "y = Gelu(cut)", "p = Plugin(cut)  q = Other(p)  y = Neg(q)"]
)
def test_any_node_that_the_source_cannot_load_either_is_a_warning(node):
    (warning,) = partition(build(f"cut = Neg(x)  {node}", opset=13), cuts="cut").warnings
    assert warning.kind is LoadWarning.SOURCE_FAILS_TOO


def test_a_plugins_output_can_be_spelled_out_when_its_input_is_resized():
    model = build("a = Relu(x)  y = Plugin(a)", "(float[n,4] x) => (float[n,4] y)")
    with pytest.raises(SeamError, match="spell out 'y' in --outputs"):
        extract(model, "sub.onnx", inputs="a:[2,4]:auto")
    extract(model, "sub.onnx", inputs="a:[2,4]:auto", outputs="y:[2,4]:float32")
    assert shape_of(onnx.load("sub.onnx").graph.output[0]) == [2, 4]


def test_a_plugin_does_not_hide_a_fault_in_another_part():
    with pytest.raises(SeamError, match="would not load"):
        extract(detector(), "sub.onnx", inputs="x:[1,20,9]", outputs="b:[1,20,4]:float32")


def test_a_plugin_is_named_when_its_dtype_is_missing_and_is_never_copied():
    with pytest.raises(SeamError, match="because of the op 'Plugin'"):
        partition(build("cut = Plugin(x)  y = Neg(cut)"), cuts="cut")
    model = build("k = Plugin(w1)  cut = MatMul(x, k)  y = MatMul(cut, k)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("k", 1, [4, 4]))
    partition(model, cuts="cut")
    assert [part.ops for part in views()] == [["Plugin", "MatMul"], ["MatMul"]]


@pytest.mark.parametrize(
    "node",
    [
        "cut = MatMul(p, w1)",
        "cut = Concat<axis=0>(p, p, x)",
        "cut = Cast<to=10>(p)",
        "cut = CastLike(p, k)",
        "cut = Less(p, p)",
        "cut = Shape(p)",
        "cut = NonZero(p)",
        "values, cut = TopK(p, k)",
        "mask = IsNaN(p)  cut = Where(mask, k, k)",
    ],
)
def test_behind_a_plugin_a_dtype_that_the_next_op_settles_is_known(node):
    def model(first):
        return build(f"p = {first}(x)  {node}  y = Cast<to=1>(cut)", "(float[4,4] x) => (float[] y)", k=[1])

    partition(model("Plugin"), cuts="cut")
    stand_in = onnx.shape_inference.infer_shapes(model("Neg"))
    (real,) = (value for value in stand_in.graph.value_info if value.name == "cut")
    assert views()[1].inputs["cut"].type.tensor_type.elem_type == real.type.tensor_type.elem_type


@pytest.mark.parametrize("node", ["Gather(p, k)", "Pow(p, x)", "CastLike(x, p)", "Reshape(p, k)"])
def test_behind_a_plugin_no_dtype_is_guessed(node):
    with pytest.raises(SeamError, match="because of the op 'Plugin'"):
        partition(build(f"p = Plugin(x)  cut = {node}  y = Neg(cut)", k=[1]), cuts="cut")


@pytest.mark.parametrize("goal", [{"parts": 2}, {"max_size": 40_000}])
def test_a_chosen_cut_avoids_a_tensor_of_unknown_dtype(goal):
    body = """a = MatMul(x, u)  b = MatMul(a, v)  p = Plugin(b)
        q = Relu(p)  c = MatMul(q, w)  y = MatMul(c, z)"""
    io = "(float[1,64] x) => (float[1,64] y)"
    partition(build(body, io, **dict.fromkeys("uvwz", (64, 64))), **goal)
    assert list(views()[1].inputs) == ["b"]


def compiled(*contexts, embed=0, compiler="QNN"):
    """A chain of EPContext nodes. None relies on an earlier node's binary, as Qualcomm's compiler has it."""
    nodes = []
    for at, context in enumerate(contexts):
        own = "main_context=0" if context is None else f'main_context=1, ep_cache_context="{context}"'
        attributes = f'{own}, embed_mode={embed}, source="{compiler}", partition_name="piece_{at}"'
        nodes.append(f"t{at + 1} = com.microsoft.EPContext<{attributes}>(t{at})")
    io = f"(float[2] t0) => (float[2] t{len(contexts)})"
    model = build(" ".join(nodes), io, domains={"com.microsoft": 1})
    model.graph.value_info.extend(
        onnx.helper.make_tensor_value_info(f"t{at}", 1, [2]) for at in range(1, len(contexts))
    )
    return save(model, "source/model.onnx")


def put(name, data):
    Path("source", name).parent.mkdir(parents=True, exist_ok=True)
    Path("source", name).write_bytes(data)


def binaries(file):
    """Return what each node of a written model holds or names, as a runtime would find it."""
    found = []
    for node in onnx.load(file).graph.node:
        has = {item.name: onnx.helper.get_attribute_value(item) for item in node.attribute}
        binary = has["ep_cache_context"] if has["main_context"] else None
        found.append(
            (Path(file).parent / binary.decode()).read_bytes() if binary and not has["embed_mode"] else binary
        )
    return found


@pytest.mark.parametrize("name", ["context.bin", "deep/er.engine", "manifest.json", "part_1.onnx"])
def test_a_compiled_context_moves_with_its_part(name):
    put(name, b"compiled")
    result = partition(compiled(name, name), cuts="t1")
    partition("source/model.onnx", cuts="t1", force=True)
    extract("source/model.onnx", "piece/sub.onnx", inputs="t1")
    shutil.rmtree("source")
    os.rename("parts", "moved")
    assert [binaries(file) for file in (*part_files("moved"), "piece/sub.onnx")] == [[b"compiled"]] * 3
    assert [data.sha256 for data in result.parts[0].data] == [hashlib.sha256(b"compiled").hexdigest()]
    assert len(snapshot("moved")) == 5 and len(list(Path("moved").glob("*.onnx"))) == 2


@pytest.mark.parametrize("embed", [0, 1])
def test_a_node_parted_from_its_main_context_gets_the_binary_that_names_it(embed):
    first, second = b"piece_0 piece_20 piece_3", b"piece_1 piece_2 piece_4"
    put("a.bin", first)
    put("b.bin", second)
    mains = (first.decode(), second.decode()) if embed else ("a.bin", "b.bin")
    partition(compiled(*mains, None, None, None, embed=embed), cuts="t2")
    assert list(map(binaries, part_files("parts"))) == [[first, second], [second, first, None]]


def test_a_compiled_context_counts_towards_a_size_cap_once():
    put("a.bin", bytes(5000))
    put("b.bin", bytes(5000))
    assert len(partition(compiled("a.bin", None, None), max_size=6500, dry_run=True).parts) == 1
    assert [part.bytes > 5000 for part in partition(compiled("a.bin", "b.bin"), max_size=6500).parts] == [
        True
    ] * 2


@pytest.mark.parametrize(
    ("name", "message"),
    [("../secret.bin", "outside its folder"), ("link.bin", "outside its folder"), ("gone.bin", "is missing")],
)
def test_a_compiled_context_is_found_by_the_rules_for_weights(refused, name, message):
    Path("secret.bin").write_bytes(b"secret")
    source = compiled(name, None)
    os.symlink("../secret.bin", "source/link.bin")
    assert message in refused("partition", source, "--cuts", "t1")


def test_onnxruntime_is_told_where_a_parts_context_lies(monkeypatch):
    told, create = [], ort.ort.InferenceSession

    def spy(data, options, *rest, **keywords):
        told.append(options.get_session_config_entry("ep.context_file_path"))
        return create(data, options, *rest, **keywords)

    put("a.bin", b"compiled")
    monkeypatch.setattr(ort.ort, "InferenceSession", spy)
    partition(compiled("a.bin", None), cuts="t1")
    assert {Path(path).name for path in told[-2:]} == {"part_0.onnx", "part_1.onnx"}


def changes(parts="parts"):
    source = load_source("source/model.onnx")
    return [str(change.reason) for change in find_changes(source, find_parts(parts).parts, source.live)]


@pytest.mark.parametrize(("embed", "weights"), [(0, None), (1, None), (0, "shared")])
def test_a_split_context_is_unchanged_whichever_node_and_file_hold_its_binary(embed, weights):
    first, second = b"piece_0 piece_3", b"piece_1 piece_2"
    put("a.bin", first)
    put("b.bin", second)
    mains = (first.decode(), second.decode()) if embed else ("a.bin", "b.bin")
    partition(compiled(*mains, None, None, embed=embed), cuts="t2", weights=weights)
    assert changes() == []
    assert len(list(Path("parts").glob("*.bin"))) == (0 if embed else 2 if weights else 4)


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda file: file.write_bytes(b"compiler"), "another compiled context"), (Path.unlink, "is missing")],
)
def test_a_changed_binary_is_a_change_to_every_node_that_it_serves(damage, words):
    put("a.bin", b"compiled")
    partition(compiled("a.bin", None, None), cuts="t1")
    damage(Path("parts/part_1.onnx.context.bin"))
    assert [words in change for change in changes()] == [True, True]


def test_a_node_that_has_lost_its_main_context_is_a_change():
    put("a.bin", b"compiled")
    partition(compiled("a.bin", None), cuts="t1")
    with editing("parts/part_1.onnx") as part:
        next(item for item in part.graph.node[0].attribute if item.name == "main_context").i = 0
    assert changes() == ["the EPContext node 'EPContext_t2' has no compiled context in its part"]


def test_binaries_count_among_a_models_files():
    put("a.bin", b"compiled")
    result = partition(compiled("a.bin", None), cuts="t1")
    assert [(data.file, data.sha256) for data in result.source.data] == [
        ("a.bin", hashlib.sha256(b"compiled").hexdigest())
    ]
    Path("parts/part_1.onnx.context.bin").write_bytes(b"compiler")
    found = find_parts("parts")
    with parts_hasher(found) as hashes:
        assert as_written(found, hashes) == {"part_0.onnx"}


@pytest.mark.parametrize("output", ["sub.onnx", "sub.onnx.context.bin"])
def test_extract_never_overwrites_a_context_of_the_source(output):
    put("sub.onnx.context.bin", b"first")
    put("b.bin", b"second")
    source = compiled("sub.onnx.context.bin", "b.bin")
    before = snapshot("source")
    with pytest.raises(SeamError, match="would overwrite the source"):
        extract(source, f"source/{output}", inputs="t1")
    assert snapshot("source") == before


def test_force_never_deletes_a_context_of_the_source():
    put("a.bin", b"compiled")
    partition(compiled("a.bin", "a.bin"), cuts="t1")
    shutil.copy("parts/part_1.onnx", "parts/kept.onnx")
    with pytest.raises(SeamError, match="would delete the source"):
        partition("parts/kept.onnx", parts=1, force=True)
    assert binaries("parts/kept.onnx") == [b"compiled"]


def test_a_context_that_a_functions_caller_names_is_not_left_behind():
    put("a.bin", b"compiled")
    function = """<domain: "my", opset_import: ["com.microsoft": 1]> Piece <file> (i) => (o) {
        o = com.microsoft.EPContext<embed_mode=0, main_context=1, ep_cache_context: string = @file>(i) }"""
    body = 'cut = Neg(x)  y = my.Piece<file="a.bin">(cut)'
    model = build(body, domains={"com.microsoft": 1, "my": 1}, functions=function)
    with pytest.raises(SeamError, match="Inline the function first"):
        partition(save(model, "source/model.onnx"), cuts="cut")
    partition(save(inliner.inline_local_functions(model), "source/model.onnx"), cuts="cut")
    assert binaries("parts/part_1.onnx") == [b"compiled"]


@pytest.mark.parametrize("weights", [None, "shared"])
def test_both_files_of_an_ir_go_under_the_stem_of_each_part(weights):
    put("net.xml", b"<net/>")
    put("net.bin", bytes(5000))
    result = partition(compiled("net.xml", "net.xml", compiler="OpenVINO"), cuts="t1", weights=weights)
    for part, file in zip(result.parts, part_files("parts"), strict=True):
        assert [data.file for data in part.data] == [f"{file.stem}.xml", f"{file.stem}.bin"]
        assert binaries(file) == [b"<net/>"] and file.with_suffix(".bin").read_bytes() == bytes(5000)
    assert changes() == []
    Path("parts/part_1.bin").write_bytes(b"other weights")
    assert ["another compiled context" in change for change in changes()] == [True]


def test_a_dlc_container_moves_with_its_part():
    put("net.dlc", b"container")
    body = 'a = Neg(x)  y = com.microsoft.EPContext<ep_context_type="dlc", ep_dlc_context="net.dlc">(a)'
    partition(save(build(body, domains={"com.microsoft": 1}), "source/model.onnx"), cuts="a")
    name = onnx.helper.get_node_attr_value(onnx.load("parts/part_1.onnx").graph.node[0], "ep_dlc_context")
    assert Path("parts", name.decode()).read_bytes() == b"container" and name.endswith(b".dlc")
    assert changes() == []
