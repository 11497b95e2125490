import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from PIL import Image, ImageOps

from onnx_seam.data.adapter import Adjustment, InputWarning
from onnx_seam.data.images import ImageLayout, Normalization, read_image
from partitioner import SeamError, partition
from tests.support.messages import facts
from tests.support.models import build, save
from verifier import verify
from verifier.api.verification import FailureNote

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)


@pytest.fixture(autouse=True)
def an_image(_in_a_scratch_folder):
    Path("photos").mkdir()
    Image.fromarray(PIXELS).save("photos/a.png")


def fed(declared, **options):
    """Return what the model is given, and the result."""
    model = save(build("y = Identity(x)", f"({declared} x) => ({declared} y)"))
    result = verify(model, model, inputs="photos", export="out", **options)
    return np.load("out/sample_0/model/input_0.npy"), result


@pytest.mark.parametrize(
    ("declared", "options", "expected"),
    [
        ("float[N,3,H,W]", {}, PIXELS.transpose(2, 0, 1)[None] / 255),
        ("float[1,6,8,3]", {}, PIXELS[None] / 255),
        ("float16[3,6,8]", {}, PIXELS.transpose(2, 0, 1) / 255),
        ("uint8[H,W,3]", {}, PIXELS),
        ("int8[2,6,8,3]", {}, [PIXELS - 128.0] * 2),
        (
            "float[N,H,W,3]",
            {"image_mean": "1,2,3", "image_std": 2, "image_order": "bgr"},
            [(PIXELS[..., ::-1] - [1, 2, 3]) / 2],
        ),
        ("float[1,1,6,8]", {}, [[PIXELS @ [0.299, 0.587, 0.114] / 255]]),
        ("float[N,6,8]", {}, [PIXELS @ [0.299, 0.587, 0.114] / 255]),
        ("uint8[1,6,8,4]", {}, [np.dstack([PIXELS, np.full((6, 8), 255)])]),
    ],
)
def test_layout_and_scale_follow_the_model_and_the_flags(declared, options, expected):
    given, result = fed(declared, **options)
    assert given.shape == np.shape(expected)
    np.testing.assert_allclose(given, expected, atol=0.003)
    assert facts(result.notes, Adjustment.IMAGES)["cases"][0].startswith("'x' as")


@pytest.mark.parametrize(
    ("declared", "options", "shape"),
    [
        ("float[1,3,12,5]", {}, (1, 3, 12, 5)),
        ("float[N,3,12,W]", {}, (1, 3, 12, 16)),
        ("float[N,3,H,W]", {"shape": {"x": [1, 3, 32, 32]}}, (1, 3, 32, 32)),
    ],
)
def test_images_are_resized_to_fixed_sizes(declared, options, shape):
    given, result = fed(declared, **options)
    assert given.shape == shape
    assert facts(result.notes, Adjustment.IMAGE_CHANGES)["cases"][0].startswith("resized")
    assert given.mean() == pytest.approx(PIXELS.mean() / 255, abs=0.02)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown a quarter turn clockwise
    return Image.fromarray(PIXELS), {"exif": exif}, np.rot90(PIXELS, -1)


def half_transparent():
    alpha = np.where(np.arange(8) < 4, 255, 0).astype(np.uint8) * np.ones((6, 1), np.uint8)
    return Image.fromarray(np.dstack([PIXELS, alpha])), {}, np.where(alpha[..., None], PIXELS, 255)


def sixteen_bit_gray():
    return Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257), {}, PIXELS[..., :1].repeat(3, 2)


def sixteen_bit_gray_with_a_transparent_level():
    image, _, shown = sixteen_bit_gray()
    level = int(shown[0, 0, 0])
    return image, {"transparency": level * 257}, np.where(shown == level, 255, shown)


def badly_tagged():
    return Image.fromarray(PIXELS), {"exif": b"Exif\0\0no tags at all"}, PIXELS


@pytest.mark.parametrize(
    "make",
    [turned, half_transparent, sixteen_bit_gray, sixteen_bit_gray_with_a_transparent_level, badly_tagged],
)
def test_an_image_is_taken_as_a_viewer_shows_it(make):
    image, options, shown = make()
    image.save("photos/a.png", **options)
    np.testing.assert_array_equal(fed("uint8[H,W,3]")[0], shown)


def test_every_kind_of_image_counts_and_the_command_repeats_the_normalization():
    for name in ("b.JPG", "c.jpeg", "d.bmp"):
        Image.fromarray(PIXELS).save(f"photos/{name}")
    _, result = fed("float[1,3,6,8]", image_mean=[0.485, 0.456, 0.406], image_std=[0.229, 0.224, 0.225])
    assert result.run["samples"] == 4 and "--image-mean 0.485,0.456,0.406" in result.run["command"]
    assert result.warnings[0].kind is InputWarning.SMALL_NORMALIZATION


@pytest.mark.slow
def test_partition_checks_an_optimizer_on_images():
    model = build("a = Relu(x)  y = Neg(a)", "(float[1,3,6,8] x) => (float[1,3,6,8] y)")
    notes = partition(model, cuts="a", optimize="onnxslim", inputs="photos", image_std=2).notes
    assert Adjustment.IMAGES(listed="'x' as RGB, NCHW, (pixel - 0) / 2") in notes


