"""Enough realistic samples to quantise a real model on, and others to test it on.

`cal` and `test` share no sentence and no background, and no photograph but the two portraits.
"""

import re
from pydoc_data.topics import topics

import numpy as np
from PIL import Image, ImageEnhance
from skimage import data

from benchmarks.realistic import PORTRAITS, planes, printed, tokens

COUNTS = {"cal": 32, "test": 48}
PHOTOGRAPHS = {
    "cal": ["coffee", "rocket", "brick", "astronaut", "coins", "clock"],
    "test": ["chelsea", "grass", "gravel", "camera", "moon", "page"],
}


def _sentences(split, draw):
    """Python's own manual is prose that every machine has. Alternate sentences go to each split."""
    prose = " ".join(" ".join(topics.values()).split())
    found = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z ,]{30,160}\.", prose)))
    return draw.permutation(found[split == "test" :: 2]).tolist()


def _view(name, side, draw, box=None):
    """Return a random square of a photograph, or one around `box`, tilted a little and perhaps mirrored."""
    image = (
        Image.fromarray(getattr(data, name)()).convert("RGB").rotate(draw.uniform(-10, 10), Image.BILINEAR)
    )
    box = np.array(box or (0, 0, *[min(image.size)] * 2), float)
    box += np.array([1, 1, -1, -1]) * draw.uniform(0, 0.2, 4) * (box[2] - box[0])
    view = image.resize((side, side), Image.BILINEAR, tuple(box))
    view = ImageEnhance.Brightness(view).enhance(draw.uniform(0.7, 1.2))
    return view.transpose(Image.FLIP_LEFT_RIGHT) if draw.integers(2) else view


def yolo(split, draw):
    """Up to four ordinary portraits on a background: two of the model's classes are faces."""
    while True:
        image, count = _view(draw.choice(PHOTOGRAPHS[split][:3]), 320, draw), draw.integers(5)
        side = 320 if count == 1 else 160
        for cell in draw.permutation(4)[:count]:
            name, box = PORTRAITS[draw.integers(len(PORTRAITS))]
            image.paste(_view(name, side, draw, box), [at * (320 - side) for at in divmod(int(cell), 2)])
        yield {"images": planes(image, 0, 255)}


def minilm(split, draw):
    for sentence in _sentences(split, draw):
        sample = tokens("Xenova/all-MiniLM-L6-v2", [sentence], 32)
        yield sample | {"token_type_ids": np.zeros_like(sample["input_ids"])}


def resnet50(split, draw):
    while True:
        image = _view(draw.choice(PHOTOGRAPHS[split]), 224, draw)
        yield {"pixel_values": planes(image, (123.7, 116.3, 103.5), (58.4, 57.1, 57.4))}


def ocr_det(split, draw):
    sentences = _sentences(split, draw)
    while True:
        page = printed(draw.choice(sentences, 4).tolist(), (224, 128), int(draw.integers(12, 26)))
        yield {"x": planes(page, 127.5, 127.5)}


def ocr_rec(split, draw):
    for sentence in _sentences(split, draw):
        yield {"x": planes(printed([sentence], (320, 48), int(draw.integers(24, 36))), 127.5, 127.5)}
