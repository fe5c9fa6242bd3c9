"""Tables of configurations and times: ours on the way out, and anybody's on the way in."""

from __future__ import annotations

import csv
import gzip
import io
import math
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from workbench.errors import ArgumentError
from workbench.search.spaces import Label, Labels, label_of
from workbench.search.trials import COLUMNS, OK

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "'")
_DELIMITERS = ",;\t|"
_WORDS: dict[str, Label] = {"True": True, "TRUE": True, "False": False, "FALSE": False, "None": None}
_SUMMARIES = re.compile(
    r"(grand |sub)?totals?|sum|average|mean|median|min(imum)?|max(imum)?|best|count", re.I
)
_HEADINGS = re.compile(r"(time)?[\W_]*(ms|milliseconds?)\W*", re.I)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_NO_GROUPS = str.maketrans("−", "-", " '’\u00a0\u202f")


@dataclass(frozen=True)
class Row:
    labels: Labels
    time_ms: float | None
    status: str = OK
    predicted_ms: float | None = None


@dataclass(frozen=True)
class Table:
    name: str
    knobs: list[str]
    rows: list[Row]
    time_source: str


def knob_frame(configs: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    columns = {}
    for name in dict.fromkeys(name for config in configs for name in config):
        values = [config.get(name, np.nan) for config in configs]
        kinds = set(map(type, values))
        is_uniform = all(name in config for config in configs) and (len(kinds) == 1 or kinds == {int, float})
        # Left to itself, pandas would turn 4 into 4.0 and None into NaN in a column with gaps.
        columns[name] = pd.Series(values, dtype=None if is_uniform else object)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(configs)))


