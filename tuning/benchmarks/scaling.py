"""How the time from a program to CUDA text grows with its stages, its schedule's steps and its depth.

    python -m tuning.benchmarks.scaling

Each row is measured at a usual size, and at ten and a hundred times that, so linear growth is a ratio of 10.
Times are the least of a few runs, in ms of CPU time, with empty caches. Tracing is left out.
"""

import time

import pandas as pd

import workbench as wb
from tuning.benchmarks.latency import empty_the_caches

RUNS = 3
SPEC = wb.spec((4096,), "float32")


def chain_of_tensors(count):
    def chain(X):
        for stage in range(count):
            X = wb.compute(X.shape, lambda i, X=X: wb.tanh(X[i]) + 1, name=f"T{stage}")
        return X

    return chain


def on_threads(s, tensor):
    s = s.split(f"{tensor}.i", 128, into=("block", "thread"))
    return s.bind(f"{tensor}.block", "blockIdx.x").bind(f"{tensor}.thread", "threadIdx.x")


def separate_launches(count):
    def schedule(s):
        for stage in range(count):
            s = on_threads(s, f"T{stage}")
        return s

    return chain_of_tensors(count), schedule


def inlined_stages(count):
    def schedule(s):
        for stage in range(count - 1):
            s = s.inline(f"T{stage}")
        return on_threads(s, f"T{count - 1}")

    return chain_of_tensors(count), schedule


def stages_at_one_loop(count):
    def schedule(s):
        s = on_threads(s, f"T{count - 1}")
        for stage in range(count - 1):
            s = s.compute_at(f"T{stage}", f"T{count - 1}.thread")
        return s

    return chain_of_tensors(count), schedule


def schedule_steps(count):
    def schedule(s):
        for step in range(count // 2):
            s = s.split("i", 2 ** (1 + step % 5), into=("i", "inner")).fuse("i", "inner", into="i")
        return on_threads(s, "T0")

    return chain_of_tensors(1), schedule


def operations_in_a_chain(count):
    def chain(X):
        def element(i):
            value = X[i]
            for step in range(count // 2):
                value = value * X[i] + step
            return value

        return wb.compute(X.shape, element, name="Y")

    return chain, lambda s: on_threads(s, "Y")


CASES = {
    separate_launches: 3,
    inlined_stages: 3,
    stages_at_one_loop: 3,
    schedule_steps: 20,
    operations_in_a_chain: 50,
}


def lowering_ms(case, count):
    function, schedule = case(count)
    program = wb.program(function)
    empty_the_caches()
    program.graph(SPEC)
    start = time.process_time()
    assert schedule(program.schedule(SPEC)).build("sim").source
    return 1e3 * (time.process_time() - start)


def main():
    rows = {}
    for case, usual in CASES.items():
        small, medium, large = (min(lowering_ms(case, usual * k) for _ in range(RUNS)) for k in (1, 10, 100))
        times = {"usual": usual, "ms": small, "ms at 10x": medium, "ms at 100x": large}
        rows[case.__name__.replace("_", " ")] = times | {
            "10x / 1x": medium / small,
            "100x / 10x": large / medium,
        }
    print("From a traced program to CUDA text, measured on this CPU")
    print(pd.DataFrame.from_dict(rows, orient="index").round(1).to_string())


if __name__ == "__main__":
    main()
