"""Running cases in a child process, and saving each row as it comes.

The child starts again after a case that failed: an illegal address spoils a process's CUDA context for good,
and only the end of the process stops a kernel that hangs.
"""

import multiprocessing
import os
import signal
import threading
import time
import traceback
from collections import Counter
from contextlib import closing, suppress

from tuning.provenance import now
from tuning.records import Record

MOST_CHARACTERS = 500  # of an error in a record
EXIT_S = 5  # a process that is stuck in the driver may outlast even SIGKILL


def _serve(pipe):
    os.setpgid(0, 0)  # a group of its own, so that what a case starts ends with it

    def end_with_parent():
        multiprocessing.parent_process().join()
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()
    with suppress(EOFError):
        while case := pipe.recv():
            try:
                pipe.send(case())
            except Exception as error:
                traceback.print_exc()
                pipe.send({"error": " ".join(f"{type(error).__name__}: {error}".split())[:MOST_CHARACTERS]})


class Child:
    """The process that runs cases. It starts on first use."""

    def __init__(self):
        self._process = self._pipe = None

    def run(self, case, seconds):
        """The case's row, or None if it has not ended after so long."""
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs,))
            self._process.start()
            theirs.close()
        try:
            self._pipe.send(case)
            row = self._pipe.recv() if self._pipe.poll(seconds) else None
        except (EOFError, OSError):
            self._process.join(EXIT_S)
            row = {"error": f"it crashed, with exit code {self._process.exitcode}"}
        if row is None or "error" in row:
            self.close()
        return row

    def close(self):
        if process := self._process:
            with suppress(ProcessLookupError):  # it may not have made its group yet
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join(EXIT_S)
            self._pipe.close()
        self._process = None


def run(turns, folder, about, seconds):
    """Run the turns until `seconds` or their parts' budgets are spent. It names the cases that failed.

    A case that the end of the run cuts short gets no row, so the next run begins with it.
    """
    deadline, spent, failed = time.monotonic() + seconds, Counter(), []
    with closing(Child()) as child:
        for turn in turns:
            part, record = turn.part, Record.of(folder, turn.part.name)
            if missing := part.missing:
                print(f"{part.name}: left out, as it needs {', '.join(missing)}", flush=True)
                continue
            if part.is_one_table and spent and deadline - time.monotonic() < part.seconds:
                continue  # it waits for a run that has the time for all of it
            for name, case in turn.cases.items():
                if spent[part.name] >= part.seconds:
                    break
                began = time.monotonic()
                if (left := deadline - began) <= 0:
                    return failed
                if (row := child.run(case, min(part.case_seconds, left))) is None:
                    if left < part.case_seconds:
                        return failed
                    row = {"error": f"it had not ended after {part.case_seconds:g} s"}
                took = time.monotonic() - began
                spent[part.name] += took
                record.add({"case": name, **row, "date": now(), "seconds": round(took, 1), **about})
                failed += [f"{part.name}: {name}"] * ("error" in row)
                print(f"{part.name}: {name}: {row.get('error', 'done')} ({took:.1f} s)", flush=True)
    return failed
