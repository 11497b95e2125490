"""What the terminal and the page both say of a result: its figures, its headline and its findings."""

from __future__ import annotations

import re
from collections import Counter

from onnx_seam.compare.metrics import TensorMetrics, Violation
from onnx_seam.compare.results import ISOLATED, TensorResult
from onnx_seam.util.messages import command_line, counted
from verifier.diagnosis.reproducer import TEST_DATA_FOLDER
from verifier.results import Blame, Layers, ReportedFinding, Result, Steps, TaskResult, TaskSample

SPREAD_WIDELY = "The error is spread widely, so restoring a few layers will not mend it."
NO_CURVE = "There is no curve of layers restored, as the paired layers do not make up the whole model."
_FEW_LAYERS, _WORTHWHILE_GAIN_DB = 10, 6  # restoring so few must gain so much, or the error is spread widely
_UNSEEN_ERROR_DB = 20  # by which all the layers together may seem better than the costliest alone
_MAX_STATE_LINES = 8


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def decibels(value: float) -> str:
    return f"{value:.1f} dB".replace("inf", "\u221e")


def percent(share: float) -> str:
    """Format a share as a percentage. A little is never rounded to none, nor nearly all to all."""
    return "<1%" if 0 < share < 0.005 else ">99%" if 0.995 <= share < 1 else f"{share:.0%}"


