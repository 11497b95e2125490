"""What `evaluate()` takes: a reference model, a candidate chain of parts, and samples."""

from __future__ import annotations

import logging
import math
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from onnx import TensorProto

from onnx_seam.backends.base import Backend, BackendChoice, Packing, depends_on_packing
from onnx_seam.backends.registry import create_backend, quirks_of
from onnx_seam.backends.runner import Monitor, Runner
from onnx_seam.backends.time_limits import NO_TIME_LIMIT, time_limit_on_device
from onnx_seam.chain.compiled import backend_for
from onnx_seam.chain.parts import Part, made_by
from onnx_seam.chain.subgraphs import ActivationCache, SubgraphRunner
from onnx_seam.compare.comparator import TensorComparator
from onnx_seam.compare.half_precision import HalfPrecision
from onnx_seam.compare.memory import Spill
from onnx_seam.compare.tasks.base import Example
from onnx_seam.compare.tasks.scoring import real_values
from onnx_seam.graph import protos
from onnx_seam.graph.editing import forget_shapes
from onnx_seam.graph.encoding import Encoding, quant_params_of
from onnx_seam.graph.index import Graph
from onnx_seam.graph.quantization import QUANTIZING_OPS, tensor_quantized_by
from onnx_seam.graph.storage.contexts import context_nodes
from onnx_seam.graph.storage.model import Model
from onnx_seam.graph.tensors import Array, Fetch, Value, Values
from onnx_seam.graph.unrounded import UnroundedModel
from onnx_seam.util.errors import LoadError, RunError

logger = logging.getLogger(__name__)


class Runtime(NamedTuple):
    """A backend, with the settings that it was made from."""

    choice: BackendChoice
    backend: Backend

    @classmethod
    def for_comparing(cls, source: Graph, choice: BackendChoice) -> Runtime:
        """Create the runtime on which a model and its parts compute as they do for `verify`."""
        choice = replace(choice, packing=packing_for(source))
        return cls(choice, create_backend(choice))


def packing_for(source: Graph) -> Packing:
    """Choose which weights to prepack. That moves last bits, so if the source is packed, every part is."""
    return Packing.ALL if depends_on_packing(source.model.proto) else Packing.QUANTIZED


def without_inner_shapes(model: Model) -> Graph:
    """Drop a model's declared inner shapes, since stale ones can stop a runtime at sizes that it handles.

    Only compiled pieces need theirs.
    """
    proto = protos.copied(model.proto) if model.proto.graph.value_info else model.proto
    needed = {name for node in context_nodes(proto) for name in (*node.input, *node.output)}
    forget_shapes(value for value in proto.graph.value_info if value.name not in needed)
    return Graph(model.with_proto(proto))


@dataclass
class ChainState:
    """The candidate's own tensors, errors included, kept from one evaluation for the next.

    That is a loop's state, or the boundaries of a chain that is evaluated a part at a time.
    """

    pairs: Mapping[str, str] = field(default_factory=dict)  # the outputs to keep, each with its next name
    # The next value of such a name, from its last one and the output, which may hold only new rows.
    renew: Callable[[str, Value, Value], Value] = lambda name, old, made: made
    values: Values = field(default_factory=dict)
    error_free: Values = field(default_factory=dict)  # the reference's values, in the candidate's encoding
    half_dtypes: dict[str, int] = field(default_factory=dict)  # the half type that a value has been through
    encodings: dict[str, Encoding] = field(default_factory=dict)  # of those that a compiler converted

    def forget(self, names: Iterable[str]) -> None:
        for name in names:
            self.values.pop(name, None)
            self.error_free.pop(name, None)


class TokenPicker(NamedTuple):
    """How a decoder gets the next token of each row from one of its outputs."""

    scores: str
    pick: Callable[[Array], Array]


@dataclass(frozen=True)
class Sample:
    """One set of inputs, with the reference's results on it."""

    number: int
    seed: int  # of random ops
    feeds: Values
    ref: Values  # the inputs, and every tensor to compare
    fetch: Fetch  # any other tensor of the reference, computed when it is asked for
    baseline: BackendChoice  # what ran the reference
    step: int | None = None  # in a loop
    state: ChainState | None = None  # the candidate starts from it, and brings it up to date
    tokens: TokenPicker | None = None
    # Cuts an output and the reference's down to the same tokens, where only one of them keeps a cache.
    align: Callable[[Value, Value], tuple[Value, Value]] | None = None
    is_edge_case: bool = False  # its limits allow for more rounding
    noise_atols: Mapping[str, float] = field(default_factory=dict)  # for the tensors that rounding decides
    # Gives a part's outputs as a board recorded them, or None. It also gets the outputs expected.
    recorded: Callable[[Part, Values], Values | None] | None = None
    is_single_use: bool = False  # `ref` may be emptied on the way, to save memory


