"""Each feature through each interface, on a small input, a large one, and one ten times that.

    python -m tuning.benchmarks.interfaces [PROGRAM ...] [--repeats 1000]

None of the programs is in the gallery. A figure is the CPU time of one use, child processes included, with
new sizes and an empty cache on disk. Libraries are loaded beforehand, but the command starts afresh.
It also builds many kernels and moves a widget's control many times, and reports the process's memory.
"""

import argparse
import gc
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil
from threadpoolctl import threadpool_limits

import workbench as wb
from tuning.cases import example_arguments

TARGET, TRIALS = "sim", 10
SIZES = ("small", "large", "10 x large")


@wb.program
def gate(X, B):
    return wb.compute(X.shape, lambda i, j: X[i, j] * wb.tanh(X[i, j] + B[j]), name="Y")


@wb.program
def unit_rows(X):
    k = wb.axis(X.shape[1], "k")
    S = wb.compute(X.shape[:1], lambda i: wb.sum(X[i, k] * X[i, k], k), name="S")
    return wb.compute(X.shape, lambda i, j: X[i, j] * wb.rsqrt(S[i]), name="Y")


@wb.program
def distances(P, Q):
    k = wb.axis(P.shape[1], "k")
    return wb.compute((P.shape[0], Q.shape[0]), lambda i, j: wb.sum(wb.abs(P[i, k] - Q[j, k]), k), name="D")


@wb.program
def chain(X, *, length):
    """Here it is the program that grows, and not the data."""

    def link(T):
        return wb.compute(T.shape, lambda i: wb.abs(T[i]) * 0.5 - X[i])

    T = X
    for _ in range(length):
        T = link(T)
    return T


# For each program, its shapes and constants: first to load the libraries with, then for each of SIZES.
CASES = {
    "gate": [
        ([(rows, cols), (cols,)], {}) for rows, cols in ((5, 7), (30, 100), (1000, 1500), (10_000, 1500))
    ],
    "unit_rows": [([shape], {}) for shape in ((5, 7), (30, 100), (2000, 700), (20_000, 720))],
    "distances": [
        ([(m, k), (n, k)], {}) for m, n, k in ((5, 7, 3), (30, 50, 20), (500, 400, 96), (5000, 400, 96))
    ],
    "chain": [([(5000,)], {"length": length}) for length in (2, 4, 20, 200)],
}


def cpu_seconds():
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def command(*words):
    subprocess.run([sys.executable, "-m", "workbench", *map(str, words)], check=True, capture_output=True)


def moves(widget):
    """Turn the first control that has a choice to its next value, again and again."""
    control = next(each for each in widget.controls.values() if len(getattr(each, "options", ())) > 1)
    while True:
        control.index = (control.index + 1) % len(control.options)
        yield


def features(program, shapes, constants, folder, with_command):
    """Uses one feature after another, and yields the name of each as it ends. None marks set-up."""
    specs = [wb.spec(shape) for shape in shapes]
    graph = program.graph(*specs, **constants)
    yield "function: trace"
    kernel = program.kernel(*specs, target=TARGET, **constants)
    assert kernel.source
    yield "function: default schedule to CUDA"
    kernel.compile()
    yield "function: compile"
    arrays = example_arguments(graph)
    yield None
    kernel(*arrays)
    yield "function: simulate"
    program.reference(*arrays, **constants)
    yield "function: reference"
    kernel.check(*arrays)
    yield "function: check"
    str(kernel.profile())
    yield "function: profile"
    kernel.trace()
    yield "function: trace accesses"
    kernel.export(folder)
    yield "function: export"
    options = {"target": TARGET, "storage": folder / "trials.log", **constants}
    result = wb.tune(program, *specs, trials=TRIALS, seed=0, progress=False, **options)
    yield f"function: tune, {TRIALS} trials"
    assert wb.load_tuned(program, *specs, **options).best.source
    yield "function: load_tuned"
    result.plot().savefig(folder / "history.png")
    yield "function: plot"
    widget = wb.explore(program, *specs, space="auto", target=TARGET, **constants)
    yield "widget: open"
    next(moves(widget))
    yield "widget: move a control"
    for view in ("passes", "threads", "sectors", "roofline"):
        widget.view = view
        yield f"widget: {view} view"
    widget.close()
    if with_command:
        words = ["x".join(map(str, shape)) for shape in shapes] + [f"{k}={v}" for k, v in constants.items()]
        command(
            "tune", f"{__file__}:{program.name}", *words, "--trials", TRIALS, "--seed", 0, "--target", TARGET
        )
        yield f"command: tune, {TRIALS} trials"


def milliseconds(steps):
    times, start = {}, cpu_seconds()
    for name in steps:
        if name:
            times[name] = 1e3 * (cpu_seconds() - start)
        start = cpu_seconds()
    return times


def time_program(name, scratch):
    columns = {}
    for size, (shapes, constants) in zip((None, *SIZES), CASES[name]):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        columns[size] = milliseconds(features(globals()[name], shapes, constants, folder, bool(size)))
        print(f"{name}, {size}: {shapes} {constants or ''}\n" if size else "", end="", flush=True)
    print(pd.DataFrame({size: columns[size] for size in SIZES}).round(1).to_string(), end="\n\n", flush=True)


def plain_commands(scratch):
    for words in (["--help"], ["doctor"], ["tune"], ["lab", scratch / "course", "--copy-only"]):
        command(*words)
        yield f"command: {words[0]}"


def builds():
    """Each has a shape that no earlier one had, so a cache without a limit would show."""
    for cols in range(100, sys.maxsize):
        assert unit_rows.kernel(wb.spec((64, cols)), target=TARGET).source
        yield


def memory(steps, repeats):
    """Resident MiB after each quarter of the steps."""
    sizes = {}
    for count, _ in zip(range(1, repeats + 1), steps):
        if count % max(repeats // 4, 1) == 0:
            gc.collect()
            sizes[count] = psutil.Process().memory_info().rss / 2**20
    return sizes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", nargs="*", metavar="PROGRAM", help=f"of {', '.join(CASES)} (all)")
    parser.add_argument("--repeats", type=int, default=1000, help="of the builds and the widget's updates")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, threadpool_limits(1):
        os.environ.update(WORKBENCH_CACHE=scratch, OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
        # Memory comes first: large arrays leave free pages behind, in which a leak could hide.
        if options.repeats:
            widget = wb.explore(unit_rows, wb.spec((64, 700)), space="auto", target=TARGET)
            sizes = {"builds": builds(), "widget updates": moves(widget)}
            table = pd.DataFrame({name: memory(steps, options.repeats) for name, steps in sizes.items()})
            print(f"Resident MiB after so many:\n{table.T.round(1).to_string()}\n", flush=True)
        print("Milliseconds of CPU time:")
        print(pd.Series(milliseconds(plain_commands(Path(scratch)))).round().to_string(), end="\n\n")
        for name in options.programs or CASES:
            time_program(name, scratch)


if __name__ == "__main__":
    main()
