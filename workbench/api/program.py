"""A Python function of tensors, traced into kernels."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench.api.schedule import Schedule
from workbench.api.signatures import Kind, Parameters, constants_key, kind_of
from workbench.auto import default_schedule
from workbench.display import Displayed
from workbench.errors import ArgumentError
from workbench.frontend import Tensor, Value, trace
from workbench.frontend.graph import Graph
from workbench.ir import Buffer
from workbench.runtime import Kernel, reference, resolve_target
from workbench.runtime.caches import remember
from workbench.runtime.shortcuts import Shortcuts
from workbench.runtime.signature import bind, spec_of
from workbench.targets import Target


class Program(Displayed):
    """A function of tensors and scalars that returns a tensor or a tuple of them. `@wb.program` makes one.

    It is traced once for each signature: the arrays' shapes and dtypes, the scalars' types, and the values of
    its keyword-only parameters, which are compile-time constants.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.parameters = Parameters(function)
        functools.update_wrapper(self, function, updated=())
        self.function, self.name = function, self.parameters.program
        self._graphs: dict[Hashable, Graph] = {}
        self._kernels: dict[Hashable, Kernel] = {}
        self._chosen: dict[str, Kernel] = {}  # by the text of the graph, oldest first
        self._shortcuts = Shortcuts()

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
        constants: dict[str, Any] = {}
        key = None
        if named or len(args) != self.parameters.count:
            args, constants = self.parameters.split(args, named)
            key = constants_key(constants)
        result = self._shortcuts.latest(args, out, key)
        if result is not None or (result := self._shortcuts.search(args, out, key)) is not None:
            return result
        if any(isinstance(each, Tensor | Value) for each in args):
            return self.function(*args, **constants)  # one program calls another, and takes in its tensors
        kernel = self._kernel(args, constants, None)
        return kernel.run(bind(kernel.graph, args, out=out), self._shortcuts, key)

    def bind(self, /, *args: Any, **named: Any) -> tuple[Graph, tuple[Any, ...]]:
        """The traced program for these arguments, and the run-time ones in the order of its parameters."""
        args, constants = self.parameters.split(args, named)
        return self._trace(self._kinds(args), constants), args

    def graph(self, /, *args: Any, **named: Any) -> Graph:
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
        """The default schedule."""
        return default_schedule(self.schedule(*args, **named), resolve_target(target))

    def kernel(self, /, *args: Any, target: Target | str | None = None, **named: Any) -> Kernel:
        """The kernel that a call with these arguments runs."""
        return self._kernel(*self.parameters.split(args, named), target)

    def use(self, choice: Any) -> Program:
        """Run a tuner's result, a kernel or a schedule for the arguments that it was made for."""
        kernel = choice.build() if isinstance(choice, Schedule) else getattr(choice, "best", choice)
        if not isinstance(kernel, Kernel):
            fix = "pass the result of wb.tune, a Kernel or a Schedule"
            raise ArgumentError(
                "use", f"a {type(choice).__name__} for {self.name}", "it holds no kernel", fix
            )
        names = tuple([param.name for param in kernel.graph.params])
        if (kernel.graph.name, names) != (self.name, self.parameters.names):
            reason = f"it was made for {kernel.graph.name}({', '.join(names)})"
            raise ArgumentError(
                "use", f"this kernel for {self.name}", reason, f"tune or schedule {self.name} itself"
            )
        self._chosen.pop(repr(kernel.graph), None)
        self._chosen[repr(kernel.graph)] = kernel
        self._kernels, self._shortcuts = {}, Shortcuts()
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

    def _trace(self, kinds: tuple[Kind, ...], constants: Mapping[str, Any]) -> Graph:
        constants = {**self.parameters.constant_defaults, **constants}
        key = (kinds, constants_key(constants))
        if (graph := self._graphs.get(key)) is None:
            graph = trace(self.function, dict(zip(self.parameters.names, kinds)), constants)
            graph = remember(
                self._graphs, key, replace(graph, defaults=tuple(self.parameters.defaults.items()))
            )
        return graph

    def _kernel(
        self, args: Sequence[Any], constants: Mapping[str, Any], target: Target | str | None
    ) -> Kernel:
        kinds, resolved = self._kinds(args), resolve_target(target)
        key = (kinds, constants_key(constants), resolved, target is None)
        if (kernel := self._kernels.get(key)) is None:
            if (kernel := self._chosen_for(args, kinds, constants)) is None:
                plain = Schedule(self._trace(kinds, constants))
                kernel = Kernel(default_schedule(plain, resolved), resolved)
            remember(self._kernels, key, kernel := kernel if target is None else kernel.on(resolved))
        return kernel

    def _chosen_for(
        self, args: Sequence[Any], kinds: tuple[Kind, ...], constants: Mapping[str, Any]
    ) -> Kernel | None:
        """The latest kernel given to `use` that takes these arguments and computes the same thing."""
        for text, kernel in reversed(self._chosen.items()):
            try:
                bind(kernel.graph, args, needs_data=False)
            except ArgumentError:
                continue
            params = kernel.graph.params
            built_for = tuple(
                [spec_of(p) if isinstance(p, Buffer) else kind for p, kind in zip(params, kinds)]
            )
            if repr(self._trace(built_for, constants)) == text:
                return kernel
        return None


def program(function: Callable[..., Any]) -> Program:
    """Turn a function of tensors into a Program."""
    return function if isinstance(function, Program) else Program(function)
