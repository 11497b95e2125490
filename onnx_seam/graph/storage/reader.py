"""Load a model's graph, leaving its weights where they are; or say why a file is no ONNX model."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto

from onnx_seam.graph.protos import all_tensors, copied
from onnx_seam.graph.storage.contexts import side_files
from onnx_seam.graph.storage.model import (
    INLINE_BYTES,
    Model,
    as_raw_data,
    belongs_on_disk,
    is_on_disk,
    set_inline,
    set_location,
)
from onnx_seam.graph.storage.scratch import Scratch
from onnx_seam.graph.storage.wire import (
    LENGTH_DELIMITED,
    MAX_DEPTH,
    RAW_DATA,
    Extent,
    Field,
    Segment,
    WireError,
    WireReader,
    rewrite_tensors,
)
from onnx_seam.graph.storage.writer import PROTOBUF_LIMIT
from onnx_seam.graph.tensors import stored_bytes
from onnx_seam.util.errors import SeamError, SetupError
from onnx_seam.util.paths import StrPath, resolve_beside, to_utf8

ModelSource = StrPath | ModelProto
_SPILL_BYTES = 64 * 1024  # values that are not stored as raw bytes stay in memory below this size
# The numbers of the fields in which a tensor can hold its values.
_FLOAT_DATA, _DOUBLE_DATA = 4, 10
_DATA_FIELDS = {RAW_DATA, _FLOAT_DATA, _DOUBLE_DATA, 5, 6, 7, 11}
_SAME_AS_RAW: dict[int, tuple[int, ...]] = {
    _FLOAT_DATA: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    _DOUBLE_DATA: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}
_SPILL_FILE = "model.onnx.data"
_IN_MEMORY = "the ModelProto"
_IN_FILE, _IN_SCRATCH = "\0file", "\0scratch"  # placeholder locations, which no real file can have
_HEAD_BYTES = 256
_EXPORT = "Export the model to ONNX, and give the .onnx file."
_GIVE_ORIGINAL = "Give the .onnx file that it was made from."


def load_model(source: ModelSource) -> Model:
    """Load a file or a ModelProto, without reading its large tensors."""
    scratch = Scratch()
    if isinstance(source, ModelProto):
        return _load_proto(source, scratch)
    if isinstance(source, str | os.PathLike):
        return _load_file(Path(source), scratch)
    raise SetupError(f"a {type(source).__name__} is not a model", "Pass a path or an onnx.ModelProto.")


def _load_proto(proto: ModelProto, scratch: Scratch) -> Model:
    """Load a ModelProto by way of a temporary file."""
    try:
        path = _write_to_scratch(proto, scratch)
    except RecursionError as error:
        raise _too_deep_error(_IN_MEMORY) from error
    try:
        return _load_file(path, scratch)
    except SeamError as error:  # the user has never heard of the temporary copy
        raise type(error)(error.cause.replace(str(path), _IN_MEMORY), error.remedy) from error


def _load_file(path: Path, scratch: Scratch) -> Model:
    proto = _read_skeleton(path, scratch)
    if not proto.HasField("graph") or not proto.graph.output or not proto.opset_import:
        damage = SeamError(
            f"{path} is not a whole ONNX model: it lacks a graph, its outputs or its opsets",
            "It may be truncated. Download or export it again.",
        )
        raise _explain_unreadable(path, damage)
    root, data_files = _locate_weights(proto, path, scratch)
    return Model(proto, to_utf8(path.name), path, root, data_files, (scratch,), side_files(proto, path))


def _write_to_scratch(proto: ModelProto, scratch: Scratch) -> Path:
    """Save a ModelProto as a temporary file, with external data if protobuf's limit demands that."""
    if any(is_on_disk(tensor) for tensor, _ in all_tensors(proto)):
        raise SetupError(
            "the ModelProto refers to external data, and does not say in which folder",
            "Pass the model's path instead, or load it with its data.",
        )
    if sum(stored_bytes(tensor) for tensor, _ in all_tensors(proto)) > PROTOBUF_LIMIT:
        proto = copied(proto)
        for tensor, movable in all_tensors(proto):
            if movable and len(tensor.raw_data) >= INLINE_BYTES:
                _spill(tensor, scratch, _SPILL_FILE)
    return scratch.write("model.onnx", proto.SerializeToString(deterministic=True))


