"""The `__constant__` and `__device__` variables of a hand-written kernel, by the names that users know."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from workbench.cuda.handwritten import CType, demangle
from workbench.errors import ArgumentError, suggest
from workbench.ptx import PtxVariable
from workbench.runtime.handwritten.entries import KernelEntry
from workbench.runtime.handwritten.parameters import element_dtypes
from workbench.runtime.launcher.arrays import as_array, dtype_name, is_struct, plain_numpy
from workbench.runtime.launcher.scalars import describe, scalar_converter
from workbench.runtime.launcher.signature import ScalarParam
from workbench.runtime.launcher.struct_dtypes import STRUCT_ADVICE
from workbench.sim.ptx import ParameterValue, PtxLaunch
from workbench.sim.ptx.address_space import AddressSpace
from workbench.targets import Target


def copied_symbols(symbols: Any) -> dict[str, Any]:
    """The values as they are now, with arrays on the host."""
    if not isinstance(symbols, Mapping | None):
        fix = 'pass a dict, such as {"weights": array}'
        raise ArgumentError("use the symbols", describe(symbols), "they are not a dict", fix)
    copies = {}
    for name, value in (symbols or {}).items():
        array = None if isinstance(value, list | tuple) else as_array(value, name)
        copies[name] = value if array is None else plain_numpy(array).copy()
    return copies


def find_symbol(entry: KernelEntry, name: str) -> tuple[PtxVariable, CType | None]:
    """The variable of this name, with its C type if that is known."""
    variables = [v for v in entry.program.module.variables.values() if v.space in ("global", "const")]
    known = {demangle(v.name): v for v in variables if not v.name.startswith(("$", "__"))}
    variable = known.get(name) or next((v for v in variables if v.name == name), None)
    if variable is None:
        reason = "the source has no __constant__ or __device__ variable of that name"
        raise ArgumentError("find", f"the symbol {name!r}", reason, suggest(name, known))
    return variable, entry.cuda.variables[variable.name].type if entry.cuda else None


def simulated_bytes(
    entry: KernelEntry, variable: PtxVariable, symbols: Mapping[str, bytes], target: Target
) -> np.ndarray:
    """A variable's contents at the start of a launch with these symbols."""
    program = entry.program
    nothing = [ParameterValue(param.name) for param in program.kernel.params]
    launch = PtxLaunch((1, 1, 1), (1, 1, 1), nothing, target, symbols=symbols)
    names = set(program.module.variables)
    space = AddressSpace(program.module, [program.kernel], names, program.lines, program.plan, launch)
    return space.variables[variable.name].data


def symbol_bytes(entry: KernelEntry, symbols: Mapping[str, Any]) -> dict[str, bytes]:
    """The first bytes of each variable, by its name in the PTX."""
    found = {}
    for name, value in symbols.items():
        variable, c_type = find_symbol(entry, name)
        data = _typed(name, value, c_type).tobytes()
        if len(data) > variable.size:
            reason = f"it has {variable.size:,} bytes, and the value has {len(data):,}"
            raise ArgumentError("set", f"the symbol {name!r}", reason, "pass less, or declare it larger")
        found[variable.name] = data
    return found


def _typed(name: str, value: Any, c_type: CType | None) -> np.ndarray:
    """A symbol's value as an array. Numbers and lists take the variable's type, and arrays must have it."""

    def refusal(fix: str) -> ArgumentError:
        reason = (f"it is a {c_type.text}, and " if c_type else "") + f"the value is {describe(value)}"
        return ArgumentError("set", f"the symbol {name!r}", reason, fix)

    holds_addresses = c_type is not None and "*" in c_type.text.rpartition(">")[2]
    dtypes = ("uint64", "int64") if holds_addresses else element_dtypes(c_type) if c_type else ()
    if c_type and c_type.text.startswith("const ") and not holds_addresses:
        raise refusal("remove the `const`, which lets the compiler build the first value into the code")
    if dtypes and not isinstance(value, np.ndarray | np.void):
        convert = scalar_converter(name, ScalarParam(name, dtypes[0], declared=dtypes[0]))
        numbers = np.array(value, object)
        try:
            value = np.array([convert(number) for number in numbers.flat]).reshape(numbers.shape)
        except ArgumentError:
            raise refusal(f"pass numbers that fit {dtypes[0]}, or equally long lists of them") from None
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.hasobject:
        raise refusal("pass a NumPy array, whose dtype says how the values are stored")
    lacks_fields = not dtypes and not is_struct(value) and value.dtype != np.uint8  # bytes suit any struct
    if c_type and (lacks_fields or (is_struct(value) and value.itemsize != c_type.size)):
        raise refusal(f"pass an array {STRUCT_ADVICE}; one element has {c_type.size} bytes")
    if dtypes and not is_struct(value) and dtype_name(value) not in dtypes:
        by_parameter = "pass the array to the kernel as a parameter, since a pointer holds only an address"
        raise refusal(by_parameter if holds_addresses else f"convert it to {dtypes[0]}")
    if (
        c_type
        and c_type.lanes == 1
        and value.ndim == len(c_type.shape)
        and value.shape[1:] != c_type.shape[1:]
    ):
        raise refusal("pad its rows to the declared length, or flatten it to fill the start")
    return np.asarray(value)
