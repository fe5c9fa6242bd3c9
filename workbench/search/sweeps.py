"""`wb.sweep`: tuning one program at several sizes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from workbench.api import Program
from workbench.errors import ArgumentError
from workbench.search.results import Result
from workbench.search.sweep_results import Sweep
from workbench.search.tuning import tune


def sweep(
    program: Any,
    sizes: Mapping[Any, Any] | Iterable[Any],
    arguments: Callable[[Any], Any] | None = None,
    **options: Any,
) -> Sweep:
    """Tune at each size. The options are those of `wb.tune`, and apply to each search.

    `sizes` maps each size to the program's arguments, or lists sizes for `arguments(size)` to give them.
    """
    if arguments is None and not isinstance(sizes, Mapping):
        fix = "pass {size: arguments, ...}, or the sizes and then a function from a size to the arguments"
        raise ArgumentError("sweep", "these sizes", "nothing says which arguments they stand for", fix)

    def search(size: Any) -> Result:
        args = arguments(size) if arguments else sizes[size]  # type: ignore[index]
        return tune(program, *(args if isinstance(args, tuple | list) else (args,)), **options)

    return Sweep.of(program.name if isinstance(program, Program) else "", sizes, search)
