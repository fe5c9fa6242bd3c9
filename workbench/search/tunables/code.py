"""Hand-written IR, CUDA or PTX as something to tune: its space builds the kernels."""

import hashlib
import random
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from workbench import sim
from workbench.api import HandwrittenCode, IRCode
from workbench.cuda.handwritten import CompileError
from workbench.errors import ArgumentError, Error, KernelError, ScheduleError, SetupError
from workbench.runtime import HandwrittenKernel, Kernel, resolve_target
from workbench.runtime.binding import bind, placeholders
from workbench.runtime.launcher.signature import ArrayParam
from workbench.runtime.launcher.structs import put_together
from workbench.runtime.verify.aliasing import overlapping_groups
from workbench.runtime.verify.oracles import Oracle, require_function
from workbench.search.space.knobs import Knob, MalformedSpace, Space, checked_space, configure, run_space
from workbench.search.space.labels import Label, Labels
from workbench.search.space.search_space import LabelsKey, key_of
from workbench.search.trials import Trial
from workbench.search.tunables.references import reference_hash
from workbench.search.tunables.tunable import Tunable
from workbench.sim.ptx.profiler.array_uses import PointerUses
from workbench.targets import Target
from workbench.wording import counted

# If the knobs' defaults are illegal, the search for a legal configuration ends after this many random
# draws, or this many failed compilations.
_MOST_TRIES, _MOST_COMPILED = 1000, 16
_EXAMPLE = 'def space(code, knob): return code.build(grid, block, defines={"TILE": knob("tile", [16, 32])})'
_IR_EXAMPLE = 'def space(code, knob): return code.build(tile=knob("tile", [16, 32]))'


class Excluded(ArgumentError):
    """The space returned None."""


@dataclass(frozen=True)
class _DefaultKernel:
    """The default kernel as the reference function, for when the user gives no `against`."""

    kernel: Kernel
    __name__ = "the default kernel"

    def __call__(self, *args: Any) -> Any:
        try:
            return copy(self.kernel)(*args)  # a copy starts with fresh `__device__` variables
        except KernelError as error:
            fix = "correct it, make another configuration the knobs' default, or pass `against`"
            raise KernelError("compare with", self.__name__, reason_with_line(error), fix) from None


def reason_with_line(error: Error) -> str:
    """An error's reason, after the line of the user's source that it blames, if any."""
    line = getattr(error, "line", None)
    return error.reason if line is None else f"line {line}: {error.reason}"


def space_of_kernels(space: Any, code: IRCode | HandwrittenCode) -> Space:
    """A user's space, which raises MalformedSpace if it returns anything but None or such code's kernel."""
    is_cuda = isinstance(code, HandwrittenCode)

    def require_kernel(build: Any) -> None:
        if build is None:
            raise Excluded("build", "this configuration", "the space rules it out", "choose other values")
        if not isinstance(build, HandwrittenKernel if is_cuda else Kernel):
            reason = f"it returned {type(build).__name__}, not a kernel of this code"
            raise MalformedSpace(
                "use", "the space", reason, "return code.build(...), or None to rule one out"
            )

    return checked_space(space, require_kernel, _EXAMPLE if is_cuda else _IR_EXAMPLE)


def first_legal(space: Space, code: Any, check: Callable[[Kernel], None] = lambda kernel: None) -> Kernel:
    """The kernel for the knobs' defaults or, if that is illegal or fails `check`, for a seeded draw."""
    draw, point, errors = random.Random(0), configure(space, code), dict[LabelsKey, Error]()
    drawn: Labels = {}

    def choose(knob: Knob) -> Label:
        drawn[knob.name] = draw.choice(knob.labels)
        if known := errors.get(key_of(drawn)):  # building it again may mean compiling it again
            raise known.with_traceback(None)
        return drawn[knob.name]

    for _ in range(_MOST_TRIES):
        try:
            if point.error:
                raise point.error
            check(point.returned)
            return point.returned
        except SetupError:
            raise
        except Excluded:
            pass
        except Error as error:
            errors.setdefault(key_of(point.labels), error)
        if not point.labels or (isinstance(code, HandwrittenCode) and len(errors) >= _MOST_COMPILED):
            break
        drawn.clear()
        point = replace(run_space(space, code, choose), labels=dict(drawn))
    reason = "for every configuration that was tried, the space rules it out"
    fix = "make the knobs' defaults a legal configuration, for which the space returns code.build(...)"
    raise next(iter(errors.values()), ArgumentError("build", "a kernel", reason, fix))


def _writable(arg: Any) -> Any:
    return np.array(arg) if isinstance(arg, np.ndarray) and not arg.flags.writeable else arg


