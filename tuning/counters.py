"""The profiler's sectors and wavefronts beside Nsight Compute's, for `python -m tuning.gpu counters`.

A row holds a kernel's steps and what was measured. Our own counts are worked out whenever it is read.
"""

import csv
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import numpy as np

import workbench as wb
from tuning.step_table import StepTable
from workbench import kernels
from workbench.auto import default_schedule
from workbench.runtime import load_cupy, resolve_target

COMMAND = "ncu"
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


def _schedules():
    """A name, a schedule and its arguments. One with no steps stands for the default."""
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
        yield name, program.schedule(*args), args


@cache
def _by_name():
    return {name: (schedule, args) for name, schedule, args in _schedules()}


def cases(small):
    return {name: partial(measure, name) for name in _by_name()}


def built(name):
    (schedule, _), target = _by_name()[name], resolve_target("cuda")
    return (schedule if schedule.steps else default_schedule(schedule, target)).build(target)


def launch(name):
    """What runs under Nsight Compute."""
    built(name)(*(np.ones(each.shape, each.dtype.numpy) for each in _by_name()[name][1]))
    load_cupy().cuda.get_current_stream().synchronize()


def counted_today(row, record, target):
    """Our counts for the kernel of a row, which is rebuilt from its recorded steps."""
    (schedule, args), steps = (
        _by_name()[row["case"]],
        StepTable(record.path).saved(row["kernels"][0]["steps"]),
    )
    return our_counts(wb.Schedule(schedule.graph).apply(steps).build(target).predict(*args))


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


def measure(name):
    kernel = built(name)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "ncu.log"
        options = ["--clock-control", "none", "--csv", "--print-units", "base", "--log-file", log]
        chosen = ["--kernel-name", "regex:_kernel", "--metrics", ",".join(METRICS.values())]
        finished = subprocess.run([COMMAND, *options, *chosen, sys.executable, "-m", "tuning.counters", name])
        text = log.read_text()
    if finished.returncode or len(launches := parse(text)) != len(kernel.functions):
        raise RuntimeError(f"Nsight Compute did not profile every launch: {text[-400:]}")
    counts = {counter: round(sum(each[metric] for each in launches)) for counter, metric in METRICS.items()}
    return {"counts": counts, "kernels": [{"steps": kernel.schedule.to_json()}]}


if __name__ == "__main__":
    launch(*sys.argv[1:])
