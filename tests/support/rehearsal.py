"""The stand-ins for `python -m tuning.gpu --rehearse`: the fake GPU in every process, and NVIDIA's two tools.

A launch is simulated, except while it is timed. Then it takes the cost model's time and computes nothing, so
the lessons' large kernels can be timed too. PyTorch's peers run on the CPU, and take no time.
"""

import csv
import os
import runpy
import sys
import types
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support import fake_cupy, fake_libraries, fake_ptx, tuning_gpu
from tuning import peers
from workbench import cost_model, sim
from workbench.runtime import timing
from workbench.runtime.launcher import arrays
from workbench.targets import H100

# Tests that only a real card can pass, by a part of their name.
NEED_A_CARD = (
    "a_cold_cache_is_slower",
    "sizes_past_two_to_the_31",
    "an_offset_past_32_bits_on_a_gpu",
    "a_sample_of_a_huge_product",
    "a_large_matmul_is_checked",
)


@contextmanager
def everywhere(folder):
    """Within it, this process and all that it starts see the fake GPU."""
    (folder / "sitecustomize.py").write_text("import tests.support.rehearsal as r\nr.install()\n")
    for command, function in {"ncu": "ncu", "compute-sanitizer": "compute_sanitizer"}.items():
        script = f"import tests.support.rehearsal as r; r.{function}()"
        (folder / command).write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{script}" "$@"\n')
        (folder / command).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parents[2]}", prepend=os.pathsep)
        patch.setenv("PYTEST_ADDOPTS", f"-k 'not ({' or '.join(NEED_A_CARD)})'")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        with fake_cupy.installed(patch):
            yield


def install():
    """For the rest of this process."""
    fake_cupy.ATTRIBUTES["L2CacheSize"] = H100.l2_bytes  # the predicted times depend on it
    tuning_gpu.install_fake_gpu()
    fake_libraries.install()
    _predict_timed_launches()
    peers.cuda_torch = _cpu_torch
    peers.to_torch = lambda array: arrays.to_torch(array.get())


@cache
def _cpu_torch():
    import torch

    torch.compile = partial(torch.compile, backend="eager")  # it still traces, and needs no C++ compiler
    return torch


def _predict_timed_launches():
    card, times, timed = fake_cupy.card, {}, []

    def while_timed(method):
        def wrapped(*args):
            timed.append(method)
            try:
                return method(*args)
            finally:
                timed.pop()

        return wrapped

    def run(function, values):
        if not timed:
            return sim.run(function, values)
        if id(function) not in times:  # the function is kept, so that no other gets its id
            times[id(function)] = cost_model.predict([function], values), function
        card.clock_ms += times[id(function)][0] - card.kernel_ms

    def run_ptx(code, *args, simulate=fake_ptx.PtxCode.run):
        enqueue = args[-1]
        return enqueue([], []) if timed else simulate(code, *args)

    for name in ("__init__", "queue_run"):
        setattr(timing._Stopwatch, name, while_timed(getattr(timing._Stopwatch, name)))
    fake_cupy.sim, fake_ptx.PtxCode.run = types.SimpleNamespace(**vars(sim) | {"run": run}), run_ptx


def _options_and_command():
    """A tool's options by name, and a function that runs the `python -m MODULE ...` after them."""
    at = sys.argv.index("-m")
    words, sys.argv = sys.argv[1 : at - 1], sys.argv[at + 1 :]
    return dict(pairwise(words)), partial(runpy.run_module, sys.argv[0], run_name="__main__")


def ncu():
    """It writes a log of Nsight Compute's form, in which every count is 1,024."""
    options, run = _options_and_command()
    run()
    with open(options["--log-file"], "w", newline="") as log:
        log.write("==PROF== Connected to process 1\n")
        table = csv.writer(log, quoting=csv.QUOTE_ALL)
        table.writerow(["ID", "Metric Name", "Metric Value"])
        for number in range(len(fake_cupy.card.launches)):
            table.writerows([number, metric, "1,024"] for metric in options["--metrics"].split(","))


def compute_sanitizer():
    """It finds only what stops a plain simulation."""
    options, run = _options_and_command()
    sys.modules["cupy"].cuda.set_allocator = lambda allocator: None
    try:
        run()
    except sim.Fault:
        sys.exit(int(options["--error-exitcode"]))
