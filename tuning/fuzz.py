"""Random programs under random schedules: each must equal the reference on the simulator, or be refused.

    python -m tuning.fuzz [--schedules 20000] [--first 0] [--host-every 0] [--ptx] [--gpu] [--tiled 0.25]

It prints each failure, cut down to the steps that it needs, and then the share refused by reason.
`--first N --schedules 1` repeats one case. Run it in a clone: the generators are in tests/support.
"""

import argparse
import gc
import re
import signal
import sys
import time
import traceback
from collections import Counter
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import count, takewhile
from random import Random

import workbench as wb
from tests.support.host import run_on_host, runs_on_host
from tests.support.irregular_writer import TILED_SHARE, any_program
from tests.support.plain_numpy import plain_results
from tests.support.random_schedules import Chain, is_quick
from workbench import ir
from workbench.runtime import expect
from workbench.targets import SIMULATED

SCHEDULES_FOR_EACH_PROGRAM = 8  # the default, a random point of the derived space, and chains of steps
MOST_SECONDS = 30  # of CPU time, for one case
TARGETS = ["sim:h100"] * 8 + ["sim:a100", "sim:t4"]
COUNTED = ir.WarpgroupMultiply, ir.MatrixMultiply, ir.ExpectBytes, ir.WaitBulkStores, ir.SetRegisters


@lru_cache(1)
def sample_of(number, tiled_share):
    return any_program(Random(number), tiled_share)


def verify(sample, schedule, target, on_host, as_ptx, spoilt, on_gpu=False):
    """The kernel, or None if it is too long to simulate, or its results cannot be judged."""
    kernel = schedule.build(target)
    if not is_quick(kernel, sample) or not sample.check(kernel):
        return None
    if on_host and not runs_on_host(kernel):
        on_host, as_ptx = False, True
    assert kernel.source
    if spoilt is not None:
        sample.check_with_bad_index(kernel, Random(spoilt))
    assert not as_ptx or sample.check(kernel, as_ptx=True)
    for fused in (False, True) if on_host else ():
        assert_right(sample, kernel, run_on_host(kernel, *sample.arrays, fused=fused), "as CUDA text")
    if on_gpu:
        assert_right(sample, kernel, kernel.on("cuda")(*sample.arrays), "on the GPU")
    return kernel


def features_of(kernel):
    """Its primitives, and the rarer statements that they were really carried out with."""
    kinds = {type(each) for function in kernel.functions for each in ir.walk(function.body)}
    return {*(step.name for step in kernel.schedule.steps), *(x.__name__ for x in COUNTED if x in kinds)}


def assert_right(sample, kernel, results, where):
    results = results if kernel.graph.returns_tuple else [results]
    comparison = expect(kernel.graph, sample.arrays).compare(results)
    assert comparison.ok, f"{where}: {comparison}"


def matches_numpy(sample, graph):
    """False if plain NumPy cannot judge the reference."""
    if (results := plain_results(sample, graph)) is None:
        return False
    comparison = expect(graph, sample.arrays).compare(results)
    assert comparison.ok, f"in plain NumPy: {comparison}"
    return True


@contextmanager
def time_limit():
    def expire(*_):
        raise TimeoutError(f"it takes over {MOST_SECONDS} s")

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def shrunk(sample, schedule, failure, **judges):
    """The schedule without the steps that the failure does not need."""
    for dropped in (
        [] if sample.is_long or isinstance(failure, TimeoutError) else range(len(schedule.steps))[::-1]
    ):
        shorter = sample.program.schedule(*sample.specs)
        try:
            for step in schedule.steps[:dropped] + schedule.steps[dropped + 1 :]:
                shorter = step.take(shorter)
            with time_limit():
                verify(sample, shorter, **judges)
        except Exception as error:
            if type(error) is type(failure):
                schedule, failure = shorter, error
    return schedule, failure


def kind_of(error):
    """The message without the names and numbers in it."""
    return re.sub(r"'[^']*'|`[^`]*`|\[[^\]]*\]|\d+|(?<=with )[abc]\b", "_", f"{error.step}: {error.reason}")[
        :110
    ]


