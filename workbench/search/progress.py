"""Showing a search as it runs: a bar in a terminal, and a live plot in a notebook."""

import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from workbench.search.trials import TimeSource, Trial

REDRAW_S = 1.0  # a plot takes a tenth of this to draw
LEAST_WIDTH = 40  # in trials; the axis grows from there, or a long search would start as a smudge
Show = Callable[[Trial], object]


@contextmanager
def show_progress(
    wanted: bool,
    name: str,
    total: int,
    time_source: TimeSource,
    trials: Collection[Trial],
    baseline: Callable[[], Trial | None] = lambda: None,
) -> Iterator[Show | None]:
    """Yield a callback that updates the display after a trial is added to `trials`, or None if unwanted."""

    def draw() -> bytes:
        from workbench.search.plots import SearchPlots

        width = min(total, max(2 * len(trials), LEAST_WIDTH))
        return SearchPlots(name, trials, time_source).history(baseline(), width)._repr_png_()

    if not wanted:
        yield None
    elif in_notebook():
        yield from _live_plot(name, draw)
    else:
        yield from _bar(name, total, time_source, trials)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def _bar(name: str, total: int, time_source: TimeSource, trials: Collection[Trial]) -> Iterator[Show]:
    from tqdm import tqdm

    # `disable=None` draws on a terminal only, and keeps logs clean.
    with tqdm(desc=name, total=total, initial=min(len(trials), total), unit="trial", disable=None) as bar:

        def show(_: Trial) -> None:
            if times := [trial.time_ms for trial in trials if trial.time_ms and not trial.dated]:
                bar.set_postfix_str(f"best {min(times):.4g} ms, {time_source}", refresh=False)
            bar.update()

        yield show


def _live_plot(name: str, draw: Callable[[], bytes]) -> Iterator[Show]:
    from IPython.display import display

    nothing = {"text/plain": ""}  # so that a saved notebook does not depend on how long the search took
    handle = display(nothing, raw=True, display_id=True)
    handle.update({"text/plain": f"Choosing the first trials for {name}…"}, raw=True)
    drawn = time.monotonic()

    def show(trial: Trial) -> None:
        nonlocal drawn
        if time.monotonic() - drawn >= REDRAW_S:
            handle.update({"image/png": draw()}, raw=True)
            drawn = time.monotonic()

    try:
        yield show
    finally:
        handle.update(nothing, raw=True)
