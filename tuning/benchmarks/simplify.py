"""How far `wb.normalize` simplifies the indices that schedules make, and how fast, beside TVM.

    python -m tuning.benchmarks.simplify [--peer-script tvm_simplify.py --peer-python PYTHON] [--json FILE]

The indices come from random chains of split, fuse and reorder. Both simplifiers get the same text and the
same ranges, and both count each // and % as often as it is written. A time is the median of three runs by the
wall clock, averaged over the expressions. It leaves out building the input, and no run profits from an
earlier one: our caches are emptied, and the peer makes a new analyser.
"""

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd

from workbench import arith, ir

RUNS = 3
LENGTHS = (2, 4, 6, 8, 12)
EXTENTS = (2, 3, 4, 6, 7, 8, 12, 16, 24, 30, 32, 64, 100, 128, 1000)
FACTORS = (2, 3, 4, 5, 8, 16, 32)


def random_chain(rng, length, dividing, extents=EXTENTS):
    """A tensor's shape, and its index along each axis in the loops that `length` random steps leave."""
    shape = [rng.choice(extents) for _ in range(rng.randint(1, 4))]
    names = (f"x{number}" for number in itertools.count())
    loops = [ir.variable(next(names), 0, extent) for extent in shape]
    indices = list(loops)
    for _ in range(length):
        step = rng.choice(["split", "fuse", "reorder"] if len(loops) > 1 else ["split"])
        place = rng.randrange(len(loops) - (step == "fuse"))
        loop, values = loops[place], {}
        extent = loop.stop.value
        if step == "split":
            factors = [f for f in range(2, 65) if extent % f == 0] if dividing else FACTORS
            factor = rng.choice(factors or [1])
            outer, inner = (ir.variable(next(names), 0, n) for n in (-(-extent // factor), factor))
            loops[place : place + 1], values = [outer, inner], {loop: outer * factor + inner}
        elif step == "fuse":
            inner = loops[place + 1]
            fused = ir.variable(next(names), 0, extent * inner.stop.value)
            loops[place : place + 2], values = [fused], {loop: fused // inner.stop, inner: fused % inner.stop}
        else:
            rng.shuffle(loops)
        indices = [ir.substitute(index, values) for index in indices]
    return shape, indices


def cases(seeds, chains):
    """(length, factors, kind of index, expression), for the distinct expressions that hold a division."""
    found = {}
    for seed, length, dividing in itertools.product(seeds, LENGTHS, (True, False)):
        rng = random.Random(f"{seed} {length} {dividing}")
        for _ in range(chains):
            shape, indices = random_chain(rng, length, dividing)
            address = ir.buffer("A", ir.FLOAT32, shape)[tuple(indices)].offset
            for kind, expr in [*(("one axis", index) for index in indices), ("address", address)]:
                if arith.count_divisions(expr):
                    found.setdefault(expr, (length, "dividing" if dividing else "any", kind, expr))
    return list(found.values())


def as_line(expr):
    return json.dumps(
        {"expr": str(expr), "ranges": {var.name: [0, var.stop.value] for var in expr.variables}}
    )


def cold_ms(expr):
    times = []
    for _ in range(RUNS):
        ir.clear_caches()  # which frees the last result too, as nothing else holds it
        start = time.perf_counter()
        arith.normalize(expr)
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def ask_peer(python, script, exprs):
    lines = "\n".join(map(as_line, exprs))
    done = subprocess.run([python, script], input=lines, capture_output=True, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--peer-script", type=Path, help="reads expressions as JSON lines, and runs TVM on them"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has TVM")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--chains", type=int, default=30, help="for each seed, length and kind of factor")
    parser.add_argument("--json", type=Path, help="also write the totals here")
    options = parser.parse_args()

    frame = pd.DataFrame(cases(options.seeds, options.chains), columns=["steps", "factors", "index", "expr"])
    exprs = list(frame.pop("expr"))
    frame["expressions"] = 1
    frame["ms"] = [cold_ms(expr) for expr in exprs]
    frame["before"] = [arith.count_divisions(expr) for expr in exprs]
    frame["ours"] = [arith.count_divisions(arith.normalize(expr)) for expr in exprs]
    totals = {"ms_per_expr": round(frame.pop("ms").mean(), 4)}
    if options.peer_script:
        peer = ask_peer(options.peer_python, options.peer_script, exprs)
        frame["tvm"], totals["tvm_ms_per_expr"] = peer["divmods"], peer["ms_per_expr"]
        frame["fewer than tvm"], frame["more than tvm"] = frame.ours < frame.tvm, frame.ours > frame.tvm

    print("Divisions and remainders:")
    print(frame.groupby(["factors", "index", "steps"]).sum().to_string(), end="\n\n")
    totals = {**frame.drop(columns=["steps", "factors", "index"]).sum().astype(int).to_dict(), **totals}
    print(json.dumps(totals))
    if options.json:
        options.json.write_text(json.dumps(totals, indent=1))


if __name__ == "__main__":
    main()
