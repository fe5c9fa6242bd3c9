"""PyTorch's samples of its own operators, through `wb.from_torch` on the simulator, against eager PyTorch.

    python -m tuning.op_db [PATTERN ...] [--samples N] [--simulated N] [--journal FILE] [--again STATUS ...] [--write]

Each entry of `op_db` runs in float32, int64 and a 16-bit float, and with gradients in float32. It is
"claimed" if every sample passes, "partial" if some are refused with an error, "missing" if none passes, and a
"fault" if any gives a wrong result or crashes. A gradient that needs a scatter is left out. With a journal,
a campaign that was stopped goes on where it was. Run it in a clone: it uses tests/support.
"""

import argparse
import csv
import gc
import json
import time
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from random import Random

from tests.support.op_samples import entries, modes, operators_used, outcome, samples

RECORD = Path(__file__).parents[1] / "data" / "op-db.csv"
STATUSES = ("claimed", "partial", "missing", "fault")
HOPELESS = 4  # refusals after which an entry with no passing sample is given up


def judged(name, limit, simulated):
    """The row of one entry. With a limit, a seeded choice of that many samples runs in each mode."""
    entry, counts, notes, start = entries()[name], Counter(), {}, time.process_time()
    with operators_used() as used:
        for mode in modes(entry):
            numbered = list(enumerate(samples(entry, mode)))
            Random(name + mode).shuffle(numbered)
            for place, (number, sample) in enumerate(numbered[:limit]):
                if counts["refused"] >= HOPELESS and not counts["passed"]:
                    break
                verdict, reason = outcome(entry, mode, sample, place < simulated)
                counts[verdict] += 1
                notes.setdefault(
                    verdict, f"{mode} sample {number}: {reason.splitlines()[0][:200]}" if reason else ""
                )
    is_some, is_all = counts["passed"] > 0, counts["refused"] == 0
    return {
        "entry": name,
        "status": "fault"
        if counts["fault"]
        else "missing"
        if not is_some
        else "claimed"
        if is_all
        else "partial",
        **{verdict: counts[verdict] for verdict in ("passed", "refused", "excused")},
        "operators": " ".join(sorted(used)) if is_some else "",
        "note": notes.get("fault") or notes.get("refused", ""),
        "limit": limit,
        "seconds": round(time.process_time() - start, 1),
    }


def write_record(rows):
    if rows.keys() != entries().keys() or any(row["limit"] for row in rows.values()):
        raise SystemExit("--write needs all the samples of all the entries")
    with RECORD.open("w", newline="") as file:
        columns = ["entry", "status", "passed", "refused", "excused", "operators"]
        writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
        writer.writeheader()
        writer.writerows(row for _, row in sorted(rows.items()) if row["status"] != "missing")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="such as 'nn.functional.conv*'")
    parser.add_argument("--samples", type=int, help="at most this many in each mode; all by default")
    parser.add_argument(
        "--journal", type=Path, help="keeps each entry's result, so that a run can be resumed"
    )
    parser.add_argument("--again", nargs="+", default=[], choices=STATUSES, help="rerun such entries")
    parser.add_argument("--write", action="store_true", help=f"record the results in data/{RECORD.name}")
    parser.add_argument(
        "--simulated", type=int, default=10**9, help="past so many in a mode, use `.reference`"
    )
    options = parser.parse_args()
    entries()
    gc.freeze()  # collections would otherwise walk all of PyTorch's objects, again and again

    lines = options.journal.read_text().splitlines() if options.journal and options.journal.exists() else []
    known = {row["entry"]: row for row in map(json.loads, lines) if row["limit"] == options.samples}
    rows = {}
    for name in entries():
        if not any(fnmatchcase(name, pattern) for pattern in options.patterns):
            continue
        if name in known and known[name]["status"] not in options.again:
            rows[name] = known[name]
            continue
        rows[name] = row = judged(name, options.samples, options.simulated)
        print(
            f"{row['status']:8}{name} ({row['passed']} passed, {row['seconds']} s) {row['note']}", flush=True
        )
        if options.journal:
            with options.journal.open("a") as file:
                print(json.dumps(row), file=file)

    totals = Counter(row["status"] for row in rows.values())
    print(f"Of {len(rows)} entries:", ", ".join(f"{totals[status]} {status}" for status in STATUSES))
    print(f"{sum(row['passed'] for row in rows.values()):,} samples passed")
    if options.write:
        write_record(rows)
    raise SystemExit(totals["fault"] > 0)


if __name__ == "__main__":
    main()
