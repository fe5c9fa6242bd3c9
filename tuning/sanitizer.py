"""Set the simulator's faults beside compute-sanitizer's, on a GPU.

    python -m tuning.sanitizer FOLDER [--sanitizer PATH]

It runs each classic mistake of tests/support, and its correction, under the tool for that kind of fault. It
writes FOLDER/sanitizer-CARD.csv. Kinds that no tool looks for, such as a kernel that never finishes, are left
out. Run it in a clone.
"""

import argparse
import csv
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import workbench as wb
from tests.support.classic_mistakes import MISTAKES
from tuning.provenance import card_label, provenance
from workbench.runtime import load_cupy

TOOLS = {
    **dict.fromkeys(["out of bounds", "misaligned", "assertion"], "memcheck"),
    **dict.fromkeys(["race", "copy in flight"], "racecheck"),
    **dict.fromkeys(["divergent barrier", "divergent warp"], "synccheck"),
    "uninitialized": "initcheck",
}
FOUND = 86  # compute-sanitizer's exit status if it reports an error
SECONDS = 60


def launch(name, corrected):
    """What runs under compute-sanitizer. Without CuPy's pool, each array is an allocation of its own size."""
    load_cupy().cuda.set_allocator(None)
    MISTAKES[name].build(corrected, "cuda")(*MISTAKES[name].arguments())


def simulated(name, corrected):
    try:
        MISTAKES[name].build(corrected, "sim").check(*MISTAKES[name].arguments())
    except wb.sim.Fault as fault:
        return fault.kind
    return "clean"


def sanitized(sanitizer, name, corrected):
    command = [sanitizer, "--tool", TOOLS[MISTAKES[name].kind], "--error-exitcode", str(FOUND)]
    command += [sys.executable, "-m", "tuning.sanitizer", ".", "--launch", name, *["--corrected"] * corrected]
    try:
        status = subprocess.run(command, capture_output=True, timeout=SECONDS).returncode
    except subprocess.TimeoutExpired:
        return "hangs"
    return {0: "clean", FOUND: "error"}.get(status, "launch failed")


def compare(folder, sanitizer):
    cases = [
        (name, fixed) for name, each in MISTAKES.items() if each.kind in TOOLS for fixed in (False, True)
    ]
    with ThreadPoolExecutor(8) as pool:
        verdicts = list(pool.map(lambda case: sanitized(sanitizer, *case), cases))
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"sanitizer-{card_label()}.csv"
    path.with_suffix(".json").write_text(json.dumps(provenance(), indent=2) + "\n")
    with path.open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["mistake", "corrected", "simulator", "tool", "compute-sanitizer"])
        for (name, corrected), verdict in zip(cases, verdicts):
            table.writerow([name, corrected, simulated(name, corrected), TOOLS[MISTAKES[name].kind], verdict])
    print(path.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sanitizer", default="compute-sanitizer", help="its command")
    parser.add_argument("--launch", help=argparse.SUPPRESS)
    parser.add_argument("--corrected", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.launch:
        launch(options.launch, options.corrected)
    else:
        compare(options.folder, options.sanitizer)


if __name__ == "__main__":
    main()
