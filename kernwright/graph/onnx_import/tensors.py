"""Reads ONNX's tensors, from the model itself or from a file in its folder."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from kernwright.core.dtypes import DType, HostArray
from kernwright.core.errors import InvalidArgumentError, invalid

#: By ONNX's numbers for them: the types that are NumPy's own.
_TYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
#: Those that a tensor may list as they are, and the field for each.
_LISTS = {1: "float_data", 6: "int32_data", 7: "int64_data"}


def text(value: str | bytes) -> str:
    """Protobuf gives bytes for a name that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def element_type(code: int) -> DType:
    if code in _TYPES:
        return np.dtype(_TYPES[code])
    import onnx

    try:
        dtype: DType = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))
    except KeyError:
        raise invalid("an element type", code, "the number of one of ONNX's") from None
    return dtype


def read_tensor(tensor: Any, model: Path | None) -> HostArray:
    """`model` is the path of the model's file, if it has one."""
    dtype = element_type(tensor.data_type)
    if min(tensor.dims, default=0) < 0:
        raise invalid(f"the shape of the weights {tensor.name!r}", tuple(tensor.dims), "no negative extent")
    if tensor.data_location == tensor.EXTERNAL:
        if model is None:
            raise InvalidArgumentError(f"the weights {tensor.name!r} are in a file of their own; give the model's path")
        # A copy, since the model would hold on to every byte that was put into its own tensor.
        data = _external_bytes(tensor, math.prod(tensor.dims) * dtype.itemsize, model)
        tensor = type(tensor)(name=text(tensor.name), dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
    try:
        return _values(tensor, dtype)
    except (ValueError, TypeError):
        shape = tuple(tensor.dims)
        raise InvalidArgumentError(f"the data of the weights {tensor.name!r} do not fit their shape, {shape}") from None


def _values(tensor: Any, dtype: DType) -> HostArray:
    if tensor.data_type in _TYPES and tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(tensor.dims)
    if tensor.data_type in _LISTS:
        return np.array(getattr(tensor, _LISTS[tensor.data_type]), dtype).reshape(tensor.dims)
    import onnx

    return np.asarray(onnx.numpy_helper.to_array(tensor))


def _external_bytes(tensor: Any, usual_length: int, model: Path) -> bytes:
    entries = {entry.key: text(entry.value) for entry in tensor.external_data}
    location = entries.get("location", "")
    subject = f"the external data file {location!r}, with the weights {tensor.name!r},"
    numbers = entries.get("offset", "0"), entries.get("length", str(usual_length))
    if not all(number.isdecimal() and len(number) < 20 for number in numbers):
        raise InvalidArgumentError(f"{subject} has an offset or a length that is not a number of bytes")
    offset, length = map(int, numbers)
    try:
        path = _beside(model, location)
        if path is None:
            raise InvalidArgumentError(f"{subject} is outside the model's folder, or is a link that leads out of it")
        if not path.is_file():
            raise InvalidArgumentError(f"{subject} is missing from the model's folder")
        if offset + length > (size := path.stat().st_size):
            raise InvalidArgumentError(f"{subject} is truncated: it has {size} bytes, and needs {offset + length}")
        with path.open("rb") as file:
            file.seek(offset)
            return file.read(length)
    except OSError as error:
        raise InvalidArgumentError(f"{subject} cannot be read: {error.strerror}") from None


def _beside(model: Path, location: str) -> Path | None:
    """The real path of a file within the model's folder.

    A model may itself be a link, as in Hugging Face's cache, where each file is a link into one folder of blobs. Its
    data may then lead to the very folder that the model leads to.
    """
    relative = Path(location)
    if "\0" in location or relative.anchor or ".." in relative.parts:
        return None
    # Unlike Path.resolve, this does not raise on a loop of links.
    path, folder, real_model = (Path(os.path.realpath(own)) for own in (model.parent / relative, model.parent, model))
    return path if path.is_relative_to(folder) or path.parent == real_model.parent else None
