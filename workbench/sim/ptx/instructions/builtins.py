"""The functions that the GPU's runtime supplies: `printf`, and the failure of an `assert`."""

import re
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np

from workbench.sim.lanes import Mask, Tracked, Value, both, of_active
from workbench.sim.ptx.group_state import AccessShape, GroupState
from workbench.sim.ptx.steps import PtxStep
from workbench.sim.ptx.values import U32, lanes

MOST_PRINTED = 2**14  # calls of printf whose text is kept. A GPU drops text too, once its buffer is full.
_WIDEST_FIELD = 2**10  # characters
_CONVERSION = re.compile(r"%([-+ #0]*)(\*|\d*)(?:\.(\*|\d*))?(hh|h|ll|l|z|j|t)?([diouxXcpsfFeEgGaA%])")


def _argument(state: GroupState, step: PtxStep, mask: Mask, base: Value, size: int, offset: int = 0) -> Value:
    loaded = state.load(step, Tracked(base), AccessShape(offset, size), mask)
    return state.decided(step, loaded, mask, "an argument")[0]


def _strings(state: GroupState, step: PtxStep, mask: Mask, address: Value) -> Value:
    """The C string at each thread's address, as an array of objects."""
    characters, reading = [], mask
    for offset in count():
        characters.append(_argument(state, step, reading, address, 1, offset))
        if (reading := both(reading, characters[-1] != 0)) is False:
            break
    rows = np.stack(np.broadcast_arrays(*characters), axis=-1)
    texts = [
        row.tobytes().partition(b"\0")[0].decode(errors="replace")
        for row in rows.reshape(-1, len(characters))
    ]
    return np.array(texts, object).reshape(rows.shape[:-1])


def _printf(state: GroupState, step: PtxStep, mask: Mask, params: Sequence[Value]) -> None:
    """`vprintf(format, arguments)`. Threads print in the order of their blocks and numbers."""
    result, *addresses = params
    pointer, arguments = (_argument(state, step, mask, address, 8) for address in addresses)
    formats, group, printed = _strings(state, step, mask, pointer), state.group, state.progress.printed
    lines = []
    for text in set(of_active(mask, formats)[0]):
        part = both(mask, formats == text)
        values = _conversion_values(state, step, part, text, arguments)
        order, *columns = of_active(part, group.blocks * group.launch.threads + group.thread_numbers, *values)
        for lane in np.argsort(order)[: max(MOST_PRINTED + 1 - len(printed), 0)]:
            lines.append((order[lane], _formatted(text, [column.item(lane) for column in columns])))
        state.store(step, Tracked(result), AccessShape(0, 4), part, Tracked(lanes(len(values), U32)[None]))
    printed += [line for _, line in sorted(lines)]


def _conversion_values(
    state: GroupState, step: PtxStep, mask: Mask, text: str, arguments: Value
) -> list[Value]:
    """What a format takes from its arguments, each of which is aligned to its own size."""
    values, offset = [], 0
    for _, width, precision, length, letter in _CONVERSION.findall(text):
        is_long = letter in "ps" or length not in ("", "h", "hh")
        kind = "f8" if letter in "fFeEgGaA" else ("i" if letter in "di" else "u") + ("8" if is_long else "4")
        for dtype in map(np.dtype, ["i4"] * [width, precision].count("*") + [kind] * (letter != "%")):
            offset += -offset % dtype.itemsize + dtype.itemsize
            values.append(
                _argument(state, step, mask, arguments, dtype.itemsize, offset - dtype.itemsize).view(dtype)
            )
        if letter == "s":
            values[-1] = _strings(state, step, mask, values[-1])
        elif length in ("h", "hh") and letter in "diouxX":
            values[-1] = values[-1].astype(kind[0] + ("2" if length == "h" else "1"))
    return values


def _field_size(size: Any) -> str | None:
    """A width or a precision as text, within the limit."""
    return size if size in (None, "") else str(max(min(int(size), _WIDEST_FIELD), -_WIDEST_FIELD))


def _formatted(text: str, values: list[object]) -> str:
    """A format with its values put in. Python's `%` follows C's, but for lengths, `%p` and `%a`."""
    remaining = iter(values)

    def convert(match: re.Match[str]) -> str:
        flags, width, precision, _, letter = match.groups()
        if letter == "%":
            return "%"
        width, precision = (
            _field_size(next(remaining) if size == "*" else size) for size in (width, precision)
        )
        value, precision = next(remaining), None if precision and precision[0] == "-" else precision
        if isinstance(value, float) and letter in "aA":
            digits = re.sub(r"\.?0*p", "p", value.hex())
            value, letter, precision = digits.upper() if letter == "A" else digits, "s", None
        elif isinstance(value, int) and letter == "c":
            value %= 256
        elif isinstance(value, int) and "#" in flags and (letter == "o" or not value):  # Python has 0o10, 0x0
            flags, precision = flags.replace("#", ""), precision or str(len(f"{value:o}") + bool(value))
        spec = f"%{flags}{width}{'' if precision is None else '.' + precision}{letter}"
        return str((f"%#{flags}{width}x" if letter == "p" else spec) % (value,))

    return _CONVERSION.sub(convert, text)


def _assertion_failed(state: GroupState, step: PtxStep, mask: Mask, params: Sequence[Value]) -> None:
    messages = _strings(state, step, mask, _argument(state, step, mask, params[0], 8))
    thread, position = state.group.first(mask, np.arange(messages.size).reshape(messages.shape))
    reason = f"the assertion `{messages.flat[position]}` fails in {thread}"
    raise state.source.fault("assertion", reason, step.site, threads=(thread,))


# Each gets the addresses of its result, if it has one, and of its parameters.
BUILTINS: dict[str, Callable[[GroupState, PtxStep, Mask, Sequence[Value]], None]] = {
    "vprintf": _printf,
    "__assertfail": _assertion_failed,
}