def write_csv(frame: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    def as_text(value: Any) -> str:
        if isinstance(value, float) and math.isnan(value):
            return ""
        label = label_of(value)
        return f"'{label}" if isinstance(label, str) and label.startswith(_FORMULA_STARTS) else str(label)

    try:
        frame.astype(object).map(as_text).rename(columns=as_text).to_csv(path, index=False)
    except OSError as error:
        raise ArgumentError(
            "write", repr(str(path)), error.strerror or str(error), "check the path"
        ) from None


def read_table(table: Any) -> Table:
    """A DataFrame, or the path of a CSV file, which may be gzipped."""
    if isinstance(table, pd.DataFrame):
        if levels := [name for name in table.index.names if name is not None and name not in table.columns]:
            table = table.reset_index(levels)  # after groupby or set_index, knobs are in the index
        cells = zip(*[table.iloc[:, position].tolist() for position in range(table.shape[1])])
        rows = [(f"row {index}", list(row)) for index, row in zip(table.index, cells)]
        return _Reader("the table", [str(name) for name in table.columns], rows, is_text=False).table()
    if not isinstance(table, str | os.PathLike):
        reason = "it is neither a DataFrame nor the path of a CSV file"
        raise ArgumentError("replay", f"a {type(table).__name__}", reason, "pass one, such as `result.frame`")
    name = os.path.basename(table)
    try:
        with (gzip.open if name.endswith(".gz") else open)(
            os.path.expanduser(table), "rt", encoding="utf-8-sig", newline=""
        ) as file:
            text = file.read()
        (_, header), *rows = _records(name, text)
    except UnicodeDecodeError:
        raise ArgumentError("replay", name, "it is not UTF-8 text", 'save it as "CSV UTF-8"') from None
    except (OSError, EOFError, zlib.error, csv.Error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise ArgumentError("replay", repr(os.fspath(table)), reason, "check the path and the file") from None
    return _Reader(name, header, rows, is_text=True).table()


def _column_name(cell: str) -> str:
    name = _unguarded(cell.strip())
    plain = re.sub(r"[^a-z0-9]+", "_", name.lower()).strip("_")
    return plain if plain in COLUMNS else name


def _unguarded(text: str) -> str:
    return text[1:] if text.startswith("'") else text


def _records(name: str, text: str) -> Iterator[tuple[str, list[Any]]]:
    """The header, which is the first line with time_ms and shows the delimiter, and the rows below it."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines):
        for delimiter in _DELIMITERS if "time" in line.lower() else ():
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if len(cells) > 1 and "time_ms" in map(_column_name, cells):
                reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
                yield from ((f"line {start + reader.line_num}", row) for row in reader)
                return
    first = next((line.strip() for line in lines if line.strip()), "")
    reason = (
        f"no line names a time_ms column and a knob; the first is {first[:80]!r}" if first else "it is empty"
    )
    raise ArgumentError("replay", name, reason, "give it a column for each knob, and time_ms in milliseconds")


class _Reader:
    def __init__(
        self, name: str, header: list[str], rows: list[tuple[str, list[Any]]], is_text: bool
    ) -> None:
        self.is_text = is_text  # whether the knobs' values have yet to be parsed
        self.name, self.header = name, [_column_name(cell) for cell in header]
        # A column without a name holds row numbers, or nothing.
        named = [each for each in self.header if each and not re.fullmatch(r"Unnamed: \d+", each)]
        self.knobs = [each for each in named if each not in COLUMNS]
        if repeated := [each for each in named if named.count(each) > 1]:
            raise self._refusal(f"it has two columns named {repeated[0]!r}", "rename or remove one")
        if "time_ms" not in named or not self.knobs:
            reason = f"its columns are {', '.join(named) or 'none'}"
            raise self._refusal(reason, "give it a column for each knob, and time_ms in milliseconds")
        self.rows = [(where, row) for where, cells in rows if (row := self._by_column(where, cells))]
        self.decimal_mark = self._decimal_mark()
        self._labels: dict[str, Label] = {}

    def table(self) -> Table:
        if not self.rows:
            raise self._refusal("it has no rows", "add a row for each configuration")
        sources = sorted({str(row["time_source"]) for _, row in self.rows if "time_source" in row})
        if len(sources) > 1:
            reason = f"it mixes times that cannot be ranked together: {' and '.join(map(repr, sources[:2]))}"
            raise self._refusal(reason, "keep the rows of one time_source")
        rows = [self._row(where, row) for where, row in self.rows]
        return Table(self.name, self.knobs, rows, sources[0] if sources else "")

    def _by_column(self, where: str, cells: list[Any]) -> dict[str, Any]:
        """The filled cells of a row, or none if it is blank, a heading, a total or a footnote."""
        row = {}
        for column, cell in zip_longest(self.header, cells):
            if isinstance(cell, str) and self.is_text:
                cell = _unguarded(cell.strip())
            # In a DataFrame, None may be a knob's value.
            is_gap = cell is None and (self.is_text or column in COLUMNS)
            if is_gap or cell is pd.NA or cell != cell or cell in ("", "nan", "NaN"):
                continue
            if column is None:
                reason = f"{where} has more cells than the header"
                raise self._refusal(
                    reason, "put quotes round cells that hold the delimiter, such as decimal commas"
                )
            row[column] = cell
        knobs = [row[name] for name in self.knobs if name in row]
        if not knobs or _HEADINGS.fullmatch(str(row.get("time_ms"))):
            return {}
        only_words = isinstance(knobs[0], str) and not _NUMBER.fullmatch(knobs[0]) and "status" not in row
        is_summary = (
            only_words and len(knobs) == 1 < len(self.knobs) and _SUMMARIES.fullmatch(knobs[0].rstrip(":"))
        )
        return {} if is_summary or (only_words and len(row) == 1 < len(self.knobs)) else row

    def _decimal_mark(self) -> str:
        """Which of . and , the times use. A lone 1,234 could be either, so some other time has to tell."""
        votes: dict[str, str] = {}
        doubtful = ""
        for where, row in self.rows:
            cell = row.get("time_ms")
            if isinstance(cell, str) and (marks := re.findall(r"[.,](?=\d)", cell)):
                if len(marks) == 1 and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}(\s*ms)?", cell):
                    doubtful = doubtful or (f"{cell!r} on {where}" if marks == [","] else "")
                else:
                    grouping_only = len(marks) > 1 and len(set(marks)) == 1
                    mark = {".": ",", ",": "."}[marks[0]] if grouping_only else marks[-1]
                    votes.setdefault(mark, f"{cell!r} on {where}")
        fix = "write the times with a decimal point and no thousands separator"
        if len(votes) > 1:
            raise self._refusal(
                f"its times mix decimal points and commas: {' and '.join(votes.values())}", fix
            )
        if doubtful and not votes:
            raise self._refusal(f"the comma in {doubtful} may mark decimals or thousands", fix)
        return next(iter(votes), ".")

    def _number(self, text: str) -> float | None:
        group = "," if self.decimal_mark == "." else "."
        if re.fullmatch(rf"[-+−]?[1-9]\d{{0,2}}([{group} '’\u00a0\u202f]\d{{3}})+(\D\d*)?", text):
            text = text.translate(_NO_GROUPS).replace(group, "")
        text = text.replace("−", "-").replace(self.decimal_mark, ".")
        if not _NUMBER.fullmatch(text):
            return None
        return int(text) if text.lstrip("+-").isdigit() else float(text)

    def _label(self, cell: Any) -> Label:
        if not (isinstance(cell, str) and self.is_text):
            label = label_of(cell)
            return int(label) if isinstance(label, float) and label.is_integer() else label
        if cell not in self._labels:
            number = self._number(cell)
            self._labels[cell] = _WORDS.get(cell, cell) if number is None else self._label(number)
        return self._labels[cell]

    def _time(self, where: str, row: dict[str, Any], column: str) -> float | None:
        """None for a gap, for infinity, and for words such as "failed"."""
        cell = row.get(column, "")
        if isinstance(cell, str) and not any(map(str.isdigit, cell)):
            return None
        number = self._number(cell.removesuffix("ms").strip()) if isinstance(cell, str) else cell
        if not isinstance(number, int | float) or isinstance(number, bool) or number <= 0:
            fix = "give a positive number of milliseconds, or leave the cell empty if the run failed"
            raise self._refusal(f"{column} is {cell!r} on {where}", fix)
        return float(number) if math.isfinite(number) else None

    def _row(self, where: str, row: dict[str, Any]) -> Row:
        labels = {name: self._label(row[name]) for name in self.knobs if name in row}
        time_ms, status = self._time(where, row, "time_ms"), str(row.get("status", OK))
        if status.lower() == OK:
            status = OK if time_ms else f"failed: {row.get('time_ms', 'no time was recorded')}"
        return Row(labels, time_ms if status == OK else None, status, self._time(where, row, "predicted_ms"))

    def _refusal(self, reason: str, fix: str) -> ArgumentError:
        return ArgumentError("replay", self.name, reason, fix)
