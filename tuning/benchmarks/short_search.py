"""How close a short search on the simulator comes to the best known schedule, and how long it takes.

    python -m tuning.benchmarks.short_search [PROGRAM ...] [--seeds 1 2 3] [--trials 24] [--most 600]

The best known is the least predicted time among `--most` configurations: the whole space if it is no larger,
and else a long search. With `--most 0` only the public interface is used, so this file also times another
version of workbench that comes first on PYTHONPATH. Times are CPU seconds, the worker's included.
"""

import argparse
import statistics
import time

import numpy as np
import psutil

import workbench as wb
from tests.auto.programs import gated_layer
from workbench.kernels import matmul


@wb.program
def city_blocks(P, Q):
    k = wb.axis(P.shape[1], "k")
    return wb.compute((len(P), len(Q)), lambda i, j: wb.sum(wb.abs(P[i, k] - Q[j, k]), k))


@wb.program
def two_layers(X, V, W):
    k, h = wb.axis(len(V), "k"), wb.axis(len(W), "h")
    H = wb.compute((len(X), len(W)), lambda i, j: wb.tanh(wb.sum(X[i, k] * V[k, j], k)), name="H")
    return wb.compute((len(X), W.shape[1]), lambda i, j: wb.sum(H[i, h] * W[h, j], h), name="Y")


@wb.program
def centred_columns(X):
    k = wb.axis(len(X), "k")
    mean = wb.compute(X.shape[1:], lambda j: wb.sum(X[k, j], k) / len(X), name="M")
    return wb.compute(X.shape, lambda i, j: X[i, j] - mean[j], name="Y")


@wb.program
def depthwise(X, W):
    (channels, rows, columns), r, s = X.shape, wb.axis(5, "r"), wb.axis(5, "s")
    shape = (channels, rows - 4, columns - 4)
    return wb.compute(shape, lambda c, y, x: wb.sum(X[c, y + r, x + s] * W[c, r, s], r, s))


CASES = {
    "matmul": (matmul, "float32", [(1024, 1024)] * 2),
    "half_matmul": (matmul, "float16", [(1024, 1024)] * 2),
    "gated_layer": (gated_layer, "float16", [(512, 1024), (1024, 2816), (1024, 2816)]),
    "city_blocks": (city_blocks, "float32", [(1536, 256), (1280, 256)]),
    "two_layers": (two_layers, "float32", [(2048, 512), (512, 1024), (1024, 256)]),
    "centred_columns": (centred_columns, "float32", [(16384, 768)]),
    "depthwise": (depthwise, "float32", [(96, 132, 132), (96, 5, 5)]),
}


def best_known(program, args, most):
    """The least predicted time, and whether the whole space was seen. It runs no trial."""
    from workbench.auto import derive
    from workbench.search.measure.evaluator import Evaluator
    from workbench.search.measure.executors import LocalExecutor
    from workbench.search.space.search_space import KnobSearchSpace
    from workbench.search.stopping.search_limits import SearchLimits
    from workbench.search.strategy.candidate_pool import CandidatePool
    from workbench.search.strategy.model_search import BATCH, ModelSearch
    from workbench.search.tunables.program import TunableProgram

    evaluator, plain = (
        Evaluator(TunableProgram(program, args, {}, None), LocalExecutor("sim"), SearchLimits()),
        program.schedule(*args),
    )
    search_space = KnobSearchSpace(derive(plain.graph, evaluator.problem.target), plain)
    pool = CandidatePool(search_space, evaluator.prepare, evaluator.predict, evaluator.predicted_by_tensor)

    def known():
        return [(pool.waiting[digest].point.labels, ms) for digest, ms in pool.predictions.items()]

    model_search = ModelSearch(pool, np.random.default_rng(0), known, lambda: False)
    while pool.can_grow and (left := most - len(pool.predictions)) > 0:
        model_search.survey(len(pool.waiting) + left)
        model_search.discover(BATCH)
    return min(pool.predictions.values()), search_space.exhausted


def cpu_seconds():
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"of {', '.join(CASES)} (all)")
    parser.add_argument("--seeds", type=int, nargs="*", default=range(300, 304))
    parser.add_argument("--trials", type=int, default=24)
    parser.add_argument("--most", type=int, default=600, help="predictions for the best known time")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CASES):
        parser.error(f"there is no program {', '.join(sorted(unknown))}")

    small = wb.spec((64, 64))
    wb.tune(
        matmul, small, small, trials=14, target="sim", progress=False
    )  # load the libraries and the worker
    for name in options.names or CASES:
        program, dtype, shapes = CASES[name]
        args, bests, seconds = [wb.spec(shape, dtype) for shape in shapes], [], []
        for seed in options.seeds:
            start = cpu_seconds()
            result = wb.tune(program, *args, trials=options.trials, seed=seed, target="sim", progress=False)
            bests.append(result.time_ms)
            seconds.append(cpu_seconds() - start)
        line = f"{name}:"
        if bests:
            line += (
                f" {' '.join(f'{1e3 * ms:.2f}' for ms in bests)} us in {statistics.median(seconds):.1f} s;"
            )
        if options.most:
            best, is_whole = best_known(program, args, options.most)
            best = min([best, *bests])
            line += f" best {'of the whole space' if is_whole else 'known'} {1e3 * best:.2f} us"
            line += f", worst seed +{max(bests) / best - 1:.1%}" if bests else ""
        print(line, flush=True)


if __name__ == "__main__":
    main()
