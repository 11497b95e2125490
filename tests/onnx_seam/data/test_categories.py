"""Pipelines as skl2onnx writes them."""

import onnx
import pytest

from partitioner import partition
from tests.onnx_seam.data.test_generator import drawn
from tests.support.judge import part_files
from tests.support.models import build
from verifier import verify

ML = {"ai.onnx.ml": 3}
CITIES, SIZES = {"lima", "oslo", "rome"}, {"S", "L"}
ENCODERS = """p = ai.onnx.ml.OneHotEncoder<cats_strings=["lima", "oslo", "rome"], zeros=0>(city)
    q = ai.onnx.ml.LabelEncoder<keys_strings=["S", "L"], values_floats=[1.0, 2.0]>(size)"""
PLACES = {"at0": [0], "at1": [1], "at2": [2], "last": [-1]}


def column(samples, name, position):
    return {value for sample in samples for value in sample[name][:, position]}


@pytest.mark.parametrize(
    "selection",
    [
        "city = Gather<axis=1>(x, at0)  size = Gather<axis=1>(x, last)",
        "city = ai.onnx.ml.ArrayFeatureExtractor(x, at0)  size = ai.onnx.ml.ArrayFeatureExtractor(x, at1)",
        "city = Slice(x, at0, at1, at1)  size = Slice(x, at1, at2, last)",
        "city, size = Split<axis=1, num_outputs=2>(x)",
        "both = Concat<axis=1>(x, x)  city = Gather<axis=1>(both, at2)  size = Gather<axis=1>(both, at1)",
    ],
)
def test_each_column_is_drawn_from_its_own_encoders_categories(selection):
    io = "(string[20,2] x) => (float[20,1,3] p, float[20,1] q)"
    samples = drawn(build(f"{selection}  {ENCODERS}", io, domains=ML, **PLACES))
    assert (column(samples, "x", 0), column(samples, "x", 1)) == (CITIES, SIZES)


def test_a_numeric_column_holds_categories_and_its_neighbor_does_not():
    body = """code = Gather<axis=1>(x, at)  whole = Cast<to=7>(code)
        y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1001, 2002], zeros=0>(whole)"""
    samples = drawn(build(body, "(float[20,2] x) => (float[20,1,2] y)", domains=ML, at=[1]))
    assert column(samples, "x", 1) == {1001, 2002} and len(column(samples, "x", 0)) == 60


def test_an_encoder_that_refuses_unknown_values_overrules_the_others_and_value_overrules_it():
    body = f"size = Identity(city)  {ENCODERS}"
    model = build(body, "(string[20,1] city) => (float[20,1,3] p, float[20,1] q)", domains=ML)
    assert column(drawn(model), "city", 0) == CITIES
    assert column(drawn(model, values={"city": "oslo"}), "city", 0) == {"oslo"}


def test_a_dictionary_gets_the_keys_of_its_vocabulary():
    body = 'y = ai.onnx.ml.DictVectorizer<string_vocabulary=["age", "height"]>(x)'
    model = build(body, "(map(string, float) x) => (float[1,2] y)", domains=ML)
    assert {key for sample in drawn(model) for key in sample["x"]} == {"age", "height"}


def test_a_whole_pipeline_splits_into_valid_parts_and_verifies():
    body = f"""{ENCODERS}  flat = Flatten(p)  all = Concat<axis=1>(flat, q)
        scaled = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(all)  unit = ai.onnx.ml.Normalizer(scaled)
        score = ai.onnx.ml.LinearRegressor<coefficients=[1.0, 2.0, 3.0, 4.0]>(unit)  y = Neg(score)"""
    model = build(body, "(string[n,1] city, string[n,1] size) => (float[n,1] y)", domains=ML)
    assert partition(model, parts=8).warnings == []
    for file in part_files("parts"):
        onnx.checker.check_model(file, full_check=True)
    result = verify(model, "parts")
    assert (result.verdict, result.warnings) == ("exact", [])
