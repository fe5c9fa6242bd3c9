"""Reading a table of configurations and times for `wb.replay`, from a DataFrame or a file.

pandas splits the cells. This module finds the header, skips titles and totals, and checks the values.
"""

import csv
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import pandas as pd

from workbench.errors import ArgumentError
from workbench.search.space.knobs import Knob
from workbench.search.space.labels import Labels
from workbench.search.storage.kernel_tuner import is_json, read_results
from workbench.search.storage.table_cells import GUARD, Cells, NumberParser, column_name, is_gap, knob_value
from workbench.search.storage.table_columns import OVERHEADS, inferred_knobs, named_knobs, with_time_column
from workbench.search.trials import COLUMNS, OK

# The header is the first line with a cell such as time_ms or "Time (ms)". The separator stands beside that.
# Kernel Tuner's plain `time` could be any word, so its header is found by a cell such as compile_time.
_TIME = rf""" *"?(?:time[^a-z0-9,;\t|\n]*ms[])]?|{OVERHEADS})"? *"""
_HEADER = re.compile(rf"([,;\t|]){_TIME}(?=\1|\r|$)|(?:^|\r){_TIME}([,;\t|])", re.I | re.M)
_UNIT = re.compile(r"(time)?[\W_]*(ms|milliseconds?)\W*", re.I)
_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|average|mean|median|min|minimum|max|maximum|best|count):?")
_GZIP_MAGIC = b"\x1f\x8b"
_SPARE_COLUMNS = 16  # rows may run on beyond the header, with empty cells
_COLUMNS_FIX = "give it a column for each knob, and time_ms in milliseconds"


@dataclass(frozen=True)
class Row:
    """One recorded trial. `time_ms` is None if it failed."""

    labels: Labels
    time_ms: float | None
    status: str = OK
    predicted_ms: float | None = None


@dataclass(frozen=True)
class TimingTable:
    name: str
    knobs: list[str]
    rows: list[Row]
    time_source: str
    choices: dict[str, Knob]  # what the labels stand for


def read_table(table: Any, decimal: str | None = None, knobs: Sequence[str] | None = None) -> TimingTable:
    """Read a DataFrame, or a CSV or JSON file, which may be gzipped. The options are those of `wb.replay`."""
    if decimal not in (None, ".", ","):
        raise ArgumentError("replay with", f"decimal={decimal!r}", "it is no decimal mark", 'pass "." or ","')
    if isinstance(table, pd.DataFrame):
        if levels := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(levels)  # after groupby or set_index, knobs are in the index
        return _TableReader("the table", table, knobs, is_text=False).table(decimal)
    if not isinstance(table, str | os.PathLike):
        reason = "it is neither a DataFrame nor the path of a CSV or JSON file"
        raise ArgumentError("replay", f"a {type(table).__name__}", reason, "pass one, such as `result.frame`")
    name, path = os.path.basename(table), os.path.expanduser(table)
    try:
        with open(path, "rb") as file:
            data = file.read()
        text = (gzip.decompress(data) if data.startswith(_GZIP_MAGIC) else data).decode("utf-8-sig")
        if is_json(name, text):
            return _TableReader(name, read_results(name, text), knobs, is_text=False).table(decimal)
        cells, separator = _parse(name, text)
    except UnicodeDecodeError:
        fix = 'save it as UTF-8, which a spreadsheet calls "CSV UTF-8"'
        raise ArgumentError("replay", name, "it is not UTF-8 text", fix) from None
    except (OSError, EOFError, zlib.error, csv.Error, pd.errors.ParserError) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ArgumentError("replay", repr(os.fspath(table)), reason, "check the path and the file") from None
    return _TableReader(name, cells, knobs, is_text=True).table(decimal, separator)


