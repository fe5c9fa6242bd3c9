"""CUDA text to machine code, through NVRTC. It needs neither a GPU nor a driver."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any, NamedTuple

from workbench.errors import KernelError, SetupError
from workbench.extras import how_to_install

OPTIONS = ("--std=c++17", "--ftz=false")  # those that decide what the text means
NO_NVRTC = "NVRTC is not installed"
_FILES = ("cubin", "ptx", "log", "names")
_KEPT_IN_MEMORY = 64


@dataclass(frozen=True, slots=True)
class Compiled:
    """The compiler's output. Each figure is that of the chosen kernel, or else of the worst."""

    arch: str
    cubin: bytes = field(repr=False)
    ptx: str = field(repr=False)
    log: str = field(repr=False)
    registers: int  # for each thread
    spill_bytes: int  # stored to and loaded from local memory, for want of registers
    local_bytes: int  # each thread's stack frame: spills, and arrays that are not in registers
    shared_bytes: int  # static shared memory only


class NvrtcJob(NamedTuple):
    """All that one run of NVRTC is given."""

    text: str
    options: tuple[str, ...]  # the architecture first
    file_name: str = "kernel.cu"
    headers: tuple[tuple[str, str], ...] = ()  # the name and text of each
    name_expressions: tuple[str, ...] = ()  # kernels to instantiate; the output has their mangled names


class NvrtcFailure(Exception):
    """NVRTC refused a job. The caller knows whose text it was, and makes the error that users see."""

    def __init__(self, log: str) -> None:
        super().__init__(log)
        self.log = log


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


def arch_for(text: str, arch: str) -> str:
    """The architecture to compile a text for. Instructions that only Hopper has need "sm_90a"."""
    return f"{arch}a" if arch == "sm_90" and re.search(r"wgmma\.[a-z]|setmaxnreg\.[a-z]", text) else arch


def export_options(text: str, arch: str) -> tuple[str, ...]:
    """The options for an exported file. It is compiled for whichever GPU runs it, unless it needs Hopper."""
    needed = arch_for(text, arch)
    return OPTIONS if needed == arch else (*OPTIONS, f"--gpu-architecture={needed}")


def options_for(arch: str, minimal: bool = True) -> tuple[str, ...]:
    """`minimal` skips built-in declarations that few kernels use, such as textures."""
    options = [f"--gpu-architecture={arch}", *OPTIONS, "--ptxas-options=-v"]
    if minimal and nvrtc_version() >= (12, 4):
        options.append("--minimal")
    if nvrtc_version() >= (12, 9):
        options.append("--no-cache")  # NVRTC's own cache starts the driver, and a hit reports no registers
    return tuple(options)


@lru_cache(maxsize=_KEPT_IN_MEMORY)
def compile_source(text: str, arch: str, line_info: bool = False) -> Compiled:
    """Compile for an architecture such as "sm_90", or return the cached result. It is thread-safe.

    With `line_info`, the PTX has `.loc` lines that say which line of the text each instruction came from.
    """
    arch = arch_for(text, arch)
    try:
        output = run_cached(NvrtcJob(text, options_for(arch) + ("--generate-line-info",) * line_info))
    except NvrtcFailure as failure:
        errors = [line.strip()[:200] for line in failure.log.splitlines() if re.search("error|fatal", line)]
        reason = "\n".join(errors[:3]).rstrip(".") or failure.log
        raise KernelError("compile for", arch, reason, "look up that line in kernel.source") from None
    return read_output(arch, output)


def read_output(arch: str, output: Mapping[str, bytes], entry: str | None = None) -> Compiled:
    """NVRTC's output, with the figures of one entry, or else of the worst."""
    log = report = output["log"].decode(errors="replace")
    if entry:
        report = log.partition(f"Compiling entry function '{entry}'")[2].partition("Compiling entry")[0]

    def worst(pattern: str) -> int:
        return max(map(int, re.findall(pattern, report)), default=0)

    return Compiled(
        arch=arch,
        cubin=output["cubin"],
        ptx=output["ptx"].decode(),
        log=log,
        registers=worst(r"Used (\d+) registers"),
        spill_bytes=worst(r"(\d+) bytes spill stores") + worst(r"(\d+) bytes spill loads"),
        local_bytes=worst(r"(\d+) bytes stack frame"),
        shared_bytes=worst(r"(\d+) bytes smem"),
    )


def run_cached(job: NvrtcJob, header_versions: str = "") -> dict[str, bytes]:
    """NVRTC's output, from the disk cache if it is there. A virtual architecture gives an empty cubin."""
    from hashlib import sha256

    from workbench.cuda import cache as disk

    key = sha256(repr((job, nvrtc_version(), header_versions)).encode()).hexdigest()
    output = disk.load(key, _FILES)
    if output is None:
        output = _run_nvrtc(job)
        disk.save(key, output)
    return output


def _run_nvrtc(job: NvrtcJob) -> dict[str, bytes]:
    nvrtc = _nvrtc()
    names, texts = ([header[part].encode() for header in job.headers] for part in (0, 1))
    _, program = nvrtc.nvrtcCreateProgram(job.text.encode(), job.file_name.encode(), len(names), texts, names)

    def fetch(output: str) -> bytes:
        _, size = getattr(nvrtc, f"nvrtcGet{output}Size")(program)
        content = bytearray(size or 0)
        if content:
            getattr(nvrtc, f"nvrtcGet{output}")(program, content)
        return bytes(content)

    try:
        expressions = [expression.encode() for expression in job.name_expressions]
        for expression in expressions:
            nvrtc.nvrtcAddNameExpression(program, expression)
        options = [option.encode() for option in job.options]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise _failure(job, log.decode(errors="replace") or status.name)
        lowered = b"\n".join(nvrtc.nvrtcGetLoweredName(program, expression)[1] for expression in expressions)
        return {"cubin": fetch("CUBIN"), "ptx": fetch("PTX").rstrip(b"\0"), "log": log, "names": lowered}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _failure(job: NvrtcJob, log: str) -> Exception:
    if re.match("nvrtc: error.*--gpu-architecture", log):
        arch = job.options[0].partition("=")[2].replace("compute_", "sm_")
        major, minor = nvrtc_version()
        fix = "install the NVRTC that goes with this GPU: CUDA 12 before sm_75, the latest for a new one"
        return SetupError("compile for", repr(arch), f"NVRTC {major}.{minor} does not know it", fix)
    return NvrtcFailure(log)
