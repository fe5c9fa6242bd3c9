"""Checking and timing kernels in CUDA or PTX, which write their arguments. It lives in the worker process.

in_place_simulator.py and in_place_gpu.py have the checks of each kind of device.
"""

import hashlib
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np

from workbench import sim
from workbench.runtime import HandwrittenKernel
from workbench.runtime.binding import bind
from workbench.runtime.handwritten.ptx_kernel import never_written
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.structs import put_together
from workbench.runtime.verify.aliasing import in_one_buffer
from workbench.runtime.verify.guard_zones import as_bytes
from workbench.runtime.verify.in_place import InPlaceResults
from workbench.runtime.verify.oracles import SimulatedRun
from workbench.search.measure.runner import TrialRunner, WrongResult
from workbench.search.problems import Problem
from workbench.search.stopping.timeouts import T, run_phase
from workbench.search.trials import UNCHECKED, Outcome, TimeAllowed
from workbench.search.tunables.code import reason_with_line
from workbench.sim import ptx

USABLE_SHARE = 0.85  # of the time limit; the rest is for ending a check and answering

Masks = dict[str, np.ndarray]  # for each array, a flag for each element


class NotJudged(Exception):
    """The checks can say neither that a kernel is right nor that it is wrong. The message says why."""


class InPlaceRunner(TrialRunner):
    """Runs each kernel on fresh copies of the caller's arguments.

    There are no test inputs, as nothing says which values a kernel in C may take. Arrays are matched by
    position and keep the default kernel's names, since another kernel of the file may name them otherwise.
    """

    def __init__(self, problem: Problem, device: int = 0) -> None:
        super().__init__(problem, device)
        self.names = [param.name for param in self.signature.params]
        given = dict(zip(self.names, problem.args))
        # Pickling has separated the arrays that overlap.
        self.before = {name: x for group in problem.layout for name, x in in_one_buffer(given, group).items()}
        self.args = list((given | self.before).values())
        self.expected = cast(InPlaceResults, self.oracle.expect(self.args))
        self.results = [result.name for result in self.signature.results]
        self.inputs = [name for group in problem.layout if not group.keys() & self.results for name in group]
        self._unwritten: dict[bytes, tuple[str, np.ndarray] | None] = {}  # for each set of written elements

    def _run_trial(self, kernel: HandwrittenKernel, best_ms: float, allowed: TimeAllowed) -> Outcome:
        self._started = time.monotonic()
        try:
            return self._judge(kernel, best_ms)
        except sim.Fault as fault:
            reason = reason_with_line(fault).replace(f"{fault.kind}: ", "", 1)  # some reasons name their kind
            return Outcome(f"failed: {fault.kind}: {reason}")
        except NotJudged as doubt:
            return Outcome(f"{UNCHECKED}: {doubt}")

    @abstractmethod
    def _judge(self, kernel: HandwrittenKernel, best_ms: float) -> Outcome:
        """Check a kernel and return its outcome, or raise WrongResult, NotJudged or a wb.Error."""

    @property
    def _elapsed_s(self) -> float:
        return time.monotonic() - self._started

    def _in_time(self, phase: str, work: Callable[[], T]) -> T:
        """Return the result of `work`, or raise PhaseTimeout before the search would give this worker up."""
        return run_phase(work, phase, USABLE_SHARE * self._allowed.limit_s - self._elapsed_s, lambda: None)

    def _require_match(self, results: Mapping[str, np.ndarray], written: Masks | None = None) -> None:
        if mismatch := self.expected.compare([results[name] for name in self.results], written).mismatch:
            raise WrongResult(mismatch)

    def _require_written(self, kernel: HandwrittenKernel, stored: Masks) -> None:
        """Raise if the reference writes an element outside `stored`, even if it holds the right value."""
        key = hashlib.sha256(b"".join(name.encode() + np.packbits(x).tobytes() for name, x in stored.items()))
        if key.digest() not in self._unwritten:  # finding out may run the reference again
            run = SimulatedRun(self.args, {}, stored=stored)
            self._unwritten[key.digest()] = self.expected.first_unwritten(run)
        if found := self._unwritten[key.digest()]:
            remark = f", which {self.oracle.source} writes"
            raise WrongResult(never_written([self._launch_of(kernel)], *found, remark).reason)

    def _require_evidence(self, stored: Masks) -> None:
        """Raise NotJudged if the results are zeros before and after, and not all are seen to be written.

        With such data, a kernel that does nothing would match the reference.
        """
        written = [mask for mask in stored.values() if mask.any()]
        if any(mask.any() for mask in self.expected.changed.values()):
            return
        if not any(as_bytes(self.before[name]).any() for name in self.results) and not (
            written and all(mask.all() for mask in written)
        ):
            raise NotJudged("its results are all zeros before and after it runs; pass other data")

    def _call_of(self, kernel: HandwrittenKernel) -> Arguments:
        return bind(kernel.signature, put_together(self.signature, self.args))

    def _launch_of(self, kernel: HandwrittenKernel) -> tuple[ptx.PtxProgram, ptx.PtxLaunch]:
        return next(kernel.ptx_launches(self._call_of(kernel)))
