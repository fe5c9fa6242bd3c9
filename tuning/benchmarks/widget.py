"""How long the workbench takes to follow a moved control, in each view, and whether its memory stays flat.

    python -m tuning.benchmarks.widget [NAME ...] [--moves 12] [--updates 1000] [--cuda] [--json FILE]

A move is timed from setting the control's value until ipywidgets has the new HTML. The browser's
own drawing is not counted. The kernels are for the simulated H100, with the knobs of their derived spaces.

--cuda times a hand-written transpose instead. Its text is edited before each move, so every move compiles.
An edit is timed from setting the text to the verdict of its check, and with --cpu in all threads.
"""

import argparse
import gc
import json
import random
import statistics
import sys
import time
import uuid
from pathlib import Path

import numpy as np

import workbench as wb
from tuning.benchmarks.four_kernels import matmul, saxpy, softmax, transpose
from tuning.benchmarks.workloads import WORKLOADS
from workbench.ui.widget.source_editor import TYPING_PAUSE_S
from workbench.ui.widget.viewer import VIEWS

BUDGET_MS = 100
VECTOR, MATRIX = wb.spec((2**24 + 3,), "float32"), wb.spec((4096, 4096), "float32")
HALVES = wb.spec((4096, 4096), "float16")
PROBLEMS = {
    "saxpy": (saxpy, 2.0, VECTOR, VECTOR),
    "transpose": (transpose, MATRIX),
    "softmax": (softmax, MATRIX),
    "matmul": (matmul, MATRIX, MATRIX),
    "float16 matmul": (matmul, HALVES, HALVES),
}
OTHERS = "energy", "cluster_sums", "segment_peaks", "best_matches", "window_attention", "whitened_scores"
TRANSPOSE = """
__global__ void transpose(const float* A, float* T, int rows, int cols) {
    __shared__ float tile[TILE][TILE + PAD];
    int i = blockIdx.y * TILE, j = blockIdx.x * TILE, x = threadIdx.x, y = threadIdx.y;
    if (i + y < rows && j + x < cols) tile[y][x] = A[(i + y) * cols + j + x];
    __syncthreads();
    if (j + y < cols && i + x < rows) T[(j + y) * rows + i + x] = tile[x][y];
}"""
ROWS, COLUMNS = 300, 500


def timed_move(explorer, chance, clock):
    """Move one knob at random, and give the milliseconds that it took. An illegal move is taken back."""
    while True:
        control = chance.choice(list(explorer.controls.values()))
        choices = [value for _, value in getattr(control, "options", [("", False), ("", True)])]
        if not (others := [choice for choice in choices if choice != control.value]):
            continue
        old, start = control.value, clock()
        control.value = chance.choice(others)
        elapsed = clock() - start
        if not explorer.stale:
            return elapsed * 1e3
        control.value = old


def summary(times):
    return {"median": statistics.median(times), "worst": max(times)}


def problem_of(name):
    """A program and its arguments: one of PROBLEMS, or a workload at its large size."""
    if name in PROBLEMS:
        return PROBLEMS[name]
    workload = WORKLOADS[name]
    return workload.program, *workload.arguments(workload.sizes[-1])


def latencies(problem, moves, clock):
    """The milliseconds of each move, by view."""
    explorer, chance, found = wb.explore(*problem, space="auto", target="sim"), random.Random(0), {}
    explorer.pin()
    for view in VIEWS:
        explorer.view = view
        found[view] = [timed_move(explorer, chance, clock) for _ in range(moves)]
    explorer.close()
    return found


