"""Exports a kernel as a CUDA file and a Python file, which need CuPy and nothing of this package.

The Python file is a copy of the package `launcher`, through which `Kernel` launches too, and a description of
one kernel as plain data.
"""

import ast
import builtins
import keyword
import math
import re
from collections.abc import Iterable
from dataclasses import fields
from functools import cache
from importlib.resources import files
from pathlib import Path
from pprint import pformat
from string import Template
from textwrap import indent
from typing import Any

from workbench.errors import ArgumentError
from workbench.runtime.launcher.exported import ExportedBySize, ExportedKernel
from workbench.runtime.launcher.scalars import python_number
from workbench.targets import Target

# The modules of launcher/, each after those that it imports.
COPIED = (
    "signature",
    "arrays",
    "layouts",
    "nearest",
    "struct_dtypes",
    "scalars",
    "structs",
    "pointers",
    "arguments",
    "libraries",
    "tensor_maps",
    "launches",
    "call_cache",
    "exported",
)


def export_paths(kernel_name: str, suffix: str, folder: Path) -> tuple[Path, Path]:
    """Where `export` writes a kernel's code, and its launcher."""
    letters = re.sub(r"\W", "", kernel_name, flags=re.ASCII).lstrip("_0123456789")
    name = _identifier(letters[:100] or "kernel")
    return folder / (name + suffix), folder / f"{name}_launcher.py"


def export(
    source: str, kernel: ExportedKernel | ExportedBySize, target: Target, folder: Path
) -> tuple[Path, Path]:
    """Write NAME.cu (or NAME.ptx) and NAME_launcher.py. Files of those names are replaced."""
    paths = export_paths(kernel.signature.name, kernel.suffix, folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in zip(paths, (source, _module_text(kernel, target, paths[0].stem))):
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        reason, fix = error.strerror or str(error), "name a folder that you can write to"
        raise ArgumentError("export to", repr(str(folder)), reason, fix) from error
    return paths


def _identifier(name: str, taken: Iterable[str] = ()) -> str:
    """A Python name near `name` that clashes with nothing in the exported function."""
    name = re.sub(r"\W|^(?=\d)", "_", name) if not name.isidentifier() else name
    taken = {*taken, "out", "_kernel"}
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    return name


def _module_text(kernel: ExportedKernel | ExportedBySize, target: Target, name: str) -> str:
    signature, defaults = kernel.signature, dict(kernel.signature.defaults)
    given, names = {param.name for param in signature.params}, dict[str, str]()
    for param in signature.params:
        names[param.name] = _identifier(param.name, {*given - {param.name}, *names.values()})
    values = {field.name: getattr(kernel, field.name) for field in fields(kernel) if field.init}
    # The defaults stand in the `def`, and may be arrays.
    values["signature"] = signature._replace(defaults=(), adapter=None)
    lines = (f"{field}={pformat(value, width=100)}," for field, value in values.items() if field != "path")
    return Template(_read("module.py.template")).substitute(
        name=name,
        kind=type(kernel).__name__,
        file=name + kernel.suffix,
        arch=target.arch,
        parameters="".join(
            f"{new}={_literal(defaults[old])}, " if old in defaults else f"{new}, "
            for old, new in names.items()
        ),
        summary=repr(f"Takes {signature.params_text}."),
        arguments=", ".join(names.values()) + "," * (len(names) == 1),
        builtin=f"from builtins import {name}\n    " * hasattr(builtins, name),
        library=indent(_library(), " " * 4),
        fields=indent("\n".join(lines), " " * 8),
    )


def _read(name: str) -> str:
    return files("workbench.runtime.launcher").joinpath(name).read_text(encoding="utf-8")


@cache
def _library() -> str:
    """The copied modules as one text: their imports of other libraries, and then their definitions."""
    imports, definitions = [], []
    for module in COPIED:
        text = _read(f"{module}.py")
        statements = [node for node in ast.parse(text).body if isinstance(node, ast.Import | ast.ImportFrom)]
        imports += [
            ast.unparse(node)
            for node in statements
            if not getattr(node, "module", "").startswith(("workbench", "__future__"))
        ]
        definitions.append("\n".join(text.split("\n")[statements[-1].end_lineno :]).strip())
    return "\n\n".join(["\n".join(dict.fromkeys(imports)), *definitions])


def _literal(default: Any) -> str:
    """Python source for a default value. One that is not a number becomes None, so callers must pass it."""
    number = python_number(default)
    if not isinstance(number, int | float):
        return "None"
    return repr(number) if isinstance(number, int) or math.isfinite(number) else f"float({str(number)!r})"
