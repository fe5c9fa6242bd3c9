"""The results of one search for each of several sizes, as a table and a plot."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.display import styled
from workbench.errors import ArgumentError, KernelError, ScheduleError
from workbench.search.results import Result
from workbench.search.space.labels import describe
from workbench.search.stopping.search_limits import Ending
from workbench.search.trials import OK

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_INTERRUPTED = "The sweep was interrupted."


@dataclass(repr=False, eq=False)
class Sweep:
    """What `wb.sweep` returns: a result for each size, with a table and a plot of them."""

    name: str
    sizes: list[Any]
    results: dict[Any, Result]
    failures: dict[Any, str]  # why a size has no result
    interrupted: bool = False

    @classmethod
    def of(cls, name: str, sizes: Iterable[Any], search: Callable[[Any], Result]) -> Sweep:
        """Search at each size in turn, until Ctrl-C or `stop`. A size with no valid kernel is a failure."""
        report = cls(name, [], {}, {})
        try:
            for size in dict.fromkeys(sizes):
                try:
                    result = search(size)
                    report.interrupted = result.ending in (Ending.STOPPED, Ending.INTERRUPTED)
                    report.name = name or result.name
                    if result.winner:  # it raises if the search was cut short before it had one
                        report.results[size] = result
                except (KernelError, ScheduleError) as error:
                    report.failures[size] = error.reason
                report.sizes.append(size)
                if report.interrupted:
                    break
        except KeyboardInterrupt:
            report.interrupted = True
        return report

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each size."""
        columns = ["size", "time_ms", "default_ms", "speedup", "config", "trials", "status", "time_source"]
        return pd.DataFrame([self._row(size) for size in self.sizes], columns=columns)

    def _row(self, size: Any) -> dict[str, Any]:
        if size in self.failures:
            return {"size": size, "status": self.failures[size]}
        result = self.results[size]
        return {
            "size": size,
            "time_ms": result.time_ms,
            "default_ms": result.speedup and result.speedup * result.time_ms,
            "speedup": result.speedup,
            "config": f"the default {result.noun}" if result.default_won else describe(result.config),
            "trials": len(result.trials),
            "status": OK,
            "time_source": str(result.time_source),
        }

    def plot(self) -> Figure:
        """The default and the tuned time at each size."""
        from workbench.search import plots

        if not self.results:
            raise ArgumentError("plot", f"the sweep of {self.name}", "no size has a result", "read its frame")
        first = next(iter(self.results.values()))
        figure, axes = plots.new_plot(f"{self.name} by size", "size", plots.time_label(first.time_source))
        numeric = all(isinstance(size, Real) and float(size) > 0 for size in self.sizes)
        frame = self.frame.sort_values("size") if numeric else self.frame
        positions = frame["size"] if numeric else range(len(frame))
        axes.plot(positions, frame["default_ms"], "s--", color=plots.GREY, label=f"default {first.noun}")
        axes.plot(positions, frame["time_ms"], "o-", color=plots.BLUE, label="tuned")
        axes.set(xscale="log" if numeric else "linear", yscale="log")
        axes.set_xticks(positions, list(map(plots.plain, frame["size"])))
        axes.set_xticks([], minor=True)
        plots.readable_ticks(axes.yaxis, axes.get_ylim())
        axes.legend(frameon=False, labelcolor=plots.INK)
        return figure

    def __repr__(self) -> str:
        table = self.frame.to_string(index=False, float_format="{:.4g}".format)
        return table + f"\n{_INTERRUPTED}" * self.interrupted

    def _repr_html_(self) -> str:
        table = self.frame.to_html(index=False, float_format="{:.4g}".format, na_rep="", border=0)
        return styled(table + f"<p>{_INTERRUPTED}</p>" * self.interrupted)