def duration(seconds: float) -> str:
    for unit, size in (("\u00b5s", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:.3g} s" if seconds < 999.5 else f"{seconds:,.0f} s"


def largest_error(metrics: TensorMetrics) -> str:
    """Format a tensor's largest error. Where no number measures the difference, say what it is."""
    if not metrics.is_incomparable:
        return number(metrics.max_abs_error)
    if not metrics.fails_only_by(Violation.NOT_FINITE):
        return "unlike"
    has_infinities = metrics.inf_count or metrics.ref_inf_count
    return "Inf" if has_infinities and metrics.nan_count == metrics.ref_nan_count else "NaN"


def headline(result: Result) -> str:
    """Say in one line what was compared and what came of it."""
    rows = [row for row in result.worst_rows if row.mode != ISOLATED]
    tensors, scope = counted(len(rows), "compared tensor"), _scope(result)
    if result.problems:
        return f"the chain is broken ({counted(len(result.problems), 'problem')})"
    missed = next((task for task in result.tasks if task.is_missed and not task.is_top1_limit), None)
    if missed and result.verdict == "fail":
        return f"the parts miss the limit on {missed.kind} ({scope})"
    if failing := sum(row.metrics.status == "fail" for row in rows):
        doubt = ", which may be due to the inputs" if result.verdict == "inconclusive" else ""
        return f"a mismatch in {failing} of {tensors}{doubt} ({scope})"
    if result.verdict == "inconclusive":
        return f"no mismatch in {tensors}, but that does not show the parts to be right ({scope})"
    if result.blame and result.blame.op:
        return f"a layer is wrong, though that does not show in {tensors} ({scope})"
    if not result.passed:
        return f"the parts are not the source's, and --exact allows no change ({scope})"
    return f"{tensors}, {'bit-identical' if result.verdict == 'exact' else 'within tolerance'} ({scope})"


def _scope(result: Result) -> str:
    """Say how much was run, where, and on whose inputs."""
    edge_cases = len(result.edge_case_samples)
    samples = counted(result.run["samples"] - edge_cases, f"{origin_of_samples(result)} sample")
    terms = [f"{counted(len(result.parts), 'part')} on {' and '.join(result.places)}", samples]
    terms += [counted(result.steps.count, "step")] if result.steps else []
    terms += [counted(edge_cases, "edge case")] if edge_cases else []
    return ", ".join(terms)


def origin_of_samples(result: Result) -> str:
    return "generated" if result.run["inputs"] == "generated" else "given"


def is_final_output(row: TensorResult, steps: Steps | None) -> bool:
    """Tell whether a tensor is an output of the model, other than a loop's state."""
    return row.role == "output" and (steps is None or row.tensor not in steps.carried)


def changes_by_relevance(result: Result) -> list[ReportedFinding]:
    """Return the changes with those at the blamed node first, and then those in its part."""
    blame = result.blame
    if blame is None:
        return result.changes
    return sorted(
        result.changes, key=lambda change: (change.part != blame.part, not is_at_blamed_node(change, blame))
    )


def is_at_blamed_node(change: ReportedFinding, blame: Blame) -> bool:
    return change.tensor == blame.tensor or (change.node is not None and change.node == blame.node)


def reproducer_command(result: Result) -> str | None:
    """Return the command that verifies the faulty layer alone, if the report holds a reproducer."""
    if result.report is None or result.blame is None or result.blame.reproducer is None:
        return None
    folder = result.report / result.blame.reproducer
    return command_line(
        "verify",
        folder / "source.onnx",
        folder / "model.onnx",
        "--inputs",
        folder / TEST_DATA_FOLDER,
        *result.blame.reproducer_options,
    )


def is_spread_widely(layers: Layers) -> bool:
    """Tell whether restoring the few costliest layers would gain little."""
    few = [point.sqnr_db for point in layers.curve if point.restored <= _FEW_LAYERS]
    is_flat = bool(few) and len(layers.costly) > _FEW_LAYERS and max(few) < few[0] + _WORTHWHILE_GAIN_DB
    return is_flat and not curve_misses_the_error(layers)


def curve_misses_the_error(layers: Layers) -> bool:
    """Tell whether the curve's samples show far less error than the costliest layer made on the ranking's."""
    # At 0 dB the whole signal is lost, so there is no more error to show.
    return layers.curve[0].sqnr_db > max(layers.costly[0].effect_db or 0, 0) + _UNSEEN_ERROR_DB


def curve_samples_phrase(layers: Layers) -> str:
    """Say which samples the curve of restored layers was measured on."""
    samples = counted(len(layers.curve_samples), "sample")
    if layers.curve_samples == layers.ranking_samples:
        return f"on the same {samples}, which flatters it (give 6 or more to hold some out)"
    return f"on {samples} that the ranking did not use"


def state_lines(steps: Steps) -> list[str]:
    """List which output is fed back to which input. Pairs that differ only in their numbers share a line."""
    kinds: dict[str, list[str]] = {}
    for output, name in steps.carried.items():
        pair = f"{output} -> {name}"
        kinds.setdefault(re.sub(r"\d+", "0", pair), []).append(pair)
    lines = [f"{first}, and {len(rest)} more like it" if rest else first for first, *rest in kinds.values()]
    unlisted = sum(map(len, list(kinds.values())[_MAX_STATE_LINES:]))
    return lines[:_MAX_STATE_LINES] + ([f"and {unlisted} more, which report.json lists"] if unlisted else [])


def step_findings(steps: Steps) -> list[str]:
    """Say when a loop first fails or ends early, and how often the parts pick the source's token."""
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


def seconds_by_op(result: Result) -> Counter[str]:
    """Add up what `--profile` measured over all parts."""
    totals: Counter[str] = Counter()
    for by_op in result.run.get("profile", {}).values():
        totals.update(by_op)
    return totals


def task_figure(task: TaskResult) -> str:
    """Give a task's agreement with its uncertainty, and set it against its limit."""
    if task.agreement is None:
        return "with nothing to agree on"
    # So many digits that it is not shown as equal to a limit that it misses, or as 1.
    digits = next(
        (n for n in range(4, 12) if float(f"{task.agreement:.{n}g}") not in (task.min_agreement, 1)), 4
    )
    error = f" \u00b1 {task.standard_error:.2g}" if task.standard_error else ""
    limit = (
        ""
        if task.min_agreement is None
        else f", {'under' if task.is_missed else 'with'} a limit of {task.min_agreement:g}"
    )
    return f"agreement {task.agreement:.{digits}g}{error} ({task.figure}){limit}"


def sample_name(sample: TaskSample) -> str:
    step = f" at step {sample.step}" if sample.step else ""
    return f"sample {sample.sample}{step}" + (f" ({sample.file})" if sample.file else "")
