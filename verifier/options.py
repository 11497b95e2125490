"""The options of `verify`. Like those that it shares with `partition`, they import nothing heavy."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple, get_type_hints

from onnx_seam.util.notation import Settings
from onnx_seam.util.option_groups import (
    BackendOptions,
    ImageOptions,
    InputOptions,
    SizeOptions,
    TaskOptions,
    ToleranceOptions,
    ValueOptions,
)
from onnx_seam.util.options import FLAG, INTEGER, PATH, SETTINGS, TEXT, OptionGroup, option, switch
from onnx_seam.util.paths import StrPath


@dataclass(frozen=True)
class WorkOptions(OptionGroup):
    """Which further analyses to run, and over how many processes."""

    section = BackendOptions.section

    layers: bool = switch("rank the layers by what each costs the outputs")
    profile: bool = switch("add onnxruntime's trace of each part to the report")
    jobs: int = option(INTEGER, "N", "spread samples over N processes", default=1)
    scheduler: str | None = option(TEXT, "ADDRESS", "spread samples over a Dask cluster")


@dataclass(frozen=True)
class LoopOptions(OptionGroup):
    """How to run a model that feeds its state back, step by step."""

    section = "decoders and streaming models"

    steps: int | None = option(INTEGER, "N", "run N steps, feeding the state back")
    carry: Settings = option(
        SETTINGS, "OUTPUT=INPUT", "feed this output to this input at the next step (default: by use or name)"
    )


@dataclass(frozen=True)
class PairingOptions(OptionGroup):
    """How the parts' tensors are matched with the source's."""

    section = "pairing the parts with the source"

    rename: Settings = option(SETTINGS, "SOURCE_NAME=PART_NAME", "pair names that a converter changed")
    partial: bool = switch("the parts are a piece of the source; judge what they make")


@dataclass(frozen=True)
class FileOptions(OptionGroup):
    """Where the list of parts is read, and where the report is written."""

    subgraphs: StrPath | None = option(
        PATH, "FILE", "Samsung ONE's subgraphs_ios.txt, if it is not in the folder"
    )
    report: StrPath | None = option(
        PATH,
        "DIR",
        "where the reports go (default: reports/NAME for the source NAME.onnx)",
        in_suites=False,
        in_rerun=False,
    )


@dataclass(frozen=True)
class BoardOptions(OptionGroup):
    """The folders through which parts are run on a real board."""

    section = "a real board"

    export: StrPath | None = option(
        PATH, "DIR", "write each part's inputs and expected outputs", in_suites=FLAG, in_rerun=False
    )
    recorded: StrPath | None = option(PATH, "DIR", "judge the outputs that were recorded into an export")


class VerifyOptions(NamedTuple):
    """All the options of one call of `verify`, by group."""

    inputs: InputOptions
    images: ImageOptions
    sizes: SizeOptions
    values: ValueOptions
    loop: LoopOptions
    limits: ToleranceOptions
    tasks: TaskOptions
    pairing: PairingOptions
    backends: BackendOptions
    work: WorkOptions
    files: FileOptions
    board: BoardOptions


VERIFY = [each for group in get_type_hints(VerifyOptions).values() for each in group.declared()]