@dataclass(frozen=True)
class Reference:
    """The model whose results count as right, set up to be compared with parts that have this interface."""

    graph: Graph
    runtime: Runtime
    parts: Sequence[Part]  # only their inputs and outputs count
    is_partial: bool = False  # they are a piece of the model
    state: Collection[str] = ()  # the outputs that a loop feeds back
    compares_boundaries: bool = True
    compares_state: bool = True  # not if only one side has any
    typing: BackendChoice | None = None  # what can type the graph's ops, if the runtime cannot

    @cached_property
    def inner_inputs(self) -> list[str]:
        """The model's inner tensors on which a piece of it starts."""
        graph, made = self.graph, made_by(list(self.parts))
        read = (name for part in self.parts for name in part.inputs if self.is_partial)
        inner = (name for name in read if name in graph.producer or name in graph.weights)
        return [name for name in dict.fromkeys(inner) if name not in made]

    @cached_property
    def outputs(self) -> list[str]:
        """The model's outputs; or for a piece of it, where that ends."""
        if not self.is_partial:
            return [name for name in self.graph.outputs if self.compares_state or name not in self.state]
        read = {name for part in self.parts for name in part.inputs} - self.graph.outputs.keys()
        made = dict.fromkeys(name for part in self.parts for name in part.outputs)
        return [name for name in made if name not in read and self.graph.has_tensor(name)]

    @cached_property
    def predictions(self) -> set[str]:
        """The outputs that top-1 applies to. A loop's state counts only if it is all there is."""
        return set(self.outputs).difference(self.state) or set(self.outputs)

    @cached_property
    def rounded(self) -> set[str]:
        """The float16 boundaries, where the model must round as the parts do."""
        declared = (item for part in self.parts for item in (*part.inputs.items(), *part.outputs.items()))
        return {name for name, spec in declared if spec.dtype == TensorProto.FLOAT16}

    @cached_property
    def half_precision(self) -> HalfPrecision:
        return HalfPrecision(self.graph, self.typing or self.runtime.choice)

    def new_runner(self, monitors: Iterable[Monitor] = ()) -> Runner:
        """Return a runner of the whole model that also gives out every tensor to compare."""
        graph, made = self.graph, (name for part in self.parts for name in part.outputs)
        wanted = [*self.inner_inputs, *(made if self.compares_boundaries else self.outputs)]
        exposed = [name for name in wanted if name in graph.producer or name in graph.weights]
        buffers_for = self._spill.buffers_for if self.compares_boundaries else None
        return Runner(
            graph,
            self.runtime.backend,
            exposed,
            self.rounded,
            monitors=monitors,
            prune=True,
            buffers_for=buffers_for,
        )

    def run(self, number: int, feeds: Values) -> Sample:
        """Run the model on some inputs, with `number` as the seed of its random ops."""
        return self.sample(number, number, feeds, self.runner.run(feeds, number))

    def sample(self, number: int, seed: int, feeds: Values, results: Values) -> Sample:
        """Make a sample of inputs on which the model has been run already."""
        ref = feeds | {name: value for name, value in results.items() if self.graph.has_tensor(name)}
        cache = ActivationCache(self.subgraphs, ChainMap(ref, feeds), seed)
        return Sample(number, seed, feeds, ref, cache.__getitem__, self.runtime.choice)

    def own_rounding_db(self, samples: Iterable[Sample]) -> float:
        """Return the SQNR of a quantised model's worst output against itself with no activation rounded.

        A device that only rounds in its own way is about as far from the CPU. The figure is the best
        sample's, and is infinite if nothing is rounded or it cannot be measured.
        """
        graph = self.graph
        if QUANTIZING_OPS.isdisjoint(graph.op_types):
            return math.inf
        dtypes = {
            n.output[0]: self.subgraphs.types[n.output[0]].dtype
            for n in graph.nodes
            if tensor_quantized_by(n)
        }
        scales = {name: quant_params_of(graph, name, dtype) for name, dtype in dtypes.items()}
        ranges = {
            name: each.real_range(dtypes[name]) for name, each in scales.items() if each and each.axis is None
        }

        def worst_db(sample: Sample) -> float:
            made = runner.run(sample.feeds | unrounded.weights(), sample.seed)
            comparator = TensorComparator(graph, sample.fetch, sample.baseline.custom_ops)
            return min(comparator.sqnr_db(name, made[name], sample.ref[name]) for name in graph.outputs)

        try:
            unrounded = UnroundedModel(graph.model, ranges)
            runner = Runner(Graph(unrounded.model), self.runtime.backend)
            return max(map(worst_db, samples))
        except (LoadError, RunError) as error:
            logger.info("Cannot run the source without its rounding: %s", error.cause)
            return math.inf

    def example(self, sample: Sample) -> Example:
        """Return a sample as tasks take it, to work out the layout of the outputs that are not state."""
        comparator = TensorComparator(self.graph, sample.fetch)
        names = (name for name in self.outputs if name in self.predictions)
        return Example(
            self.graph,
            sample.feeds,
            {name: real_values(comparator, name, sample.ref[name]) for name in names},
        )

    def release(self) -> None:
        """Let its sessions go."""
        self.runner.release()
        self.subgraphs.release()

    @cached_property
    def subgraphs(self) -> SubgraphRunner:
        choice, backend = self.runtime
        return SubgraphRunner(self.graph, backend, choice, self.typing or choice)

    @cached_property
    def runner(self) -> Runner:
        return self.new_runner()

    @cached_property
    def _spill(self) -> Spill:
        """Buffers on disk for large boundaries. The model's outputs stay in memory, as in any run."""
        graph, made = self.graph, (item for part in self.parts for item in part.outputs.items())
        boundaries = {
            name: spec
            for name, spec in made
            if name in graph.producer and not graph.is_constant(name) and name not in graph.outputs
        }
        return Spill(graph, boundaries, self.typing or self.runtime.choice)


