"""Plots of a search. They are made without pyplot, so no figure stays open."""

from __future__ import annotations

import io
import textwrap
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from workbench.errors import ArgumentError, suggest
from workbench.search.space.encoding import Encoding
from workbench.search.space.labels import Label, text_of, unlabelled
from workbench.search.trials import TimeSource, Trial

if TYPE_CHECKING:
    from workbench.search.results import SearchResult

# From Okabe and Ito's palette, which colour-blind people can tell apart.
BLUE, ORANGE, RED, GREY = "#0072B2", "#E69F00", "#D55E00", "#777777"
INK = "#7b7b7b"  # for text and lines: a plot has no background, and this reads on light and dark pages
MAX_LABELLED_CELLS = 100
OUTLIER = 10  # a trial this many times slower than the median would squash the others into a line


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
    """Matplotlib would read what stands between dollar signs as a formula."""
    return str(text).replace("$", r"\$")


def time_label(time_source: TimeSource) -> str:
    return "time in ms\n" + textwrap.fill(f"({time_source})", 34)


def readable_ticks(axis: Any, times: Sequence[float]) -> None:
    """Plain numbers on a logarithmic axis, and enough of them when it spans less than a decade."""
    span = max(times) / min(times) if len(times) else 1
    axis.set_major_locator(LogLocator(subs=(1,) if span > 300 else (1, 2, 5)) if span > 6 else MaxNLocator(6))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    axis.set_minor_formatter(NullFormatter())


def history(
    name: str,
    trials: Collection[Trial],
    time_source: TimeSource,
    baseline: Trial | None = None,
    total: int = 0,
) -> Plot:
    title = f"{'Replaying' if time_source.kind == 'recorded' else 'Tuning'} {name}"
    figure, axes = new_plot(title, "trial", time_label(time_source))
    numbers, times = np.arange(1, len(trials) + 1), np.array([trial.cost for trial in trials])
    valid = np.isfinite(times)
    ceiling = OUTLIER * np.median(times[valid]) if valid.any() else 0
    fits = times <= ceiling
    shown = list(times[fits])
    dated = np.array([bool(trial.dated) for trial in trials], bool)
    axes.plot(numbers[fits & ~dated], times[fits & ~dated], "o", color=BLUE, markersize=4, label="a trial")
    best = np.minimum.accumulate(np.where(dated, np.inf, times))
    axes.step(numbers, best, where="post", color=ORANGE, label="best so far")
    if (earlier := fits & dated).any():
        hollow: dict[str, Any] = {"color": GREY, "markersize": 4, "fillstyle": "none"}
        axes.plot(numbers[earlier], times[earlier], "o", **hollow, label="by an earlier version")
    if baseline and baseline.ok:
        axes.axhline(baseline.cost, color=GREY, linestyle="--", linewidth=1, label="default schedule")
        shown.append(baseline.cost)
    for off_scale, marker, colour, label in (
        (valid & ~fits, "^", BLUE, f"over {ceiling:.3g} ms"),
        (~valid, "x", RED, "failed"),
    ):
        if off_scale.any():
            top, edge = np.full(off_scale.sum(), 0.98), axes.get_xaxis_transform()
            axes.plot(numbers[off_scale], top, marker, color=colour, transform=edge, label=label)
    if shown:
        axes.set(yscale="log", ylim=(min(shown) / 1.08, max(shown) * 1.15))
        readable_ticks(axes.yaxis, shown)
    axes.set_xlim(0.5, max(total, len(trials), 1) + 0.5)
    axes.xaxis.set_major_locator(MaxNLocator(steps=[1, 2, 5], integer=True, min_n_ticks=1))
    figure.legend(
        loc="outside lower center",
        ncols=3 if dated.any() else 5,
        frameon=False,
        labelcolor=INK,
        columnspacing=1,
        handlelength=1.2,
    )
    return figure


def importances(result: SearchResult) -> dict[str, float]:
    """Each knob's share in explaining log(time), largest first, by a forest of regression trees."""
    from sklearn.ensemble import ExtraTreesRegressor

    trials, encoding = _valid_trials(result, "the importance of knobs", 2), Encoding()
    for name in result.knobs:
        encoding.learn(name, _values(trials, name))
    forest = ExtraTreesRegressor(64, random_state=0)
    forest.fit(encoding.encode([trial.labels for trial in trials]), np.log([trial.cost for trial in trials]))
    return dict(sorted(zip(result.knobs, forest.feature_importances_.tolist()), key=lambda pair: -pair[1]))


