"""What `--layers` found."""

from __future__ import annotations

from dataclasses import dataclass, fields


@dataclass(frozen=True)
class LayerRow:
    """A row of layers.csv. A figure is None where it could not be measured, and `note` says why."""

    part: str
    node: str  # the source's name for it
    op: str
    tensor: str
    sqnr_db: float | None = None  # accumulated along the chain
    own_sqnr_db: float | None = None  # on the source's own inputs
    effect_db: float | None = None  # of the model's outputs, if this layer alone were the part's
    min: float | None = None  # of the source's values
    max: float | None = None
    float16_headroom: float | None = None  # how many times larger they could be
    clipped_share: float | None = None  # by the worst of its quantisers
    depth: int | None = None  # its place in run order
    includes: str = ""  # other nodes of the source that it stands for
    note: str = ""


LAYER_COLUMNS = [item.name for item in fields(LayerRow)]


@dataclass(frozen=True)
class CurvePoint:
    restored: int  # the costliest layers that are the source's again
    sqnr_db: float  # of the model's outputs


@dataclass(frozen=True)
class Layers:
    rows: list[LayerRow]  # the costliest first
    curve: list[CurvePoint]
    ranking_samples: list[int]
    curve_samples: list[int]

    @property
    def costly(self) -> list[LayerRow]:
        return [row for row in self.rows if row.effect_db is not None and row.effect_db < float("inf")]

    @property
    def unmeasured(self) -> list[LayerRow]:
        return [row for row in self.rows if row.effect_db is None]
