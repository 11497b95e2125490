"""Profiles: where their rules send each node, and what is said of a bad one."""

import json
from pathlib import Path

import pytest
from onnx import TensorProto

from partitioner import partition
from partitioner.planning.advice import Advice
from tests.support.device_files import FILES
from tests.support.judge import part_files, split
from tests.support.messages import facts
from tests.support.models import DYNAMIC, THREE_LAYERS, build, quantized_residual, save, snapshot

CONFIGS = Path(__file__).parents[3] / "configs" / "devices"
IMAGE = "(float[1,4,8,8] x) => (float[1,4,8,8] y)"
CONVS = """a = Conv<pads=[1,1,1,1]>(x, k3)  b = Conv<pads=[2,2,2,2]>(a, k5)  c = Conv<group=4>(b, k1)
    y = Relu(c)"""


def convs(io=IMAGE):
    return build(CONVS, io, k3=(4, 4, 3, 3), k5=(4, 4, 5, 5), k1=(4, 1, 1, 1))


def placed(model, profile, **options):
    """Return the non-constant tensors that each device makes, and why any node fell back."""
    Path("profile.toml").write_text(profile)
    parts = split(model, devices="profile.toml", **options)
    record = json.loads(Path("parts/manifest.json").read_text())
    made = {}
    for part, entry in zip(parts, record["parts"], strict=True):
        made.setdefault(entry["device"], set()).update(node.output[0] for node in part.proto.graph.node)
    return {device: " ".join(sorted(names)) for device, names in made.items()}, " | ".join(
        f["reason"] for f in record["fallbacks"]
    )


@pytest.mark.parametrize(
    ("limits", "on_cpu", "reason"),
    [
        ("attributes.Conv.group = 1", "c", "Conv group is 4, and must be 1"),
        ("attributes.Conv.group = [2, 4]", "a b", "group is 1"),
        ("attributes.Conv.kernel_shape = { max = 3 }", "b", "kernel_shape is 5,5, and must be at most 3"),
        ('deny = ["relu"]', "y", "Relu is denied"),
        ("max_rank = 3", "a b c y", "rank 4"),
        ('dtypes = ["float16"]', "a b c y", "float32 is not among its dtypes"),
        ('max_size = "1.5kB"', "b", "size cap"),
        ('[devices.cpu]\npin = ["Conv_[bc]"]', "b c", "pinned to cpu"),
        ("attributes.Conv.group = 1\nmin_island = 2", "c y", "fewer than 2 nodes"),
        ("attributes.Conv.group = 1\nmax_parts = 1", "c y", "max_parts"),
    ],
)
def test_each_limit_sends_the_right_nodes_to_the_cpu_and_says_why(limits, on_cpu, reason):
    made, reasons = placed(convs(), f'[devices.npu]\nops = ["Conv", "Relu"]\n{limits}')
    assert made["cpu"] == on_cpu and reason in reasons


def test_a_limit_on_all_parts_gives_up_the_least_work():
    made, _ = placed(
        convs(), 'max_parts = 2\n[devices.npu]\nops = ["Conv", "Relu"]\nattributes.Conv.group = 1'
    )
    assert made == {"npu": "a b", "cpu": "c y"}


def test_static_shapes_need_fixed_sizes():
    model, profile = build(THREE_LAYERS, DYNAMIC), '[devices.npu]\nops = ["*"]\nstatic_shapes = true'
    assert list(placed(model, profile)[0]) == ["cpu"]
    assert list(placed(model, profile, dim="batch=3")[0]) == ["npu"]


@pytest.mark.parametrize("operand", ["1", '"B"'])
def test_an_operand_may_have_to_be_constant(operand):
    model = build("t = Transpose(w1)  a = MatMul(x, t)  y = MatMul(a, x)", "(float[4,4] x) => (float[4,4] y)")
    made, reason = placed(model, f'[devices.npu]\nops = ["*"]\nconstant_inputs.MatMul = [{operand}]')
    assert (made, reason) == ({"npu": "a t", "cpu": "y"}, "npu: input 1 of MatMul is not a constant")


