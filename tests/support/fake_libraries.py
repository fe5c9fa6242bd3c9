"""The rest of CuPy that the GPU script's peers use, on the fake GPU: NumPy's functions, CUB, cuSPARSE and C.

Each stand-in takes and refuses what CuPy 14's source does. The C is compiled, and runs as PTX.
"""

import ctypes
import operator
import sys
import types
from functools import partial
from importlib.machinery import ModuleSpec

import numpy as np

import workbench as wb
from tests.support import fake_cupy
from tests.support.fake_cupy import ndarray

_ARITHMETIC = ("add", "sub", "mul", "truediv", "matmul")
_CUMSUM = 5


def _on_host(value):
    return (
        type(value)(map(_on_host, value))
        if isinstance(value, tuple | list)
        else getattr(value, "_values", value)
    )


def _lifted(function):
    def on_device(*args, **options):
        result = function(*_on_host(args), **options)
        return fake_cupy.asarray(result) if isinstance(result, np.ndarray | np.generic) else result

    if hasattr(function, "at"):
        on_device.at = _lifted(function.at)
    return on_device


def device_scan(x, op):
    assert isinstance(x, ndarray) and op == _CUMSUM
    with np.errstate(all="ignore"):  # it works in place, so timed runs soon overflow
        np.cumsum(x._values, out=x._values)
    return x


def device_histogram(x, y, bins):
    """`bins` is the number of levels, which go from 0 in steps of 1. The counters are 64 bits wide."""
    assert x.dtype.kind in "bui" and y.dtype == np.int64 and y.size == bins - 1
    y._values[...] = np.bincount(x._values, minlength=y.size)
    return y


class CsrMatrix:
    has_canonical_format = False

    def __init__(self, parts, shape):
        from scipy.sparse import csr_matrix

        assert all(isinstance(part, ndarray) and len(part.shape) == 1 for part in parts)
        self._matrix = csr_matrix(_on_host(parts), shape)

    def dot(self, x):
        return _lifted(self._matrix.dot)(x)


class ElementwiseKernel:
    """For inputs of one type `T`, and one output."""

    def __init__(self, inputs, output, operation, name):
        names, (kind, result) = [each.split()[1] for each in inputs.split(",")], output.split()
        assert not any(each in ("n", "i") or each.startswith("_") for each in (*names, result)), "reserved"
        assert kind == "int64"
        self._code = wb.from_cuda(
            "typedef float T;\n"
            f"__global__ void {name}({''.join(f'const T* _{x}, ' for x in names)}long long* _out, int n) {{\n"
            "const int i = blockIdx.x * blockDim.x + threadIdx.x;\nif (i >= n) return;\n"
            f"{''.join(f'const T {x} = _{x}[i];' for x in names)} long long& {result} = _out[i];\n"
            f"{operation}\n}}"
        )
        self._results = {}

    def __call__(self, *args):
        inputs = [np.ascontiguousarray(each) for each in np.broadcast_arrays(*_on_host(args))]
        if (key := b"".join(each.tobytes() for each in inputs)) not in self._results:  # timed runs repeat
            out = self._results[key] = np.empty(inputs[0].shape, np.int64)
            self._code.build(-(-out.size // 128), 128, target="sim")(*inputs, out, out.size)
        return fake_cupy.asarray(self._results[key])


def _erf(x):
    from scipy.special import erf

    return erf(x)


def _module(name, **contents):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(contents)


def install():
    """For the rest of this process, which has the fake CuPy already."""
    cupy = sys.modules["cupy"]

    def from_numpy(name):
        if name.startswith("_"):
            raise AttributeError(name)
        return _lifted(getattr(np, name))

    cupy.__getattr__, cupy.__spec__, cupy.__version__ = from_numpy, ModuleSpec("cupy", None), "fake"
    cupy.ElementwiseKernel = ElementwiseKernel
    cupy.RawKernel = lambda code, name: cupy.RawModule(code=code).get_function(name)
    cub = types.SimpleNamespace(
        device_scan=device_scan, device_histogram=device_histogram, CUPY_CUB_CUMSUM=_CUMSUM
    )
    _module("cupy.cuda", cub=cub)
    _module("cupyx.scipy.sparse", csr_matrix=CsrMatrix)
    _module("cupyx.scipy.special", erf=_lifted(_erf))

    for name in ("sum", "mean", "cumsum", "all"):
        setattr(ndarray, name, _lifted(getattr(np.ndarray, name)))
    for name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "lt"):
        setattr(ndarray, f"__{name}__", _lifted(getattr(np.ndarray, f"__{name}__")))
    ndarray.__iadd__ = lambda array, other: array.__setitem__(..., array + other) or array
    ndarray.__len__, ndarray.sort = _lifted(len), _lifted(operator.methodcaller("sort"))
    start = ndarray.__init__

    def with_copies(array, *args):
        start(array, *args)
        array.data.copy_from_device_async = partial(_copy, array.data.ptr)

    ndarray.__init__ = with_copies


def _copy(to, source, size):
    ctypes.memmove(to, source.ptr, size)
