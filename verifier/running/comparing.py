"""Run the source and the chain on one sample, and compare everything that a part gives out."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from partitioner.common.errors import LoadError, RunError, SeamError, UnsupportedError
from partitioner.common.progress import tracked
from partitioner.inputs.generated import InputGenerator
from partitioner.metrics.limits import Limits
from partitioner.metrics.measuring import describe_shape, measure
from partitioner.model.graph import Graph
from partitioner.model.tensors import Values, spec_of_array
from partitioner.parts.loading import Part, last_readers
from partitioner.runtime.backend import BackendChoice
from partitioner.runtime.runner import Runner
from verifier.results.records import ISOLATED
from verifier.running import board
from verifier.running.glimpses import glimpse, sizes_at_one
from verifier.running.walk import Outcome, Setup, Walk


class Comparer:
    """Keeps its sessions from one sample to the next."""

    def __init__(self, source: Graph, parts: list[Part], setup: Setup) -> None:
        self.source, self.parts, self.setup = source, parts, setup
        self.backends = setup.backends.create()
        self.baseline = setup.backends.baseline
        declared = [
            item for part in parts for item in (*part.graph.inputs.items(), *part.graph.outputs.items())
        ]
        self.rounded = {name for name, spec in declared if spec.dtype == TensorProto.FLOAT16}
        self._exposed = [
            n for part in parts for n in part.graph.outputs if n in source.producer or n in source.weights
        ]
        self._last_use = last_readers(parts)
        self._reference = self._source_runner(self.baseline)
        self.runners = [
            Runner(part.graph, self.backends[self.choice(part)], (), self.rounded, tests_a_part=True)
            for part in parts
        ]
        self._unsplit: dict[BackendChoice, Runner | str] = {}
        self._generator: InputGenerator | None = None

    def choice(self, part: Part) -> BackendChoice:
        return self.setup.backends.of(part.device)

    def _source_runner(self, choice: BackendChoice) -> Runner:
        return Runner(self.source, self.backends[choice], self._exposed, self.rounded, prune=True)

    def reference(self, index: int, feeds: Values | None) -> tuple[Values, Values]:
        """Return a sample's inputs, generating them if need be, and the source's values for it."""
        setup, seed = self.setup, self.setup.seed_of(index)
        try:
            if feeds is not None:
                return feeds, feeds | self._reference.run(feeds, seed)
            if self._generator is None:
                self._generator = InputGenerator(
                    self.source, setup.specs, seed=setup.seed, ranges=setup.ranges, values=setup.values
                )
            drawn, outputs = self._generator.draw(
                index, lambda at, values: self._reference.run(values, self.setup.seed_of(at))
            )
            return drawn, drawn | outputs
        except LoadError as error:
            if self.baseline != setup.backends.general:  # the user's choice may have what is lacking
                self.baseline = setup.backends.general
                self._reference = self._source_runner(self.baseline)
                return self.reference(index, feeds)
            remedy = "Give its custom ops with --custom-ops, or try --backend reference."
            raise SeamError(
                f"the source {self.source.model.name} will not load in {self.baseline.name}: {error.cause}",
                remedy if isinstance(error, UnsupportedError) else "Repair it, or export it again.",
            ) from error
        except RunError as error:
            raise SeamError(
                f"the source {self.source.model.name} will not run on sample {index}: {error.cause}",
                "Check the sizes and values given with --inputs.",
            ) from error

    def compare(self, index: int, feeds: Values | None, is_last: bool = False) -> Outcome:
        """After the last sample, each session is let go as soon as it has run."""
        is_generated = feeds is None
        feeds, ref = self.reference(index, feeds)
        if is_last:
            self._reference.release()
        if self.setup.export:
            board.export_sample(
                self.setup.export, index, self.setup.seed_of(index), self.source, self.parts, feeds, ref
            )
        outcome = Outcome(
            index,
            {
                n: str(spec_of_array(v)) if isinstance(v, np.ndarray) else describe_shape(v)
                for n, v in feeds.items()
            },
            {name: glimpse(ref[name]) for name in self.source.outputs},
            sizes_at_one(self.setup.specs, feeds) if is_generated else set(),
        )
        if self.baseline != self.setup.backends.baseline:
            outcome.warnings.append(
                f"{self.setup.backends.baseline} cannot load the source, so {self.baseline} ran it"
            )
        walk = Walk(
            self.source,
            self.setup,
            self._last_use,
            outcome,
            feeds,
            ref,
            self._noise_floors(feeds, ref, outcome, is_last),
        )
        for position in tracked(range(len(self.parts)), f"Sample {index}: parts", len(self.parts)):
            if not walk.step(position, self.parts[position], self.runners[position]):
                break
            if is_last:
                self.runners[position].release()
        if all(row.metrics.status == "exact" for row in outcome.rows):
            outcome.rows = [row for row in outcome.rows if row.mode != ISOLATED]
        return outcome

    def _noise_floors(
        self, feeds: Values, ref: Values, outcome: Outcome, is_last: bool
    ) -> dict[BackendChoice, dict[str, float | None]]:
        """Measure how far the unsplit source strays from itself on each backend that the parts use."""
        floors = {}
        for choice in dict.fromkeys(map(self.choice, self.parts)):
            if choice == self.baseline:
                continue
            runner = self._unsplit.get(choice) or self._unsplit.setdefault(
                choice, self._source_runner(choice)
            )
            if isinstance(runner, Runner):
                try:
                    outputs = runner.run(feeds, self.setup.seed_of(outcome.index))
                    floors[choice] = {
                        n: measure(v, ref[n], Limits()).max_abs_error for n, v in outputs.items()
                    }
                except (LoadError, RunError) as error:
                    message = (
                        f"there is no noise floor for {choice}, "
                        f"which cannot run the whole source: {error.cause}"
                    )
                    outcome.warnings.append(message)
                    if isinstance(error, LoadError):
                        self._unsplit[choice] = message
                if is_last:
                    runner.release()
        return floors
