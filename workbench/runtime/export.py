"""A kernel as two files that need CuPy and nothing of this package."""

from __future__ import annotations

import keyword
import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

from workbench import cuda, ir
from workbench.errors import ArgumentError
from workbench.ir.printing import buffer_text, expression_text
from workbench.passes import for_sizes
from workbench.runtime.variants import Variants
from workbench.targets import Target

# Names that the launcher's own code needs.
_TAKEN = {"out", "cupy", "np", "functools", "pathlib", "ml_dtypes"}
_TAKEN |= {"any", "isinstance", "len", "list", "max", "min", "tuple", "zip"}


def export(variants: Variants, target: Target, folder: Path) -> tuple[Path, Path]:
    """Write NAME.cu and NAME_launcher.py. Files of those names are replaced."""
    letters = re.sub(r"\W", "", variants.graph.name, flags=re.ASCII).lstrip("_0123456789")
    name = _identifier(letters[:100] or "kernel")
    functions, limit = variants.aligned.functions, _largest_narrow_size(variants)
    if limit is not None:
        functions += tuple([replace(each, name=f"{each.name}_wide", index_bits=64) for each in functions])
    source = cuda.render(functions)
    launcher = _launcher(variants, target, name, _launches(functions, source), source, limit)
    paths = folder / f"{name}.cu", folder / f"{name}_launcher.py"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path, text in zip(paths, (source.text, launcher)):
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        reason, fix = error.strerror or str(error), "name a folder that you can write to"
        raise ArgumentError("export to", repr(str(folder)), reason, fix) from error
    return paths


def _largest_narrow_size(variants: Variants) -> int | None:
    """Up to what value of the symbolic sizes 32-bit indices are safe. None if there is only one width."""
    names = [size.name for size in variants.graph.sizes]
    narrow = [each for each in variants.aligned.functions if each.index_bits == 32]
    if not names or not narrow or variants.skeletons[0].index_bits:
        return None

    def overflows(bits: int) -> bool:
        largest = dict.fromkeys(names, 2**bits)
        cases = [largest, *(largest | {name: 1} for name in names)]  # a small divisor gives a large quotient
        return any(for_sizes(function, sizes).index_bits == 64 for function in narrow for sizes in cases)

    return 2 ** bisect_left(range(31), True, key=overflows) // 2


def _identifier(name: str) -> str:
    clashes = keyword.iskeyword(name) or name.rstrip("_") in _TAKEN or name.startswith("_")
    return f"{name}_" if clashes else name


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


def _launches(functions: Sequence[ir.Function], source: cuda.Source) -> list[str]:
    facts = zip(functions, source.entries, source.dynamic_shared_bytes, source.takes_fault_flag)
    return [
        f"({entry!r}, {_formula(function.grid)}, {_formula(function.block)}, {shared_bytes}, "
        f"{function.index_bits or 64}, {[param.name for param in function.params]!r}, {faults})"
        for function, entry, shared_bytes, faults in facts
    ]


def _launcher(
    variants: Variants, target: Target, name: str, launches: list[str], source: cuda.Source, limit: int | None
) -> str:
    graph, count = variants.graph, len(variants.skeletons)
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
    template = files("workbench.runtime").joinpath("launcher.py.template").read_text(encoding="utf-8")
    return Template(template).substitute(
        name=name,
        arch=target.arch,
        imports="import ml_dtypes  # teaches NumPy and CuPy the name bfloat16\n" * (ir.BFLOAT16 in dtypes),
        sizes=repr(origins),
        scalars=repr({p.name: p.dtype.numpy.name for p in graph.params if isinstance(p, ir.Var)}),
        inputs=_buffers(graph.inputs),
        outputs=_buffers(graph.outputs),
        workspaces=_buffers(variants.workspaces),
        launches=_rows(launches[:count]),
        wide_launches=_rows(launches[count:]) if launches[count:] else "",
        limit=limit,
        checked=repr(source.checked_tensors),
        parameters="".join(
            f"{new}={defaults[old]}, " if old in defaults else f"{new}, " for old, new in names.items()
        ),
        summary=repr(f"Takes {', '.join(kinds)}."),
        arguments=", ".join(f"{old!r}: {new}" for old, new in names.items()),
        pick="" if graph.returns_tuple else "[0]",
    )


def _literal(default: Any) -> str:
    number = default.item() if getattr(default, "shape", None) == () else default
    if not isinstance(number, int | float):
        return "None"
    return repr(number) if math.isfinite(number) else f"np.float64({str(number)!r})"
