"""What rewriting did and did not do, for the manifest."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from partitioner.common.reasons import Kind
from partitioner.parts.manifest import Manifest, Rewrite


class Dropped(Kind):
    """Why a rule that fits was not used."""

    OPSET_LIMIT = "it needs opset {needed}, over the max_opset of {limit}"
    CANNOT_RAISE = "it needs opset {needed}, which the model cannot be raised to: {cause}"
    MORE_PARTS = "the plan would have {more} parts, not {fewer}{aside}"
    WORSE_PLAN = "the plan would be worse under the profile's limits"
    CHANGED = "it changed the values of {names} on {inputs}"
    WILL_NOT_RUN = "the result will not run: {cause}"


@dataclass(frozen=True)
class Rewrites:
    records: list[Rewrite] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def added_to(self, manifest: Manifest) -> Manifest:
        return replace(
            manifest,
            rewrites=self.records,
            notes=[*self.notes, *manifest.notes],
            warnings=[*manifest.warnings, *self.warnings],
        )
