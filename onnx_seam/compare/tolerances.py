"""The limits on each tensor's error: from flags, a config file or a preset."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from onnx_seam.compare.thresholds import (
    DEFAULT_TOLERANCES,
    EDGE_CASE_ALLOWANCE_DB,
    MIN_EDGE_CASE_COSINE,
    NARROW_FLOAT_TOLERANCE,
)
from onnx_seam.graph.tensors import dtype_name, is_float
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import did_you_mean, quoted
from onnx_seam.util.notation import matches
from onnx_seam.util.option_groups import ToleranceOptions
from onnx_seam.util.paths import StrPath
from onnx_seam.util.textfiles import Table, read_toml

if TYPE_CHECKING:
    from onnx_seam.compare.tasks.base import ModelTask

_SELECTORS = ("tensor", "part", "device")
_BOUNDS = {"min_cosine": (-1, 1), "min_top1": (0, 1), "min_sqnr": (-1e30, float("inf"))}


@dataclass(frozen=True)
class Limits:
    """How far one tensor may be from the reference's. None leaves a limit at its default, or unchecked."""

    atol: float | None = None
    scaled_atol: float | None = None  # an atol per unit of the tensor's magnitude
    rtol: float | None = None
    min_cosine: float | None = None
    min_sqnr: float | None = None
    max_mse: float | None = None
    min_top1: float | None = None
    exact: bool = False

    def given(self) -> dict[str, float]:
        """Return the limits that are set, by their keys."""
        return {key: value for key, value in asdict(self).items() if value is not None and value is not False}

    @property
    def has_metric(self) -> bool:
        return any(limit is not None for limit in (self.min_cosine, self.min_sqnr, self.max_mse))

    @property
    def has_value_limit(self) -> bool:
        return any(limit is not None for limit in (self.atol, self.scaled_atol, self.rtol))

    @property
    def relative_errors(self) -> list[float]:
        """The relative error that each of the limits on SQNR and cosine allows, if it is set."""
        by_sqnr = [] if self.min_sqnr is None else [10 ** (-max(self.min_sqnr, 0) / 20)]
        return by_sqnr if self.min_cosine is None else [*by_sqnr, error_at_cosine(self.min_cosine)]

    def for_an_edge_case(self) -> Limits:
        """Loosen the limits on SQNR and cosine, as rounding is worse at the edge of what a model is for."""
        sqnr, cosine, noise = self.min_sqnr, self.min_cosine, round(10 ** (EDGE_CASE_ALLOWANCE_DB / 10))
        return replace(
            self,
            min_sqnr=None if sqnr is None else sqnr - EDGE_CASE_ALLOWANCE_DB,
            min_cosine=None
            if cosine is None
            else max(1 - noise * (1 - cosine), min(cosine, MIN_EDGE_CASE_COSINE)),
        )

    def overridden_by(self, later: Limits) -> Limits:
        """Return these limits, overridden by those that `later` sets."""
        replaced = {"atol": None} if later.scaled_atol is not None else {}
        return replace(self, **(replaced | later.given()))  # type: ignore[arg-type]


_KEYS = [field.name for field in fields(Limits) if field.name != "exact"]


def error_at_cosine(cosine: float) -> float:
    """Return the relative error that lowers a tensor's cosine similarity to this."""
    return math.sqrt(2 * (1 - cosine))


@dataclass(frozen=True)
class ToleranceRule:
    """A `[[rule]]` of a config file: limits for the tensors that match its globs."""

    patterns: tuple[str, str, str]  # tensor, part, device
    limits: Limits
    where: str
    replaces: bool  # the limits before it, instead of adding to them
    excuses: bool = False  # any difference in a boundary, so that the outputs decide

    def applies(self, *names: str) -> bool:
        return all(map(matches, names, self.patterns))


