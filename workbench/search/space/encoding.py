"""Encoding configurations as integer codes, and as the feature vectors that a regression works on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.search.space.knobs import FEW_CHOICES, MAX_IN_RANGE
from workbench.search.space.labels import Label, Labels

Array = np.ndarray[Any, Any]
Codes = Array  # a row for each configuration, a column for each knob; 0 where it is not asked
Includes = Callable[[str], bool]  # whether the knob of this name is part of the features

MANY = 6  # among more integer choices than this, powers of two are treated as special
MAX_UNORDERED = 16  # more names than this get one coordinate and not one-hot ones, to keep features few
STRIDES = (0.05, 0.5, 3.0)  # standard deviations of a mutation's step in the logarithm of a number
SAMPLE_STEPS = 32  # even steps in the sample of a long range


class Encoding:
    """Numbers each knob's choices from 1, in the order in which the search meets them."""

    def __init__(self) -> None:
        self.codes: dict[str, dict[Label, int]] = {}
        self._labels: dict[str, list[Label]] = {}  # in the order of their codes
        self._sampled: set[str] = set()
        self._tables: dict[str, Array] = {}

    def learn(self, name: str, labels: Sequence[Label]) -> None:
        """Give codes to a knob's new labels. Of a long range, only a sample gets codes."""
        known = self.codes.setdefault(name, {})
        if isinstance(labels, range) and len(labels) > FEW_CHOICES:
            labels = _sample_of(labels)
            self._sampled.add(name)
        for label in labels:
            if label not in known:
                known[label] = len(known) + 1
                self._labels.setdefault(name, []).append(label)
                self._tables.pop(name, None)

    def refine(self, name: str, labels: Sequence[Label], tried: Label) -> None:
        """Add codes for the neighbours of a tried number, in a long range that is only sampled."""
        if isinstance(labels, range) and isinstance(tried, int) and len(labels) > FEW_CHOICES:
            self.learn(name, _neighbours(labels, labels.index(tried)))

    def encode(self, configs: Sequence[Labels]) -> Codes:
        rows = [
            [known[config[name]] if name in config else 0 for name, known in self.codes.items()]
            for config in configs
        ]
        return np.array(rows, np.int32).reshape(len(configs), len(self.codes))

    def decode(self, row: Codes) -> Labels:
        return {name: self._labels[name][code - 1] for name, code in zip(self.codes, row) if code}

    def features(self, rows: Codes, includes: Includes = lambda name: True) -> Array:
        """Feature vectors of the included knobs, scaled so that their L1 distances are about 1 at most."""
        for name, known in self.codes.items():
            if name not in self._tables:
                self._tables[name] = _coordinates(list(known), name in self._sampled)
        parts = [self._tables[name][column] for name, column in zip(self.codes, rows.T) if includes(name)]
        varied = sum(len(known) > 1 for name, known in self.codes.items() if includes(name))
        return np.hstack([np.zeros((len(rows), 1)), *parts]) / max(varied, 1)

    def features_of(self, configs: Sequence[Labels], includes: Includes = lambda name: True) -> Array:
        return self.features(self.encode(configs), includes)

    def mutated(self, rows: Codes, rng: np.random.Generator) -> Codes:
        """Random codes for each row. In every other row, knobs of many integers move to a nearby value."""
        counts = np.array([len(known) for known in self.codes.values()], int)
        drawn = rng.integers(1, counts + 1, rows.shape)
        for column, labels in enumerate(self._labels[name] for name in self.codes):
            if len(labels) > MAX_UNORDERED and all(type(label) is int for label in labels):
                sizes = np.array(labels, float)
                logs = np.log1p(sizes - sizes.min())
                order, starts = np.argsort(logs), logs[rows[::2, column] - 1]
                wanted = starts + rng.normal(size=len(starts)) * rng.choice(STRIDES, len(starts))
                halfway = (logs[order[1:]] + logs[order[:-1]]) / 2
                drawn[::2, column] = 1 + order[np.searchsorted(halfway, wanted)]
        return drawn

    def roundness(self, rows: Codes) -> Array:
        """For each row, how many knobs are set to a power of two, of those that offer other sizes too."""
        total = np.zeros(len(rows))
        for known, column in zip(self.codes.values(), rows.T):
            if (sizes := _many_sizes(list(known))) is not None:
                total += np.concatenate([[0], sizes & (sizes - 1) == 0])[column]
        return total


def _sample_of(numbers: range) -> list[int]:
    """A range's ends, even steps between them, and the round numbers that hardware favours."""
    spread = [numbers[(len(numbers) - 1) * step // SAMPLE_STEPS] for step in range(SAMPLE_STEPS + 1)]
    powers = range(MAX_IN_RANGE.bit_length())
    return spread + [size for power in powers for size in (1 << power, 3 << power) if size in numbers]


def _neighbours(numbers: range, position: int) -> list[int]:
    """The number at this position of a range, and those 1, 4, 16 and so on places to either side."""
    distances = [0, *(4**power for power in range(len(numbers).bit_length() // 2 - 1))]
    places = (position + sign * distance for distance in distances for sign in (-1, 1))
    return [numbers[place] for place in places if 0 <= place < len(numbers)]


def _many_sizes(labels: list[Label]) -> Array | None:
    """The choices, if they are many positive integers and not all powers of two."""
    if len(labels) <= MANY or not all(type(label) is int and 0 < label < 2**62 for label in labels):
        return None
    sizes = np.array(labels, np.int64)
    return sizes if (sizes & (sizes - 1)).any() else None


def _coordinates(labels: list[Label], is_sample: bool) -> Array:
    """The feature vector of each code of one knob. Code 0, for an unused knob, gets the mean."""
    count = len(labels)
    are_numbers = all(isinstance(label, int | float) for label in labels)
    if are_numbers and is_sample:  # ranks would be skewed, as the sample is denser near tried values
        offsets = np.array(labels, float) - min(np.array(labels, float))
        table = np.column_stack([offsets / offsets.max(), np.log1p(offsets) / np.log1p(offsets.max())])
    elif are_numbers:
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
