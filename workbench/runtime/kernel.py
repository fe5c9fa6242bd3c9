"""`Kernel`: what users call, check, profile, time and export, wherever its code came from."""

import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from workbench import cost_model, cuda, sim
from workbench.display import Displayed
from workbench.errors import KernelError, SetupError
from workbench.runtime.binding import (
    bind,
    in_order,
    misaligned_in,
    mismatched_inputs,
    placeholders,
    within_memory,
)
from workbench.runtime.devices import compile_for, device_target, load_cupy, resolve_target
from workbench.runtime.in_place_calls import given_as_out, with_spare_arrays
from workbench.runtime.launcher.arguments import Arguments, refuse_gradients
from workbench.runtime.launcher.call_cache import MISS, CallCache
from workbench.runtime.launcher.exported import ExportedKernel
from workbench.runtime.launcher.launches import Allocate, Launchable, run_call
from workbench.runtime.launcher.libraries import library_for
from workbench.runtime.launcher.signature import Signature, Sizes
from workbench.runtime.layout_choice import notes_on_inputs
from workbench.runtime.pass_history import PassHistory
from workbench.runtime.prepared_call import PreparedCall, with_random_arrays
from workbench.runtime.timing import Timing, time_call
from workbench.runtime.verify import checking
from workbench.runtime.verify.oracles import Against, FunctionOracle, Oracle, SimulatedRun, require_function
from workbench.targets import Target
from workbench.wording import counted


def is_compiling() -> bool:
    """Whether this runs under torch.compile, whose tracer can follow neither a launch nor a simulation.

    Ask only once `torch._dynamo` is imported.
    """
    torch = sys.modules["torch"]
    # Dynamo may pass over one frame, as when it holds no tensor, and still trace the functions that it calls.
    hook = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    return torch.compiler.is_dynamo_compiling() or (hook is not None and hook() is not None)


class CachedCalls(ABC):
    """A function of a signature's arguments. A call like an earlier one skips `run`, and only launches."""

    signature: Signature
    _calls: CallCache

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        if "torch._dynamo" in sys.modules and is_compiling():
            from workbench.runtime.graph_break import call_eagerly

            return call_eagerly(self, args, out, named)
        if named or len(args) != len(self.signature.params):
            args = tuple(in_order(self.signature, args, named))
        result = self._calls.latest(args, out)
        if result is MISS and (result := self._calls.search(args, out)) is MISS:
            return self.run(args, out, self._calls)
        return result

    @abstractmethod
    def run(self, args: Sequence[Any], out: Any, calls: CallCache) -> Any:
        """Check the arguments and run. A call on a GPU is cached in `calls`, to be repeated quickly."""