class Tally:
    def __init__(self, tiled_share=TILED_SHARE):
        self.tiled_share = tiled_share
        self.right = self.failed = self.too_long = self.in_numpy = 0
        self.refusals, self.examples, self.steps, self.fallbacks = Counter(), {}, Counter(), []

    def run(self, seed, **judges):
        number, place = divmod(seed, SCHEDULES_FOR_EACH_PROGRAM)
        sample, chain = sample_of(number, self.tiled_share), None
        random = Random(seed)
        judges["target"] = random.choice(TARGETS)
        if sample.is_long and place > 3:
            return
        try:
            with time_limit():
                chain = Chain(random, sample, SIMULATED[judges["target"]])
                is_derived = place < (5 if sample.is_long or sample.is_attention else 2 + sample.is_tiled)
                chain.derive(is_default=not place) if is_derived else chain.grow()
                kernel = verify(sample, chain.schedule, **judges)
                if not place:
                    default, chain = chain.schedule, None  # no step is to blame for what fails now
                    self.in_numpy += matches_numpy(sample, default.graph)
                    self.fallbacks += [(seed, note) for note in default.notes if "could not" in note][:1]
        except Exception as error:
            if not (place and isinstance(error, wb.ScheduleError)):
                self.fail(seed, sample, chain, error, **judges)
                return
            self.refusals[kind_of(error)] += 1
            self.examples.setdefault(kind_of(error), seed)
        else:
            self.right, self.too_long = self.right + bool(kernel), self.too_long + (not kernel)
            self.steps.update(features_of(kernel) if kernel else ())

    def fail(self, seed, sample, chain, failure, **judges):
        self.failed += 1
        print(f"\nCase {seed} failed on {judges['target']}\n{sample}")
        if chain:
            schedule, failure = shrunk(sample, chain.schedule, failure, **judges)
            print(schedule.to_python())
        depth = 0 if isinstance(failure, wb.KernelError) else -6
        print("".join(traceback.format_exception(failure, limit=depth, chain=False)), flush=True)

    @property
    def total(self):
        return self.right + self.failed + self.refusals.total()

    def report(self):
        refused, total = self.refusals.total(), self.total
        share = refused / max(total, 1)
        print(f"{total:,} schedules in {time.process_time():.0f} s of CPU time")
        print(f"{self.right:,} right, {self.failed:,} failed, {refused:,} refused ({share:.1%})")
        for reason, times in self.refusals.most_common():
            print(f"{times / total:7.2%}  {reason} (case {self.examples[reason]})")
        print(
            f"{self.too_long:,} more were built, but are too slow to simulate or overflow, and do not count"
        )
        print(f"The references of {self.in_numpy:,} programs also match plain NumPy")
        for seed, note in self.fallbacks:
            print(f"Case {seed} has a fallback: {note}")
        print("Right ones that use each primitive and statement:", dict(self.steps.most_common()))


@contextmanager
def until_stopped():
    """End quietly at Ctrl-C or SIGTERM, so that a run that is stopped early still reports."""

    def stop(*_):
        signal.alarm(1)  # and again, as Python ignores an exception that is raised in a finalizer
        raise KeyboardInterrupt

    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, stop)
    with suppress(KeyboardInterrupt):
        yield
    signal.alarm(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schedules", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    parser.add_argument("--host-every", type=int, default=0, help="run each N-th under the sanitizers too")
    parser.add_argument("--ptx", action="store_true", help="compile each with NVRTC, and check its PTX too")
    parser.add_argument("--gpu", action="store_true", help="run each on the GPU too")
    parser.add_argument(
        "--tiled",
        type=float,
        default=TILED_SHARE,
        help="the share of programs made for tensor cores and bulk copies",
    )
    options = parser.parse_args()

    tally = Tally(options.tiled)
    gc.set_threshold(100_000)  # the passes make many nodes, and few cycles
    with until_stopped():
        for seed in takewhile(lambda _: tally.total < options.schedules, count(options.first)):
            on_host = options.host_every and seed % options.host_every == 0
            spoilt = None if seed % 3 else seed
            tally.run(seed, on_host=on_host, as_ptx=options.ptx, spoilt=spoilt, on_gpu=options.gpu)
    tally.report()
    return bool(tally.failed)


if __name__ == "__main__":
    sys.exit(main())