def importance(result: SearchResult) -> Plot:
    shares = importances(result)
    label = f"share of the variation in time among the trials\n({result.time_source})"
    figure, axes = new_plot(f"Which knobs matter to {result.name}", label, "")
    bars = axes.barh(
        range(len(shares)), list(shares.values()), color=BLUE, tick_label=list(map(plain, shares))
    )
    axes.bar_label(bars, fmt="{:.0%}", padding=3, color=INK)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.invert_yaxis()
    return figure


def heatmap(result: SearchResult, x: str | None, y: str | None) -> Plot:
    trials = _valid_trials(result, "a heat map", 1)
    for name in (x, y):
        if name is not None and name not in result.knobs:
            raise ArgumentError(
                "plot", f"knob {name!r}", "the search has none such", suggest(name, result.knobs)
            )
    if len(result.knobs) < 2 or (x == y and x is not None):
        raise ArgumentError("plot", "a heat map", "it needs two different knobs", "use result.plot()")
    if x is None or y is None:
        others = (name for name in importances(result) if name not in (x, y))
        x, y = x or next(others), y or next(others)
    columns, rows = _texts(trials, x), _texts(trials, y)
    best = np.full((len(rows), len(columns)), np.nan)
    for trial in trials:
        if x in trial.labels and y in trial.labels:
            cell = rows.index(_text(trial, y)), columns.index(_text(trial, x))
            best[cell] = np.fmin(best[cell], trial.cost)
    times = best[~np.isnan(best)].tolist()
    if not times:
        raise ArgumentError(
            "plot", "a heat map", f"no valid trial has both {x!r} and {y!r}", "pick other knobs"
        )

    figure, axes = new_plot(f"Best time of {result.name} (blank: no valid trial)", x, y)
    scale = LogNorm(min(times), max(times) * 1.001)
    image = axes.imshow(best, cmap="viridis_r", norm=scale, origin="lower", aspect="auto")
    axes.set_xticks(range(len(columns)), list(map(plain, columns)), rotation=90 * (len(columns) > 12))
    axes.set_yticks(range(len(rows)), list(map(plain, rows)))
    key = figure.colorbar(image, label=plain(time_label(result.time_source))).ax
    readable_ticks(key.yaxis, times)
    in_ink(key)
    for (row, column), time in np.ndenumerate(best) if best.size <= MAX_LABELLED_CELLS else ():
        if not np.isnan(time):
            colour = "black" if scale(time) < 0.5 else "white"
            axes.text(column, row, f"{time:.3g}", ha="center", va="center", color=colour, fontsize=8)
    return figure


def predictions(result: SearchResult) -> Plot:
    pairs = [
        (trial.predicted_ms, trial.cost) for trial in result.comparable if trial.ok and trial.predicted_ms
    ]
    if not result.measured or not pairs:
        reason = (
            "this search has no predictions" if result.measured else f"all times are {result.time_source}"
        )
        fix = "tune on a GPU, or replay a table that was exported from such a search"
        raise ArgumentError("plot", "predicted against measured times", reason, fix)
    predicted, measured = np.array(pairs).T
    title = f"The cost model on {result.name}: median error {np.median(abs(predicted / measured - 1)):.0%}"
    figure, axes = new_plot(title, "predicted time in ms", time_label(result.time_source))
    ends = [np.min(pairs) / 1.1, np.max(pairs) * 1.1]
    axes.plot(ends, ends, color=GREY, linestyle="--", linewidth=1, label="a perfect prediction")
    axes.plot(predicted, measured, "o", color=BLUE, markersize=4, label="a trial")
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    readable_ticks(axes.xaxis, ends)
    readable_ticks(axes.yaxis, ends)
    axes.legend(frameon=False, labelcolor=INK)
    return figure


def _valid_trials(result: SearchResult, what: str, least: int) -> list[Trial]:
    trials = [trial for trial in result.comparable if trial.ok]
    if len(trials) < least:
        reason = f"it needs {least} valid trials, and the search has {len(trials)}"
        raise ArgumentError("plot", what, reason, "search with more trials")
    return trials


def _values(trials: Sequence[Trial], knob: str) -> list[Label]:
    found = {trial.labels[knob] for trial in trials if knob in trial.labels}
    return sorted(found, key=_place)


def _texts(trials: Sequence[Trial], knob: str) -> list[str]:
    found = {_text(trial, knob): trial.labels[knob] for trial in trials if knob in trial.labels}
    return sorted(found, key=lambda text: _place(found[text]))


def _text(trial: Trial, knob: str) -> str:
    return text_of(trial.config[knob], trial.labels[knob])


def _place(label: Label) -> tuple[float, str]:
    number = unlabelled(label)
    return (number if isinstance(number, int | float) else np.inf), str(label)
