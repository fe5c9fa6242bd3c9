"""The tensors and the other Python state that a function or module reads without being given them."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from workbench.api.free_names import FreeName
from workbench.api.snapshots import StateSnapshot, StateWalk, is_library_function
from workbench.errors import ProgramError
from workbench.pytorch import holders
from workbench.pytorch.calls import identifier
from workbench.pytorch.modes import TorchModes
from workbench.pytorch.origins import SITE_PACKAGES

_MODULE_INTERNALS = frozenset(vars(torch.nn.Module()))
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_WATCHED_INTERNALS = ("_parameters", "_buffers", "_modules", *_HOOKS)
_GLOBAL_HOOKS = [getattr(torch.nn.modules.module, f"_global{name}") for name in _HOOKS]
# Code that has one of these names may compute something else when gradients are recorded.
_ASKS_AUTOGRAD = frozenset(("requires_grad", "grad_fn", "is_grad_enabled", "register_hook"))


@dataclass(frozen=True, eq=False)
class Weight:
    """A module's parameter or buffer, or a tensor that a function closes over."""

    name: str
    tensor: torch.Tensor  # as it was when traced
    read: Callable[[], Any]  # gives the tensor that is in its place now
    is_registered: bool = False  # whether it is a module's parameter or buffer


class _TorchStateWalk(StateWalk):
    """Watches which tensor is in each place, but not its values, which every call reads anew."""

    def __init__(self, snapshot: StateSnapshot, trusts_packages: bool) -> None:
        super().__init__(snapshot)
        self.trusts_packages = trusts_packages  # whether installed packages' code and globals are fixed
        self.asks_autograd = False
        self.max_values = 10**5  # PyTorch's tracer is slow enough that comparing always pays
        self.tensors: list[torch.Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self.names: dict[int, str] = {}  # by id, from the variable or attribute that holds the object
        self.containers: dict[int, Any] = {}  # by id: where the code could store a tensor
        self.readers: dict[int, Callable[[], Any]] = {}

    def _visit(self, value: Any) -> None:
        is_code = isinstance(value, FunctionType | ModuleType | type)
        if not (is_code and self.trusts_packages and _is_installed(value)):
            super()._visit(value)
        elif isinstance(value, FunctionType):  # a decorator's closure holds the user's function
            self.pending += value.__closure__ or ()

    def _object(self, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        elif isinstance(value, torch.nn.Module):
            self._module(value)
        else:
            parent = self.names.get(id(value), "")
            items = (
                enumerate(value) if type(value) in (list, tuple) else getattr(value, "__dict__", {}).items()
            )
            for key, item in value.items() if isinstance(value, dict) else items:
                self.names.setdefault(id(item), f"{parent}_{key}")
            if isinstance(value, dict | list):
                self.containers[id(value)] = value
            super()._object(value)

    def _module(self, module: torch.nn.Module) -> None:
        """Leave out the hooks that neither pass runs, which would make each call slower."""
        if isinstance(module, torch.jit.ScriptModule):
            reason, fix = "TorchScript hides its weights and code", "pass the module that it was made from"
            raise ProgramError("trace", f"a {type(module).__name__}", reason, fix)
        if not self.modules:
            self.pending += _GLOBAL_HOOKS
        self.modules.append(module)
        attributes = vars(module)
        self._namespace(attributes, _MODULE_INTERNALS.__contains__)
        self.pending.append(type(module))
        for name in _WATCHED_INTERNALS:
            if isinstance(attributes.get(name), dict):
                self._namespace(attributes[name], lambda _: False)
        for name, value in attributes.items():
            self.names.setdefault(id(value), name)

    def _function(self, function: FunctionType) -> None:
        if not is_library_function(function):
            self.containers |= {id(x): x for x in (function.__globals__, *(function.__closure__ or ()))}
            self.asks_autograd |= _mentions(function.__code__, _ASKS_AUTOGRAD)
        super()._function(function)

    def _resolve(self, free: FreeName, function: FunctionType, cells: dict[str, CellType]) -> Any:
        value = super()._resolve(free, function, cells)
        if isinstance(value, torch.Tensor) or id(value) not in self.names:
            self.names[id(value)] = free.name
        return value

    def _follow(self, value: Any, accesses: Any) -> Any:
        if isinstance(value, dict | list):
            self.containers[id(value)] = value
        # `W.T` is computed from the tensor, and `self.conv.weight` is named after its module.
        return (
            value if isinstance(value, torch.Tensor | torch.nn.Module) else super()._follow(value, accesses)
        )

    def _look_up(self, function: Callable[..., Any], owner: Any, key: Any) -> Any:
        value = super()._look_up(function, owner, key)
        if isinstance(value, torch.Tensor):
            self.names.setdefault(id(value), str(key))
            self.readers.setdefault(id(value), partial(function, owner, key, value))
        return value


class TorchState(StateSnapshot):
    """A snapshot of what can be reached from `roots`, with the modules and tensors among it."""

    def __init__(self, roots: Iterable[Any], modes: TorchModes) -> None:
        self._roots, self.modes = list(roots), modes
        walk = self._walk()
        self.asks_autograd = walk.asks_autograd  # whether the trace depends on what requires a gradient
        self.modules = list({id(part): part for module in walk.modules for part in module.modules()}.values())
        self._containers = walk.containers
        self.module_names: dict[int, str] = {}  # by id
        self.weights: dict[int, Weight] = {}  # by the tensor's id, so tied weights are one
        children = {id(child) for module in walk.modules for child in module.children()}
        for root in walk.modules:
            if id(root) not in children:
                prefix = "" if root is self._roots[0] else walk.names.get(id(root), "").removeprefix("self")
                self._add_modules(root, prefix)
        for tensor in sorted(walk.tensors, key=lambda tensor: walk.names.get(id(tensor), "")):
            self.add(tensor, walk.names.get(id(tensor), "weight"), walk.readers.get(id(tensor)))

    def refresh(self) -> None:
        """Take the state as it is now to be the current one."""
        self._walk()

    def _walk(self) -> _TorchStateWalk:
        """Record the state. A package of models may be too large to follow, and then only its objects are."""
        for trusts_packages in (False, True):
            super().__init__(self._roots, walk := _TorchStateWalk(self, trusts_packages))
            if self.is_complete:
                break
        return walk

    def add(self, tensor: torch.Tensor, name: str, read: Callable[[], Any] | None = None) -> None:
        self.weights.setdefault(id(tensor), Weight(identifier(name), tensor, read or (lambda: tensor)))

    def _add_modules(self, root: torch.nn.Module, prefix: str) -> None:
        for path, module in root.named_modules(prefix=prefix):
            self.module_names.setdefault(id(module), path and identifier(path))
            for holder in _holders(module):
                for key, value in holder.items():
                    if isinstance(value, torch.Tensor):
                        name, read = identifier(f"{path}.{key}"), partial(holder.get, key, value)
                        self.weights.setdefault(
                            id(value), Weight(name, value, read, holder is not vars(module))
                        )

    def swapped(self, stand_ins: Mapping[int, Any]) -> AbstractContextManager[holders.Stores]:
        """See `holders.swapped`."""
        in_modules = {id(holder): holder for module in self.modules for holder in _holders(module)}
        others = [holder for key, holder in self._containers.items() if key not in in_modules]
        return holders.swapped(list(in_modules.values()), others, stand_ins)


def _mentions(code: CodeType, names: frozenset[str]) -> bool:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return not names.isdisjoint(code.co_names) or any(_mentions(part, names) for part in inner)


def _is_installed(code: Any) -> bool:
    return (getattr(inspect.getmodule(code), "__file__", None) or "").startswith(SITE_PACKAGES)


def _holders(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    return module._parameters, module._buffers, vars(module)