def _parse(name: str, text: str) -> tuple[pd.DataFrame, str]:
    """Split CSV text into the cells below its header, indexed by line number, and give its separator."""
    if not (header := _HEADER.search(text)):
        first = text.strip()[:80].splitlines()
        reason = f"no line names a time_ms column and a knob; the first is {first[0]!r}" if first else None
        raise ArgumentError("replay", name, reason or "it is empty", _COLUMNS_FIX)
    lines, separator = io.StringIO(text, newline="").readlines(), header[1] or header[2]
    start = len(io.StringIO(text[: header.end()], newline="").readlines()) - 1
    cells = pd.read_csv(
        io.StringIO("".join(lines[start:]), newline=""),
        sep=separator,
        names=range(lines[start].count(separator) + _SPARE_COLUMNS),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
        engine="python",  # the C parser cuts a cell at a NUL, and lets a stray quote pass
    )
    names = cells.iloc[0].tolist()  # None beyond the header's end
    heights = cells.fillna("").sum(axis=1).str.count("\n") + 1
    cells.index = start + 1 + heights.cumsum() - heights
    return cells.iloc[1:].set_axis(pd.Index(names, dtype=object), axis=1), separator


class _TableReader:
    """Turns cells into a TimingTable. They are text if they come from a file, and else Python values."""

    def __init__(self, name: str, cells: pd.DataFrame, knobs: Sequence[str] | None, is_text: bool) -> None:
        self.name, self.is_text, place = name, is_text, "line" if is_text else "row"
        header = [None if cell is None and is_text else column_name(str(cell)) for cell in cells.columns]
        if not self.is_text and {"time_ms", "status", "time_source"} <= set(cells.columns):
            header = [name and str(cell) for name, cell in zip(header, cells.columns)]  # ours, so exact
        is_ours = {"time_ms", "status", "time_source"} <= set(header)
        header = with_time_column(header)
        named = list(filter(None, header))  # a column without a name holds row numbers, or nothing
        if repeated := [column for column in named if named.count(column) > 1]:
            raise self._refusal(f"it has two columns named {repeated[0]!r}", "rename or remove one")
        if knobs is not None:
            self.knobs = named_knobs(name, named, knobs)
        elif is_ours or "time_ms" not in named:
            self.knobs = [column for column in named if column not in COLUMNS]
        else:
            self.knobs = inferred_knobs(name, cells.set_axis(header, axis=1)[named])
        header = [column if column in (None, *self.knobs, *COLUMNS) else "" for column in header]
        if "time_ms" not in named or not self.knobs:
            raise self._refusal(f"its columns are {', '.join(named) or 'none'}", _COLUMNS_FIX)
        self.rows: list[tuple[str, Cells]] = [(f"{place} {index}", {}) for index in cells.index]
        for position, column in enumerate(header):
            values = cells.iloc[:, position].tolist()
            for (where, row), cell, is_empty in zip(self.rows, values, is_gap(values, column, self.is_text)):
                if column is None and not is_empty:
                    fix = "put quotes round cells that hold the separator, such as decimal commas"
                    raise self._refusal(f"{where} has more cells than the header, such as {cell!r}", fix)
                if column and not is_empty:
                    row[column] = cell.strip() if self.is_text and not cell.startswith(GUARD) else cell
        self.rows = [(where, row) for where, row in self.rows if not self._is_layout(row)]

    def table(self, decimal: str | None, separator: str = "") -> TimingTable:
        self.numbers = NumberParser(
            self.name, self.rows, self.knobs if self.is_text else [], decimal, separator
        )
        self.rows = [(where, row) for where, row in self.rows if not self._is_total(where, row)]
        if not self.rows:
            raise self._refusal("it has no rows", "add a row for each configuration")
        sources = sorted({self._text(row["time_source"]) for _, row in self.rows if "time_source" in row})
        if len(sources) > 1:
            reason = f"it mixes times that cannot be ranked together: {' and '.join(map(repr, sources[:2]))}"
            raise self._refusal(reason, "keep the rows of one time_source")
        configs: list[Labels] = [{} for _ in self.rows]
        choices = {
            name: knob for name in self.knobs if (knob := self._read_knob(name, configs, bool(sources)))
        }
        rows = [self._row(where, row, labels) for (where, row), labels in zip(self.rows, configs)]
        return TimingTable(self.name, self.knobs, rows, sources[0] if sources else "", choices)

    def _is_layout(self, row: Cells) -> bool:
        """Whether a row holds no data: it is blank, a repeated header, a unit, a title or a ruled line."""
        if len(row) == 1 < len(self.knobs) and self.is_text and "time_ms" not in row:
            return bool(re.search(r"[^\W\d]{2}\W* |^\W{3,}$", *row.values()))
        time = row.get("time_ms")
        return not row or (isinstance(time, str) and bool(_UNIT.fullmatch(time)))

    def _is_total(self, where: str, row: Cells) -> bool:
        """Whether a row is the total of the others. Raises if it could be a summary or a configuration."""
        filled = [name for name in self.knobs if name in row]
        word = row[filled[0]].lower() if filled and self.is_text else ""
        if "status" in row or not self.is_text or (filled and not _SUMMARY.fullmatch(word)):
            return False
        column = {other.get(filled[0], "").lower() for _, other in self.rows} if filled else set()
        others = [self.numbers.read(cell) for cell in column if cell and not _SUMMARY.fullmatch(cell)]
        among_numbers = bool(others) and None not in others
        stands_alone = len(filled) == 1 and (len(self.knobs) > 1 or among_numbers)
        is_likely = not filled or ("total" in word) + among_numbers + stands_alone > 1
        if not (is_likely or "total" in word):
            return False
        # A total is half of the column's sum, which includes it.
        adds_up = math.isclose(2 * (self._time(where, row, "time_ms") or -1), self._sum, rel_tol=1e-4)
        if adds_up == is_likely:
            return adds_up
        if not filled:
            reason = f"{where} has no knob, only {next(iter(row.values()))!r}"
            raise self._refusal(reason, "fill or delete it")
        fix = f"delete the row, or write {GUARD}{row[filled[0]]} if that is a value of {filled[0]}"
        raise self._refusal(f"{row[filled[0]]!r} on {where} may be a summary of the other rows", fix)

    @cached_property
    def _sum(self) -> float:
        timed = [(where, row) for where, row in self.rows if row.get("status", OK).lower() == OK]
        return sum(self._time(where, row, "time_ms") or 0 for where, row in timed)

    def _read_knob(self, name: str, configs: Sequence[Labels], is_exact: bool) -> Knob | None:
        """Add one column's labels to the configurations. `is_exact` if workbench wrote the table."""
        cells = [(config, row[name]) for config, (_, row) in zip(configs, self.rows) if name in row]
        values = {(type(cell), repr(cell)): cell for _, cell in cells}
        if self.is_text:
            values = {key: knob_value(cell, self.numbers) for key, cell in values.items()}
        # Other programs write 4.0 for 4, as pandas does in a column with gaps. Our own tables do not.
        if not is_exact and all(type(value) is float and value.is_integer() for value in values.values()):
            values = {key: value if str(value) == "-0.0" else int(value) for key, value in values.items()}
        if not values:
            return None
        knob = Knob(name, list(values.values()))
        labels = {key: knob.find(value) for key, value in values.items()}
        for config, cell in cells:
            config[name] = labels[type(cell), repr(cell)]
        return knob

    def _row(self, where: str, row: Cells, labels: Labels) -> Row:
        status, time_ms = self._text(row.get("status", OK)), None
        if status.lower() == OK:
            time_ms = self._time(where, row, "time_ms")
            status = OK if time_ms else f"failed: {row.get('time_ms', 'no time was recorded')}"
        return Row(labels, time_ms, status, self._time(where, row, "predicted_ms"))

    def _time(self, where: str, row: Cells, column: str) -> float | None:
        """A cell's time in milliseconds. None for a gap, for infinity, and for words such as "failed"."""
        cell = row.get(column, "")
        if isinstance(cell, str) and not any(map(str.isdigit, cell)):
            return None
        number = self.numbers.read(cell.removesuffix("ms").strip()) if isinstance(cell, str) else cell
        if not isinstance(number, Real) or isinstance(number, bool) or number <= 0:
            fix = "give a positive number of milliseconds, or leave the cell empty if the run failed"
            raise self._refusal(f"{column} is {cell!r} on {where}", fix)
        return float(number) if math.isfinite(number) else None

    def _text(self, cell: Any) -> str:
        return cell.removeprefix(GUARD) if self.is_text else str(cell)

    def _refusal(self, reason: str, fix: str) -> ArgumentError:
        return ArgumentError("replay", self.name, reason, fix)
