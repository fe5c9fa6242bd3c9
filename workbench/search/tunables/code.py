"""Hand-written code as something to tune: its space builds the kernels, and `against` is its reference."""

import hashlib
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from workbench.api import IRCode
from workbench.errors import ArgumentError
from workbench.runtime import Kernel, resolve_target
from workbench.runtime.binding import bind, placeholders
from workbench.runtime.verify.oracles import Oracle, require_function
from workbench.search.space.knobs import MalformedSpace, Space, checked_space, configure, run_space
from workbench.search.tunables.references import reference_hash
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target

_MOST_TRIES = 200  # random configurations, in search of a legal one when the knobs' defaults are not


def _require_kernel(build: Any) -> None:
    if build is None:
        raise ArgumentError("build", "this configuration", "the space rules it out", "choose other values")
    if not isinstance(build, Kernel):
        reason = f"it returned {type(build).__name__}, not a kernel"
        raise MalformedSpace("use", "the space", reason, "return code.build(...), or None to rule one out")


@dataclass(frozen=True)
class _DefaultKernel:
    """The default kernel as the reference function, for when the user gives no `against`."""

    kernel: Kernel
    __name__ = "the default kernel"

    def __call__(self, *args: Any) -> Any:
        return self.kernel(*args)


class TunableCode(Tunable):
    """Code with a `build` method. Without `against`, candidates must agree with the default kernel."""

    def __init__(self, code: IRCode, args: Sequence[Any], named: Mapping[str, Any], space: Any) -> None:
        named = dict(named)
        self.code, self.against = code, named.pop("against", None)
        self.own_space = None if space is None else checked_space(space, _require_kernel)
        self._defaults: dict[Target, Kernel] = {}
        self.signature = self.default(resolve_target("sim")).signature
        require_function(self.against, "tune", self.name)
        call = bind(
            self.signature, args if args or named else placeholders(self.signature), named, needs_data=False
        )
        self.args, self._sizes = tuple(call.given), call.sizes

    @cached_property
    def identity(self) -> tuple[str, str]:
        """Identify by signature and reference. The code is left out, as each trial stores its own digest."""
        reference = self.against or self.default(resolve_target("sim"))
        results = ", ".join(f"{result.name}: {result.text}" for result in self.signature.results)
        text = f"{self.name}({self.signature.params_text}) -> ({results}) at {self._sizes}"
        text += f" against {reference_hash(reference)}"
        return text, hashlib.sha256(text.encode()).hexdigest()[:20]

    def base(self, target: Target) -> IRCode:
        return replace(self.code, target=target)

    def kernel_of(self, build: Kernel, target: Target) -> Kernel:
        if (build.signature.params, build.signature.outputs) != (
            self.signature.params,
            self.signature.outputs,
        ):
            reason = "its parameters or outputs are not those of the default kernel"
            raise ArgumentError("build", self.name, reason, "give all configurations the same ones")
        return build.on(target)

    def oracle(self, target: Target) -> Oracle:
        default = self.default(target).on(target)
        return default.oracle(self._sizes, self.against or _DefaultKernel(default.for_worker()))

    def default(self, target: Target) -> Kernel:
        """The kernel for the knobs' defaults or, if those are illegal, for a legal seeded random draw."""
        if target not in self._defaults:
            space, base, draw = self.space(target), self.base(target), random.Random(0)
            first = configure(space, base)
            drawn = (
                run_space(space, base, lambda knob: draw.choice(knob.labels)) for _ in range(_MOST_TRIES)
            )
            point = next((point for point in chain([first], drawn) if not point.error), first)
            if point.error:
                raise point.error
            self._defaults[target] = point.returned
        return self._defaults[target]

    def derived_space(self, target: Target) -> Space:
        return lambda code, knob: code.build()
