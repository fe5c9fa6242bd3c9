"""Turning the exceptions that Python raises during a trace into errors that explain the mistake."""

import dis
import inspect
import re
import sys
import sysconfig
import traceback
from collections.abc import Mapping, Set
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from workbench.errors import ProgramError
from workbench.frontend.source_lines import describe
from workbench.frontend.specs import Spec
from workbench.frontend.traced_values import Arithmetic

_LIBRARIES = (Path(__file__).parents[1], Path(np.__file__).parents[1], Path(sysconfig.get_path("stdlib")))
_WRONG_RANK = re.compile("values to unpack|tuple index out of range")
_TRACED_TYPE = re.compile(r"\b(Value|Tensor)\b")
_WRONG_CALL = re.compile(r"(\w+)\(\) (missing|takes|got) ")
_BY_ELEMENT = "use NumPy's functions or wb's functions, or write one element of the result in wb.compute"
_MADE_LIKE = ("ones", "empty", "eye", "identity", "tri", "array", "asarray")
_INSTEAD_OF = {"to": "write X.astype('float32')", "item": "leave it out: a tensor of shape () is a number"}


def failing_line(error: BaseException, program: Any) -> str:
    """The innermost line of user code in the error's traceback, or else the program's first line."""
    code = getattr(program, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else None
    for frame, line in traceback.walk_tb(error.__traceback__):
        filename = frame.f_code.co_filename
        if (code and filename == code.co_filename) or not any(map(Path(filename).is_relative_to, _LIBRARIES)):
            place = filename, line
    return describe(place)


def refuse_identity_tests(code: CodeType, flags: Set[str]) -> None:
    """Raise if the bytecode has `flag is True` or `case True` on a run-time flag.

    Python calls no method of the stand-in for these, so they would silently take one branch.
    """
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("COPY", "EXTENDED_ARG")]
    flags = flags - {step.argval for step in steps if step.opname.startswith("STORE")}
    for subject, constant, test in zip(steps, steps[1:], steps[2:]):
        name = subject.argval[-1] if type(subject.argval) is tuple and subject.argval else subject.argval
        is_flag = subject.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in flags
        if is_flag and type(constant.argval) is bool and test.opname == "IS_OP":
            line = (test.positions and test.positions.lineno) or code.co_firstlineno
            culprit, where = f"`{name} is {constant.argval}` in Python", describe((code.co_filename, line))
            fix = f"use wb.where({name}, ...), or make it a constant, as a keyword-only parameter"
            raise ProgramError("decide", culprit, "it is only known in the kernel", fix, where)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            refuse_identity_tests(inner, flags & set(inner.co_freevars))


def _public_function(name: str) -> Any:
    """The function `wb.<name>`, if there is one and it has been loaded."""
    value = vars(sys.modules["workbench"]).get(name)
    return value if inspect.isfunction(value) else None


def explained(error: Exception, program: str, arguments: Mapping[str, Any]) -> ProgramError | None:
    """A ProgramError that explains a Python exception caused by tracing, or None for any other exception."""
    match error:
        case ValueError(__cause__=ProgramError()):  # NumPy wraps what the conversion of an element raises
            reason, fix = "it is only known in the kernel", "make the array with wb.zeros, or with like=X"
            return ProgramError("store", "a traced value in a NumPy array", reason, fix)
        case AttributeError() if "'shape' of 'Tensor'" in str(error):
            return ProgramError(
                "assign to", "`.shape`", "a tensor keeps its shape", "write Y = Y.reshape(...)"
            )
        case AttributeError(obj=ModuleType(__name__="workbench"), name=str(name)):
            fix = "build it from those that exist, as in wb.maximum(x, 0) or x ** 2; a dtype is 'float32'"
            fix = f"write np.{name}(..., like=X)" if name in _MADE_LIKE else fix
            return ProgramError("use", f"wb.{name}", "there is nothing of that name", fix)
        case TypeError() if (call := _WRONG_CALL.match(str(error))) and (
            function := _public_function(call[1])
        ):
            fix = f"call wb.{call[1]}({', '.join(inspect.signature(function).parameters)})"
            return ProgramError("call", f"wb.{call[1]}", str(error).partition("() ")[2], fix)
        case AttributeError(obj=Arithmetic(), name=str(name)):
            reason = "traced tensors do not have it"
            return ProgramError("use", f"`.{name}` while tracing", reason, _INSTEAD_OF.get(name, _BY_ELEMENT))
        case ValueError() | IndexError() if _WRONG_RANK.search(str(error)):
            shapes = [f"{name} has shape {a.shape}" for name, a in arguments.items() if isinstance(a, Spec)]
            fix = "pass arrays with as many dimensions as the program expects"
            return ProgramError("trace", repr(program), "; ".join([str(error), *shapes]), fix)
        case TypeError() if _TRACED_TYPE.search(str(error)):
            reason = f"this does not take traced values ({str(error).splitlines()[0]})"
            return ProgramError("trace", repr(program), reason, _BY_ELEMENT)
    return None
