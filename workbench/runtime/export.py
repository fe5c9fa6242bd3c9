"""A kernel as two files that need CuPy and nothing of this package."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from string import Template

from workbench import ir
from workbench.errors import ArgumentError
from workbench.ir.printing import buffer_text, expression_text
from workbench.runtime.variants import Variants
from workbench.targets import Target

_TAKEN = ("out", "cupy", "numpy", "np", "functools", "pathlib", "ml_dtypes")


def export(variants: Variants, target: Target, folder: Path) -> tuple[Path, Path]:
    """Write NAME.cu and NAME_launcher.py. Files of those names are replaced."""
    name = _identifier(
        re.sub(r"\W", "", variants.graph.name, flags=re.ASCII).lstrip("_0123456789")[:100] or "kernel"
    )
    source, launcher = folder / f"{name}.cu", folder / f"{name}_launcher.py"
    texts = {source: variants.aligned.source.text, launcher: _launcher(variants, target, name)}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in texts.items():
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise ArgumentError(
            "export to",
            repr(str(folder)),
            error.strerror or str(error),
            "name a folder that you can write to",
        ) from error
    return source, launcher


def _identifier(name: str) -> str:
    return (
        f"{name}_" if keyword.iskeyword(name) or name.rstrip("_") in _TAKEN or name.startswith("_") else name
    )


def _formula(extents: Iterable[ir.Expr]) -> str:
    """Python for a tuple of sizes, as a function of the symbolic ones."""
    texts = [
        expression_text(each, {size: f"n[{size.name!r}]" for size in each.variables}) for each in extents
    ]
    return f"lambda n: ({', '.join(texts)}{',' * (len(texts) == 1)})"


def _rows(rows: Iterable[str]) -> str:
    return "".join(f"\n    {row}," for row in rows) + "\n"


def _buffers(buffers: Iterable[ir.Buffer]) -> str:
    return _rows(f"{each.name!r}: ({each.dtype.name!r}, {_formula(each.shape)})" for each in buffers)


def _launcher(variants: Variants, target: Target, name: str) -> str:
    graph, source = variants.graph, variants.aligned.source
    launches = (
        f"({entry!r}, {_formula(f.grid)}, {_formula(f.block)}, {shared}, {f.index_bits or 64}, "
        f"{[param.name for param in f.params]!r}, {faults})"
        for f, entry, shared, faults in zip(
            variants.aligned.functions, source.entries, source.dynamic_shared_bytes, source.takes_fault_flag
        )
    )
    origins = {
        extent.name: (buffer.name, dimension)
        for buffer in reversed(graph.inputs)
        for dimension, extent in enumerate(buffer.shape)
        if isinstance(extent, ir.Var)
    }
    names = {param.name: _identifier(param.name) for param in graph.params}
    defaults = {each: _literal(value) for each, value in graph.defaults}
    kinds = (
        f"{p.name}: {buffer_text(p) if isinstance(p, ir.Buffer) else p.dtype.numpy}" for p in graph.params
    )
    dtypes = {each.dtype for each in (*graph.params, *graph.outputs, *variants.workspaces)}
    return Template(
        files("workbench.runtime").joinpath("launcher.py.template").read_text(encoding="utf-8")
    ).substitute(
        name=name,
        arch=target.arch,
        imports="import ml_dtypes  # teaches NumPy and CuPy the name bfloat16\n" * (ir.BFLOAT16 in dtypes),
        sizes=repr(origins),
        scalars=repr({p.name: p.dtype.numpy.name for p in graph.params if isinstance(p, ir.Var)}),
        inputs=_buffers(graph.inputs),
        outputs=_buffers(graph.outputs),
        workspaces=_buffers(variants.workspaces),
        launches=_rows(launches),
        checked=repr(source.checked_tensors),
        parameters="".join(
            f"{new}={defaults[old]}, " if old in defaults else f"{new}, " for old, new in names.items()
        ),
        summary=repr(f"Takes {', '.join(kinds)}."),
        arguments=", ".join(f"{old!r}: {new}" for old, new in names.items()),
        pick="" if graph.returns_tuple else "[0]",
    )


def _literal(default: object) -> str:
    number = default.item() if getattr(default, "shape", None) == () else default  # type: ignore[attr-defined]
    if not isinstance(number, int | float):
        return "None"
    return repr(number) if math.isfinite(number) else f"np.float64({str(number)!r})"
