"""A program with symbolic sizes as something to tune, at one value for each of them."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from workbench import ir
from workbench.api import Program, Schedule
from workbench.api.sized_kernel import describe_point
from workbench.auto.typical_sizes import expecting
from workbench.frontend import Spec
from workbench.passes import may_overflow_up_to
from workbench.runtime.binding import bind
from workbench.runtime.descriptions import signature_of
from workbench.runtime.launcher.signature import Sizes
from workbench.runtime.verify.oracles import GraphOracle
from workbench.search.space.knobs import Space
from workbench.search.tunables.program import TunableProgram
from workbench.search.tunables.tunable import Tunable
from workbench.targets import Target

_HEADING = re.compile(r"at (\[\[.*?\]\]): def ")  # of the text under which a journal keeps such a search


def with_values(arg: Any, sizes: Sizes) -> Any:
    """The argument with numbers for its symbolic sizes, if it is a spec."""
    if not isinstance(arg, Spec):
        return arg
    return replace(arg, shape=tuple([max(ir.evaluate_size(extent, sizes), 0) for extent in arg.extents()]))


def sizes_in_identity(text: str, program: str) -> Sizes:
    """The values that a stored study was tuned at. There are none unless it is this program's, by size."""
    heading = _HEADING.match(text)
    return dict(json.loads(heading[1])) if heading and text.startswith(f"{program}(", heading.end()) else {}


class TunableAtSizes(TunableProgram):
    """Its candidates are symbolic kernels, which are planned for, checked at and timed at `sizes`.

    With `is_fixed` the program is traced with those numbers, for when no symbolic kernel can be built.
    """

    def __init__(
        self,
        program: Program,
        specs: Sequence[Any],  # the run-time arguments in order
        constants: Mapping[str, Any],
        space: Any,
        sizes: Sizes,
        is_fixed: bool = False,
    ) -> None:
        args = tuple([with_values(spec, sizes) for spec in specs])
        super().__init__(program, args if is_fixed else specs, constants, space)
        self.specs, self.args, self.sizes, self.is_fixed = specs, args, sizes, is_fixed
        self.given = tuple(specs)
        self.own_space = self.own_space and self._planned(self.own_space)  # it may call on the derived one

    @property
    def title(self) -> str:
        return f"{self.name} at {describe_point(list(self.sizes), tuple(self.sizes.values()))}"

    @property
    def identity(self) -> tuple[str, str]:
        text, fingerprint = super().identity
        values = json.dumps(sorted(self.sizes.items()))
        return f"at {values}: {text}", f"{fingerprint} at {values}"

    def oracle(self, target: Target) -> GraphOracle:
        return GraphOracle(self.graph, {} if self.is_fixed else self.sizes)

    def default(self, target: Target) -> Schedule:
        with expecting(self.sizes):
            return super().default(target)

    def derived_space(self, target: Target) -> Space:
        with expecting(self.sizes):
            return self._planned(super().derived_space(target))

    def _planned(self, space: Space) -> Space:
        def planned(schedule: Any, knob: Any) -> Any:
            with expecting(self.sizes):
                return space(schedule, knob)

        return planned

    def _oracle_for(self, args: tuple[Any, ...]) -> GraphOracle:
        """The symbolic dimensions stay symbolic, so that the smaller problem runs the same kind of code."""
        if self.is_fixed:
            return super()._oracle_for(args)

        def shrunk(spec: Spec, arg: Spec) -> Spec:
            pairs = zip(spec.shape, arg.shape)
            return replace(spec, shape=tuple([new if isinstance(old, int) else old for old, new in pairs]))

        specs = [shrunk(spec, arg) if isinstance(spec, Spec) else arg for spec, arg in zip(self.specs, args)]
        graph = self.program.graph(*specs, **self.constants)
        return GraphOracle(graph, bind(signature_of(graph), args, needs_data=False).sizes)

    def fault_at_full_size(self, kernel: Any) -> str:
        """Indices are widened as a call's sizes need, unless the space fixed their width."""
        largest = max(self.sizes.values())
        if kernel.index_bits == 32 and any(may_overflow_up_to(f, largest) for f in kernel.functions):
            return f"failed: 32-bit overflow: an index may not fit for sizes up to {largest:,}"
        return super().fault_at_full_size(kernel)

    def at_other_sizes(self) -> list[Tunable]:
        """One more than each value, which adds a partial tile, and 1, which fills no tile."""
        if self.is_fixed:
            return []
        others = [{name: size + 1 for name, size in self.sizes.items()}, dict.fromkeys(self.sizes, 1)]
        # The caller's indices may be out of range at another size, so test inputs stand in for all arrays.
        specs = [
            Spec(tuple(arg.shape), param.dtype, order=self.signature.orders.get(param.name, ()))
            if isinstance(param, ir.Buffer)
            else arg
            for param, arg in zip(self.graph.params, self.specs)
        ]
        return [
            TunableAtSizes(self.program, specs, self.constants, None, sizes)
            for sizes in others
            if sizes != self.sizes
        ]
