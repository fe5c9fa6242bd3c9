"""Knobs as Optuna's distributions: for a sampler to draw from, and for a study to store."""

from __future__ import annotations

import math
from typing import Any, cast

from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from workbench.search.space.knobs import FEW_CHOICES, MAX_CHOICES, MAX_IN_RANGE, Knob
from workbench.search.space.labels import Label, fingerprint, label_of, labelled, unlabelled


class NotOffered(ValueError):
    """A sampler asked for a value that a knob does not have, at least after the earlier choices."""

    def __init__(self, name: str, value: Any) -> None:
        super().__init__(f"{name}={value!r} is not among the knob's choices")
        self.value = value


def stored_distribution(knob: Knob, label: Label) -> BaseDistribution:
    """What a trial is stored with. Its size does not grow with a long list of choices."""
    if len(knob.labels) <= FEW_CHOICES:
        return CategoricalDistribution(tuple(knob.labels))
    return _integers(knob) or CategoricalDistribution([label])


class SamplerParameters:
    """What a sampler sees of the knobs: each under its own name, whatever choices it has on this branch."""

    def __init__(self) -> None:
        self._kinds: dict[str, _Choices | None] = {}  # None for integers

    def distribution(self, knob: Knob) -> BaseDistribution | None:
        """None if these choices are not of the kind that the name had first, which Optuna would refuse."""
        is_range = isinstance(knob.labels, range)
        if knob.name not in self._kinds:
            is_integers = is_range or (len(knob.labels) > FEW_CHOICES and _integers(knob))
            self._kinds[knob.name] = None if is_integers else _Choices(knob)
        if (choices := self._kinds[knob.name]) is None:
            return _integers(knob)
        return choices.including(knob) if len(knob.labels) <= MAX_CHOICES else None

    def value(self, knob: Knob, label: Label) -> Label:
        """What the sampler calls this choice."""
        choices = self._kinds[knob.name]
        return label if choices is None else choices.to_external_repr(choices.to_internal_repr(_plain(label)))

    def label(self, knob: Knob, value: Any) -> Label:
        """The choice that the sampler means."""
        if not (found := knob.matches(value) or knob.matches(_plain(value))):
            raise NotOffered(knob.name, value)
        return found[0]


class _Choices(CategoricalDistribution):
    """All that a knob has offered so far.

    Optuna allows one list under a name, and looks the values of past trials up in it. So all trials share
    this one object, which only grows. A draw that the branch does not offer counts as illegal.
    """

    def __init__(self, knob: Knob) -> None:
        self._name = knob.name
        self._positions: dict[str, int] = {}
        self._values: list[Any] = []
        self._last: Knob | None = None
        super().__init__(self.including(knob).choices)

    def including(self, knob: Knob) -> _Choices:
        if knob is not self._last:
            self._last, before = knob, len(self._values)
            for value in map(_plain, knob.labels):
                if self._positions.setdefault(fingerprint(value), len(self._values)) == len(self._values):
                    self._values.append(value)
            if len(self._values) > before:
                self.choices = tuple(labelled(self._values))
        return self

    def to_internal_repr(self, param_value_in_external_repr: Any) -> float:
        value = param_value_in_external_repr
        for known in (_plain(value), label_of(value)):
            if (position := self._positions.get(fingerprint(known))) is not None:
                return position
        if label_of(value) not in self.choices:
            raise NotOffered(self._name, value)
        return self.choices.index(label_of(value))

    def single(self) -> bool:
        return False  # else the sampler would not be asked, and could not insist on another value

    def __deepcopy__(self, memo: Any) -> _Choices:
        return self

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def _asdict(self) -> dict[str, Any]:
        return {"choices": self.choices}

    def __repr__(self) -> str:
        return repr(CategoricalDistribution(self.choices))


def _plain(label: Any) -> Any:
    """Which of 1 and True keeps its own label depends on the branch, so here both go by their values."""
    return unlabelled(label) if isinstance(label, str) and label.endswith(_PYTHON_TYPES) else label


_PYTHON_TYPES = ("(bool)", "(int)", "(float)")


def _integers(knob: Knob) -> IntDistribution | None:
    """The fewest evenly spaced integers that hold the choices, if those are integers."""
    labels = knob.labels
    numbers = cast(list[int], [labels[0], labels[-1]] if isinstance(labels, range) else labels)
    if not all(type(each) is int and abs(each) <= MAX_IN_RANGE for each in numbers):
        return None
    low = min(numbers)
    step = abs(labels.step) if isinstance(labels, range) else math.gcd(*(each - low for each in numbers))
    return IntDistribution(low, max(numbers), step=step or 1)
