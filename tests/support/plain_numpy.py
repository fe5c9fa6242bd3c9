"""Runs a random program's text one element at a time, in Python loops over NumPy scalars.

It shares no code with tracing, so it checks the front end and the reference, by which kernels are judged.
"""

import ast
from functools import partial, reduce
from itertools import product

import numpy as np

from tests.support.array_drafts import quietly
from tests.support.random_programs import REDUCERS

MOST_READS = 30_000


class NoVerdict(Exception):
    """The program reads too many elements for Python, or does what NumPy leaves to the processor."""


class Array(np.ndarray):
    """Both sides of a `where` are evaluated, so an element outside the array reads as zero."""

    reads = 0

    def __getitem__(self, key):
        Array.reads += 1
        if Array.reads > MOST_READS:
            raise NoVerdict
        try:
            return super().__getitem__(key)
        except IndexError:
            return self.dtype.type(0)

    @property
    def at(self):
        return _Updates(np.asarray(self))


class _Updates:
    def __init__(self, array, key=None):
        self.array, self.key = array, key

    def __getitem__(self, key):
        return _Updates(self.array, key)

    def __getattr__(self, op):
        def update(values):
            result = self.array.copy()
            ways = {
                "add": np.add.at,
                "max": np.maximum.at,
                "min": np.minimum.at,
                "set": np.ndarray.__setitem__,
            }
            # With a matrix of indices, np.add.at reads past the end of values that it should broadcast.
            ways[op](result, self.key, np.broadcast_to(values, result[self.key].shape).copy())
            return result.view(Array)

        return update


def _is_python(*values):
    return not any(isinstance(value, np.generic | np.ndarray) for value in values)


def _common(*values):
    """The values in the type that they promote to. Python's numbers stay Python's among themselves."""
    if _is_python(*values):
        return list(map(type(sum(values)) if any(type(x) is not bool for x in values) else bool, values))
    return list(map(np.result_type(*values).type, values))


def _choice(ufunc, a, b):
    return ufunc(a, b).item() if _is_python(a, b) else ufunc(a, b)


def _settled(states, step):
    """A function that gives a state the types which hold all these, and what `step` makes of them."""
    is_tuple = isinstance(states[0], tuple)

    def typed(state, like):
        return tuple(_common(*pair)[0] for pair in zip(state, like)) if is_tuple else _common(state, like)[0]

    like = reduce(typed, states)
    for _ in range(3):
        like = typed(like, step(like))
    return partial(typed, like=like)


def _as_data(state):
    """What a loop gives is no longer a Python number."""
    if isinstance(state, tuple):
        return tuple(map(_as_data, state))
    return np.float32(state) if type(state) is float else np.asarray(state)[()]


