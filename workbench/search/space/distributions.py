"""Knobs as Optuna's distributions: for a sampler to draw from, and for a study to store."""

from __future__ import annotations

import math
from typing import Any, cast

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from workbench.search.space.knobs import FEW_CHOICES, MAX_CHOICES, MAX_IN_RANGE, Knob
from workbench.search.space.labels import Label, identifying_text, label_of, labelled, unlabelled


class NotOffered(ValueError):
    """A sampler asked for a value that a knob does not have, at least after the earlier choices."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name}={value!r} is not among the knob's choices")
        self.value = value


def stored_distribution(knob: Knob, label: Label) -> BaseDistribution:
    """The distribution that a trial is stored with. Its size does not grow with a long list of choices."""
    if len(knob.labels) <= FEW_CHOICES:
        return CategoricalDistribution(tuple(knob.labels))
    return _int_distribution(knob) or CategoricalDistribution([label])


class SamplerParameters:
    """Maps knobs to Optuna's parameters: one distribution for each name, though its choices may vary."""

    def __init__(self) -> None:
        self._categories: dict[str, _GrowingChoices | None] = {}  # None for integers

    def distribution(self, knob: Knob) -> BaseDistribution | None:
        """The knob's distribution. None if it has too many choices, or was integers and no longer is."""
        is_range = isinstance(knob.labels, range)
        if knob.name not in self._categories:
            is_integers = is_range or (len(knob.labels) > FEW_CHOICES and _int_distribution(knob))
            self._categories[knob.name] = None if is_integers else _GrowingChoices(knob)
        if (choices := self._categories[knob.name]) is None:
            return _int_distribution(knob)
        return choices.including(knob) if len(knob.labels) <= MAX_CHOICES else None

    def value(self, knob: Knob, label: Label) -> Label:
        """The sampler's value for one of the knob's labels."""
        choices, value = self._categories[knob.name], _without_type(label)
        return label if choices is None else choices.to_external_repr(choices.to_internal_repr(value))

    def label(self, knob: Knob, value: Any) -> Label:
        """The knob's label for a value that the sampler drew."""
        if not (labels := knob.matches(value) or knob.matches(_without_type(value))):
            raise NotOffered(knob.name, value)
        return labels[0]


class _GrowingChoices(CategoricalDistribution):
    """A categorical distribution over all the choices that a knob has offered so far.

    Optuna allows one list under a name, and looks the values of past trials up in it. So all trials share
    this one object, which only grows. A draw that the earlier knobs rule out counts as illegal.
    """

    def __init__(self, knob: Knob) -> None:
        self._name = knob.name
        self._positions: dict[str, int] = {}
        self._values: list[Any] = []
        self._last: Knob | None = None
        super().__init__(self.including(knob).choices)

    def including(self, knob: Knob) -> _GrowingChoices:
        if knob is not self._last:
            self._last, before = knob, len(self._values)
            for value in map(_without_type, knob.labels):
                if self._positions.setdefault(identifying_text(value), len(self._values)) == len(
                    self._values
                ):
                    self._values.append(value)
            if len(self._values) > before:
                self.choices = tuple(labelled(self._values))
        return self

    def to_internal_repr(self, param_value_in_external_repr: Any) -> float:
        value = param_value_in_external_repr
        for known in (_without_type(value), label_of(value)):
            if (position := self._positions.get(identifying_text(known))) is not None:
                return position
        if label_of(value) not in self.choices:
            raise NotOffered(self._name, value)
        return self.choices.index(label_of(value))

    def single(self) -> bool:
        return False  # else the sampler would not be asked, and could not insist on another value

    def __deepcopy__(self, memo: Any) -> _GrowingChoices:
        return self

    __eq__, __hash__ = object.__eq__, object.__hash__

    def _asdict(self) -> dict[str, Any]:
        return {"choices": self.choices}

    def __repr__(self) -> str:
        return repr(CategoricalDistribution(self.choices))


def _without_type(label: Any) -> Any:
    """Turn "1 (int)" into 1, since whether a label has that suffix depends on the other choices."""
    is_typed = isinstance(label, str) and label.endswith(("(bool)", "(int)", "(float)"))
    return unlabelled(label) if is_typed else label


def _int_distribution(knob: Knob) -> IntDistribution | None:
    """The smallest evenly spaced range that holds the knob's choices, or None if they are not integers."""
    labels = knob.labels
    numbers = cast(list[int], [labels[0], labels[-1]] if isinstance(labels, range) else labels)
    if not all(type(number) is int and abs(number) <= MAX_IN_RANGE for number in numbers):
        return None
    low = min(numbers)
    step = abs(labels.step) if isinstance(labels, range) else math.gcd(*(number - low for number in numbers))
    return IntDistribution(low, max(numbers), step=step or 1)
