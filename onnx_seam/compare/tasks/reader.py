"""Read `--task`, and find the outputs that each task is about."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from onnx_seam.compare.numerics import describe_shape
from onnx_seam.compare.tasks.base import Example, LayoutMismatch, ModelTask, Options
from onnx_seam.compare.tasks.custom import CustomTask
from onnx_seam.compare.tasks.detection import Detection
from onnx_seam.compare.tasks.labels import Classification, Segmentation
from onnx_seam.compare.tasks.sequences import Ctc, Embedding
from onnx_seam.graph.tensors import Values
from onnx_seam.util.errors import SeamError
from onnx_seam.util.messages import command_line, did_you_mean, quoted
from onnx_seam.util.option_groups import BUILT_IN_TASK, TASK_KINDS, TaskOptions
from onnx_seam.util.textfiles import Table

KINDS: dict[str, type[ModelTask]] = dict(
    zip(TASK_KINDS, (Classification, Detection, Segmentation, Embedding, Ctc), strict=True)
)
_CUSTOM = re.compile(r"(?:(.+)=)?([\w.]+:[\w.]+)")


class TaskRequest(NamedTuple):
    """One `--task`, before any output has been seen."""

    outputs: str | None  # as it was typed
    options: Options
    function: Callable[..., Any] | None = None

    @property
    def is_custom(self) -> bool:
        return self.options.kind not in KINDS


def read_requests(options: TaskOptions) -> list[TaskRequest]:
    """Check the spelling of each task and of the limit, which needs no model."""
    limit = Table(vars(options), "the task").number("min_agreement", 0, 1)
    requests = [_request(output, each) for output, each in _given(options.task)]
    if limit is not None and not requests:
        raise SeamError(
            "--min-agreement is a limit on a task, and none was named", f"Add --task {'|'.join(KINDS)}."
        )
    return requests


def _given(task: object) -> Iterator[tuple[str | None, object]]:
    if isinstance(task, Mapping):
        yield from task.items()
    elif isinstance(task, Iterable) and not isinstance(task, str):
        yield from ((None, each) for each in task)
    elif task is not None:
        yield None, task


def _request(output: str | None, given: object) -> TaskRequest:
    if callable(given):
        name = f"{getattr(given, '__module__', '')}:{getattr(given, '__qualname__', type(given).__name__)}"
        return TaskRequest(output, Options(name, {}, ()), given)
    text = str(given).strip()
    if found := BUILT_IN_TASK.fullmatch(text):
        items = [item.partition("=") for item in (found[3] or "").split(",") if item.strip()]
        values = {key.strip(): value.strip() for key, _, value in items}
        return TaskRequest(output or found[1], Options(found[2], values, KINDS[found[2]].options))
    if found := _CUSTOM.fullmatch(text):
        return TaskRequest(output or found[1], Options(found[2], {}, ()))
    kind = text.partition(":")[0].rpartition("=")[2]
    raise SeamError(
        f"--task {text!r} names no kind of task",
        f"{did_you_mean(kind, KINDS)}Write [OUTPUT=]KIND[:K=V,...], "
        f"with {', '.join(KINDS)}, or module:function.",
    )


def read_tasks(requests: Iterable[TaskRequest], example: Example) -> tuple[ModelTask, ...]:
    """Work out each task's outputs and layout, from one run of the source."""
    return tuple(_task(request, example) for request in requests)


def _task(request: TaskRequest, example: Example) -> ModelTask:
    """Read the named outputs as a task's; or else all of them together, or the only one that fits."""
    outputs, kind = _named_outputs(request.outputs, example.outputs), request.options.kind
    if request.is_custom:
        return replace(
            CustomTask.read(example._replace(outputs=outputs), request.options), function=request.function
        )
    choices = [
        outputs,
        *({name: value} for name, value in outputs.items() if not request.outputs and len(outputs) > 1),
    ]
    found: dict[str, ModelTask | SeamError] = {}
    causes = []
    for choice in choices:
        try:
            task = KINDS[kind].read(example._replace(outputs=choice), request.options)
        except LayoutMismatch as error:
            causes.append(error.cause)
        except SeamError as error:
            found[",".join(choice)] = error
        else:
            if choice is outputs:
                return task
            found[",".join(choice)] = task
    if len(found) > 1:
        flags = (command_line("--task", f"{name}={kind}") for name in list(found)[:4])
        raise SeamError(
            f"several outputs may be for {kind}: {quoted(found)}", f"Name one, as in {' or '.join(flags)}"
        )
    for only in found.values():
        if isinstance(only, SeamError):
            raise only
        return only
    listed = ", ".join(f"{name!r} {describe_shape(value)}" for name, value in list(outputs.items())[:6])
    raise SeamError(
        f"the outputs ({listed}) cannot be read for {kind}: {causes[0 if kind == 'detection' else -1]}",
        "Name the outputs, as in --task A,B=KIND, "
        "or judge them with a function of your own: --task module:function",
    )


def _named_outputs(text: str | None, outputs: Values) -> Values:
    if text is None:
        return outputs
    names = [text] if text in outputs else [name.strip() for name in text.split(",")]
    if (name := next((name for name in names if name not in outputs), None)) is not None:
        raise SeamError(
            f"--task names {name!r}, which is not an output",
            f"{did_you_mean(name, outputs)}The outputs are {quoted(outputs)}.",
        )
    return {name: outputs[name] for name in names}
