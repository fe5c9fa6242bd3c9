"""A stand-in for CuPy and the driver, with only the parts of CuPy 14's interface that launches use.

Arrays live in host memory. A launch is held to the rules of a real one (parameter widths, launch shape,
shared-memory opt-in, device, alignment), and then runs the kernel's IR on the simulator, straight on the
addresses that it was given. Nothing is compiled: the "cubin" is the source text. A hand-written kernel is
compiled, and runs as its PTX: see fake_ptx.py.

As in CuPy's source: a module belongs to the device that was current when it was loaded, each device has its
own current stream, the pool reuses memory by stream, `asarray` copies from any other device, and RawModule
compiles with -ftz=true. Work that streams leave in no order raises `Race`: see fake_streams.py.
"""

import ctypes
import itertools
import math
import sys
import threading
import types
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from tests.support import fake_tensor_maps
from tests.support.fake_ptx import PtxCode
from tests.support.fake_streams import Timeline, pool
from workbench import cuda, ir, sim
from workbench.cuda.handwritten import CudaKernel
from workbench.runtime import devices, timing
from workbench.runtime.launcher import tensor_maps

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
    streams: dict = field(default_factory=dict)  # the current one of each device, if not the default
    timeline: Timeline = field(default_factory=Timeline)
    models: list = field(default_factory=lambda: [("Fake H100", "90", ATTRIBUTES)] * 2)  # by device
    has_bfloat16: bool = True  # False is CuPy 13, or NumPy before 2.1.2
    clock_ms: float = 0.0
    launches: list = field(default_factory=list)
    log: list = field(default_factory=list)  # "launch", "record", "flush", "hold", "wait", "copy", "allocate"
    rendered: dict = field(default_factory=dict)  # source text -> (functions, Source)
    kernel_ms: float = 0.01
    captures: dict = field(default_factory=dict)  # by stream: the launches of the graph that it is capturing
    hangs: bool = False  # a kernel that never ends was launched, so no wait for the GPU returns

    def stream(self, pointer=None):
        """A stream of the current device, by default its current one. CUDA's 1 is the default stream, 0."""
        pointer = get_current_stream().ptr if pointer is None else pointer
        return self.device, 0 if pointer == 1 else pointer

    def work(self, reads=(), writes=()):
        """An operation of CuPy's own, on its current stream."""
        for array in (*reads, *writes):
            if array.size and array.data.device_id != self.device:
                raise ValueError("The device where the array resides is different from the current device")
        self.timeline.enqueue(self.stream(), [a._values for a in reads], [a._values for a in writes])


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
        card.work([values] * isinstance(values, ndarray), [self[key]])
        self._values[key] = getattr(values, "_values", values)

    def copy(self, order="C"):
        """Onto the current device."""
        card.timeline.enqueue(card.stream(), [self._values])
        return asarray(self._values)

    def astype(self, dtype, copy=True):
        card.work([self])
        return asarray(self._values.astype(dtype))

    def reshape(self, *shape):
        return ndarray(self._values.reshape(*shape), self._device)

    def transpose(self, *axes):
        return ndarray(self._values.transpose(*axes), self._device)

    def get(self):
        """On the current device's stream, wherever the array is."""
        card.timeline.enqueue(card.stream(), [self._values])
        _synchronize(None)
        return self._values.copy()

    def item(self):
        return self.get().item()

    @property
    def __cuda_array_interface__(self):
        return {**self._values.__array_interface__, "version": 3, "stream": get_current_stream().ptr or 1}

    def __dlpack__(self, **options):
        """For tensors that are passed off as a GPU's. To PyTorch this is host memory."""
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._values.__dlpack_device__()


def empty(shape, dtype=float):
    if np.dtype(dtype).name == "bfloat16" and not card.has_bfloat16:
        raise ValueError("Unsupported dtype bfloat16")
    card.log.append("allocate")
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    return ndarray(pool.allocate(size, card.stream()).view(dtype).reshape(shape))


def zeros(shape, dtype=float):
    array = empty(shape, dtype)
    card.work(writes=[array])
    array._values[...] = 0
    return array


