"""Predictions for the gallery's scans, scatters, ragged loops, attention and long rows, by default schedules.

    python -m tuning.benchmarks.irregular [--kernel NAME] [--size NAME] [--target sim:a100]

Nothing here is measured. Spills are NVRTC's count if it is installed, and else an estimate. "of copy" is the
predicted time of a copy of the least bytes that the program must move, over the kernel's predicted time.
"""

import argparse

import workbench as wb
from tuning import cases
from workbench.kernels import GALLERY

HEADER = (
    "program",
    "size",
    "launches",
    "MB moved",
    "least MB",
    "spills",
    "conflicts",
    "predicted µs",
    "of copy",
)
COMPUTE_BOUND = ("mandelbrot", "causal_attention")


@wb.program
def copy(X):
    return wb.compute(X.shape, lambda i: X[i])


def predicted(name, size, target):
    """The default kernel's profile, the least bytes that it must move, and its share of a copy's rate."""
    entry = GALLERY[name]
    args = entry.arguments(size)
    profile = entry.program.kernel(*args, target=target).profile(*args, out=entry.out(args))
    least = cases.least_bytes(name, args)
    copy_ms = copy.kernel(wb.spec(max(least // 32, 1) * 4), target=target).predict().predicted_ms
    return profile, least, copy_ms / profile.predicted_ms


def cells(name, size, target):
    profile, least, share = predicted(name, size, target)
    return (
        name,
        size,
        str(len(profile.launches)),
        *(f"{count / 1e6:,.{2 if count < 10**7 else 0}f}" for count in (profile.bytes, least)),
        f"{profile.spill_bytes:,}",
        f"{profile.bank_conflicts:,}",
        f"{1000 * profile.predicted_ms:,.1f}",
        "" if name in COMPUTE_BOUND else f"{share:.0%}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    cases.add_filters(parser)
    parser.add_argument(
        "--target", default="sim:h100", choices=[f"sim:{name}" for name in wb.targets.SIMULATED]
    )
    parser.set_defaults(irregular=True)
    options = parser.parse_args()
    pairs = [pair for pair in cases.chosen(options) if pair[1] != "medium" or options.size]
    for row in HEADER, ["---"] * len(HEADER):
        print(f"| {' | '.join(row)} |")
    for name, size in sorted(pairs, key=lambda pair: list(GALLERY).index(pair[0])):
        print(f"| {' | '.join(cells(name, size, options.target))} |", flush=True)


if __name__ == "__main__":
    main()
