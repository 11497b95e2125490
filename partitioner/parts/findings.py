"""What can be wrong with a chain."""

from __future__ import annotations

from dataclasses import dataclass

from partitioner.common.reasons import Kind, Reason


@dataclass(frozen=True)
class Finding:
    """Something wrong with a part, or changed in it."""

    part: str
    tensor: str
    reason: Reason
    node: str | None = None


class Problem(Kind):
    """Why a chain is broken."""

    UNREADABLE = "{cause}"
    UNREADABLE_MAKER = "{cause}, so nothing makes {tensor!r}"
    UNFED = "it reads {tensor!r}, which is not a model input and which no earlier part makes"
    UNMADE = "no part makes the output {tensor!r}"
    WILL_NOT_LOAD = "it will not load: {cause}"
    WILL_NOT_RUN = "it will not run on sample {sample}: {cause}"
    DISAGREEMENT = "it makes {tensor!r}, and so does an earlier part, but they disagree: {difference}"
