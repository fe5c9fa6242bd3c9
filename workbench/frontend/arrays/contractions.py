"""Sums of products: `@`, `einsum` and their kin. Each labels its operands' axes, and calls `_contract`."""

import operator
import string
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from functools import reduce
from itertools import combinations, pairwise
from typing import Any, NamedTuple

import numpy as np

from workbench.arith import prove
from workbench.errors import ProgramError
from workbench.frontend.arrays.definition import Cell, derive
from workbench.frontend.arrays.dispatch import implements, unsupported
from workbench.frontend.arrays.joining import pad
from workbench.frontend.arrays.operands import as_tensor, as_type, type_of
from workbench.frontend.arrays.reductions import reduce_with, reduction_axes
from workbench.frontend.arrays.shapes import (
    axes_of,
    axis_of,
    joint_extent,
    require,
    same_extent,
    shown,
    stretched,
    volume,
)
from workbench.frontend.arrays.views import maybe_view_of, ravel, with_rank
from workbench.frontend.range_checks.requirements import Complaint
from workbench.frontend.tensors import Tensor
from workbench.frontend.trace_state import default_loops
from workbench.ir import ONE, DType, Expr, as_dtype

Labels = Sequence[Hashable]  # one for each axis. A letter also names its loop.


class Factor(NamedTuple):
    """An operand of a contraction."""

    tensor: Tensor
    labels: Labels


def _contract(factors: Sequence[Factor], output: Labels, hint: str, dtype: Any = None) -> Tensor:
    """Multiply the factors, and sum over the labels that the output lacks. An axis of length 1 stretches."""
    wanted = type_of(*(factor.tensor for factor in factors)) if dtype is None else as_dtype(dtype)
    sizes: dict[Hashable, Expr] = {}
    shapes = [factor.tensor.extents for factor in factors]
    for tensor, labels in factors:
        for label, extent in zip(labels, tensor.extents):
            sizes[label] = joint_extent(sizes.get(label, ONE), extent, "contract", *shapes)

    def needed(group: Sequence[int]) -> Labels:
        """The labels of these factors that the output or another factor has."""
        others = {label for n, factor in enumerate(pending) if n not in group for label in factor.labels}
        return [
            label for label in _labels_of([pending[n] for n in group]) if label in others or label in output
        ]

    def cost(pair: Sequence[int]) -> tuple[int, int]:
        return volume(map(sizes.__getitem__, _labels_of([pending[n] for n in pair]))), volume(
            map(sizes.__getitem__, needed(pair))
        )

    pending = list(factors)
    for n, factor in enumerate(factors if len(factors) > 1 else ()):  # sum early what only one factor has
        if len(labels := needed([n])) < len(set(factor.labels)):
            pending[n] = Factor(_sum_of_products([factor], labels, sizes, wanted, "sum"), labels)
    while len(pending) > 2:  # the cheapest pair first, and of equal ones that with the smallest result
        pair = min(combinations(range(len(pending)), 2), key=cost)
        product = _sum_of_products([pending[n] for n in pair], needed(pair), sizes, wanted, hint)
        pending = [Factor(product, needed(pair)), *(x for n, x in enumerate(pending) if n not in pair)]
    return _sum_of_products(pending, output, sizes, wanted, hint)


def _labels_of(factors: Sequence[Factor]) -> Labels:
    return list(dict.fromkeys(label for factor in factors for label in factor.labels))


def _sum_of_products(
    factors: Sequence[Factor], output: Labels, sizes: Mapping[Hashable, Expr], dtype: DType, hint: str
) -> Tensor:
    labels = _labels_of(factors)
    summed = [label for label in labels if label not in output]
    has_letters = any(isinstance(label, str) for label in labels)
    loops = reduction_axes([sizes[x] for x in summed], list(map(str, summed)) if has_letters else None)
    spare = (name for name in default_loops(len(output) + len(labels)) if name not in labels)
    names = [label if isinstance(label, str) else next(spare) for label in output] if has_letters else None

    def element(cell: Cell) -> Any:
        at = dict(zip([*output, *summed], [*cell, *(loop.typed.expr for loop in loops)]))
        reads = [x.element_at(stretched([at[label] for label in own], x.extents)) for x, own in factors]
        term = reduce(operator.mul, [as_type(read, dtype) for read in reads])
        return as_type(reduce_with("sum", term, loops), dtype) if loops else term

    is_view = len(factors) == 1 and not summed
    return derive([sizes[label] for label in output], element, hint, view=is_view, loops=names)


