"""Time every point of the gallery's derived spaces on a GPU, or a random sample of the large spaces.

    python -m tuning.record_spaces --kernel softmax --size large

It writes one CSV in the card's folder, with a row for each schedule: its time, registers and steps, and then
its knobs. `wb.replay` takes the times and knobs of one kernel and size.
"""

import argparse
import json
import multiprocessing
import random
from pathlib import Path

import pandas as pd

import workbench as wb
from tuning import cases
from tuning.provenance import card_label, now, provenance
from tuning.records import DATA, describe_card
from tuning.step_table import StepTable
from workbench.auto import derive
from workbench.kernels import GALLERY
from workbench.runtime import expect, resolve_target, time_call
from workbench.search.space.knobs import configure


def points(job):
    """The default configuration, then up to `most` others in a random order."""
    name, size, target, most = job
    plain = GALLERY[name].program.schedule(*GALLERY[name].arguments(size))
    space, rng = derive(plain.graph, target), random.Random(0)
    found = {tuple(configure(space, plain).config.items()): None}
    misses = 0
    while len(found) < most and misses < 60:
        config = {}
        try:
            space(
                plain,
                lambda knob, choices, default=None, config=config: config.setdefault(
                    knob, rng.choice(choices)
                ),
            )
        except wb.Error:
            misses += 1
            continue
        misses = misses + 1 if tuple(config.items()) in found else 0
        found[tuple(config.items())] = None
    return [(name, size, target, dict(config)) for config in found]


def build(job):
    name, size, target, config = job
    plain = GALLERY[name].program.schedule(*GALLERY[name].arguments(size))
    try:
        kernel = configure(derive(plain.graph, target), plain, config).returned.build(target)
        return job, kernel, kernel.compile().registers
    except wb.Error:
        return job, None, None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases.add_filters(parser)
    parser.add_argument("--most", type=int, default=150, help="schedules for each kernel and size")
    parser.add_argument("--out", type=Path, default=DATA)
    parser.add_argument("--label", default="spaces")
    options = parser.parse_args()
    target, rows, current = resolve_target("cuda"), [], None
    path = options.out / card_label() / f"{options.label}.csv"
    describe_card(path.parent, target)
    path.with_suffix(".json").write_text(json.dumps({"date": now(), **provenance()}, indent=1) + "\n")
    steps = StepTable.emptied(path)

    with multiprocessing.get_context("spawn").Pool(max(multiprocessing.cpu_count() - 2, 1)) as pool:
        spaces = pool.map(
            points, [(*pair, target, options.most) for pair in cases.chosen(options)], chunksize=1
        )
        for (name, size, _, config), kernel, registers in pool.imap(
            build, [job for jobs in spaces for job in jobs]
        ):
            if kernel is None:
                continue
            if (name, size) != current:
                pd.DataFrame(rows).convert_dtypes().to_csv(path, index=False)
                current, args = (name, size), cases.device_arguments(name, size)
                expected, best = expect(kernel.graph, args, sample=256), float("inf")
            launch = kernel.prepare(*args)
            for result in launch.results:
                result.fill(-1)  # the pool hands out the memory that holds the last schedule's results
            time_ms = time_call(launch, bound_ms=1.5 * best, budget_ms=10).time_ms
            comparison = expected.compare(launch.results)
            if comparison.ok:
                best = min(best, time_ms)
                rows.append(
                    {
                        "kernel": name,
                        "size": size,
                        "time_ms": round(time_ms, 5),
                        "registers": registers,
                        "steps": steps.add(kernel.schedule.to_json()),
                        **config,
                    }
                )
            else:
                print(name, size, config, comparison.message, flush=True)
    pd.DataFrame(rows).convert_dtypes().to_csv(path, index=False)
    print(f"{len(rows)} schedules are in {path}")


if __name__ == "__main__":
    main()
