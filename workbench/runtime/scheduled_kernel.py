"""A kernel built from a schedule. Its traced graph gives it a reference result, cost formulas and advice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

from workbench import cost_model, ir
from workbench.errors import ArgumentError, Error, ScheduleError
from workbench.frontend.graph import Graph
from workbench.passes import PIPELINE, Pass, insert_barriers
from workbench.runtime.binding import misaligned_in, mismatched_inputs
from workbench.runtime.descriptions import cached_per_graph, signature_of
from workbench.runtime.devices import resolve_target
from workbench.runtime.ir_kernel import IRKernel
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.call_cache import remember
from workbench.runtime.launcher.layouts import Order
from workbench.runtime.launcher.signature import Sizes
from workbench.runtime.layout_choice import copy_ms, permuted_inputs, with_layouts
from workbench.runtime.pass_history import PassHistory
from workbench.runtime.steering import body_of
from workbench.runtime.verify.oracles import Against, GraphOracle
from workbench.schedule import BaseSchedule, skeletons
from workbench.targets import Target


class ScheduledKernel(IRKernel):
    """A schedule, lowered for one target. `Schedule.build` makes one."""

    def __init__(
        self,
        schedule: BaseSchedule,
        target: Target | str | None = None,
        passes: Sequence[Pass] = PIPELINE,
        index_bits: int | None = None,
    ) -> None:
        self.schedule: Any = schedule
        self.graph, self.index_bits = schedule.graph, index_bits
        if index_bits not in (None, 32, 64):
            fix = "pass 32 or 64, or None to let the sizes decide"
            raise ArgumentError("build", self.graph.name, f"index_bits is {index_bits!r}", fix)
        resolved = resolve_target(target)
        functions = [
            replace(f, index_bits=index_bits) if index_bits else f
            for f in skeletons(schedule.state, resolved)
        ]
        orders = permuted_inputs(schedule)
        # An element of a permuted input is not at the address of the result's element with the same index.
        overwritable = frozenset([pair for pair in _overwritable_pairs(self.graph) if pair[1] not in orders])
        super().__init__(
            signature_of(self.graph).with_orders(orders), functions, resolved, passes, overwritable
        )

    @property
    def fingerprint(self) -> str:
        return self.graph.fingerprint

    @cached_property
    def passes(self) -> PassHistory:
        return PassHistory(self.variants.steps, self.schedule.notes)

    def with_schedule(self, schedule: BaseSchedule, target: Target | None = None) -> Self:
        """Build another schedule with this kernel's passes and index width, and by default its target."""
        kernel = self._copy()
        ScheduledKernel.__init__(
            kernel, schedule, target or self.target, self.variants.passes, self.index_bits
        )
        return kernel

    def oracle(self, sizes: Sizes, against: Against | None = None) -> GraphOracle:
        return GraphOracle(self.graph, sizes, against)

    def _for_layouts_of(self, call: Arguments) -> tuple[Self, Arguments]:
        """A variant that reads the inputs in place, if that beats copying them for this kernel."""
        others = {name: order for name, order in mismatched_inputs(call).items() if order is not None}
        if not others or not self.variants.passes:  # a worker's copy has no passes to lower a variant with
            return self, call
        # Sizes within a factor of two share one choice.
        key = (*others.items(), *(size.bit_length() for size in call.sizes.values()))
        if (kernel := self._for_layouts.get(key)) is None:
            kernel = remember(self._for_layouts, key, self._faster_in_place(call, others) or self)
        return kernel, replace(call, signature=kernel.signature)

    def _faster_in_place(self, call: Arguments, orders: dict[str, Order]) -> Self | None:
        """The same steps for inputs in these orders, if legal and not predicted slower than copies."""
        key = tuple(orders.items())
        try:
            if (variant := self._variant_kernels.get(key)) is None:
                variant = self.with_schedule(with_layouts(self.schedule, self.signature.orders | orders))
                variant = self._variant_kernels[key] = variant.variant_for_misaligned(self.misaligned)
            in_place_ms = variant._profile(replace(call, signature=variant.signature), False).predicted_ms
            own_ms = self._profile(call, False).predicted_ms
        except Error:
            return None
        copies_ms = copy_ms(self.signature, orders, call.sizes, self.target)
        return variant if in_place_ms <= own_ms + copies_ms else None

    def _computation(self) -> ir.Body:
        return body_of(self.graph)

    def _built_for(self, target: Target) -> Self:
        return self.with_schedule(self.schedule, target).variant_for_misaligned(self.misaligned)

    def _profile(
        self, call: Arguments, compiled: bool, measured_ms: float | None = None
    ) -> cost_model.Profile:
        """The profile, with an adviser that can profile edits of the schedule on the same call."""
        from workbench.advice import Adviser  # not at the top, since most programs never profile

        sizes, values = call.sizes, self._profiled_values(call)
        misaligned = misaligned_in(call) | self.misaligned
        in_place = self._updated_by(call)
        adviser = Adviser(
            self.schedule, partial(self._profile_of, sizes, misaligned, values, in_place), compiled
        )
        known = {"graph": self.graph, "adviser": adviser, "measured_ms": measured_ms}
        return self._profile_at(sizes, misaligned, values, compiled, in_place, **known)

    def _profile_of(
        self,
        sizes: Sizes,
        misaligned: frozenset[str],
        values: dict[str, Any],
        in_place: set[tuple[str, str]],
        schedule: BaseSchedule,
        *,
        aligned: bool = False,
        compiled: bool = False,
    ) -> cost_model.Profile:
        """Another schedule's profile on the same call, for the adviser."""
        kernel, misaligned = self.with_schedule(schedule), frozenset() if aligned else misaligned
        profile = kernel._profile_at(sizes, misaligned, values, compiled, in_place, graph=self.graph)
        if (
            profile.shared_bytes
            and insert_barriers not in self.variants.passes
            and schedule is not self.schedule
        ):
            reason = "without insert_barriers, its threads may race in shared memory"
            raise ScheduleError("advise", "this schedule", reason)
        return profile


@cached_per_graph
def _overwritable_pairs(graph: Graph) -> frozenset[tuple[str, str]]:
    """The (output, input) names where each input element is read only to compute the one that replaces it."""
    return frozenset(
        (output.name, source.name)
        for output in graph.outputs
        for source in _read_only_for(graph, output)
        if source in graph.inputs and source.dtype.itemsize == output.dtype.itemsize
    )


def _read_only_for(graph: Graph, output: ir.Buffer) -> set[ir.Buffer]:
    """The buffers whose element at an index is used for nothing but the output's element at that index."""
    private: set[ir.Buffer] = set()
    exposed = set(graph.outputs)
    for tensor in reversed(graph.tensors):
        serves_output = tensor.buffer is output or tensor.buffer in private - exposed
        serves_output &= ir.is_pointwise(tensor.body)
        for element in ir.loads(tensor.body):
            if element.buffer is output:
                return set()  # its consumer may compute it again, after it is stored
            same_cell = element.indices == tensor.axes and element.buffer.shape == output.shape
            (private if serves_output and same_cell else exposed).add(element.buffer)
    return private - exposed
