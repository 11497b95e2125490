"""The figures of one value, and which differences pass."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from onnx_seam.compare.measurement import measure
from onnx_seam.compare.tolerances import Limits

DEFAULT = Limits()


def f32(*values):
    return np.array(values, np.float32)


def test_the_metrics_of_a_hand_worked_pair():
    found = measure(f32([3, 5], [0, 2]), f32([3, 4], [1.5, 0]), DEFAULT, is_output=True)
    assert (found.status, found.shape, found.dtype, found.mismatches) == ("fail", "[2,2]", "float32", 3)
    assert (found.max_abs_error, found.mean_abs_error, found.max_rel_error, found.mse) == (
        2,
        1.125,
        1,
        1.8125,
    )
    assert found.cosine == pytest.approx(29 / math.sqrt(38 * 27.25))
    assert found.sqnr_db == pytest.approx(10 * math.log10(27.25 / 7.25))
    assert (found.worst_index, found.top1_agreement) == ("[1,1]", 0.5)


def test_chunks_give_what_numpy_gives_on_the_whole():
    ref = np.random.default_rng(0).normal(size=(500, 500)).astype(np.float32)
    got = ref + np.float32(1e-6)
    got[499, 7] += 9
    error = np.abs(got.astype(float) - ref)
    found = measure(got, ref, DEFAULT)
    assert (found.max_abs_error, found.mismatches, found.worst_index) == (error.max(), 1, "[499,7]")
    assert found.mse == pytest.approx(np.mean(error**2), rel=1e-12)
    assert sum(found.histogram) == np.count_nonzero(error)


ANY = arrays(np.float32, 6, elements=st.floats(width=32) | st.sampled_from([0, 1, 1.5]))


@given(ANY, ANY, st.sampled_from([0, 0.5, 1e30]), st.sampled_from([0, 0.5]))
def test_given_tolerances_agree_with_numpy(got, ref, atol, rtol):
    close = np.isclose(got.astype(float), ref.astype(float), rtol, atol, equal_nan=True)
    found = measure(got, ref, Limits(atol=atol, rtol=rtol))
    assert (found.mismatches, found.status == "fail") == ((~close).sum(), not close.all())
    if found.passing_atol is not None:
        printed = float(found.reason.rpartition("--atol ")[2].split()[0])
        assert measure(got, ref, Limits(atol=printed, rtol=rtol)).status == "pass"


@pytest.mark.parametrize(
    ("got", "ref"),
    [
        (f32(0, 0), f32(1e-12, -2e-12)),
        (f32(1e-20), f32(0)),
        (f32(-3e38, -3e38, -3e38, 0.6), f32(-3e38, -3e38, -3e38, 0.5)),
        (f32(-1e4, 0.5), f32(-1e4, 0)),
        (f32(*[-1e9] * 99, 50), f32(*[-1e9] * 99, -0.5)),
        (f32(*[-10001, -9998] * 50, 0.6), f32(*[-10001, -9998] * 50, 0.5)),
        (f32(-1e9, 0, 0), f32(-1e9, 1e-6, 2e-6)),
        (f32(np.nan, 1), f32(1, np.nan)),
        (f32(np.inf), f32(-np.inf)),
        (f32(np.nan, np.inf, 2), f32(np.nan, np.inf, 1)),
        (np.array([2**60 + 1]), np.array([2**60])),
        (np.array([True]), np.array([False])),
        (np.array(["a"], object), np.array(["b"], object)),
        (f32(1, 1), f32([1, 1])),
        (f32(1), np.float32(1)),
        (np.array([1.0]), f32(1)),
        ([f32(1)], [f32(1), f32(1)]),
        ([f32(1e6), f32(2e-9)], [f32(1e6), f32(1e-9)]),
        ([f32(1)], f32([1])),
        ([{"a": 0.5, "b": 0.5}], [{"a": 0.5, "c": 0.5}]),
        ([{"a": 0.1, "b": 0.9}], [{"b": 0.1, "a": 0.9}]),
        (None, f32(1)),
        (f32(1), None),
        (np.array([1 + 1j], np.complex64), np.array([1 - 1j], np.complex64)),
    ],
)
def test_these_must_not_pass(got, ref):
    assert measure(got, ref, DEFAULT).status == "fail"


@pytest.mark.parametrize(
    ("got", "ref", "status"),
    [
        (f32(np.nan, np.inf, 1), f32(np.nan, np.inf, 1), "exact"),
        (f32(-0.0), f32(0.0), "pass"),
        (f32(1e-12, 1.00001e-12), f32(1e-12, 1e-12), "pass"),
        (f32(0, 0, 0.01, 400, 900, 2e4), f32(0, 0, 0, 400, 900, 2e4), "pass"),
        (np.array([1.001], np.float16), np.array([1], np.float16), "pass"),
        (f32(), f32(), "exact"),
        (None, None, "exact"),
        ({"a": 1.0, "b": 2.0}, {"b": 2.0, "a": 1.0}, "exact"),
    ],
)
def test_these_must_not_fail(got, ref, status):
    assert measure(got, ref, DEFAULT).status == status


def test_integers_are_exact_whatever_the_tolerance_and_their_error_is_too():
    lax = Limits(atol=10, min_cosine=0)
    found = measure(np.array([2**62 + 1, -(2**63)]), np.array([2**62, -(2**63)]), lax)
    assert (found.status, found.max_abs_error) == ("fail", 1)


def test_a_users_atol_is_absolute():
    assert measure(f32(0), f32(1e-12), Limits(atol=1e-6)).status == "pass"


@pytest.mark.parametrize(
    ("limits", "status"),
    [
        (Limits(min_cosine=0.99), "pass"),
        (Limits(min_cosine=0.9999), "fail"),
        (Limits(min_sqnr=20), "pass"),
        (Limits(min_sqnr=30), "fail"),
        (Limits(max_mse=0.03), "pass"),
        (Limits(max_mse=0.01), "fail"),
        (Limits(min_cosine=0.99, atol=0.1), "fail"),
    ],
)
def test_a_metric_replaces_only_the_default_check(limits, status):
    assert measure(f32(3, 4.2), f32(3, 4), limits).status == status


def test_no_metric_excuses_a_nan():
    assert measure(f32(3, np.nan), f32(3, 4), Limits(min_cosine=-1)).status == "fail"


def test_an_output_without_scores_is_still_checked_under_a_top1_limit():
    assert measure(f32(4.2), f32(4), Limits(min_top1=0.5), is_output=True).status == "fail"


@pytest.mark.parametrize("limits", [Limits(min_cosine=0.99), Limits(min_sqnr=20)])
def test_a_masks_filler_does_not_drown_the_signal(limits):
    assert measure(f32(-1e9, 1, -2), f32(-1e9, -1, 2), limits).status == "fail"
    assert measure(f32(-1.0001e9, 1, -2), f32(-1e9, 1, -2), limits).status == "pass"
