"""Choosing among kernels that were tuned at different values of the symbolic sizes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

Point = tuple[int, ...]  # a value for each symbolic size


def nearest_first(points: Iterable[Point], wanted: Sequence[int]) -> list[Point]:
    """The points by their distance in ratio: 8 is as far from 1 as from 64. A tie goes to the larger."""

    def distance(point: Point) -> float:
        ratios = (max(size, own) / max(min(size, own), 1) for size, own in zip(wanted, point))
        return sum(math.log(ratio) ** 2 for ratio in ratios)

    return sorted(sorted(points, reverse=True), key=distance)
