"""A kernel as Python that builds it again, when it is pasted into a cell beside the widget."""

from __future__ import annotations

import ast
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from textwrap import indent
from typing import Any

import numpy as np

from workbench.api import Program
from workbench.ir import Buffer
from workbench.passes import PIPELINE, Pass
from workbench.runtime import Kernel
from workbench.runtime.devices import SIMULATED
from workbench.runtime.signature import spec_of
from workbench.schedule import Plan
from workbench.targets import Target


def as_function(schedule: Plan) -> str:
    steps = indent(schedule.to_python(), " " * len("    return "))
    return f"def schedule(s):\n    return {steps.lstrip()}"


def as_cell(kernel: Kernel, program: Program, args: Sequence[Any], constants: Mapping[str, Any]) -> str:
    """The function of steps, and the lines that apply it. Specs stand for the arrays."""
    names, params = _Names(), kernel.graph.params
    given = [
        f"wb.{spec_of(param)!r}" if isinstance(param, Buffer) else names.of(arg)
        for param, arg in zip(params, args)
    ]
    for place, param in enumerate(params):
        if param.name in kernel.misaligned:
            given[place] = f"{given[place][:-1]}, offset=1)"
    own = {name: value for name, value in constants.items() if name in program.parameters.constants}
    keywords = "".join(f", {name}={names.of(value)}" for name, value in own.items())
    options = [names.of_target(kernel.target)] if kernel.target.simulated else []
    if kernel.variants.passes != tuple(PIPELINE):
        options.append(f"passes=[{', '.join(_passes(kernel.variants.passes, names))}]")
    if kernel.index_bits:
        options.append(f"index_bits={kernel.index_bits}")
    lines = [
        f"args = [{', '.join(given)}]",
        f"s = schedule({names.of(program)}.schedule(*args{keywords}))",
        f"kernel = s.build({', '.join(options)})" + ".variant_for(*args)" * bool(kernel.misaligned),
    ]
    return "\n\n\n".join(["\n".join(names.imports), as_function(kernel.schedule), "\n".join(lines)])


def _passes(passes: Sequence[Pass], names: _Names) -> list[str]:
    """Ours go by their places in the pipeline, in runs."""
    runs: list[range | str] = []
    for each in passes:
        if each not in PIPELINE:
            runs.append(names.of(each))
        elif runs and isinstance(last := runs[-1], range) and last.stop == PIPELINE.index(each):
            runs[-1] = range(last.start, last.stop + 1)
        else:
            runs.append(range(PIPELINE.index(each), PIPELINE.index(each) + 1))
    return [run if isinstance(run, str) else f"*wb.PIPELINE[{run.start}:{run.stop}]" for run in runs]


class _Names:
    """Finds an expression for a value, and collects the imports that those need."""

    _ASSIGNED = ("schedule", "args", "s", "kernel")

    def __init__(self) -> None:
        self.imports = {"import workbench as wb": None}

    def of_target(self, target: Target) -> str:
        """A simulated GPU's name, or the definition of one that the user made."""
        for name, each in SIMULATED.items():
            if each == target:
                return repr(name)
        self.imports["from workbench.targets import Target"] = None
        return repr(target)

    def of(self, value: Any) -> str:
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
        for name, each in list(vars(sys.modules["__main__"]).items()):  # the notebook's variables
            if each is value and not name.startswith("_") and name not in self._ASSIGNED:
                return name
        name, home = getattr(value, "__name__", ""), getattr(value, "__module__", "")
        if getattr(sys.modules.get(home), name, None) is value:
            self.imports[f"import {home}"] = None
            return f"{home}.{name}"
        return name if name.isidentifier() else repr(value)