def tiles(code, knob):
    tile = knob("tile", [8, 16, 32])
    grid = -(-COLUMNS // tile), -(-ROWS // tile)
    return code.build(grid, (tile, tile), defines={"TILE": tile, "PAD": knob("pad", [0, 1])})


def transposed(A, T, rows, cols):
    T[:] = A.T


def timed_edit(explorer, clock):
    """Milliseconds from a text that no cache has seen to its verdict."""
    text, start = f"// {uuid.uuid4()}\n{explorer.source}", clock()
    explorer.source = text
    while not (explorer.report or explorer.error):
        time.sleep(0.002)
    elapsed = clock() - start
    assert explorer.report, explorer.error
    explorer.wait()
    return elapsed * 1e3


def cuda_series(moves, clock, edit_clock):
    """Moves in each view of hand-written CUDA, and edits of it and of a generated kernel."""
    a = np.random.default_rng(0).random((ROWS, COLUMNS), dtype=np.float32)
    args, chance = (a, np.zeros_like(a.T, order="C"), ROWS, COLUMNS), random.Random(0)
    explorer = wb.explore(wb.from_cuda(TRANSPOSE), *args, space=tiles, against=transposed, target="sim")
    explorer.pin()
    found, edits = {}, []
    for _, view in explorer.viewer.tabs.options:
        explorer.view, times = view, []
        for _ in range(moves):
            edits.append(timed_edit(explorer, edit_clock))
            times.append(timed_move(explorer, chance, clock))
            explorer.revert()
            explorer.wait()
        found[f"move, {view}"] = summary(times)
    explorer.close()
    generated = wb.explore(transpose, a, space="auto", target="sim")
    found["edit to verdict"] = summary(edits)
    found["the same, generated"] = summary([timed_edit(generated, edit_clock) for _ in range(moves)])
    generated.close()
    return found


def while_tuning(problem, moves):
    """By the wall clock, since the search shares the interpreter."""
    explorer, chance = wb.explore(*problem, space="auto", target="sim", trials=10_000), random.Random(0)
    explorer.tune()
    while explorer.tuner.running and not explorer.tuner.progress.value:
        time.sleep(0.05)
    times = []
    for _ in range(moves):
        times.append(timed_move(explorer, chance, time.perf_counter))
        time.sleep(0.1)
    explorer.stop()
    explorer.wait()
    explorer.close()
    return summary(times)


def growth(updates):
    """Python's allocated blocks before and after the updates, once the bounded caches have filled."""
    explorer, chance, blocks = (
        wb.explore(*PROBLEMS["saxpy"], space="auto", target="sim"),
        random.Random(0),
        [],
    )
    for count in (300, updates):
        for number in range(count):
            explorer.view = list(VIEWS)[number % len(VIEWS)]
            timed_move(explorer, chance, time.perf_counter)
        explorer.wait()
        gc.collect()
        blocks.append(sys.getallocatedblocks())
    explorer.close()
    return blocks


def cuda_figures(options, clock):
    found = cuda_series(options.moves, clock, time.process_time if options.cpu else clock)
    print(f"Median / worst milliseconds; typing adds a pause of {TYPING_PAUSE_S * 1e3:.0f} to an edit")
    for name, times in found.items():
        print(f"{name:22}{times['median']:5.0f} / {times['worst']:.0f}")
    return {"cuda_ms": found}


def schedule_figures(options, clock):
    print(f"Milliseconds of {options.moves} moves in each view")
    print(f"{'':18}median  90% under  worst  over {BUDGET_MS}  slowest view, by its median")
    found = {}
    for name in options.names or (*PROBLEMS, *OTHERS):
        by_view = found[name] = latencies(problem_of(name), options.moves, clock)
        times, medians = np.concatenate([*by_view.values()]), {v: np.median(x) for v, x in by_view.items()}
        figures = "{:6.0f}{:11.0f}{:7.0f}".format(*np.percentile(times, [50, 90, 100]))
        slowest, late = max(medians, key=medians.get), np.mean(times > BUDGET_MS)
        print(f"{name:18}{figures}{late:10.0%}  {slowest}, {medians[slowest]:.0f}", flush=True)
    if options.names:
        return {"latency_ms": found}
    tuning = while_tuning(PROBLEMS["matmul"], options.moves)
    print(f"matmul while a search runs: {tuning['median']:.0f} / {tuning['worst']:.0f}")
    before, after = growth(options.updates)
    print(f"Allocated blocks: {before:,}, and {after:,} after {options.updates:,} more updates")
    return {"latency_ms": found, "while_tuning_ms": tuning, "allocated_blocks": [before, after]}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"of {', '.join((*PROBLEMS, *OTHERS))} (all)"
    )
    parser.add_argument("--moves", type=int, default=12, help="for each kernel and view")
    parser.add_argument("--updates", type=int, default=1000, help="over which memory is watched")
    parser.add_argument("--cpu", action="store_true", help="count this thread's CPU time, on a busy machine")
    parser.add_argument("--cuda", action="store_true", help="run the CUDA series instead, which needs NVRTC")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    clock = time.thread_time if options.cpu else time.perf_counter
    figures = cuda_figures(options, clock) if options.cuda else schedule_figures(options, clock)
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
