"""A traced program: its parameters, and its tensors in dependency order."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from workbench.ir import Buffer, Element, Expr, Reduce, Scatter, Update, Var, postorder, unrounded
from workbench.ir.fingerprints import fingerprint

PYTHON_NUMBER = "python"  # the owner of a scalar that is a Python number, and is passed as a 16-bit float


@dataclass(frozen=True, slots=True, eq=False)
class Computed:
    """A tensor's definition: `buffer[axes] = body` at all values of the axes. The body may reduce."""

    buffer: Buffer
    axes: tuple[Var, ...]
    body: Expr

    @property
    def target(self) -> Element:
        """The element that is written for each value of the axes. Those of a scatter's updates choose one."""
        return self.buffer[self.body.cell if isinstance(self.body, Update) else self.axes]

    def __str__(self) -> str:
        return f"{self.target} = {self.body}"


class Precondition(NamedTuple):
    """What a call's scalars and symbolic sizes must satisfy. The host checks it before anything runs."""

    code: str  # the body of a Python function of `n`, their values by name. It returns a failure's number.
    names: tuple[str, ...]  # those that it reads
    failures: tuple[tuple[str, str, str], ...]  # each with its reason, its fix and the user's line


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A traced program: its parameters and tensor definitions. Loops and memory are left to a schedule."""

    name: str
    params: tuple[Buffer | Var, ...]  # one for each argument of a call: a tensor or a run-time scalar
    sizes: tuple[Var, ...]  # symbolic sizes; each is the whole of at least one dimension of a parameter
    tensors: tuple[Computed, ...]  # producers come before their consumers
    outputs: tuple[Buffer, ...]  # distinct, and each the buffer of one of `tensors`
    returns_tuple: bool
    defaults: tuple[tuple[str, Any], ...] = ()  # default values of run-time scalars, by name
    preconditions: tuple[Precondition, ...] = ()
    # Turns a call with other parameters, such as a module's without its weights, into arguments by name.
    adapter: Any = None

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @cached_property
    def fingerprint(self) -> str:
        """Equal for two graphs only if they compute the same thing under the same names.

        What a schedule may round is left out, as stored studies know programs by this. See `identity`.
        """
        tensors = tuple([(tensor.buffer, tensor.axes, unrounded(tensor.body)) for tensor in self.tensors])
        checks = tuple([precondition.code for precondition in self.preconditions])
        return fingerprint((self.name, self.params, tensors, self.outputs, self.returns_tuple, checks))

    @cached_property
    def identity(self) -> tuple[str, tuple[Expr, ...]]:
        """Equal for two graphs only if a kernel of one is a kernel of the other."""
        return self.fingerprint, tuple([t.body for t in self.tensors if unrounded(t.body) is not t.body])

    def __repr__(self) -> str:
        params = (f"{p.name}: {p.type_text if isinstance(p, Buffer) else p.dtype}" for p in self.params)
        lines = [f"def {self.name}({', '.join(params)}):"]
        for tensor in self.tensors:
            reductions = [node for node in postorder(tensor.body) if isinstance(node, Reduce | Scatter)]
            ranges = dict.fromkeys(f", {axis} < {axis.stop}" for node in reductions for axis in node.axes)
            lines.append(f"    {tensor}  # {tensor.buffer.type_text}{''.join(ranges)}")
        return "\n".join([*lines, f"    return {', '.join(output.name for output in self.outputs)}"])
