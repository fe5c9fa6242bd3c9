"""A stand-in for CuPy and the driver, with only the parts of CuPy 14's interface that launches use.

Arrays live in host memory. A launch is held to the rules of a real one (parameter widths, launch shape,
shared-memory opt-in, device, alignment), and then runs the kernel's IR on the simulator, straight on the
addresses that it was given. Nothing is compiled: the "cubin" is the source text.
"""

import ctypes
import math
import sys
import types
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from workbench import cuda, ir, sim
from workbench.runtime import devices, timing

ATTRIBUTES = {
    "MultiProcessorCount": 132,
    "MaxSharedMemoryPerBlockOptin": 232448,
    "MaxSharedMemoryPerMultiprocessor": 233472,
    "MaxThreadsPerBlock": 1024,
    "MaxThreadsPerMultiProcessor": 2048,
    "MaxBlocksPerMultiprocessor": 32,
    "MaxRegistersPerMultiprocessor": 65536,
    **{"MaxBlockDimX": 1024, "MaxBlockDimY": 1024, "MaxBlockDimZ": 64},
    **{"MaxGridDimX": 2**31 - 1, "MaxGridDimY": 65535, "MaxGridDimZ": 65535},
    "L2CacheSize": 4096,
    "ClockRate": 1_980_000,
    "MemoryClockRate": 2_619_000,
    "GlobalMemoryBusWidth": 5120,
}


@dataclass
class Card:
    """What has happened on the fake GPUs."""

    device: int = 0
    stream: int = 0
    clock_ms: float = 0.0
    launches: list = field(default_factory=list)
    log: list = field(default_factory=list)  # "launch", "record", "flush", "hold", "wait", "copy", "allocate"
    rendered: dict = field(default_factory=dict)  # source text -> (functions, Source)
    kernel_ms: float = 0.01


card = Card()


class CUDADriverError(RuntimeError):
    pass


class ndarray:
    def __init__(self, values, device=None):
        self._values, self._device = values, card.device if device is None else device
        self.data = types.SimpleNamespace(
            ptr=values.ctypes.data if values.size else 0, device_id=self._device
        )
        self.shape, self.strides, self.dtype, self.flags = (
            values.shape,
            values.strides,
            values.dtype,
            values.flags,
        )
        self.size, self.itemsize, self.nbytes = values.size, values.itemsize, values.nbytes

    device = property(lambda self: Device(self._device))
    T = property(lambda self: ndarray(self._values.T, self._device))

    def __array__(self, *args, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __getitem__(self, key):
        parts = key if isinstance(key, tuple) else (key,)
        parts = tuple(part._values if isinstance(part, ndarray) else part for part in parts)
        return ndarray(
            self._values[parts if any(part is ... for part in parts) else (*parts, ...)], self._device
        )

    def __setitem__(self, key, values):
        if isinstance(values, np.ndarray):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        card.log.append("copy")
        self._values[key] = getattr(values, "_values", values)

    def copy(self, order="C"):
        return asarray(self._values)

    def astype(self, dtype, copy=True):
        return asarray(self._values.astype(dtype))

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape), self._device)

    def get(self):
        card.log.append("wait")
        return self._values.copy()

    def item(self):
        return self.get().item()

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "version": 3}


def empty(shape, dtype=float):
    """As from CuPy's pool: on a 512-byte boundary, and holding rubbish."""
    card.log.append("allocate")
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.full(size + 512, 0xA5, np.uint8)
    start = -raw.ctypes.data % 512
    return ndarray(raw[start : start + size].view(dtype).reshape(shape))


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    array._values[...] = 0
    return array


def asarray(values):
    if isinstance(values, ndarray):
        return values
    if interface := getattr(values, "__cuda_array_interface__", None):
        return ndarray(np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=values)))
    values = np.asarray(values)
    card.log.append("copy")
    array = empty(values.shape, values.dtype)
    array._values[...] = values
    return array


class Generator:
    def __init__(self, seed):
        self._random = np.random.default_rng(seed)

    def random(self, size, dtype):
        return asarray(self._random.random(size, dtype))

    def integers(self, low, high, size):
        return asarray(self._random.integers(low, high, size))


class Device:
    attributes, compute_capability = ATTRIBUTES, "90"

    def __init__(self, device=None):
        self.id = card.device if device is None else device

    def __enter__(self):
        self._previous, card.device = card.device, self.id

    def __exit__(self, *error):
        card.device = self._previous


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        self._previous, card.stream = card.stream, self.ptr
        return self

    def __exit__(self, *error):
        card.stream = self._previous

    def synchronize(self):
        card.log.append("wait")


