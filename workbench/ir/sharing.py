"""Finding an earlier function that is equal to a new one, so that what is cached for it serves again."""

from typing import Any

from workbench.ir.function import Definition, Function
from workbench.ir.interning import memo
from workbench.ir.records import RECIPES
from workbench.ir.statements import Stmt

_remembered = memo(kept=64)


def shared(function: Function) -> Function:
    """A recent function with the same statements and fields, or else this one."""
    return _remembered(_structure(function), lambda: function)


def _structure(part: Any) -> Any:
    """A key that is equal for equal parts. Statements are not interned, so they are taken apart."""
    if type(part) is tuple:
        return tuple(map(_structure, part))
    if isinstance(part, (Stmt, Definition, Function)):
        return type(part), *map(_structure, RECIPES[type(part)].values_of(part))
    return part