def _read_skeleton(path: Path, scratch: Scratch) -> ModelProto:
    """Parse a file, with a reference in place of the data of each large tensor."""
    if not path.is_file():
        cause = "is a folder" if path.is_dir() else "is not a file" if path.exists() else "does not exist"
        raise SeamError(f"{path} {cause}", "Give the path of an .onnx file.")
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size == 0:
                raise SeamError(f"{path} is empty", "Download or export it again.")
            if file.read(23) == b"version https://git-lfs":
                raise SeamError(f"{path} is a Git LFS pointer, not the model", "Fetch it with: git lfs pull")
            reader = WireReader(file)
            segments = rewrite_tensors(
                reader, size, lambda field: _leave_on_disk(reader, field, scratch), least=INLINE_BYTES
            )
            kept = (s if isinstance(s, bytes) else reader.read(s.offset, s.length) for s in segments)
            return ModelProto.FromString(b"".join(kept))
    except (WireError, DecodeError) as error:
        damage = SeamError(
            f"{path} is truncated, damaged or not an ONNX model ({error})", "Download or export it again."
        )
        raise _explain_unreadable(path, damage) from error
    except OSError as error:
        raise SeamError(f"cannot read {path}: {error.strerror}", "Check its permissions.") from error


def _leave_on_disk(reader: WireReader, whole: Field, scratch: Scratch) -> list[Segment] | None:
    """Replace a tensor's data with a reference to it."""
    description, data, data_fields = bytearray(), whole, 0
    for field in reader.fields(whole.payload, whole.end):
        if field.number in _DATA_FIELDS:
            data, data_fields = field, data_fields + 1
        else:
            description += reader.read(field.start, field.end - field.start)
    tensor = TensorProto.FromString(bytes(description))
    if not data_fields or tensor.data_type == TensorProto.STRING or is_on_disk(tensor):
        return None
    is_raw = data.number == RAW_DATA or tensor.data_type in _SAME_AS_RAW.get(data.number, ())
    if data_fields == 1 and data.wire_type == LENGTH_DELIMITED and is_raw:
        set_location(tensor, _IN_FILE, data.payload, data.end - data.payload)
    elif whole.end - whole.payload >= _SPILL_BYTES:
        tensor = TensorProto.FromString(reader.read(whole.payload, whole.end - whole.payload))
        try:
            _spill(tensor, scratch)
        except (ValueError, TypeError, KeyError) as error:
            raise WireError(f"tensor {tensor.name!r}: {error}") from error
    else:
        return None
    return [tensor.SerializeToString()]


def _spill(tensor: TensorProto, scratch: Scratch, location: str = _IN_SCRATCH) -> None:
    """Move a tensor's data to the scratch folder, as no file holds it as raw bytes."""
    _, offset, length = scratch.append(_SPILL_FILE, as_raw_data(tensor))
    set_location(tensor, location, offset, length)
    for number in _DATA_FIELDS:
        tensor.ClearField(TensorProto.DESCRIPTOR.fields_by_number[number].name)


def _locate_weights(proto: ModelProto, path: Path, scratch: Scratch) -> tuple[Path, dict[str, Path]]:
    """Check every reference against its file, inline small tensors, and rebase the rest on one root."""
    files: dict[str, tuple[Path, int]] = {}
    on_disk = []
    for tensor, movable in all_tensors(proto):
        if not is_on_disk(tensor):
            continue
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in files:
            file = _data_file(path, location, scratch)
            files[location] = file, file.stat().st_size
        extent = _checked_extent(tensor, entries, *files[location])
        if movable and belongs_on_disk(tensor):
            on_disk.append((tensor, location, extent))
        else:
            set_inline(tensor, extent)
    root, places = scratch.common_root([file for file, _ in files.values()] or [path.resolve()])
    rebased = {location: to_utf8(places[file]) for location, (file, _) in files.items()}
    for tensor, location, extent in on_disk:
        set_location(tensor, rebased[location], extent.offset, extent.length)
    return root, {name: file for name, (file, _) in files.items() if name not in (_IN_FILE, _IN_SCRATCH)}


def _data_file(path: Path, location: str, scratch: Scratch) -> Path:
    """Return the file that a tensor's location means, or raise if it is missing."""
    if location == _IN_FILE:
        return path.resolve()
    file = scratch.path(_SPILL_FILE) if location == _IN_SCRATCH else resolve_beside(path, location)
    if not file.is_file():
        raise SeamError(
            f"the weights of {path} are missing: there is no file {file}",
            "Download or copy that file too, and keep its name.",
        )
    return file.resolve()


