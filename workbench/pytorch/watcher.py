"""What happens at each PyTorch call of the user's code while it is traced."""

import sys
from collections.abc import Mapping
from traceback import walk_stack
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from workbench.errors import ProgramError
from workbench.pytorch.assignments import assign
from workbench.pytorch.calls import TorchCall
from workbench.pytorch.holders import is_fake
from workbench.pytorch.operators import fill_diagonal
from workbench.pytorch.origins import NodeOrigin, current_origin
from workbench.pytorch.sizes import SymbolicSizes, guard_squeeze
from workbench.pytorch.weights import TorchState

_READS_VALUES = ("item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__")
USE_WHERE = "choose with torch.where, and keep values as tensors"


class TraceWatcher(TorchFunctionMode):
    """Sees each PyTorch call of the user's code, swaps weights for their stand-ins, and notes origins."""

    def __init__(
        self, state: TorchState, stand_ins: Mapping[int, Any], sizes: SymbolicSizes, unknown: dict[int, Any]
    ) -> None:
        super().__init__()
        self.unknown = unknown  # it gets the real tensors that are not known weights, by id
        self.state, self.stand_ins, self.sizes = state, stand_ins, sizes
        self.tracer, self.origin = get_proxy_mode().tracer, NodeOrigin()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        origin = current_origin(function, self.state.module_names, TorchCall.apply.__code__)
        self.switch_to(origin)
        if origin.function in ("repr", "format"):
            return f"<a traced tensor of shape {tuple(args[0].shape)}>"
        if function in (torch.Tensor.grad.__get__, torch.Tensor.backward, torch.autograd.backward):
            reason, fix = (
                "a program has no `.grad` to read or fill",
                "do that outside, or pass the gradient in",
            )
            raise ProgramError("trace", f"`{origin.function}`", reason, fix, origin.line)
        if getattr(function, "__name__", "") in _READS_VALUES and not _is_literal(args[0]):
            if any(
                frame.f_code.co_name == "_detect_is_causal_mask" for frame, _ in walk_stack(sys._getframe())
            ):
                return False  # `nn.Transformer` only looks for a short cut, and otherwise applies the mask
            reason = "Python needs it while tracing, and only the kernel knows it"
            raise ProgramError("read", "a tensor's value in Python", reason, USE_WHERE, origin.line)
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.stand_in, (args, kwargs or {}))
        # Every trace is on the CPU, so that a program has one graph wherever its arrays are.
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        if function is torch.Tensor.to:
            args = [torch.device("cpu") if isinstance(arg, str | torch.device) else arg for arg in args]
        if function is torch.Tensor.cuda:
            return args[0]
        if function == torch.Tensor.data.__set__:
            return _assign_data(args[0], args[1], origin.line)
        if function is torch.Tensor.fill_diagonal_:
            function = fill_diagonal
        if function is torch.Tensor.__setitem__:
            function = assign
        if origin.function == "squeeze":
            guard_squeeze(*args, **kwargs)
        result = self.state.modes.call(function, origin.function, args, kwargs)
        self.switch_to(origin)
        for place, tensor in enumerate(pytree.tree_leaves(result)):
            if isinstance(tensor, FunctionalTensor):
                self._note_result(tensor, origin, place)
        return result

    def _note_result(self, tensor: FunctionalTensor, origin: NodeOrigin, place: int) -> None:
        """Mark the node that a call's result is, and have its backward pass come from the same line."""
        traced = get_proxy_slot(torch._from_functional_tensor(tensor.elem), self.tracer, None)
        if traced and traced.proxy.node.meta.get("origin") is origin:
            traced.proxy.node.meta["held_as"] = origin, place
        if tensor.grad_fn and not tensor.grad_fn.metadata:
            backward = tensor.grad_fn.metadata["origin"] = origin._replace(is_backward=True)
            tensor.grad_fn.register_prehook(lambda _: self.switch_to(backward))

    def switch_to(self, origin: NodeOrigin) -> None:
        """Put the nodes and guards that are new down to the origin so far, and go on with another."""
        for node in reversed(self.tracer.graph.nodes):
            if "origin" in node.meta:
                break
            node.meta["origin"] = self.origin
        self.sizes.note_line(self.origin.line or origin.line)
        self.origin, self.sizes.environment.function = origin, origin.function

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_fake(tensor):
            return tensor
        if id(tensor) not in self.stand_ins:
            if not is_traceable(tensor):
                reason = f"it is a {type(tensor).__name__} with layout {tensor.layout} and {tensor.dtype}"
                fix = "use plain dense tensors, and run a lazy module once in PyTorch first"
                raise ProgramError("use", "a weight", reason, fix, self.origin.line)
            self.unknown[id(tensor)] = tensor
            return torch.ops.aten.lift_fresh_copy(tensor)
        if self.stand_ins[id(tensor)].requires_grad and not torch._C._is_fwd_grad_enabled():
            name = self.state.weights[id(tensor)].name  # only an autograd.Function turns that flag off
            reason, fix = "an autograd.Function gets it from outside", "make it a parameter of a module"
            raise ProgramError("differentiate by", repr(name), reason, fix, self.origin.line)
        return self.stand_ins[id(tensor)]


def is_traceable(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _assign_data(tensor: torch.Tensor, new: torch.Tensor, line: str) -> None:
    """`tensor.data = new` in a form that the tracer sees. Older views keep the old values."""
    if (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
        reason = "the new value has another shape or type"
        raise ProgramError("assign to", "`.data`", reason, "do that outside the function", line)
    with torch.no_grad():
        tensor.set_(new.detach())


def _is_literal(tensor: Any) -> bool:
    """Whether the tracer knows its value, as it does that of `torch.tensor(2.0)`."""
    if isinstance(tensor, FunctionalTensor):
        return torch._from_functional_tensor(tensor.elem).constant is not None
    return not isinstance(tensor, torch.Tensor)
