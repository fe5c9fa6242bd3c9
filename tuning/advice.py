"""Follow the advice on many programs, schedules, sizes and targets, and check that it is true.

    python -m tuning.advice [--cases 500] [--first 0] [--course] [--show]

It prints each failure, and then how often each kind of advice was given. `--first N --cases 1` repeats one
case. `--course` takes random settings of the lessons' widgets instead.
Run it in a clone: the property and the cases are in tests/support/advice.py.
"""

import argparse
import sys
import time
import traceback
from collections import Counter
from contextlib import chdir, redirect_stdout
from functools import cache
from io import StringIO
from itertools import dropwhile
from random import Random
from tempfile import TemporaryDirectory
from unittest.mock import Mock, patch

import numpy as np

import workbench as wb
from tests.course.lessons import CUDA_LESSONS, LESSONS, cells
from tests.support.advice import TARGETS, Case, check_advice, random_case


@cache
def widgets():
    """Each lesson's calls of wb.explore that have a space of their own."""
    explore = Mock()
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(StringIO()),
        patch.object(wb, "explore", explore),
    ):
        for lesson in (lesson for lesson in LESSONS if lesson not in CUDA_LESSONS):
            sources, namespace = [cell.source for cell in reversed(cells(lesson))], {}
            for source in reversed(list(dropwhile(lambda text: "wb.explore(" not in text, sources))):
                exec(source, namespace)
    return [call for call in explore.call_args_list if callable(call.kwargs.get("space"))]


def course_case(seed):
    random, call, chosen = Random(seed), widgets()[seed % len(widgets())], {}

    def knob(name, choices, *_, **__):
        return chosen.setdefault(name, random.choice(list(choices)))

    program, *args = call.args
    made = call.kwargs["space"](program.schedule(*args), knob)
    case = Case(f"{program.name}, {chosen}", tuple(args), made, random.choice(TARGETS))
    if isinstance(made, wb.Kernel):
        case.schedule, case.options = (
            made.schedule,
            {"passes": made.variants.passes, "index_bits": made.index_bits},
        )
    return case


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print every verdict and its advice")
    parser.add_argument("--course", action="store_true", help="use the widgets of the lessons")
    options = parser.parse_args()
    kinds, verdict_ms, advice_ms = Counter(), [], []
    for seed in range(options.first, options.first + options.cases):
        try:
            case = course_case(seed) if options.course else random_case(seed)
            profile = case.predict()
        except wb.Error:
            continue
        try:
            for spent, name in ((verdict_ms, "verdict"), (advice_ms, "advice")):
                start = time.process_time()
                getattr(profile, name)
                spent.append(1e3 * (time.process_time() - start))
            kind = check_advice(case, profile)
        except Exception:
            kind = "failed"
            print(f"\nCase {seed} failed: {case.label}\n{traceback.format_exc(limit=-3)}", flush=True)
        kinds[kind] += 1
        if options.show and kind != "failed":
            print(f"\n{seed}: {case.label}\n{profile.verdict}\n{profile.advice}", flush=True)
    print(f"\n{kinds.total()} kernels:", ", ".join(f"{count} {kind}" for kind, count in kinds.most_common()))
    for name, spent in (("verdict", verdict_ms), ("advice", advice_ms)):
        median, high, most = np.percentile(spent, [50, 90, 100])
        print(
            f"CPU time of the {name}: median {median:.0f} ms, 90% under {high:.0f} ms, at most {most:.0f} ms"
        )
    return int(kinds["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
