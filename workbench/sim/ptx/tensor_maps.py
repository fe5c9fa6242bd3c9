"""The 128 bytes of a tensor map. A GPU's are opaque, so the simulator has an encoding of its own."""

import struct
from functools import lru_cache

from workbench.shared_layouts import MAX_RANK, TENSOR_MAP_BYTES, TENSOR_MAP_TYPES, TensorMap
from workbench.sim.ptx.launch import GlobalArray, ParameterValue

_MARK = b"simulated map"
# The tensor's address, the mark, the dtype, the rank and the swizzle; then the sizes, strides, box and start.
_FIELDS = struct.Struct(f"<Q{len(_MARK)}s3B{MAX_RANK}I{MAX_RANK - 1}Q{MAX_RANK}IQ")
_DTYPES = list(TENSOR_MAP_TYPES)


def tensor_map_bytes(tensor: TensorMap, start: int = 0) -> bytes:
    """A map's bytes. The first eight are left for the array's address, `start` bytes before the tensor's."""
    unused = (0,) * (MAX_RANK - len(tensor.sizes))
    header = 0, _MARK, _DTYPES.index(tensor.dtype), len(tensor.sizes), tensor.swizzle
    fields = *tensor.sizes, *unused, *tensor.strides, *unused, *tensor.box, *unused, start
    return _FIELDS.pack(*header, *fields).ljust(TENSOR_MAP_BYTES, b"\0")


def tensor_map_value(name: str, tensor: TensorMap, array: GlobalArray, start: int = 0) -> ParameterValue:
    """The argument for a `const __grid_constant__ CUtensorMap` parameter that describes this array."""
    return ParameterValue(name, tensor_map_bytes(tensor, start), {0: array})


@lru_cache(maxsize=256)
def read_tensor_map(data: bytes) -> tuple[int, TensorMap] | None:
    """The tensor's address and its map, or None if these bytes are not a map."""
    if len(data) < _FIELDS.size:
        return None
    address, mark, dtype, rank, swizzle, *fields, start = _FIELDS.unpack_from(data)
    if mark != _MARK:
        return None
    sizes, strides, box = (tuple(fields[at:]) for at in (0, MAX_RANK, 2 * MAX_RANK - 1))
    return address + start, TensorMap(_DTYPES[dtype], sizes[:rank], strides[: rank - 1], box[:rank], swizzle)
