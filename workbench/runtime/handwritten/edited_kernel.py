"""`kernel.with_source`: a generated kernel's launches and reference, with a user's edit of its CUDA."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from workbench import cuda, sim
from workbench.cuda.handwritten import CParameter, read_source
from workbench.errors import ArgumentError, KernelError
from workbench.runtime.binding import in_stored_order
from workbench.runtime.descriptions import launches_of
from workbench.runtime.handwritten.entries import EntrySource, KernelEntry
from workbench.runtime.handwritten.limits import as_extents, check_launch
from workbench.runtime.handwritten.ptx_kernel import (
    PtxKernel,
    global_arrays,
    never_written,
    parameter_values,
    print_output,
    sampled_blocks,
)
from workbench.runtime.in_place_calls import Pair, updated_in_place
from workbench.runtime.kernel import Kernel
from workbench.runtime.launcher.arguments import Arguments, index_error
from workbench.runtime.launcher.arrays import Array, numpy_dtype, plain_numpy
from workbench.runtime.launcher.exported import ExportedKernel
from workbench.runtime.launcher.launches import LaunchConfig, LaunchSequence, in_running_order, never_empty
from workbench.runtime.launcher.signature import Sizes, extents_at, symbols_in
from workbench.runtime.variants import Variants
from workbench.runtime.verify.oracles import READ_PASSES, Against, Oracle, SimulatedRun
from workbench.shared_layouts import TensorMap
from workbench.sim import ptx
from workbench.sim.sanitizer.allocation import uninitialized
from workbench.targets import WIDEST_ACCESS, Target

_FLAG = "the fault flag"  # no parameter has such a name
_COMPARE = "compare your text with the generated kernel's `source`"


class EditedLaunches:
    """What the launcher needs of an edited kernel. The text is that of one variant, so arrays that are
    misaligned or that overlap are copied, but for those that a scatter updates in place.
    """

    alignment, takes_misaligned = WIDEST_ACCESS, False

    def __init__(self, generated: Variants, code: EntrySource, target: Target) -> None:
        self.generated, self.target, self.workspaces = generated, target, generated.workspaces
        self.in_place, source = generated.updated, generated.aligned.source
        self.checked_tensors, self.entries, configs = source.checked_tensors, list[KernelEntry](), []
        for config in launches_of(generated.aligned.functions, source):
            self.entries.append(entry := replace(code, name=config.entry).entry_for(target))
            if code.text != source.text:
                _require_same_parameters(
                    entry, EntrySource(read_source(source.text), config.entry).entry_for(target)
                )
            configs.append(
                config._replace(entry=entry.mangled_name, is_cooperative=entry.program.is_cooperative)
            )
        self.configs: tuple[LaunchConfig, ...] = tuple(configs)
        self._modules: dict[int, Any] = {}
        self.check_limits(
            dict.fromkeys(symbols_in([n for array in generated.signature.inputs for n in array.shape]), 1)
        )

    def shapes_at(
        self, sizes: Mapping[str, int], in_place: Collection[Pair]
    ) -> Iterator[tuple[KernelEntry, LaunchConfig, Any, Any]]:
        """Each launch of a call that has any threads, with its grid and its block."""
        for config in in_running_order(self.configs, in_place):
            entry = self.entries[self.configs.index(config)]
            grid, block = extents_at(config.grid, sizes), extents_at(config.block, sizes)
            if 0 not in grid + block:
                yield entry, config, as_extents("grid", grid), as_extents("block", block)

    def check_limits(self, sizes: Mapping[str, int]) -> None:
        for entry, config, grid, block in (*self.shapes_at(sizes, ()), *self.shapes_at(sizes, self.in_place)):
            check_launch(entry, grid, block, config.dynamic_shared_bytes, self.target)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Raise unless the edited variant is the one that serves these sizes."""
        needed = self.generated.select(sizes, frozenset()).functions
        if any((f.index_bits or 64) > config.index_bits for f, config in zip(needed, self.configs)):
            reason = "these sizes need 64-bit indices, and the edited text has 32-bit ones"
            fix = "edit the source of kernel.variant_for(*args)"
            raise ArgumentError("call", self.generated.signature.name, reason, fix)
        self.check_limits(sizes)

    def sequence_for(
        self, sizes: Mapping[str, int], arrays: Mapping[str, Array], aliased: frozenset[str]
    ) -> LaunchSequence:
        self.check_sizes(sizes)
        return LaunchSequence(self.configs, self.checked_tensors, self.module_on)

    def module_on(self, device: int) -> Any:
        if device not in self._modules:
            # One module lets the kernels share `__device__` variables.
            self._modules[device] = self.entries[0].load(device, with_others=len(self.entries) > 1)
        return self._modules[device]


