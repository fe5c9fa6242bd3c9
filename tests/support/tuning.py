"""Programs, spaces and deliberately faulty kernels for the tuner's tests. Workers import this too."""

import ctypes
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import workbench as wb
from workbench import ir
from workbench.runtime import ScheduledKernel
from workbench.search.measure import workers


@wb.program
def add(Y, X):
    return wb.compute(X.shape, lambda i: Y[i] + X[i], name="Z")


def row_reduction(reduce=wb.sum, dropped=0):
    @wb.program
    def rows(X):
        k = wb.axis(X.shape[1] - dropped, "k")
        return wb.compute(X.shape[:1], lambda i: reduce(X[i, k], k), name="S")

    return rows


def tile(s, threads, lanes=1):
    s = s.split("i", lanes, into=("i", "lane")).split("i", threads, into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x").vectorize("lane")


def six(s, knob):
    return tile(s, knob("threads", [32, 64, 128]), knob("lanes", [1, 4]))


def ten(s, knob):
    return tile(s, knob("threads", range(32, 352, 32)))


def across_threads(s, threads):
    s = s.split("k", threads, into=("step", "thread"))
    return s.bind("i", "blockIdx.x").bind("thread", "threadIdx.x")


def row_space(s, knob):
    return across_threads(s, knob("threads", [32, 64]))


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def with_pass(s, rule, target="sim"):
    """The kernel of a schedule, with `rule` rewriting its final IR."""
    return s.build(target, (*wb.PIPELINE, lambda function: ir.rewrite(function, rule)))


class Troubled(ScheduledKernel):
    """It notes each run in `log`, and then gets into `trouble`, in whichever process runs it."""

    def __init__(self, schedule, trouble=None, log=None):
        super().__init__(schedule, "sim")
        self.trouble, self.log = trouble, log

    def simulate(self, *args, out=None):
        if self.log:
            with open(self.log, "a") as file:
                print(self.functions[0].block[0], os.getpid(), file=file)
        if self.trouble:
            self.trouble(self)
        return super().simulate(*args, out=out)


def runs_in(log):
    """The block sizes that were run, in order, each trial once."""
    lines = Path(log).read_text().splitlines() if Path(log).exists() else []
    return [int(line.split()[0]) for line in dict.fromkeys(lines)]


def processes_in(log):
    return {line.split()[1] for line in Path(log).read_text().splitlines()}


def segfault(kernel):
    ctypes.string_at(8)


def be_killed(kernel):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(kernel):
    time.sleep(600)


def hang_in_the_fifth(kernel):
    if len(runs_in(kernel.log)) == 5 and not os.path.exists(f"{kernel.log}.resumed"):
        hang(kernel)


def wait_for_company(kernel):
    wait_until(lambda: len(processes_in(kernel.log)) > 1)


def kill_the_dask_worker_once(kernel):
    if not os.path.exists(marker := f"{kernel.log}.killed"):
        Path(marker).touch()
        os.kill(os.getppid(), signal.SIGKILL)
        hang(kernel)


def spare_the_timeout(monkeypatch, hangs):
    """Only kernels for which `hangs` is true keep the search's timeout, so a busy machine fails no other."""
    ask = workers.Worker.ask

    def patiently(worker, job, method, subject, *args):
        return ask(worker, job if hangs(subject) else replace(job, timeout_s=600), method, subject, *args)

    monkeypatch.setattr(workers.Worker, "ask", patiently)


def wait_until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
