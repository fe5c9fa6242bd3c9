"""A kernel that a user wrote in CUDA or PTX, with the launch that they gave it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from workbench import cuda, sim
from workbench.runtime.binding import bind, in_order, within_memory
from workbench.runtime.devices import load_cupy
from workbench.runtime.handwritten.entries import EntrySource, KernelEntry
from workbench.runtime.handwritten.limits import Extents, check_launch
from workbench.runtime.handwritten.parameters import entry_signature
from workbench.runtime.handwritten.precision import narrow_arithmetic
from workbench.runtime.handwritten.ptx_kernel import (
    PtxKernel,
    argument_values,
    never_written,
    print_output,
    sampled_blocks,
)
from workbench.runtime.handwritten.symbols import find_symbol, simulated_bytes, symbol_bytes
from workbench.runtime.launcher.arguments import Arguments, refuse_gradients
from workbench.runtime.launcher.arrays import Array, address, overlap
from workbench.runtime.launcher.exported import ExportedKernel
from workbench.runtime.launcher.launches import LaunchConfig, LaunchSequence, store_symbols
from workbench.runtime.launcher.pointers import read_only_error
from workbench.runtime.launcher.signature import ArrayParam, Sizes
from workbench.runtime.prepared_call import with_random_arrays
from workbench.runtime.verify.in_place import InPlaceOracle
from workbench.runtime.verify.oracles import Against, SimulatedRun, require_function
from workbench.sim import ptx
from workbench.sim.ptx.profiler.array_uses import PointerUses, pointer_uses
from workbench.targets import WIDEST_ACCESS, Target


@dataclass(eq=False)
class SingleLaunch:
    """What the launcher needs of a hand-written kernel. It has one variant, which takes any addresses."""

    entry: KernelEntry
    config: LaunchConfig
    symbols: Mapping[str, bytes]
    modules: dict[int, Any] = field(default_factory=dict)  # for each GPU that has run it
    alignment: int = WIDEST_ACCESS
    takes_misaligned: bool = True
    workspaces: tuple[ArrayParam, ...] = ()
    in_place: frozenset[tuple[str, str]] = frozenset()

    def sequence_for(
        self, sizes: Mapping[str, int], arrays: Mapping[str, Array], aliased: frozenset[str]
    ) -> LaunchSequence:
        return LaunchSequence((self.config,), (), self.module_on)

    def module_on(self, device: int) -> Any:
        if device not in self.modules:
            module = self.entry.load(device)
            store_symbols(module, self.symbols)
            self.modules[device] = module
        return self.modules[device]

    def read_variable(self, name: str, size: int) -> np.ndarray:
        """A variable's bytes on the current GPU, or on another if only others have run the kernel."""
        gpus, data = load_cupy().cuda, np.empty(size, np.uint8)
        current = gpus.runtime.getDevice()
        device = current if current in self.modules else next(iter(self.modules), current)
        with gpus.Device(device):
            pointer = self.module_on(device).get_global_var(name)
            gpus.runtime.deviceSynchronize()
            gpus.runtime.memcpy(address(data), pointer, size, gpus.runtime.memcpyDeviceToHost)
        return data