def _require_same_parameters(edited: KernelEntry, generated: KernelEntry) -> None:
    """A parameter may get another name or lose a qualifier, but not move or change its type."""
    assert edited.cuda and generated.cuda
    new, old = edited.cuda.parameters, generated.cuda.parameters

    def fits(given: CParameter, wanted: CParameter) -> bool:
        types = [replace(param.type, text="", is_const=False) for param in (given, wanted)]
        return types[0] == types[1] and (given.name == wanted.name or given.name not in dict(old))

    if len(new) != len(old) or not all(map(fits, new, old)):
        texts = [", ".join(f"{c_type.text} {name}" for name, c_type in params) for params in (new, old)]
        reason = f"it takes ({texts[0]}), and the launch passes ({texts[1]})"
        fix = "keep the parameters, or use wb.from_cuda for a kernel with its own"
        raise ArgumentError("use", f"the edit of {edited.name}", reason, fix)


class EditedKernel(PtxKernel):
    """It is called and checked like `generated`, the kernel whose CUDA was edited."""

    variants: EditedLaunches

    def __init__(self, generated: Kernel, text: Any) -> None:
        assert isinstance(generated.variants, Variants)
        self.generated = generated
        self.code = (
            text if isinstance(text, EntrySource) else EntrySource(read_source(text), is_generated=True)
        )
        launches = EditedLaunches(generated.variants, self.code, generated.target)
        super().__init__(generated.signature, launches, generated.target)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.generated, self.code)

    @property
    def source(self) -> str:
        return self.code.text

    @property
    def launch_shapes(self) -> list[tuple[Any, Any]]:
        return self.generated.launch_shapes

    @property
    def fingerprint(self) -> str:
        return self.generated.fingerprint

    def compile(self) -> cuda.Compiled:
        """The figures are those of the launch with the most registers."""
        return max((entry.machine_code() for entry in self.variants.entries), key=lambda code: code.registers)

    def with_source(self, text: Any) -> Self:
        return type(self)(self.generated, self.code.with_text(text))

    def oracle(self, sizes: Sizes, against: Against | None = None) -> Oracle:
        return self.generated.oracle(sizes, against)

    def for_worker(self) -> Self:
        return type(self)(self.generated.for_worker(), self.code)

    def check(self, /, *args: Any, against: Against | None = None, **named: Any) -> sim.Report:
        try:
            return super().check(*args, against=against, **named)
        except KernelError as error:
            if error.fix != READ_PASSES:
                raise
            raise KernelError(error.step, error.culprit, error.reason, _COMPARE) from None

    def ptx_launches(self, call: Arguments) -> Iterator[tuple[ptx.PtxProgram, ptx.PtxLaunch]]:
        """What an earlier launch would have written is unknown, so such arrays have no data."""
        in_place = updated_in_place(call, self.variants.in_place)
        arrays = self._arrays(call, in_place, with_results=False)
        for entry, config, grid, block in self.variants.shapes_at(call.sizes, in_place):
            yield entry.program, self._launch(call, config, grid, block, arrays, {})

    def checked_run(self, call: Arguments, samples: dict[Any, Any] | None = None) -> SimulatedRun:
        return self._run(call, every_check=True, may_sample=samples is not None)

    def _simulate(self, call: Arguments, every_check: bool) -> dict[str, Any]:
        return dict(self._run(call, every_check, may_sample=False).results)

    def _run(self, call: Arguments, every_check: bool, may_sample: bool) -> SimulatedRun:
        in_place = updated_in_place(call, self.variants.in_place)
        arrays = self._arrays(call, in_place, with_results=True)
        shapes = list(self.variants.shapes_at(call.sizes, in_place))
        given = zip(self.signature.params, call.given)
        args = [plain_numpy(call.values[p.name]) if p.name in arrays else x for p, x in given]
        launches, notes, symbols, blocks = [], list[str](), dict[str, bytes](), None
        for entry, config, grid, block in shapes:
            launch = self._launch(call, config, grid, block, arrays, symbols)
            if (
                may_sample
                and len(shapes) == 1
                and not any(result.updated for result in self.signature.results)
            ):
                blocks = sampled_blocks(entry.program, launch)
            run = self._run_launch(entry.program, launch, every_check, blocks, is_quiet=may_sample)
            arrays |= self._changed_arrays(launch, run)
            symbols = symbols | run.symbols
            launches.append((entry.program, launch))
            notes += [*entry.notes, *run.notes]
        sizes = {result.name: result.shape_at(call.sizes) for result in self.signature.results}
        results = {name: _unpadded(arrays[name].data, shape) for name, shape in sizes.items()}
        written = {
            o.name: _unpadded(arrays[o.name].initialized, sizes[o.name]) for o in self.signature.outputs
        }
        if blocks is not None:
            return SimulatedRun(args, results, written=written)
        for name, flags in written.items() if every_check else ():
            if not flags.all():
                raise never_written(launches, name, ~flags)
        return SimulatedRun(args, results, report=self._report([launch for _, launch in launches], notes))

    def _run_launch(
        self, program: ptx.PtxProgram, launch: ptx.PtxLaunch, every_check: bool, blocks: Any, is_quiet: bool
    ) -> ptx.PtxRun:
        """Run one launch. An index that the kernel's own check refuses is a fault, as in generated code."""
        try:
            run = ptx.run(program, launch, every_check, blocks, None if is_quiet else print_output)
        except sim.Fault as fault:
            if (fault.kind, fault.buffer) != ("race", _FLAG):
                raise
            raise self._index_fault(self.variants.checked_tensors) from None  # several tensors had one
        for array in launch.arrays:
            if array.name == _FLAG and (number := int(run.contents(array)[0])):
                raise self._index_fault(self.variants.checked_tensors[number - 1 : number])
        return run

    def _index_fault(self, tensors: Sequence[str]) -> sim.Fault:
        fault = sim.Fault(*index_error(self.name, " or ".join(tensors)).args)
        fault.kind, fault.buffer = "index", tensors[0] if len(tensors) == 1 else None
        return fault

    def _changed_arrays(self, launch: ptx.PtxLaunch, run: ptx.PtxRun) -> dict[str, ptx.GlobalArray]:
        changed, inputs = {}, {param.name for param in self.signature.inputs if not param.updated}
        for array in launch.arrays:
            if (written := run.written(array)) is None or not written.any():
                continue
            if array.name in inputs:
                fix = "write only to the outputs, since the caller's inputs must stay as they are"
                raise KernelError("run", self.name, f"it writes to its input {array.name}", fix)
            initialized = None if array.initialized is None else array.initialized | written
            changed[array.name] = replace(array, data=run.contents(array), initialized=initialized)
        return changed

    def _arrays(self, call: Arguments, in_place: set[Pair], with_results: bool) -> dict[str, ptx.GlobalArray]:
        """The inputs, outputs, workspaces and fault flag, as the launcher would place them on a GPU."""
        self.variants.check_sizes(call.sizes)
        arrays, updated = {}, {result.name for result in self.signature.results}
        stored = in_stored_order(replace(call, signature=self.signature))  # an oracle's has no layouts
        for name, array in global_arrays(stored).items():
            shape, data = never_empty(array.shape), array.data
            if data is not None and (name in updated or not data.size):  # a copy overlaps no other array
                data = data.copy() if data.size else np.zeros(shape, array.dtype)
            misalignment = 0 if array.misalignment % WIDEST_ACCESS else array.misalignment
            arrays[name] = ptx.GlobalArray(name, array.dtype, shape, data, misalignment)
        for param in (*self.signature.outputs, *self.variants.workspaces):
            shape, dtype = never_empty(param.shape_at(call.sizes)), numpy_dtype(param.dtype)
            arrays[param.name] = array = ptx.GlobalArray(param.name, dtype, shape)
            if with_results:
                data = uninitialized(math.prod(shape), dtype).reshape(shape)
                arrays[param.name] = replace(array, data=data, initialized=np.zeros(shape, bool))
        for output, name in in_place if with_results else ():  # a copy, so that a fault changes nothing
            data = np.array(arrays[name].data)
            arrays[output] = replace(arrays[output], data=data, initialized=np.ones(data.shape, bool))
        return arrays | {_FLAG: ptx.GlobalArray(_FLAG, np.dtype(np.int32), (1,), np.zeros(1, np.int32))}

    def _launch(
        self,
        call: Arguments,
        config: LaunchConfig,
        grid: tuple[int, ...],
        block: tuple[int, ...],
        arrays: Mapping[str, ptx.GlobalArray],
        symbols: Mapping[str, bytes],
    ) -> ptx.PtxLaunch:
        sizes = {name: np.int64(size).astype(f"int{config.index_bits}") for name, size in call.sizes.items()}
        values = parameter_values(
            [*config.params, *[_FLAG] * config.takes_fault_flag], arrays, call.values | sizes
        )
        for array, itemsize, shape, box, swizzle, strides, start in config.tensor_maps:
            extents = [max(extent, 1) for extent in extents_at(shape, call.sizes)]
            tensor = TensorMap.of_array(arrays[array].dtype.name, extents, box, swizzle, strides)
            values.append(ptx.tensor_map_value(f"{array}_map", tensor, arrays[array], start * itemsize))
        return ptx.PtxLaunch(grid, block, values, self.target, config.dynamic_shared_bytes, symbols)

    def _built_for(self, target: Target) -> Self:
        """The edit stays, so the other target must have the same launches."""
        other = self.generated.on(target)
        if other.source != self.generated.source:
            reason = f"the generated kernel has other CUDA there than on the {self.target.name}"
            fix = "edit the source of kernel.on(target)"
            raise ArgumentError("build", f"the edit of {self.name} for the {target.name}", reason, fix)
        return type(self)(other, self.code)

    def _exported(self) -> tuple[str, ExportedKernel]:
        launches = self.variants
        _, generated = launches.generated.exported(self.target)
        variants = {(False, False): launches.configs}
        exported = replace(generated, in_place=launches.in_place, variants=variants, suffix=".ptx")
        return launches.entries[0].ptx_for_gpu, exported


def _unpadded(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """An array at its true shape. An empty one was given an element, which a refused index reads."""
    return array if array.shape == tuple(shape) else np.empty(shape, array.dtype)