@pytest.mark.parametrize(
    "rule", ['constant_inputs.matmul = ["b"]', 'constant_inputs."ai.onnx::MatMul" = [1]']
)
def test_an_op_that_is_a_key_is_spelled_as_in_a_list(rule):
    model = build("a = MatMul(x, w1)  t = Transpose(a)  y = MatMul(a, t)", "(float[2,4] x) => (float[2,2] y)")
    assert placed(model, f'[devices.npu]\nops = ["*"]\n{rule}')[0] == {"npu": "a t", "cpu": "y"}


def test_devices_are_tried_in_order():
    made, reasons = placed(
        build(THREE_LAYERS), '[devices.npu]\nops = ["MatMul"]\n[devices.gpu]\nops = ["MatMul", "Tanh"]'
    )
    assert made == {"npu": "a c y", "gpu": "b", "cpu": "d e"}
    assert "npu: Sub is not among its ops; gpu: Sub is not among its ops" in reasons


@pytest.mark.parametrize(
    ("lines", "device"),
    [
        ('ops = ["Gelu"]', "cpu"),
        ('ops = ["*"]', "cpu"),
        ('ops = ["Gelu"]\ndomains = ["com.microsoft"]', "npu"),
        ('ops = ["com.microsoft::Gelu"]', "npu"),
    ],
)
def test_another_domain_must_be_asked_for(lines, device):
    model = build("y = com.microsoft.Gelu(x)", domains={"com.microsoft": 1})
    assert list(placed(model, f"[devices.npu]\n{lines}")[0]) == [device]


@pytest.mark.parametrize(
    ("ops", "device"), [('"If", "Sin"', "cpu"), ('"Sin", "Cos"', "cpu"), ('"If", "Sin", "Cos"', "npu")]
)
def test_an_if_is_supported_only_with_its_bodies(ops, device):
    body = (
        "y = If(flag) <then_branch = t () => (float[2,4] p) { p = Sin(x) }, "
        "else_branch = e () => (float[2,4] q) { q = Cos(x) }>"
    )
    assert list(placed(build(body, flag=True), f"[devices.npu]\nops = [{ops}]")[0]) == [device]


DOUBLES = "d = Cast<to=11>(p)  q = Cast<to=1>(d)"


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        ("y = local.F(x)", 'dtypes = ["float32"]'),
        (
            f"y = Scan<num_scan_inputs=1, body = b (float[4] p) => (float[4] q) {{ {DOUBLES} }}>(x)",
            'dtypes = ["float32"]',
        ),
        ("y = local.G<alpha=0.5>(x)", "attributes.LeakyRelu.alpha = { max = 0.1 }"),
    ],
)
def test_limits_hold_inside_functions_and_bodies(body, limit):
    header = '<domain: "local", opset_import: ["": 18]>'
    functions = (
        f"{header} F (p) => (q) {{ {DOUBLES} }} {header} G <alpha> (p) => "
        f"(q) {{ q = LeakyRelu<alpha: float = @alpha>(p) }}"
    )
    model, profile = build(body, domains={"local": 1}, functions=functions), '[devices.npu]\nops = ["*"]\n'
    assert (list(placed(model, profile)[0]), list(placed(model, profile + limit)[0])) == (["npu"], ["cpu"])


def test_a_float_limit_means_the_float32_that_a_model_holds():
    made, _ = placed(
        build("y = LeakyRelu<alpha=0.1>(x)"), '[devices.npu]\nops = ["*"]\nattributes.LeakyRelu.alpha = 0.1'
    )
    assert list(made) == ["npu"]


