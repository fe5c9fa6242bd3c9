"""Compare the profiler's sectors and wavefronts with Nsight Compute's, on a GPU.

    python -m tuning.counters FOLDER [--ncu PATH]

It writes FOLDER/counters-CARD.csv, a row for each kernel and counter, the kernels' steps, and Nsight
Compute's own log. Each kernel is counted from its IR, and from its PTX as a hand-written one would be.
"""

import argparse
import csv
import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

import workbench as wb
from tuning.provenance import card_label, provenance
from tuning.recordings import VERSION, description, target_of
from tuning.step_table import StepTable
from workbench import kernels
from workbench.runtime import load_cupy, resolve_target

METRICS = {
    "load sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "store sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "shared load wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "shared store wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    "bank conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared.sum",
    "instructions": "smsp__inst_executed.sum",
}
THREADS = 2**14


@wb.program
def pick(X, *, stride=1, offset=0):
    return wb.compute((THREADS,), lambda i: X[i * stride + offset], name="Y")


@wb.program
def pick_vectors(X, *, stride, sharing):
    """Each row of Y is a row of X. `sharing` neighbours take the same one, and the next is `stride` on."""
    shape = THREADS // 32, 32, X.shape[2]
    return wb.compute(shape, lambda b, t, v: X[b, (31 - t) // sharing * stride, v], name="Y")


@wb.program
def transpose(A):
    return wb.compute(A.shape[::-1], lambda i, j: A[j, i], name="T")


def cases(target):
    """A name, a schedule and its arguments."""
    x = wb.spec((32 * THREADS,), "float32")
    for stride, offset in ((1, 0), (2, 0), (32, 0), (1, 1)):
        s = pick.schedule(x, stride=stride, offset=offset).split("i", 256, into=("b", "t"))
        yield f"stride {stride}, offset {offset}", s.bind("b", "blockIdx.x").bind("t", "threadIdx.x"), [x]
    for lanes, stride, sharing in (
        (2, 1, 1),
        (2, 2, 1),
        (2, 1, 2),
        (4, 1, 1),
        (4, 2, 1),
        (4, 1, 2),
        (4, 1, 8),
    ):
        x = wb.spec((THREADS // 32, 64, lanes), "float32")
        s = pick_vectors.schedule(x, stride=stride, sharing=sharing).bind("b", "blockIdx.x")
        s = s.bind("t", "threadIdx.x").vectorize("v").stage("X", "shared", at="b")
        yield f"{4 * lanes}-byte shared loads, stride {stride}, {sharing} to an address", s, [x]
    a = wb.spec((512, 512), "float32")
    for pad in (0, 1):
        s = transpose.schedule(a).split("i", 32, into=("bi", "i")).split("i", 8, into=("i", "ti"))
        s = s.split("j", 32, into=("bj", "tj")).reorder("bi", "bj", "i", "ti", "tj")
        s = s.bind("bi", "blockIdx.y").bind("bj", "blockIdx.x").bind("ti", "threadIdx.y")
        yield f"transpose, pad {pad}", s.bind("tj", "threadIdx.x").stage("A", "shared", at="bj", pad=pad), [a]
    rows, halves = wb.spec((512, 4097), "float32"), wb.spec((512, 512), "float16")
    for name, program, args in (
        ("softmax, 4,097 columns", kernels.softmax, [rows]),
        ("matmul, float32", kernels.matmul, [a, a]),
        ("matmul, float16", kernels.matmul, [halves, halves]),
    ):
        yield name, program.auto_schedule(*args, target=target), args


def built():
    target = resolve_target("cuda")
    return [(name, schedule.build(target), args) for name, schedule, args in cases(target)]


def rebuilt(path):
    """As `built`, but each kernel has the steps that the recording holds, in place of today's."""
    target, steps, numbers = target_of(path), StepTable(path), description(path)["steps"]
    return [
        (name, wb.Schedule(schedule.graph).apply(steps.saved(numbers[name])).build(target), args)
        for name, schedule, args in cases(target)
        if name in numbers
    ]


def launch_each():
    """What runs under Nsight Compute."""
    for _, kernel, args in built():
        kernel(*(np.ones(each.shape, each.dtype.numpy) for each in args))
    load_cupy().cuda.get_current_stream().synchronize()


def our_counts(profile):
    counts = dict.fromkeys(METRICS, 0) | {"bank conflicts": profile.bank_conflicts}
    for access in (each for each in profile.accesses if each.scope in ("global", "shared")):
        counts[f"{access.kind} sectors"] += access.sectors
        if "async" not in access.code:  # Nsight Compute counts what `cp.async` writes under another name
            counts[f"shared {access.kind} wavefronts"] += access.wavefronts
    counts["instructions"] = round(sum(sum(each.work.instructions.values()) for each in profile.launches))
    return counts


def parse(log):
    """Each launch's metrics, in order, from the output of `ncu --csv`."""
    launches = defaultdict(dict)
    for row in csv.DictReader(line for line in log.splitlines() if line.startswith('"')):
        value = row["Metric Value"].replace(",", "")
        launches[row["ID"]][row["Metric Name"]] = float("nan" if value == "n/a" else value)
    return list(launches.values())


def compare(folder, ncu):
    kernels_built = built()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"counters-{card_label()}.csv"
    log = path.with_suffix(".log")
    options = ["--clock-control", "none", "--csv", "--print-units", "base", "--log-file", log]
    chosen = ["--kernel-name", "regex:_kernel", "--metrics", ",".join(METRICS.values())]
    finished = subprocess.run(
        [ncu, *options, *chosen, sys.executable, "-m", "tuning.counters", folder, "--launch"]
    )
    measured = parse(log.read_text())
    if finished.returncode or len(measured) != sum(len(kernel.functions) for _, kernel, _ in kernels_built):
        raise SystemExit(f"Nsight Compute did not profile every launch:\n{log.read_text()[-2000:]}")
    steps = StepTable.emptied(path)
    numbers = {name: steps.add(kernel.schedule.to_json()) for name, kernel, _ in kernels_built}
    about = {"version": VERSION, **provenance(), "steps": numbers}
    path.with_suffix(".json").write_text(json.dumps(about, indent=2) + "\n")
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["kernel", "counter", "simulated", "measured", "simulated from PTX"])
        for name, kernel, args in kernels_built:
            launches = [measured.pop(0) for _ in kernel.functions]
            from_ptx = our_counts(kernel.with_source(kernel.source).predict(*args))
            for counter, ours in our_counts(kernel.predict(*args)).items():
                theirs = sum(launch[METRICS[counter]] for launch in launches)
                if ours or theirs:
                    table.writerow([name, counter, ours, f"{theirs:.0f}", from_ptx[counter]])
    print(path.read_text())
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ncu", default="ncu", help="Nsight Compute's command")
    parser.add_argument("--launch", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        launch_each()
    else:
        compare(options.folder, options.ncu)


if __name__ == "__main__":
    main()
