"""PyTorch's samples of its own operators, through `wb.from_torch` on the simulator, against eager PyTorch.

    python -m tuning.op_db [PATTERN ...] [--samples N] [--simulated N] [--journal FILE] [--write]

Each entry of `op_db` runs in float32, int64 and a 16-bit float, and with gradients in float32. It is
"claimed" if every sample passes, "sampled" if those that ran did, "partial" if some are refused with an
error, "missing" if none passes, and a "fault" if any gives a wrong result or crashes. With a journal,
runs add up. Run it in a clone: it uses tests/support.
"""

import argparse
import csv
import gc
import json
import os
from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from pathlib import Path
from random import Random

from tests.support.op_samples import entries, modes, operators_used, outcome, samples

RECORD = Path(__file__).parents[1] / "data" / "op-db.csv"
STATUSES = ("claimed", "sampled", "partial", "missing", "fault")
VERDICTS = ("passed", "refused", "fault")
HOPELESS = 3  # refusals after which an entry with no passing sample is given up


def new_runs(name, done, limit, simulated):
    """Run an entry's samples that are not in `done`, in a seeded order, up to `limit` in each mode."""
    entry = entries()[name]
    for mode in modes(entry):
        known = [run for key, run in done.items() if key[0] == mode]
        if is_hopeless(done) or (known and len(known) >= min(known[0]["of"], limit)):
            continue
        numbered = list(enumerate(samples(entry, mode)))
        Random(name + mode).shuffle(numbered)
        for place, (number, sample) in enumerate(numbered[:limit]):
            if (mode, number) in done or is_hopeless(done):
                continue
            with operators_used() as used:
                verdict, reason = outcome(entry, mode, sample, place < simulated)
            yield {
                **{"entry": name, "mode": mode, "sample": number, "of": len(numbered), "verdict": verdict},
                "reason": reason.partition("\n")[0][:200],
                "simulated": place < simulated or mode == "gradient",
                "operators": sorted(used),
            }


def is_hopeless(done):
    counts = Counter(run["verdict"] for run in done.values())
    return counts["refused"] >= HOPELESS and not counts["passed"]


def summary(name, runs):
    """An entry's row of the record."""
    counts = Counter(run["verdict"] for run in runs)
    total, ran = sum({run["mode"]: run["of"] for run in runs}.values()), {run["mode"] for run in runs}
    if counts["fault"] or not counts["passed"]:
        status = "fault" if counts["fault"] else "missing"
    elif counts["refused"]:
        status = "partial"
    else:
        status = "claimed" if len(runs) == total and len(ran) == len(modes(entries()[name])) else "sampled"
    passed = [run for run in runs if run["verdict"] == "passed"]
    return {
        **{"entry": name, "status": status, "samples": total},
        **{verdict: counts[verdict] for verdict in VERDICTS[:2]},
        "simulated": sum(run["simulated"] for run in passed),
        "operators": " ".join(sorted({operator for run in passed for operator in run["operators"]})),
    }


def write_record(rows):
    with RECORD.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(sorted((row for row in rows if row["passed"]), key=lambda row: row["entry"]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="such as 'nn.functional.conv*'; all entries by default")
    parser.add_argument("--samples", type=int, default=10**9, help="at most this many in each mode")
    parser.add_argument("--simulated", type=int, default=10**9, help="past this many, use `.reference`")
    parser.add_argument("--journal", type=Path, default=os.devnull, help="keeps each sample's result")
    parser.add_argument("--again", nargs="+", default=[], choices=VERDICTS, help="rerun such samples")
    parser.add_argument("--write", action="store_true", help=f"record the results in data/{RECORD.name}")
    options = parser.parse_args()
    if options.write and options.patterns:
        parser.error("--write records all the entries, so it takes no pattern")
    names = [name for name in entries() if any(fnmatchcase(name, p) for p in options.patterns or ["*"])]
    gc.freeze()  # collections would otherwise walk all of PyTorch's objects, again and again

    journalled, rows = defaultdict(dict), []
    with options.journal.open("a+", buffering=1) as journal:
        journal.seek(0)
        for run in map(json.loads, journal):
            journalled[run["entry"]][run["mode"], run["sample"]] = run
        for name in names:
            done = {key: run for key, run in journalled[name].items() if run["verdict"] not in options.again}
            for run in new_runs(name, done, options.samples, options.simulated):
                done[run["mode"], run["sample"]] = run
                journal.write(json.dumps(run) + "\n")
            rows.append(row := summary(name, done.values()))
            worst = max(done.values(), key=lambda run: VERDICTS.index(run["verdict"]), default={"reason": ""})
            note = "{mode} sample {sample}: {reason}".format(**worst) if worst["reason"] else ""
            print(f"{row['status']:8}{name} ({row['passed']} of {row['samples']}) {note}", flush=True)

    totals = Counter(row["status"] for row in rows)
    print(f"Of {len(rows)} entries:", ", ".join(f"{totals[status]} {status}" for status in STATUSES))
    passed, simulated = (sum(row[column] for row in rows) for column in ("passed", "simulated"))
    print(f"{passed:,} samples passed, {simulated:,} of them on the simulator")
    if options.write:
        write_record(rows)
    raise SystemExit(totals["fault"] > 0)


if __name__ == "__main__":
    main()
