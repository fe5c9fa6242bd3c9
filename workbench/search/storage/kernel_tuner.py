"""Reading Kernel Tuner's cache files and results in the T4 format, as tables of times for `wb.replay`.

Both say which fields are knobs. Of the measurements only the time is read, whatever the objective was.
"""

import json
import re
import reprlib
import statistics
from contextlib import suppress
from typing import Any, NamedTuple

import pandas as pd

from workbench.errors import ArgumentError
from workbench.search.storage.table_cells import knob_frame
from workbench.search.trials import COLUMNS, OK

_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*("|\}|$)')
_FAILURES = ("ErrorConfig", "InvalidConfig", "CompilationFailedConfig", "RuntimeFailedConfig")
_VALIDITIES = ("correct", "timeout", "compile", "runtime", "correctness", "constraints")  # T4's schema
_FAILED_MS = 1e20  # the time that older versions of Kernel Tuner give a failure
_TIME_NAME = re.compile(r"((kernel|run|execution)[ _]?)?(time|duration)", re.I)
_UNITS = {  # in milliseconds; published T4 files have "miliseconds"
    r"s|sec(ond)?s?": 1e3,
    r"ms|mill?iseconds?": 1.0,
    r"[uµ]s|microseconds?": 1e-3,
    r"ns|nanoseconds?": 1e-6,
}
_KINDS: dict[type, str] = {dict: "an object", list: "a list", str: "text"}
_FORMAT_FIX = "pass the file that Kernel Tuner wrote for `cache=`, or T4 results"


class _Record(NamedTuple):
    config: dict[str, Any]
    status: str
    time_ms: float | None = None


def is_json(name: str, text: str) -> bool:
    return bool(_JSON_START.match(text)) or name.lower().endswith((".json", ".json.gz"))


def read_results(name: str, text: str) -> pd.DataFrame:
    """The text of a cache file or of T4 results, as a table like that of a search's result."""
    return _ResultsReader(name).frame(text)


class _ResultsReader:
    def __init__(self, name: str) -> None:
        self.name = name

    def frame(self, text: str) -> pd.DataFrame:
        document = self._load(text)
        if isinstance(document, dict) and "cache" in document:
            records = self._cache(document)
        elif isinstance(document, dict) and "results" in document:
            records = self._t4(document)
        else:
            raise self._refusal('it has neither Kernel Tuner\'s "cache" nor T4\'s "results"')
        if not records:
            raise self._refusal("it has no results", "let the tuner measure some configurations first")
        frame = knob_frame([record.config for record in records])
        if taken := [knob for knob in frame.columns if knob in COLUMNS]:
            raise self._refusal(f"its knob {taken[0]!r} has the name of a result's column", "rename it")
        device = document.get("device_name")
        return frame.assign(
            time_ms=[record.time_ms for record in records],
            status=[record.status for record in records],
            time_source=f"recorded on the {device}" if device else "recorded",
        )

    def _load(self, text: str) -> Any:
        try:
            return json.loads(text)
        except json.JSONDecodeError as error:
            # Kernel Tuner appends each entry with a comma, and adds the last two braces when the run ends.
            with suppress(ValueError):
                if "cache" in (document := json.loads(text.rstrip().removesuffix(",") + "}}")):
                    return document
            place = f"line {error.lineno}, column {error.colno}"
            reason = f"its JSON is cut short or damaged at {place} ({error.msg.removesuffix(' at')})"
            fix = "copy the file again, or delete a cache's unfinished last entry"
            raise self._refusal(reason if text.strip() else "it is empty", fix) from None
        except (ValueError, RecursionError):
            raise self._refusal("its JSON has too long a number, or is nested too deeply") from None

    def _cache(self, document: dict[str, Any]) -> list[_Record]:
        keys = self._expect(document.get("tune_params_keys"), list, '"tune_params_keys"')
        knobs = [self._expect(key, str, 'a name in "tune_params_keys"') for key in keys]
        records = []
        for key, entry in self._expect(document["cache"], dict, '"cache"').items():
            self._expect(entry, dict, where := f"entry {key!r}")
            if missing := [knob for knob in knobs if knob not in entry]:
                raise self._refusal(f"{where} has no value for the knob {missing[0]!r}")
            config = {knob: entry[knob] for knob in knobs}
            measured = {field: value for field, value in entry.items() if field not in config}
            # A failure stands under "__error__", or in older versions under the objective's name.
            if failure := measured.get("__error__") or _failure_in(list(measured.values())):
                records.append(_Record(config, f"failed: {failure}"))
            else:
                records.append(self._timed(where, config, measured.get("time", measured.get("times")), 1.0))
        return records

    def _t4(self, document: dict[str, Any]) -> list[_Record]:
        unit = self._expect(document.get("metadata") or {}, dict, '"metadata"').get("timeunit") or "ms"
        results = self._expect(document["results"], list, '"results"')
        return [self._t4_result(f"result {n}", result, unit) for n, result in enumerate(results, 1)]

    def _t4_result(self, where: str, result: Any, unit: Any) -> _Record:
        self._expect(result, dict, where)
        config = self._expect(result.get("configuration"), dict, f'"configuration" of {where}')
        invalidity = str(result.get("invalidity") or "correct").strip().lower()
        if invalidity not in _VALIDITIES:
            reason = f'"invalidity" of {where} is {invalidity!r}'
            raise self._refusal(reason, f"write one of {', '.join(_VALIDITIES)}")
        if invalidity != "correct":
            return _Record(config, f"failed: {invalidity}")
        if result.get("correctness") in (0, "0"):
            return _Record(config, "failed: correctness")
        measurements = self._expect(result.get("measurements") or [], list, f'"measurements" of {where}')
        values = [self._expect(item, dict, f"a measurement of {where}").get("value") for item in measurements]
        if failure := _failure_in(values):
            return _Record(config, f"failed: {failure}")
        times = [item for item in measurements if _TIME_NAME.fullmatch(str(item.get("name")))]
        if times:
            chosen = min(times, key=lambda item: item["name"] != "time")
            time, unit = chosen.get("value"), chosen.get("unit") or unit
        else:
            time = self._expect(result.get("times") or {}, dict, f'"times" of {where}').get("runtimes")
        for spelling, unit_ms in _UNITS.items():
            if re.fullmatch(spelling, str(unit), re.I):
                return self._timed(where, config, time, unit_ms)
        raise self._refusal(f"the time of {where} is in {unit!r}", "give its unit as s, ms, us or ns")

    def _timed(self, where: str, config: dict[str, Any], time: Any, unit_ms: float) -> _Record:
        """The record of a configuration that ran. A list of times counts as its mean, as in Kernel Tuner."""
        if time is None or time == []:
            raise self._refusal(
                f"{where} has no time, and did not fail", "record times: replay ranks by them"
            )
        try:
            time_ms = statistics.fmean(map(float, time if isinstance(time, list) else [time])) * unit_ms
        except (TypeError, ValueError, OverflowError):
            raise self._refusal(f"the time of {where} is {reprlib.repr(time)}, not a number") from None
        if 0 < time_ms < _FAILED_MS:
            return _Record(config, OK, time_ms)
        return _Record(config, f"failed: its time is {time_ms:g}")

    def _expect(self, value: Any, kind: type, what: str) -> Any:
        if not isinstance(value, kind):
            found = "missing" if value is None else f"{reprlib.repr(value)}, not {_KINDS[kind]}"
            raise self._refusal(f"{what} is {found}")
        return value

    def _refusal(self, reason: str, fix: str = _FORMAT_FIX) -> ArgumentError:
        return ArgumentError("replay", self.name, reason, fix)


def _failure_in(values: list[Any]) -> str | None:
    return next((value for value in values if value in _FAILURES), None)
