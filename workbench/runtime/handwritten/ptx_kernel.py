"""What kernels that are simulated as PTX share: a call as launches, and a checked run of a launch."""

import sys
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from workbench import cost_model, sim
from workbench.advice import CudaAdviser
from workbench.frontend import Spec
from workbench.ptx.data_flow import pointed_to, pointer_key, pointer_origins
from workbench.ptx.syntax import MemoryOperand
from workbench.runtime.kernel import Kernel
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import address, device_of, is_plain, numpy_dtype
from workbench.runtime.launcher.signature import ArrayParam
from workbench.runtime.launcher.structs import packed_bytes
from workbench.runtime.verify.aliasing import host_arrays
from workbench.shared_layouts import TensorMap
from workbench.sim.block_samples import picked_blocks
from workbench.sim.ptx import GlobalArray, ParameterValue, PtxLaunch, PtxProgram, tensor_map_value
from workbench.sim.ptx.profiler import trace_ptx
from workbench.sim.running import captured
from workbench.sim.sanitizer.allocation import element_at
from workbench.sim.sanitizer.report import CHECKS
from workbench.wording import counted

_ALLOCATION_ALIGNMENT = 256
_PTX_CHECKS = tuple([check for check in CHECKS if check != "index overflow"])


class PtxKernel(Kernel):
    """A kernel whose text a user wrote or edited. The simulator runs its PTX."""

    @abstractmethod
    def ptx_launches(self, call: Arguments) -> Iterator[tuple[PtxProgram, PtxLaunch]]:
        """The launches of a call, in order. An array that a spec stands for has no `data`."""

    def _profile(
        self, call: Arguments, compiled: bool, measured_ms: float | None = None
    ) -> cost_model.Profile:
        """CUDA needs the compiler anyway, so even a prediction has its count of registers."""
        launches = list(self.ptx_launches(call))
        codes = [program.lines.cuda.machine_code() for program, _ in launches if program.lines.cuda]
        adviser = CudaAdviser(keeps_launch=not call.signature.follows_c)  # an edit keeps the generated launch
        return cost_model.profile_ptx(
            launches, codes, source=self.source, measured_ms=measured_ms, adviser=adviser
        )

    def _trace(self, call: Arguments, **options: Any) -> sim.Trace:
        return trace_ptx(list(self.ptx_launches(call)), **options)

    def _report(self, launches: Sequence[PtxLaunch], notes: Sequence[str]) -> sim.Report:
        blocks = sum(launch.blocks for launch in launches)
        threads = sum(launch.blocks * launch.threads for launch in launches)
        notes = tuple(dict.fromkeys(notes))
        return sim.Report(self.target.name, len(launches), blocks, threads, _PTX_CHECKS, notes=notes)


def print_output(text: str) -> None:
    """Show what a kernel prints. `sys.stdout` is looked up now, since notebooks and tests replace it."""
    kept = captured.get()
    sys.stdout.write(text) if kept is None else kept.append(text)


def global_arrays(call: Arguments) -> dict[str, GlobalArray]:
    """A call's arrays for the simulator. One that is on a GPU keeps the alignment that it has there."""
    data, arrays = host_arrays(call.inputs, call.signature.follows_c), {}
    for param, given in zip(call.signature.params, call.given):
        if isinstance(given, Spec):
            start, dtype = given.offset * given.dtype.itemsize, numpy_dtype(param.dtype)
            arrays[param.name] = GlobalArray(
                param.name, dtype, given.shape, None, start % _ALLOCATION_ALIGNMENT
            )
        elif param.name in data:
            array, values = call.values[param.name], data[param.name]
            start = address(array) if device_of(array) is not None and is_plain(array) else 0
            arrays[param.name] = GlobalArray(
                param.name,
                values.dtype,
                values.shape,
                values,
                start % _ALLOCATION_ALIGNMENT,
                padding=param.padding if isinstance(param, ArrayParam) else b"",
            )
    return arrays


def parameter_values(
    names: Sequence[str], arrays: Mapping[str, GlobalArray], scalars: Mapping[str, Any]
) -> list[ParameterValue]:
    return [
        ParameterValue(name, pointers={0: arrays[name]})
        if name in arrays
        else ParameterValue(name, scalars[name].tobytes())
        for name in names
    ]


def argument_values(call: Arguments) -> list[ParameterValue]:
    """A value for each parameter in C. A struct that the call took apart is packed again."""
    arrays, packings = global_arrays(call), call.signature.packings
    if not packings:
        return parameter_values(call.signature.declared_names, arrays, call.values)
    scalars = {name: value for name, value in call.values.items() if name not in arrays}
    return [
        _tensor_map(arrays[packing.name], *packing.boxes)
        if packing.boxes
        else ParameterValue(
            packing.name,
            packed_bytes(packing, scalars),
            {offset: arrays[name] for name, offset in packing.offsets if name in arrays},
        )
        for packing in packings
    ]


def _tensor_map(array: GlobalArray, box: tuple[int, ...], swizzle: int) -> ParameterValue:
    return tensor_map_value(
        array.name, TensorMap.of_array(array.dtype.name, array.shape, box, swizzle), array
    )


def sampled_blocks(program: PtxProgram, launch: PtxLaunch) -> np.ndarray | None:
    """Some blocks to stand for all. None if that would be all, or if blocks may share in one result."""
    instructions = [one for decoded in program.functions.values() for one in decoded.function.instructions]
    for one in instructions:
        is_strong = one.name in ("atom", "red") or not {"volatile", "relaxed", "acquire"}.isdisjoint(
            one.modifiers
        )
        if is_strong and not any(modifier.startswith("shared") for modifier in one.modifiers):
            return None
    blocks = picked_blocks(launch, len(instructions))
    return blocks if len(blocks) < launch.blocks else None


def never_written(
    launches: Sequence[tuple[PtxProgram, PtxLaunch]], name: str, missing: np.ndarray, remark: str = ""
) -> sim.Fault:
    """The fault for the `missing` elements of an array, on the line of a store to it if there is one."""
    element = element_at(missing.shape, int(missing.argmax()))
    count = counted(int(np.count_nonzero(missing)), "element")
    reason = (
        f"{name}{list(element)} is never written: no thread writes {count} of its {missing.size:,}{remark}"
    )
    stores = ((program, site) for program, launch in launches for site in _store_sites(program, launch, name))
    program, site = next(stores, (launches[0][0], None))
    return program.source.fault("never written", reason, site, buffer=name, element=element)


def _store_sites(program: PtxProgram, launch: PtxLaunch, name: str) -> Iterator[int]:
    decoded = program.functions[program.kernel.name]
    pairs = zip(program.kernel.params, launch.arguments)
    keys = {
        pointer_key(param.name, offset)
        for param, value in pairs
        for offset, array in value.pointers.items()
        if array.name == name
    }
    origins = pointer_origins(program.kernel, decoded.flow)
    for instruction, step in decoded.steps.items():
        if instruction.name in ("st", "atom", "red") or not {"store", "bulk_group"}.isdisjoint(
            instruction.modifiers
        ):
            places = (operand for operand in instruction.operands if isinstance(operand, MemoryOperand))
            if any(keys & pointed_to(place, origins) for place in places):
                yield step.site