def _pair(a: Tensor, b: Tensor, first: Sequence[int], second: Sequence[int], name: str) -> None:
    """Require that the axes to be summed over have equal lengths."""
    if not (a.ndim and b.ndim) and name != "tensordot":
        raise ProgramError("trace", f"np.{name} of a number", "it needs arrays", "multiply with *")
    for left, right in zip(first, second):
        same_extent(a.extents[left], b.extents[right], "multiply", a.extents, b.extents)


def _batch(rank: int) -> list[Hashable]:
    """Labels for axes that broadcast, which therefore count from the end."""
    return [*range(-rank, 0)]


@implements(np.matmul, np.linalg.matmul)
def matmul(x1: Any, x2: Any, /, dtype: Any = None) -> Tensor:
    a, b = as_tensor(x1), as_tensor(x2)
    _pair(a, b, [-1], [-min(b.ndim, 2)], "matmul")
    row, inner, column = range(3)
    rows, columns = [row] * (a.ndim > 1), [column] * (b.ndim > 1)
    factors = [
        Factor(a, [*_batch(a.ndim - 2), *rows, inner]),
        Factor(b, [*_batch(b.ndim - 2), inner, *columns]),
    ]
    return _contract(factors, [*_batch(max(a.ndim, b.ndim) - 2), *rows, *columns], "matmul", dtype)


@implements(np.vecdot, np.linalg.vecdot)
def _vecdot(x1: Any, x2: Any, /, axis: Any = -1, dtype: Any = None) -> Tensor:
    tensors = as_tensor(x1), as_tensor(x2)
    places = [axis_of(axis, x.ndim) for x in tensors]
    _pair(*tensors, places[:1], places[1:], "vecdot")
    factors = [
        Factor(x, [*_batch(x.ndim - 1)[:n], 0, *_batch(x.ndim - 1)[n:]]) for x, n in zip(tensors, places)
    ]
    return _contract(factors, _batch(max(x.ndim for x in tensors) - 1), "dot", dtype)


@implements(getattr(np, "matvec", None))
def _matvec(x1: Any, x2: Any, /) -> Tensor:
    if as_tensor(x1).ndim < 2:
        raise unsupported("this np.matvec", "it takes a matrix and a vector")
    return _vecdot(x1, np.expand_dims(as_tensor(x2), -2))


@implements(getattr(np, "vecmat", None))
def _vecmat(x1: Any, x2: Any, /) -> Tensor:
    return _matvec(as_tensor(x2).mT, x1)


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    given = (range(-axes, 0), range(axes)) if hasattr(axes, "__index__") and not np.ndim(axes) else axes
    first, second = axes_of(given[0], a.ndim), axes_of(given[1], b.ndim)
    if len(first) != len(second):
        raise ProgramError("contract", f"the axes {axes}", "their numbers differ", "pair each axis with one")
    _pair(a, b, first, second, "tensordot")
    labels = [first[second.index(n)] if n in second else a.ndim + n for n in range(b.ndim)]
    output = [label for label in (*range(a.ndim), *labels) if label not in first]
    return _contract([Factor(a, range(a.ndim)), Factor(b, labels)], output, "dot")


@implements(np.dot)
def dot(a: Any, b: Any) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    return tensordot(a, b, (-1, -min(b.ndim, 2)) if a.ndim and b.ndim else 0)


@implements(np.linalg.multi_dot)
def _multi_dot(arrays: Any) -> Tensor:
    tensors = [as_tensor(x) for x in arrays]
    if len(tensors) == 2:
        return dot(*tensors)
    if len(tensors) < 2 or any(x.ndim != 2 for x in tensors[1:-1]) or {x.ndim for x in tensors} - {1, 2}:
        raise unsupported(
            "this np.linalg.multi_dot", "it takes several matrices, with a vector only at an end"
        )
    for a, b in pairwise(tensors):
        _pair(a, b, [-1], [0], "linalg.multi_dot")
    labels = [[n, n + 1][-x.ndim :] if n == 0 else [n, n + 1][: x.ndim] for n, x in enumerate(tensors)]
    output = [*labels[0][:-1], *labels[-1][1:]]
    return _contract(list(map(Factor, tensors, labels)), output, "dot")


@implements(np.inner)
def _inner(a: Any, b: Any, /) -> Tensor:
    a, b = as_tensor(a), as_tensor(b)
    return tensordot(a, b, (-1, -1) if a.ndim and b.ndim else 0)


@implements(np.vdot)
def _vdot(a: Any, b: Any, /) -> Tensor:
    return dot(ravel(a), ravel(b))


@implements(np.outer)
def _outer(a: Any, b: Any) -> Tensor:
    return tensordot(ravel(a), ravel(b), 0)


