"""The knobs and choices seen so far, and configurations as numbers that a regression can use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from workbench.search.spaces import Label, Labels

Array = np.ndarray[Any, Any]
Codes = Array  # a row for each configuration, a column for each knob; 0 where it is not asked

MANY = 6  # a knob with more numbers than this may favour the round ones among them
MAX_UNORDERED = 16  # more names than this are placed in a row, to keep the features few


class Catalog:
    def __init__(self) -> None:
        self.codes: dict[str, dict[Label, int]] = {}
        self._tables: dict[str, Array] = {}

    def learn(self, name: str, labels: Iterable[Label]) -> None:
        known = self.codes.setdefault(name, {})
        for label in labels:
            if label not in known:
                known[label] = len(known) + 1
                self._tables.pop(name, None)

    def encode(self, configs: Sequence[Labels]) -> Codes:
        rows = [
            [known[config[name]] if name in config else 0 for name, known in self.codes.items()]
            for config in configs
        ]
        return np.array(rows, np.int32).reshape(len(configs), len(self.codes))

    def decode(self, row: Codes) -> Labels:
        return {name: list(known)[code - 1] for (name, known), code in zip(self.codes.items(), row) if code}

    def features(self, rows: Codes) -> Array:
        """Coordinates in which the L1 distance says how unlike two configurations are: about 1 at most."""
        for name, known in self.codes.items():
            if name not in self._tables:
                self._tables[name] = _coordinates(list(known))
        parts = [self._tables[name][column] for name, column in zip(self.codes, rows.T)]
        varied = sum(len(known) > 1 for known in self.codes.values())
        return np.hstack([np.zeros((len(rows), 1)), *parts]) / max(varied, 1)

    def roundness(self, rows: Codes) -> Array:
        """How many knobs are a power of two, among those that offer many other numbers too."""
        total = np.zeros(len(rows))
        for known, column in zip(self.codes.values(), rows.T):
            if (sizes := _many_sizes(list(known))) is not None:
                total += np.concatenate([[0], sizes & (sizes - 1) == 0])[column]
        return total


def _many_sizes(labels: list[Label]) -> Array | None:
    """The choices, if they are many positive integers and not all powers of two."""
    if len(labels) <= MANY or not all(type(label) is int and 0 < label < 2**62 for label in labels):
        return None
    sizes = np.array(labels, np.int64)
    return sizes if (sizes & (sizes - 1)).any() else None


def _coordinates(labels: list[Label]) -> Array:
    """A row of coordinates for each code of one knob. Code 0, not asked, sits in the middle."""
    count = len(labels)
    if all(isinstance(label, int | float) for label in labels):
        table = np.argsort(np.argsort(np.array(labels, float)))[:, None] / max(count - 1, 1)
    elif 2 < count <= MAX_UNORDERED:
        table = np.eye(count) / 2
    else:
        table = np.linspace(0, 1, count)[:, None]
    if (sizes := _many_sizes(labels)) is not None:
        # Warps, sectors and banks come in powers of two, so 128 is more like 256 than like 144.
        twos = np.log2(sizes & -sizes)
        table = np.column_stack([table, (twos - twos.min()) / max(np.ptp(twos), 1)])
    return np.vstack([table.mean(axis=0), table])
