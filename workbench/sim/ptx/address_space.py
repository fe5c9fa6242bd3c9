"""The addresses of a launch's arrays and variables.

Each gets a slot of its own, far from all others, so an address shows which it belongs to even when it is out
of bounds. Shared variables have the slots that fit in 32 bits. So an address means the same in every state
space, and `cvta` changes nothing.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from math import gcd, prod

import numpy as np
from numpy.lib.array_utils import byte_bounds

from workbench.errors import KernelError
from workbench.ptx import PtxFunction, PtxModule, PtxVariable
from workbench.ptx.data_flow import names_in, pointer_key
from workbench.ptx.syntax import Identifier, Immediate, size_of
from workbench.shared_layouts import CHUNK
from workbench.sim.lanes import Value
from workbench.sim.ptx.launch import GlobalArray, PtxLaunch
from workbench.sim.ptx.source_lines import SourceLines
from workbench.sim.ptx.values import UNSIGNED, immediate
from workbench.sim.sanitizer.allocation import Allocation

SLOT_BITS, SHARED_SLOT_BITS = 40, 24
_MOST_SHARED_VARIABLES = 2 ** (31 - SHARED_SLOT_BITS) - 1
_SHARED_ALIGNMENT = 1024  # the most that anything needs
_CODE = 2**32  # the address of the first function
_WIDEST_CELL = 8
# Where cooperative groups keep the barriers of tiles that span several warps, from sm_80 on.
_RESERVED, _RESERVED_BYTES = "%reserved_smem_offset_1", 288
# In a cooperative launch, these hold the two halves of the address of the counter behind `grid.sync()`.
GRID_WORKSPACE, _GRID_WORKSPACE_BYTES = ("%envreg1", "%envreg2"), 8


@dataclass
class MemoryPlan:
    """What a kernel is expected to do with each variable and pointer, as `pointer_origins` names them."""

    narrowest: dict[str, int] = field(default_factory=dict)  # access, in bytes
    written: set[str] = field(default_factory=set)

    def expect(self, key: str, size: int, writes: bool) -> None:
        self.narrowest[key] = min(self.narrowest.get(key, size), size)
        if writes:
            self.written.add(key)


class PlanChanged(Exception):
    """An access did not fit the memory plan. The plan has been corrected, and the run must start again."""


@dataclass(eq=False)
class MemoryRegion:
    """A variable, or the memory of one or more overlapping arrays."""

    buffer: Allocation
    start: int
    keys: list[str]  # in the memory plan
    is_written: bool
    data: Value = None  # its bytes, if all blocks share them and they are known
    is_dynamic: bool = False  # whether it is the dynamic shared memory
    is_reserved: bool = False  # whether it is CUDA's own shared memory, whose use is not checked

    @property
    def reach(self) -> int:
        """An offset from 0 up to this is surely in the region's own slot."""
        return 2 ** ((SHARED_SLOT_BITS if self.start < 2**32 else SLOT_BITS) - 2)


def slot_of(address: Value) -> Value:
    """The slot of an address, or of each in an array. Those that fit in 32 bits are negative."""
    wide = address >> SLOT_BITS
    return (wide > 0) * wide - (wide == 0) * (address >> SHARED_SLOT_BITS)