@implements(np.linalg.outer)
def _outer_of_vectors(x1: Any, x2: Any, /) -> Tensor:
    if any(as_tensor(x).ndim != 1 for x in (x1, x2)):
        raise unsupported("this np.linalg.outer", "it takes two vectors")
    return _outer(x1, x2)


@implements(np.correlate)
def _correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    signal, taps = as_tensor(a), as_tensor(v)
    if (signal.ndim, taps.ndim) != (1, 1) or mode not in ("valid", "same", "full"):
        raise unsupported("this correlation", "it takes two vectors, and the mode 'valid', 'same' or 'full'")
    if prove(signal.extents[0] < taps.extents[0]):
        return _correlate(taps, signal, mode)[::-1].copy()
    complaint = Complaint("slide", "a filter", "it is empty, or longer than the signal", "check the shapes")
    require(taps.extents[0] - 1, complaint)
    require(signal.extents[0] - taps.extents[0], complaint)
    (length,) = taps.shape
    widths = {"valid": 0, "same": (length // 2, (length - 1) // 2), "full": length - 1}[mode]
    padded = signal if mode == "valid" else pad(signal, widths)
    return matmul(np.lib.stride_tricks.sliding_window_view(padded, length), taps)


@implements(np.convolve)
def _convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    signal, taps = with_rank(a, 1), with_rank(v, 1)
    is_swapped = prove(signal.extents[0] < taps.extents[0])
    return _correlate(taps, signal[::-1], mode) if is_swapped else _correlate(signal, taps[::-1], mode)


@implements(np.einsum)
def einsum(*operands: Any, dtype: Any = None, optimize: Any = False, order: str = "K") -> Tensor:
    """`optimize` changes nothing: the operands are always contracted in pairs."""
    subscripts, *given = operands if isinstance(operands[0], str) else _with_subscripts(operands)
    tensors = [as_tensor(x) for x in given]
    inputs, arrow, result = subscripts.replace(" ", "").partition("->")

    def refuse(reason: str) -> ProgramError:
        culprit = f"np.einsum({subscripts!r}) on the shapes {shown(*(x.extents for x in tensors))}"
        return ProgramError("trace", culprit, reason, "give each operand one letter for each axis")

    def labels_of(term: str, rank: int) -> list[Hashable]:
        before, dots, after = term.partition("...")
        if not set(before + after) <= set(string.ascii_letters):
            raise refuse(f"{term!r} is not letters with at most one '...'")
        labels = [*before, *_batch(rank - len(before + after) if dots else 0), *after]
        if len(labels) != rank:
            raise refuse(f"{term!r} does not stand for {rank} axes")
        return labels

    if len(terms := inputs.split(",")) != len(tensors):
        raise refuse(f"it has subscripts for {len(terms)} operands")
    factors = [Factor(x, labels_of(term, x.ndim)) for x, term in zip(tensors, terms)]
    for tensor, labels in factors:
        for label, extent in zip(labels, tensor.extents):
            same_extent(extent, tensor.extents[labels.index(label)], "take a diagonal of", tensor.extents)
    counts = Counter(label for factor in factors for label in factor.labels)
    result = (
        result
        if arrow
        else "..." + "".join(sorted(x for x, n in counts.items() if isinstance(x, str) and n == 1))
    )
    if "..." not in result and any(isinstance(label, int) for label in counts):
        raise refuse("the output has no '...' for the axes that have no letter")
    output = labels_of(result, len(result.replace("...", "")) + sum(isinstance(x, int) for x in counts))
    if len(set(output)) != len(output) or not set(output) <= counts.keys():
        raise refuse("each letter of the output must occur once there, and in an operand")
    contracted = _contract(factors, output, "einsum", dtype)
    is_view = len(tensors) == 1 and len(output) == len(counts)
    return maybe_view_of(tensors[0], contracted) if is_view else contracted


def _with_subscripts(operands: Sequence[Any]) -> list[Any]:
    """The arguments of `einsum(A, [0, 1], B, [1, 2], [0, 2])` in the form that has letters."""
    letters = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase)) | {...: "..."}
    lists = [*operands[1::2], *(operands[-1:] if len(operands) % 2 else ())]
    if not all(label in letters for labels in lists for label in labels):
        raise unsupported("np.einsum with these labels", "each must be a number from 0 to 51, or `...`")
    terms = ["".join(letters[label] for label in labels) for labels in lists]
    count = len(operands) // 2
    return ["->".join([",".join(terms[:count]), *terms[count:]]), *operands[: 2 * count : 2]]
