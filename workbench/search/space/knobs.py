"""Knobs, and running the user's `space(s, knob)` function to learn them and get what it builds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import islice
from typing import Any

import numpy as np

from workbench.errors import ArgumentError, Error
from workbench.search.space.labels import Label, Labels, identifying_text, label_of, labelled

Space = Callable[[Any, Callable[..., Any]], Any]

MAX_CHOICES = 100_000  # in a list; a range is never listed
MAX_IN_RANGE = 2**53  # Optuna holds integers as floats
FEW_CHOICES = 256  # more than these are not gone through one by one, nor stored with each trial
_EXAMPLE = "def space(s, knob): return s.split('i', knob('tile', [32, 64]))"


class Knob:
    """A tunable parameter: its name, its distinct choices, their labels (see labels.py) and its default."""

    def __init__(self, name: str, choices: Sequence[Any], default: Any = None) -> None:
        self.name = name
        self.choices: Sequence[Any]
        self.labels: Sequence[Label]
        self.by_label: Mapping[Label, Any]
        if isinstance(choices, range):
            self.choices, self.labels, self.by_label = choices, choices, _Integers(choices)
        else:
            self.by_label = labelled(choices)
            self.choices, self.labels = tuple(self.by_label.values()), tuple(self.by_label)
        self.default = self.choices[0] if default is None else default

    def narrowed(self, labels: Sequence[Label], default: Label) -> Knob:
        """A copy that offers these labels, in this order. An unknown label becomes its own choice."""
        knob = Knob(self.name, labels)
        knob.by_label = {label: self.by_label.get(label, label) for label in labels}
        knob.choices, knob.default = tuple(knob.by_label.values()), knob.by_label[default]
        return knob

    def matches(self, value: Any) -> list[Label]:
        """The labels that a value may mean, the best match first. It may be a choice or a label."""
        label = label_of(value)
        if isinstance(self.labels, range):
            is_whole = isinstance(label, int | float) and label == int(label)
            return [int(label)] if is_whole and int(label) in self.labels else []  # type: ignore[arg-type]
        if id(value) in self._by_identity:
            return [self._by_identity[id(value)]]
        if isinstance(value, str) and value in self.by_label:
            return [str(value)]
        if labels := self._by_fingerprint.get(identifying_text(value)):
            return labels
        if label in self.by_label:  # an equal number of another type, or something that prints alike
            return [self.labels[self.labels.index(label)]]
        if (row := _labels_in(value)) is None:
            return []
        return [label for label, choice in self.by_label.items() if _labels_in(choice) == row]

    def find(self, value: Any) -> Label:
        """The label of a choice, given as itself or as a label; that of the default if it is not offered."""
        return (self.matches(value) or self.matches(self.default))[0]

    @cached_property
    def _by_identity(self) -> dict[int, Label]:
        return {id(choice): label for label, choice in self.by_label.items()}

    @cached_property
    def _by_fingerprint(self) -> dict[str, list[Label]]:
        labels: dict[str, list[Label]] = {}
        for label, choice in self.by_label.items():
            labels.setdefault(identifying_text(choice), []).append(label)
        return labels


def _labels_in(value: Any) -> tuple[Label, ...] | None:
    """The labels of a sequence's items, so that a tuple, a list and a 1-D array can match each other."""
    is_row = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)
    return tuple(map(label_of, value)) if is_row else None


class _Integers(Mapping[Label, Any]):
    """`Knob.by_label` for a range, without listing it. Each number is its own label."""

    def __init__(self, numbers: range) -> None:
        self.numbers = numbers

    def __getitem__(self, label: Label) -> int:
        if not isinstance(label, int) or int(label) not in self.numbers:
            raise KeyError(label)
        return int(label)

    def __iter__(self) -> Iterator[int]:
        return iter(self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)


@dataclass(frozen=True)
class SpacePoint:
    """One configuration and what the space returned for it, or its error and the knobs chosen before that."""

    knobs: dict[str, Knob]
    labels: Labels
    returned: Any = None  # by the space: a schedule, or a kernel
    error: Error | None = None

    @property
    def config(self) -> dict[str, Any]:
        return {name: self.knobs[name].by_label[label] for name, label in self.labels.items()}


class MalformedSpace(ArgumentError):
    """A fault in the space itself, as opposed to one illegal configuration."""


def bad_knob(name: str, reason: str, fix: str) -> MalformedSpace:
    return MalformedSpace("use", f"knob {name!r}", reason, fix)


