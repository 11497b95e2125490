import gc
import os

import numpy as np
import pytest

from onnx_seam.backends.ort import OrtSession
from partitioner import SeamError, partition
from tests.support.judge import run_plain, session
from tests.support.models import build, noise, normal, save
from verifier import Chain, verify

pytestmark = pytest.mark.usefixtures("three_parts")
X = {"x": noise("x", (5, 4))}


@pytest.fixture
def sessions_alive(monkeypatch):
    """Records how many of this test's sessions exist at each run. Earlier tests may still hold some."""
    counts, real = [], OrtSession.run
    gc.collect()
    earlier = [item for item in gc.get_objects() if type(item) is OrtSession]

    def counting(self, feeds):
        counts.append(sum(type(item) is OrtSession for item in gc.get_objects()) - len(earlier))
        return real(self, feeds)

    monkeypatch.setattr(OrtSession, "run", counting)
    return counts


@pytest.mark.parametrize("with_manifest", [True, False])
def test_it_behaves_as_an_inference_session(with_manifest):
    if not with_manifest:
        os.remove("parts/manifest.json")
    chain, whole = Chain("parts"), session("model.onnx")
    np.testing.assert_equal(chain.run(None, X), whole.run(None, X))
    for side in ("get_inputs", "get_outputs"):
        assert getattr(chain, side)() == [
            (item.name, item.type, item.shape) for item in getattr(whole, side)()
        ]


@pytest.mark.slow
def test_a_boundary_tensor_needs_only_its_parts(sessions_alive):
    (b,) = Chain("parts").run(["b"], X)
    np.testing.assert_array_equal(b, run_plain("parts/part_0.onnx", X)["b"])
    assert len(sessions_alive) == 1


@pytest.mark.parametrize(("low_memory", "alive"), [(True, [1, 1, 1]), (False, [1, 2, 3])])
def test_low_memory_holds_one_part_at_a_time(sessions_alive, low_memory, alive):
    Chain("parts", low_memory=low_memory).run(None, X)
    assert sessions_alive == alive


@pytest.mark.slow
def test_verify_lets_each_session_go_after_its_last_run(sessions_alive):
    verify("model.onnx", "parts", samples=1)
    assert sessions_alive == [1, 1, 1, 1]


def test_each_device_can_have_its_backend():
    partition("model.onnx", ops="npu=MatMul", force=True)
    (y,) = Chain("parts", backend={"npu": "openvino"}).run(None, X)
    np.testing.assert_allclose(y, run_plain("model.onnx", X)["y"], atol=1e-5)


def test_random_ops_stay_random():
    partition(
        save(build("n = RandomNormalLike(x)  y = Add(x, n)", "(float[5,4] x) => (float[5,4] y)")),
        cuts="n",
        force=True,
    )
    chain = Chain("parts")
    assert not np.array_equal(chain.run(None, X), chain.run(None, X))


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (["c"], X, "no part gives out 'c'"),
        (None, {}, "'x' is missing"),
        (None, {"z": 1}, "no input named 'z'"),
        (None, {"x": np.ones((1, 4))}, "given float64"),
    ],
)
def test_misuse_is_explained(names, feeds, message):
    with pytest.raises(SeamError, match=message):
        Chain("parts").run(names, feeds)


def test_a_broken_folder_is_refused_at_once():
    os.remove("parts/part_1.onnx")
    with pytest.raises(SeamError, match=r"part_1\.onnx"):
        Chain("parts")


def test_a_default_that_no_output_needs_may_be_fed_as_to_a_session():
    io = "(float[2,4] x, float[4] unused) => (float[2,4] y)"
    partition(save(build("a = Abs(x)  y = Neg(a)", io, unused=normal(4))), "spare", cuts="a")
    x = normal(2, 4)
    np.testing.assert_array_equal(Chain("spare").run(None, {"x": x, "unused": x[0]})[0], -abs(x))
