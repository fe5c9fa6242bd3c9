"""Finding the mistakes that IR written by hand, or by a new pass, tends to have."""

from collections import Counter
from typing import NoReturn

from workbench.errors import ProgramError
from workbench.ir.async_statements import WarpgroupMultiply
from workbench.ir.expressions import Buffer, Const, Role, Scope, Var
from workbench.ir.function import Function
from workbench.ir.statements import Allocate, AllReduce, Body, For, Let, Stmt, as_body
from workbench.ir.traversal import bodies, expressions


def verify(function: Function) -> Function:
    """Return the function if all that it uses is declared, and no loop leaves its variable's range."""
    for name, count in Counter(param.name for param in function.params).items():
        if count > 1:
            reason = f"{count} different parameters are called {name!r}"
            raise ProgramError("build", repr(function.name), reason, "give each a name of its own")
    _verify(function.body, set(function.params))
    return function


def _verify(body: Body, outer: set[Buffer | Var]) -> None:
    declared = set(outer)
    for statement in as_body(body):
        own = set(statement.over) if isinstance(statement, AllReduce | WarpgroupMultiply) else set()
        for root in expressions(statement):
            for var in sorted(root.variables - declared - own, key=str):
                if var.role is not Role.GPU:
                    fix = "use it inside its loop, or after its Let"
                    _refuse(statement, f"{var.name!r} has no value here", fix)
            for buffer in sorted(root.buffers - declared, key=lambda used: used.name):
                fix = "add it to the parameters" if buffer.scope is Scope.GLOBAL else "put an Allocate before"
                _refuse(statement, f"the {buffer.scope} buffer {buffer.name!r} is not declared here", fix)
        match statement:
            case Allocate(buffer) if buffer.scope is Scope.GLOBAL:
                _refuse(statement, "a global buffer is a parameter", "give it the scope 'shared' or 'local'")
            case Allocate(new) | Let(new):
                declared.add(new)
            case For(var):
                _verify_range(statement)
                own = {var}
        for inner in bodies(statement):
            _verify(inner, declared | own)


def _verify_range(loop: For) -> None:
    """The passes trust a variable's range, so a loop that leaves it would lose guards that it needs."""
    for low, high in ((loop.var.start, loop.start), (loop.stop, loop.var.stop)):
        if isinstance(low, Const) and isinstance(high, Const) and low.value > high.value:
            reason = f"{loop.var.name!r} was made for the range [{loop.var.start}, {loop.var.stop})"
            _refuse(loop, reason, "make a new variable with the new range, and substitute it in the body")


def _refuse(statement: Stmt, reason: str, fix: str) -> NoReturn:
    raise ProgramError("build", f"`{str(statement).splitlines()[0]}`", reason, fix)
