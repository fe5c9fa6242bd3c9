"""CUDA text to machine code, through NVRTC. It needs neither a GPU nor a driver."""

import re
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

from workbench.errors import KernelError, SetupError
from workbench.extras import how_to_install

OPTIONS = ("--std=c++17", "--ftz=false")  # those that decide what the text means
NO_NVRTC = "NVRTC is not installed"
_FILES = ("cubin", "ptx", "log")
_KEPT_IN_MEMORY = 64


@dataclass(frozen=True, slots=True)
class Compiled:
    """The compiler's output. With several kernels in the text, each figure is that of the worst."""

    arch: str
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    log: str = field(repr=False)
    registers: int  # for each thread
    spill_bytes: int  # stored to and loaded from local memory, for want of registers
    local_bytes: int  # each thread's stack frame: spills, and arrays that are not in registers
    shared_bytes: int  # static shared memory only


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # the bindings load the library at the first call
    except (ImportError, RuntimeError, OSError) as error:
        fix = f"{how_to_install('nvrtc')} (not on macOS; for CUDA 12, see `workbench doctor`)"
        raise SetupError("compile", "CUDA", NO_NVRTC, fix) from error
    return nvrtc


def nvrtc_version() -> tuple[int, int]:
    """Major and minor. Raises SetupError if NVRTC is not installed."""
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def _options(arch: str) -> tuple[str, ...]:
    options = [f"--gpu-architecture={arch}", *OPTIONS, "--ptxas-options=-v"]
    if nvrtc_version() >= (12, 4):
        options.append("--minimal")  # skips built-in declarations that no kernel here uses, such as textures
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit reports no registers
    return tuple(options)


@lru_cache(maxsize=_KEPT_IN_MEMORY)
def compile_source(text: str, arch: str, line_info: bool = False) -> Compiled:
    """Compile for an architecture such as "sm_90", or return the cached result. It is thread-safe.

    With `line_info`, the PTX has `.loc` lines that say which line of the text each instruction came from.
    """
    from hashlib import sha256

    from workbench.cuda import cache as disk

    options = _options(arch) + ("--generate-line-info",) * line_info
    key = sha256(repr((text, options, nvrtc_version())).encode()).hexdigest()
    files = disk.load(key, _FILES)
    if files is None:
        files = _run_nvrtc(text, arch, options)
        disk.save(key, files)
    log = files["log"].decode(errors="replace")

    def worst(pattern: str) -> int:
        return max(map(int, re.findall(pattern, log)), default=0)

    return Compiled(
        arch=arch,
        cubin=files["cubin"],
        ptx=files["ptx"].decode(),
        log=log,
        registers=worst(r"Used (\d+) registers"),
        spill_bytes=worst(r"(\d+) bytes spill stores") + worst(r"(\d+) bytes spill loads"),
        local_bytes=worst(r"(\d+) bytes stack frame"),
        shared_bytes=worst(r"(\d+) bytes smem"),
    )


def _run_nvrtc(text: str, arch: str, options: tuple[str, ...]) -> dict[str, bytes]:
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernel.cu", 0, [], [])

    def fetch(output: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{output}Size")(program)
        content = bytearray(size)
        getattr(nvrtc, f"nvrtcGet{output}")(program, content)
        return bytes(content)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise _failure(arch, status.name, log.decode(errors="replace"))
        return {"cubin": fetch("CUBIN"), "ptx": fetch("PTX").rstrip(b"\0"), "log": log}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _failure(arch: str, status: str, log: str) -> Exception:
    if "--gpu-architecture" in log:
        major, minor = nvrtc_version()
        fix = "install the NVRTC that goes with this GPU: CUDA 12 before sm_75, the latest for a new one"
        return SetupError("compile for", repr(arch), f"NVRTC {major}.{minor} does not know it", fix)
    errors = [line.strip()[:200] for line in log.splitlines() if re.search("error|fatal", line)]
    reason = "\n".join(errors[:3]).rstrip(".") or status
    return KernelError("compile for", arch, reason, "look up that line in kernel.source")
