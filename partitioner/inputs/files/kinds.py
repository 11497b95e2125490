"""The kinds of file that hold samples. To read another kind, add it to `KINDS` and to `FORMS`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

from partitioner.common.errors import SeamError, quoted
from partitioner.inputs import arrays
from partitioner.inputs.files import pictures, polygraphy, raw
from partitioner.inputs.intake import Intake, Loader, Taken
from partitioner.model.tensors import Value, Values

FORMS = (
    "Give an .npz, .npy, .pb, raw .bin or Polygraphy .json file, a JPEG, PNG or BMP picture, "
    "a folder of those, or test_data_set_* folders."
)


def _always(_path: Path, _intake: Intake) -> bool:
    return True


class OneValue(NamedTuple):
    """A file that holds one input's value. `read` takes the path and that input's name.

    Where a suffix has other uses too, `looks_right` tells a sample from those.
    """

    read: Callable[[Path, str, Intake], Value]
    looks_right: Callable[[Path, Intake], bool] = _always


class WholeSamples(NamedTuple):
    """A file that holds values by name, for one sample or more."""

    loaders: Callable[[Path, Intake], list[Loader]]
    looks_right: Callable[[Path, Intake], bool] = _always


def _read_pb(path: Path, name: str, intake: Intake) -> Value:
    intake.note(Taken.PROTOBUF, repr(name))
    return arrays.read_pb(path, intake.specs[name])


def _looks_like_pb(path: Path, intake: Intake) -> bool:
    return arrays.is_tensor_pb(path) or any(spec.inner for spec in intake.required.values())


KINDS: dict[str, OneValue | WholeSamples] = {
    ".npz": WholeSamples(lambda path, _: [Loader(str(path), partial(arrays.read_npz, path))]),
    ".json": WholeSamples(polygraphy.loaders, polygraphy.looks_right),
    ".npy": OneValue(lambda path, *_: arrays.read_npy(path)),
    ".pb": OneValue(_read_pb, _looks_like_pb),
    ".bin": OneValue(raw.read, raw.looks_right),
    ".raw": OneValue(raw.read, raw.looks_right),
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp"), OneValue(pictures.read, pictures.looks_right)),
}


def kind_of(path: Path) -> OneValue | WholeSamples | None:
    return KINDS.get(path.suffix.lower())


def loaders_in_file(path: Path, intake: Intake) -> list[Loader]:
    kind = kind_of(path)
    if kind is None:
        return []
    if isinstance(kind, WholeSamples):
        return kind.loaders(path, intake)
    wanted = [name for name in intake.required if name not in intake.spare] or list(intake.required)
    if len(wanted) != 1:
        raise SeamError(
            f"{path} holds one array, but the model needs {quoted(wanted)}",
            "Use an .npz file, or a folder with a file for each input, such as NAME.npy. "
            "With verify, you can also give the other inputs as --value NAME=V.",
        )
    return [loader_of({wanted[0]: path}, intake)]


def loader_of(files: Mapping[str, Path], intake: Intake) -> Loader:
    """Make one sample of a file for each input."""

    def load() -> Values:
        kinds = ((name, path, kind_of(path)) for name, path in files.items())
        return {
            name: kind.read(path, name, intake) for name, path, kind in kinds if isinstance(kind, OneValue)
        }

    first, *others = files.values()
    return Loader(" with ".join([str(first), *(path.name for path in others[:2])]), load)
