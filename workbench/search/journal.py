"""The file that trials are kept in: an Optuna journal, guarded against crashes and mistakes.

It holds one JSON record a line. The first gives the version of the format, and each of ours ends with a
checksum. Locks are the operating system's, so they go when their process does, however it ends.
"""

from __future__ import annotations

import json
import os
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from optuna.storages import JournalStorage
from optuna.storages.journal import BaseJournalBackend

from workbench.errors import ArgumentError

FORMAT = 1
# To Optuna this sets an attribute of a study that does not exist, so its own tools read past it.
_HEADER = {"op_code": 2, "worker_id": "workbench", "study_id": -1, "user_attr": {"workbench_format": FORMAT}}
_RECORD_START = b'{"op_code":'
_LONGEST_HEADER = 4096


class Journal(BaseJournalBackend):
    def __init__(self, path: Any, create: bool = True) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in str(path):
            reason, fix = "it is not the path of a file", 'pass one such as storage="tuning.jsonl"'
            raise ArgumentError("use", f"storage={path!r}", reason, fix)
        self.path = Path(path).expanduser().resolve()
        self._locks = self.path.with_name(f"{self.path.name}.locks")
        self._records: list[dict[str, Any]] = []
        self._read_bytes = 0
        self._claims: dict[str, FileLock] = {}
        self.lock = FileLock(self._locks / "journal")
        with self._reporting():
            if not create or self.path.exists():
                self._read()  # before anything is made beside a file that is not ours
            if create:
                self._locks.mkdir(parents=True, exist_ok=True)
                with self.lock:
                    if not self.path.exists() or not self.path.stat().st_size:
                        self._write([_HEADER])

    def storage(self) -> JournalStorage:
        try:
            return JournalStorage(self)
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise self._refusal(f"it is damaged, as Optuna cannot follow its records ({error!r})") from None

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        with self._reporting():
            self._read()
        return self._records[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._reporting(), self.lock:
            if self._read():
                # Writers hold the lock, so this record's writer is dead. Nobody has been told of its trial.
                warnings.warn(f"{self.path} ended in a half-written record, which was dropped.", stacklevel=2)
                os.truncate(self.path, self._read_bytes)
            self._write(logs)

    def claim(self, name: str) -> None:
        """Tell other processes that this one is running a trial. Call it with `lock` held."""
        self._claims[name] = FileLock(self._locks / f"{name}.running")
        self._claims[name].acquire()

    def release(self, name: str) -> None:
        with self.lock:
            if claim := self._claims.pop(name, None):
                claim.release()
                Path(claim.lock_file).unlink(missing_ok=True)

    def claims_of_others(self, prefix: str) -> set[str]:
        """The rest of each name with this prefix that a living process has claimed."""
        alive = set()
        with self.lock:
            for path in self._locks.glob(f"{prefix}*.running"):
                if path.stem not in self._claims:
                    try:
                        with FileLock(path, blocking=False):
                            pass
                        path.unlink(missing_ok=True)
                    except Timeout:
                        alive.add(path.stem.removeprefix(prefix))
        return alive

    def _write(self, records: list[dict[str, Any]]) -> None:
        text = "".join(_as_json({**record, "crc": _checksum(record)}) + "\n" for record in records)
        with open(self.path, "ab") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())

    def _read(self) -> bytes:
        """Take in the new whole lines, and return what follows them."""
        with open(self.path, "rb") as file:
            if not self._read_bytes:
                self._check_header(file.readline(_LONGEST_HEADER))
            if os.fstat(file.fileno()).st_size < self._read_bytes:
                raise self._refusal("it was cut short or replaced during the search")
            file.seek(self._read_bytes)
            *lines, rest = file.read().split(b"\n")
        for line in lines:
            self._records.append(self._parse(line))
            self._read_bytes += len(line) + 1
        if not _RECORD_START.startswith(rest[: len(_RECORD_START)]):
            raise self._refusal(f"it is damaged at line {len(self._records) + 1}")
        return rest

    def _check_header(self, line: bytes) -> None:
        if not line:
            return
        try:
            version = json.loads(line)["user_attr"]["workbench_format"]
        except (ValueError, KeyError, TypeError):
            raise self._refusal("it is not a file of tuning results, or its first line is damaged") from None
        if version != FORMAT:
            raise self._refusal(f"its format is version {version}, and this workbench reads version {FORMAT}")
        if not line.endswith(b"\n"):
            raise self._refusal("it is damaged at line 1")

    def _parse(self, line: bytes) -> dict[str, Any]:
        try:
            record = json.loads(line)
            # Records that Optuna's own tools add, such as a note from its dashboard, have no checksum.
            if "op_code" in record and record.pop("crc", None) in (None, _checksum(record)):
                return record
        except (ValueError, TypeError, AttributeError):
            pass
        raise self._refusal(f"it is damaged at line {len(self._records) + 1}")

    def _refusal(self, reason: str) -> ArgumentError:
        fix = "the file was left as it is; pass another path, or move this file away"
        return ArgumentError("use", f"storage {str(self.path)!r}", reason, fix)

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            reason = (error.strerror or str(error)).lower()
            raise ArgumentError("use", f"storage {str(self.path)!r}", reason, "check the path") from None


def _as_json(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(_as_json(record).encode())
