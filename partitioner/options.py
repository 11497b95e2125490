"""The options of `partition`, and of its commands `inspect`, `extract` and `merge`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from onnx_seam.util.notation import Settings
from onnx_seam.util.option_groups import (
    BESIDE,
    INSIDE,
    WEIGHT_PLACES,
    BackendOptions,
    ImageOptions,
    InputOptions,
    Inputs,
    SizeOptions,
    TaskOptions,
    ToleranceOptions,
    ValueOptions,
)
from onnx_seam.util.options import (
    CUTS,
    INTEGER,
    LISTS,
    NAMES,
    NAMES_OR_NONE,
    NUMBER,
    PATH,
    SETTINGS,
    SIZE,
    TEXT,
    TEXTS,
    WORDS,
    OptionGroup,
    option,
    switch,
)
from onnx_seam.util.paths import StrPath

Cuts = str | Sequence[str | Sequence[str]]
Names = str | Iterable[str] | None
BALANCES = ("weights", "compute")
OPTIMIZERS = ("onnxscript", "onnxslim", "onnxsim")
OPTIMIZE_TIMES = ("after", "before", "both")
OPTIMIZE_SECONDS = 600
_MODEL_INPUT_OPTIONS = [
    *SizeOptions.declared(),
    *(
        replace(
            each,
            section=SizeOptions.section,
            help="make an input a constant; an If that this decides is replaced by its branch",
        )
        for each in ValueOptions.declared("value")
    ),
    *BackendOptions.declared("custom_ops"),
]
_LIMIT_HELP = {
    "min_cosine": "the least cosine similarity",
    "min_sqnr": "the least signal-to-noise ratio",
    "min_top1": "the least top-1 agreement, 0 to 1",
    "config": "a file of limits, or the preset fp32, fp16, bf16 or int8",
}


@dataclass(frozen=True)
class FolderOptions(OptionGroup):
    """Whether the parts folder is written, and may be replaced."""

    force: bool = switch("replace an earlier parts folder", in_suites=False)
    dry_run: bool = switch("plan and check, but write nothing", in_suites=False)


@dataclass(frozen=True)
class SplitOptions(OptionGroup):
    """Where to split, and where the weights go."""

    section = "where to split"

    cuts: Cuts | None = option(CUTS, "A,B", "end one part at each of these tensors or nodes")
    ops: Settings = option(LISTS, "DEVICE=OP,OP", "a device and its ops; the rest go to cpu")
    devices: StrPath | None = option(
        PATH, "FILE", "a TOML profile, or Samsung ONE's config.json or subgraphs_ios.txt"
    )
    parts: int | None = option(INTEGER, "N", "make N parts that are about even")
    balance: str = option(
        TEXT, None, "what --parts evens out (default: weights)", default="weights", choices=BALANCES
    )
    max_size: int | str | None = option(SIZE, "SIZE", "a hard cap on each part, such as 200MB or 64MiB")
    weights: str | None = option(
        TEXT,
        None,
        "put weights in each .onnx file, in a data file beside it, or in files that the parts share",
        choices=WEIGHT_PLACES,
    )


@dataclass(frozen=True)
class PrecisionOptions(OptionGroup):
    """What each device may compute in."""

    section = SplitOptions.section

    precision: Settings = option(
        LISTS, "DEVICE=P,P", "what DEVICE may compute in, cheapest first: w8a8, w8a16, fp16, fp32"
    )


@dataclass(frozen=True)
class RewriteOptions(OptionGroup):
    """Whether nodes may be replaced by equivalents."""

    section = "rewriting"

    rewrite: bool = switch(
        "replace ops that a device lacks by equivalents, and divide weights over a size cap"
    )


@dataclass(frozen=True)
class OptimizeOptions(OptionGroup):
    """Which graph optimiser tidies the result, and how."""

    section = "optimising"

    optimize: str | None = option(
        TEXT, None, "tidy the result with this tool, if its values stay within tolerance", choices=OPTIMIZERS
    )
    optimize_iterations: int | None = option(INTEGER, "N", "the tool's number of rounds")
    optimize_skip: Names = option(TEXTS, "A,B", "steps that the tool must leave out")
    optimize_timeout: float | None = option(
        NUMBER, "S", f"seconds allowed for each part (default: {OPTIMIZE_SECONDS})"
    )
    optimize_when: str = option(
        TEXT, None, "before the split, after it (default), or both", default="after", choices=OPTIMIZE_TIMES
    )


@dataclass(frozen=True)
class BoundaryOptions(OptionGroup):
    """The tensors between which `extract` takes a subgraph."""

    section = "the subgraph"

    inputs: Names = option(
        NAMES_OR_NONE,
        "NAME[:SHAPE:DTYPE]",
        "where it starts (default: the model's inputs; with no names: no inputs)",
    )
    outputs: Names = option(NAMES, "NAME[:DTYPE]", "where it ends (default: the model's outputs)")
    add_missing_inputs: bool = switch("add the model inputs that are still needed")
    model_inputs: Inputs | Settings = option(
        WORDS,
        "NAME:SHAPE|PATH",
        "shapes or samples to run the model on where inference fails",
        aliases=("--model-input-shapes",),
    )


@dataclass(frozen=True)
class CompileOptions(OptionGroup):
    """Whether the devices' compiled files are written."""

    section = SplitOptions.section

    compile: bool = switch("also write what each device's compiler makes of its parts")


