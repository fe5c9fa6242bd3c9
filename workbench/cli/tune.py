"""`workbench tune`: `wb.tune` for a machine with no browser."""

from __future__ import annotations

import inspect
import os
import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import workbench as wb
from workbench.cli.kernel_arguments import named_integers, read_kernel_arguments
from workbench.cli.kernel_space import SPACE_OPTIONS, KernelSpace
from workbench.cli.program_arguments import describe_call, describe_named_call, read_arguments, read_sizes
from workbench.cli.user_files import errors_located_in, find, split_reference
from workbench.errors import ArgumentError, suggest
from workbench.runtime import ScheduledKernel, resolve_target
from workbench.runtime.export import export_paths
from workbench.search.tunables.code import first_legal, space_of_kernels
from workbench.targets import Target

if TYPE_CHECKING:
    from workbench.search.results import Result
    from workbench.search.sized_results import SizedResult

_ROWS_SHOWN = 5
_KERNEL_FILE = re.compile(r"(?P<file>.*\.(cu|cuh|ptx))(:(?P<name>.*))?", re.I)
_SOURCE_SUFFIXES = (".py", ".npy", ".cu", ".cuh", ".h", ".hpp", ".ptx")
_KERNEL_OPTIONS = (*SPACE_OPTIONS, "against", "rtol", "atol", "no_sanitize", "nvrtc")


class _TuningCall(NamedTuple):
    """What to pass to `wb.tune`, and the call in words."""

    subject: Any
    args: Sequence[Any]
    named: dict[str, Any]
    space: Any
    text: str
    out: Any = None


def run(options: Namespace) -> int:
    """Tune the program, print the result, and write the files that the options ask for."""
    if options.program is None:
        print("The gallery, with the arguments that each program is tuned on unless you give others:")
        for entry in wb.kernels.GALLERY.values():
            print(" ", describe_call(entry.program, entry.arguments("large"), {}))
        return 0
    _refuse_unwritable(options)
    kernel_file = _KERNEL_FILE.fullmatch(options.program)
    file, name = (None, "") if kernel_file else split_reference(options.program)
    files = [file, *(split_reference(text or "")[0] for text in (options.space, options.against))]
    with errors_located_in(*files):
        target = resolve_target(options.target)
        if kernel_file:
            call = _kernel_call(Path(kernel_file["file"]), kernel_file["name"] or None, options, target)
        else:
            call = _program_call(file, name, options)
        place = f"the simulated {target.name}" if target.simulated else f"the {target.name}"
        print(f"Tuning {call.text} on {place}", flush=True)
        # A mistake shows now, before the tuner's libraries load.
        if isinstance(call.subject, wb.Program) and not options.sizes:
            call.subject.graph(*call.args, **call.named)
        given = {key: getattr(options, key) for key in ("trials", "timeout", "seed", "storage")}
        given["sizes"] = options.sizes and read_sizes(options.sizes)
        given["out"] = call.out
        settings = {key: value for key, value in given.items() if value is not None}
        result = wb.tune(
            call.subject, *call.args, space=call.space, target=target, constants=call.named, **settings
        )
        written: list[Path] = []
        if options.csv:
            result.to_csv(options.csv)
            written.append(options.csv)
        if options.export:
            written += result.best.export(options.export)
        _report(result)
        if isinstance(call.subject, wb.Program) and not options.sizes:
            _explain_default(call, target)
    if written:
        print(f"\nWrote {', '.join(map(str, written))}")
    if result.interrupted:
        raise KeyboardInterrupt  # the result is printed; exit as after Ctrl-C, to end a shell's loop too
    return 0


def _program_call(file: Path | None, name: str, options: Namespace) -> _TuningCall:
    _refuse_options(options, _KERNEL_OPTIONS, f"it is for a .cu or .ptx file, and {options.program} is none")
    program, examples, updates = _program(file, name)
    space = _function(options.space, "space", file)
    args, constants = read_arguments(
        program, options.arguments, options.dtype, examples, read_sizes(options.sizes or ())
    )
    names = program.parameters.names
    written = options.out.split(",") if options.out else [names[position] for position in updates]
    for word in set(written) - {*names, "_"}:
        raise ArgumentError(
            "use", f"--out {word}", f"{program.name} has no such parameter", suggest(word, names)
        )
    out = tuple([dict(zip(names, args)).get(word) for word in written]) if set(written) - {"_"} else None
    text = describe_call(program, args, constants) + f" with out={','.join(written)}" * bool(out)
    return _TuningCall(program, args, constants, space, text, out)


