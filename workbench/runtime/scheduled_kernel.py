"""A kernel built from a schedule. Its traced graph gives it a reference result, cost formulas and advice."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

from workbench import cost_model, ir
from workbench.errors import ArgumentError, ScheduleError
from workbench.frontend.graph import Graph
from workbench.passes import PIPELINE, Pass, insert_barriers
from workbench.runtime.binding import misaligned_in
from workbench.runtime.descriptions import cached_per_graph, signature_of
from workbench.runtime.devices import resolve_target
from workbench.runtime.ir_kernel import IRKernel
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.signature import Sizes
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
        functions[0] = replace(functions[0], notes=schedule.notes)
        super().__init__(
            signature_of(self.graph), functions, resolved, passes, _overwritable_pairs(self.graph)
        )

    @property
    def fingerprint(self) -> str:
        return self.graph.fingerprint

    def with_schedule(self, schedule: BaseSchedule, target: Target | None = None) -> Self:
        """Build another schedule with this kernel's passes and index width, and by default its target."""
        kernel = self._copy()
        ScheduledKernel.__init__(
            kernel, schedule, target or self.target, self.variants.passes, self.index_bits
        )
        return kernel

    def oracle(self, sizes: Sizes, against: Against | None = None) -> GraphOracle:
        return GraphOracle(self.graph, sizes, against)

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
        adviser = Adviser(self.schedule, partial(self._profile_of, sizes, misaligned, values), compiled)
        known = {"graph": self.graph, "adviser": adviser, "measured_ms": measured_ms}
        return self._profile_at(sizes, misaligned, values, compiled, **known)

    def _profile_of(
        self,
        sizes: Sizes,
        misaligned: frozenset[str],
        values: dict[str, Any],
        schedule: BaseSchedule,
        *,
        aligned: bool = False,
        compiled: bool = False,
    ) -> cost_model.Profile:
        """Another schedule's profile on the same call, for the adviser."""
        kernel, misaligned = self.with_schedule(schedule), frozenset() if aligned else misaligned
        profile = kernel._profile_at(sizes, misaligned, values, compiled, graph=self.graph)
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
        for element in ir.loads(tensor.body):
            if element.buffer is output:
                return set()  # its consumer may compute it again, after it is stored
            same_cell = element.indices == tensor.axes and element.buffer.shape == output.shape
            (private if serves_output and same_cell else exposed).add(element.buffer)
    return private - exposed
