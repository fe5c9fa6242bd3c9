"""Each feature through each interface, on a small input, a large one, and one ten times that.

    python -m tuning.benchmarks.interfaces [PROGRAM ...] [--repeats 1000] [--no-commands]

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

import numpy as np
import pandas as pd
import psutil
import sympy
from threadpoolctl import threadpool_limits

import workbench as wb
from tuning.benchmarks import workloads
from tuning.benchmarks.workloads import WORKLOADS, unit_rows

TARGET, TRIALS = "sim", 10
TUNING = "--trials", TRIALS, "--seed", 0, "--target", TARGET
SIZES = ("small", "large", "10 x large")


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


def widget_features(widget, views):
    yield "widget: open"
    next(moves(widget))
    yield "widget: move a control"
    for view in views:
        widget.view = view
        yield f"widget: {view} view"
    widget.close()


def saved(arrays, folder):
    """The arrays as files, which is how the command takes data."""
    files = [folder / f"argument{number}.npy" for number in range(len(arrays))]
    for file, array in zip(files, arrays):
        np.save(file, array)
    return files


def program_features(name, size, folder, with_command):
    """Uses one feature after another, and yields the name of each as it ends. None marks set-up."""
    workload = WORKLOADS[name]
    program = workload.program or workloads.torch_block()
    arrays, constants = workload.arguments(size), workload.constants(size)
    yield None
    program.graph(*arrays, **constants)
    yield "function: trace"
    kernel = program.kernel(*arrays, target=TARGET, **constants)
    assert kernel.source
    yield "function: default schedule to CUDA"
    kernel.compile()
    yield "function: compile"
    kernel(*arrays)
    yield "function: simulate"
    program.reference(*arrays, **constants)
    yield "function: reference"
    kernel.check(*arrays)
    yield "function: check"
    kernel.predict(*arrays)
    yield "function: predict"
    str(kernel.profile(*arrays))
    yield "function: profile, with advice"
    wb.show(kernel, *arrays)
    yield "function: show"
    kernel.trace(*arrays)
    yield "function: trace accesses"
    kernel.export(folder)
    yield "function: export"
    options = {"target": TARGET, "storage": folder / "trials.log", **constants}
    result = wb.tune(program, *arrays, trials=TRIALS, seed=0, progress=False, **options)
    yield f"function: tune, {TRIALS} trials"
    assert wb.load_tuned(program, *arrays, **options).best.source
    yield "function: load_tuned"
    result.plot().savefig(folder / "history.png")
    yield "function: plot"
    widget = wb.explore(program, *arrays, space="auto", target=TARGET, **constants)
    yield from widget_features(widget, ("passes", "threads", "sectors", "roofline"))
    if with_command and workload.program:
        words = [*saved(arrays, folder), *(f"{key}={value}" for key, value in constants.items())]
        yield None
        command("tune", f"{workloads.__file__}:{name}", *words, *TUNING)
        yield f"command: tune, {TRIALS} trials"


def symbolic_features(_, size, folder, with_command):
    """A kernel for any number of rows, tuned at three values of it."""
    rows, values = sympy.Symbol("rows"), [1, size // 10 + 2, size]
    spec, array = wb.spec((rows, 700 + size % 7)), workloads.floats(size, 700 + size % 7)
    yield None
    options = {"sizes": {rows: values}, "target": TARGET, "storage": folder / "trials.log"}
    best = wb.tune(unit_rows, spec, trials=TRIALS, seed=0, progress=False, **options).best
    yield f"function: tune, {TRIALS} trials a size"
    best(array)
    yield "function: simulate"
    best.check(array)
    yield "function: check"
    str(best.profile(array))
    yield "function: profile, with advice"
    wb.show(best, array)
    yield "function: show"
    best.export(folder)
    yield "function: export"
    assert wb.load_tuned(unit_rows, spec, **options).best
    yield "function: load_tuned"
    if with_command:
        sizes = f"rows={','.join(map(str, values))}"
        command(
            "tune", f"{workloads.__file__}:unit_rows", f"rowsx{array.shape[1]}", "--sizes", sizes, *TUNING
        )
        yield f"command: tune, {TRIALS} trials a size"


def cuda_features(_, size, folder, with_command):
    """Hand-written CUDA, in a text that no cache has seen."""
    (file := folder / "row_peaks.cu").write_text(f"// {folder}{workloads.ROW_PEAKS}")
    args, threads = (workloads.floats(size, 700), np.zeros(size, np.float32), 700), [128, 32, 64, 256, 512]

    def space(code, knob):
        return code.build(size, count := knob("THREADS", threads), defines={"THREADS": count})

    yield None
    code = wb.from_cuda(file)
    kernel = code.build(size, threads[0], defines={"THREADS": threads[0]}, target=TARGET)
    yield "function: build"
    kernel(*args)
    yield "function: simulate"
    kernel.check(*args, against=workloads.row_peaks)
    yield "function: check"
    str(kernel.profile(*args))
    yield "function: profile, with advice"
    wb.show(kernel, *args)
    yield "function: show"
    kernel.export(folder)
    yield "function: export"
    options = {"space": space, "against": workloads.row_peaks, "target": TARGET}
    wb.tune(code, *args, trials=len(threads), seed=0, progress=False, **options)
    yield f"function: tune, {len(threads)} trials"
    yield from widget_features(wb.explore(code, *args, **options), ("threads", "sectors", "roofline"))
    if with_command:
        knob = f"THREADS={','.join(map(str, threads))}"
        launch = "--knob", knob, "--block", "THREADS", "--grid", size
        command("tune", file, f"{size}x700", f"{size}:zeros", "cols=700", *launch, *TUNING)
        yield f"command: tune, {len(threads)} trials"


# Each has its features, and its sizes: first to load the libraries with, then a small and a large one.
CASES = {name: (program_features, workload.sizes) for name, workload in WORKLOADS.items()}
CASES |= {"symbolic": (symbolic_features, (3, 5, 2000)), "cuda": (cuda_features, (2, 5, 2000))}


def milliseconds(steps):
    times, start = {}, cpu_seconds()
    for name in steps:
        if name:
            times[name] = 1e3 * (cpu_seconds() - start)
        start = cpu_seconds()
    return times


def time_program(name, scratch, with_commands):
    features, sizes = CASES[name]
    columns = {}
    for label, size in zip((None, *SIZES), (*sizes, 10 * sizes[-1])):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        columns[label and f"{label} ({size:,})"] = milliseconds(
            features(name, size, folder, label and with_commands)
        )
    del columns[None]
    print(name, pd.DataFrame(columns).round().to_string(), sep="\n", end="\n\n", flush=True)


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
    parser.add_argument("--no-commands", action="store_true", help="leave out `workbench tune`")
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
            time_program(name, scratch, not options.no_commands)


if __name__ == "__main__":
    main()
