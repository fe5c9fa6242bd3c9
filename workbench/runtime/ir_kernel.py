"""A kernel whose launches are IR functions, which passes lower and the simulator runs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from workbench import cost_model, cuda, ir, sim
from workbench.errors import ArgumentError, KernelError, SetupError
from workbench.passes import Pass, replace_calls
from workbench.runtime.binding import in_stored_order, misaligned_in
from workbench.runtime.handwritten import EditedKernel
from workbench.runtime.in_place_calls import updated_in_place
from workbench.runtime.kernel import Kernel
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import device_of, plain_numpy
from workbench.runtime.launcher.exported import ExportedKernel
from workbench.runtime.launcher.launches import in_running_order
from workbench.runtime.launcher.signature import Signature, Sizes
from workbench.runtime.pass_history import PassHistory
from workbench.runtime.steering import even_offsets, offset_limits, steering_arrays
from workbench.runtime.variants import Variants, with_misaligned
from workbench.runtime.verify.oracles import READ_PASSES, Against, FunctionOracle, Oracle, SimulatedRun
from workbench.runtime.verify.summation_depth import longest_sum
from workbench.targets import Target


class IRKernel(Kernel):
    """A kernel made of one IR function for each launch, lowered by `passes` for the functions' target.

    `overwritable` has the (output, input) names that the computation allows to be one array.
    """

    variants: Variants

    def __init__(
        self,
        signature: Signature,
        functions: Sequence[ir.Function],
        target: Target,
        passes: Sequence[Pass],
        overwritable: frozenset[tuple[str, str]] = frozenset(),
    ) -> None:
        if not isinstance(passes, Iterable):
            reason, fix = f"passes is {passes!r}", "pass a sequence of functions, such as wb.PIPELINE"
            raise ArgumentError("build", signature.name, reason, fix)
        super().__init__(signature, Variants(signature, functions, passes, overwritable), target)
        self._variant_kernels: dict[tuple[Any, ...], Self] = {}
        self._for_layouts: dict[tuple[Any, ...], Self] = {}  # by the inputs' orders and rough sizes

    @property
    def functions(self) -> tuple[ir.Function, ...]:
        """The final IR of each launch, in a call that is not in place."""
        return tuple(in_running_order(self.variants.aligned.functions, ()))

    @cached_property
    def passes(self) -> PassHistory:
        return PassHistory(self.variants.steps)

    @property
    def rendered(self) -> cuda.Source:
        return self.variants.aligned.source

    @property
    def source(self) -> str:
        return self.rendered.text

    @property
    def launch_shapes(self) -> list[tuple[Any, Any]]:
        return [(function.grid, function.block) for function in self.functions]

    @property
    def misaligned(self) -> frozenset[str]:
        return frozenset[str]().union(*(skeleton.misaligned for skeleton in self.variants.skeletons))

    def variant_for(self, /, *args: Any, out: Any = None, **named: Any) -> Self:
        """The variant that these arguments run: `self`, but for their layout, alignment or size."""
        kernel, call = self._for_layouts_of(self._bind_specs(args, named, out))
        selected = kernel.variants.select(call.sizes, misaligned_in(call))
        pairs = enumerate(zip(kernel.variants.aligned.functions, selected.functions))
        widened = [n for n, (own, chosen) in pairs if chosen.index_bits == 64 != own.index_bits]
        return kernel.variant_for_misaligned(misaligned_in(call), tuple(widened))

    def variant_for_misaligned(self, misaligned: frozenset[str], widened: tuple[int, ...] = ()) -> Self:
        """The variant for these misaligned arrays. `widened` lists the launches that get 64-bit indices."""
        misaligned = misaligned if self.variants.takes_misaligned else frozenset()
        skeletons = [
            with_misaligned(replace(skeleton, index_bits=64) if n in widened else skeleton, misaligned)
            for n, skeleton in enumerate(self.variants.skeletons)
        ]
        if tuple(skeletons) == self.variants.skeletons:
            return self
        if (misaligned, widened) not in self._variant_kernels:
            self._variant_kernels[misaligned, widened] = self._lowered_from(skeletons, self.target)
        return self._variant_kernels[misaligned, widened]

    def with_source(self, text: Any) -> Kernel:
        return EditedKernel(self, text)

    def oracle(self, sizes: Sizes, against: Against | None = None) -> Oracle:
        return FunctionOracle(self.signature, sizes, against, self._computation())

    def for_worker(self) -> Self:
        """A copy without its history, which is slow to pickle, or its passes, which may not pickle at all."""
        light = self._copy()
        light.variants, light._variant_kernels, light._on_other_gpus = copy(self.variants), {}, {}
        light._for_layouts = {}
        light.variants.steps = light.variants.passes = ()
        return light

    def checked_run(self, call: Arguments, samples: dict[Any, Any] | None = None) -> SimulatedRun:
        call = replace(call, signature=self.signature)  # an oracle's signature knows no layouts
        functions, values = self._functions_for(call), _with_results(call)
        written = {buffer.name for function in functions for buffer in ir.written_buffers(function.body)}
        for param in self.signature.inputs:
            if param.name in written and not param.updated:
                raise KernelError("verify", self.name, f"it writes to its input {param.name}", READ_PASSES)
        inputs, outputs = _on_host(call.inputs), [output.name for output in self.signature.outputs]
        args = [inputs.get(param.name, arg) for param, arg in zip(self.signature.params, call.given)]
        results = {result.name: values[result.name] for result in self.signature.results}
        run = SimulatedRun(args, results, longest_sum(functions, call.sizes))
        if samples is None or not sim.can_sample(functions, values):
            return replace(run, report=sim.check(functions, values, outputs))
        if functions not in samples:
            samples[functions] = sim.BlockSample(functions, values, outputs)
        return replace(run, written=samples[functions].check(values))

    def _simulate(self, call: Arguments, every_check: bool) -> dict[str, Any]:
        updated = dict(self._updated_by(call))
        functions, values = self._functions_for(call, updated.items()), _with_results(call, updated)
        if every_check:
            sim.check(functions, values, [x.name for x in self.signature.outputs if x.name not in updated])
        else:
            sim.run(functions, values)
        return values

    def _profile(
        self, call: Arguments, compiled: bool, measured_ms: float | None = None
    ) -> cost_model.Profile:
        values = self._profiled_values(call)
        return self._profile_at(call.sizes, misaligned_in(call), values, compiled, measured_ms=measured_ms)

    def _profile_at(
        self,
        sizes: Sizes,
        misaligned: frozenset[str],
        values: Mapping[str, Any],
        compiled: bool,
        in_place: Collection[tuple[str, str]] = (),
        **known: Any,
    ) -> cost_model.Profile:
        """The profile of the variant for these sizes and arrays. `known` goes to `cost_model.profile`."""
        variant = self.variants.select(sizes, misaligned)
        if compiled:
            with suppress(SetupError):
                result = cuda.compile_source(variant.source.text, self.target.arch)
                known |= {"registers": result.registers, "spill_bytes": result.spill_bytes}
        running = tuple(in_running_order(variant.functions, in_place))
        return cost_model.profile(running, values, listed=variant.functions, **known)

    def _trace(self, call: Arguments, **options: Any) -> sim.Trace:
        functions = self._functions_for(call, self._updated_by(call))
        return sim.trace(functions, self._profiled_values(call), **options)

    def _built_for(self, target: Target) -> Self:
        return self._lowered_from([replace(f, target=target) for f in self.variants.skeletons], target)

    def _exported(self) -> tuple[str, ExportedKernel]:
        return self.variants.exported(self.target)

    def _updated_by(self, call: Arguments) -> set[tuple[str, str]]:
        """The (output, input) names of the scatters that a call makes in place."""
        return updated_in_place(call, self.variants.updated)

    def _functions_for(
        self, call: Arguments, in_place: Collection[tuple[str, str]] = ()
    ) -> tuple[ir.Function, ...]:
        """The final IR of the variant that a GPU would run."""
        return tuple(
            in_running_order(self.variants.select(call.sizes, misaligned_in(call)).functions, in_place)
        )

    def _profiled_values(self, call: Arguments) -> dict[str, Any]:
        """The values for a profile. A GPU array is copied only if addresses or branches depend on it."""
        inputs = in_stored_order(call).inputs
        needed = {name: x for name, x in inputs.items() if device_of(x) is None or name in self._steering}
        scalars = {name: x for name, x in call.values.items() if name not in inputs} | call.sizes
        return scalars | self._even_offsets(call) | _on_host(needed)

    def _even_offsets(self, call: Arguments) -> dict[str, Any]:
        """Stand-ins for the offsets of ragged rows, where the call has only their specs."""
        missing = [p for p in self.signature.inputs if p.name in self._steering - call.inputs.keys()]
        offsets = offset_limits(self._computation(), call.sizes) if missing else {}
        return {p.name: even_offsets(p, call.sizes, offsets[p.name]) for p in missing if p.name in offsets}

    def _profile_of_call(
        self, call: Arguments, compiled: bool, measured_ms: float | None = None
    ) -> cost_model.Profile:
        profile = super()._profile_of_call(call, compiled, measured_ms)
        if not self.variants.takes_misaligned and (moved := ", ".join(sorted(misaligned_in(call)))):
            profile.input_notes += (
                f"Each call first copies {moved}, to align it for bulk copies. These times leave that out.",
            )
        if guessed := ", ".join(self._even_offsets(call)):
            profile.input_notes += (
                f"Rows of one length stand in for {guessed}. Uneven ones may take longer.",
            )
        return profile

    @cached_property
    def _steering(self) -> frozenset[str]:
        return steering_arrays(self._computation())

    def _computation(self) -> ir.Body:
        """What all the launches compute, before the passes flatten their indices."""
        return tuple([statement for f in self.variants.skeletons for statement in replace_calls(f).body])

    def _lowered_from(self, skeletons: Sequence[ir.Function], target: Target) -> Self:
        """A copy of this kernel, with these functions lowered in place of its own."""
        kernel, variants = self._copy(), self.variants
        IRKernel.__init__(kernel, self.signature, skeletons, target, variants.passes, variants.overwritable)
        return kernel

    def _copy(self) -> Self:
        kernel = copy(self)
        vars(kernel).pop("passes", None)  # the cached history is that of this kernel's variants
        return kernel


def _on_host(arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return {name: plain_numpy(array) for name, array in arrays.items()}


def _with_results(call: Arguments, updated: Mapping[str, str] | None = None) -> dict[str, Any]:
    """The values for the simulator. Results go to new arrays, so a kernel that fails changes nothing.

    The outputs in `updated` are the inputs of those names, whose updates are checked before they are made.
    """
    values: dict[str, Any] = call.values | call.sizes | _on_host(in_stored_order(call).inputs)
    for result in call.signature.results:
        shape, dtype = result.shape_at(call.sizes), ir.as_dtype(result.dtype).numpy
        if updated and result.name in updated:
            values[result.name] = values[updated[result.name]]
            continue
        values[result.name] = values[result.name].copy() if result.updated else np.zeros(shape, dtype)
    return values
