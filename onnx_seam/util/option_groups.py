"""The groups of options that `partition` and `verify` both draw on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx_seam.util.notation import Settings
from onnx_seam.util.options import (
    INTEGER,
    NUMBER,
    NUMBERS,
    PATH,
    PATHS,
    SAMPLES,
    SETTINGS,
    TEXT,
    OptionGroup,
    option,
    switch,
)
from onnx_seam.util.paths import StrPath

Inputs = StrPath | Mapping[str, Any] | Iterable[Mapping[str, Any] | StrPath]
Numbers = str | float | Sequence[float] | None
Libraries = StrPath | Iterable[StrPath] | None
_Task = str | Callable[..., Any]
TaskNames = _Task | Iterable[_Task] | Mapping[str, _Task] | None
TASK_KINDS = ("classification", "detection", "segmentation", "embedding", "ctc")
# The outputs, the kind and its options. A name may hold a colon, and an option's value anything.
BUILT_IN_TASK = re.compile(rf"(?:(.+?)=)??({'|'.join(TASK_KINDS)})(?::(.*))?", re.DOTALL)
OPTIMIZATION_LEVELS = ("off", "basic", "extended", "all")
IMAGE_ORDERS = ("rgb", "bgr")
INSIDE, BESIDE, SHARED = WEIGHT_PLACES = ("inside", "beside", "shared")
MAX_THREADS = MAX_JOBS = 1024  # more than any one machine has cores for
MAX_SAMPLES = MAX_STEPS = 10**6  # twenty validation sets of ImageNet, or hours of audio


@dataclass(frozen=True)
class InputOptions(OptionGroup):
    """Which samples to run."""

    section = "inputs (default: generated from the graph)"

    inputs: Inputs | None = option(
        SAMPLES, "PATH", "samples: images, .npz, .npy, .pb, .bin, Polygraphy .json, or a folder; repeatable"
    )
    samples: int | None = option(INTEGER, "N", "how many samples to run (default: 3 generated, or all given)")
    seed: int = option(INTEGER, "N", "the seed for inputs and random ops (default: 0)", default=0)


@dataclass(frozen=True)
class ImageOptions(OptionGroup):
    """How an image file becomes a tensor."""

    section = "images in --inputs, as (pixel - mean) / std with pixels from 0 to 255"

    image_mean: Numbers = option(NUMBERS, "A,B,C", "the mean of each channel, or one for all (default: 0)")
    image_std: Numbers = option(
        NUMBERS, "A,B,C", "the std, given likewise (default: 255, or 1 for an integer input)"
    )
    image_order: str = option(
        TEXT, None, "the order of the channels (default: rgb)", default="rgb", choices=IMAGE_ORDERS
    )


@dataclass(frozen=True)
class SizeOptions(OptionGroup):
    """Fixed values for the inputs' dynamic sizes."""

    section = "input sizes"

    shape: Settings = option(SETTINGS, "NAME=1,3,224,224", "fix an input's dynamic sizes")
    dim: Settings = option(SETTINGS, "SYMBOL=N", "fix a named size, such as batch, in every input")


@dataclass(frozen=True)
class ValueOptions(OptionGroup):
    """The values, or the range of values, of named inputs."""

    section = InputOptions.section

    range: Settings = option(SETTINGS, "NAME=LO,HI", "draw an input's values from this range")
    value: Settings = option(SETTINGS, "NAME=V", "give an input one value, or a list")


@dataclass(frozen=True)
class ToleranceOptions(OptionGroup):
    """The tolerances within which two runs agree."""

    section = "tolerances (default: by the precision of the parts and their devices)"

    atol: float | None = option(NUMBER, "X", "the absolute tolerance, in |got - ref| <= atol + rtol * |ref|")
    rtol: float | None = option(NUMBER, "X", "the relative tolerance, in the same formula")
    min_cosine: float | None = option(NUMBER, "X", "judge by cosine similarity instead")
    min_sqnr: float | None = option(NUMBER, "DB", "judge by signal-to-noise ratio instead")
    max_mse: float | None = option(NUMBER, "X", "judge by mean squared error instead")
    min_top1: float | None = option(NUMBER, "X", "judge outputs by top-1 agreement, 0 to 1, instead")
    exact: bool = switch("fail on any difference, in structure or in bits")
    config: StrPath | None = option(
        PATH, "FILE", "a file of limits by tensor, part and device; or the preset fp32, fp16, bf16 or int8"
    )


@dataclass(frozen=True)
class TaskOptions(OptionGroup):
    """What the outputs are for, and how far the two runs must agree on that."""

    section = "the task (the source's outputs are the truth, so no labels are needed)"

    task: TaskNames = option(
        SETTINGS,
        "[OUTPUT=]KIND[:K=V,...]",
        "classification, detection, segmentation, embedding, ctc, or module:function",
    )
    min_agreement: float | None = option(
        NUMBER, "X", "judge those outputs by their agreement on the task over all samples, 0 to 1"
    )


@dataclass(frozen=True)
class BackendOptions(OptionGroup):
    """What runs the parts, and with which settings."""

    section = "running"

    backend: Settings = option(
        SETTINGS,
        "[DEVICE=]NAME",
        "what runs the parts: onnxruntime, reference, openvino, rknn or module:Class",
    )
    provider: Settings = option(
        SETTINGS,
        "[DEVICE=]NAME[:K=V,...]",
        "an execution provider or OpenVINO device, such as CUDA:device_id=1",
    )
    graph_optimization: str | None = option(
        TEXT,
        None,
        "how far onnxruntime optimises the parts (default: all on a provider; on the CPU, off, "
        "and for quantised parts also all)",
        choices=OPTIMIZATION_LEVELS,
    )
    threads: int = option(INTEGER, "N", "threads for each session (default: 1)", default=1)
    custom_ops: Libraries = option(PATHS, "LIB", "an onnxruntime custom op library")
    python: Settings = option(
        SETTINGS, "[DEVICE=]COMMAND", "run the backend in the Python that this starts, here or over ssh"
    )
