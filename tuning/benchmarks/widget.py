"""How long the workbench takes to follow a moved control, in each view, and whether its memory stays flat.

    python -m tuning.benchmarks.widget [--moves 12] [--updates 1000] [--json FILE]

A move is timed from setting the control's value until ipywidgets has the new HTML. The browser's
own drawing is not counted. The kernels are for the simulated H100, with the knobs of their derived spaces.
"""

import argparse
import gc
import json
import random
import statistics
import sys
import time
from pathlib import Path

import workbench as wb
from tuning.benchmarks.four_kernels import matmul, saxpy, softmax, transpose
from workbench.ui.widget.viewer import VIEWS

BUDGET_MS = 100
VECTOR, MATRIX = wb.spec((2**24 + 3,), "float32"), wb.spec((4096, 4096), "float32")
PROBLEMS = {
    "saxpy": (saxpy, 2.0, VECTOR, VECTOR),
    "transpose": (transpose, MATRIX),
    "softmax": (softmax, MATRIX),
    "matmul": (matmul, MATRIX, MATRIX),
}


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


def latencies(problem, moves, clock):
    explorer, chance, found = wb.explore(*problem, space="auto", target="sim"), random.Random(0), {}
    explorer.pin()
    for view in VIEWS:
        explorer.view = view
        found[view] = summary([timed_move(explorer, chance, clock) for _ in range(moves)])
    explorer.close()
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--moves", type=int, default=12, help="for each kernel and view")
    parser.add_argument("--updates", type=int, default=1000, help="over which memory is watched")
    parser.add_argument("--cpu", action="store_true", help="count this thread's CPU time, on a busy machine")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    clock = time.thread_time if options.cpu else time.perf_counter
    found = {name: latencies(problem, options.moves, clock) for name, problem in PROBLEMS.items()}
    print(f"Median / worst milliseconds of {options.moves} moves (the budget is {BUDGET_MS})")
    print(f"{'':10}" + "".join(f"{name:>14}" for name in found))
    for view in VIEWS:
        cells = (f"{each[view]['median']:.0f} / {each[view]['worst']:.0f}" for each in found.values())
        print(f"{view:10}" + "".join(f"{cell:>14}" for cell in cells))
    tuning = while_tuning(PROBLEMS["matmul"], options.moves)
    print(f"matmul while a search runs: {tuning['median']:.0f} / {tuning['worst']:.0f}")
    before, after = growth(options.updates)
    print(f"Allocated blocks: {before:,}, and {after:,} after {options.updates:,} more updates")
    if options.json:
        figures = {"latency_ms": found, "while_tuning_ms": tuning, "allocated_blocks": [before, after]}
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
