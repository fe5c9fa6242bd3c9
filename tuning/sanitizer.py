"""The simulator's faults beside compute-sanitizer's: the part `sanitizer` of `python -m tuning.gpu`.

It runs each classic mistake of tests/support, and its correction, under the tool for that kind of fault.
Kinds that no tool looks for, such as a kernel that never finishes, are left out.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import cpu_count

import workbench as wb
from tests.support.classic_mistakes import MISTAKES
from workbench.runtime import load_cupy

COMMAND = "compute-sanitizer"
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


def sanitized(name, corrected):
    command = [COMMAND, "--tool", TOOLS[MISTAKES[name].kind], "--error-exitcode", str(FOUND)]
    command += [sys.executable, "-m", "tuning.sanitizer", name, *["corrected"] * corrected]
    try:
        status = subprocess.run(command, capture_output=True, timeout=SECONDS).returncode
    except subprocess.TimeoutExpired:
        return "hangs"
    return {0: "clean", FOUND: "error"}.get(status, "launch failed")


def cases(small):
    """One for each kind of fault. A rehearsal takes only its first mistake."""
    names = {kind: [name for name, each in MISTAKES.items() if each.kind == kind] for kind in TOOLS}
    return {
        kind: partial(compare, kind, names[kind][: 1 if small else None]) for kind in TOOLS if names[kind]
    }


def compare(kind, names):
    runs = [(name, corrected) for name in names for corrected in (False, True)]
    with ThreadPoolExecutor(cpu_count()) as pool:
        verdicts = list(pool.map(sanitized, *zip(*runs)))
    if "clean" not in verdicts:
        raise RuntimeError(f"not even a correction ran clean under {COMMAND}, so it may not support this GPU")
    return {
        "tool": TOOLS[kind],
        "runs": [
            {"mistake": name, "corrected": fixed, "simulator": simulated(name, fixed), "sanitizer": verdict}
            for (name, fixed), verdict in zip(runs, verdicts)
        ],
    }


if __name__ == "__main__":
    launch(sys.argv[1], corrected=len(sys.argv) > 2)
