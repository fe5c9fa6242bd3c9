"""`sizes=`: reading it, and running one search for each value of a program's symbolic sizes."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from numbers import Integral
from typing import Any

from workbench import ir
from workbench.api import Program
from workbench.api.sized_kernel import SizedKernel
from workbench.errors import ArgumentError, Error, KernelError, ProgramError, ScheduleError, suggest
from workbench.frontend import Graph, Spec
from workbench.runtime.binding import bind, spec_of
from workbench.runtime.descriptions import array_of
from workbench.runtime.launcher.nearest import Point
from workbench.runtime.launcher.signature import Sizes
from workbench.search.results import NATURAL_ENDINGS, Result
from workbench.search.sized_results import SizedResult
from workbench.search.stopping.search_limits import Ending, SearchLimits
from workbench.search.sweep_results import Sweep
from workbench.search.tunables.sized_program import TunableAtSizes, with_values

_NOTABLE_GAIN = 1.25


def symbols_among(args: Iterable[Any]) -> tuple[str, ...]:
    """The names of the symbolic sizes in the specs among these arguments, as they first appear."""
    extents = [extent for arg in args if isinstance(arg, Spec) for extent in arg.extents()]
    return tuple(
        dict.fromkeys(name for extent in extents for name in sorted(v.name for v in extent.variables))
    )


@dataclass
class SizedCall:
    """A program, and arguments among which are specs with symbolic sizes. `step` is the verb for errors."""

    step: str
    program: Program
    specs: Sequence[Any]  # the run-time arguments in order
    constants: Mapping[str, Any]
    space: Any
    why_fixed: str = ""

    @classmethod
    def of(
        cls, step: str, subject: Any, args: Sequence[Any], named: Mapping[str, Any], space: Any, sizes: Any
    ) -> "SizedCall | None":
        """The call, or None if it has neither a symbolic size nor `sizes`."""
        is_program = isinstance(subject, Program)
        if sizes is None and not (is_program and symbols_among([*args, *named.values()])):
            return None
        if not is_program:
            fix = "pass a function that is decorated with @wb.program, or tune size by size with wb.sweep"
            raise ArgumentError(step, f"a {type(subject).__name__} with sizes=", "it is not a program", fix)
        space = None if isinstance(space, str) and space == "auto" else space
        call = cls(step, subject, [*args, *named.values()], {}, space)
        if not call.names:
            fix = 'pass specs such as wb.spec((sympy.Symbol("n"), 128))'
            if "sizes" in (*subject.parameters.names, *subject.parameters.constants):
                fix = "pass the program's own `sizes` in constants={...}"
            raise call.error("sizes= is given, and no argument has a symbolic size", fix)
        return call._flattened(args, named, sizes)

    def _flattened(self, args: Sequence[Any], named: Mapping[str, Any], sizes: Any) -> "SizedCall":
        """The call on the plain program that does the work, with its run-time arguments in order."""
        try:
            program, args, named = self.program.flattened(args, named)
        except ProgramError:  # PyTorch's tracer needs numbers to find the weights
            values = dict(zip(self.names, self.points(sizes)[-1]))
            fixed = [with_values(arg, values) for arg in self.specs]
            symbolic = {id(new): old for new, old in zip(fixed, self.specs)}
            program, args, named = self.program.flattened(
                fixed[: len(args)], dict(zip(named, fixed[len(args) :]))
            )
            args = [symbolic.get(id(arg), arg) for arg in args]
        specs, constants = program.parameters.split(tuple(args), dict(named))
        return replace(self, program=program, specs=specs, constants=constants)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return symbols_among(self.specs)

    def error(self, reason: str, fix: str = "") -> ArgumentError:
        example = ", ".join(f"{name!r}: [1, 64, 4096]" for name in self.names)
        fix = fix or f"say which values matter, as in sizes={{{example}}}"
        return ArgumentError(self.step, self.program.name, reason, fix)

    def points(self, sizes: Any) -> list[Point]:
        """All combinations of the values that a mapping lists, or those of each mapping in a list."""
        if sizes is None:
            raise self.error(f"it has the symbolic size {self.names[0]}, and a kernel is timed at a number")
        grids = sizes if isinstance(sizes, list | tuple) and sizes else [sizes]
        return sorted({point for grid in grids for point in product(*self._values(grid))})

    def _values(self, grid: Any) -> list[list[int]]:
        if not isinstance(grid, Mapping):
            raise self.error("sizes= does not map symbols to their values")
        given: dict[str, list[int]] = {}
        for key, values in grid.items():
            name = getattr(key, "name", key)
            if name not in self.names:
                raise self.error(f"sizes= names {key}, which no spec has", suggest(name, self.names))
            if name in given:
                raise self.error(f"sizes= names {name} twice", "keep one")
            listed = (
                list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
            )
            for value in listed:
                if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < 1:
                    reason = f"sizes= gives {name} the value {value!r}"
                    raise self.error(reason, "list whole numbers from 1 up; the least of them serves 0 too")
            given[name] = list(map(int, listed))
        if lacking := [name for name in self.names if not given.get(name)]:
            raise self.error(f"sizes= gives no value for {lacking[0]}")
        return [given[name] for name in self.names]

    def tunables(self, point: Point) -> Iterator[TunableAtSizes]:
        """The program at these values: symbolic if such a trace holds there, and then with fixed sizes."""
        sizes = dict(zip(self.names, point))
        at_point = partial(TunableAtSizes, self.program, self.specs, self.constants, self.space, sizes)
        try:
            symbolic = at_point()
            bind(symbolic.signature, symbolic.args, needs_data=False)
        except (ProgramError, ArgumentError, TypeError) as error:
            whole = {extent for spec in self.specs if isinstance(spec, Spec) for extent in spec.extents()}
            if not set(self.names) <= {extent.name for extent in whole if isinstance(extent, ir.Var)}:
                raise  # no call could tell the size's value
            self.note_fixed("it does not trace with a symbolic size", error)
        else:
            yield symbolic
        yield at_point(is_fixed=True)

    def note_fixed(self, why: str, error: Exception | None = None) -> None:
        """Keep the first reason why a value was tuned with numbers for its sizes."""
        self.why_fixed = self.why_fixed or (f"{why}: {getattr(error, 'reason', error)}" if error else why)

    def result(self, sweep: Sweep) -> SizedResult:
        return SizedResult(self.names, sweep, self.why_fixed, self._joined)

    def _joined(self, kernels: Mapping[Point, Any]) -> SizedKernel:
        first = next(iter(kernels.values()))
        params, specs = list(first.signature.params), list(self.specs)
        for place, (param, spec) in enumerate(zip(first.graph.params, self.specs)):
            if isinstance(spec, Spec):  # a kernel that was tuned with numbers has those in its signature
                symbolic = array_of(ir.Buffer(param.name, spec.dtype, spec.extents()))
                params[place] = symbolic._replace(order=params[place].order)
            elif isinstance(param, ir.Buffer):
                specs[place] = spec_of(param)  # so that the kernel keeps none of the caller's arrays alive
        signature = first.signature._replace(params=tuple(params), preconditions=())
        graph_at = partial(_graph_at, self.program, specs, self.constants, first.graph)
        return SizedKernel(signature, self.names, kernels, graph_at)


def _graph_at(
    program: Program, specs: Sequence[Any], constants: Mapping[str, Any], tuned: Graph, sizes: Sizes
) -> Graph:
    """The trace at these sizes. The program must still be the one that gave the `tuned` trace."""
    tuned_for = [spec_of(p) if isinstance(p, ir.Buffer) else spec for p, spec in zip(tuned.params, specs)]
    if program.graph(*tuned_for, **constants).identity != tuned.identity:
        reason = "it must be traced for these sizes, and has been edited since it was tuned"
        raise ArgumentError("call", f"the tuned {program.name}", reason, "tune it again")
    return program.graph(*[with_values(spec, sizes) for spec in specs], **constants)


def _noting_the_cost_of_symbols(result: Result, tunable: TunableAtSizes) -> Result:
    """Add a caveat if the best is well behind what a call would run at this size with nothing tuned."""
    if tunable.is_fixed or not result.fastest or result.ending not in NATURAL_ENDINGS:
        return result
    with suppress(Error):
        args, best = tunable.args, result.best
        fixed = tunable.program.auto_schedule(*args, target=best.target, **tunable.constants).build(
            best.target
        )
        if (gain := best.predict(*args).predicted_ms / fixed.predict(*args).predicted_ms) > _NOTABLE_GAIN:
            caveat = f"the default schedule for just that size is predicted {gain:.1f} times as fast"
            result.caveats = [*result.caveats, f"{caveat}; tune that size by itself, and `use` it afterwards"]
    return result


def tune_at_sizes(
    call: SizedCall,
    sizes: Any,
    limits: SearchLimits,
    search: Callable[[TunableAtSizes, SearchLimits], Result],
) -> SizedResult:
    """Search at each point in turn. Each gets all the trials, and an equal share of the time that is left."""
    points, errors = call.points(sizes), list[Error]()

    def share_of(point: Point) -> SearchLimits:
        share_s = (limits.deadline - time.monotonic()) / (len(points) - points.index(point))
        return SearchLimits(share_s, limits.stop, limits.trial_timeout)

    def search_at(point: Point) -> Result:
        if point != points[0] and limits.ending() is Ending.TIMEOUT:
            raise KernelError("tune", call.program.name, str(Ending.TIMEOUT))
        for tunable in call.tunables(point):
            try:
                return _noting_the_cost_of_symbols(search(tunable, share_of(point)), tunable)
            except (KernelError, ScheduleError, ProgramError, TypeError) as error:
                # A user's space may need numbers, as to unroll a whole loop or to compute with its extent.
                if tunable.is_fixed or call.space is None or isinstance(error, KernelError):
                    errors.extend([error] if isinstance(error, Error) else [])
                    raise
                call.note_fixed("the space takes no symbolic size", error)
        raise AssertionError("the last tunable is fixed")

    sweep = Sweep.of(call.program.name, points, search_at)
    if not sweep.results:
        if errors:
            raise errors[0]
        if sweep.interrupted and limits.ending() is not Ending.STOPPED:
            raise KeyboardInterrupt  # there is no best so far
    return call.result(sweep)
