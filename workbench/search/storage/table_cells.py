"""Converting between Python values and the cells of a table of times, to read and write CSV files."""

import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.errors import ArgumentError
from workbench.search.space.labels import Label, Labels, is_bare, text_of, value_of
from workbench.search.trials import COLUMNS

Cells = dict[str, Any]  # the filled cells of a row, by column
Rows = Sequence[tuple[str, Cells]]  # each with its place for messages, such as "line 3"

GUARD = "'"  # as in a spreadsheet, what follows it is text
_NEEDS_GUARD = re.compile(r"""[-=+@'\d.,−]|NaN$""")
_TIME_COLUMNS = ("time_ms", "predicted_ms", "final_ms")
_MAX_INT_DIGITS = 300  # a longer integer might not fit a float
_WHOLE = r"([1-9]\d{0,2}([%s '’\u00a0\u202f]\d{3})+|\d+)"
_NUMBERS = {  # by decimal mark
    mark: re.compile(rf"[-+−]?({_WHOLE % group}(\{mark}\d*)?|\{mark}\d+)([eE][-+]?\d+)?")
    for mark, group in (".,", ",.")
}


class NumberParser:
    """Parses numbers by the table's decimal mark, inferred unless given: 1.250 may be 1.25 or 1250."""

    def __init__(
        self, table: str, rows: Rows, knobs: Sequence[str], mark: str | None, separator: str
    ) -> None:
        # Knob columns count only if the times do not show the mark, since a knob's 1,2 may be a pair.
        shown, doubt = ({mark: ""}, "") if mark else _decimal_marks(rows, _TIME_COLUMNS)
        if not shown:
            shown, knobs_doubt = _decimal_marks(rows, knobs)
            shown, doubt = shown if len(shown) == 1 and separator == ";" else {}, doubt or knobs_doubt
        if len(shown) > 1:
            reason = f"its times mix decimal points and commas: {' and '.join(shown.values())}"
            raise ArgumentError("replay", table, reason, "write them all in one way")
        # Where commas separate the cells, a point is a decimal point.
        if doubt and not shown and (separator not in ("", ",") or "," in doubt):
            reason = f"{doubt} may mark decimals or thousands"
            raise ArgumentError("replay", table, reason, 'pass decimal="." or decimal="," to wb.replay')
        self.mark = next(iter(shown), ".")

    def read(self, text: str) -> int | float | None:
        if not _NUMBERS[self.mark].fullmatch(text):
            return None
        text = re.sub(rf"[^-+\deE{self.mark}]", "", text.replace("−", "-")).replace(",", ".")
        return int(text) if text.lstrip("+-").isdigit() and len(text) < _MAX_INT_DIGITS else float(text)


def _decimal_marks(rows: Rows, columns: Sequence[str]) -> tuple[dict[str, str], str]:
    """Find the decimal marks that the cells prove, each with an example, and one ambiguous cell."""
    shown: dict[str, str] = {}
    doubts: dict[bool, str] = {}
    for where, row in rows:
        for cell in map(row.get, columns):
            if isinstance(cell, str) and ("." in cell or "," in cell):
                number = cell.removesuffix("ms").strip()
                fitting = [mark for mark, pattern in _NUMBERS.items() if pattern.fullmatch(number)]
                if len(fitting) == 1:
                    shown.setdefault(fitting[0], f"{cell!r} on {where}")
                elif fitting:
                    doubts.setdefault("," in cell, f"{cell!r} on {where}")
    return shown, doubts.get(True) or doubts.get(False, "")


def column_name(cell: str) -> str:
    """The standard name for a header such as "Time (ms)", else the knob's name, or "" for row numbers."""
    if cell.startswith(GUARD):
        return cell.removeprefix(GUARD)
    plain = re.sub(r"[^a-z0-9]+", "_", cell.lower()).strip("_")
    return plain if plain in COLUMNS else "" if re.fullmatch(r"Unnamed: \d+", cell) else cell.strip()


def is_gap(cells: Sequence[Any], column: str | None, is_text: bool) -> list[bool]:
    """Which cells of a column are empty. In a knob's column None is a value, as is NaN if gaps are pd.NA."""
    if is_text:
        return [cell is None or cell.strip() in ("", "NaN") for cell in cells]
    nan_is_value = column not in COLUMNS and any(cell is pd.NA for cell in cells)
    return [
        cell is pd.NA
        or (column in COLUMNS and (cell is None or cell == ""))
        or (_is_nan(cell) and not nan_is_value)
        for cell in cells
    ]


def knob_value(cell: str, numbers: NumberParser) -> Any:
    """The value that the text of a knob's cell stands for."""
    if cell.startswith(GUARD):
        return cell.removeprefix(GUARD)
    if (number := numbers.read(cell)) is None:
        value = value_of(cell)
        is_foreign_number = isinstance(value, int | float) and any(map(str.isdigit, cell))
        return cell if is_foreign_number else value
    # 32.00 is a spreadsheet's format for 32. Python writes the float as 32.0.
    is_formatted = isinstance(number, float) and number.is_integer() and cell.replace(",", ".") != str(number)
    return int(number) if is_formatted else number


def knob_frame(configs: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """A DataFrame with a column for each knob, in which every value keeps its type."""
    columns = {}
    for name in dict.fromkeys(name for config in configs for name in config):
        gap = pd.NA if any(_is_nan(config.get(name)) for config in configs) else np.nan
        values = [config.get(name, gap) for config in configs]
        # Left to itself, pandas would turn 4 into 4.0 and None into NaN in a column with gaps.
        is_uniform = all(name in config for config in configs) and len(set(map(type, values))) == 1
        is_typed = is_uniform and np.isscalar(values[0])
        columns[name] = pd.Series(values, dtype=None if is_typed else object)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(configs)))


def write_csv(
    frame: pd.DataFrame, path: str | os.PathLike[str], knobs: Sequence[tuple[Mapping[str, Any], Labels]]
) -> None:
    """Write a result's table. `knobs` has each row's configuration and labels."""
    text = {}
    for name in frame.columns:
        if name in COLUMNS:
            text[name] = ["" if _is_nan(cell) else _cell(cell) for cell in frame[name]]
        else:
            header = _cell(name) if column_name(name) == name else GUARD + name
            text[header] = [
                _cell(config[name], labels[name]) if name in config else "" for config, labels in knobs
            ]
    try:
        # With this line end, a cell that holds either of its characters is quoted.
        pd.DataFrame(text).to_csv(path, index=False, lineterminator="\r\n")
    except OSError as error:
        reason = error.strerror or str(error)
        raise ArgumentError("write", repr(str(path)), reason, "check the path") from None


def _cell(value: Any, label: Label = None) -> str:
    """A value as text, with a leading GUARD if it would be read as a formula or as another value."""
    text = value if type(value) is str else text_of(value, label)
    if isinstance(value, str):
        return text if is_bare(text) and not _NEEDS_GUARD.match(text) else GUARD + text
    return GUARD + text if _NEEDS_GUARD.match(text) and value_of(text) is text else text


def _is_nan(value: Any) -> bool:
    return isinstance(value, float | np.floating) and math.isnan(value)