class Candidate:
    """A chain of parts to compare with a reference. It keeps their sessions from one sample to the next."""

    def __init__(
        self,
        reference: Reference,
        parts: Sequence[Part],
        runtimes: Mapping[str, Runtime] | None = None,
        *,
        is_user_supplied: bool = False,
    ) -> None:
        """`runtimes` are by device; any other device's parts run where the reference does.

        With `is_user_supplied` the parts are files that exist already, so a compiler may have given their
        boundaries another encoding, and a crash in one of them is that part's fault.
        """
        self.parts, self.is_user_supplied = list(parts), is_user_supplied
        self._reference, self._runtimes = reference, runtimes or {}
        self._lowered: dict[str, dict[str, int]] = {}

    @cached_property
    def runners(self) -> list[Runner]:
        return [self.new_runner(part, self.runtime(part)) for part in self.parts]

    def runtime(self, part: Part) -> Runtime:
        return self._runtimes.get(part.device, self._reference.runtime)

    def lowered(self, part: Part) -> dict[str, int]:
        """Return the dtype of each tensor that a part makes in half precision and the reference does not."""
        if part.file not in self._lowered:
            self._lowered[part.file] = self._reference.half_precision.lowered(part.graph)
        return self._lowered[part.file]

    def forced_to_round(self, part: Part, choice: BackendChoice) -> dict[str, int]:
        """Return the lowered tensors that this backend would keep in float32 if it were left alone."""
        return self.lowered(part) if quirks_of(choice).keeps_float32 else {}

    def overflow_monitors(self, part: Part, choice: BackendChoice) -> list[Monitor]:
        """Return a monitor of the peak of each float16 result of a part, in run order."""
        graph, rounded = part.graph, self.forced_to_round(part, choice)
        made = (name for index in graph.live for name in graph.writes[index]) if rounded else ()
        watched = (name for name in made if rounded.get(name) == TensorProto.FLOAT16)
        return [Monitor(name, "ReduceMax") for name in watched if not graph.is_constant(name)]

    def new_runner(self, part: Part, runtime: Runtime) -> Runner:
        """Return a runner of one part that rounds as a device would."""
        lowered, rounded = self.forced_to_round(part, runtime.choice), self._reference.rounded
        is_own = runtime is self._runtimes.get(part.device)
        return Runner(
            part.graph,
            backend_for(part, runtime.backend) if is_own else runtime.backend,
            rounded=rounded.union(lowered) if lowered else rounded,
            monitors=self.overflow_monitors(part, runtime.choice),
            tests_a_part=self.is_user_supplied,
            # The parts of a plan run in a worker, which has a limit of its own, and survives it.
            time_limit=time_limit_on_device(part.model, runtime.choice)
            if self.is_user_supplied
            else NO_TIME_LIMIT,
        )
