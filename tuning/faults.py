"""How many planted faults `check` catches on its own test inputs, and whether it raises false alarms.

    python -m tuning.faults [--seed 0] [--random-programs 200]

It plants each kind of fault once in each kernel of the gallery and of tests/auto. A fault that is not caught
counts as missed if any of 60 unrelated inputs shows it, and else as having no effect. Then it checks right
kernels: those, and random programs under their default schedules. Run it in a clone.
"""

import argparse
from collections import Counter
from random import Random

import numpy as np

import workbench as wb
from tests.auto.programs import UNSEEN
from tests.support.faults import FAULTS, changes_a_result, is_caught, planted
from tests.support.random_programs import random_program
from workbench.kernels import HAND_SCHEDULED


def spec_like(value):
    return wb.spec(value.shape, value.dtype) if isinstance(value, np.ndarray) else value


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--random-programs", type=int, default=200)
    options = parser.parse_args()
    random, tally = Random(options.seed), Counter()

    subjects = [(entry.program, entry.arguments()) for entry in HAND_SCHEDULED.values()]
    subjects += [(program, args) for program, args, _ in UNSEEN.values()]
    for program, args in subjects:
        kernel = program.kernel(*args, target="sim")
        for fault in FAULTS:
            if faulty := planted(kernel, fault, random):
                if is_caught(faulty, args):
                    tally["caught"] += 1
                elif changes_a_result(faulty, args):
                    tally["missed"] += 1
                    print(f"Missed in {program.name}: {fault}", flush=True)
                else:
                    tally["without effect"] += 1
    samples = [random_program(random) for _ in range(options.random_programs)]
    for program, args in subjects + [
        (each.program, [spec_like(array) for array in each.arrays]) for each in samples
    ]:
        tally["right kernels"] += 1
        try:
            program.kernel(*args, target="sim").check(*args)
        except wb.KernelError as error:
            tally["false alarms"] += 1
            print(f"False alarm: {program.graph(*args)}\n{error}", flush=True)
    share = tally["caught"] / (tally["caught"] + tally["missed"])
    print(f"{share:.1%} of the faults that change a result were caught: {dict(tally)}")


if __name__ == "__main__":
    main()
