"""A built schedule: something to run, read, check, profile and export."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import cuda
from workbench.display import Displayed
from workbench.errors import ArgumentError, SetupError
from workbench.frontend.graph import Graph
from workbench.ir import Function
from workbench.passes import PIPELINE, Step
from workbench.runtime import launch, profiling, simulation
from workbench.runtime.arguments import refuse_gradients
from workbench.runtime.devices import compile_for, device_target, resolve_target
from workbench.runtime.dynamo import is_compiling
from workbench.runtime.export import export
from workbench.runtime.history import History
from workbench.runtime.launcher import Allocate
from workbench.runtime.libraries import library_for
from workbench.runtime.shortcuts import Shortcuts
from workbench.runtime.signature import Call, bind, in_order, placeholders, within_memory
from workbench.runtime.timing import Timing, time_call
from workbench.runtime.variants import Pass, Variants, misaligned_in, with_misaligned
from workbench.runtime.verify import checking
from workbench.schedule import Plan, skeletons
from workbench.targets import Target

if TYPE_CHECKING:
    from workbench import cost_model, sim


class Kernel(Displayed):
    """A schedule, lowered for one target. It is compiled when it first runs on a GPU.

    Call it as you would the program, on NumPy, CuPy or PyTorch arrays.
    """

    def __init__(
        self,
        schedule: Plan,
        target: Target | str | None = None,
        passes: Sequence[Pass] = PIPELINE,
        index_bits: int | None = None,
    ) -> None:
        if index_bits not in (None, 32, 64):
            reason = f"index_bits is {index_bits!r}"
            raise ArgumentError(
                "build", schedule.graph.name, reason, "pass 32 or 64, or None to let the sizes decide"
            )
        if not isinstance(passes, Iterable):
            reason, fix = f"passes is {passes!r}", "pass a sequence of functions, such as wb.PIPELINE"
            raise ArgumentError("build", schedule.graph.name, reason, fix)
        self.schedule: Any = schedule
        self.graph: Graph = schedule.graph
        self.target, self.index_bits = resolve_target(target), index_bits
        launches = skeletons(schedule, self.target)
        if index_bits:
            launches = tuple([replace(skeleton, index_bits=index_bits) for skeleton in launches])
        self._lower(launches, passes)

    def _lower(self, launches: Sequence[Function], passes: Sequence[Pass]) -> None:
        self.variants = Variants(self.graph, launches, passes)
        self._shortcuts = Shortcuts()
        self._on_other_gpus: dict[Target, Kernel] = {}
        self._variant_kernels: dict[Hashable, Kernel] = {}
        vars(self).pop("passes", None)

    def __repr__(self) -> str:
        count, device = len(self.functions), self.target.name
        where = f"a simulated {device}" if self.target.simulated else f"the {device}"
        return f"<Kernel {self.graph.name}: {count} launch{'es' * (count != 1)} for {where}>"

    def on(self, target: Target | str | None) -> Kernel:
        """The same schedule, built for another target."""
        resolved = resolve_target(target)
        if resolved == self.target:
            return self
        return Kernel(self.schedule, resolved, self.variants.passes, self.index_bits).assuming(
            self.misaligned
        )

    @property
    def misaligned(self) -> frozenset[str]:
        """The arrays that it never accesses widely, as they may start off a 16-byte boundary."""
        return frozenset[str]().union(*(skeleton.misaligned for skeleton in self.variants.skeletons))

    def variant_for(self, /, *args: Any, **named: Any) -> Kernel:
        """The variant that these arguments run, as a kernel whose source, passes and profile are its own.

        That is this kernel, unless an array is misaligned or a symbolic size needs 64-bit indices.
        """
        call = self._described(args, named)
        misaligned = misaligned_in(call)
        chosen = self.variants.select_by_name(call.sizes, misaligned).functions
        widened = [
            n for n, (a, b) in enumerate(zip(self.functions, chosen)) if b.index_bits == 64 != a.index_bits
        ]
        return self.assuming(misaligned, tuple(widened))

    def assuming(self, misaligned: frozenset[str], widened: tuple[int, ...] = ()) -> Kernel:
        """The variant for these misaligned arrays, with 64-bit indices in the launches of these numbers."""
        launches = [
            with_misaligned(replace(skeleton, index_bits=64) if n in widened else skeleton, misaligned)
            for n, skeleton in enumerate(self.variants.skeletons)
        ]
        if tuple(launches) == self.variants.skeletons:
            return self
        if (misaligned, widened) not in self._variant_kernels:
            variant = copy(self)
            variant._lower(launches, self.variants.passes)
            self._variant_kernels[misaligned, widened] = variant
        return self._variant_kernels[misaligned, widened]

    @property
    def functions(self) -> tuple[Function, ...]:
        """The final IR of each launch."""
        return self.variants.aligned.functions

    @property
    def launches(self) -> tuple[tuple[Step, ...], ...]:
        """For each launch, its IR after each pass."""
        return self.variants.steps

    @cached_property
    def passes(self) -> History:
        """The program after each pass, with what the pass decided. Index it by position or by name."""
        return History(self.launches)

    @property
    def rendered(self) -> cuda.Source:
        return self.variants.aligned.source

    @property
    def source(self) -> str:
        """The CUDA C++. It is for aligned arrays, unless this kernel came from `variant_for`."""
        return self.rendered.text

    def compile(self) -> cuda.Compiled:
        """Compile with NVRTC, which needs no GPU. Results are cached by their source."""
        return compile_for(self.source, self.target)

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if "torch._dynamo" in sys.modules and is_compiling():
            from workbench.runtime.graph_break import call_eagerly

            return call_eagerly(self, args, out, named)
        if named or len(args) != len(self.graph.params):
            args = tuple(in_order(self.graph, args, named))
        result = self._shortcuts.latest(args, out)
        if result is None:
            result = self._shortcuts.search(args, out)
        return self.run(bind(self.graph, args, out=out), self._shortcuts) if result is None else result

    def run(self, call: Call, shortcuts: Shortcuts) -> Any:
        """Run a checked call, and teach `shortcuts` to repeat it."""
        refuse_gradients(call)
        if self.target.simulated:
            return simulation.run(self.variants, call)
        result, placed = launch.run(self._for_gpu_of(call).variants, call)
        shortcuts.learn(placed)
        return result

    def _for_gpu_of(self, call: Call) -> Kernel:
        """If the arrays are on another model of GPU, the schedule is built again within that one's limits."""
        gpu = device_target(library_for(call.model).device)
        if (gpu.name, gpu.capability) == (self.target.name, self.target.capability):
            return self
        if gpu not in self._on_other_gpus:
            self._on_other_gpus[gpu] = self.on(gpu)
        return self._on_other_gpus[gpu]

    def simulate(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Run on the simulator with every check on, whatever the target."""
        call = bind(self.graph, args, named, out)
        refuse_gradients(call)
        return simulation.run(self.variants, call, every_check=True)

    def check(self, /, *args: Any, against: Callable[..., Any] | None = None, **named: Any) -> sim.Report:
        """Simulate with every check on, and compare with the reference or with your own NumPy function.

        It returns a report, or raises a wb.Error. Specs are filled with several kinds of test input.
        """
        if against is not None and not callable(against):
            reason, fix = "`against` is not a function", "pass one that takes the arguments as NumPy arrays"
            raise ArgumentError("check", self.graph.name, reason, fix)
        with within_memory(self.graph):
            call = self._described(args or self._stand_ins(named), named)
            return checking.check(self.assuming(misaligned_in(call)).variants, call, against)

    def predict(self, /, *args: Any, **named: Any) -> cost_model.Profile:
        """The simulator's counters and predicted time. It needs neither a GPU nor the compiler."""
        return profiling.profile(self, self._described(args, named), compiled=False)

    def profile(self, /, *args: Any, **named: Any) -> cost_model.Profile:
        """Counters from the simulator, with the time measured if the target is a real GPU, else predicted."""
        call = self._described(args, named)
        if self.target.simulated:
            return profiling.profile(self, call, compiled=True)
        kernel = self._for_gpu_of(call)
        return profiling.profile(
            kernel, call, True, time_call(launch.Prepared(kernel.variants, call)).time_ms
        )

    def trace(self, /, *args: Any, **options: Any) -> sim.Trace:
        """The memory accesses of one block, in order. The options are those of `sim.trace`."""
        return simulation.trace(self.variants, self._described(args, {}), **options)

    def prepare(self, /, *args: Any, out: Any = None, allocate: Allocate | None = None) -> launch.Prepared:
        """A function of no arguments that only launches: it checks nothing, and never waits for the GPU."""
        if self.target.simulated:
            reason = f"it was built for a simulated {self.target.name}"
            fix = 'build it with target="cuda", or use kernel.profile for a prediction'
            raise SetupError("launch", f"{self.graph.name} on a GPU", reason, fix)
        call = self._described(args, {}, out)
        return launch.Prepared(self._for_gpu_of(call).variants, call, allocate)

    def time(self, /, *args: Any, **options: Any) -> Timing:
        """Measure on the GPU. The options are those of `time_call`."""
        return time_call(self.prepare(*args), **options)

    def export(self, folder: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Write a `.cu` file and a Python launcher that needs CuPy alone, and return their paths."""
        return export(self.variants, self.target, Path(folder))

    def _stand_ins(self, named: dict[str, Any]) -> list[Any]:
        """The arguments of a check that is given none. A factor of 1 would hide its own loss."""
        defaults = dict(self.graph.defaults)
        return [
            1.5 if each is True and param.dtype.is_float and param.name not in defaults else each
            for param, each in zip(self.graph.params, () if named else placeholders(self.graph))
        ]

    def _described(self, args: Sequence[Any], named: dict[str, Any], out: Any = None) -> Call:
        """A call that may hold specs. With no arguments, those of the build stand in, and scalars are 1."""
        return bind(
            self.graph, args if args or named else placeholders(self.graph), named, out, needs_data=False
        )
