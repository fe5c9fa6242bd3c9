"""Telling knobs from measurements among the columns of a table, such as one of Kernel Tuner's results."""

import re
from collections.abc import Sequence

import pandas as pd

from workbench.errors import ArgumentError
from workbench.search.trials import COLUMNS

OVERHEADS = "(?:compile|verification|benchmark|strategy|framework)_time"  # Kernel Tuner adds them to a result
# No knob has such a name, so a table with one holds measurements besides its time.
_METRIC = re.compile(rf"{OVERHEADS}|timestamp|__error__|.*flops?/[sw].*|[kmgt]flops|.*\b[kmgt]i?b/s\W*", re.I)
# In such a table these are measurements too: Kernel Tuner's own, and those of its observers.
_OBSERVED = re.compile(r"times?|ray_actor_id|host_name|\w+__\w+\.[\w.]+")
_REGISTERS = "num_regs"  # its observer may report before the time, and a knob may have the name too
_FRACTION = r"[-+]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?"


def with_time_column(header: list[str | None]) -> list[str | None]:
    """Rename `time` to `time_ms` in a table of Kernel Tuner's, where it is known to be in milliseconds."""
    if "time_ms" in header or not any(re.fullmatch(OVERHEADS, name or "") for name in header):
        return header
    return ["time_ms" if name == "time" else name for name in header]


def named_knobs(table: str, columns: Sequence[str], knobs: Sequence[str]) -> list[str]:
    """The columns that the user calls knobs."""
    offered = [name for name in columns if name not in COLUMNS]
    if not pd.api.types.is_list_like(knobs) or not (wanted := list(knobs)):
        raise ArgumentError("replay with", f"knobs={knobs!r}", "it is no list of names", _naming(offered))
    if unknown := [name for name in wanted if name not in offered]:
        reason = f"{unknown[0]!r} is not among the columns that can be knobs: {', '.join(offered)}"
        raise ArgumentError("replay", table, reason, "correct `knobs`")
    return [name for name in offered if name in wanted]


def inferred_knobs(table: str, cells: pd.DataFrame) -> list[str]:
    """The columns that are knobs. Raises if the table has metrics and one could be taken for a knob.

    A user's metric may have any name, but Kernel Tuner puts the knobs before all that it measures.
    """
    offered = [name for name in cells.columns if name not in COLUMNS]
    has_runs = "times" in offered and any(str(cell).startswith("[") for cell in cells["times"])
    if not (has_runs or any(map(_METRIC.fullmatch, offered))):
        return offered
    unknown = [name for name in offered if not (_METRIC.fullmatch(name) or _OBSERVED.fullmatch(name))]
    measured = {"time_ms", *offered} - {*unknown}
    first = next(position for position, name in enumerate(cells.columns) if name in measured)
    knobs = [name for name in cells.columns[:first] if name in unknown]
    text = cells[unknown].map(str)
    # The columns may have been reordered. A metric has a new fraction in most rows, and a knob that
    # stands among the metrics leaves rows that the others do not tell apart.
    doubts = [name for name in knobs if name == _REGISTERS or _looks_measured(text[name])]
    if not knobs or text.duplicated(knobs).sum() > text.duplicated().sum():
        doubts += [name for name in unknown if name not in knobs]
    if doubts:
        reason = f"it has metrics besides its time, and {doubts[0]!r} could be a knob or a metric"
        raise ArgumentError("replay", table, reason, _naming(unknown))
    return knobs


def _looks_measured(column: pd.Series) -> bool:
    return bool(2 * column[column.str.fullmatch(_FRACTION)].nunique() > len(column))


def _naming(columns: Sequence[str]) -> str:
    return f"name the knobs, as in wb.replay(table, knobs={list(columns)}), leaving out any metric"