class TunableCode(Tunable):
    """Code with a `build` method. Without `against`, candidates must agree with the default kernel."""

    def __init__(
        self, code: IRCode | HandwrittenCode, args: Sequence[Any], named: Mapping[str, Any], space: Any
    ) -> None:
        self._request = args, named, space
        named, self._is_cuda = dict(named), isinstance(code, HandwrittenCode)  # or PTX, as opposed to IR
        self.code, self.against = code, named.pop("against", None)
        self._tolerances: dict[str, Any] = {}
        if isinstance(code, HandwrittenCode):
            if space is None:
                reason = "CUDA and PTX have no grid or block until a `space` gives them one"
                raise ArgumentError(
                    "search", code.name or "this code", reason, f"pass one, as in `{_EXAMPLE}`"
                )
            self._tolerances = {name: named.pop(name, None) for name in ("rtol", "atol")}
            self.has_costly_builds, self.sanitizes = True, bool(named.pop("sanitize", True))
        self.own_space = None if space is None else space_of_kernels(space, code)
        self._given, self._named = args, named
        self._defaults: dict[Target, Kernel] = {}
        self._first = self.default(resolve_target("sim"))
        signature = self._first.signature
        call = bind(signature, args if args or named else placeholders(signature), named, needs_data=False)
        if self._is_cuda:
            given = put_together(call.signature, list(map(_writable, call.given)))
            call = bind(signature, given, needs_data=False)
        self.signature, self.args, self._call = call.signature, tuple(call.given), call
        require_function(self.against, "tune", self.name)

    @property
    def name(self) -> str:
        """The kernel's name without a template's arguments, since the space may choose those."""
        return self.signature.name.partition("<")[0]

    @cached_property
    def identity(self) -> tuple[str, str]:
        """Identify by signature and reference. The code is left out, as each trial stores its own digest."""
        results = ", ".join(f"{result.name}: {result.text}" for result in self.signature.results)
        text = f"{self.name}({self.signature.params_text}) -> ({results}) at {self._call.sizes}"
        text += f" against {reference_hash(self.against or self._first)}"
        if self._is_cuda:  # in C, scalars hold the sizes
            values, params = self._call.values, self.signature.params
            scalars = [values[p.name].tobytes().hex() for p in params if not isinstance(p, ArrayParam)]
            shared = sorted(sorted(g.items()) for g in overlapping_groups(self._call.inputs) if len(g) > 1)
            tolerances = list(self._tolerances.values())
            text += f" with {scalars}, overlaps {shared}, tolerances {tolerances}, sanitize={self.sanitizes}"
        return text, hashlib.sha256(text.encode()).hexdigest()[:20]

    def with_source(self, text: str) -> Self:
        """The same search of an edit of the CUDA or PTX."""
        assert isinstance(self.code, HandwrittenCode)
        return type(self)(self.code.with_source(text), *self._request)

    def check(self, kernel: Kernel) -> sim.Report:
        if self._is_cuda and not (self.sanitizes or kernel.target.simulated):
            raise ArgumentError("check", self.name, "`sanitize` is False", "leave that argument out")
        return kernel.check(*self.call_args, against=self.against, **self._tolerances)

    def base(self, target: Target) -> IRCode | HandwrittenCode:
        return replace(self.code, target=target)

    def kernel_of(self, build: Kernel, target: Target) -> Kernel:
        if self._is_cuda:  # a template's arguments may change the parameters' types
            bind(build.signature, self.call_args, needs_data=False)
        elif (build.signature.params, build.signature.outputs) != (
            self.signature.params,
            self.signature.outputs,
        ):
            reason = "its parameters or outputs are not those of the default kernel"
            raise ArgumentError("build", self.name, reason, "give all configurations the same ones")
        return build.on(target)

    def code_of(self, kernel: Any) -> tuple[Any, ...]:
        """CUDA is compared by its PTX, so a define that changes nothing gives no new candidate."""
        if not self._is_cuda:
            return super().code_of(kernel)
        entry, launch = kernel.entry, (kernel.grid, kernel.block, kernel.shared)
        options = entry.cuda.source.options if entry.cuda else ()
        return entry.ptx, entry.mangled_name, options, launch, sorted(kernel.variants.symbols.items())

    def status_of(self, error: Error) -> str:
        if self._is_cuda and isinstance(error, CompileError):
            return f"compile error: {reason_with_line(error)}"
        return (
            f"exceeds a limit: {error.reason}" if self._is_cuda and isinstance(error, ScheduleError) else ""
        )

    def unread_arguments(self, kernel: Any) -> frozenset[int]:
        if not self._is_cuda:
            return frozenset()
        arrays = (at for at, param in enumerate(self.signature.params) if isinstance(param, ArrayParam))
        return frozenset(arrays) - self._pointer_uses(kernel).read - self._pointer_uses(self._first).read

    def _pointer_uses(self, kernel: Any) -> PointerUses:
        return kernel.pointer_uses(bind(kernel.signature, self.call_args, needs_data=False))

    def caveats(self, trials: Sequence[Trial]) -> list[str]:
        found = []
        if not self.against and (wrong := sum(trial.status.startswith("wrong result") for trial in trials)):
            found.append(
                f"the default kernel disagrees with {counted(wrong, 'candidate')}, and may be the one "
                "that is wrong; pass `against` to find out"
            )
        variables = self._pointer_uses(self._first).written_variables if self._is_cuda else ()
        if any(not name.startswith(("$", "__")) for name in variables):  # those are the compiler's own
            found.append("the kernel may write `__device__` variables, and only arrays were compared")
        return found

    def oracle(self, target: Target) -> Oracle:
        default = self.default(target).on(target)
        against = self.against or _DefaultKernel(default.for_worker())
        if self._is_cuda:
            # The default's arithmetic sets the tolerance, so that no candidate can widen its own.
            return replace(default.oracle({}, against), signature=self.signature, **self._tolerances)
        return default.oracle(self._call.sizes, against)

    def default(self, target: Target) -> Kernel:
        """The kernel of the knobs' defaults, or of another configuration if those are illegal."""
        if target not in self._defaults:
            self._defaults[target] = first_legal(self.space(target), self.base(target), self._fit_arguments)
        return self._defaults[target]

    def _fit_arguments(self, kernel: Kernel) -> None:
        if self._is_cuda:
            bind(kernel.signature, self._given, self._named, needs_data=False)

    def derived_space(self, target: Target) -> Space:
        return lambda code, knob: code.build()
