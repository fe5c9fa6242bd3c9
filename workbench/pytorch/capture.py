"""PyTorch's tracer, run on fake tensors. It gives an FX graph of ATen operators, with no mutation in it."""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.distributions import Distribution
from torch.fx.experimental import _config as shape_options
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from workbench.errors import Error, ProgramError
from workbench.frontend import Spec
from workbench.frontend.graph import Precondition
from workbench.frontend.source_lines import describe
from workbench.pytorch.exclusive_scans import delay_scans
from workbench.pytorch.modes import without_autocast
from workbench.pytorch.operators import decompositions, early_decompositions
from workbench.pytorch.origins import is_users
from workbench.pytorch.pruning import prune
from workbench.pytorch.sizes import SymbolicSizes
from workbench.pytorch.watcher import USE_WHERE, TraceWatcher, is_traceable
from workbench.pytorch.weights import TorchState, Weight

_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)


@dataclass(frozen=True)
class Captured:
    """An FX graph. Its placeholders are the inputs and then the weights.

    Its output is the tensors among the results, and then the new value of each placeholder in `updated`.
    """

    module: torch.fx.GraphModule
    weights: tuple[Weight, ...]  # only those that it uses
    structure: pytree.TreeSpec  # of what the function returned
    results: tuple[Any, ...]  # the leaves of that, with `torch.Tensor` in place of each tensor
    updated: tuple[int, ...]
    preconditions: tuple[Precondition, ...]
    tracked_weights: tuple[Weight, ...]  # those whose new values autograd would follow into the next call


# What is traced: a function of the inputs' stand-ins and, by their tensors' ids, those of the weights.
Traced = Callable[[Sequence[Any], Mapping[int, Any]], Any]


def capture(
    name: str,
    function: Traced,
    inputs: Sequence[Spec | type],
    state: TorchState,
    weight_specs: Mapping[int, Spec],
    keeps_updates: bool = True,
) -> Captured:
    """Trace a function. A weight has its own shape and dtype, unless `weight_specs` has others for its id."""

    def attempt() -> tuple[Captured, dict[int, torch.Tensor]]:
        unknown: dict[int, torch.Tensor] = {}
        try:
            with _tracing_modes():
                return _capture(function, inputs, state, weight_specs, keeps_updates, unknown), unknown
        except Error:
            raise
        except Exception as error:
            raise _explained(error, name) from error

    was_current = state.is_current()
    captured, unknown = attempt()
    if was_current and not state.is_current():  # the code changed a Python value, such as a counter
        if _as_text(attempt()[0]) != _as_text(captured):
            reason = "it changes a Python value that its result depends on, and Python runs only in a trace"
            raise ProgramError("trace", repr(name), reason, "keep that value in a buffer, or pass it in")
        state.refresh()
    # A real tensor that is not a known weight was written into the graph. That is right for one that the code
    # makes, as from a NumPy array. One that a second trace meets too is kept somewhere, so it is a weight.
    again = attempt()[1] if unknown else {}
    for tensor in (kept := [tensor for key, tensor in unknown.items() if key in again]):
        state.add(tensor, "weight")
    return attempt()[0] if kept else captured


