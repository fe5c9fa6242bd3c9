"""Running a space, `space(schedule, knob)`, to learn its knobs and get the schedule that they pick."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from workbench.errors import ArgumentError, Error

Space = Callable[[Any, Callable[..., Any]], Any]
Label = bool | int | float | str | None
Labels = dict[str, Label]  # a configuration as data: what Optuna and the storage hold

MAX_CHOICES = 100_000


def label_of(value: Any) -> Label:
    """A choice as plain data that is the same in every process."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    name = getattr(value, "__name__", None)
    return name if isinstance(name, str) else str(value)


def describe(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={label_of(value)}" for name, value in config.items()) or "no knobs"


@dataclass(frozen=True)
class Knob:
    name: str
    choices: tuple[Any, ...]
    default: Any

    @cached_property
    def by_label(self) -> dict[Label, Any]:
        """Its distinct choices. Different objects that print alike are told apart by position."""
        found: dict[Label, Any] = {}
        for position, choice in enumerate(self.choices):
            label = label_of(choice)
            if label in found and found[label] is not choice and found[label] != choice:
                label = f"{label} #{position}"
            found.setdefault(label, choice)
        return found

    @cached_property
    def labels(self) -> tuple[Label, ...]:
        return tuple(self.by_label)

    def find(self, value: Any) -> Label:
        """The label of a choice, given as itself or as a label; that of the default if it is not offered."""
        for wanted in (value, self.default):
            for label, choice in self.by_label.items():
                if choice is wanted:
                    return label
            if label_of(wanted) in self.by_label:
                return self.labels[self.labels.index(label_of(wanted))]
        raise AssertionError("the default is one of the choices")


@dataclass(frozen=True)
class Point:
    """One run of a space. If a step was illegal, it has the knobs asked until then, and the error."""

    knobs: dict[str, Knob]
    labels: Labels
    schedule: Any = None  # a Schedule, or a Kernel if the space built it
    error: Error | None = None

    @property
    def config(self) -> dict[str, Any]:
        return {name: self.knobs[name].by_label[label] for name, label in self.labels.items()}


class MalformedSpace(ArgumentError):
    """A fault in the space itself, as opposed to one illegal configuration."""


def configure(space: Space, schedule: Any, config: Mapping[str, Any] | None = None) -> Point:
    """Run a space with these values. A knob whose value is missing, or not on offer, takes its default."""
    return run_space(space, schedule, following(config or {}))


def following(config: Mapping[str, Any]) -> Callable[[Knob], Label]:
    return lambda knob: knob.find(config.get(knob.name, knob.default))


def run_space(space: Space, schedule: Any, choose: Callable[[Knob], Label]) -> Point:
    """Run a space, asking `choose` once for each knob."""
    knobs: dict[str, Knob] = {}
    labels: Labels = {}

    def knob(name: str, choices: Iterable[Any], default: Any = None) -> Any:
        asked = _checked_knob(name, choices, default)
        if name not in knobs:
            knobs[name], labels[name] = asked, choose(asked)
        elif knobs[name].labels != asked.labels:
            reason = "it is asked for twice with different choices"
            raise MalformedSpace("use", f"knob {name!r}", reason, "give each knob a name of its own")
        return knobs[name].by_label[labels[name]]

    try:
        scheduled = space(schedule, knob)
    except MalformedSpace:
        raise
    except TypeError as error:
        if error.__traceback__ and error.__traceback__.tb_next:  # it came from inside the space
            raise
        fix = "pass one such as `def space(s, knob): return s.split('i', knob('tile', [32, 64]))`"
        raise MalformedSpace("use", "the space", "it is not a function of `s` and `knob`", fix) from None
    except Error as error:
        return Point(knobs, labels, error=error)
    if not hasattr(scheduled, "graph"):
        reason = f"it returned {type(scheduled).__name__}, not a schedule"
        raise MalformedSpace("use", "the space", reason, "return the schedule that its last step gives")
    return Point(knobs, labels, scheduled)


def _checked_knob(name: str, choices: Iterable[Any], default: Any) -> Knob:
    def refuse(reason: str, fix: str) -> MalformedSpace:
        return MalformedSpace("use", f"knob {name!r}", reason, fix)

    if not isinstance(name, str) or not name:
        raise refuse("its name is not a word", 'call it as knob("threads", [64, 128])')
    if isinstance(choices, str) or not isinstance(choices, Iterable):
        raise refuse(f"its choices are {choices!r}, not a list", f"write knob({name!r}, [{choices!r}])")
    if isinstance(choices, set | frozenset):  # the order of a set of strings differs between processes
        choices = sorted(choices, key=lambda choice: (len(str(choice)), str(choice)))
    listed = tuple([choice for choice, _ in zip(choices, range(MAX_CHOICES + 1))])
    if len(listed) > MAX_CHOICES:
        raise refuse(f"it has more than {MAX_CHOICES} choices", "split it into several knobs")
    if not listed:
        # Earlier knobs may leave a later one nothing to offer, which rules out only this configuration.
        raise ArgumentError("use", f"knob {name!r}", "it has no choices", "give it at least one")
    if default is not None and label_of(default) not in map(label_of, listed):
        raise refuse(f"its default {default!r} is not among its choices", "add it, or leave the default out")
    return Knob(name, listed, listed[0] if default is None else default)
