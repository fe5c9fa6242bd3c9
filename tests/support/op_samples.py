"""PyTorch's own samples of its operators (`op_db`), run through `wb.from_torch` and compared with eager."""

import warnings
from contextlib import contextmanager, suppress
from functools import cache, partial
from unittest.mock import patch

import torch
from torch.utils import _pytree as pytree

import workbench as wb
from workbench.pytorch.operators import OPERATORS

# Relative to an element's own size, and to the largest finite one of its tensor.
TOLERANCES = {
    torch.float64: (1e-5, 1e-6),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 8e-3),
}


@cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db

    return {entry.full_name: entry for entry in op_db}


def modes(entry):
    """Those of float32, int64, a 16-bit float and "gradient" that it supports, or else one of its types."""
    supported = entry.supported_dtypes("cpu")
    half = "float16" if torch.float16 in supported else "bfloat16"
    found = [name for name in ("float32", "int64", half) if getattr(torch, name) in supported]
    is_differentiable = entry.supports_autograd and torch.float32 in entry.supported_backward_dtypes("cpu")
    others = sorted(str(dtype).removeprefix("torch.") for dtype in supported)
    return found + ["gradient"] * is_differentiable if found else others[:1]


def samples(entry, mode):
    dtype = torch.float32 if mode == "gradient" else getattr(torch, mode)
    # PyTorch reads the whole stack, to find a test of its own and at each seeding. Under pytest that is slow.
    with (
        warnings.catch_warnings(action="ignore"),
        patch("inspect.stack", list),
        patch("traceback.format_stack"),
    ):
        return list(entry.sample_inputs("cpu", dtype, requires_grad=mode == "gradient"))


def as_function(entry, sample):
    """A function of the sample's tensors, which closes over its other arguments, and those tensors."""
    leaves, structure = pytree.tree_flatten(
        (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
    )
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    others, operator = [None if place in places else leaf for place, leaf in enumerate(leaves)], entry.op

    def function(*tensors):
        given = dict(zip(places, tensors))
        first, args, options = structure.unflatten([given.get(at, leaf) for at, leaf in enumerate(others)])
        return operator(first, *args, **options)

    return function, [leaves[place] for place in places]


def results(function, tensors, with_gradients):
    """What a function gives on copies, then its gradients for seeded weights, and then its arguments."""
    tensors = [x.detach().clone().requires_grad_(x.requires_grad and with_gradients) for x in tensors]
    found = pytree.tree_leaves(function(*tensors))
    sources = [x for x in tensors if x.requires_grad]
    outputs = [y for y in found if isinstance(y, torch.Tensor) and y.is_floating_point()]
    seeded = torch.Generator().manual_seed(0)
    weighted = [(y, torch.randn(y.shape, generator=seeded).to(y.dtype)) for y in outputs]
    weighted = [pair for pair in weighted if pair[0].requires_grad]
    gradients = [None] * len(sources)
    if sources and weighted:
        outputs, weights = zip(*weighted)
        gradients = torch.autograd.grad(outputs, sources, weights, allow_unused=True)
    return [*found, *(torch.zeros_like(x) if g is None else g for x, g in zip(sources, gradients)), *tensors]


def assert_same(actual, expected, precise=None):
    """Equal in shapes, types and values. A float may instead be near `precise()`, the result in float64."""
    assert len(actual) == len(expected), f"{len(actual)} results for {len(expected)}"
    for place, (ours, theirs) in enumerate(zip(actual, expected)):
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, f"result {place} is {ours} for {theirs}"
            continue
        ours, theirs = torch.as_tensor(ours).detach(), theirs.detach()
        kinds = [(x.dtype, tuple(x.shape)) for x in (ours, theirs)]
        assert kinds[0] == kinds[1], f"result {place} is {kinds[0]} for {kinds[1]}"
        near = _is_near(ours, theirs)
        if not near.all() and precise and ours.is_floating_point():
            near |= _is_near(ours, precise()[place].detach().to(ours.dtype))
        assert near.all(), f"result {place} has {ours[~near][:4].tolist()} for {theirs[~near][:4].tolist()}"


def _is_near(ours, theirs):
    if not ours.is_floating_point() or not ours.numel():
        return ours == theirs
    of_each, of_largest = TOLERANCES[ours.dtype]
    ours, theirs = ours.double(), theirs.double()
    largest = theirs.nan_to_num(0, 0, 0).abs().max().clamp(1, 1000).item()
    return torch.isclose(ours, theirs, of_each, of_largest * largest, equal_nan=True)


def compare(function, tensors, with_gradients=False, simulated=True):
    """Run a function in PyTorch and as a program. A difference raises.

    Unless `simulated`, it is enough that `.reference` agrees, which is quicker but gives floats as float64.
    """
    doubles = [x.double() if x.is_floating_point() else x for x in tensors]
    precise = cache(partial(results, function, doubles, with_gradients))
    expected, program = results(function, tensors, with_gradients), wb.from_torch(function)
    if not (simulated or with_gradients):
        with suppress(Exception):
            actual = map(torch.as_tensor, results(program.reference, tensors, False))
            rounded = [
                x.to(y.dtype) if x.is_floating_point() else x for x, y in zip(actual, expected, strict=True)
            ]
            return assert_same(rounded, expected, precise)
    assert_same(results(program, tensors, with_gradients), expected, precise)


def _without_ties(function, dim, x):
    """The values, and the elements at the positions: PyTorch leaves open which of equal ones it gives."""
    values, positions = function(x)
    return values, x.gather(dim, positions if positions.ndim == x.ndim else positions.unsqueeze(dim))


def outcome(entry, mode, sample, simulated=True):
    """One of "passed", "refused" and "fault", and the reason."""
    function, tensors = as_function(entry, sample)
    with warnings.catch_warnings(action="ignore"):
        try:
            results(function, tensors, mode == "gradient")
        except Exception as error:
            return "refused", f"PyTorch itself raises {type(error).__name__}"
        if entry.has_nondeterministic_output:  # as that of `empty`, whose shape and type still count
            function = partial(lambda given, *tensors: torch.zeros_like(given(*tensors)), function)
        if entry.name in ("topk", "kthvalue") and mode != "gradient":
            function = partial(_without_ties, function, sample.args[1] if len(sample.args) > 1 else -1)
        try:
            compare(function, tensors, mode == "gradient", simulated)
        except (wb.ProgramError, wb.ArgumentError) as error:
            reason = f"cannot {error.step} {error.culprit}: {error.reason}"
            return "fault" if "fault in workbench" in error.fix else "refused", reason
        except Exception as error:
            return "fault", f"{type(error).__name__}: {error}"
    return "passed", ""


@contextmanager
def operators_used():
    """Gives a set, which gathers the names of the table's entries that are called."""
    used = set()

    def noting(name, function, *args, **options):
        used.add(name)
        return function(*args, **options)

    with patch.dict(OPERATORS, {key: partial(noting, str(key), entry) for key, entry in OPERATORS.items()}):
        yield used
