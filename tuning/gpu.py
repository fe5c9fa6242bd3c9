"""Run the GPU tests, then time the gallery beside the card's copy rate, CuPy, PyTorch and NVIDIA's libraries.

    python -m tuning.gpu                              # all that ten minutes allow, large sizes first
    python -m tuning.gpu --irregular                  # scans, scatters, ragged loops and attention
    python -m tuning.gpu --kernel softmax --no-tests  # the fast mode

Each result is saved when it is known. Kernels are timed in a child process, which starts again after one
that failed, since an illegal address spoils a process's CUDA context for good.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
import traceback
from pathlib import Path

from tuning import cases, measurements, peers, report
from tuning.provenance import card_label, provenance
from tuning.recordings import VERSION
from tuning.step_table import StepTable
from workbench.kernels import HAND_SCHEDULED

HOST = ("host time", "")
TRIALS = 24


def save(path, change):
    results = json.loads(path.read_text())
    change(results)
    draft = path.with_suffix(".part")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def run_tests(path, seconds):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-m",
        "gpu",
        "--tb=short",
        "--continue-on-collection-errors",
    ]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=seconds, check=False).stdout
    except subprocess.TimeoutExpired:
        output = f"stopped after {seconds:.0f} s"
    print(output[-6000:], flush=True)
    save(path, lambda results: results.update(tests=output.strip().splitlines()[-1]))


def trials_for(name, trials):
    """Irregular programs are tuned only on request: the reference of a whole scan or scatter is slow."""
    return TRIALS * (name in HAND_SCHEDULED) if trials is None else trials


def measure_all(path, pending, trials):
    for name, size in pending:
        began = time.monotonic()
        try:
            found = (
                measurements.host_time()
                if (name, size) == HOST
                else measurements.gallery_case(name, size, trials_for(name, trials), StepTable(path))
            )
        except Exception:
            traceback.print_exc()
            return
        row = {"kernel": name, "size": size, **found}
        save(path, lambda results, row=row: results["rows"].append(row))
        print(f"{name} {size}: {time.monotonic() - began:.1f} s", flush=True)


def measure_in_children(path, pending, trials, deadline):
    while pending and time.monotonic() < deadline:
        child = multiprocessing.get_context("spawn").Process(target=measure_all, args=(path, pending, trials))
        child.start()
        saved = -1
        while child.is_alive() and time.monotonic() < deadline and saved != path.stat().st_size:
            saved = path.stat().st_size
            child.join(min(90, deadline - time.monotonic()))  # no new result in that time means a hang
        child.kill()
        done = {(row["kernel"], row["size"]) for row in json.loads(path.read_text())["rows"]}
        failed, *pending = [pair for pair in pending if pair not in done] or [None]
        if failed:
            row = {"kernel": failed[0], "size": failed[1], "error": "it failed, or time ran out"}
            save(path, lambda results, row=row: results["rows"].append(row))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    cases.add_filters(parser)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument(
        "--trials",
        type=int,
        help=f"for each case, and twice that for a contraction ({TRIALS}; 0 if irregular)",
    )
    parser.add_argument("--seconds", type=float, default=570, help="stop after this long")
    parser.add_argument("--out", type=Path, default=Path("data"))
    options = parser.parse_args()
    deadline, pending = time.monotonic() + options.seconds, cases.chosen(options)

    # A run of part of the gallery must not replace the figures for all of it.
    part = "-".join([*["irregular"] * options.irregular, *(options.kernel or ()), *(options.size or ())])
    part = part.replace(" ", "_")
    path = options.out / f"{card_label()}-{part or 'gallery'}.json"
    options.out.mkdir(parents=True, exist_ok=True)
    about = {"version": VERSION, **provenance(), "torch": measurements.torch_version()}
    path.write_text(
        json.dumps({**about, "trials": TRIALS if options.trials is None else options.trials, "rows": []})
    )
    StepTable.emptied(path)

    # torch.compile takes seconds for each shape, so that is done in parallel, before anything is timed.
    fused = [pair for pair in pending if pair[0] in peers.FUSED]
    with multiprocessing.get_context("spawn").Pool(
        max(min(multiprocessing.cpu_count() // 2, len(fused)), 1)
    ) as pool:
        warming = pool.starmap_async(measurements.warm_torch_compile, fused, chunksize=1)
        if not options.no_tests:
            run_tests(path, options.seconds / 3)
        warming.wait(options.seconds / 6)
    measure_in_children(path, [HOST, *pending], options.trials, deadline)
    print(report.text(json.loads(path.read_text())))


if __name__ == "__main__":
    main()