def configure(space: Space, base: Any, config: Mapping[str, Any] | None = None) -> SpacePoint:
    """Run a space with these values. A knob whose value is missing, or not on offer, takes its default."""
    return run_space(space, base, choosing(config or {}))


def choosing(config: Mapping[str, Any]) -> Callable[[Knob], Label]:
    """A chooser that gives each knob its value in `config`, or else its default."""
    return lambda knob: knob.find(config.get(knob.name, knob.default))


def run_space(space: Space, base: Any, choose: Callable[[Knob], Label]) -> SpacePoint:
    """Run a space, asking `choose` once for each knob's label. An illegal step becomes the point's error."""
    knobs: dict[str, Knob] = {}
    labels: Labels = {}

    def knob(name: str, choices: Iterable[Any], default: Any = None) -> Any:
        asked = _checked_knob(name, choices, default)
        if name not in knobs:
            knobs[name], labels[name] = asked, choose(asked)
        elif knobs[name].labels != asked.labels:
            reason = "it is asked for twice with different choices"
            raise bad_knob(name, reason, "give each knob a name of its own")
        return knobs[name].by_label[labels[name]]

    try:
        build = space(base, knob)
    except MalformedSpace:
        raise
    except Error as error:
        return SpacePoint(knobs, labels, error=error)
    return SpacePoint(knobs, labels, build)


def checked_space(space: Any, check_build: Callable[[Any], None], example: str = _EXAMPLE) -> Space:
    """Wrap a user's space to raise MalformedSpace if it cannot be called, and to `check_build` its result."""

    def checked(base: Any, knob: Callable[..., Any]) -> Any:
        try:
            build = space(base, knob)
        except TypeError as error:
            if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside the space
                raise
            fix = f"pass one such as `{example}`"
            raise MalformedSpace("use", "the space", "it is not a function of `s` and `knob`", fix) from None
        check_build(build)
        return build

    return checked


def _checked_knob(name: str, choices: Iterable[Any], default: Any) -> Knob:
    """Validate the arguments of a space's call of `knob`, and make the Knob."""

    if not isinstance(name, str) or not name:
        raise bad_knob(name, "its name is not a word", 'call it as knob("threads", [64, 128])')
    if isinstance(choices, str) or not np.iterable(choices):
        fix = f"write knob({name!r}, [{choices!r}])"
        raise bad_knob(name, f"its choices are {choices!r}, not a list", fix)
    if isinstance(choices, set | frozenset):  # the order of a set of strings differs between processes
        choices = sorted(choices, key=_order_in_set)
    listed = choices if isinstance(choices, range) else tuple(islice(choices, MAX_CHOICES + 1))
    if not listed:
        # Earlier knobs may leave a later one nothing to offer, which rules out only this configuration.
        raise ArgumentError("use", f"knob {name!r}", "it has no choices", "give it at least one")
    if isinstance(listed, range):
        if max(abs(listed[0]), abs(listed[-1])) > MAX_IN_RANGE:
            raise bad_knob(name, "its range goes beyond 2**53", "split it into several knobs")
        knob = Knob(name, listed, default)
    elif len(listed) > MAX_CHOICES:
        fix = "give a range, or split it into several knobs"
        raise bad_knob(name, f"it has more than {MAX_CHOICES} choices", fix)
    elif len(listed) > FEW_CHOICES and _are_scalars_of_one_type(listed) and isinstance(default, Hashable):
        signs_of_zeros = str([choice for choice in listed if not choice])
        knob = _shared_knob(name, listed, default, repr(type(listed[0])), signs_of_zeros, repr(default))
    else:
        knob = Knob(name, listed, default)
    if default is not None and not knob.matches(default):
        reason = f"its default {default!r} is not among its choices"
        raise bad_knob(name, reason, "add it, or leave the default out")
    return knob


def _order_in_set(choice: Any) -> tuple[int, str, str]:
    text = str(label_of(choice))
    return len(text), text, identifying_text(choice)


def _are_scalars_of_one_type(values: Sequence[Any]) -> bool:
    return len(set(map(type, values))) == 1 and isinstance(values[0], int | float | str | np.number)


@lru_cache(maxsize=32)
def _shared_knob(name: str, choices: tuple[Any, ...], default: Any, *cache_key: Any) -> Knob:
    """A cached Knob for a long list of choices. `cache_key` tells 1 from 1.0, and 0.0 from -0.0."""
    return Knob(name, choices, default)