@dataclass(frozen=True)
class MergeOptions(OptionGroup):
    """How `merge` pairs the parts' tensors, and what it writes."""

    weights: str | None = option(
        TEXT,
        None,
        "put weights in the .onnx file or beside it (default: as in the parts)",
        choices=(INSIDE, BESIDE),
    )
    outputs: Names = option(
        NAMES, "NAME", "the model's outputs (default: the manifest's, or else what no part reads)"
    )
    rename: Settings = option(SETTINGS, "NAME=PART_NAME", "pair names that a converter changed")
    subgraphs: StrPath | None = option(
        PATH, "FILE", "Samsung ONE's subgraphs_ios.txt, if it is not in the folder"
    )


_COMPILER_OPTIONS = [
    replace(each, section=SplitOptions.section, metavar=metavar, help=text)
    for name, metavar, text in (
        (
            "provider",
            "DEVICE=NAME[:K=V,...]",
            "let this provider say what DEVICE runs, such as npu=QNN:soc_model=43",
        ),
        ("backend", "DEVICE=NAME", "let openvino, rknn or your own module:Class say what DEVICE runs"),
        ("python", "DEVICE=COMMAND", "run DEVICE's backend in the Python that this starts, here or over ssh"),
    )
    for each in BackendOptions.declared(name)
]
# Each command's options, in the order of its --help.
PARTITION = [
    *FolderOptions.declared(),
    *SplitOptions.declared(),
    *_COMPILER_OPTIONS,
    *PrecisionOptions.declared(),
    *CompileOptions.declared(),
    *(
        replace(each, section="accuracy on a real device (default: its preset)", help=_LIMIT_HELP[each.name])
        for each in ToleranceOptions.declared(*_LIMIT_HELP)
    ),
    *TaskOptions.declared(),
    *RewriteOptions.declared(),
    *OptimizeOptions.declared(),
    *(
        replace(
            each,
            section="samples (default: generated from the graph)",
            help="samples to calibrate on, and to check accuracy, rewrites and optimised parts on",
        )
        for each in InputOptions.declared("inputs")
    ),
    *ImageOptions.declared(),
    *_MODEL_INPUT_OPTIONS,
]
INSPECT = [*SplitOptions.declared("ops", "devices"), *_COMPILER_OPTIONS, *_MODEL_INPUT_OPTIONS]
EXTRACT = [
    *BoundaryOptions.declared(),
    *(each for each in OptimizeOptions.declared() if each.name != "optimize_when"),
    *_MODEL_INPUT_OPTIONS,
]
MERGE = [*MergeOptions.declared(), *BackendOptions.declared("custom_ops")]
