"""What `--steps` found, in words."""

from __future__ import annotations

import re
from collections.abc import Iterator

from partitioner.common.tables import aligned
from verifier.report.findings import number
from verifier.results.steps import StepPoint, Steps

_MOST_KINDS = 8
_EVENLY_SHOWN = 6


def step_lines(steps: Steps) -> Iterator[str]:
    yield from ("", "State, from each step to the next:", *(f"  {line}" for line in pair_lines(steps)))
    if any(point.status != "exact" for point in steps.points):
        yield from ("", *_table(steps))
    if findings := step_findings(steps):
        yield from ("", *findings)


def pair_lines(steps: Steps) -> list[str]:
    """Pairs whose names differ only in their numbers share a line."""
    kinds: dict[str, list[str]] = {}
    for output, name in steps.carried.items():
        pair = f"{output} -> {name}"
        kinds.setdefault(re.sub(r"\d+", "0", pair), []).append(pair)
    lines = [f"{first}, and {len(rest)} more like it" if rest else first for first, *rest in kinds.values()]
    unlisted = sum(map(len, list(kinds.values())[_MOST_KINDS:]))
    return lines[:_MOST_KINDS] + ([f"and {unlisted} more, which report.json lists"] if unlisted else [])


def step_findings(steps: Steps) -> list[str]:
    lines = (
        [] if steps.first_failure is None else [f"The first step that fails is step {steps.first_failure}."]
    )
    if 0 < len(steps.points) < steps.count:
        lines.append(
            f"The parts could not go on after step {steps.points[-1].step}, so the loop ended there."
        )
    if steps.token_agreement is not None:
        lines.append(
            f"The parts pick the source's token {steps.matching_tokens:,} of {steps.tokens:,} times "
            f"({steps.token_agreement:.1%})."
        )
    if miss := steps.first_miss:
        lines.append(
            f"The first different token is at step {miss.step} of sample {miss.sample}: "
            f"the parts pick {miss.parts_token}, and the source {miss.source_token}."
        )
    return lines


def _table(steps: Steps) -> list[str]:
    """Show evenly spaced steps, and those at which something first happens."""
    points, miss = steps.points, steps.first_miss
    numbers = {round(at * (len(points) - 1) / (_EVENLY_SHOWN - 1)) for at in range(_EVENLY_SHOWN)}
    first_inexact = next(point.step for point in points if point.status != "exact")
    numbers |= {first_inexact - 1, first_inexact}
    shown = [p for p in points if p.step in (*numbers, steps.first_failure, miss.step if miss else None)]
    headings = [">step", "result", ">max error", ">SQNR dB", ">own SQNR dB", ">state SQNR dB", ">same token"]
    width = len(headings) - (steps.token_agreement is None)
    return aligned(headings[:width], (_cells(point)[:width] for point in shown))


def _cells(point: StepPoint) -> list[str]:
    figures = (point.max_abs_error, point.sqnr_db, point.own_sqnr_db, point.state_sqnr_db)
    return [
        str(point.step),
        point.status,
        *map(number, figures),
        f"{point.matching_tokens} of {point.tokens}",
    ]