def _kernel_call(file: Path, name: str | None, options: Namespace, target: Target) -> _TuningCall:
    _refuse_options(options, ["sizes"], "a kernel in CUDA or PTX has no symbolic size")
    _refuse_options(options, ["out"], "a kernel in CUDA or PTX writes its arguments anyway")
    if file.suffix.lower() == ".ptx":
        _refuse_options(options, ["nvrtc"], "PTX is compiled already")
        code = wb.from_ptx(file, name)
    else:
        code = wb.from_cuda(file, name, options.nvrtc or ())
    if options.space:
        _refuse_options(options, SPACE_OPTIONS, "the function that --space names builds the kernels")
    space = _function(options.space, "space") or KernelSpace(options, named_integers(options.arguments))
    signature = first_legal(space_of_kernels(space, code), replace(code, target=target)).signature
    for path in export_paths(signature.name, ".ptx", options.export) if options.export else ():
        if path.exists() and path.samefile(file):
            reason = f"that would replace {file}, which is being tuned"
            raise ArgumentError("export to", str(options.export), reason, "name another folder")
    args = read_kernel_arguments(signature, options.arguments, options.dtype)
    named = {"against": _function(options.against, "reference"), "rtol": options.rtol, "atol": options.atol}
    named["sanitize"] = not options.no_sanitize
    return _TuningCall(code, list(args.values()), named, space, describe_named_call(signature.name, args))


def _refuse_options(options: Namespace, names: Sequence[str], reason: str) -> None:
    for name in names:
        if getattr(options, name) is not None:
            raise ArgumentError("use", f"--{name.replace('_', '-')}", reason, "leave it out")


def _program(file: Path | None, name: str) -> tuple[wb.Program, Sequence[Any], Sequence[int]]:
    """The program from a file or from the gallery, with the gallery's example arguments and `updates`."""
    if file:
        return find(file, name, "program", lambda value: isinstance(value, wb.Program)), (), ()
    gallery = wb.kernels.GALLERY
    if name not in gallery:
        fix = f"{suggest(name, gallery)}; or name your own as FILE.py:NAME"
        raise ArgumentError("tune", repr(name), "the gallery has no such program", fix)
    return gallery[name].program, gallery[name].arguments("large"), gallery[name].updates


def _function(reference: str | None, kind: str, usual_file: Path | None = None) -> Any:
    """The space or the reference that an option names, or None if it was left out."""
    if not reference:
        return None
    file, name = split_reference(reference)
    if (file := file or usual_file) is None:
        fix = f"write {'--space' if kind == 'space' else '--against'} FILE.py:{name}"
        raise ArgumentError("find", f"the {kind} {name}", "no file is named", fix)
    return find(file, name, kind, inspect.isfunction)


def _refuse_unwritable(options: Namespace) -> None:
    """Check the output paths before the search, so that its result cannot be lost afterwards."""
    if csv := options.csv:
        is_writable = os.access(csv if csv.exists() else csv.parent, os.W_OK)
        if csv.is_dir() or not csv.parent.is_dir() or not is_writable:
            fix = "name a file in a folder that exists, and that you may write to"
            raise ArgumentError("write", str(csv), "it is no place for a file", fix)
        if options.storage and csv.resolve() == options.storage.resolve():
            raise ArgumentError("write", str(csv), "it is also the storage", "give --csv a file of its own")
        if csv.exists() and csv.suffix.lower() in _SOURCE_SUFFIXES:
            raise ArgumentError("write", str(csv), "it holds a program or its data", "name a .csv file")
    if options.export:
        nearest = next(path for path in (options.export, *options.export.absolute().parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            reason = f"{nearest} is not a folder that you may write to"
            raise ArgumentError("export to", str(options.export), reason, "name another folder")


def _explain_default(call: _TuningCall, target: Target) -> None:
    if notes := call.subject.auto_schedule(*call.args, target=target, **call.named).notes:
        print("\nHow the default schedule was chosen:", *(f"- {note}" for note in notes), sep="\n")


def _report(result: Result | SizedResult) -> None:
    from workbench.search.sized_results import SizedResult  # it loads pandas

    print(result)
    if isinstance(result, SizedResult):
        for each, kernel in zip(result.results.values(), result.best.kernels.values()):
            print(f"\nThe best schedule for {each.name}:\n{kernel.schedule.to_python()}")
        return
    if result.trials:
        rows = result.leaders(_ROWS_SHOWN)
        table = rows[[*result.knobs, "time_ms", "status"]]
        print(f"\nThe fastest trials ({result.time_source}):")
        print(table.to_string(float_format="{:.4g}".format, na_rep="", max_colwidth=60))
    if isinstance(best := result.best, ScheduledKernel):
        print(f"\nThe best schedule:\n{best.schedule.to_python()}")
