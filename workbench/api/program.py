"""A Python function of tensors, traced into kernels."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from workbench.api.choices import Choice, Choices
from workbench.api.parameters import Kind, ProgramParameters, constants_key, kind_of, layouts_of, orders_among
from workbench.api.schedule import Schedule
from workbench.api.snapshots import StateSnapshot
from workbench.auto import default_schedule, schedule_with
from workbench.display import Displayed
from workbench.errors import ArgumentError, Error
from workbench.frontend import CURRENT_TRACE, Tensor, Value, trace
from workbench.frontend.graph import Graph
from workbench.runtime import ScheduledKernel, reference, resolve_target
from workbench.runtime.kernel import is_compiling
from workbench.runtime.launcher.arguments import outs_of
from workbench.runtime.launcher.arrays import device_among
from workbench.runtime.launcher.call_cache import MISS, CallCache, remember
from workbench.runtime.launcher.layouts import Order
from workbench.runtime.layout_choice import copy_ms, with_layouts
from workbench.targets import Target

_GAIN_TO_COPY = 1.5  # a copy takes memory, and its time is only a lower bound


@dataclass
class _Traces:
    """What a program has traced and built for one set of constants."""

    constants: Mapping[str, Any]
    objects: list[Any]  # those of the constants that can change in place
    snapshot: StateSnapshot | None = None  # of those objects, after the latest trace
    graphs: dict[Hashable, Graph] = field(default_factory=dict)
    kernels: dict[Hashable, ScheduledKernel] = field(default_factory=dict)
    calls: CallCache = field(default_factory=CallCache)


class Program(Displayed):
    """A function of tensors and scalars that returns a tensor or a tuple of them. `@wb.program` makes one.

    It is traced once for each signature: the arrays' shapes and dtypes, the scalars' types, and the values of
    its keyword-only parameters, which are compile-time constants. It is traced again when Python state that
    it reads has changed, such as a global or a function that it calls.
    """

    def __init__(self, function: Callable[..., Any], adapter: Any = None) -> None:
        self._adapter = adapter  # see `Graph.adapter`
        self.parameters = ProgramParameters(function)
        functools.update_wrapper(self, function, updated=())
        self.function, self.name = function, self.parameters.program
        self._snapshot = StateSnapshot(())  # of the state that the function reads, after the latest trace
        self._traces: dict[Hashable, _Traces] = {}  # by constants
        self._defaults: dict[Hashable, ScheduledKernel] = {}  # by graph, so a repeated trace builds nothing
        self._used = Choices()

    def __repr__(self) -> str:
        return f"<Program {self.name}{inspect.signature(self.function)}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name where a module holds it, as a function is pickled."""
        name = getattr(self.function, "__qualname__", "")
        return (
            name
            if getattr(inspect.getmodule(self.function), name, None) is self
            else (Program, (self.function,))
        )

    def __call__(self, /, *args: Any, out: Any = None, **named: Any) -> Any:
        """Run the default schedule, or the one given to `use`: on the GPU if there is one, else simulated."""
        if "torch._dynamo" in sys.modules and is_compiling():
            from workbench.runtime.graph_break import call_eagerly

            return call_eagerly(self, args, out, named)
        if not self._snapshot.is_current():
            self._forget()
        if named or len(args) != self.parameters.count:
            args, named = self.parameters.split(args, named)
        if CURRENT_TRACE.get(None) and any(isinstance(arg, Tensor | Value) for arg in args):
            return self.function(*args, **named)  # called from another program's trace, so inline it
        traces = self._traces.get(constants_key(named) if named else None)
        if traces and (traces.snapshot is None or traces.snapshot.is_current()):
            result = traces.calls.latest(args, out)
            if result is not MISS or (result := traces.calls.search(args, out)) is not MISS:
                return result
        traces = self._traces_for(named)
        return self._kernel(args, traces, None, out).run(args, out, traces.calls)

    def bind(self, /, *args: Any, **named: Any) -> tuple[Graph, tuple[Any, ...]]:
        """The traced program for these arguments, and the run-time ones in the order of its parameters."""
        args, traces = self._split(args, named)
        return self._trace(self._kinds(args), traces), args

    def flattened(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Any, Sequence[Any], Any]:
        """The program that takes one argument for each of the graph's parameters, and this call of it."""
        return self, args, named

    def graph(self, /, *args: Any, **named: Any) -> Graph:
        """The graph for these arguments. The function is traced only if no stored trace fits them."""
        return self.bind(*args, **named)[0]

    def reference(self, /, *args: Any, **named: Any) -> Any:
        """The result in NumPy, with floats in float64, from the definition alone and through no pass."""
        graph, args = self.bind(*args, **named)
        results = reference(graph, args)
        return results if graph.returns_tuple else results[0]

    def schedule(self, /, *args: Any, **named: Any) -> Schedule:
        """The plain loop nest, from which a schedule starts."""
        return Schedule(self.graph(*args, **named))

    def auto_schedule(self, /, *args: Any, target: Target | str | None = None, **named: Any) -> Schedule:
        """The default schedule, which reads transposed and permuted arguments in place."""
        graph, args = self.bind(*args, **named)
        plain = with_layouts(Schedule(graph), layouts_of(graph, args))
        return default_schedule(plain, resolve_target(target, device_among(args)))

    def schedule_with(
        self, knobs: Mapping[str, Any], /, *args: Any, target: Target | str | None = None, **named: Any
    ) -> Schedule:
        """The default schedule with some knobs of its derived space set, as in a tuner's `config`."""
        if not isinstance(knobs, Mapping):
            reason, fix = (
                "its first argument is not a dict of knobs",
                "write schedule_with({'buffers': 3}, ...)",
            )
            raise ArgumentError("schedule", self.name, reason, fix)
        graph, args = self.bind(*args, **named)
        plain = with_layouts(Schedule(graph), layouts_of(graph, args))
        return schedule_with(plain, resolve_target(target, device_among(args)), knobs)

    def kernel(self, /, *args: Any, target: Target | str | None = None, **named: Any) -> ScheduledKernel:
        """The kernel that a call with these arguments runs."""
        return self._kernel(*self._split(args, named), target)

    def use(self, choice: Any) -> Program:
        """Run a tuner's result, a kernel or a schedule for the arguments that it was made for."""
        kernel = choice.build() if isinstance(choice, Schedule) else getattr(choice, "best", choice)
        if not isinstance(kernel, Choice):
            fix = "pass the result of wb.tune, a Kernel or a Schedule"
            raise ArgumentError(
                "use", f"a {type(choice).__name__} for {self.name}", "it holds no kernel of a schedule", fix
            )
        graph = kernel.graph
        names = tuple([param.name for param in graph.params])
        if (graph.name, names) != (self.name, self.parameters.names):
            reason = f"it was made for {graph.name}({', '.join(names)})"
            raise ArgumentError(
                "use", f"this kernel for {self.name}", reason, f"tune or schedule {self.name} itself"
            )
        self._used.add(kernel)
        for traces in self._traces.values():
            traces.kernels, traces.calls = {}, CallCache()
        return self

    def as_torch_op(
        self, name: str, /, *examples: Any, backward: Program | None = None, **constants: Any
    ) -> Any:
        """Register the program as a PyTorch custom operator, such as "mylib::swiglu", and return that.

        Example arguments show which parameters are numbers and how many results there are. Without them, a
        number needs an annotation or a default, and there is one result. The operator serves every shape.

        `backward` takes the gradient of each floating-point result and then this program's arguments. It
        returns the gradient of each floating-point tensor among those.
        """
        from workbench.api.torch_op import register

        return register(self, name, examples, backward and program(backward), constants)

    def _kinds(self, args: Sequence[Any]) -> tuple[Kind, ...]:
        return tuple([kind_of(value, name, self.name) for name, value in zip(self.parameters.names, args)])

    def _forget(self) -> None:
        self.parameters, self._traces = ProgramParameters(self.function), {}

    def _split(self, args: tuple[Any, ...], named: dict[str, Any]) -> tuple[tuple[Any, ...], _Traces]:
        """The run-time arguments in order, and the traces that still hold for the constants."""
        if not self._snapshot.is_current():
            self._forget()
        args, constants = self.parameters.split(args, named)
        return args, self._traces_for(constants)

    def _traces_for(self, given: Mapping[str, Any]) -> _Traces:
        """The traces for these constants, begun anew if an object among them has changed."""
        constants, objects = {**self.parameters.constant_defaults, **given}, list[Any]()
        key = constants_key(constants, objects)
        traces = self._traces.get(key)
        if traces is None or (traces.snapshot and not traces.snapshot.is_current()):
            traces = remember(self._traces, key, _Traces(constants, objects))
        traces.constants = constants  # a list among the earlier call's may have been changed since
        # A call looks its traces up by the constants that it gives, without the defaults.
        if self._traces.get(short_key := constants_key(given)) is not traces:
            remember(self._traces, short_key, traces)
        return traces

    def _trace(self, kinds: tuple[Kind, ...], traces: _Traces) -> Graph:
        if (graph := traces.graphs.get(kinds)) is None:
            graph = trace(self.function, dict(zip(self.parameters.names, kinds)), traces.constants)
            graph = replace(graph, defaults=tuple(self.parameters.defaults.items()), adapter=self._adapter)
            # Snapshot after tracing, so that a counter that the trace itself changed causes no retrace.
            if self._snapshot.is_complete:
                self._snapshot = StateSnapshot([self.function])
            traces.snapshot = StateSnapshot(traces.objects) if traces.objects else None
            remember(traces.graphs, kinds, graph)
        return graph

    def _kernel(
        self, args: Sequence[Any], traces: _Traces, target: Target | str | None, out: Any = None
    ) -> ScheduledKernel:
        kinds = self._kinds(args)
        resolved = resolve_target(target, device_among([*outs_of(out, returns_tuple=True), *args]))
        orders = orders_among(self.parameters.names, kinds)
        key = (kinds, resolved, target is None, *orders.items())
        if (kernel := traces.kernels.get(key)) is None:
            kernel = self._used.kernel_for(args, kinds, lambda kinds: self._trace(kinds, traces))
            if kernel is None:
                graph = self._trace(kinds, traces)
                kernel = self._default(graph, orders, resolved)
                self._used.warn_of_default(graph, args, stacklevel=3)
            kernel = remember(traces.kernels, key, kernel if target is None else kernel.on(resolved))
        return kernel

    def _default(self, graph: Graph, orders: dict[str, Order], target: Target) -> ScheduledKernel:
        key = (graph.identity, target, tuple(orders.items()), *[id(value) for _, value in graph.defaults])
        if (kernel := self._defaults.get(key)) is None:
            schedule = default_schedule(with_layouts(Schedule(graph), orders), target)
            kernel = ScheduledKernel(schedule, target)
            kernel = remember(self._defaults, key, self._unless_copies_win(kernel) if orders else kernel)
        return kernel

    def _unless_copies_win(self, in_place: ScheduledKernel) -> ScheduledKernel:
        """The kernel, or the row-major default if that is predicted far faster, its copies included."""
        with suppress(Error):  # with symbolic sizes there is nothing to predict
            profile, target = in_place.predict(), in_place.target
            to_beat = profile.predicted_ms / _GAIN_TO_COPY
            to_beat -= copy_ms(in_place.signature, in_place.signature.orders, {}, target)
            if profile.limit_ms < to_beat:
                row_major = self._default(in_place.graph, {}, target)
                return row_major if row_major.predict().predicted_ms < to_beat else in_place
        return in_place


def program(function: Callable[..., Any]) -> Program:
    """Turn a function of tensors into a Program."""
    return function if isinstance(function, Program) else Program(function)
