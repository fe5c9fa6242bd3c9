"""Checking that a NumPy dtype has its numbers where a C struct has them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from workbench.errors import ArgumentError
from workbench.runtime.launcher.arrays import Array, dtype_name, is_struct, numpy_dtype
from workbench.runtime.launcher.signature import PointerParam, ScalarParam, StructField

STRUCT_ADVICE = "of a structured dtype with the struct's fields, made with np.dtype([...], align=True)"
_COMPARED = 2  # of the structs in a fixed array: the second shows how far apart they are


class _NumberRun(NamedTuple):
    """Numbers of one type that follow each other in a struct."""

    name: str
    start: int
    end: int
    dtypes: tuple[str, ...]  # in C, all that may stand for it


def struct_advice(param: ScalarParam | PointerParam) -> str:
    """The words that follow "pass an array" or "pass one element", with the dtype to use if it is known."""
    if param.fields is None:
        return STRUCT_ADVICE
    dtype = _struct_dtype(param)
    short = [(name, str(dtype[name].base), dtype[name].shape) for name in dtype.names or ()]
    if not any(dtype[name].base.kind == "V" for name, *_ in short) and np.dtype(short, align=True) == dtype:
        return f"of np.dtype({[field if field[2] else field[:2] for field in short]}, align=True)"
    return f"of np.{dtype!r}"


def lanes_as_fields(param: ScalarParam) -> ScalarParam:
    """A vector as the struct that it is in C. Any other parameter stays as it is."""
    if param.lanes == 1:
        return param
    size = numpy_dtype(param.dtype).itemsize
    fields = [StructField(at * size, ScalarParam("xyzw"[at], param.dtype)) for at in range(param.lanes)]
    return param._replace(dtype=f"void{8 * size * param.lanes}", lanes=1, fields=tuple(fields))


@lru_cache(maxsize=256)
def padding_of(param: PointerParam) -> bytes:
    """For each byte of a struct, 1 if it is in no field."""

    def clear(struct: np.ndarray) -> None:
        for name in struct.dtype.names or ():
            if struct[name].dtype.names:
                clear(struct[name])
            else:
                struct[name] = np.zeros((), struct[name].dtype)

    flags = np.ones(param.size, np.uint8)
    clear(flags.view(_struct_dtype(param)))
    return flags.tobytes()


def check_struct_dtype(program: str, param: ScalarParam | PointerParam, array: Array) -> None:
    """Raise unless structs or rows of numbers, whose size is right, also have the fields of the C struct."""
    if not param.fields:
        return
    dtype = array.dtype if is_struct(array) else numpy_dtype(dtype_name(array))
    is_raw = not dtype.names and (is_struct(array) or dtype == np.uint8)
    if not is_raw and (difference := _difference(param, dtype)):
        reason = f"argument {param.name!r} is for a {param.text}, whose {difference}"
        what = "an array" if isinstance(param, PointerParam) else "one element"
        raise ArgumentError("call", program, reason, f"pass {what} {struct_advice(param)}")


@lru_cache(maxsize=256)
def _difference(param: ScalarParam | PointerParam, dtype: np.dtype[Any]) -> str:
    rows = _struct_dtype(param).itemsize // dtype.itemsize
    given = sorted(_given_runs("", 0, dtype if dtype.names else np.dtype((dtype, (rows,)))), key=_start_of)
    starts = {run.name: run.start for run in given}
    for name, start, end, dtypes in _declared_runs("", 0, param):
        declared = f"field {name[1:]!r} is {dtypes[0]} at byte {start}"
        if starts.get(name, start) != start:
            return f"{declared}, and the dtype has it at byte {starts[name]}"
        reached = start
        for run in given:
            if run.start <= reached < min(run.end, end):
                if run.dtypes[0] not in dtypes:
                    return f"{declared}, where the dtype has {run.dtypes[0]}"
                if (reached - run.start) % numpy_dtype(run.dtypes[0]).itemsize == 0:
                    reached = run.end
        if reached < end:
            return f"{declared}, and the dtype has no field that starts at byte {reached}"
    return ""


def _start_of(run: _NumberRun) -> int:
    return run.start


def _declared_runs(name: str, start: int, struct: ScalarParam | PointerParam) -> Iterator[_NumberRun]:
    """A part whose own fields are not known, such as a union, has none."""
    for offset, param, shape in struct.fields or ():
        path, dtype, count = f"{name}.{param.name}", _field_dtype(param), math.prod(shape)
        if isinstance(param, ScalarParam) and param.dtype.startswith("void"):
            for index in range(min(count, _COMPARED)):
                yield from _declared_runs(f"{path}[{index}]", start + offset + index * dtype.itemsize, param)
            continue
        dtypes = [_real(dtype.base).name]
        if isinstance(param, PointerParam) or param.dtype.startswith("integer"):  # either sign serves
            dtypes += [f"int{8 * dtype.itemsize}", f"uint{8 * dtype.itemsize}"]
        elif param.declared.removeprefix("const ") in ("char", "bool"):
            dtypes += ["int8", "uint8"]
        elif dtypes == ["uint16"] and len(struct.fields or ()) == 1:  # a home-made 16-bit float
            dtypes += ["float16", "bfloat16"]
        yield _NumberRun(path, start + offset, start + offset + count * dtype.itemsize, tuple(dtypes))


def _given_runs(name: str, start: int, dtype: np.dtype[Any]) -> Iterator[_NumberRun]:
    element = dtype.base
    if not element.fields:
        kind = "int8" if element.kind == "S" else _real(element).name
        yield _NumberRun(name, start, start + dtype.itemsize, (kind,))
        return
    for index in range(min(math.prod(dtype.shape), _COMPARED)):
        path = f"{name}[{index}]" if name else ""
        for key in element.names or ():
            inner, offset = element.fields[key][:2]
            yield from _given_runs(f"{path}.{key}", start + index * element.itemsize + offset, inner)


def _real(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def _field_dtype(param: ScalarParam | PointerParam) -> np.dtype[Any]:
    if isinstance(param, PointerParam):
        return np.dtype(np.uint64)
    if param.fields:
        return _struct_dtype(param)
    dtype = numpy_dtype(param.dtype.replace("integer", "int"))
    return np.dtype((dtype, (param.lanes,))) if param.lanes > 1 else dtype


def _struct_dtype(struct: ScalarParam | PointerParam) -> np.dtype[Any]:
    fields, formats = struct.fields or (), []
    for _, param, shape in fields:
        dtype = _field_dtype(param)
        formats.append(np.dtype((dtype.base, shape + dtype.shape)))
    size = struct.size if isinstance(struct, PointerParam) else numpy_dtype(struct.dtype).itemsize
    names, offsets = [field.param.name for field in fields], [field.offset for field in fields]
    return np.dtype({"names": names, "formats": formats, "offsets": offsets, "itemsize": size})
