"""How long a schedule takes to become CUDA text and a cubin, and how long `import workbench` takes.

    python -m tuning.benchmarks.latency [--peer-script FILE --peer-python PYTHON] [--cpu] [--rounds N]

It needs NVRTC and no GPU. Times are medians by the wall clock, in a process that has built a kernel before.
Tracing is left out, as the peer leaves out defining its computation. No run profits from an earlier one:
each has new sizes, empty caches in memory, and a new folder for the cache on disk.
On a busy machine, use --cpu and several rounds: the two sides take turns, and each one's best round counts.
"""

import argparse
import gc
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import cache
from pathlib import Path

import pandas as pd

import workbench as wb
from tuning.benchmarks import four_kernels

TARGET = "sim:h100"
SOURCE_RUNS, CUBIN_RUNS, IMPORT_RUNS = 21, 7, 7
IMPORTS = {
    "import numpy": "import numpy",
    "import workbench": "import workbench",
    "import workbench, and use wb.program": "import workbench; workbench.program",
}


@wb.program
def add(A, B):
    return wb.compute(A.shape, lambda i: A[i] + B[i], name="C")


# Each has its program, its schedule, and its arguments' shapes for a size n. The peer's n is 1024.
KERNELS = {
    "add": (add, four_kernels.wide_threads, lambda n: [(n * n,)] * 2),
    "transpose": (four_kernels.transpose, four_kernels.shared_tile, lambda n: [(n, n)]),
    "softmax": (four_kernels.softmax, four_kernels.block_per_row, lambda n: [(n, n)]),
    "matmul": (four_kernels.matmul, four_kernels.register_tile, lambda n: [(n, n)] * 2),
}


@cache
def module_caches():
    modules = [module for name, module in sys.modules.items() if name.startswith("workbench.")]
    return {
        value for module in modules for value in vars(module).values() if hasattr(type(value), "cache_clear")
    }


def empty_the_caches():
    wb.ir.clear_caches()
    for function in module_caches():
        function.cache_clear()
    gc.collect()  # expressions are interned only while something holds them


def build_ms(name, n, compiles, clock=time.perf_counter):
    program, schedule, shapes = KERNELS[name]
    program = wb.program(program.function)  # a program keeps what it has traced
    specs = [wb.spec(shape, "float32") for shape in shapes(n)]
    empty_the_caches()
    program.graph(*specs)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WORKBENCH_CACHE"] = folder  # other sizes may well give the same text
        start = clock()
        kernel = schedule(program.schedule(*specs)).build(TARGET)
        result = kernel.compile().cubin if compiles else kernel.source
        elapsed = clock() - start
    assert result
    return 1e3 * elapsed


def measure_ours(name, clock):
    sizes = itertools.count(1024, 256)  # the tiles divide them, as they do the peer's
    build_ms(name, next(sizes), True)  # loads modules and NVRTC
    module_caches.cache_clear()
    gc.freeze()  # or each collection above would sweep all the libraries through the processor's caches
    to_cubin = [build_ms(name, next(sizes), True, clock) for _ in range(CUBIN_RUNS)]
    to_text = [build_ms(name, next(sizes), False, clock) for _ in range(SOURCE_RUNS)]
    return {"text_ms": statistics.median(to_text), "cubin_ms": statistics.median(to_cubin)}


def measure_peer(python, script, clock):
    """Run the peer's script, with our clock in the place of its own."""
    start = f"import runpy, time; time.perf_counter = time.{clock.__name__}"
    command = [python, "-c", f"{start}; runpy.run_path({str(script)!r}, run_name='__main__')"]
    done = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True)
    peer = pd.DataFrame(json.loads(done.stdout.splitlines()[-1])).T
    return pd.DataFrame({"tvm_text_ms": peer.source_ms, "tvm_cubin_ms": peer.source_ms + peer.cubin_ms})


def import_ms(statement, clock):
    script = f"from time import {clock.__name__} as now; start = now(); {statement}; print(now() - start)"
    with tempfile.TemporaryDirectory() as folder:
        # The first run writes bytecode, as installing a package does.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        command = [sys.executable, "-c", script]
        runs = [float(subprocess.check_output(command, env=environment)) for _ in range(1 + IMPORT_RUNS)]
    return 1e3 * statistics.median(runs[1:])


def edit_check_us(program, *args):
    """What each call spends on looking for changes to the Python state that the program reads."""
    program.graph(*args)
    return min(timeit.repeat(program._snapshot.is_current, number=10_000)) * 100


SLOPE = 0.01


def leaky_relu(x):
    return wb.where(x > 0, x, SLOPE * x)


@wb.program
def activation(X):
    return wb.compute(X.shape, lambda i: leaky_relu(X[i]))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peer-script", type=Path, help="prints TVM's source_ms and cubin_ms as JSON")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has TVM")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    parser.add_argument("--cpu", action="store_true", help="count CPU time, and not the wall clock's")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()

    clock, rounds = time.process_time if options.cpu else time.perf_counter, []
    for _ in range(options.rounds):
        table = pd.DataFrame({name: measure_ours(name, clock) for name in KERNELS}).T
        if options.peer_script:
            table = table.join(measure_peer(options.peer_python, options.peer_script, clock))
        rounds.append(table)
    table = pd.concat(rounds).groupby(level=0, sort=False).min()
    if options.peer_script:
        table["text_speedup"] = table.tvm_text_ms / table.text_ms
        table["cubin_speedup"] = table.tvm_cubin_ms / table.cubin_ms
    imports = pd.Series({label: import_ms(statement, clock) for label, statement in IMPORTS.items()})

    print("From a schedule to CUDA text, and to a cubin for sm_90, measured on this CPU")
    print(table.round(2).to_string())
    if options.peer_script:
        print("Most of TVM's time to a cubin goes to the headers that its text includes. Ours includes none.")
    print("\nImports in a new process, measured in ms")
    print(imports.round(1).to_string())
    x = wb.spec((1024,))
    checks = edit_check_us(wb.kernels.saxpy, 2.0, x, x), edit_check_us(activation, x)
    print(
        "\nLooking for edits takes {:.2f} us in saxpy, and {:.2f} us with a helper and a global".format(
            *checks
        )
    )
    if options.json:
        options.json.write_text(json.dumps({"kernels": table.T.to_dict(), "imports_ms": imports.to_dict()}))


if __name__ == "__main__":
    main()
