"""Random NumPy functions: each one's default kernel must give what NumPy gives, on the simulator.

    python -m tuning.fuzz_arrays [--programs 20000] [--first 0]

It prints each failure as a script, cut down to the steps that it needs, and then the templates reached.
`--first N --programs 1` repeats one case. Run it in a clone: the generators are in tests/support.
"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

import workbench as wb
from tests.support.numpy_comparison import compare_with_numpy, templates_in
from tests.support.random_arrays import random_case
from tuning.fuzz import kind_of, until_stopped


def _kind(error):
    return kind_of(error) if isinstance(error, wb.Error) else (type(error), str(error).split(":")[0])


def shrunk(case, failure):
    """A smaller case that fails in the same way, until there is none."""
    for smaller in case.smaller():
        try:
            compare_with_numpy(smaller)
        except Exception as error:
            if _kind(error) == _kind(failure):
                return shrunk(smaller, error)
    return case, failure


class Tally:
    def __init__(self):
        self.verdicts, self.elements, self.templates, self.examples = Counter(), Counter(), Counter(), {}

    def run(self, seed):
        case = random_case(seed)
        try:
            outcome = compare_with_numpy(case)
        except Exception as error:
            self.verdicts["failed"] += 1
            case, failure = shrunk(case, error)
            depth = 0 if isinstance(failure, wb.Error | AssertionError) else -4
            print(f"\n# Case {seed} failed\n{case}")
            for line in "".join(traceback.format_exception(failure, limit=depth, chain=False)).splitlines():
                print(f"# {line}", flush=True)
            return
        self.verdicts[outcome.verdict] += 1
        self.elements.update(all=outcome.elements, bounded=outcome.bounded, unjudged=outcome.unjudged)
        for name in templates_in(outcome.notes) | ({"symbolic sizes"} if case.runs > 1 else set()):
            self.templates[name] += 1
            self.examples.setdefault(name, seed)

    def report(self):
        print(f"\n{self.verdicts.total():,} programs in {time.process_time():.0f} s of CPU time")
        verdicts = dict.fromkeys(("equal", "refused", *self.verdicts, "failed"))
        print(", ".join(f"{self.verdicts[name]:,} {name}" for name in verdicts))
        bounded, unjudged = (self.elements[n] / max(self.elements["all"], 1) for n in ("bounded", "unjudged"))
        print(f"Of {self.elements['all']:,} elements, {bounded:.2%} needed their error bounds")
        print(f"and {unjudged:.2%} a bound of over a tenth of the output's largest value")
        for name, times in self.templates.most_common():
            print(f"{times:7,}  {name} (case {self.examples[name]})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--programs", type=int, default=20_000)
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    options = parser.parse_args()

    tally = Tally()
    gc.set_threshold(100_000)  # the passes make many nodes, and few cycles
    with until_stopped():
        for seed in range(options.first, options.first + options.programs):
            tally.run(seed)
    tally.report()
    return bool(tally.verdicts["failed"])


if __name__ == "__main__":
    sys.exit(main())
