"""Plots of a search. They are made without pyplot, so no figure stays open."""

import io
import textwrap
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from workbench.errors import ArgumentError, suggest
from workbench.search.history import Dot, HistoryChart
from workbench.search.space.encoding import Encoding
from workbench.search.space.labels import Label, text_of, unlabelled
from workbench.search.trials import TimeSource, Trial

# From Okabe and Ito's palette, which colour-blind people can tell apart.
BLUE, ORANGE, RED, GREY = "#0072B2", "#E69F00", "#D55E00", "#777777"
INK = "#7b7b7b"  # for text and lines: a plot has no background, and this reads on light and dark pages
MAX_LABELLED_CELLS = 100
TREES = 64  # in the forest that rates the knobs' importance
_CURRENT, _DATED = "a trial", "by an earlier version"  # the series of the history


class Plot(Figure):
    """A figure that shows as a cell's value even if pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_plot(title: str, x_label: str, y_label: str) -> tuple[Plot, Axes]:
    figure = Plot(figsize=(6.4, 3.8), dpi=90, layout="constrained", facecolor="none")
    axes = figure.add_subplot(facecolor="none")
    axes.set(title=plain(title), xlabel=plain(x_label), ylabel=plain(y_label))
    axes.spines[["top", "right"]].set_visible(False)
    in_ink(axes)
    return figure, axes


def in_ink(axes: Axes) -> None:
    axes.tick_params(which="both", colors=INK)
    for part in (axes.title, axes.xaxis.label, axes.yaxis.label):
        part.set_color(INK)
    axes.spines[:].set_edgecolor(INK)


def plain(text: object) -> str:
    """Escape dollar signs, between which matplotlib would read a formula."""
    return str(text).replace("$", r"\$")


def time_label(time_source: TimeSource) -> str:
    return "time in ms\n" + textwrap.fill(f"({time_source})", 34)


def readable_ticks(axis: Any, times: Sequence[float]) -> None:
    """Label a logarithmic axis with plain numbers, with enough ticks even for a narrow range."""
    span = max(times) / min(times) if len(times) else 1
    axis.set_major_locator(LogLocator(subs=(1,) if span > 300 else (1, 2, 5)) if span > 6 else MaxNLocator(6))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    axis.set_minor_formatter(NullFormatter())


@dataclass
class SearchPlots:
    """The plots of one search's trials."""

    name: str
    trials: Collection[Trial]
    time_source: TimeSource
    knobs: Sequence[str] = ()

    def history(self, baseline: Trial | None = None, width: int = 0) -> Plot:
        """Each trial's time and the best so far, on an axis of at least `width` trials."""
        title = f"{'Replaying' if self.time_source.kind == 'recorded' else 'Tuning'} {self.name}"
        figure, axes = new_plot(title, "trial", time_label(self.time_source))
        dots = [
            Dot(number, trial.cost, _DATED if trial.dated else _CURRENT, is_ranked=not trial.dated)
            for number, trial in enumerate(self.trials, 1)
        ]
        chart = HistoryChart(dots)

        def draw(series: str, **style: Any) -> None:
            pairs = [(dot.number, dot.time_ms) for dot in chart.plotted if dot.series == series]
            axes.plot(*np.reshape(pairs, (-1, 2)).T, "o", markersize=4, label=series, **style)

        draw(_CURRENT, color=BLUE)
        axes.step(chart.numbers, chart.best_so_far, where="post", color=ORANGE, label="best so far")
        if has_dated := any(dot.series == _DATED for dot in chart.plotted):
            draw(_DATED, color=GREY, fillstyle="none")
        shown = [dot.time_ms for dot in chart.plotted]
        if baseline and baseline.ok:
            axes.axhline(baseline.cost, color=GREY, linestyle="--", linewidth=1, label="the default")
            shown.append(baseline.cost)
        for dots, marker, colour, label in (
            (chart.outliers, "^", BLUE, f"over {chart.ceiling:.3g} ms"),
            (chart.failed, "x", RED, "failed"),
        ):
            if numbers := [dot.number for dot in dots]:  # along the top edge
                top, edge = [0.98] * len(dots), axes.get_xaxis_transform()
                axes.plot(numbers, top, marker, color=colour, transform=edge, label=label)
        if shown:
            axes.set(yscale="log", ylim=(min(shown) / 1.08, max(shown) * 1.15))
            readable_ticks(axes.yaxis, shown)
        axes.set_xlim(0.5, max(width, len(self.trials), 1) + 0.5)
        axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5], integer=True, min_n_ticks=1))
        look: dict[str, Any] = {"frameon": False, "labelcolor": INK, "columnspacing": 1, "handlelength": 1.2}
        figure.legend(loc="outside lower center", ncols=3 if has_dated else 5, **look)
        return figure

    def importances(self) -> dict[str, float]:
        """Each knob's share in explaining log(time), largest first, by a forest of regression trees."""
        from sklearn.ensemble import ExtraTreesRegressor

        trials, encoding = self._valid_trials("the importance of knobs", 2), Encoding()
        for name in self.knobs:
            labels = {trial.labels[name] for trial in trials if name in trial.labels}
            encoding.learn(name, sorted(labels, key=_axis_order))
        forest = ExtraTreesRegressor(TREES, random_state=0)
        codes = encoding.encode([trial.labels for trial in trials])
        forest.fit(codes, np.log([trial.cost for trial in trials]))
        shares = zip(self.knobs, forest.feature_importances_.tolist())
        return dict(sorted(shares, key=lambda pair: -pair[1]))

    def importance(self) -> Plot:
        shares = self.importances()
        label = f"share of the variation in time among the trials\n({self.time_source})"
        figure, axes = new_plot(f"Which knobs matter to {self.name}", label, "")
        names = list(map(plain, shares))
        bars = axes.barh(range(len(shares)), list(shares.values()), color=BLUE, tick_label=names)
        axes.bar_label(bars, fmt="{:.0%}", padding=3, color=INK)
        axes.xaxis.set_major_formatter("{x:.0%}")
        axes.invert_yaxis()
        return figure

    def heatmap(self, x: str | None, y: str | None) -> Plot:
        trials = self._valid_trials("a heat map", 1)
        for name in (x, y):
            if name is not None and name not in self.knobs:
                fix = suggest(name, self.knobs)
                raise ArgumentError("plot", f"knob {name!r}", "the search has none such", fix)
        if len(self.knobs) < 2 or (x == y and x is not None):
            raise ArgumentError("plot", "a heat map", "it needs two different knobs", "use result.plot()")
        if x is None or y is None:
            others = (name for name in self.importances() if name not in (x, y))
            x, y = x or next(others), y or next(others)
        tried = [trial for trial in self.trials if not trial.dated]  # a value that always failed is blank
        columns, rows = _tick_labels(tried, x), _tick_labels(tried, y)
        best = np.full((len(rows), len(columns)), np.nan)
        for trial in trials:
            if x in trial.labels and y in trial.labels:
                cell = rows.index(_text(trial, y)), columns.index(_text(trial, x))
                best[cell] = np.fmin(best[cell], trial.cost)
        times = best[~np.isnan(best)].tolist()
        if not times:
            reason = f"no valid trial has both {x!r} and {y!r}"
            raise ArgumentError("plot", "a heat map", reason, "pick other knobs")

        figure, axes = new_plot(f"Best time of {self.name} (blank: no valid trial)", x, y)
        scale = LogNorm(min(times), max(times) * 1.001)
        image = axes.imshow(best, cmap="viridis_r", norm=scale, origin="lower", aspect="auto")
        axes.set_xticks(range(len(columns)), list(map(plain, columns)), rotation=90 * (len(columns) > 12))
        axes.set_yticks(range(len(rows)), list(map(plain, rows)))
        key = figure.colorbar(image, label=plain(time_label(self.time_source))).ax
        readable_ticks(key.yaxis, times)
        in_ink(key)
        for (row, column), time in np.ndenumerate(best) if best.size <= MAX_LABELLED_CELLS else ():
            if not np.isnan(time):
                colour = "black" if scale(time) < 0.5 else "white"
                axes.text(column, row, f"{time:.3g}", ha="center", va="center", color=colour, fontsize=8)
        return figure

    def predictions(self) -> Plot:
        pairs = [(trial.predicted_ms, trial.cost) for trial in self._valid_trials() if trial.predicted_ms]
        if not (source := self.time_source).is_measured or not pairs:
            reason = "this search has no predictions" if source.is_measured else f"all times are {source}"
            fix = "tune on a GPU, or replay a table that was exported from such a search"
            raise ArgumentError("plot", "predicted against measured times", reason, fix)
        predicted, measured = np.array(pairs).T
        error = np.median(abs(predicted / measured - 1))
        title = f"The cost model on {self.name}: median error {error:.0%}"
        figure, axes = new_plot(title, "predicted time in ms", time_label(self.time_source))
        ends = [np.min(pairs) / 1.1, np.max(pairs) * 1.1]
        axes.plot(ends, ends, color=GREY, linestyle="--", linewidth=1, label="a perfect prediction")
        axes.plot(predicted, measured, "o", color=BLUE, markersize=4, label="a trial")
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
        readable_ticks(axes.xaxis, ends)
        readable_ticks(axes.yaxis, ends)
        axes.legend(frameon=False, labelcolor=INK)
        return figure

    def _valid_trials(self, what: str = "", least: int = 0) -> list[Trial]:
        trials = [trial for trial in self.trials if trial.ok and not trial.dated]
        if len(trials) < least:
            reason = f"it needs {least} valid trials, and the search has {len(trials)}"
            raise ArgumentError("plot", what, reason, "search with more trials")
        return trials


def _tick_labels(trials: Sequence[Trial], knob: str) -> list[str]:
    labels = {_text(trial, knob): trial.labels[knob] for trial in trials if knob in trial.labels}
    return sorted(labels, key=lambda text: _axis_order(labels[text]))


def _text(trial: Trial, knob: str) -> str:
    return text_of(trial.config[knob], trial.labels[knob])


def _axis_order(label: Label) -> tuple[float, str]:
    number = unlabelled(label)
    return (number if isinstance(number, int | float) else np.inf), str(label)
