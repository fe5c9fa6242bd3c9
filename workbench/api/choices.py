"""The kernels that `Program.use` was given, and which of them a call runs."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

from workbench.api.parameters import Kind
from workbench.api.sized_kernel import SizedKernel
from workbench.errors import ArgumentError, ProgramError
from workbench.frontend.graph import Graph
from workbench.ir import Buffer
from workbench.runtime import ScheduledKernel
from workbench.runtime.binding import bind, mismatched_inputs, spec_of, takes
from workbench.runtime.descriptions import signature_of

Choice = ScheduledKernel | SizedKernel


class Choices:
    """One program's chosen kernels, oldest first. A later one for the same arguments replaces an earlier."""

    def __init__(self) -> None:
        self._chosen: dict[Hashable, Choice] = {}
        self._has_warned = False
        self.speaker = self  # programs that act as one share it, and so warn once

    def add(self, choice: Choice) -> None:
        key = (type(choice) is SizedKernel, choice.fingerprint, *choice.signature.orders.items())
        self._chosen.pop(key, None)
        self._chosen[key], self._has_warned = choice, False

    def kernel_for(
        self, args: Sequence[Any], kinds: tuple[Kind, ...], trace: Callable[[tuple[Kind, ...]], Graph]
    ) -> ScheduledKernel | None:
        """The latest that takes these arguments and computes the same thing, one for their layouts first."""
        fitting = []
        for choice in reversed(self._chosen.values()):
            graph = choice.graph
            # An edited program may no longer take symbolic sizes.
            with suppress(ArgumentError, ProgramError):
                call = bind(choice.signature, args, needs_data=False)
                built_for = [spec_of(p) if isinstance(p, Buffer) else k for p, k in zip(graph.params, kinds)]
                if trace(tuple(built_for)).identity == graph.identity:
                    fitting.append((sum(o is not None for o in mismatched_inputs(call).values()), choice))
        if not fitting:
            return None
        _, choice = min(fitting, key=lambda pair: pair[0])
        return choice.kernel_for(*args) if isinstance(choice, SizedKernel) else choice

    def warn_of_default(self, graph: Graph, args: Sequence[Any], stacklevel: int) -> None:
        """Say that a call fits none of the kernels, if there are any. It is said once after each `add`."""
        if self.speaker._has_warned or not self._chosen or graph.sizes:
            return
        self.speaker._has_warned, latest = True, next(reversed(self._chosen.values())).signature
        given = signature_of(graph).params_text
        if takes(latest, args):
            why = "the constants differ, or the program has been edited"
            fix = "Tune it again, with sizes= if its shapes vary."
        else:
            why = f"the latest takes ({latest.params_text})"
            fix = "To serve every size, tune specs with a symbolic one, as with sizes={n: [1, 64, 4096]}."
        fact = f"{graph.name}({given}) runs the default schedule, as no kernel given to `use` fits it"
        warnings.warn(f"{fact}: {why}. {fix}", stacklevel=stacklevel + 1)