def test_work_that_one_device_gives_up_goes_to_the_next_that_can_run_it():
    profile = (
        '[devices.npu]\nops = ["Sin"]\nmin_island = 2\n[devices.gpu]\nops '
        '= ["*"]\n[devices.cpu]\nops = ["Neg"]'
    )
    assert placed(build("a = Sin(x)  y = Neg(a)"), profile)[0] == {"gpu": "a y"}


def test_a_pin_holds_for_what_prepares_a_weight():
    made, _ = placed(
        build("t = Transpose(w1)  y = MatMul(x, t)"), '[devices.npu]\nops = ["*"]\n[devices.cpu]\npin = ["t"]'
    )
    assert made == {"cpu": "t", "npu": "y"}


def test_a_weights_preparation_crosses_only_where_the_device_cannot_run_it():
    model = build("t = Transpose(w1)  y = MatMul(x, t)")
    assert [part.ops for part in split(model, ops="npu=MatMul")] == [["Transpose"], ["MatMul"]]
    assert [part.ops for part in split(model, ops="npu=Transpose")] == [["Transpose", "MatMul"]]


NO_CONSTANTS = '[devices.npu]\nops = ["*"]\ndeny = ["Erf", "Constant"]'


@pytest.mark.parametrize(("ir", "opset"), [(9, 18), (3, 9)])
def test_a_device_that_denies_constant_nodes_gets_initializers(ir, opset):
    Path("p.toml").write_text(NO_CONSTANTS)
    body = "k = Constant<value=float[1]{1.0}>()  a = Sub(x, k)  b = Erf(a)  y = Erf(k)"
    first, last = split(
        build(body, "(float[2,4] x) => (float[2,4] b, float[1] y)", ir=ir, opset=opset), devices="p.toml"
    )
    assert (first.ops, first.weights, last.ops) == (["Sub"], {"k"}, ["Constant", "Erf", "Erf"])


def test_a_constant_inside_a_body_is_denied_like_any_other_op():
    body = """y = If(flag) <
        then_branch = t () => (float[2,4] p) { k = Constant<value_float=1.0>()  p = Add(x, k) },
        else_branch = e () => (float[2,4] q) { q = Cos(x) }>"""
    assert placed(build(body, flag=True), NO_CONSTANTS) == (
        {"cpu": "y"},
        "npu: in a body of If, Constant is denied",
    )


def weight_chain(length):
    body = " ".join(f"k{at + 1} = Neg(k{at})  t{at + 1} = Add(t{at}, k{at + 1})" for at in range(length))
    return build(body, f"(float[4] t0) => (float[4] t{length})", k0=(4,))


def test_a_short_preparation_is_copied_and_a_long_one_with_many_readers_is_computed_once():
    def negations(length):
        return sum(part.ops.count("Neg") for part in split(weight_chain(length), parts=4, balance="compute"))

    assert negations(20) > 40
    assert negations(600) < 600 + 64


@pytest.mark.parametrize("extra", ["", 'dtypes = ["uint8"]'])
def test_quantized_groups_move_as_one_and_only_quantized_tensors_cross(extra):
    Path("p.toml").write_text(f'[devices.npu]\nops = ["MatMul", "Relu", "Add"]\n{extra}')
    parts = split(quantized_residual(), devices="p.toml")
    assert ["npu" in file.name for file in part_files("parts")] == [False, True, False, True, False]
    assert {value.type.tensor_type.elem_type for part in parts[1:] for value in part.inputs.values()} == {
        TensorProto.UINT8
    }


def test_the_advice_names_the_op_that_saves_most():
    model = build("a = Sin(x)  b = Exp(a)  c = Sin(b)  d = Neg(c)  e = Sin(d)  f = Neg(e)  y = Sin(f)")
    (note,) = partition(model, ops="npu=Sin", dry_run=True).notes
    assert facts([note], Advice.MISSING_OP) == {"op": "Neg", "parts": 7, "fewer": 3}


