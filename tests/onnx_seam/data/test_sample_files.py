"""Each format of sample file, given to `verify`, and the files that it must refuse."""

import base64
import io
import json
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from partitioner import partition
from tests.support.models import build, noise, save
from verifier import verify

SAMPLES = [{"x": noise(str(n), (n + 1, 4)), "a/b:0": np.array([n])} for n in range(11)]


@pytest.fixture
def two_inputs():
    model = build(
        'cut = Neg(x)  y = Gather(cut, "a/b:0")', '(float[n,4] x, int64[1] "a/b:0") => (float[1,4] y)'
    )
    partition(save(model), cuts="cut")
    os.mkdir("data")


def polygraphy(sample):
    def encoded(array):
        file = io.BytesIO()
        np.save(file, array)
        return {"array": base64.b64encode(file.getvalue()).decode(), "polygraphy_class": "ndarray"}

    return {name: encoded(array) for name, array in sample.items()}


def as_npz_folder():
    for number, sample in enumerate(SAMPLES):
        np.savez(f"data/{number}.npz", **sample)
    return "data"


def as_test_data():
    for number, sample in enumerate(SAMPLES):
        os.mkdir(f"data/test_data_set_{number}")
        for position, array in enumerate(sample.values()):
            onnx.save_tensor(
                numpy_helper.from_array(array), f"data/test_data_set_{number}/input_{position}.pb"
            )
    return "data"


def as_polygraphy_list():
    Path("in.json").write_text(json.dumps(list(map(polygraphy, SAMPLES)), indent=4), "utf-8-sig")
    return "in.json"


def as_polygraphy_folder():
    for number, sample in enumerate(SAMPLES):
        Path(f"data/{number:010}.json").write_text(json.dumps(polygraphy(sample)))
    return "data"


@pytest.mark.usefixtures("two_inputs")
@pytest.mark.parametrize(
    "form",
    [
        as_npz_folder,
        as_test_data,
        as_polygraphy_list,
        as_polygraphy_folder,
        lambda: SAMPLES,
        lambda: iter(SAMPLES),
    ],
)
def test_every_form_gives_all_its_samples_in_order(form):
    rows = verify("model.onnx", "parts", inputs=form()).to_frame().query("tensor == 'cut'")
    assert list(rows["shape"]) == [f"[{n + 1},4]" for n in range(11)]


def test_npy_files_are_a_sample_each_or_by_name_one_together():
    model = build("y = Neg(x)")
    for folder, names in (("several", ["p", "q"]), ("named", ["x"])):
        os.mkdir(folder)
        for name in names:
            np.save(f"{folder}/{name}.npy", noise(name, (2, 4)))
    counts = [
        verify(model, model, inputs=path).run["samples"] for path in ("several", "named", "several/p.npy")
    ]
    assert counts == [2, 1, 1]


@pytest.mark.usefixtures("two_inputs")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((1, 4), complex)}, "expected float32[n,4], given complex128[1,4]"),
        ({"x": np.ones((1, 5), "f")}, "expected float32[n,4], given float32[1,5]"),
        ({"xx": np.ones(1)}, "Expected 'x', 'a/b:0'; given 'x', 'a/b:0', 'xx'"),
        ({"a/b:0": np.array([5])}, "will not run on sample 0"),
    ],
)
def test_a_sample_that_does_not_fit_shows_expected_and_given(refused, change, message):
    np.savez("in.npz", **SAMPLES[0] | change)
    assert message in refused("verify", "model.onnx", "parts", "--inputs", "in.npz")


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.usefixtures("two_inputs")
def test_nothing_is_unpickled_and_no_samples_is_no_pass(refused):
    np.savez("objects.npz", x=np.array([Trap()]))
    Path("raw.npz").write_bytes(pickle.dumps(Trap()))
    for name, message in (
        ("objects.npz", "pickled"),
        ("raw.npz", "cannot read"),
        ("data", "holds no sample"),
    ):
        assert message in refused("verify", "model.onnx", "parts", "--inputs", name)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's address space limit")
@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--dim", "n=4000000000"], "over the limit of 2.15 GB"),
        (["--inputs", "claims.npy"], "claims the shape"),
        (["--inputs", "bomb.npz"], "over the limit of 4.29 GB"),
        (["--config", "huge.toml"], "over the limit of 16 MB"),
    ],
)
def test_oversized_input_is_refused_within_a_memory_cap(words, message):
    save(build("y = Neg(x)", "(float[n] x) => (float[n] y)"))
    with open("claims.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": False, "shape": (10**11,)}
        )
    with zipfile.ZipFile("bomb.npz", "w") as archive:
        archive.write("claims.npy", "x.npy")
        archive.filelist[0].file_size = 10**11
    with open("huge.toml", "wb") as file:
        file.truncate(10**10)
    capped = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (2**31, "
        "2**31)); from verifier.cli import main; sys.exit(main())"
    )
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
    done = subprocess.run(
        [sys.executable, "-c", capped, "model.onnx", "model.onnx", *words],
        capture_output=True,
        text=True,
        env=environment,
    )
    assert done.returncode == 2 and message in done.stderr