class HandwrittenKernel(PtxKernel):
    """Call it with the arguments of its C parameters, in order. It writes the arrays in place.

    Its `signature` has pointers. Each call resolves them, so `bind(...).signature` has shapes and dtypes.
    """

    variants: SingleLaunch

    def __init__(
        self,
        code: EntrySource,
        grid: Extents,
        block: Extents,
        shared: int,
        symbols: Mapping[str, Any],
        target: Target,
    ) -> None:
        self.code, self.grid, self.block, self.shared, self.symbols = code, grid, block, shared, symbols
        self.entry = entry = code.entry_for(target)
        check_launch(entry, grid, block, shared, target)
        signature = entry_signature(entry)
        names = tuple([param.name for param in signature.params])
        config = LaunchConfig(
            entry.mangled_name, grid, block, shared, 64, names, False, entry.program.is_cooperative
        )
        super().__init__(signature, SingleLaunch(entry, config, symbol_bytes(entry, symbols)), target)
        # As on a GPU, a `__device__` variable keeps its value from one simulated call to the next.
        self._variables = dict(self.variants.symbols)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.code, self.grid, self.block, self.shared, self.symbols, self.target)

    def __call__(self, /, *args: Any, **named: Any) -> None:
        # In C, `out` is a name like any other.
        return super().__call__(*in_order(self.signature, args, named))

    def simulate(self, /, *args: Any, **named: Any) -> sim.Report:
        """Run on the simulator with every check on, whatever the target. It returns the report."""
        call = bind(self.signature, args, named)
        refuse_gradients(call)
        with within_memory(self.name):
            results, report = self._run_in_place(call, every_check=True)
        call.deliver(results)
        return _without_comparison(report)

    @property
    def source(self) -> str:
        """The user's text: CUDA C++, or PTX."""
        return self.code.text

    @property
    def defines(self) -> dict[str, int | str]:
        """The macros that it was built with: whole numbers, or C as text."""
        return {name: int(x) if re.fullmatch(r"-?[1-9]\d*|0", x) else x for name, x in self.code.defines}

    def __repr__(self) -> str:
        return f"{super().__repr__().removesuffix('>')}, from {self.build_call}>"

    @property
    def build_call(self) -> str:
        """The call of `build` that gives it, without the symbols' values."""
        given = {"shared": self.shared, "defines": self.defines, "name": self.code.name}
        rest = "".join(f", {name}={value!r}" for name, value in given.items() if value)
        return f"build(grid={self.grid}, block={self.block}{rest}{', symbols=...' * bool(self.symbols)})"

    @property
    def launch_shapes(self) -> list[tuple[Any, Any]]:
        return [(self.grid, self.block)]

    @property
    def identity(self) -> str:
        """Text that differs between any two kernels that may behave differently on one target."""
        source = self.code.source
        code = source if isinstance(source, str) else source.digest
        return repr((code, self.code.defines, self.name, self.variants.config, self.variants.symbols))

    def compile(self) -> cuda.Compiled:
        return self.entry.machine_code()

    def with_source(self, text: Any) -> Self:
        """The same launch, defines and symbols, with other text."""
        return type(self)(
            self.code.with_text(text), self.grid, self.block, self.shared, self.symbols, self.target
        )

    def symbol(self, name: str) -> np.ndarray:
        """A copy of a `__device__` or `__constant__` variable, as the calls so far have left it."""
        variable, c_type = find_symbol(self.entry, name)
        if self.target.simulated:
            data = simulated_bytes(self.entry, variable, self._variables, self.target)
        else:
            data = self.variants.read_variable(variable.name, variable.size)
        if c_type is None or c_type.dtype is None:
            return data
        return data.view(c_type.dtype).reshape(c_type.shape + (-1,) * (c_type.lanes > 1))

    def check(
        self,
        /,
        *args: Any,
        against: Against | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        **named: Any,
    ) -> sim.Report:
        """Simulate on copies with every check on. It returns a report, or raises a wb.Error.

        `against` gets copies of the arguments too, and writes what the kernel should. Then every array is
        compared. Specs are filled with random numbers.
        """
        require_function(against, "check", self.name)
        with within_memory(self.name):
            call = with_random_arrays(self._bind_specs(args, named), {}, on_gpu=False)
            oracle = replace(self.oracle({}, against), signature=call.signature, rtol=rtol, atol=atol)
            run = self.checked_run(call)
            assert run.report
            if against is None:
                text = "Its results were not compared: pass a NumPy function as `against`."
                return replace(_without_comparison(run.report), comparison=text)
            expected = oracle.expect(run.args)
            if unwritten := expected.first_unwritten(run):
                remark = f", which {oracle.source} writes"
                raise never_written(list(self.ptx_launches(call)), *unwritten, remark)
            text = expected.require_match(run)
            return replace(run.report, comparison=text, notes=run.report.notes + expected.notes(run))

    def oracle(self, sizes: Sizes, against: Against | None = None) -> InPlaceOracle:
        return InPlaceOracle(self.signature, sizes, against, narrow=narrow_arithmetic(self.entry.program))

    def ptx_launches(self, call: Arguments) -> Iterator[tuple[ptx.PtxProgram, ptx.PtxLaunch]]:
        yield self.entry.program, self._launch(call, self.variants.symbols)

    def pointer_uses(self, call: Arguments) -> PointerUses:
        """The positions in `call.signature.params` of the arrays that it may read, and may write."""
        return pointer_uses(self.entry.program, call.signature.array_places)

    def checked_run(self, call: Arguments, samples: dict[Any, Any] | None = None) -> SimulatedRun:
        program, launch = next(self.ptx_launches(call))
        blocks = None if samples is None else sampled_blocks(program, launch)
        run = ptx.run(program, launch, blocks=blocks, output=print_output if samples is None else None)
        arrays, written = _outcome(call, launch, run)
        args = [
            arrays[p.name].data if p.name in arrays else x for p, x in zip(call.signature.params, call.given)
        ]
        results = {result.name: run.contents(arrays[result.name]) for result in call.signature.results}
        stored = {name: written.get(name, np.zeros(result.shape, bool)) for name, result in results.items()}
        if blocks is not None:
            return SimulatedRun(args, results, written=stored)
        return SimulatedRun(args, results, report=self._report_of(call, launch, run, written), stored=stored)

    def _simulate(self, call: Arguments, every_check: bool) -> dict[str, Any]:
        return self._run_in_place(call, every_check)[0]

    def _run_in_place(self, call: Arguments, every_check: bool) -> tuple[dict[str, Any], sim.Report]:
        """The results to deliver. An array that the kernel did not write stands for itself."""
        launch = self._launch(call, self._variables)
        run = ptx.run(self.entry.program, launch, every_check, output=print_output)
        arrays, stored = _outcome(call, launch, run)
        self._variables |= run.symbols
        results = call.destinations | {name: run.contents(arrays[name]) for name in stored}
        return results, self._report_of(call, launch, run, stored)

    def _report_of(
        self, call: Arguments, launch: ptx.PtxLaunch, run: ptx.PtxRun, written: Iterable[str]
    ) -> sim.Report:
        aliases = _restrict_notes(call, self.entry.cuda.restricted, set(written)) if self.entry.cuda else ()
        return self._report([launch], [*self.entry.notes, *aliases, *run.notes])

    def _launch(self, call: Arguments, symbols: Mapping[str, bytes]) -> ptx.PtxLaunch:
        return ptx.PtxLaunch(self.grid, self.block, argument_values(call), self.target, self.shared, symbols)

    def _built_for(self, target: Target) -> Self:
        return type(self)(self.code, self.grid, self.block, self.shared, self.symbols, target)

    def _exported(self) -> tuple[str, ExportedKernel]:
        """PTX, since the source may need headers, and have host code that NVRTC alone refuses."""
        return self.entry.ptx_for_gpu, ExportedKernel(
            options=(),
            signature=self.signature,
            workspaces=(),
            checked_tensors=(),
            in_place=frozenset(),
            alignment=WIDEST_ACCESS,
            size_limit=np.inf,
            max_grid=self.target.max_grid,
            variants={(False, False): (self.variants.config,)},
            symbols=dict(self.variants.symbols),
            suffix=".ptx",
        )