def _capture(
    function: Traced,
    inputs: Sequence[Spec | type],
    state: TorchState,
    weight_specs: Mapping[int, Spec],
    keeps_updates: bool,
    unknown: dict[int, torch.Tensor],
) -> Captured:
    weights = [weight for weight in state.weights.values() if is_traceable(weight.tensor)]
    ids, sizes = [id(weight.tensor) for weight in weights], SymbolicSizes()
    returned: list[Any] = []
    stored: list[Any] = []
    tracked: list[Weight] = []

    def run(*given: Any) -> list[Any]:
        stand_ins = dict(zip(ids, given[len(inputs) :]))
        with state.swapped(stand_ins) as stores, TraceWatcher(state, stand_ins, sizes, unknown) as watcher:
            leaves, structure = pytree.tree_flatten(function(given[: len(inputs)], stand_ins))
            tensors = [watcher.stand_in(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        returned[:] = structure, tuple(map(_constant_or_marker, leaves))
        # An input that was changed in place is now another node than its placeholder.
        finals = [*given[: len(inputs)], *[stores.assigned.get(key, stand_ins[key]) for key in ids]]
        tracked[:] = [w for w, new in zip(weights, finals[len(inputs) :]) if getattr(new, "grad_fn", None)]
        stored[:] = [key for key, _ in stores.elsewhere]
        return [*tensors, *finals, *[tensor for _, tensor in stores.elsewhere]]

    def fake(like: Any) -> Any:
        if like is float:  # it has no example value, so code that needs one fails
            with sizes.environment.ignore_fresh_unbacked_symbols():
                return sizes.environment.create_unbacked_symfloat()
        dtype = getattr(torch, like.dtype.name) if isinstance(like, Spec) else like.dtype
        return torch.empty(sizes.shape(like.shape), dtype=dtype, device="cpu")

    described = [*inputs, *[weight_specs.get(key, weight.tensor) for key, weight in zip(ids, weights)]]
    with fake_tensor.FakeTensorMode(shape_env=sizes.environment):
        fakes = list(map(fake, described))
        module = make_fx(dispatch_functionalize(run, FunctionalTensorMode()), decompositions())(*fakes)
    used, updated = prune(module.graph, len(inputs), weights, stored, keeps_updates)
    delay_scans(module.graph)
    return Captured(
        module, used, returned[0], returned[1], updated, tuple(sizes.preconditions()), tuple(tracked)
    )


def _as_text(captured: Captured) -> str:
    graph = captured.module.graph
    literals = [getattr(captured.module, node.target).tolist() for node in graph.find_nodes(op="get_attr")]
    return f"{graph} {literals} {captured.results}"


@contextmanager
def _tracing_modes() -> Iterator[None]:
    """PyTorch's global modes as a trace needs them, whatever those of the call are."""
    with ExitStack() as stack:
        stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(without_autocast())
        # Around a call, `checkpoint` would otherwise take the trace's fake tensors for its own.
        stack.enter_context(_disable_saved_tensors_hooks_during_tracing())
        # Code under `torch.compile` is traced as it was written.
        stack.enter_context(torch._dynamo.config.patch(error_on_nested_fx_trace=False))
        # The transformer's fast path looks at the values of masks, and distributions at their parameters.
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        stack.callback(Distribution.set_default_validate_args, Distribution._validate_args)
        Distribution.set_default_validate_args(False)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        # The CPU's libraries are chosen by the sizes, which would leave guards that mean nothing here.
        stack.enter_context(torch.backends.nnpack.flags(enabled=False))
        stack.enter_context(torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None))
        # This makes batch norm's update of its statistics visible.
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(early_decompositions())
        # Without this, PyTorch would take every symbolic size to be at least 2.
        stack.enter_context(shape_options.patch(backed_size_oblivious=True))
        # Fake tensors log each error at length. We report it ourselves, or try again with constant floats.
        stack.callback(setattr, fake_tensor.log, "disabled", fake_tensor.log.disabled)
        fake_tensor.log.disabled = True
        yield


def _constant_or_marker(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return torch.Tensor
    if result is None or isinstance(result, int | float | str | torch.dtype):
        return result
    fix = "return tensors, or tuples, lists or dicts of them"
    raise ProgramError("return", f"a {type(result).__name__}", "a kernel cannot give one", fix)


def _explained(error: Exception, name: str) -> ProgramError:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    frames = [frame for frame in frames if frame.line]  # the tracer's own generated code has no text
    where = describe((frames[-1].filename, frames[-1].lineno or 0)) if frames else ""
    if isinstance(error, _DATA_DEPENDENT):
        reason = "a shape or a decision in Python depends on a tensor's values, which only the kernel knows"
        return ProgramError("trace", repr(name), reason, USE_WHERE, where)
    reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0].rstrip('.')}"
    return ProgramError("trace", repr(name), reason, "check that it runs in PyTorch on such arguments", where)
