"""Limits from flags, config files and presets."""

from pathlib import Path

import numpy as np
import pytest

from onnx_seam.compare.measurement import measure
from onnx_seam.compare.tolerances import read_tolerances
from onnx_seam.util.option_groups import ToleranceOptions
from partitioner import partition
from tests.support.messages import facts
from tests.support.models import THREE_LAYERS, build, change_weight, normal, save
from verifier import verify
from verifier.verdict.warnings import ToleranceWarning


@pytest.fixture(autouse=True)
def last_part_is_one_percent_off():
    partition(save(build(THREE_LAYERS)), ops="npu=MatMul")
    change_weight("parts/part_4_npu.onnx", "w3", lambda w: w * 1.01)


@pytest.mark.parametrize(
    ("config", "passes"),
    [
        ("", False),
        ("rtol = 0.02", True),
        ("scaled_atol = 0.1", True),
        ('[[rule]]\ntensor = "y*"\nrtol = 0.02', True),
        ('[[rule]]\npart = "part_4*"\nmin_sqnr = 39', True),
        ('[[rule]]\ndevice = "npu"\nmin_sqnr = 41', False),
        ('[[rule]]\ndevice = "cpu"\nrtol = 0.02', False),
        ('rtol = 0.02\n[[rule]]\ntensor = "y"\ndevice = "npu"\nrtol = 0.001', False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_rules_apply_by_tensor_part_and_device(config, passes, encoding):
    Path("limits.toml").write_text(config, encoding, newline="\r\n")
    assert verify("model.onnx", "parts", config="limits.toml").passed == passes


def test_a_flag_replaces_the_files_general_limit_and_a_rule_for_another_device_is_warned_of():
    Path("limits.toml").write_text('rtol = 0.02\n[[rule]]\ndevice = "gpu"\nrtol = 1')
    result = verify("model.onnx", "parts", config="limits.toml", rtol=0.001)
    assert not result.passed
    assert facts(result.warnings, ToleranceWarning.UNUSED_RULE) == {"rule": "limits.toml, rule 1"}


@pytest.mark.parametrize(
    ("preset", "tolerated", "caught"),
    [("fp32", 1.00001, 1.001), ("fp16", 1.01, 1.03), ("bf16", 1.1, 1.2), ("int8", 1.3, 1.4)],
)
def test_each_preset_has_its_threshold(preset, tolerated, caught):
    limits, ref = read_tolerances(ToleranceOptions(config=preset)).general, normal(8, 8)
    for factor, status in ((tolerated, "pass"), (caught, "fail")):
        assert measure(ref * np.float32(factor), ref, limits).status == status


def test_top1_is_a_rate_over_all_samples():
    io = "(float[1,2] x) => (float[1,2] y)"
    source, other = build("y = Add(x, k)", io, k=[0.0, 0.0]), build("y = Add(x, k)", io, k=[0.0, 0.5])
    samples = [{"x": np.array([[lead, 0]], "f")} for lead in (1, 2, 0.1, 3)]
    assert verify(source, other, inputs=samples, min_top1=0.75).passed
    failed = verify(source, other, inputs=samples, min_top1=0.8)
    assert (failed.verdict, failed.blame.node) == ("fail", "Add_y")


@pytest.mark.parametrize(
    ("config", "message"),
    [("atoll = 1", "Did you mean 'atol'?"), ('[[rule]]\nrtol = "1"', "rule 1: rtol is '1'")],
)
def test_a_bad_config_is_refused(refused, config, message):
    Path("limits.toml").write_text(config)
    assert message in refused("verify", "model.onnx", "parts", "--config", "limits.toml")
    assert "The presets are bf16, fp16, fp32, int8" in refused(
        "verify", "model.onnx", "parts", "--config", "fp8"
    )
