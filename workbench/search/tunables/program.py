"""A `Program` as something to tune: its space returns schedules, checked against the program's reference."""

from collections.abc import Mapping, Sequence
from typing import Any

from workbench.api import Program, Schedule
from workbench.api.parameters import layouts_of
from workbench.auto import default_schedule, derive
from workbench.errors import ArgumentError, Error
from workbench.passes import PIPELINE, index_overflow
from workbench.runtime import ScheduledKernel
from workbench.runtime.descriptions import signature_of
from workbench.runtime.in_place_calls import given_as_out
from workbench.runtime.launcher.arguments import outs_of
from workbench.runtime.launcher.layouts import Order
from workbench.runtime.layout_choice import permuted_inputs, with_layouts
from workbench.runtime.verify.oracles import GraphOracle
from workbench.schedule import BaseSchedule
from workbench.search.space.knobs import MalformedSpace, Space, checked_space
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target

Build = BaseSchedule | ScheduledKernel  # a space builds the kernel itself to choose its passes


def space_of_schedules(space: Any, orders: Mapping[str, Order] | None = None) -> Space:
    """A user's space, which raises MalformedSpace if it returns anything but a schedule or its kernel."""

    def require_schedule(build: Any) -> None:
        if not isinstance(build, Build):
            reason = f"it returned {type(build).__name__}, not a schedule"
            raise MalformedSpace("use", "the space", reason, "return the schedule that its last step gives")
        schedule = build if isinstance(build, BaseSchedule) else build.schedule
        # With other layouts than the arguments', its time would leave out the copy that each call needs.
        if orders is not None and permuted_inputs(schedule) != orders:
            reason = "its schedule is for another layout than the arguments have"
            raise MalformedSpace(
                "use",
                "the space",
                reason,
                "keep the layouts of the given schedule, and pass arrays or specs of those that you want",
            )

    return checked_space(space, require_schedule)


class TunableProgram(Tunable):
    """A program, traced for one call."""

    noun, has_schedules = "schedule", True

    def __init__(self, program: Program, args: Sequence[Any], named: Mapping[str, Any], space: Any) -> None:
        self.subject = program  # as the user gave it
        program, args, named = program.flattened(args, named)
        self.program, (self.graph, self.args) = program, program.bind(*args, **named)
        self.given = self.args  # the caller's own objects, by which `out` names them
        self.constants = {
            name: value for name, value in named.items() if name in program.parameters.constants
        }
        orders = layouts_of(self.graph, self.args)
        self.signature = signature_of(self.graph).with_orders(orders)
        self.plain = with_layouts(Schedule(self.graph), orders)
        self.own_space = None if space is None else space_of_schedules(space, orders)

    @property
    def identity(self) -> tuple[str, str]:
        return repr(self.graph), self.graph.fingerprint

    def use_out(self, out: Any) -> None:
        outs, outputs = outs_of(out, self.signature.returns_tuple), self.signature.outputs
        if len(outs) != len(outputs):
            reason = f"it gives {len(outputs)} results, and `out` has room for {len(outs)}"
            raise ArgumentError("tune", self.name, reason, "pass a tuple with one array for each result")
        read = {(t.buffer.name, source.name) for t in self.graph.tensors for source in t.body.buffers}
        self.in_place = given_as_out(self.signature, self.given, out, read)
        if not self.in_place:
            reason = "`out` is none of its arguments, and so changes no time"
            raise ArgumentError("tune", self.name, reason, "pass the argument itself, or leave `out` out")

    def base(self, target: Target) -> Schedule:
        return self.plain

    def kernel_of(self, build: Build, target: Target) -> ScheduledKernel:
        return ScheduledKernel(build, target) if isinstance(build, BaseSchedule) else build.on(target)

    def oracle(self, target: Target) -> GraphOracle:
        return GraphOracle(self.graph, {})

    def default(self, target: Target) -> Schedule:
        return default_schedule(self.plain, target)

    def derived_space(self, target: Target) -> Space:
        return derive(self.graph, target, self.plain.steps)

    def steps_of(self, build: Build) -> str:
        return (build if isinstance(build, BaseSchedule) else build.schedule).to_json()

    def is_restorable(self, kernel: ScheduledKernel) -> bool:
        return kernel.variants.passes == tuple(PIPELINE) and kernel.index_bits is None

    def cache_key(self, build: Build) -> str:
        return build.to_json() if isinstance(build, BaseSchedule) and build.graph is self.graph else ""

    def restore(self, steps: str) -> Schedule:
        return Schedule(self.graph).apply(steps)  # they begin with its layouts

    def oracle_for(self, args: tuple[Any, ...]) -> GraphOracle | None:
        try:
            return self._oracle_for(args)
        except (Error, AssertionError, ValueError):  # the program may insist on its sizes
            return None

    def _oracle_for(self, args: tuple[Any, ...]) -> GraphOracle:
        return GraphOracle(self.program.graph(*args, **self.constants), {})

    def resized(self, kernel: Any, oracle: Any) -> ScheduledKernel:
        schedule = Schedule(oracle.graph).apply(kernel.schedule.to_json())
        return ScheduledKernel(schedule, kernel.target, kernel.variants.passes, kernel.index_bits)

    def fault_at_full_size(self, kernel: Any) -> str:
        if kernel.fingerprint != self.graph.fingerprint:
            return "wrong result: it is a schedule of another program"
        for index, reach in filter(None, map(index_overflow, kernel.functions)):
            return f"failed: 32-bit overflow: `{index}` can reach {reach:,}"
        return ""