class Event:
    def record(self):
        card.log.append("record")
        self.at = card.clock_ms

    def synchronize(self):
        card.log.append("wait")


class Function:
    def __init__(self, text, name):
        self.text, self.name, self.device = text, name, card.device
        self.ptr, self.max_dynamic_shared_size_bytes = self, 48 * 1024

    def __call__(self, grid, block, args, shared_mem=0, stream=None):
        assert type(grid) is tuple and type(block) is tuple
        if self.device != card.device:
            raise CUDADriverError("CUDA_ERROR_INVALID_HANDLE")
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        if self.name == "flush_and_hold":
            card.log.append("flush" if args[1] else "hold")
            card.clock_ms += 1
            return
        functions, source = card.rendered[self.text]
        number = source.entries.index(self.name)
        function = functions[number]
        assert len(args) == len(function.params) + source.takes_fault_flag[number]
        assert shared_mem == source.dynamic_shared_bytes[number]
        values = _unpack(function, args)
        assert grid + block == tuple(ir.evaluate_size(n, values) for n in function.grid + function.block)
        assert min(grid + block) > 0
        used = card.stream if stream is None else stream.ptr
        card.launches.append(types.SimpleNamespace(function=function, stream=used, device=card.device))
        card.log.append("launch")
        card.clock_ms += card.kernel_ms
        try:
            sim.run(function, values)
        except sim.Fault as fault:
            if fault.kind != "index":
                raise
            known = source.checked_tensors
            _at(args[-1], (1,), np.int32)[0] = known.index(fault.buffer) + 1 if fault.buffer in known else 1


def _at(pointer, shape, dtype):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not size:
        return np.empty(shape, dtype)
    address = pointer.data.ptr if isinstance(pointer, ndarray) else pointer
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


def _unpack(function, args):
    values = {}
    for param, arg in zip(function.params, args):
        if isinstance(param, ir.Var):
            dtype = (
                np.dtype(f"int{function.index_bits or 64}") if param.dtype is ir.INDEX else param.dtype.numpy
            )
            assert isinstance(arg, np.generic) and arg.itemsize == dtype.itemsize, (param, arg)
            values[param.name] = arg.view(dtype)
    for param, arg in zip(function.params, args):
        if isinstance(param, ir.Buffer):
            shape = [max(ir.evaluate_size(extent, values), 0) for extent in param.shape]
            array = values[param.name] = _at(arg, shape, param.dtype.numpy)
            assert not array.size or param.name in function.misaligned or array.ctypes.data % 16 == 0, param
    return values


class Module:
    def load(self, cubin):
        assert type(cubin) is bytes
        self._text = cubin.decode()

    def get_function(self, name):
        return Function(self._text, name)


class RawModule(Module):
    def __init__(self, *, code, options=()):
        self._text = code


def _set_attribute(function, attribute, value):
    assert attribute == 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    function.max_dynamic_shared_size_bytes = value


def _module():
    space = types.SimpleNamespace
    cupy = types.ModuleType("cupy")
    vars(cupy).update(ndarray=ndarray, empty=empty, zeros=zeros, asarray=asarray, RawModule=RawModule)
    cupy.asnumpy, cupy.random = ndarray.get, space(default_rng=Generator)

    def current_device():
        """None once this module is gone, so that what a program learned from it matches no later call."""
        return card.device if sys.modules.get("cupy") is cupy else None

    cupy.cuda = space(
        **{"Device": Device, "Module": Module, "Stream": Stream, "Event": Event},
        get_current_stream=Stream,
        get_elapsed_time=lambda start, stop: stop.at - start.at,
        driver=space(CUDADriverError=CUDADriverError, funcSetAttribute=_set_attribute),
        runtime=space(getDevice=current_device, getDeviceProperties=lambda _: {"name": b"Fake H100"}),
    )
    return cupy


@contextmanager
def installed(monkeypatch):
    """Make the package see two GPUs and this CuPy. It gives the Card."""
    vars(card).update(vars(Card(rendered=card.rendered)))  # programs keep their kernels from test to test
    render = cuda.render

    def remembering(functions):
        source = render(functions)
        card.rendered[source.text] = functions, source
        return source

    def compile_source(text, arch):
        return cuda.Compiled(arch, text.encode(), "", "", 32, 0, 0, 0)

    def forget_devices():
        devices.device_target.cache_clear()
        timing._prelude_on.cache_clear()

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", _module())
        patch.setattr(devices, "find_gpu", lambda: devices.Gpu("Fake H100", 90, 13000, 2))
        patch.setattr(cuda, "render", remembering)
        patch.setattr(cuda, "compile_source", compile_source)
        forget_devices()
        yield card
    forget_devices()
