"""What `--layers` found, in words."""

from __future__ import annotations

from collections.abc import Iterator

from partitioner.common.errors import counted, quoted
from partitioner.common.tables import aligned
from verifier.results.layers import LayerRow, Layers

SPREAD_WIDELY = "The error is spread widely, so restoring a few layers will not mend it."
NO_CURVE = "There is no curve of layers restored, as the paired layers do not make up the whole model."
_MOST_SHOWN = 10
_FEW, _WORTHWHILE_DB = 10, 6
_UNSEEN_DB = 20  # by which all the layers together may seem better than the costliest alone


def layer_lines(layers: Layers) -> Iterator[str]:
    costly, measured = layers.costly, len(layers.rows) - len(layers.unmeasured)
    on = f"on {counted(len(layers.ranking_samples), 'sample')}"
    if costly:
        yield from (
            "",
            f"The costliest of {counted(measured, 'layer')}, {on} (SQNR in dB, so lower is worse):",
        )
        yield from aligned(
            ("layer", "op", ">effect", ">own", ">accumulated", ">clipped"),
            (
                (
                    row.node,
                    row.op,
                    *map(_sqnr, (row.effect_db, row.own_sqnr_db, row.sqnr_db)),
                    _share(row.clipped_share),
                )
                for row in costly[:_MOST_SHOWN]
            ),
        )
        yield "effect: at the outputs, if only it differed. own: at the layer, on the source's inputs."
        yield from _note_lines(costly[:_MOST_SHOWN])
    elif measured:
        yield from ("", f"None of {counted(measured, 'layer')} changes the outputs, {on}.")
    if layers.unmeasured:
        yield f"Not measured (layers.csv says why): {quoted(row.node for row in layers.unmeasured)}"
    if layers.curve:
        yield from ("", f"The outputs with the costliest layers restored, {curve_basis(layers)}:")
        yield from aligned(
            ("layers restored", *(f">{point.restored}" for point in layers.curve)),
            [("SQNR in dB", *(_sqnr(point.sqnr_db) for point in layers.curve))],
        )
        if _hides_the_error(layers):
            yield "These samples show little of the error, so the curve says little. Give more of them."
        elif is_spread_widely(layers):
            yield SPREAD_WIDELY
    elif costly:
        yield NO_CURVE


def _note_lines(rows: list[LayerRow]) -> Iterator[str]:
    for note in dict.fromkeys(row.note for row in rows if row.note):
        yield f"{quoted((row.node for row in rows if row.note == note), 3)}: {note}"


def is_spread_widely(layers: Layers) -> bool:
    few = [point.sqnr_db for point in layers.curve if point.restored <= _FEW]
    is_flat = bool(few) and len(layers.costly) > _FEW and few[-1] < few[0] + _WORTHWHILE_DB
    return is_flat and not _hides_the_error(layers)


def _hides_the_error(layers: Layers) -> bool:
    return layers.curve[0].sqnr_db > (layers.costly[0].effect_db or 0) + _UNSEEN_DB


def curve_basis(layers: Layers) -> str:
    samples = counted(len(layers.curve_samples), "sample")
    if layers.curve_samples == layers.ranking_samples:
        return f"on the same {samples}, which flatters it (give 6 or more to hold some out)"
    return f"on {samples} that the ranking did not use"


def _sqnr(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.2%}"
