"""How the pixels of a picture become an input's values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from partitioner.common.errors import SeamError
from partitioner.common.notation import split_list
from partitioner.model.tensors import Array, dtype_name, is_float, numpy_dtype
from partitioner.options.shared import IMAGE_ORDERS, ImageOptions, Numbers


class Scaling(NamedTuple):
    """An empty mean or std takes the default for the input's type."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    order: str

    @classmethod
    def read(cls, options: ImageOptions) -> Scaling:
        order = str(options.image_order).lower()
        if order not in IMAGE_ORDERS:
            raise SeamError(f"--image-order is {options.image_order!r}", "Choose rgb or bgr.")
        std = _numbers(options.image_std, "--image-std")
        if 0 in std:
            raise SeamError(
                "--image-std holds a 0, and pixels are divided by it", "Give 1 to leave them as they are."
            )
        return cls(_numbers(options.image_mean, "--image-mean"), std, order)

    @property
    def warnings(self) -> list[str]:
        if not (self.std and max(map(abs, (*self.mean, *self.std))) < 1):
            return []
        return ["--image-mean and --image-std apply to pixels from 0 to 255; these look 255 times too small"]

    def formula(self, dtype: int) -> str:
        mean, std = (",".join(f"{number:g}" for number in side) for side in self._for(dtype))
        return "raw bytes" if (mean, std) == ("0", "1") else f"(pixel - {mean}) / {std}"

    def apply(self, pixels: Array, dtype: int) -> Array:
        """`pixels` has its channels last, in the order that the model takes."""
        mean, std = self._for(dtype)
        for flag, numbers in (("--image-mean", mean), ("--image-std", std)):
            if len(numbers) not in (1, pixels.shape[-1]):
                raise SeamError(
                    f"{flag} has {len(numbers)} numbers, for {pixels.shape[-1]}-channel pictures",
                    "Give one for each channel, or one for all.",
                )
        values: Array = (pixels.astype(np.float32) - np.array(mean, np.float32)) / np.array(std, np.float32)
        if is_float(dtype):
            return values.astype(numpy_dtype(dtype))
        values = np.rint(values)
        if not np.array_equal(values.astype(numpy_dtype(dtype)), values):
            raise SeamError(
                f"{self.formula(dtype)} gives values that do not fit the input's {dtype_name(dtype)}",
                "Correct --image-mean and --image-std, or leave them out.",
            )
        return values.astype(numpy_dtype(dtype))

    def _for(self, dtype: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
        return self.mean or (128 if dtype_name(dtype) == "int8" else 0,), self.std or (
            255 if is_float(dtype) else 1,
        )


def _numbers(given: Numbers, flag: str) -> tuple[float, ...]:
    if given is None:
        return ()
    try:
        numbers = np.array(
            split_list(given.strip("[]() ")) if isinstance(given, str) else given, float
        ).ravel()
    except (TypeError, ValueError):
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise SeamError(f"{flag} is {given!r}", "Give one number, or one for each channel: 123.7,116.3,103.5")
    return tuple(numbers.tolist())