def asarray(values):
    if not isinstance(values, ndarray) and (interface := getattr(values, "__cuda_array_interface__", None)):
        if interface.get("mask") is not None:
            raise ValueError("CuPy currently does not support masked arrays.")
        if interface.get("stream") is not None:
            _synchronize(interface["stream"])
        layout = interface | {"data": (interface["data"][0], False)}
        view = np.asarray(types.SimpleNamespace(__array_interface__=layout, owner=values))
        values = ndarray(view, pool.device_at(view.ctypes.data) if view.size else None)
    if isinstance(values, ndarray):
        return values if values.data.device_id == card.device else values.copy()
    values = np.asarray(values)
    card.log.append("copy")
    array = empty(values.shape, values.dtype)
    card.work(writes=[array])
    array._values[...] = values
    return array


def from_dlpack(tensor):
    values = np.from_dlpack(tensor)
    return ndarray(values, pool.device_at(values.ctypes.data))


class Generator:
    def __init__(self, seed):
        self._random = np.random.default_rng(seed)

    def random(self, size, dtype):
        return asarray(self._random.random(size, dtype))

    def integers(self, low, high, size):
        return asarray(self._random.integers(low, high, size))


class Device:
    _outer = []  # noqa: RUF012 (one stack for all, so that an object may be entered twice)

    def __init__(self, device=None):
        self.id = card.device if device is None else device
        _, self.compute_capability, self.attributes = card.models[self.id]

    def __enter__(self):
        self._outer.append(card.device)
        card.device = self.id

    def __exit__(self, *error):
        card.device = self._outer.pop()

    def synchronize(self):
        _synchronize(None)


class Stream:
    _pointers = itertools.count(100)

    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(self._pointers), card.device)
        if not (null or non_blocking):
            card.timeline.blocking.add((card.device, self.ptr))

    def __enter__(self):
        assert self.device_id in (-1, card.device), "the stream was created on another device"
        self._previous = dict(card.streams)
        card.streams[card.device] = self
        return self

    def __exit__(self, *error):
        card.streams = self._previous

    def synchronize(self):
        _synchronize(self.ptr)

    def begin_capture(self):
        assert self.ptr, "the default stream cannot capture"
        card.captures[card.stream(self.ptr)] = []

    def end_capture(self):
        launches = card.captures.pop(card.stream(self.ptr))
        return types.SimpleNamespace(launch=lambda stream: [launch(stream=stream) for launch in launches])


def get_current_stream(device_id=-1):
    return card.streams.get(card.device if device_id == -1 else device_id) or Stream(null=True)


def _synchronize(pointer):
    if card.stream(pointer) in card.captures:
        raise CUDADriverError("CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED")
    _wait_for(card.timeline.clocks[card.stream(pointer)])


def _wait_for(clock):
    card.log.append("wait")
    if card.hangs:
        threading.Event().wait()
    card.timeline.wait(None, clock)


class Event:
    def __init__(self, disable_timing=False):
        self.ptr, self.device, self.is_timed = self, card.device, not disable_timing

    def record(self, stream=None):
        if self.device != card.device:
            raise CUDADriverError("cudaErrorInvalidResourceHandle")
        card.log.append("record" if self.is_timed else "order")
        self.stream = card.stream(None if stream is None else stream.ptr)
        self.clock = card.timeline.enqueue(self.stream)
        self.at, self.launched = card.clock_ms, len(card.launches)

    def synchronize(self):
        _wait_for(self.clock)


def get_elapsed_time(start, stop):
    """A launch counts only if it surely ran after one event and before the other."""

    def follows(later, earlier):
        return all(later.get(stream, 0) >= tick for stream, tick in earlier.items())

    between = card.launches[start.launched : stop.launched]
    outside = [
        each for each in between if not (follows(each.clock, start.clock) and follows(stop.clock, each.clock))
    ]
    return stop.at - start.at - sum(each.ms for each in outside)


