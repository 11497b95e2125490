"""What the terminal and the page both say of a result."""

from __future__ import annotations

from partitioner.common.errors import counted
from partitioner.common.quoting import command_line
from partitioner.metrics.figures import Metrics, Objection
from verifier.diagnosis.reproducer import DATA
from verifier.results.records import Blame, Remark, Result
from verifier.results.rows import ISOLATED, Row
from verifier.results.steps import Steps


def number(value: float | None, digits: int = 3) -> str:
    return "-" if value is None else f"{value:.{digits}g}"


def largest_error(metrics: Metrics) -> str:
    """Where no number measures the difference, say what it is."""
    if not metrics.is_beyond_figures:
        return number(metrics.max_abs_error)
    if not metrics.fails_only_by(Objection.NOT_FINITE):
        return "unlike"
    has_infinities = metrics.inf_count or metrics.ref_inf_count
    return "Inf" if has_infinities and metrics.nan_count == metrics.ref_nan_count else "NaN"


def headline(result: Result) -> str:
    rows = [row for row in result.worst_rows if row.mode != ISOLATED]
    tensors, scope = counted(len(rows), "compared tensor"), _scope(result)
    if result.problems:
        return f"the chain is broken ({counted(len(result.problems), 'problem')})"
    if failing := sum(row.metrics.status == "fail" for row in rows):
        return f"a mismatch in {failing} of {tensors} ({scope})"
    if not result.passed:
        return f"the parts are not the source's, and --exact allows no change ({scope})"
    return f"{tensors}, {'bit-identical' if result.verdict == 'exact' else 'within tolerance'} ({scope})"


def _scope(result: Result) -> str:
    """Aimed samples do not go round a loop, so beside its steps they are counted apart."""
    parts, samples = counted(len(result.parts), "part"), result.run["samples"]
    if result.steps is None:
        return f"{parts}, {counted(samples, 'sample')}"
    aimed = len(result.run.get("aimed", ()))
    looped = f"{parts}, {counted(samples - aimed, 'sample')}, {counted(result.steps.count, 'step')}"
    return f"{looped}, and {counted(aimed, 'aimed sample')}" if aimed else looped


def is_answer(row: Row, steps: Steps | None) -> bool:
    """Tell whether it is an output of the model, other than a loop's state."""
    return row.role == "output" and (steps is None or row.tensor not in steps.carried)


def relevant_changes(result: Result) -> list[Remark]:
    """Put the changes at the blamed node first, then those in its part."""
    blame = result.blame
    if blame is None:
        return result.changes
    return sorted(result.changes, key=lambda change: (change.part != blame.part, not is_at(change, blame)))


def is_at(change: Remark, blame: Blame) -> bool:
    return change.tensor == blame.tensor or (change.node is not None and change.node == blame.node)


def reproducer_command(result: Result) -> str | None:
    if result.report is None or result.blame is None or result.blame.reproducer is None:
        return None
    folder = result.report / result.blame.reproducer
    return command_line(
        "verify",
        folder / "source.onnx",
        folder / "model.onnx",
        "--inputs",
        folder / DATA,
        *result.blame.reproducer_options,
    )