class Plain:
    """Stands for `wb`. A reduction gets its term as a function of its axes."""

    arange, full = staticmethod(np.arange), staticmethod(np.full)
    maximum, minimum = partial(_choice, np.maximum), partial(_choice, np.minimum)

    def __init__(self, dtypes):
        self.dtypes = dtypes

    @staticmethod
    def tf32(x):
        return ((np.float32(x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)

    def __getattr__(self, reducer):
        return partial(self.reduced, reducer)

    def astype(self, x, dtype):
        x = np.asanyarray(x)
        if x.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
            limits = np.iinfo(dtype)
            if not np.all((x > limits.min - 1) & (x < limits.max)):
                raise NoVerdict
        return x.astype(dtype) if x.ndim else np.asarray(x).astype(dtype)[()]

    def exp(self, x):
        return np.exp(x)

    def tanh(self, x):
        if np.tanh(x).dtype == np.float16:
            raise NoVerdict
        return float(np.tanh(x)) if _is_python(x) else np.tanh(x)

    def clip(self, x, low, high):
        return min(max(x, low), high)

    def where(self, test, a, b):
        return _common(a, b)[0 if test else 1]

    def axis(self, stop, name, start=0):
        return range(int(start), int(stop))

    def compute(self, shape, element, name):
        shape = np.atleast_1d(shape).astype(int).tolist()
        values = [element(*cell) for cell in np.ndindex(*shape)]
        return np.array(values, self.dtypes.get(name)).reshape(shape).view(Array)

    def reduced(self, reducer, term, *axes):
        dtype = np.asarray(term(*(k.start for k in axes))).dtype
        terms = np.array([term(*point) for point in product(*axes)], dtype)
        if reducer.startswith("arg"):
            return np.int64(axes[0].start + (getattr(terms, reducer)() if terms.size else 0))
        if reducer in ("sum", "prod") or terms.size:
            total = getattr(terms, reducer)()
        else:
            info = np.iinfo(dtype) if dtype.kind in "iu" else None
            ends = (info.min, info.max) if info else (-np.inf, np.inf) if dtype.kind == "f" else (False, True)
            total = dtype.type(ends[reducer == "min"])
        return total.item() if _is_python(term(*(k.start for k in axes))) else total

    def reduce(self, term, k, init, combine):
        typed = _settled([init, term(k.start)], lambda state: combine(state, state))
        return _as_data(reduce(combine, [typed(term(n)) for n in k], typed(init)))

    def iterate(self, step, state, limit, until):
        typed = _settled([state], step)
        state = typed(state)
        for _ in range(limit):
            if until and until(state):
                break
            state = typed(step(state))
        return _as_data(state)

    def scan(self, combine, tensors, axis):
        is_tuple = isinstance(tensors, tuple)
        parts = [np.moveaxis(np.array(x), axis, -1) for x in (tensors if is_tuple else [tensors])]
        for *line, n in np.ndindex(*parts[0].shape):
            p, q = (tuple(x[(*line, m)] for x in parts) for m in (n - 1, n))
            for x, value in zip(parts, (combine(p, q) if is_tuple else [combine(*p, *q)]) if n else []):
                x[(*line, n)] = value
        results = tuple(np.moveaxis(x, -1, axis).view(Array) for x in parts)
        return results if is_tuple else results[0]

    def top_k(self, array, k):
        array = np.asarray(array)
        places = np.zeros((*array.shape[:-1], k), np.int64)
        for row in np.ndindex(*array.shape[:-1]):
            keys = [(1, 0) if x != x else (0, x) for x in array[row].tolist()]
            places[row] = sorted(range(len(keys)), key=keys.__getitem__, reverse=True)[:k]
        return np.take_along_axis(array, places, -1).view(Array), places.view(Array)


class _Deferring(ast.NodeTransformer):
    """`wb.sum(term, k)` becomes `wb.sum(lambda k: term, k)`, and `x.astype(t)` becomes `wb.astype(x, t)`."""

    def visit_Call(self, call):
        self.generic_visit(call)
        name = getattr(call.func, "attr", None)
        if name in (*REDUCERS, "reduce") and ast.unparse(call.func.value) == "wb":
            term, *axes = map(ast.unparse, call.args)
            call.args[0] = ast.parse(f"lambda {', '.join(axes)}: {term}", mode="eval").body
        elif name == "astype":
            return ast.Call(ast.parse("wb.astype", mode="eval").body, [call.func.value, *call.args], [])
        return call


def plain_results(sample, graph):
    """The outputs, or None for `NoVerdict`, and for 16-bit floats, which NumPy rounds more often."""
    buffers = [*graph.inputs, *(tensor.buffer for tensor in graph.tensors)]
    if "float16" in sample.text or any(x.dtype.is_float and x.dtype.itemsize == 2 for x in buffers):
        return None
    scope = {"wb": Plain({x.name: x.dtype.numpy for x in buffers}), "np": np}
    exec(ast.unparse(_Deferring().visit(ast.parse(sample.text))), scope)
    Array.reads = 0
    try:
        with quietly():
            results = scope["program"](*(x if _is_python(x) else x.view(Array) for x in sample.arrays))
    except NoVerdict:
        return None
    return [np.asarray(x) for x in (results if graph.returns_tuple else [results])]
