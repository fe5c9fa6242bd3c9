"""`SizedKernel`: kernels that were tuned at several values of symbolic sizes, used as one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from workbench.api.schedule import Schedule
from workbench.auto import default_schedule
from workbench.errors import ArgumentError, ScheduleError
from workbench.frontend.graph import Graph
from workbench.runtime import ScheduledKernel, resolve_target
from workbench.runtime.binding import bind, placeholders, takes
from workbench.runtime.kernel import CachedCalls
from workbench.runtime.launcher.call_cache import CallCache, remember
from workbench.runtime.launcher.exported import ExportedBySize
from workbench.runtime.launcher.nearest import Point, nearest_first
from workbench.runtime.launcher.signature import Signature, Sizes
from workbench.runtime.layout_choice import with_layouts
from workbench.runtime.variants import exported_by_size
from workbench.targets import Target


def describe_point(names: Sequence[str], point: Point) -> str:
    return ", ".join(f"{name} = {value}" for name, value in zip(names, point))


def _of_nearest(method: str) -> Callable[..., Any]:
    """A method of `Kernel`, taken on the kernel that its arguments run."""

    def forwarded(self: SizedKernel, /, *args: Any, **named: Any) -> Any:
        own = {name: value for name, value in named.items() if name in self.signature.declared_names}
        return getattr(self.kernel_for(*args, **own), method)(*args, **named)

    forwarded.__name__, forwarded.__doc__ = method, getattr(ScheduledKernel, method).__doc__
    return forwarded


@dataclass(eq=False, repr=False)
class SizedKernel(CachedCalls):
    """A kernel for each tuned value of the symbolic sizes. A call runs that of the nearest value by ratio.

    Each is normally one symbolic kernel, compiled once. At sizes for which its trace does not hold, as when
    it had to be tuned with numbers, its steps are built and compiled anew.
    """

    signature: Signature  # with the sizes symbolic, and no preconditions
    names: tuple[str, ...]  # of the sizes, in the order of a point's values
    kernels: Mapping[Point, ScheduledKernel]
    graph_at: Callable[[Sizes], Graph]  # traces the program with numbers for its sizes
    _by_sizes: dict[Point, ScheduledKernel] = field(default_factory=dict, init=False)
    _calls: CallCache = field(default_factory=CallCache, init=False)

    @property
    def name(self) -> str:
        return self.signature.name

    @property
    def target(self) -> Target:
        return next(iter(self.kernels.values())).target

    @property
    def graph(self) -> Graph:
        """The trace that the first kernel was built from."""
        return next(iter(self.kernels.values())).graph

    @property
    def fingerprint(self) -> str:
        return self.graph.fingerprint

    def __repr__(self) -> str:
        return f"<SizedKernel {self.name}: tuned at {'; '.join(self._described(self.kernels))}>"

    def run(self, args: Sequence[Any], out: Any, calls: CallCache) -> Any:
        return self.kernel_for(*args).run(args, out, calls)

    def kernel_for(self, /, *args: Any, **named: Any) -> ScheduledKernel:
        """The kernel that these arguments run: the nearest whose schedule is legal at their sizes."""
        call = bind(
            self.signature, args if args or named else placeholders(self.signature), named, needs_data=False
        )
        point = tuple([call.sizes[name] for name in self.names])
        return self._by_sizes.get(point) or remember(self._by_sizes, point, self._choose(point, call.given))

    check, simulate, predict, profile = map(_of_nearest, ("check", "simulate", "predict", "profile"))
    trace, prepare, time, variant_for = map(_of_nearest, ("trace", "prepare", "time", "variant_for"))

    def on(self, target: Target | str | None) -> SizedKernel:
        """The same kernels, built for another target."""
        resolved = resolve_target(target)
        return replace(self, kernels={point: kernel.on(resolved) for point, kernel in self.kernels.items()})

    @property
    def source(self) -> str:
        """The CUDA C++ of all the kernels, as `export` writes it."""
        return self._exported()[0]

    def export(self, folder: str | os.PathLike[str]) -> tuple[Path, Path]:
        """Write one `.cu` file with all the kernels, and a Python launcher that picks the nearest."""
        from workbench.runtime.export import export

        return export(*self._exported(), self.target, Path(folder))

    def _exported(self) -> tuple[str, ExportedBySize]:
        if fixed := [point for point, kernel in self.kernels.items() if not kernel.graph.sizes]:
            reason = f"its schedule for {self._described(fixed)[0]} is built anew for each size"
            fix = "take the kernel for one size, as in result.best.kernel_for(*args)"
            raise ArgumentError("export", f"{self.name} for all sizes", reason, fix)
        variants = {point: kernel.variants for point, kernel in self.kernels.items()}
        return exported_by_size(self.names, variants, self.target)

    def _described(self, points: Iterable[Point]) -> list[str]:
        return [describe_point(self.names, point) for point in points]

    def _choose(self, point: Point, args: Sequence[Any]) -> ScheduledKernel:
        """The nearest schedule that is legal at these sizes, or else the default one for them."""
        sizes = dict(zip(self.names, point))
        for tuned_at in nearest_first(self.kernels, point):
            kernel = self.kernels[tuned_at]
            retraced = None if takes(kernel.signature, args) else self.graph_at(sizes)
            with suppress(ScheduleError, ArgumentError):
                if retraced:
                    return kernel.with_schedule(Schedule(retraced).apply(kernel.schedule.to_json()))
                if kernel.graph.sizes:
                    kernel.variants.select(sizes, frozenset())  # it raises if a launch would be too large
                return kernel
        plain = with_layouts(Schedule(self.graph_at(sizes)), self.signature.orders)
        return ScheduledKernel(default_schedule(plain, self.target), self.target)
