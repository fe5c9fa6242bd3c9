"""Check and time the package on a GPU, in parts, and keep the results in data/.

    python -m tuning.gpu                          # what is most due, for under ten minutes; repeat to go on
    python -m tuning.gpu gallery --case softmax   # some cases of one part
    python -m tuning.gpu --list                   # what is due, in order
    python -m tuning.gpu --report                 # the records, as tables
    python -m tuning.gpu --rehearse               # all of it at small sizes, on a stand-in for the GPU

Only the first two need a GPU. Run it in a clone, on Linux.
"""

import argparse
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import workbench as wb
from tuning import provenance, records
from tuning.gpu import report, runner, side_by_side
from tuning.gpu.parts import PARTS
from tuning.gpu.plan import plan
from workbench.runtime import devices

SECONDS = 540  # which leaves time to start and to end within ten minutes
FIRST_KERNEL_SECONDS = 120
SLOWER, ALL_DAY = 10, 24 * 3600  # for a rehearsal


def parse(argv):
    parser = argparse.ArgumentParser(
        "python -m tuning.gpu", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"only these: {', '.join(PARTS)}")
    parser.add_argument("--case", default="", metavar="TEXT", help="only the cases with this in their name")
    parser.add_argument("--again", action="store_true", help="also those that this code has run already")
    parser.add_argument("--seconds", type=float, help=f"stop after this long ({SECONDS})")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="of the records (data)")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--list", action="store_true", help="run nothing, and show what is due")
    mode.add_argument("--report", action="store_true", help="run nothing, and show the records")
    mode.add_argument("--rehearse", action="store_true", help="its records go to a temporary folder")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}; the parts are {', '.join(PARTS)}")
    if options.rehearse and options.data and options.data.resolve() == records.DATA.resolve():
        parser.error("a rehearsal measures nothing, so its records may not go into data/")
    options.parts = [PARTS[name] for name in options.parts or PARTS]
    if not any(options.case in name for part in options.parts for name in part.cases(options.rehearse)):
        parser.error(f"no case of these parts has {options.case!r} in its name")
    return options


def show_records(options):
    if not (folders := records.card_folders(options.data or records.DATA)):
        raise SystemExit(f"{options.data or records.DATA} has the records of no card")
    for folder in folders:
        print(f"# {records.card_in(folder).name}\n")
        print(*due(options, folder) if options.list else [report.text(folder, options.parts)], sep="\n")


def due(options, folder):
    sources = None if options.again else provenance.sources()
    return plan(options.parts, folder, sources, options.rehearse, options.case)


def slowed(part):
    """A part with the budgets of a rehearsal, as the simulator is slow."""
    return replace(part, seconds=SLOWER * part.seconds, case_seconds=SLOWER * part.case_seconds)


def rehearse(options, stack):
    from tests.support import rehearsal

    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    stack.enter_context(rehearsal.everywhere(scratch))
    options.data, options.seconds = options.data or scratch, options.seconds or ALL_DAY
    options.parts = [slowed(part) for part in options.parts]


def require_a_working_machine():
    """Run one small kernel. A fault of the machine would otherwise be recorded against every case."""
    with closing(runner.Child()) as child:
        row = child.run(partial(side_by_side.host_time, 1, 1), FIRST_KERNEL_SECONDS) or {"error": "it hung"}
    if "error" in row:
        raise SystemExit(f"Not even saxpy runs here, so nothing was recorded: {row['error']}")


def main(argv=None):
    """The exit status is 1 if a case failed."""
    options = parse(argv)
    if options.list or options.report:
        show_records(options)
        return 0
    with ExitStack() as stack:
        if options.rehearse:
            rehearse(options, stack)
        if not devices.find_gpu():
            raise SystemExit("No GPU was found. --rehearse, --list and --report need none.")
        require_a_working_machine()
        folder = (options.data or records.DATA) / provenance.card_label()
        records.describe_card(folder, devices.resolve_target("cuda"))
        failed = runner.run(due(options, folder), folder, provenance.provenance(), options.seconds or SECONDS)
        print(f"\n{report.text(folder, options.parts)}")
        options.again = False
        if left := due(options, folder):
            print("Still due:", *left, sep="\n")
    print(f"Failed: {'; '.join(failed)}" if failed else "No case failed.")
    return int(bool(failed))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except wb.Error as error:
        raise SystemExit(str(error)) from None
