"""Checking a kernel in CUDA or PTX on the simulator, in as many blocks as time allows.

A sample of blocks cannot show a wrong value or a stray read in another block, or a race with one. So a kernel
that may win runs in all blocks if there is time. If not, the addresses that all blocks store to are computed.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from workbench.runtime import HandwrittenKernel
from workbench.runtime.handwritten.ptx_kernel import sampled_blocks
from workbench.search.measure.in_place_runner import InPlaceRunner, Masks
from workbench.search.measure.runner import WrongResult
from workbench.search.stopping.timeouts import PhaseTimeout
from workbench.search.trials import SAMPLED, Outcome
from workbench.sim import ptx
from workbench.sim.ptx.profiler import stored_elements

WHOLE_THREADS = 2**18  # the simulator runs all blocks of a launch up to this size, if its time limit allows
GROWTH = 8  # how many times larger each sample of blocks is than the last, at most


class InPlaceSimulatorRunner(InPlaceRunner):
    """Looks for every fault that the simulator knows. The time is the evaluator's prediction."""

    def _arrays_of(self, launch: ptx.PtxLaunch) -> dict[str, ptx.GlobalArray]:
        return dict(zip([name for name in self.names if name in self.before], launch.arrays, strict=True))

    def _judge(self, kernel: HandwrittenKernel, best_ms: float) -> Outcome:
        """Run ever larger samples of blocks, up to all. A large launch that cannot win stops at the first."""
        program, launch = self._launch_of(kernel)
        sample, total, leads = sampled_blocks(program, launch), launch.blocks, best_ms == math.inf
        blocks = np.arange(total) if sample is None or 2 * len(sample) >= total else sample
        if total * launch.threads <= WHOLE_THREADS:
            spare_s = self._allowed.limit_s / 2
        else:
            spare_s = self._allowed.spare_s if leads else 0
        while True:
            began = time.monotonic()
            stored = self._check_blocks(kernel, blocks)
            if len(blocks) == total:
                return Outcome()
            # How many blocks would fit in the remaining time, at this sample's speed.
            fitting = len(blocks) * (spare_s - self._elapsed_s) / max(time.monotonic() - began, 1e-6)
            if fitting < 2 * len(blocks) and fitting < total:
                break
            count = total if fitting >= total else int(min(fitting, GROWTH * len(blocks)))
            blocks = np.union1d(blocks, np.random.default_rng(0).choice(total, count, replace=False))
        remarks = (
            f"{SAMPLED} {len(blocks):,} of {total:,} blocks" + f" within {max(spare_s, 0):.1f} s" * leads
        )
        outcome = Outcome(remarks=remarks, is_partly_checked=not leads)
        return self._check_all_stores(kernel, outcome) if leads or self._misses_an_end(stored) else outcome

    def _misses_an_end(self, stored: Masks) -> bool:
        """Whether a sample, which has the first and last block, hints at a grid that is too small."""
        for name, mask in stored.items():
            changed = self.expected.changed[name].reshape(-1)
            ends = [changed.argmax(), -1 - changed[::-1].argmax()] if changed.size else []
            if (mask.any() or changed.any()) and not mask.reshape(-1)[ends].all():
                return True
        return False

    def _check_blocks(self, kernel: HandwrittenKernel, blocks: np.ndarray) -> Masks:
        """Raise at a fault or a wrong value in these blocks. It returns the elements that they write."""
        program, launch = self._launch_of(kernel)
        run, arrays = ptx.run(program, launch, blocks=blocks), self._arrays_of(launch)
        stored = self._of_results({name: run.written(array) for name, array in arrays.items()})
        is_whole = len(blocks) == launch.blocks
        if is_whole:
            self._require_written(kernel, stored)
        results = {name: run.contents(arrays[name]) for name in self.results}
        self._require_match(results, None if is_whole else stored)
        if is_whole:
            self._require_evidence(stored)
        return stored

    def _check_all_stores(self, kernel: HandwrittenKernel, sampled: Outcome) -> Outcome:
        """Check that the stores of all blocks cover the output, computing only their addresses.

        A grid that is too small is fast, and right in every block that it has, so no sample would show it.
        """
        program, launch = self._launch_of(kernel)
        try:
            masks = self._in_time("it", lambda: stored_elements(program, launch))
        except PhaseTimeout:
            limit = f"{self._allowed.limit_s:g} s"
            return Outcome(f"timed out: following the stores of all blocks had not ended after {limit}")
        stored = self._of_results({name: masks.get(array) for name, array in self._arrays_of(launch).items()})
        self._require_written(kernel, stored)
        self._require_evidence(stored)
        return replace(sampled, remarks=f"{sampled.remarks}; the stores of all cover the output")

    def _of_results(self, masks: Mapping[str, np.ndarray | None]) -> Masks:
        """The written elements of each result. It raises if there are some in an array that is only read."""
        for name in self.inputs:
            if (mask := masks[name]) is not None and mask.any():
                raise WrongResult(f"it changed its input {name}")
        found = {name: mask for name, mask in masks.items() if mask is not None}
        return {name: found.get(name, np.zeros(self.before[name].shape, bool)) for name in self.results}