@pytest.mark.parametrize(
    ("profile", "message"),
    [
        ('[devices.npu]\nops = ["Conv"]\nmax_rnak = 4', "unknown key 'max_rnak'\n  Did you mean 'max_rank'?"),
        ('[device.npu]\nops = ["Conv"]', "Did you mean 'devices'?"),
        ('[devices.npu]\nops = ["Convv"]', "Did you mean 'Conv'?"),
        ('[devices.npu]\nops = ["Conv"]\nattributes.Conv.groups = 1', "Did you mean 'group'?"),
        ('[devices.npu]\nops = ["Conv"]\ndtypes = ["flaot32"]', "Did you mean 'float32'?"),
        ('[devices.npu]\nops = ["Conv"]\nmax_rank = "4"', "a whole number"),
        ("[devices.npu]\nmax_rank = 4", "it has no ops"),
        ('[devices.npu]\nops = ["ai.onnx::Rleu"]', "Did you mean 'Relu'?"),
        ('[devices.npu]\nops = ["*"]\ndomains = ["com.microsft"]', "Did you mean 'com.microsoft'?"),
        ('[devices.npu]\nops = ["Conv"]\nconstant_inputs.Conv = [3]', "or a name: X, W, B"),
        ('[devices.npu]\nops = ["Conv"]\nconstant_inputs.Conv = ["weight"]', "Conv has no input 'weight'"),
        ('[devices.npu]\nops = ["Conv"]\nconstant_inputs.Conv = 1', "a list of inputs"),
        ('[devices.npu]\nops = ["Conv"]\nconstant_inputs.Concat = ["inputs"]', "Give their positions"),
        ('[devices.npu]\nops = ["Conv"]\nmax_opset = "17"', "max_opset"),
        ('[devices.npu]\nops = ["Conv"\n', "p.toml is not valid TOML"),
        ('[devices."../x"]\nops = ["Conv"]', "cannot name a device"),
        ('[devices.npu]\nops = ["Conv"]\npin = ["Relu_y"]', "'Relu_y' cannot go where it is pinned"),
        ('[devices.npu]\nops = ["Conv"]\npin = ["Conv_z"]', "matches no node"),
        ('[devices.npu]\nops = ["Conv"]\npin = ["Conv_b"]\nmax_size = 1000', "the weight 'k5'"),
        (
            '[devices.npu]\nops = ["Conv"]\npin = ["a", "c"]\nmax_parts = 1\n[devices.cpu]\npin = ["b"]',
            "npu allows 1 part",
        ),
        ('[devices.npu]\nops = ["Conv"]\n[devices.cpu]\ndeny = ["Relu"]', "'Relu_y' can run on no device"),
    ],
)
def test_a_bad_or_impossible_profile_is_refused(refused, profile, message):
    save(convs())
    Path("p.toml").write_text(profile)
    assert message in refused("partition", "model.onnx", "--devices", "p.toml")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-be"),
        lambda text: ("\n\n" + text.replace("\n", "  \n\n  ").replace(";", " ; ")).encode(),
        lambda text: text.replace("MatMul", " MATMUL").replace("Tanh", "tanh ").encode(),
    ],
    ids=["bom", "crlf", "utf16", "utf16-no-bom", "spaces", "case"],
)
def test_untidy_files_give_the_same_parts(name, saved):
    for folder, content in (("clean", FILES[name].encode()), ("untidy", saved(FILES[name]))):
        Path(name).write_bytes(content)
        partition(build(THREE_LAYERS), folder, devices=name)
    assert snapshot("clean") == snapshot("untidy")


def test_text_in_an_unknown_encoding_is_refused_by_line(refused):
    save(convs())
    Path("p.toml").write_bytes('[devices.npu]\n# caf\u00e9\nops = ["Conv"]'.encode("cp1252"))
    assert "p.toml, line 2" in refused("partition", "model.onnx", "--devices", "p.toml")


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_every_example_profile_works_and_says_that_it_is_an_example(path):
    assert "not any vendor's specification" in path.read_text()
    assert "Conv" in split(convs(), devices=path)[0].ops