def _without_comparison(report: sim.Report) -> sim.Report:
    """Only a reference can say which elements a kernel should write."""
    return replace(report, checks=tuple([check for check in report.checks if "never written" not in check]))


def _restrict_notes(call: Arguments, restricted: frozenset[str], written: set[str]) -> Iterator[str]:
    """A note, and no fault, since the kernel may keep to separate parts of the memory that two share."""
    for (name, first), (other, second) in combinations(call.inputs.items(), 2):
        promised = [each for each in (name, other) if each in restricted]
        if promised and {name, other} & written and overlap(first, second, exactly=True):
            yield (
                f"Note: {name} and {other} share memory, but {promised[0]} is __restrict__, so the compiler "
                "may move a read of one past a write of the other. Remove __restrict__, or pass a copy."
            )


def _outcome(
    call: Arguments, launch: ptx.PtxLaunch, run: ptx.PtxRun
) -> tuple[dict[str, ptx.GlobalArray], dict[str, np.ndarray]]:
    """A run's arrays by name, and the written elements of those with any. It raises if one is read-only."""
    arrays = {array.name: array for array in launch.arrays}
    masks = {name: run.written(array) for name, array in arrays.items()}
    stored = {name: mask for name, mask in masks.items() if mask is not None and mask.any()}
    for name in stored.keys() - call.destinations.keys():
        is_alias = any(
            overlap(call.values[name], other, exactly=True) for other in call.destinations.values()
        )
        if not is_alias and name not in {result.name for result in call.signature.results}:
            raise read_only_error(call.signature, name)
    return arrays, stored