@dataclass(frozen=True)
class Tolerances:
    """The limits of every tensor: general ones, which each matching rule refines in turn."""

    general: Limits
    rules: tuple[ToleranceRule, ...] = ()
    tasks: tuple[ModelTask, ...] = ()
    min_agreement: float | None = None  # with none, the tasks' figures are only reported

    @property
    def judged_outputs(self) -> set[str]:
        """The outputs whose verdict is a task's."""
        tasks = () if self.min_agreement is None or self.general.exact else self.tasks
        return {name for task in tasks for name in task.outputs}

    def are_all_on_tasks(self, outputs: Iterable[str]) -> bool:
        """Tell whether tasks decide all that these outputs hold, so that no other limit on them is used."""
        return self.judged_outputs.issuperset(outputs) and all(task.reads_all for task in self.tasks)

    def leaves_to_task(self, tensor: str, part: str, device: str) -> bool:
        """Tell whether an output has no limit but its task's. A rule that matches it holds as well."""
        return tensor in self.judged_outputs and not self._rules_for(tensor, part, device)

    def of(self, tensor: str, part: str, device: str) -> Limits:
        """Return the limits of one output of one part."""
        limits = self.general
        for rule in self._rules_for(tensor, part, device):
            limits = (Limits(exact=limits.exact) if rule.replaces else limits).overridden_by(rule.limits)
        return limits

    def leaves_to_outputs(self, tensor: str, part: str, device: str) -> bool:
        """Tell whether a boundary has no limit of its own: a general limit on a metric is for the outputs."""
        general = self.general
        is_for_outputs = bool(general.has_metric or self.judged_outputs) and not (
            general.has_value_limit or general.exact
        )
        return is_for_outputs and not self._rules_for(tensor, part, device)

    def excuses(self, tensor: str, part: str, device: str) -> bool:
        return any(rule.excuses for rule in self._rules_for(tensor, part, device))

    def overrules_atol(self, tensor: str, part: str, device: str) -> bool:
        """Tell whether a rule would keep --atol from reaching this tensor."""
        rules = self._rules_for(tensor, part, device)
        return any(rule.replaces or rule.limits.given().keys() & {"atol", "scaled_atol"} for rule in rules)

    def require_matches(
        self, compared: Collection[str], inner: Collection[str], parts: Collection[str]
    ) -> None:
        """Refuse a rule whose tensor or part matches nothing, as a typo would leave a tensor unguarded.

        A rule may also excuse one of the source's `inner` tensors, which only probes compare.
        """
        for rule in self.rules:
            tensors = [*compared, *inner] if rule.excuses else compared
            for key, pattern, names in zip(_SELECTORS, rule.patterns, (tensors, parts), strict=False):
                if not any(matches(name, pattern) for name in names):
                    raise SeamError(
                        f"{rule.where}: its {key} {pattern!r} matches none of {quoted(names)}",
                        f"{did_you_mean(pattern, names)}Correct the rule, or delete it.",
                    )

    def unused_rules(self, compared: Iterable[tuple[str, str, str]]) -> list[str]:
        """Name the rules that match none of the compared tensors, each given with its part and device."""
        compared = list(compared)
        return [rule.where for rule in self.rules if not any(rule.applies(*names) for names in compared)]

    def _rules_for(self, tensor: str, part: str, device: str) -> list[ToleranceRule]:
        return [rule for rule in self.rules if rule.applies(tensor, part, device)]


DEFAULTS = Tolerances(Limits())


def read_tolerances(options: ToleranceOptions) -> Tolerances:
    """Combine the flags and the config file. Flags replace its general limits; its rules refine both."""
    given = replace(_limits_in_flags(options), exact=options.exact)
    if options.config is None:
        return Tolerances(given)
    root = read_toml(find_config(options.config)).allow([*_KEYS, "rule"])
    rules = []
    for table in root.tables("rule"):
        table.allow([*_SELECTORS, *_KEYS, "replace", "excuse"])
        tensor, part, device = (table.text(key) or "*" for key in _SELECTORS)
        flags = table.flag("replace"), table.flag("excuse")
        rules.append(ToleranceRule((tensor, part, device), _limits(table), table.where, *flags))
    return Tolerances(_limits(root).overridden_by(given), tuple(rules))


def has_own_limits(options: ToleranceOptions) -> bool:
    """Tell whether the user has said how much error is acceptable, and has not only named a preset."""
    is_preset = options.config is None or find_config(options.config) in presets().values()
    return not is_preset or bool(_limits_in_flags(options).given())


def presets() -> dict[str, Path]:
    """Return the file of each preset, by name."""
    # The wheel carries them inside the package; a checkout has them in configs/.
    here = Path(__file__).parents[1]
    folder = next(filter(Path.is_dir, (here / "presets", here.parent / "configs" / "tolerances")), here)
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def find_config(config: StrPath) -> Path:
    """Return the file that `--config` names, by its path or as a preset."""
    if Path(config).is_file():
        return Path(config)
    known = presets()
    if str(config) not in known:
        raise SeamError(
            f"{config} is neither a file nor a preset",
            f"{did_you_mean(str(config), known)}The presets are {', '.join(known)}.",
        )
    return known[str(config)]


def _limits_in_flags(options: ToleranceOptions) -> Limits:
    return _limits(Table(vars(options), "the tolerances"))


def _limits(table: Table) -> Limits:
    """Read and validate the limits in one table."""
    if table.values.get("atol") is not None and table.values.get("scaled_atol") is not None:
        raise table.error("it sets both atol and scaled_atol", "Keep one.")
    return Limits(**{key: table.number(key, *_BOUNDS.get(key, (0,))) for key in _KEYS})  # type: ignore[arg-type]


def coarsest_tolerance(*dtypes: int) -> tuple[float, float]:
    """Return the default rtol and scaled atol of a tensor that has been through these types; 0 is none."""
    return max(DEFAULT_TOLERANCES.get(dtype_name(dtype), NARROW_FLOAT_TOLERANCE) for dtype in dtypes if dtype)


@lru_cache(256)
def limits_in_force(limits: Limits, dtype: int, precision: int, is_unranked_output: bool) -> Limits:
    """Fill in the defaults for a tensor, and leave out what does not apply to it.

    Each value is checked if the result has an rtol. `precision` is a coarser dtype that it has been through.
    """
    if limits.exact:
        return Limits(exact=True)
    if not is_float(dtype):
        return Limits(atol=0, rtol=0)
    # With a top-1 limit, the outputs decide, and not the boundaries before them.
    limits = replace(limits, min_top1=None) if is_unranked_output else limits
    if not limits.has_value_limit and (limits.has_metric or limits.min_top1 is not None):
        return limits
    rtol, scaled = coarsest_tolerance(dtype, precision)
    return Limits(rtol=rtol, scaled_atol=scaled).overridden_by(limits)