class Kernel(Displayed, CachedCalls):
    """Code for one target. Call it on NumPy, CuPy or PyTorch arrays; it is compiled when a GPU first runs it.

    This class needs only a signature, and variants for the launcher. A subclass says, in the methods at the
    end, how its kind of code is simulated and profiled.
    """

    def __init__(self, signature: Signature, variants: Launchable, target: Target) -> None:
        self.signature, self.name, self.variants, self.target = signature, signature.name, variants, target
        self._calls = CallCache()
        self._on_other_gpus: dict[Target, Self] = {}

    def __repr__(self) -> str:
        where = f"{'a simulated' if self.target.simulated else 'the'} {self.target.name}"
        return f"<Kernel {self.name}: {counted(len(self.launch_shapes), 'launch', 'launches')} for {where}>"

    def run(self, args: Sequence[Any], out: Any, calls: CallCache) -> Any:
        call = bind(self.signature, args, out=out)
        if self.target.simulated:
            return self._simulated(call, every_check=False)
        refuse_gradients(call)
        driver_error = load_cupy().cuda.driver.CUDADriverError
        kernel, call = self._for_gpu_of(call)._for_layouts_of(call)
        try:
            result, placed = run_call(kernel.variants, call)
        except driver_error as error:
            fix = "run kernel.check(...) to look for the cause; after an illegal address, restart Python"
            raise KernelError("launch", self.name, f"the driver answers {error}", fix) from error
        calls.add(placed)
        return result

    def on(self, target: Target | str | None) -> Self:
        """The same kernel, built for another target."""
        resolved = resolve_target(target)
        return self if resolved == self.target else self._built_for(resolved)

    def compile(self) -> cuda.Compiled:
        """Compile with NVRTC, which needs no GPU. Results are cached by their source."""
        return compile_for(self.source, self.target)

    def simulate(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Run on the simulator with every check on, whatever the target."""
        return self._simulated(bind(self.signature, args, named, out), every_check=True)

    def check(self, /, *args: Any, against: Against | None = None, **named: Any) -> sim.Report:
        """Simulate with every check on, and compare with the reference or with your own NumPy function.

        It returns a report, or raises a wb.Error. Specs are filled with test inputs.
        """
        require_function(against, "check", self.name)
        if not (args or named):
            args = tuple(placeholders(self.signature, real=1.5))  # a factor of 1 would hide its own loss
        with within_memory(self.name):
            kernel, call = self._for_layouts_of(self._bind_specs(args, named))
            variant = kernel.variant_for_misaligned(misaligned_in(call))
            report = checking.check(variant.checked_run, call, self.oracle(call.sizes, against))
        _ = variant.source  # it raises for a kernel that can be simulated, but has no CUDA form
        return report

    def predict(self, /, *args: Any, out: Any = None, **named: Any) -> cost_model.Profile:
        """The simulator's counters and predicted time. It needs neither a GPU nor the compiler."""
        return self._profile_of_call(self._bind_specs(args, named, out), compiled=False)

    def profile(self, /, *args: Any, out: Any = None, **named: Any) -> cost_model.Profile:
        """Counters from the simulator, with the time measured if the target is a real GPU, else predicted."""
        call = self._bind_specs(args, named, out)
        if self.target.simulated:
            return self._profile_of_call(call, compiled=True)
        measured_ms = time_call(self._prepared(call, keeps_inputs=True)).time_ms
        return self._for_gpu_of(call)._profile_of_call(call, compiled=True, measured_ms=measured_ms)

    def trace(self, /, *args: Any, out: Any = None, **options: Any) -> sim.Trace:
        """The memory accesses of one block, in order. The options are those of `sim.trace`."""
        kernel, call = self._for_layouts_of(self._bind_specs(args, {}, out))
        return kernel._trace(call, **options)

    def prepare(self, /, *args: Any, out: Any = None, allocate: Allocate | None = None) -> PreparedCall:
        """A function of no arguments that only launches: it checks nothing, and never waits for the GPU."""
        return self._prepared(self._bind_specs(args, {}, out), allocate)

    def time(self, /, *args: Any, out: Any = None, **options: Any) -> Timing:
        """Measure on the GPU, and leave the inputs as they are. The options are those of `time_call`."""
        return time_call(self._prepared(self._bind_specs(args, {}, out), keeps_inputs=True), **options)

    def export(self, folder: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Write a `.cu` file and a Python launcher that needs CuPy alone, and return their paths."""
        from workbench.runtime.export import export

        return export(*self._exported(), self.target, Path(folder))

    def _bind_specs(self, args: Sequence[Any], named: dict[str, Any], out: Any = None) -> Arguments:
        """Check a call that may hold specs. With no arguments, it uses those of `placeholders`."""
        given = args if args or named else placeholders(self.signature)
        call = bind(self.signature, given, named, out, needs_data=False)
        if out is None:
            return call
        same = given_as_out(call.signature, call.given, out, self.variants.in_place)
        return replace(call, same_specs=frozenset([pair for pair in same if pair[1] not in call.values]))

    def _simulated(self, call: Arguments, every_check: bool) -> Any:
        refuse_gradients(call)
        with within_memory(self.name):
            kernel, call = self._for_layouts_of(call)
            results = kernel._simulate(call, every_check)
        return call.deliver(results)

    def _profile_of_call(
        self, call: Arguments, compiled: bool, measured_ms: float | None = None
    ) -> cost_model.Profile:
        """The profile of the variant that the call runs. It says which inputs are copied, and why."""
        kernel, call = self._for_layouts_of(call)
        profile = kernel._profile(call, compiled, measured_ms)
        profile.layouts, profile.copied = kernel.signature.orders, tuple(mismatched_inputs(call))
        profile.input_notes = notes_on_inputs(call, self.signature, self.target)
        return profile

    def _prepared(
        self, call: Arguments, allocate: Allocate | None = None, keeps_inputs: bool = False
    ) -> PreparedCall:
        if self.target.simulated:
            reason = f"it was built for a simulated {self.target.name}"
            fix = 'build it with target="cuda", or use kernel.profile for a prediction'
            raise SetupError("launch", f"{self.name} on a GPU", reason, fix)
        call = with_spare_arrays(call) if keeps_inputs else call
        library = library_for(call.model)
        if len(call.values) < len(call.given):  # some are specs
            with load_cupy().cuda.Device(library.device):
                call = with_random_arrays(call, self.oracle(call.sizes).index_limits, on_gpu=True)
            call = replace(
                call, destinations=call.destinations | {x: call.values[y] for x, y in call.same_specs}
            )
        kernel, call = self._for_gpu_of(call)._for_layouts_of(call)
        return PreparedCall(kernel.variants, call, library, allocate)

    def _for_gpu_of(self, call: Arguments) -> Self:
        """This kernel, built again if the call's arrays are on another model of GPU."""
        gpu = device_target(library_for(call.model).device)
        if (gpu.name, gpu.capability) == (self.target.name, self.target.capability):
            return self
        if gpu not in self._on_other_gpus:
            self._on_other_gpus[gpu] = self.on(gpu)
        return self._on_other_gpus[gpu]

    # What a kind of kernel may override. These defaults suit one with a single variant and no reference.

    @property
    def passes(self) -> PassHistory:
        """The program after each pass, with what the pass decided. Index it by position or by name."""
        return PassHistory(())

    @property
    def misaligned(self) -> frozenset[str]:
        """The arrays that may not be 16-byte aligned, for which it uses no vector loads or stores."""
        return frozenset()

    @property
    def fingerprint(self) -> str:
        """A hash of the traced graph that it was built from. It is empty if there is no graph."""
        return ""

    def _for_layouts_of(self, call: Arguments) -> tuple[Self, Arguments]:
        """The kernel that suits the layouts of the call's inputs, and the call with that one's signature."""
        return self, call

    def variant_for_misaligned(self, misaligned: frozenset[str]) -> Self:
        return self

    def variant_for(self, /, *args: Any, out: Any = None, **named: Any) -> Self:
        """The variant that these arguments run, as a kernel whose source, passes and profile are its own."""
        return self.variant_for_misaligned(misaligned_in(self._bind_specs(args, named, out)))

    def oracle(self, sizes: Sizes, against: Against | None = None) -> Oracle:
        """The test inputs and the expected results for a call with these symbolic sizes."""
        return FunctionOracle(self.signature, sizes, against)

    def for_worker(self) -> Self:
        """A copy to pickle for another process, which will only compile, run and simulate this variant."""
        return self

    # What each kind of kernel defines.

    @property
    @abstractmethod
    def source(self) -> str:
        """The CUDA C++. It is for aligned arrays, unless this kernel came from `variant_for`."""

    @property
    @abstractmethod
    def launch_shapes(self) -> list[tuple[Any, Any]]:
        """The grid and the block of each launch. With `source`, they tell one kernel from another."""

    @abstractmethod
    def with_source(self, text: Any) -> "Kernel":
        """The same launches, arguments and reference, with an edit of `source`: text, or a `pathlib.Path`."""

    @abstractmethod
    def checked_run(self, call: Arguments, samples: dict[Any, Any] | None = None) -> SimulatedRun:
        """Simulate on copies with every check on. With `samples`, a cache, run only a sample of blocks."""

    @abstractmethod
    def _simulate(self, call: Arguments, every_check: bool) -> dict[str, Any]:
        """Simulate the call. Return a dict that holds each result by name, in a new NumPy array."""

    @abstractmethod
    def _profile(
        self, call: Arguments, compiled: bool, measured_ms: float | None = None
    ) -> cost_model.Profile:
        """The call's profile. If `compiled`, it has NVRTC's count of registers, where that is installed."""

    @abstractmethod
    def _trace(self, call: Arguments, **options: Any) -> sim.Trace: ...

    @abstractmethod
    def _built_for(self, target: Target) -> Self: ...

    @abstractmethod
    def _exported(self) -> tuple[str, ExportedKernel]:
        """The text of the `.cu` file, and the description of its kernels."""
