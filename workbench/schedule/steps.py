"""A schedule's steps as data, as JSON and as Python."""

import inspect
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from workbench.errors import ScheduleError, suggest
from workbench.ir import memo

FORMAT, VERSION = "workbench.schedule", 1
MAX_STEPS = 10_000
PRIMITIVES: dict[str, inspect.Signature] = {}  # saved steps can name nothing else
_remembered = memo(kept=512)

AnySchedule = TypeVar("AnySchedule")
Arguments = ParamSpec("Arguments")


@dataclass(frozen=True, slots=True)
class Step:
    """One call of a primitive, with its arguments."""

    name: str
    args: tuple[Any, ...]
    options: tuple[tuple[str, Any], ...]

    def __str__(self) -> str:
        parts = [*map(repr, self.args), *(f"{name}={value!r}" for name, value in self.options)]
        return f"{self.name}({', '.join(parts)})"

    def take(self, schedule: AnySchedule) -> AnySchedule:
        """The schedule with this step added. A search replays the same first steps often, so it is cached."""
        old: Any = schedule

        def outcome() -> tuple[Step, Any]:
            new = getattr(old, self.name)(*self.args, **dict(self.options))
            return new.steps[-1], new.state

        return old.with_step(*_remembered((old.state, str(self)), outcome))  # as text, True differs from 1


def _plain(value: Any) -> Any:
    """An argument in plain Python types: knob values may come from NumPy or pandas, and lists from JSON."""
    return tuple(map(_scalar, value)) if isinstance(value, (list, tuple)) else _scalar(value)


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def recorded(
    primitive: Callable[Concatenate[AnySchedule, Arguments], Any],
) -> Callable[Concatenate[AnySchedule, Arguments], AnySchedule]:
    """Turn a method that gives a new state into one that gives a new schedule, and records the step."""
    name = primitive.__name__
    PRIMITIVES[name] = inspect.signature(primitive)

    @wraps(primitive)
    def method(schedule: Any, /, *args: Any, **options: Any) -> Any:
        step = Step(name, tuple(map(_plain, args)), tuple(zip(options, map(_plain, options.values()))))
        try:
            state = primitive(schedule, *step.args, **dict(step.options))  # type: ignore[call-arg]
        except TypeError:
            _check_arguments(step)
            raise
        return schedule.with_step(step, state)

    return method


def _check_arguments(step: Step) -> None:
    signature = PRIMITIVES[step.name]
    try:
        signature.bind(None, *step.args, **dict(step.options))
    except TypeError as error:
        fix = f"its parameters are {', '.join(list(signature.parameters)[1:])}"
        raise ScheduleError("take", f"the step {step}", str(error), fix) from None


def as_calls(steps: Sequence[Step]) -> str:
    """The steps as chained calls on one line, such as `.split('i', 32).unroll('j')`."""
    return "".join(f".{step}" for step in steps)


def to_python(steps: Sequence[Step]) -> str:
    return "(s." + "\n  .".join(map(str, steps)) + ")" if steps else "s"


def to_json(steps: Sequence[Step]) -> str:
    saved = [{"step": step.name, "args": step.args, "options": dict(step.options)} for step in steps]
    return json.dumps({"format": FORMAT, "version": VERSION, "steps": saved})


def from_json(saved: Any) -> list[Step]:
    """The steps in the text that `to_json` gave, or in that text parsed."""

    def unreadable(reason: str, fix: str = "pass the text that Schedule.to_json gave") -> ScheduleError:
        return ScheduleError("apply", "the saved schedule", reason, fix)

    try:
        data = json.loads(saved) if isinstance(saved, str | bytes) else saved
        if data["format"] != FORMAT:
            raise unreadable(f"its format is {data['format']!r}")
        if data["version"] != VERSION:
            reason = f"its version is {data['version']!r}, and {VERSION} is known"
            raise unreadable(reason, "upgrade workbench")
        steps = [Step(s["step"], tuple(s["args"]), tuple(s["options"].items())) for s in data["steps"]]
        unknown = [step.name for step in steps if step.name not in PRIMITIVES]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise unreadable(f"it is damaged, or not a schedule ({type(error).__name__}: {error})") from None
    if unknown:
        raise unreadable(f"{unknown[0]!r} is not a primitive", suggest(unknown[0], PRIMITIVES))
    return steps
