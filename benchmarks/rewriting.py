"""python -m benchmarks.rewriting: the parts that --rewrite saves. It needs `make models`.

Each result is held to the source by `verify`, and by plain onnxruntime on one realistic sample.
"""

import os
import sys
import tempfile
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np

from benchmarks.measuring import compare
from partitioner import merge, partition
from tests.real.rewriting import (
    CAPS,
    DYNAMIC_TARGETS,
    PROFILE,
    TARGETS,
    bytes_in,
    dynamic_profile,
    largest_error,
    sample_for,
)
from tests.support.real_models import real_model
from verifier import verify

PARTITION = Path(sys.executable).with_name("partition")


def measured(source, folder, *flags):
    """Split into `folder`, and return the peak of private memory, in MiB."""
    (figures,) = compare({"": [PARTITION, source, "--rewrite", *flags, "-o", folder]}, folder, 1).values()
    return round(figures.private)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def by_device(folder):
    row("Model", "Parts without", "With", "`verify`", "Error", "Private MiB")
    cases = [(name, sizes, PROFILE) for name, (sizes, _) in TARGETS.items()]
    cases += [(name, {}, dynamic_profile(folder.parent)) for name in DYNAMIC_TARGETS]
    for name, sizes, profile in cases:
        source = real_model(name)
        before = partition(source, devices=profile, dry_run=True, **sizes).parts
        flags = [word for key, items in sizes.items() for item in items for word in (f"--{key}", item)]
        memory = measured(source, folder, "--devices", profile, *flags)
        result, error = verify(source, folder), largest_error(source, folder, sample_for(name))
        count = len(list(folder.glob("*.onnx")))
        row(
            name if profile == PROFILE else f"{name}, dynamic",
            len(before),
            count,
            result.verdict,
            f"{error:.1g}",
            memory,
        )


def by_size(folder):
    row("Model", "Cap", "Parts", "Bytes, to the source's", "Merged", "Error", "Private MiB")
    for name, cap in CAPS.items():
        source, whole = real_model(name), folder.with_name("whole.onnx")
        memory = measured(source, folder, "--max-size", cap, "--weights", "shared")
        growth = bytes_in(folder.iterdir()) / bytes_in(source.parent.glob("model.onnx*"))
        merge(folder, whole)
        error, count = largest_error(source, folder, sample_for(name)), len(list(folder.glob("*.onnx")))
        verdict = verify(source, whole).verdict
        row(name, f"{cap / 1e6:.0f} MB", count, np.round(growth, 3), verdict, f"{error:.1g}", memory)


if __name__ == "__main__":
    for table in (by_device, by_size):
        with tempfile.TemporaryDirectory() as scratch:
            table(Path(scratch, "parts"))
