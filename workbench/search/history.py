"""The data for a chart of trial times. plots.py draws it with matplotlib, and the widget as SVG.

The widget has its own renderer because matplotlib takes several times as long as the rest of an update.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from statistics import median
from typing import NamedTuple

OUTLIER = 10  # a trial this many times slower than the median would squash the others into a line


class Dot(NamedTuple):
    number: int
    time_ms: float  # infinite if it failed
    series: str  # its entry in the legend
    is_ranked: bool = True  # whether it counts towards the best so far


class HistoryChart:
    """Sorts dots into `plotted`, `outliers` (above `ceiling`) and `failed`, and computes the best so far."""

    def __init__(self, dots: Sequence[Dot], outlier: float = OUTLIER) -> None:
        timed = [dot for dot in dots if dot.time_ms < math.inf]
        self.ceiling = outlier * median(dot.time_ms for dot in timed) if timed else 0
        self.plotted = [dot for dot in timed if dot.time_ms <= self.ceiling]
        self.outliers = [dot for dot in timed if dot.time_ms > self.ceiling]
        self.failed = [dot for dot in dots if dot.time_ms == math.inf]
        self.numbers = [dot.number for dot in dots]
        self.best_so_far = list(accumulate((dot.time_ms if dot.is_ranked else math.inf for dot in dots), min))