def _checked_extent(tensor: TensorProto, entries: dict[str, str], file: Path, file_size: int) -> Extent:
    """Return where a tensor's external data lies, after checking that against its shape and its file."""
    needed = stored_bytes(tensor)
    offset, length = entries.get("offset") or "0", entries.get("length") or str(needed)
    numbers = all(text.isdecimal() and len(text) < 20 for text in (offset, length))
    valid = tensor.data_type != TensorProto.STRING and min(tensor.dims, default=0) >= 0
    if not (numbers and valid) or int(length) != needed:
        raise SeamError(
            f"tensor {tensor.name!r} in {file} has offset {offset} and length {length}, "
            f"but its {math.prod(tensor.dims)} elements take {needed} bytes",
            "The model is damaged. Download or export it again.",
        )
    if int(offset) + needed > file_size:
        raise SeamError(
            f"{file} has {file_size} bytes, but tensor {tensor.name!r} ends at byte {int(offset) + needed}",
            "The file is truncated, or a Git LFS pointer. Download it again (git lfs pull).",
        )
    return Extent(file, int(offset), needed)


class _ForeignFormat(NamedTuple):
    """A kind of file that users mistake for an ONNX model."""

    name: str
    start: bytes  # a pattern for the file's first bytes
    suffixes: tuple[str, ...]
    remedy: str


_FOREIGN_FORMATS = (
    _ForeignFormat("in onnxruntime's ORT format", rb"..\0\0ORTM", (".ort",), _GIVE_ORIGINAL),
    _ForeignFormat(
        "a TensorFlow Lite model",
        rb"..\0\0TFL3",
        (".tflite",),
        "Convert it to ONNX, as tf2onnx does, and give the .onnx file.",
    ),
    _ForeignFormat(
        "a PyTorch file",
        rb"PK\x03\x04.*(\.pkl|/data/|/archive_format)|\x80\x02\x8a\x0al\xfc\x9cF",
        (".pt", ".pth", ".pt2"),
        "Export the model with torch.onnx.export, and give the .onnx file.",
    ),
    _ForeignFormat(
        "a safetensors file, which holds weights but no graph", rb'.{4}\0{4}\{ *"', (".safetensors",), _EXPORT
    ),
    _ForeignFormat("a GGUF model", rb"GGUF", (), _EXPORT),
    _ForeignFormat("an ExecuTorch program", rb"..\0\0ET\d\d", (), _EXPORT),
    _ForeignFormat("an HDF5 file, as Keras saves", rb"\x89HDF\r\n", (), _EXPORT),
    _ForeignFormat("an OpenVINO model", rb"<\?xml[^>]*>\s*<net\b", (), _GIVE_ORIGINAL),
    _ForeignFormat("a NumPy array", rb"\x93NUMPY|PK\x03\x04.*\.npy", (), "Give samples with --inputs."),
    _ForeignFormat("a Python pickle", rb"\x80[\x02\x03][c}\]]|\x80[\x04\x05]\x95", (), _EXPORT),
    _ForeignFormat(
        "an archive", rb"PK\x03\x04|\x1f\x8b\x08", (), "Unpack it, and give the .onnx file in it."
    ),
)


def _explain_unreadable(path: Path, damage: SeamError) -> SeamError:
    """Return the error for an unreadable file: another format, nesting too deep, or else `damage`."""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
        formats = [each for each in _FOREIGN_FORMATS if re.match(each.start, head, re.DOTALL)]
        formats += [each for each in _FOREIGN_FORMATS if path.suffix.lower() in each.suffixes]
        if formats:
            return SetupError(f"{path} is {formats[0].name}, not an ONNX model", formats[0].remedy)
        return _too_deep_error(path) if _nests_too_deep(WireReader(file), path.stat().st_size) else damage


def _too_deep_error(name: object) -> SetupError:
    return SetupError(
        f"the messages in {name} nest more than {MAX_DEPTH} deep, which is protobuf's limit",
        "About 30 If, Loop or Scan bodies fit inside one another. Export it with fewer levels.",
    )


def _nests_too_deep(reader: WireReader, size: int) -> bool:
    """Tell whether a file's messages nest past protobuf's limit."""
    pending = [(ModelProto.DESCRIPTOR, 0, size, 0)]
    try:
        while pending:
            message, start, end, depth = pending.pop()
            if depth > MAX_DEPTH:
                return True
            for field in reader.fields(start, end):
                known = message.fields_by_number.get(field.number)
                if known and known.message_type and field.wire_type == LENGTH_DELIMITED:
                    pending.append((known.message_type, field.payload, field.end, depth + 1))
    except WireError:
        return False
    return False
