"""PyTorch functions and modules as programs. PyTorch is imported when `from_torch` is first called.

program.py      `TorchProgram`, which users hold. It hands each kind of call to a plain `Program`.
backward.py     Its backward program, which PyTorch's autograd derives
delegation.py   What those two share
calls.py        A call's arguments, taken apart into run-time inputs and constants
weights.py      The tensors and the other Python state that a function reads without being given them
holders.py      Keeps fake tensors out of that state
modes.py        Autocast and PyTorch's other global modes, as they were at a call
capture.py      PyTorch's tracer, which gives an FX graph of ATen operators, forward or backward
pruning.py      Cuts that graph down to the results and updates, and refuses effects that a call cannot repeat
watcher.py      Sees each PyTorch call of the user's code during a trace
origins.py      The user's line and a name for each node of the graph
sizes.py        Symbolic sizes as PyTorch's SymInts, and its guards as preconditions
interpreter.py  Runs the FX graph on traced tensors, through the table in `operators/`
flat.py         The plain `Program` of one captured graph, whose parameters include the weights
adapter.py      Lets its kernels be called without the weights
gradients.py    The node that a call adds to autograd's graph
"""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from workbench.api import Program
from workbench.errors import SetupError


def from_torch(function_or_module: Callable[..., Any]) -> Program:
    """A Program with the parameters of a PyTorch function, or of a module's `forward`.

    Weights are read at each call. On tensors that need gradients it gives them, through `.backward`.
    """
    if find_spec("torch") is None:
        raise SetupError("use", "wb.from_torch", "PyTorch is not installed", "run `pip install torch`")
    from workbench.pytorch.program import TorchProgram

    if isinstance(function_or_module, Program):
        return function_or_module
    return TorchProgram(function_or_module)
