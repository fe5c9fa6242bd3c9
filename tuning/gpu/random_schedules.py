"""Random programs under random schedules, on the card. `python -m tuning.fuzz --gpu` repeats a failure."""

from functools import partial

FIRST, BATCHES, SEEDS = 7_000_000, 12, 48


def cases(small):
    batches, seeds = (2, 8) if small else (BATCHES, SEEDS)
    starts = range(FIRST, FIRST + batches * seeds, seeds)
    return {f"seeds from {start}": partial(run, range(start, start + seeds)) for start in starts}


def run(seeds):
    from tuning.fuzz import Tally

    tally = Tally()
    for seed in seeds:
        print(
            seed, end=" " if seed != seeds[-1] else "\n", flush=True
        )  # so that the log shows which one hung
        tally.run(seed, on_host=False, as_ptx=False, spoilt=None, on_gpu=True)
        if tally.failed:  # the context may be spoilt, so later ones would say nothing
            return {"right": tally.right, "error": f"seed {seed} failed"}
    return {"right": tally.right, "refused": tally.refusals.total(), "not counted": tally.too_long}
