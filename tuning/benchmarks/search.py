"""How many measurements the default sampler needs, beside Optuna's TPE and random search.

    python tuning/benchmarks/search.py FOLDER [--seeds 10] [--peers FILE]
    python -m tuning.benchmarks.search --own data/CARD/spaces.csv [--target sim:h100]
    python tuning/benchmarks/search.py --overhead

FOLDER holds recorded spaces as CSV or JSON files for `wb.replay`. The figure is the share of the optimum:
the best time in the table over the best time found, after a number of distinct measurements. No sampler pays
for an illegal or repeated point.
"""

import argparse
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import optuna
import pandas as pd

import workbench as wb
from workbench.cuda import compile_source
from workbench.search.replaying import ReplayTable
from workbench.search.storage.tables import read_table

BUDGETS = (20, 25, 35, 50, 100)
SAMPLERS = {
    "workbench": lambda seed: None,
    "TPE": lambda seed: optuna.samplers.TPESampler(seed=seed),
    "random": lambda seed: optuna.samplers.RandomSampler(seed=seed),
}


def shares(path, samplers, seeds, trials):
    recording = ReplayTable(read_table(path))
    optimum = min(row.time_ms for row in recording.rows if row.time_ms)
    for name in samplers:
        for seed in seeds:
            start = time.process_time()
            result = wb.replay(recording, trials, seed, sampler=SAMPLERS[name](seed), progress=False)
            own_ms = (time.process_time() - start) * 1000 / len(result.trials)
            best = np.minimum.accumulate([trial.cost for trial in result.trials])
            reached = {str(budget): optimum / best[:budget][-1] for budget in BUDGETS if budget <= trials}
            yield {
                "space": path.name.split(".")[0],
                "sampler": name,
                "seed": seed,
                **reached,
                "ms a trial": own_ms,
            }


def compare(folder, seeds, trials, peers):
    paths = sorted(path for kind in ("csv", "csv.gz", "json", "json.gz") for path in folder.glob(f"*.{kind}"))
    if not paths:
        raise SystemExit(f"{folder} holds no CSV or JSON file")

    def run(*samplers):
        return pd.DataFrame([row for path in paths for row in shares(path, samplers, seeds, trials)])

    theirs = pd.read_csv(peers) if peers and peers.exists() else run("TPE", "random")
    if peers:
        theirs.to_csv(peers, index=False)
    runs = pd.concat([run("workbench"), theirs]).drop(columns="seed")
    print(f"Mean share of the optimum after so many measurements, over {len(seeds)} seeds\n")
    print(runs.groupby(["space", "sampler"], sort=True).mean().round(3).to_string(), end="\n\n")
    print(runs.drop(columns="space").groupby("sampler", sort=False).mean().round(3).to_string())


def own_kernels(path, target, seeds):
    """Our gallery's recorded spaces, with the cost model's predictions for the sampler to start from."""
    from tuning import recordings
    from workbench.kernels import GALLERY

    rows, measured = [], recordings.read(path)
    for (name, size), recorded in pd.read_csv(path, dtype=str, na_filter=False).groupby(
        ["kernel", "size"], sort=False
    ):
        with tempfile.NamedTemporaryFile(suffix=".csv") as file:
            recorded.drop(columns=["kernel", "size", "registers", "steps"]).to_csv(file.name, index=False)
            table = read_table(file.name)
        table = replace(table, knobs=list(dict.fromkeys(knob for row in table.rows for knob in row.labels)))
        args, known = GALLERY[name].arguments(size), []
        for row, kernel in zip(table.rows, measured.loc[recorded.index].itertuples(), strict=True):
            if pd.notna(kernel.schedule):
                with suppress(wb.Error):
                    profile = recordings.schedule_of(kernel).build(target).predict(*args)
                    known.append(replace(row, predicted_ms=profile.predicted_ms))
        if not known:
            continue
        recording, optimum = ReplayTable(replace(table, rows=known)), min(row.time_ms for row in known)
        # As in `wb.tune`, the first measurement goes to the default schedule, which is the first row.
        runs = [wb.replay(recording, 19, seed, progress=False).trials for seed in seeds]
        times = [[table.rows[0].time_ms, *(trial.cost for trial in trials)] for trials in runs]
        excess = [[min(run[:n]) / optimum - 1 for n in (1, 5, 20)] for run in times]
        after = dict(zip(("default", "after 5", "after 20"), 100 * np.mean(excess, axis=0)))
        worst = 100 * np.max(excess, axis=0)[-1]
        rows.append({"kernel": name, "size": size, "points": len(known), **after, "worst seed": worst})
    print(f"Percent over the best recorded time, as a mean over {len(seeds)} seeds\n")
    print(pd.DataFrame(rows).round(1).to_string(index=False))


