"""Large values must not excuse small ones, and negligible channels must raise no alarm."""

import numpy as np
import pytest

from onnx_seam.compare.measurement import measure
from onnx_seam.compare.metrics import UncheckedDifference, Violation
from onnx_seam.compare.tolerances import Limits
from tests.support.messages import facts
from tests.support.models import int8_rounded, normal

INT8 = Limits(min_sqnr=10, min_cosine=0.96)


def detections(axis=2, scores=3):
    boxes = np.random.default_rng(0).uniform(0, 640, (1, 200, 4))
    both = np.concatenate([boxes, 1 / (1 + np.exp(4 - normal(1, 200, scores)))], 2)
    return np.ascontiguousarray(np.moveaxis(both, 2, axis), np.float32)


def with_scores(ref, axis, change):
    got = ref.copy()
    scores = np.moveaxis(got, axis, 0)[4:]
    scores[:] = change(scores)
    return got


@pytest.mark.parametrize("axis", [0, 1, 2])
@pytest.mark.parametrize("change", [np.zeros_like, lambda s: s[::-1], lambda s: s * 2])
@pytest.mark.parametrize("limits", [INT8, Limits(min_sqnr=34)])
def test_wrong_scores_beside_boxes_fail_on_any_axis(axis, change, limits):
    ref = detections(axis)
    found = measure(with_scores(ref, axis, change), ref, limits)
    assert found.status == "fail" and found.sqnr_db > 60
    assert facts(found.violations, Violation.CHANNELS)["channels"] == f"the values at 4 to 6 on axis {axis}"


def test_a_groups_figure_is_that_of_its_values_alone():
    ref = detections()
    got = with_scores(ref, 2, lambda scores: scores * 1.1)
    found = measure(got, ref, INT8)
    assert (found.status, found.channel_sqnr_db) == ("pass", pytest.approx(20, abs=1e-3))


def test_the_default_atol_of_the_boxes_does_not_reach_the_scores():
    ref = detections(scores=1)
    assert measure(with_scores(ref, 2, lambda scores: scores + 0.01), ref, Limits()).status == "fail"
    assert measure(ref * np.float32(1.0001), ref, Limits()).status == "pass"


@pytest.mark.parametrize(
    "channel",
    [normal(200) * 1e-3, normal(200) * 1e-9, np.zeros(200), np.where(np.arange(200) < 3, 0.012, 0)],
    ids=["faint", "vanishing", "zero", "seldom active"],
)
def test_a_negligible_channel_may_be_rounded_away(channel):
    ref = np.maximum(normal(200, 16), 0)
    ref[:, 5] = channel
    got = int8_rounded(ref)
    assert not got[:, 5].any()
    assert measure(got, ref, INT8).status == "pass"


def test_scales_that_merely_vary_form_no_group():
    ref = normal(100, 32) * np.geomspace(1, 1e-3, 32, dtype=np.float32)
    found = measure(int8_rounded(ref), ref, INT8)
    assert (found.status, found.channel_sqnr_db) == ("pass", None)


def test_faint_scores_that_were_flattened_are_reported_though_they_pass():
    ref = with_scores(detections(), 2, lambda scores: scores / 200)
    found = measure(with_scores(ref, 2, np.zeros_like), ref, INT8, is_output=True)
    assert found.status == "pass"
    assert "4 to 6 on axis 2" in facts([found.unchecked], UncheckedDifference.FLATTENED)["channels"]


def test_the_smallest_of_gradually_falling_channels_must_not_be_lost():
    ref = normal(200, 6) * np.float32([1000, 200, 40, 8, 2, 0.5])
    assert measure(ref * np.float32([1, 1, 1, 1, 1, 0]), ref, INT8).status == "fail"
    assert measure(ref.astype(np.float16).astype(np.float32), ref, Limits(min_sqnr=34)).status == "pass"


def test_lost_scores_that_were_mostly_zero_already_are_named():
    ref = with_scores(detections(), 2, lambda scores: scores * (scores > 0.06))
    found = measure(with_scores(ref, 2, np.zeros_like), ref, INT8, is_output=True)
    assert "4 to 6 on axis 2" in found.unchecked.facts["channels"]
