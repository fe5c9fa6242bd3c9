"""`wb.from_ir`: kernels whose IR is written by hand, with no program and no schedule."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from workbench import ir
from workbench.errors import ArgumentError, suggest
from workbench.passes import PIPELINE, Pass
from workbench.runtime import IRKernel, resolve_target
from workbench.runtime.descriptions import array_of, param_of
from workbench.runtime.launcher.signature import Signature
from workbench.targets import Target

Functions = ir.Function | Sequence[ir.Function]
Name = str | ir.Buffer | ir.Var
Names = Name | Iterable[Name]


@dataclass(frozen=True, eq=False)
class IRCode:
    """Hand-written IR, or a Python function that writes it for a configuration. `wb.from_ir` makes one."""

    source: Functions | Callable[..., Functions]
    outputs: tuple[str, ...]
    inputs: tuple[str, ...] | None
    passes: Sequence[Pass]
    target: Target | None = None  # for a `build` that names none; the tuner sets it

    def build(self, target: Target | str | None = None, **config: Any) -> IRKernel:
        """Lower the IR to a kernel. The keywords go to the function that writes it."""
        write: Callable[..., Any] = self.source if callable(self.source) else lambda: self.source
        try:
            inspect.signature(write).bind(**config)
        except TypeError as error:
            fix = "pass the keywords of the Python function that wb.from_ir was given"
            raise ArgumentError("build", "this IR", str(error), fix) from None
        functions = _as_functions(write(**config))
        resolved = resolve_target(self.target if target is None else target)
        retargeted = [replace(ir.verify(function), target=resolved) for function in functions]
        return IRKernel(self._signature(functions), retargeted, resolved, self.passes)

    def _signature(self, functions: Sequence[ir.Function]) -> Signature:
        """Sort the functions' parameters into arguments and outputs. The other buffers are workspaces."""
        name = functions[0].name

        def refusal(reason: str, fix: str) -> ArgumentError:
            return ArgumentError("build", name, reason, fix)

        params: dict[str, ir.Buffer | ir.Var] = {}
        for param in (param for function in functions for param in function.params):
            if param_of(params.setdefault(param.name, param)) != param_of(param):
                raise refusal(f"two different parameters are named {param.name!r}", "rename one")
        sizes = {p.name for p in params.values() if isinstance(p, ir.Var) and p.role is ir.Role.SIZE}
        buffers = {p.name: p for p in params.values() if isinstance(p, ir.Buffer)}
        bodies = [f.body for f in functions]
        bodies += [d.body for f in functions for d in f.definitions if not isinstance(d.body, ir.Expr)]
        written = {buffer.name for body in bodies for buffer in ir.written_buffers(body)} & buffers.keys()
        only_read = tuple([key for key in params if key not in written | sizes])
        inputs = only_read if self.inputs is None else self.inputs

        for output in self.outputs:
            if output not in written:
                raise refusal(f"it writes no global buffer {output!r}", suggest(output, sorted(written)))
        for given in inputs:
            if given not in params.keys() - sizes:
                raise refusal(f"it has no buffer or scalar {given!r}", suggest(given, list(params)))
        for given in (named := [*inputs, *self.outputs]):
            if named.count(given) > 1:
                fix = "name it once; a buffer in `inputs` alone is updated in place"
                raise refusal(f"{given!r} is named twice", fix)
        if missing := [key for key in only_read if key not in inputs]:
            raise refusal(f"it reads {missing[0]!r}, which is not among its inputs", "add it to `inputs`")
        if not written.intersection(named):
            raise refusal("it has no result", "name the buffers to return, as in outputs=['B']")
        known = {extent for key in inputs if key in buffers for extent in array_of(buffers[key]).shape}
        if unknown := sorted(sizes - known):
            raise refusal(f"no input gives the size {unknown[0]}", "make it a whole dimension of an input")

        arguments = [
            array_of(buffers[key])._replace(updated=True) if key in written else param_of(params[key])
            for key in inputs
        ]
        outputs = tuple([array_of(buffers[output]) for output in self.outputs])
        return Signature(name, tuple(arguments), outputs, returns_tuple=len(outputs) > 1)


def _as_functions(given: Any) -> Sequence[ir.Function]:
    functions = given if isinstance(given, list | tuple) else [given]
    if not functions or not all(isinstance(function, ir.Function) for function in functions):
        fix = "pass what ir.function_of returns, a list of those, or a Python function that returns either"
        raise ArgumentError("build", f"a kernel from a {type(given).__name__}", "it is not IR", fix)
    return functions


def from_ir(
    source: Functions | Callable[..., Functions],
    outputs: Names = (),
    inputs: Names | None = None,
    passes: Sequence[Pass] = PIPELINE,
) -> IRCode:
    """Hand-written IR as code to build, call, tune and explore.

    source: an `ir.Function`, a list of them to launch in order, or a Python function that returns either.
    outputs: the buffers that a call returns, or their names.
    inputs: a call's arguments or their names, in order; by default, all that the IR only reads. One that the
        IR writes is updated in place.
    """

    def as_tuple(names: Names) -> tuple[str, ...]:
        given = names if isinstance(names, Iterable) and not isinstance(names, str) else (names,)
        return tuple([name.name if isinstance(name, ir.Buffer | ir.Var) else name for name in given])

    passes = tuple(passes) if isinstance(passes, Iterator) else passes  # every build runs them
    return IRCode(source, as_tuple(outputs), None if inputs is None else as_tuple(inputs), passes)