def sampler_overhead(trials):
    """The search's own CPU time on nine knobs of ten choices, where a trial costs nothing."""
    from concurrent.futures import Future

    from workbench.kernels import matmul
    from workbench.search.loop import Options, Search
    from workbench.search.space.search_space import KnobSearchSpace
    from workbench.search.storage.studies import TrialStore
    from workbench.search.strategy.candidate_pool import CandidatePool
    from workbench.search.trials import Candidate, Outcome

    def space(s, knob):
        for number in range(9):
            knob(f"knob{number}", range(10))
        return s

    def submit(candidate, best_ms):
        future = Future()
        future.set_result(Outcome(time_ms=1.0 + sum((x - 3) ** 2 for x in candidate.point.labels.values())))
        return future

    plain = matmul.schedule(wb.spec((8, 8)), wb.spec((8, 8)))
    pool = CandidatePool(KnobSearchSpace(space, plain), lambda point: Candidate(point, str(point.labels)))
    search = Search(pool, TrialStore("overhead"), Options(trials, seed=0), submit)
    start = time.process_time()
    search.run()
    best = min(trial.cost for trial in search.trials)
    own_ms = (time.process_time() - start) * 1000 / trials
    print(f"10^9 points, {trials} trials: {own_ms:.0f} ms a trial; best {best:g}, optimum 1")


def against_nvrtc(trials=50):
    """A search on the simulator, beside compiling the same candidates."""
    from workbench.auto import derive
    from workbench.kernels import matmul
    from workbench.search.space.knobs import configure

    a = wb.spec((4096, 4096), "float32")
    wb.tune(matmul, wb.spec((8, 8)), wb.spec((8, 8)), trials=1, target="sim", progress=False)  # load it all
    start = time.perf_counter()
    result = wb.tune(matmul, a, a, trials=trials, seed=0, target="sim", progress=False)
    tuning_s = time.perf_counter() - start
    plain, target = matmul.schedule(a, a), result.best.target
    space = derive(plain.graph, target)
    sources = [configure(space, plain, trial.config).returned.build(target).source for trial in result.trials]
    start = time.perf_counter()
    for source in sources:
        compile_source(f"// {start}: not in any cache\n{source}", target.arch)
    compiling_s = time.perf_counter() - start
    print(
        f"4096^3 matmul, {len(sources)} trials on the simulator: {tuning_s:.1f} s; NVRTC: {compiling_s:.1f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--peers", type=Path, help="a file that keeps the peers' runs for the next time")
    parser.add_argument("--own", type=Path, help="a file that tuning/record_spaces.py wrote")
    parser.add_argument("--target", default="sim:h100", help="the model of the card that it was recorded on")
    parser.add_argument("--overhead", action="store_true", help="time the search itself")
    options = parser.parse_args()
    if not (options.folder or options.own or options.overhead):
        parser.error("give a folder of recorded spaces, --own or --overhead")
    if options.folder:
        compare(options.folder, range(options.seeds), options.trials, options.peers)
    if options.own:
        own_kernels(options.own, options.target, range(options.seeds))
    if options.overhead:
        sampler_overhead(100)
        sampler_overhead(1000)
        against_nvrtc()


if __name__ == "__main__":
    main()
