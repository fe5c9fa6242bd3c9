"""`workbench tune`: `wb.tune` for a machine with no browser."""

from __future__ import annotations

import inspect
import os
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import workbench as wb
from workbench.cli.program_arguments import describe_call, read_arguments
from workbench.cli.user_files import errors_located_in, find, split_reference
from workbench.errors import ArgumentError, suggest
from workbench.runtime import resolve_target

if TYPE_CHECKING:
    from workbench.search.results import Result

_ROWS_SHOWN = 5


def run(options: Namespace) -> int:
    """Tune the program, print the result, and write the files that the options ask for."""
    if options.program is None:
        print("The gallery, with the arguments that each program is tuned on unless you give others:")
        for entry in wb.kernels.GALLERY.values():
            print(" ", describe_call(entry.program, entry.arguments("large"), {}))
        return 0
    _refuse_unwritable(options)
    file, name = split_reference(options.program)
    space_file, space_name = split_reference(options.space or "")
    with errors_located_in(file, space_file):
        program, examples = _program(file, name)
        space = _space(space_file or file, space_name) if options.space else None
        args, constants = read_arguments(program, options.arguments, options.dtype, examples)
        target = resolve_target(options.target)
        place = f"the simulated {target.name}" if target.simulated else f"the {target.name}"
        print(f"Tuning {describe_call(program, args, constants)} on {place}", flush=True)
        program.graph(*args, **constants)  # a mistake shows now, before the tuner's libraries load
        given = {key: getattr(options, key) for key in ("trials", "timeout", "seed", "storage")}
        settings = {key: value for key, value in given.items() if value is not None}
        result = wb.tune(program, *args, space=space, target=target, constants=constants, **settings)
        written: list[Path] = []
        if options.csv:
            result.to_csv(options.csv)
            written.append(options.csv)
        if options.export:
            written += result.best.export(options.export)
        _report(result)
    if written:
        print(f"\nWrote {', '.join(map(str, written))}")
    if result.interrupted:
        raise KeyboardInterrupt  # the result is printed; exit as after Ctrl-C, to end a shell's loop too
    return 0


def _program(file: Path | None, name: str) -> tuple[wb.Program, Sequence[Any]]:
    """The program from a file or from the gallery, with the gallery's example arguments."""
    if file:
        return find(file, name, "program", lambda value: isinstance(value, wb.Program)), ()
    gallery = wb.kernels.GALLERY
    if name not in gallery:
        fix = f"{suggest(name, gallery)}; or name your own as FILE.py:NAME"
        raise ArgumentError("tune", repr(name), "the gallery has no such program", fix)
    return gallery[name].program, gallery[name].arguments("large")


def _space(file: Path | None, name: str) -> Any:
    if file is None:
        raise ArgumentError("find", f"the space {name}", "no file is named", f"write --space FILE.py:{name}")
    return find(file, name, "space", inspect.isfunction)


def _refuse_unwritable(options: Namespace) -> None:
    """Check the output paths before the search, so that its result cannot be lost afterwards."""
    if csv := options.csv:
        is_writable = os.access(csv if csv.exists() else csv.parent, os.W_OK)
        if csv.is_dir() or not csv.parent.is_dir() or not is_writable:
            fix = "name a file in a folder that exists, and that you may write to"
            raise ArgumentError("write", str(csv), "it is no place for a file", fix)
        if options.storage and csv.resolve() == options.storage.resolve():
            raise ArgumentError("write", str(csv), "it is also the storage", "give --csv a file of its own")
        if csv.exists() and csv.suffix in (".py", ".npy"):
            raise ArgumentError("write", str(csv), "it holds a program or its data", "name a .csv file")
    if options.export:
        nearest = next(path for path in (options.export, *options.export.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            reason = f"{nearest} is not a folder that you may write to"
            raise ArgumentError("export to", str(options.export), reason, "name another folder")


def _report(result: Result) -> None:
    print(result)
    if result.trials:
        rows = result.leaders(_ROWS_SHOWN)
        table = rows[[*result.knobs, "time_ms", "status"]]
        print(f"\nThe fastest trials ({result.time_source}):")
        print(table.to_string(float_format="{:.4g}".format, na_rep="", max_colwidth=60))
    best: Any = result.best  # of a program, so it has a schedule
    print(f"\nThe best schedule:\n{best.schedule.to_python()}")
