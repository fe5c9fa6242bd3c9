"""What `wb.tune` returns for symbolic sizes: a result for each tuned value, and one kernel for all sizes."""

from __future__ import annotations

import html
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench.api.sized_kernel import SizedKernel, describe_point
from workbench.display import styled
from workbench.errors import KernelError
from workbench.runtime.launcher.nearest import Point
from workbench.search.results import Result
from workbench.search.storage import table_cells
from workbench.search.sweep_results import Sweep
from workbench.search.trials import COLUMNS
from workbench.wording import counted, listed

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SizedResult:
    """The searches of `wb.tune(..., sizes=...)`.

    `results`, `config`, `time_ms` and `speedup` are dicts by the tuned value. With several symbols, a key is
    a tuple in the order of `names`.
    """

    def __init__(
        self,
        names: tuple[str, ...],
        by_point: Sweep,
        why_fixed: str,  # why some values were tuned with numbers for their sizes, if any were
        join: Callable[[Mapping[Point, Any]], SizedKernel],
    ) -> None:
        self.names, self._by_point, self._why_fixed, self._join = names, by_point, why_fixed, join
        self.name, self.interrupted = by_point.name, by_point.interrupted
        self.results: dict[Any, Result] = self._keyed(by_point.results)
        self.failures: dict[Any, str] = self._keyed(by_point.failures)  # why a value has no result

    def _keyed(self, by_point: Mapping[Point, Any]) -> dict[Any, Any]:
        return {point if len(point) > 1 else point[0]: value for point, value in by_point.items()}

    @cached_property
    def best(self) -> SizedKernel:
        """The best kernels as one, which runs that of the nearest tuned value."""
        if not self.results:
            reason = f"no size has a valid result: {next(iter(self.failures.values()), 'none was tried')}"
            raise KernelError("choose", f"the best of {self.name}", reason, "search for longer")
        return self._join({point: result.best for point, result in self._by_point.results.items()})

    @property
    def config(self) -> dict[Any, dict[str, Any]]:
        return {size: result.config for size, result in self.results.items()}

    @property
    def time_ms(self) -> dict[Any, float]:
        return {size: result.time_ms for size, result in self.results.items()}

    @property
    def speedup(self) -> dict[Any, float | None]:
        """At each value, the time of the default schedule for that value over the winner's."""
        return {size: result.speedup for size, result in self.results.items()}

    @property
    def measured(self) -> bool:
        return any(result.measured for result in self.results.values())

    @cached_property
    def _columns(self) -> list[str]:
        """The name of each size's column, which is its own unless a knob or a figure has that."""
        knobs = [knob for result in self.results.values() for knob in result.knobs]
        taken = {*COLUMNS, *self._by_point.frame.columns.drop("size"), *knobs}
        return [f"size {name}" if name in taken else name for name in self.names]

    @cached_property
    def frame(self) -> pd.DataFrame:
        """A row for each trial of each search, with a column for each symbolic size."""
        frames = [
            result.frame.assign(**dict(zip(self._columns, point)))
            for point, result in self._by_point.results.items()
        ]
        whole = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=self._columns)
        knobs = [name for name in whole if name not in (*self._columns, *COLUMNS)]
        return whole[[*self._columns, *knobs, *(name for name in whole if name in COLUMNS)]]

    @cached_property
    def summary(self) -> pd.DataFrame:
        """A row for each tuned value, as in a sweep's frame."""
        sizes = pd.DataFrame(self._by_point.sizes, columns=self._columns)
        return sizes.join(self._by_point.frame.drop(columns="size"))

    def to_csv(self, path: str | os.PathLike[str]) -> None:
        """Write `frame` for a spreadsheet."""
        rows = []
        for point, result in self._by_point.results.items():
            sizes = dict(zip(self._columns, point))
            rows += [(sizes | trial.config, sizes | trial.labels) for trial in result.trials]
        table_cells.write_csv(self.frame, path, rows)

    def plot(self) -> Figure:
        """The default and the tuned time at each value."""
        sizes = list(self._keyed(dict.fromkeys(self._by_point.sizes)))
        figure = replace(self._by_point, sizes=sizes, results=self.results, failures=self.failures).plot()
        figure.axes[0].xaxis.label.set_text(", ".join(self.names).replace("$", r"\$"))
        return figure

    def _report(self) -> tuple[str, pd.DataFrame, list[str]]:
        """A heading, the table, and what else a reader must know."""
        results = self._by_point.results
        trials = counted(sum(len(result.trials) for result in results.values()), "trial")
        heading = f"{self.name}: {trials} at {counted(len(results), 'size')}."
        if sources := list(dict.fromkeys(str(result.time_source) for result in results.values())):
            heading += f" Times are {listed(sources)}."
        lines = ["It was interrupted."] * self.interrupted
        for point, config in zip(self._by_point.sizes, self.summary["config"]):
            if point in results:
                lines.append(f"Best at {describe_point(self.names, point)}: {config}.")
        for point, result in results.items():
            lines += [f"Beware: at {describe_point(self.names, point)}, {c}." for c in result.caveats]
        if results:
            lines.append("Each size runs the schedule of the nearest of these, by ratio.")
        if self._why_fixed:
            lines.append(f"Each new size is built and compiled, as {self._why_fixed.rstrip('.')}.")
        return heading, self.summary.drop(columns=["config", "time_source"]), lines

    def __repr__(self) -> str:
        heading, table, lines = self._report()
        return "\n".join(
            [heading, table.to_string(index=False, float_format="{:.4g}".format, na_rep=""), *lines]
        )

    def _repr_html_(self) -> str:
        heading, table, lines = self._report()
        rows = table.to_html(index=False, float_format="{:.4g}".format, na_rep="", border=0)
        return styled(f"<p>{html.escape(heading)}</p>{rows}<p>{'<br>'.join(map(html.escape, lines))}</p>")