class Function:
    def __init__(self, module, name):
        self.module, self.name = module, name
        self.ptr, self.max_dynamic_shared_size_bytes = self, 48 * 1024

    def __call__(self, grid, block, args, shared_mem=0, stream=None, enable_cooperative_groups=False):
        assert type(grid) is tuple and type(block) is tuple
        if self.module.device != card.device:
            raise CUDADriverError("CUDA_ERROR_INVALID_HANDLE")
        if shared_mem > self.max_dynamic_shared_size_bytes:
            raise CUDADriverError("CUDA_ERROR_INVALID_VALUE")
        if (graph := card.captures.get(card.stream(None if stream is None else stream.ptr))) is not None:
            options = {"enable_cooperative_groups": enable_cooperative_groups}
            return graph.append(partial(self, grid, block, args, shared_mem, **options))
        if self.name == "flush_and_hold":
            card.log.append("flush" if args[1] else "hold")
            card.clock_ms += 1
            return
        if self.module.ptx:
            if "%envreg1" in self.module.ptx.module.text and not enable_cooperative_groups:
                raise CUDADriverError("CUDA_ERROR_LAUNCH_FAILED")
            return self._run_ptx(grid, block, args, shared_mem, stream)
        functions, source = card.rendered[self.module.text]
        number = source.entries.index(self.name)
        function = functions[number]
        count = len(function.params) + source.takes_fault_flag[number]
        args, maps = args[:count], list(zip(args[count:], source.tensor_maps[number], strict=True))
        assert len(args) == count
        assert shared_mem == source.dynamic_shared_bytes[number]
        values = _unpack(function, args)
        assert grid + block == tuple(ir.evaluate_size(n, values) for n in function.grid + function.block)
        assert min(grid + block) > 0
        arrays = {p.name: values[p.name] for p in function.params if isinstance(p, ir.Buffer)}
        written = {buffer.name for buffer in ir.written_buffers(function.body)} & arrays.keys()
        _check_pointers(function, arrays, written)
        for argument, boxed in maps:
            fake_tensor_maps.check(argument, boxed, arrays[boxed.tensor.name])
        self._enqueue(function, stream, arrays.values(), [arrays[name] for name in written])
        try:
            sim.run(function, values)
        except sim.Fault as fault:
            if fault.kind != "index":
                return _hang_or_raise(fault)
            known = source.checked_tensors
            _at(args[-1], (1,), np.int32)[0] = known.index(fault.buffer) + 1 if fault.buffer in known else 1

    def _run_ptx(self, grid, block, args, shared_mem, stream):
        enqueue = partial(self._enqueue, None, stream)
        try:
            self.module.ptx.run(self.name, grid, block, args, shared_mem, enqueue)
        except sim.Fault as fault:
            _hang_or_raise(fault)

    def _enqueue(self, function, stream, reads, writes):
        used = card.stream(None if stream is None else stream.ptr)
        clock = card.timeline.enqueue(used, reads, writes)
        facts = {"function": function, "stream": used[1], "device": card.device, "clock": clock}
        card.launches.append(types.SimpleNamespace(**facts, ms=card.kernel_ms, module=self.module))
        card.log.append("launch")
        card.clock_ms += card.kernel_ms


def _hang_or_raise(fault):
    """On a real card the launch of a kernel that never ends returns as any other does."""
    if fault.kind != "never finishes":
        raise fault
    card.hangs = True


def _check_pointers(function, arrays, written):
    """Each array is on this device, and no `__restrict__` pointer overlaps one that is written."""
    if any(pool.device_at(a.ctypes.data) not in (None, card.device) for a in arrays.values() if a.size):
        raise CUDADriverError("CUDA_ERROR_ILLEGAL_ADDRESS")
    for name, other in itertools.product(written, arrays):
        if name != other and np.may_share_memory(arrays[name], arrays[other]):
            assert {name, other} <= function.aliased, f"{name} and {other} overlap, and are __restrict__"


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


def compile_using_nvrtc(source, options=()):
    """CuPy adds the current GPU's architecture, which is never one such as sm_90a."""
    return _compiled(source, options, "sm_90"), None


def _compiled(source, options, arch):
    assert cuda.arch_for(source, arch) == arch, f"the text has instructions that {arch} lacks"
    return f"{' '.join(options)}\0{source}".encode()


def _compile_program(program, options):
    (arch,) = [option.partition("=")[2] for option in options if option.startswith("--gpu-architecture=")]
    program.cubin = _compiled(program.source, options, arch)


