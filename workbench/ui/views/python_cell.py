"""Python code that rebuilds a kernel, for pasting into a cell of the same notebook."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from textwrap import indent
from typing import Any

import numpy as np

from workbench.api import HandwrittenCode, Program
from workbench.ir import Buffer
from workbench.passes import PIPELINE, Pass
from workbench.runtime import EditedKernel, HandwrittenKernel, ScheduledKernel
from workbench.runtime.binding import spec_of
from workbench.runtime.devices import SIMULATED
from workbench.schedule import BaseSchedule
from workbench.search.tunables.program import TunableProgram
from workbench.targets import Target


def as_function(schedule: BaseSchedule) -> str:
    steps = indent(schedule.to_python(), " " * len("    return "))
    return f"def schedule(s):\n    return {steps.lstrip()}"


def _text_literal(text: str) -> str:
    """A raw string if one can hold the text, so that it still reads as C."""
    is_plain = text.replace("\n", "").replace("\t", "").isprintable()
    fits = is_plain and '"""' not in text and not text.endswith(('"', "\\"))
    return f'r"""{text}"""' if fits else repr(text)


def as_handwritten_cell(kernel: HandwrittenKernel, code: HandwrittenCode) -> str:
    """Code that holds the kernel's text and builds it. Only `code` itself has the user's headers."""
    expressions, text, files = _Expressions(), _text_literal(kernel.source), kernel.code.source
    if isinstance(files, str):
        edited = f"wb.from_ptx({text})"
    elif len(files.files) > 1:
        name = expressions.of(code)
        edited = f"{name if name.isidentifier() else 'code'}.with_source({text})"
    else:
        edited = f"wb.from_cuda({text}{f', options={list(files.options)}' * bool(files.options)})"
    build = kernel.build_call
    if kernel.target.simulated:
        build = f"{build[:-1]}, target={expressions.of_target(kernel.target)})"
    return "\n".join([*expressions.imports, "", f"code = {edited}", f"kernel = code.{build}"])


def as_cell(kernel: ScheduledKernel | EditedKernel, tunable: TunableProgram) -> str:
    """Code that imports, defines the schedule and builds the kernel, with `wb.spec`s for the arrays."""
    if isinstance(kernel, EditedKernel):
        assert isinstance(kernel.generated, ScheduledKernel)
        edit = f"kernel = kernel.with_source({_text_literal(kernel.source)})"
        return f"{as_cell(kernel.generated, tunable)}\n{edit}"
    expressions, params, orders = _Expressions(), kernel.graph.params, kernel.signature.orders
    given = [
        f"wb.{replace(spec_of(param), order=orders.get(param.name, ()))!r}"
        if isinstance(param, Buffer)
        else expressions.of(arg)
        for param, arg in zip(params, tunable.args)
    ]
    for place, param in enumerate(params):
        if param.name in kernel.misaligned:
            given[place] = f"{given[place][:-1]}, offset=1)"
    keywords = "".join(f", {name}={expressions.of(value)}" for name, value in tunable.constants.items())
    if adapter := kernel.graph.adapter:  # the program has other parameters than its graph
        given, keywords = adapter.as_written(dict(zip([p.name for p in params], given)), expressions.of)
    options = [expressions.of_target(kernel.target)] if kernel.target.simulated else []
    if kernel.variants.passes != tuple(PIPELINE):
        options.append(f"passes=[{', '.join(_passes(kernel.variants.passes, expressions))}]")
    if kernel.index_bits:
        options.append(f"index_bits={kernel.index_bits}")
    lines = [
        f"args = [{', '.join(given)}]",
        f"s = schedule({expressions.of(tunable.subject)}.schedule(*args{keywords}))",
        f"kernel = s.build({', '.join(options)})" + ".variant_for(*args)" * bool(kernel.misaligned),
    ]
    return "\n\n\n".join(["\n".join(expressions.imports), as_function(kernel.schedule), "\n".join(lines)])


def _passes(passes: Sequence[Pass], expressions: _Expressions) -> list[str]:
    """Expressions for a list of passes. Consecutive built-in ones become a slice of `wb.PIPELINE`."""
    runs: list[range | str] = []
    for function in passes:
        if function not in PIPELINE:
            runs.append(expressions.of(function))
        elif runs and isinstance(last := runs[-1], range) and last.stop == PIPELINE.index(function):
            runs[-1] = range(last.start, last.stop + 1)
        else:
            runs.append(range(PIPELINE.index(function), PIPELINE.index(function) + 1))
    return [run if isinstance(run, str) else f"*wb.PIPELINE[{run.start}:{run.stop}]" for run in runs]


class _Expressions:
    """Writes Python expressions for values, and collects the imports that they need."""

    _ASSIGNED = ("schedule", "args", "s", "kernel")  # the cell overwrites these variables

    def __init__(self) -> None:
        self.imports = {"import workbench as wb": None}

    def of_target(self, target: Target) -> str:
        """A simulated GPU's name, or the definition of one that the user made."""
        for name, simulated in SIMULATED.items():
            if simulated == target:
                return repr(name)
        self.imports["from workbench.targets import Target"] = None
        return repr(target)

    def of(self, value: Any) -> str:
        """A literal if the value has one, or else its name in the notebook or in its module."""
        if isinstance(value, np.generic | np.dtype):
            self.imports["import numpy as np"] = None
            if isinstance(value, np.dtype):
                return f"np.dtype({value.name!r})"
            return f"np.dtype({value.dtype.name!r}).type({self.of(value.item())})"
        with suppress(ValueError, SyntaxError):
            if type(ast.literal_eval(repr(value))) is type(value):
                return repr(value)
        if isinstance(value, float):
            return f"float('{value}')"
        for name, variable in list(vars(sys.modules["__main__"]).items()):  # the notebook's variables
            if variable is value and not name.startswith("_") and name not in self._ASSIGNED:
                return name
        if forward := getattr(value, "forward", None) if isinstance(value, Program) else None:
            return f"{self.of(forward)}.backward"
        name, home = getattr(value, "__name__", ""), getattr(value, "__module__", "")
        if getattr(sys.modules.get(home), name, None) is value:
            self.imports[f"import {home}"] = None
            return f"{home}.{name}"
        return name if name.isidentifier() else repr(value)
