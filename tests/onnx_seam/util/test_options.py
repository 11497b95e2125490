import inspect

import pytest

from onnx_seam.util.option_groups import BackendOptions
from partitioner import extract, merge, partition
from partitioner.options import EXTRACT, MERGE, PARTITION
from verifier import Chain, verify
from verifier.options import VERIFY


def keywords(function):
    parameters = inspect.signature(function).parameters.values()
    return {item.name: item.default for item in parameters if item.kind == item.KEYWORD_ONLY}


@pytest.mark.parametrize(
    ("function", "options"), [(partition, PARTITION), (extract, EXTRACT), (merge, MERGE), (verify, VERIFY)]
)
def test_a_function_takes_its_commands_options_with_the_same_defaults(function, options):
    assert keywords(function) == {option.name: option.default for option in options}


def test_a_chain_takes_every_backend_option():
    assert keywords(Chain).items() >= {(option.name, option.default) for option in BackendOptions.declared()}


def test_only_options_away_from_their_defaults_count_as_given():
    given = BackendOptions(backend="reference", threads=1).given()
    assert [(option.flag, value) for option, value in given] == [("--backend", "reference")]


@pytest.mark.parametrize(
    ("flag", "most"), [("--jobs", 1024), ("--threads", 1024), ("--samples", 10**6), ("--steps", 10**6)]
)
def test_a_count_past_its_limit_is_refused_before_any_file_is_read(refused, flag, most):
    assert f"at most {most:,}" in refused("verify", "absent.onnx", "absent", flag, most + 1)
