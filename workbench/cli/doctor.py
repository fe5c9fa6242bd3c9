"""`workbench doctor`: what this machine has, and what to install."""

import platform
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import workbench as wb
from workbench.cuda import nvrtc_version
from workbench.cuda.cache import cache_folder
from workbench.cuda.handwritten.libraries import has_cuda_headers, include_folders
from workbench.errors import Error, SetupError
from workbench.extras import how_to_install, installed_cupy, version_of
from workbench.frontend import Tensor
from workbench.runtime import devices

# The distribution, its extra, what needs it, and the platform that it has no build for.
_OPTIONAL = (
    ("jupyterlab", "lab", "`workbench lab`", None),
    ("islpy", "isl", "`remap`", "win32"),
    ("distributed", "dask", "tuning on a Dask cluster", None),
)


class Status(NamedTuple):
    """One line of the report: the state of a part of the installation, and how to fix it."""

    part: str
    state: str
    fix: str = ""
    is_fatal: bool = False  # kernels will not run until it is mended


def run(options: Namespace) -> int:
    if options.extra:
        gpu = None
        with suppress(SetupError):  # a broken driver must not stop the rest from being installed
            gpu = devices.find_gpu()
        print(devices.fitting_extra(gpu))
        return 0
    statuses = list(_examine())
    if not any(status.is_fatal for status in statuses):
        statuses.append(_try_a_kernel())
    for status in statuses:
        print(f"{status.part:<13}{status.state}")
        if status.fix:
            print(f"{'':<13}Fix: {status.fix}")
    return int(any(status.is_fatal for status in statuses))


def _examine() -> Iterator[Status]:
    yield Status("workbench", wb.__version__)
    yield Status("Python", f"{platform.python_version()}, {sys.executable}")
    gpu = None
    try:
        gpu = devices.find_gpu()
    except SetupError as error:
        yield Status("Driver", error.reason, error.fix, is_fatal=True)
    else:
        yield from _examine_gpu(gpu)
    yield _examine_nvrtc(gpu)
    yield _examine_headers(gpu)
    for name, extra, feature, lacking in _OPTIONAL:
        fix = "" if sys.platform == lacking else how_to_install(extra)
        version = version_of(name)
        yield Status(name, version) if version else Status(name, f"missing; only {feature} needs it", fix)
    yield Status("PyTorch", version_of("torch") or "missing; only its tensors and operators need it")
    yield Status("Cache", str(cache_folder()))


def _examine_gpu(gpu: devices.Gpu | None) -> Iterator[Status]:
    if gpu is None:
        state = "no NVIDIA GPU was found: kernels run on the simulator, and times are predicted"
        yield Status("Driver", state)
        yield Status("CuPy", installed_cupy() or "missing; only a GPU needs it")
        return
    driver = f"CUDA {gpu.driver_version // 1000}.{gpu.driver_version % 1000 // 10}"
    state = f"{driver}, with {gpu.count} x {gpu.name} (sm_{gpu.capability})"
    if gpu.driver_version < 12000:
        yield Status("Driver", state, "update the NVIDIA driver to one for CUDA 12 or later", is_fatal=True)
    else:
        yield Status("Driver", state)
    try:
        cupy = devices.load_cupy()
    except SetupError as error:
        yield Status("CuPy", error.reason, error.fix, is_fatal=True)
    else:
        yield Status("CuPy", installed_cupy() or cupy.__version__)


def _examine_nvrtc(gpu: devices.Gpu | None) -> Status:
    try:
        major, minor = nvrtc_version()
    except SetupError:
        if sys.platform == "darwin":
            return Status(
                "NVRTC", "has no build for macOS; `from_cuda`, `compile()` and the PTX view need it"
            )
        need = "the GPU needs it" if gpu else "`from_cuda`, `compile()` and the PTX view need it"
        fix = how_to_install(devices.fitting_extra(gpu))
        return Status("NVRTC", f"missing; {need}", fix, is_fatal=bool(gpu))
    if gpu and major > gpu.cuda_major:
        state = f"{major}.{minor}, whose code does not load on this driver or GPU"
        return Status("NVRTC", state, how_to_install("nvrtc12"), is_fatal=True)
    return Status("NVRTC", f"{major}.{minor}")


def _examine_headers(gpu: devices.Gpu | None) -> Status:
    if has_cuda_headers():
        return Status("CUDA headers", include_folders()[0])
    fix = "" if sys.platform == "darwin" else how_to_install(devices.fitting_extra(gpu))
    return Status("CUDA headers", "missing; only includes such as cuda_fp16.h need them", fix)


def _try_a_kernel() -> Status:
    """Run one small kernel on the default target, and check its result."""

    @wb.program
    def double(X: Tensor) -> Tensor:
        return wb.compute(X.shape, lambda i: 2 * X[i])

    x = np.arange(1000, dtype=np.float32)
    try:
        is_right, target = np.array_equal(double(x), 2 * x), double.kernel(x).target
    except Error as error:
        return Status("Test kernel", f"failed: {error.reason}", error.fix, is_fatal=True)
    place = f"the {'simulated ' * target.simulated}{target.name}"
    return Status("Test kernel", f"{'right' if is_right else 'WRONG'} on {place}", is_fatal=not is_right)
