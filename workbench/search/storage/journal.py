"""The file that stores trials: an Optuna journal that survives crashes and detects corruption.

It holds one JSON record a line. The first gives the version of the format, and each of ours ends with a
checksum. Optuna's own file backend has neither, and its lock file outlives a killed process. The locks here
are the operating system's, so they end with their process.
"""

import json
import os
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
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
_USUAL_FIX = "the file was left as it is; pass another path, or move this file away"
_LONGEST_HEADER = 4096  # bytes; a large file of another kind is refused without being read
_LOCK_POLL_S = 0.5
LOCK_PATIENCE_S = 60  # the lock is held for a few writes at a time


class Journal(BaseJournalBackend):
    """A backend for Optuna's JournalStorage. `check` may raise to end a wait for the file's lock."""

    def __init__(
        self, path: Any, must_exist: bool = False, check: Callable[[], object] = lambda: None
    ) -> None:
        if not isinstance(path, str | os.PathLike) or "://" in str(path):
            reason, fix = "it is not the path of a file", 'pass one such as storage="tuning.jsonl"'
            raise ArgumentError("use", f"storage={path!r}", reason, fix)
        self.path = Path(path).expanduser().resolve()
        self._locks = self.path.with_name(f"{self.path.name}.locks")
        self._records: list[tuple[dict[str, Any], int]] = []  # each with the offset of its end
        self._claims: dict[str, FileLock] = {}
        self._lock, self._check = FileLock(self._locks / "journal"), check
        with self._reporting_os_errors():
            if must_exist or self.path.exists():
                self._read()  # before anything is made beside a file that is not ours

    def create(self) -> None:
        """Make the file, unless it exists. Nothing is written to disk before this."""
        with self._reporting_os_errors():
            self._locks.mkdir(parents=True, exist_ok=True)
            with self.locked():
                if not self.path.exists() or not self.path.stat().st_size:
                    self._write([_HEADER])

    def locked(self) -> AbstractContextManager[Any]:
        deadline = time.monotonic() + LOCK_PATIENCE_S
        while time.monotonic() < deadline:
            with suppress(Timeout):
                return self._lock.acquire(_LOCK_POLL_S)
            self._check()
        reason = f"another process has kept it locked for {LOCK_PATIENCE_S} s"
        raise self._refusal(reason, "resume or end that process")

    def storage(self) -> JournalStorage:
        try:
            return JournalStorage(self)
        except (KeyError, TypeError, ValueError, AssertionError) as error:
            raise self._refusal(f"it is damaged, as Optuna cannot follow its records ({error!r})") from None

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        with self._reporting_os_errors():
            self._read()
        return [record for record, _ in self._records[log_number_from:]]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        with self._reporting_os_errors(), self.locked():
            if self._read():
                # Writers hold the lock, so the partial record's writer died before reporting its trial.
                warnings.warn(f"{self.path} ended in a half-written record, which was dropped.", stacklevel=2)
                os.truncate(self.path, self._read_bytes)
            self._write(logs)

    def claim(self, name: str) -> bool:
        """Mark a trial as running in this process. False if another has it. The caller holds the lock."""
        # It is listed before it is taken, so that `release_all` finds it wherever an interrupt falls.
        self._claims[name] = FileLock(self._locks / f"{name}.running", blocking=False)
        try:
            self._claims[name].acquire()
        except Timeout:
            del self._claims[name]
        return name in self._claims

    def release(self, name: str) -> None:
        if claim := self._claims.get(name):
            with self.locked():
                claim.release()
                Path(claim.lock_file).unlink(missing_ok=True)
                del self._claims[name]

    def release_all(self) -> None:
        """Release every claim and the lock without waiting. The next search deletes the claims' files."""
        for lock in (*self._claims.values(), self._lock):
            lock.release(force=True)
        self._claims = {}

    def claims_of_others(self, prefix: str) -> set[str]:
        """The names with this prefix, less the prefix, that other living processes have claimed."""
        alive = set()
        with self.locked():
            for name in {path.stem for path in self._locks.glob(f"{prefix}*.running")} - self._claims.keys():
                if self.claim(name):
                    self.release(name)
                else:
                    alive.add(name.removeprefix(prefix))
        return alive

    @property
    def _read_bytes(self) -> int:
        return self._records[-1][1] if self._records else 0

    def _write(self, records: list[dict[str, Any]]) -> None:
        text = "".join(_as_json({**record, "crc": _checksum(record)}) + "\n" for record in records)
        with open(self.path, "ab") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())

    def _read(self) -> bytes:
        """Parse the lines that were added since the last read, and return any unfinished last line."""
        with open(self.path, "rb") as file:
            if not self._read_bytes and (header := file.readline(_LONGEST_HEADER)):
                self._check_header(header)
            if os.fstat(file.fileno()).st_size < self._read_bytes:
                raise self._refusal("it was cut short or replaced during the search")
            file.seek(self._read_bytes)
            *lines, rest = file.read().split(b"\n")
        for line in lines:
            self._records.append((self._parse(line), self._read_bytes + len(line) + 1))
        if not _RECORD_START.startswith(rest[: len(_RECORD_START)]):
            raise self._refusal(f"it is damaged at line {len(self._records) + 1}")
        return rest

    def _check_header(self, line: bytes) -> None:
        try:
            version = json.loads(line)["user_attr"]["workbench_format"]
        except (ValueError, KeyError, TypeError):
            raise self._refusal("it is not a file of tuning results, or its first line is damaged") from None
        if version != FORMAT:
            raise self._refusal(f"its format is version {version}, and this workbench reads version {FORMAT}")
        if not line.endswith(b"\n"):
            raise self._refusal("it is damaged at line 1")

    def _parse(self, line: bytes) -> dict[str, Any]:
        with suppress(ValueError, TypeError, AttributeError):
            record = json.loads(line)
            # Records that Optuna's own tools add, such as a note from its dashboard, have no checksum.
            if "op_code" in record and record.pop("crc", None) in (None, _checksum(record)):
                return record
        raise self._refusal(f"it is damaged at line {len(self._records) + 1}")

    def _refusal(self, reason: str, fix: str = _USUAL_FIX) -> ArgumentError:
        return ArgumentError("use", f"storage {str(self.path)!r}", reason, fix)

    @contextmanager
    def _reporting_os_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._refusal((error.strerror or str(error)).lower(), "check the path") from None


def _as_json(record: dict[str, Any]) -> str:
    return json.dumps(record, separators=(",", ":"))


def _checksum(record: dict[str, Any]) -> int:
    return zlib.crc32(_as_json(record).encode())