class AddressSpace:
    """The regions of one launch. Those that the plan expects it to write hold copies of the caller's data."""

    def __init__(
        self,
        module: PtxModule,
        functions: list[PtxFunction],
        used: set[str],
        lines: SourceLines,
        plan: MemoryPlan,
        launch: PtxLaunch,
    ) -> None:
        """`functions` begins with the kernel. Only the variables whose names are in `used` get addresses."""
        self.lines, self.plan = lines, plan
        self.regions: dict[int, MemoryRegion] = {}
        self.shared_count = self.shared_end = 0
        # Tiles that are swizzled or copied in bulk depend on where ptxas puts shared variables: in order,
        # each at its declared alignment. In other kernels each gets the benefit of the doubt.
        self.packs_shared = any(
            one.name == "wgmma" or "tensor" in one.modifiers
            for each in functions
            for one in each.instructions
        )
        self.addresses = {name: _CODE + 16 * number for number, name in enumerate(module.functions)}
        self.functions = {address: name for name, address in self.addresses.items()}
        self.arrays: dict[GlobalArray, tuple[MemoryRegion, int]] = {}  # with the offset in the region
        self.variables: dict[str, MemoryRegion] = {}
        self.locals: dict[tuple[str, int], MemoryRegion] = {}
        declared = [
            *module.variables.values(),
            *(v for function in functions for v in function.variables.values()),
        ]
        variables = [v for v in declared if v.name in used and v.space not in ("local", "param")]
        self._add_variables(variables, launch)
        if _RESERVED in used:
            region = self._add("memory of cooperative groups", "shared", [_RESERVED], _RESERVED_BYTES)
            region.is_reserved, self.addresses[_RESERVED] = True, region.start
        self.grid_workspace = 0
        if used.issuperset(GRID_WORKSPACE):
            plan.expect(GRID_WORKSPACE[0], 4, writes=True)
            region = self._add("barrier of the grid", "global", [GRID_WORKSPACE[0]], _GRID_WORKSPACE_BYTES)
            region.data, self.grid_workspace = np.zeros(_GRID_WORKSPACE_BYTES, np.uint8), region.start
        self._add_arguments(functions[0], launch)

    def local(self, function: PtxFunction, variable: PtxVariable, depth: int) -> int:
        """The address of a function's local variable or call parameter, when `depth` calls are open."""
        if (variable.name, depth) not in self.locals:
            is_depot = variable.name.startswith("__local_depot")
            name = self.lines.local_arrays(function) if is_depot else variable.name.partition("#")[0]
            is_short = variable.space == "local" and _has_short_address(function, variable)
            region = self._add(
                name, "local", [variable.name], variable.size, align=variable.align, is_short=is_short
            )
            self.locals[variable.name, depth] = region
        return self.locals[variable.name, depth].start

    def replan(self, region: MemoryRegion, size: int, writes: bool) -> PlanChanged:
        for key in region.keys:
            self.plan.expect(key, size, writes)
        return PlanChanged()

    def _add(
        self,
        name: str,
        scope: str,
        keys: list[str],
        size: int,
        element: int | None = None,
        shape: tuple[int, ...] | None = None,
        align: int = _WIDEST_CELL,
        misalignment: int = 0,
        is_short: bool = False,
    ) -> MemoryRegion:
        """Give a region of `size` bytes the next slot. Its cells are as wide as its accesses allow.

        `is_short` says that its address must fit in 32 bits, as that of every shared variable must.
        """
        narrowest = min(
            (self.plan.narrowest[key] for key in keys if key in self.plan.narrowest), default=align
        )
        if scope == "shared" or is_short:
            self.shared_end += -self.shared_end % (align if self.packs_shared else _SHARED_ALIGNMENT)
            misalignment = self.shared_end % _SHARED_ALIGNMENT
        cell = gcd(narrowest, size, misalignment, _WIDEST_CELL)
        if not element or size % element:
            element = cell
        if shape is None or prod(shape) * element != size:
            shape = (size // element,)
        if scope == "shared" or is_short:
            self.shared_count += 1
            if self.shared_count > _MOST_SHARED_VARIABLES:
                reason = f"it has more than {_MOST_SHARED_VARIABLES} shared variables"
                raise KernelError("simulate", "the kernel", reason, "gather them in arrays or in a struct")
            start = ((2 * self.shared_count + 1) << SHARED_SLOT_BITS - 1) + self.shared_end
            self.shared_end += size
        else:
            start = ((2 * len(self.regions) + 3) << SLOT_BITS - 1) + misalignment
        buffer = Allocation(name, scope, UNSIGNED[cell], shape, element_bytes=element, address=misalignment)
        is_written = scope in ("shared", "local") or (
            scope == "global" and not self.plan.written.isdisjoint(keys)
        )
        self.regions[slot_of(start)] = region = MemoryRegion(buffer, start, keys, is_written)
        return region

    def _add_variables(self, variables: list[PtxVariable], launch: PtxLaunch) -> None:
        for variable in (variable for variable in variables if variable.count is not None):
            name, element, shape = self.lines.variable(variable.name)
            if variable.type != "b8" and not element:
                element, shape = size_of(variable.type), () if variable.count == 1 else None
            scope = "constant" if variable.space == "const" else variable.space
            region = self._add(name, scope, [variable.name], variable.size, element, shape, variable.align)
            self.variables[variable.name] = region
        if dynamic := [v.name for v in variables if v.count is None and v.space == "shared"]:  # all are one
            name, element, _ = self.lines.variable(dynamic[0])
            align = max(CHUNK, *(variable.align for variable in variables if variable.name in dynamic))
            region = self._add(
                name, "shared", dynamic, launch.shared, element if len(dynamic) == 1 else None, align=align
            )
            region.is_dynamic = True
            self.variables |= dict.fromkeys(dynamic, region)
        self.addresses |= {name: region.start for name, region in self.variables.items()}
        for variable in variables:
            if variable.space != "shared" and variable.name in self.variables:
                data = bytearray(self._initial_bytes(variable))
                given = launch.symbols.get(variable.name, b"")[: variable.size]
                data[: len(given)] = given
                self.variables[variable.name].data = np.frombuffer(data, np.uint8)

    def _initial_bytes(self, variable: PtxVariable) -> bytes:
        size = size_of(variable.type)
        dtype = np.dtype(f"f{size}") if variable.type in ("f32", "f64") else UNSIGNED[min(size, 8)]

        def encoded(value: Immediate | Identifier | tuple[Identifier, int]) -> bytes:
            if isinstance(value, Immediate):
                is_byte = size == 1  # by far the most common, in long tables
                return bytes([value.value % 256]) if is_byte else immediate(value.value, dtype).tobytes()
            symbol, byte = (value, 0) if isinstance(value, Identifier) else value
            return (self.addresses[symbol.name] + symbol.offset).to_bytes(8, "little")[byte : byte + size]

        return b"".join(map(encoded, variable.initial)).ljust(variable.size, b"\0")

    def _add_arguments(self, kernel: PtxFunction, launch: PtxLaunch) -> None:
        keys = defaultdict(list)
        for param, value in zip(kernel.params, launch.arguments, strict=True):
            for offset, array in value.pointers.items():
                keys[array].append(pointer_key(param.name, offset))
        for arrays in _overlapping(launch.arrays):
            self._add_arrays(arrays, [key for array in arrays for key in keys[array]])
        for param, value in zip(kernel.params, launch.arguments):
            data = bytearray(value.data.ljust(param.size, b"\0")[: param.size])
            for offset, array in value.pointers.items():
                region, inner = self.arrays[array]
                data[offset : offset + 8] = (region.start + inner).to_bytes(8, "little")
            is_short = _has_short_address(kernel, param)
            region = self._add(
                value.name, "param", [param.name], param.size, align=param.align, is_short=is_short
            )
            region.data, self.addresses[param.name] = np.frombuffer(data, np.uint8), region.start

    def _add_arrays(self, arrays: dict[GlobalArray, int], keys: list[str]) -> None:
        """Make one region of arrays that overlap, each at its offset. It is named after the first."""
        first, size = next(iter(arrays)), max(offset + array.size for array, offset in arrays.items())
        item = first.dtype.itemsize
        region = self._add(first.name, "global", keys, size, item, first.shape, item, first.misalignment)
        region.buffer = replace(region.buffer, padding=first.padding)
        if first.data is not None and len(arrays) == 1:
            region.data = _bytes_of(first).copy() if region.is_written else _bytes_of(first)
        elif first.data is not None:
            region.data = np.empty(size, np.uint8)
            for array, offset in arrays.items():
                region.data[offset : offset + array.size] = _bytes_of(array)
        self.arrays |= {array: (region, offset) for array, offset in arrays.items()}


def _has_short_address(function: PtxFunction, variable: PtxVariable) -> bool:
    """Whether the function keeps a variable's address in 32 bits, as Triton's PTX does."""
    moves = (one for one in function.instructions if one.opcode in ("mov.b32", "mov.u32"))
    return any(variable.name in names_in(move.operands) for move in moves)


def _bytes_of(array: GlobalArray) -> Value:
    return array.data.reshape(-1).view(np.uint8)


def _overlapping(arrays: list[GlobalArray]) -> list[dict[GlobalArray, int]]:
    """The arrays in sets that share memory, each array with its offset from the set's lowest address."""
    bounds = {array: byte_bounds(array.data) for array in arrays if array.data is not None and array.size}
    sets: list[dict[GlobalArray, int]] = [{array: 0} for array in arrays if array not in bounds]
    start = end = 0
    for array in sorted(bounds, key=lambda array: bounds[array][0]):
        if bounds[array][0] >= end:
            start = bounds[array][0]
            sets.append({})
        sets[-1][array], end = bounds[array][0] - start, max(end, bounds[array][1])
    return sets