DETECTOR = "(float[N,3,H,W] x, float[N,2] scale, float[N,H,W] mask) => (float[N,3,H,W] y, float[N,2] z)"


@pytest.mark.parametrize("file", ["a.png", "x_1.png"])
def test_value_gives_the_inputs_that_an_image_cannot(file):
    Path("photos/a.png").rename(f"photos/{file}")
    model = save(build("y = Mul(x, mask)  z = Neg(scale)", DETECTOR))
    result = verify(model, model, inputs="photos", value={"scale": "0.5,2", "mask": 1}, export="out")
    assert (result.verdict, result.warnings) == ("exact", [])
    assert facts(result.notes, Adjustment.FILLED)["cases"] == ["'scale'", "'mask'"]
    scale, mask = (np.load(f"out/sample_0/model/input_{at}.npy") for at in (1, 2))
    assert scale.tolist() == [[0.5, 2]] and np.array_equal(mask, np.ones((1, 6, 8)))


def test_an_image_for_a_model_with_more_inputs_is_told_to_use_value(refused):
    save(build("y = Mul(x, mask)  z = Neg(scale)", DETECTOR))
    message = refused("verify", "model.onnx", "model.onnx", "--inputs", "photos", "--value", "mask=1")
    assert "the model needs 'x', 'scale'" in message and "--value NAME=V" in message


def test_an_image_on_which_the_source_will_not_run_is_named(refused):
    Image.fromarray(PIXELS[:5]).save("photos/odd.png")
    save(build("y = SpaceToDepth<blocksize=2>(x)", "(float[N,3,H,W] x) => (float[N,12,?,?] y)"))
    message = refused("verify", "model.onnx", "model.onnx", "--inputs", "photos")
    assert f"will not run on sample 1 ({Path('photos/odd.png')})" in message


def test_the_image_that_shows_a_fault_is_named():
    Image.fromarray(PIXELS * 0).save("photos/0_black.png")
    source, other = (
        build(f"y = {op}(x)", "(float[N,3,H,W] x) => (float[N,3,H,W] y)") for op in ("Abs", "Neg")
    )
    notes = verify(source, other, inputs="photos").notes
    found = facts(notes, FailureNote.SAMPLE_FILE)
    assert (found["sample"], Path(found["file"])) == (1, Path("photos/a.png"))


def enormous(data):
    header = b"IHDR" + struct.pack(">II", 12000, 12000) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("declared", "damage", "flags", "words"),
    [
        ("float[1,3,6,8]", lambda data: data[:90], [], "cannot read the image photos/a.png"),
        ("float[1,3,6,8]", lambda data: b"<html>", [], "a.png: it is not a JPEG"),
        ("float[1,3,6,8]", enormous, [], "a.png has more than 120 million pixels"),
        ("float[N,16]", bytes, [], "not the shape of one"),
        ("float[1,3,6,8]", bytes, ["--image-mean", "1,2"], "has 2 numbers"),
        ("float[1,3,6,8]", bytes, ["--image-std", "0"], "holds a 0"),
        ("float[1,3,6,8]", bytes, ["--image-std", "a,b"], "--image-std is 'a,b'"),
        ("uint8[1,3,6,8]", bytes, ["--image-mean", "200"], "do not fit"),
    ],
)
def test_bad_images_and_flags_are_refused_by_name(refused, declared, damage, flags, words):
    save(build("y = Identity(x)", f"({declared} x) => ({declared} y)"))
    Path("photos/a.png").write_bytes(damage(Path("photos/a.png").read_bytes()))
    assert words in refused("verify", "model.onnx", "model.onnx", "--inputs", "photos", *flags)


def as_read(file, height, width):
    layout = ImageLayout("HWC", {"H": height, "W": width, "C": 3})
    return read_image(Path(file), layout, Normalization((), (), "rgb"), TensorProto.UINT8, lambda _: None)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_orientation_is_turned_as_pillow_turns_it_even_beside_a_mistyped_tag(orientation):
    def exif(*others):
        tags = [(0x0112, 3, 1, orientation), *others]
        entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8))
    image.save("sound.jpg", exif=exif())
    image.save("odd.jpg", exif=exif((0x011A, 2, 2, ord("9"))))  # a resolution, as text
    with Image.open("sound.jpg") as sound:
        np.testing.assert_array_equal(as_read("odd.jpg", None, None), ImageOps.exif_transpose(sound))


def test_an_image_that_scaling_would_take_past_the_limit_is_refused():
    Image.new("1", (900_000, 2)).save("strip.png")
    with pytest.raises(SeamError, match=r"strip\.png would be 21,600,000 by 48"):
        as_read("strip.png", 48, None)


@pytest.mark.slow
@pytest.mark.parametrize("file", ["huge.jpg", "huge.bmp"])
def test_a_huge_image_gives_nearly_what_a_direct_resize_does(file):
    small = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    small.resize((6000, 4400)).save(file)
    with Image.open(file) as huge:
        direct = np.asarray(huge.resize((8, 8), Image.Resampling.BILINEAR), int)
    assert np.abs(as_read(file, 8, 8) - direct).max() <= 2
