"""What a model takes, and the record of how the user's samples were read to fit it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from partitioner.common.errors import quoted, shortened
from partitioner.common.paths import to_utf8
from partitioner.common.reasons import Kind
from partitioner.inputs.fixed import Fixed
from partitioner.inputs.scaling import Scaling
from partitioner.model.graph import Graph
from partitioner.model.tensors import Specs
from partitioner.options.shared import ImageOptions


class Taken(Kind):
    """The liberties that are taken with a sample. Each has only one reading."""

    POSITIONAL = "arrays without an input's name were taken in the model's order: {cases}"
    GROUPED = "files were made into samples by their names: {cases}"
    PROTOBUF = ".pb files were read as ONNX values for {cases}"
    RAW = "raw files were read as little-endian values for {cases}"
    UTF16 = "JSON was read as UTF-16: {cases}"
    CONVERTED = "given values were converted: {cases}"
    BATCH_AXIS = "a batch axis of 1 was added to {cases}"
    STACK = "a stack was read as a sample for each row, since the batch size is 1: {cases}"
    REPEATED = "every sample of a stack has the one value given for {cases}"
    FILLED = "where a sample lacked it, --value gave {cases}"
    PICTURES = "pictures were fed to {cases}"
    PICTURE_CHANGES = "some pictures were {cases}"
    FIRST_ONLY = "only the first {cases} samples were used"


class Loader(NamedTuple):
    """Reads one set of values when it is needed. That is one sample, or a stack of them."""

    where: str
    load: Callable[[], Mapping[str, Any]]


class Intake:
    """`specs` types each input. `likely` may have narrower sizes, for files that do not state theirs.

    A sample need not give the inputs in `fixed`, which `graph` no longer takes.
    """

    def __init__(
        self,
        graph: Graph,
        specs: Specs,
        likely: Specs | None = None,
        images: ImageOptions | None = None,
        fixed: Fixed | None = None,
    ) -> None:
        self.graph, self.images = graph, images or ImageOptions()
        self.scaling = Scaling.read(self.images)
        self.required = {name: specs[name] for name in graph.inputs}
        self.fixed = fixed or {}
        self.specs = self.required | {name: specs[name] for name in (*graph.defaults, *self.fixed)}
        self._with_fixed = [name for name in specs if name in self.required or name in self.fixed]
        self.likely = likely or specs
        self.skipped: list[Path] = []
        self.remarks: list[str] = []  # warnings from whoever reads the samples
        self.are_chunks = False
        self.spare: Mapping[str, object] = {}  # by input: what --value gives a sample that lacks it
        self.spare_used: set[str] = set()
        self._cases: dict[Taken, dict[str, None]] = {}

    def require_only(self, names: Collection[str], are_chunks: bool) -> None:
        """Let a sample of a loop leave the other inputs out. A stack of chunks may have any batch size."""
        self.required = {name: spec for name, spec in self.required.items() if name in names}
        self.are_chunks = are_chunks

    @property
    def only_input(self) -> str | None:
        return next(iter(self.required)) if len(self.required) == 1 else None

    def in_order(self, count: int) -> list[str]:
        """Return the inputs that this many values without names stand for, in the source's order."""
        whole = (self._with_fixed, list(self.graph.inputs))
        return next((names for names in whole if len(names) == count), list(self.required))

    def note(self, kind: Taken, case: str) -> None:
        self._cases.setdefault(kind, {})[case] = None

    def forget(self, kind: Taken) -> None:
        self._cases.pop(kind, None)

    @property
    def notes(self) -> list[str]:
        """One for each kind, however many samples and inputs it applied to."""
        return [str(kind(cases=shortened(cases))) for kind, cases in self._cases.items()]

    @property
    def warnings(self) -> list[str]:
        skipped = quoted(map(to_utf8, self.skipped), 20)
        warnings = (
            [f"skipped among the inputs, as no sample of this model: {skipped}"] if self.skipped else []
        )
        warnings += self.remarks
        if Taken.PICTURES in self._cases:
            return warnings + self.scaling.warnings
        flags = " and ".join(option.flag for option, _ in self.images.given())
        return (
            [*warnings, f"no picture was given with --inputs, so {flags} did nothing"] if flags else warnings
        )
