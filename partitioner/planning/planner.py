"""Choose a strategy from what the user asked for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from partitioner.common.errors import SeamError
from partitioner.common.notation import Settings
from partitioner.common.paths import StrPath
from partitioner.model.graph import Graph
from partitioner.options.splitting import BALANCES, Cuts
from partitioner.parts.building import assemble
from partitioner.parts.samsung import read_subgraphs
from partitioner.planning.costs import Costs
from partitioner.planning.devices.profile import Profile
from partitioner.planning.devices.reading import profile_from_ops, read_profile
from partitioner.planning.devices.support import Support
from partitioner.planning.plan import Plan
from partitioner.planning.strategies.advice import missing_ops
from partitioner.planning.strategies.automatic import Goal, plan_automatically
from partitioner.planning.strategies.cuts import plan_cuts, plan_listed
from partitioner.runtime.backend import BackendChoice
from partitioner.shapes.inference import Inferred


@dataclass(frozen=True)
class Request:
    cuts: Cuts | None = None
    devices: StrPath | None = None
    ops: Settings = None
    goal: Goal = Goal()  # noqa: RUF009

    def __post_init__(self) -> None:
        by_size = self.goal.parts or self.goal.max_size
        if self.cuts is None and not (self.devices or self.ops or by_size):
            raise SeamError(
                "nothing says where to split", "Give --cuts, --parts, --max-size, --ops or --devices."
            )
        if self.devices and self.ops:
            raise SeamError("--devices and --ops both describe the devices", "Give one of them.")
        if (self.cuts is not None and (self.devices or self.ops or by_size)) or (self.is_listed and by_size):
            raise SeamError(
                "named cuts cannot be combined with --devices, --ops, --parts or --max-size",
                "Either name the cuts, or let them be chosen.",
            )
        if self.goal.balance not in BALANCES:
            raise SeamError(f"cannot balance {self.goal.balance!r}", "Choose weights or compute.")

    @property
    def is_listed(self) -> bool:
        return self.devices is not None and Path(self.devices).suffix.lower() == ".txt"

    def profile(self, graph: Graph) -> Profile:
        if self.devices:
            return read_profile(Path(self.devices), graph)
        return profile_from_ops(self.ops, graph) if self.ops else Profile()

    def named_plan(self, graph: Graph) -> Plan | None:
        """Return the plan if the user spelt it out."""
        if self.cuts is not None:
            return plan_cuts(graph, self.cuts)
        return (
            plan_listed(graph, read_subgraphs(Path(self.devices)))
            if self.devices and self.is_listed
            else None
        )

    def with_tensor_names(self, graph: Graph) -> Request:
        """Spell the cuts as tensors, whose names survive optimisation where those of nodes may not."""
        if self.cuts is None:
            return self
        return replace(self, cuts=[stage.exports for stage in plan_cuts(graph, self.cuts).stages[:-1]])


def make_plan(
    graph: Graph, types: Inferred, request: Request, choice: BackendChoice, advice: int = 1
) -> tuple[Plan, Support | None]:
    if (plan := request.named_plan(graph)) is not None:
        return plan, None
    support = Support(graph, types, request.profile(graph))

    def measure(plan: Plan) -> list[int]:
        return [piece.layout().size for piece in assemble(graph, types, plan, support)[0]]

    plan = plan_automatically(support, Costs(graph, types, choice), request.goal, measure)
    return replace(plan, notes=plan.notes + missing_ops(support, advice)), support
