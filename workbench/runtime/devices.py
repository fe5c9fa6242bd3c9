"""Finding the GPU, and turning what the user wrote as `target` into a Target."""

import ctypes
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from workbench import cuda
from workbench.errors import ArgumentError, SetupError, suggest
from workbench.extras import how_to_install, installed_cupy
from workbench.targets import SIMULATED, Target

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # of CUdevice_attribute
_OR_SIMULATE = 'to simulate instead, pass target="sim" or set CUDA_VISIBLE_DEVICES=""'


@dataclass(frozen=True, slots=True)
class Gpu:
    """The first GPU's properties, the driver's version and the number of GPUs, as the driver reports them."""

    name: str
    capability: int  # 90 for sm_90
    driver_version: int  # 13000 for CUDA 13.0
    count: int

    @property
    def cuda_major(self) -> int:
        """The CUDA version to install CuPy and NVRTC for. CUDA 13 has dropped the cards before sm_75."""
        return 13 if self.driver_version >= 13000 and self.capability >= 75 else 12


@cache
def find_gpu() -> Gpu | None:
    """The first GPU, or None. It asks the driver, so it works without CuPy, and creates no CUDA context."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return None
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    status = driver.cuInit(0)
    if status in _NO_GPU:
        return None
    if status:
        fix = f"check nvidia-smi, and start worker processes with spawn, not fork; {_OR_SIMULATE}"
        raise SetupError("start", "the NVIDIA driver", f"it answers with CUDA error {status}", fix)

    def ask(function: Any, *args: int) -> int:
        answer = ctypes.c_int()
        function(ctypes.byref(answer), *args)
        return answer.value

    count = ask(driver.cuDeviceGetCount)
    if not count:
        return None
    device, name = ask(driver.cuDeviceGet, 0), ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    major = ask(driver.cuDeviceGetAttribute, _CAPABILITY_MAJOR, device)
    minor = ask(driver.cuDeviceGetAttribute, _CAPABILITY_MINOR, device)
    return Gpu(name.value.decode(), 10 * major + minor, ask(driver.cuDriverGetVersion), count)


def load_cupy() -> Any:
    """Import and return CuPy. Raise a SetupError if there is no GPU, or CuPy does not load."""
    gpu = find_gpu()
    if gpu is None:
        fix = 'use target="sim", or run on a machine with an NVIDIA GPU and its driver'
        raise SetupError("use", "the GPU", "none was found", fix)
    try:
        import cupy
    except ImportError as error:
        state = "is not installed" if error.name == "cupy" else f"does not load ({str(error).strip()})"
        fix = f"{how_to_install(f'cuda{gpu.cuda_major}')}; {_OR_SIMULATE}"
        raise SetupError("use", f"the {gpu.name}", f"CuPy, which launches kernels, {state}", fix) from error
    return cupy


@cache
def device_target(device: int) -> Target:
    """The limits and speeds of the GPU with this number."""
    cupy = load_cupy()
    card = cupy.cuda.Device(device)
    name = cupy.cuda.runtime.getDeviceProperties(device)["name"].decode()
    return Target.from_attributes(name, card.attributes, capability=int(card.compute_capability))


def fitting_extra(gpu: Gpu | None) -> str:
    """The package extra to install for this GPU. If CuPy is installed, it is the NVRTC that matches it."""
    cupy = installed_cupy()
    if gpu and not cupy:
        return f"cuda{gpu.cuda_major}"
    wheel = re.match(r"cupy.cuda(\d+)x", cupy)
    major = int(wheel[1]) if wheel else gpu.cuda_major if gpu else 13
    return "nvrtc12" if major <= 12 else "nvrtc"


def compile_for(text: str, target: Target) -> cuda.Compiled:
    with needing_nvrtc():
        return cuda.compile_source(text, target.arch)


@contextmanager
def needing_nvrtc() -> Iterator[None]:
    """If NVRTC is missing, make the error name the one that this machine's driver can use."""
    try:
        yield
    except SetupError as error:
        if error.reason != cuda.NO_NVRTC or not (gpu := find_gpu()):
            raise
        fix = how_to_install(fitting_extra(gpu))
        raise SetupError(error.step, error.culprit, error.reason, fix) from error.__cause__


def load_module(text: str, device: int) -> Any:
    """Compile CUDA text for a GPU, and load it there. A module runs only on the GPU that loaded it."""
    return load_binary(compile_for(text, device_target(device)).cubin, device)


def load_binary(binary: bytes, device: int) -> Any:
    """Load a cubin on a GPU, or PTX, which the driver then compiles."""
    cupy = load_cupy()
    module = cupy.cuda.Module()
    try:
        with cupy.cuda.Device(device):
            module.load(binary)
    except cupy.cuda.driver.CUDADriverError as error:
        gpu = find_gpu()
        fix = "restart Python if an earlier kernel crashed; else install the NVRTC that matches the driver"
        fix += f" (CUDA {gpu.driver_version // 1000})" if gpu else ""
        fix += "" if binary.startswith(b"\x7fELF") else ", and PTX that is valid and no newer than that"
        raise SetupError("load", "the compiled kernel", f"the driver answers {error}", fix) from error
    return module


def resolve_target(target: Target | str | None = None, device: int | None = None) -> Target:
    """The Target that the user named. None is the GPU if there is one, else the simulator.

    The GPU is `device`, which holds a call's arrays, or else the current one.
    """
    if isinstance(target, Target):
        return target
    if target is None:
        target = "cuda" if find_gpu() else "sim"
    if isinstance(target, str) and target in SIMULATED:
        return SIMULATED[target]
    if isinstance(target, str) and target == "cuda":
        return device_target(load_cupy().cuda.runtime.getDevice() if device is None else device)
    fix = suggest(target, ["cuda", *SIMULATED])
    raise ArgumentError("use", f"the target {target!r}", "there is none of that name", fix)