class Module:
    def load(self, cubin):
        assert type(cubin) is bytes
        options, _, self.text = cubin.decode().rpartition("\0")
        self.device, self.options = card.device, options.split()
        self.ptx = PtxCode(self.text) if ".entry " in self.text else None

    def get_global_var(self, name):
        return self.ptx.address_of(name)

    def get_function(self, name):
        if "kernels:" in self.options and name not in self.options:
            raise CUDADriverError("CUDA_ERROR_NOT_FOUND")
        return Function(self, name)


class RawModule(Module):
    def __init__(self, *, code, options=()):
        self.load(compile_using_nvrtc(code, (*options, "-ftz=true"))[0])


def _set_attribute(function, attribute, value):
    assert attribute == 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    function.max_dynamic_shared_size_bytes = value


def _module():
    space = types.SimpleNamespace
    cupy = types.ModuleType("cupy")
    vars(cupy).update(ndarray=ndarray, empty=empty, zeros=zeros, asarray=asarray, RawModule=RawModule)
    cupy.asnumpy, cupy.random = ndarray.get, space(default_rng=Generator)
    cupy.from_dlpack = from_dlpack

    def current_device():
        """None once this module is gone, so that what a program learned from it matches no later call."""
        return card.device if sys.modules.get("cupy") is cupy else None

    cupy.cuda = space(
        **{"Device": Device, "Module": Module, "Stream": Stream, "Event": Event},
        get_current_stream=get_current_stream,
        get_elapsed_time=get_elapsed_time,
        compiler=space(compile_using_nvrtc=compile_using_nvrtc),
        nvrtc=space(
            createProgram=lambda source, name, headers, include_names: space(source=source),
            compileProgram=_compile_program,
            getCUBIN=lambda program: program.cubin,
            destroyProgram=lambda program: vars(program).clear(),
        ),
        driver=space(CUDADriverError=CUDADriverError, funcSetAttribute=_set_attribute),
        runtime=space(
            getDevice=current_device,
            setDevice=fake_tensor_maps.set_device,
            memcpy=lambda to, source, size, kind: ctypes.memmove(to, source, size),
            **{"memcpyHostToDevice": 1, "memcpyDeviceToHost": 2},
            deviceSynchronize=lambda: _synchronize(None),
            memGetInfo=lambda: (2**34, 2**34),
            getDeviceProperties=lambda device: {"name": card.models[device][0].encode()},
            pointerGetAttributes=lambda pointer: space(device=pool.device_at(pointer) or 0),
            streamWaitEvent=lambda stream, event: card.timeline.wait(card.stream(stream), event.clock),
        ),
    )
    return cupy


@contextmanager
def installed(monkeypatch):
    """Make the package see two GPUs and this CuPy. It gives the Card."""
    vars(card).update(vars(Card(rendered=card.rendered)))  # programs keep their kernels from test to test
    render = cuda.render

    def remembering(functions):
        source = render(functions)
        card.rendered[source.text] = [functions] if isinstance(functions, ir.Function) else functions, source
        return source

    def compile_source(text, arch):
        return cuda.Compiled(arch, text.encode(), "", "", 32, 0, 0, 0)

    def machine_code(kernel, with_others=False, compile=CudaKernel.machine_code):
        """The PTX, after the names of the kernels that the real cubin has."""
        code = compile(kernel, with_others)
        names = [one.name for one in kernel.module.kernels if f".text.{one.name}\0".encode() in code.cubin]
        return replace(code, cubin=f"{' '.join(['kernels:', *names])}\0{kernel.ptx}".encode())

    def forget_devices():
        devices.device_target.cache_clear()
        timing._prelude_on.cache_clear()
        tensor_maps.driver.cache_clear()
        pool.free_all_blocks()

    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", _module())
        patch.setattr(devices, "find_gpu", lambda: devices.Gpu("Fake H100", 90, 13000, 2))
        patch.setattr(ctypes, "CDLL", fake_tensor_maps.Library)
        patch.setattr(cuda, "render", remembering)
        patch.setattr(cuda, "compile_source", compile_source)
        patch.setattr(CudaKernel, "machine_code", machine_code)
        forget_devices()
        yield card
    forget_devices()
