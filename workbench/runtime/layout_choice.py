"""What a built kernel does with an input of another layout: read it through a variant, or copy it."""

import math
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from workbench.cost_model.time_model import calibration
from workbench.runtime.binding import mismatched_inputs
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import numpy_dtype
from workbench.runtime.launcher.layouts import Order
from workbench.runtime.launcher.signature import Signature, Sizes
from workbench.schedule import BaseSchedule
from workbench.targets import Target
from workbench.wording import duration

AnySchedule = TypeVar("AnySchedule", bound=BaseSchedule)


def permuted_inputs(schedule: BaseSchedule) -> dict[str, Order]:
    """The orders of the inputs that the schedule does not read row by row."""
    return {
        name: tuple(order) for name, order in schedule.state.layouts.items() if list(order) != sorted(order)
    }


def with_layouts(schedule: AnySchedule, orders: Mapping[str, Order]) -> AnySchedule:
    """The same steps, for inputs that are stored in these orders. Other inputs are row-major."""
    result: Any = type(schedule)(schedule.graph)
    for name, order in orders.items():
        result = result.layout(name, order) if order else result
    for step in schedule.steps:
        result = result if step.name == "layout" else step.take(result)
    return result


def copy_ms(signature: Signature, names: Collection[str], sizes: Sizes, target: Target) -> float:
    """The least time for copying these inputs: a launch for each, at the memory's full speed."""
    params = [param for param in signature.inputs if param.name in names]
    moved = sum(2 * math.prod(param.shape_at(sizes)) * numpy_dtype(param.dtype).itemsize for param in params)
    return 1e3 * moved / target.bandwidth + len(params) * calibration()[0].launch_us / 1e3


def notes_on_inputs(call: Arguments, built_for: Signature, target: Target) -> tuple[str, ...]:
    """A sentence for each input that is copied, or is read in place although it is not row-major."""
    notes, copied = [], mismatched_inputs(call)
    for param in call.signature.inputs:
        name, layout = param.name, _in_words(param.order)
        if name in copied:
            order = copied[name]
            why = "sliced, broadcast or byte-swapped" if order is None else f"stored {_in_words(order)}"
            least = duration(copy_ms(call.signature, [name], call.sizes, target))
            notes.append(
                f"{name} is {why}, and the kernel reads it {layout}, so each call copies it first. "
                f"That takes at least {least}, which these times leave out."
            )
        elif param.order != built_for.orders.get(name, ()):
            notes.append(f"{name} is read in place, {layout}, by a variant with the same steps.")
        elif param.order:
            notes.append(f"{name} is read in place, {layout}.")
    return tuple(notes)


def _in_words(order: Order) -> str:
    return f"in the order {order}" if order else "row by row"
