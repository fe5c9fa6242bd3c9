"""The run-time object of an exported kernel: it compiles the CUDA file with CuPy and picks a variant."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workbench.errors import ArgumentError
from workbench.runtime.devices import load_cupy
from workbench.runtime.launcher.arguments import (
    Arguments,
    check_arguments,
    check_narrow_sizes,
    refuse_gradients,
)
from workbench.runtime.launcher.arrays import Array
from workbench.runtime.launcher.call_cache import MISS, CallCache
from workbench.runtime.launcher.launches import (
    Launchable,
    LaunchConfig,
    LaunchSequence,
    run_call,
    store_symbols,
)
from workbench.runtime.launcher.nearest import Point, nearest_first
from workbench.runtime.launcher.signature import ArrayParam, Signature, extents_at


class ExportedFunction:
    """Checks a call and launches it, or repeats an earlier one like it."""

    signature: Signature
    calls: CallCache

    def __call__(self, args: tuple[Any, ...], out: Any) -> Any:
        result = self.calls.latest(args, out)
        if result is MISS and (result := self.calls.search(args, out)) is MISS:
            call = check_arguments(self.signature, args, out)
            refuse_gradients(call)
            result, placed = run_call(self.kernel_for(call), call)
            self.calls.add(placed)
        return result

    def kernel_for(self, call: Arguments) -> Launchable:
        raise NotImplementedError


@dataclass(eq=False)
class ExportedKernel(ExportedFunction):
    """The object behind an exported module's function. export.py writes its fields as literals."""

    options: tuple[str, ...]  # for NVRTC
    signature: Signature
    workspaces: tuple[ArrayParam, ...]
    checked_tensors: tuple[str, ...]
    in_place: frozenset[tuple[str, str]]
    alignment: int
    size_limit: float  # a symbolic size past this needs the wide variant, whose indices have 64 bits
    max_grid: tuple[int, ...]
    variants: dict[tuple[bool, bool], tuple[LaunchConfig, ...]]  # by whether it is wide, and whether in place
    symbols: dict[str, bytes] = field(default_factory=dict)  # the first values of variables
    suffix: str = ".cu"  # of its file of code, or ".ptx"
    path: Path = Path()  # of that file
    takes_misaligned: bool = field(default=False, init=False)
    calls: CallCache = field(default_factory=CallCache, init=False)
    modules: dict[int, Any] = field(default_factory=dict, init=False)  # for each GPU that has run it

    def kernel_for(self, call: Arguments) -> Launchable:
        return self

    def sequence_for(
        self, sizes: Mapping[str, int], arrays: Mapping[str, Array], aliased: frozenset[str]
    ) -> LaunchSequence:
        is_wide = max(sizes.values(), default=0) > self.size_limit
        is_aliased = bool(aliased) and (False, True) in self.variants  # a scatter needs no variant for that
        if (launches := self.variants.get((is_wide, is_aliased))) is None:
            reason = f"its indices have 32 bits, which serve sizes up to {self.size_limit:,}"
            raise ArgumentError("call", self.signature.name, reason, "export a kernel for these sizes")
        for launch in launches:
            if launch.index_bits == 32:
                check_narrow_sizes(self.signature.name, sizes)
            grid = extents_at(launch.grid, sizes)
            if any(blocks > limit for blocks, limit in zip(grid, self.max_grid)):
                reason = f"its grid would be {grid}, and CUDA allows {self.max_grid}"
                raise ArgumentError("call", self.signature.name, reason, "export a schedule for these sizes")
        return LaunchSequence(launches, self.checked_tensors, self.module_on)

    def module_on(self, device: int) -> Any:
        if device not in self.modules:
            # Not RawModule, which adds -ftz=true, and so flushes subnormal numbers to zero.
            cuda = load_cupy().cuda
            text, module = self.path.read_text(encoding="utf-8"), cuda.Module()
            if self.suffix == ".ptx":
                module.load(text.encode())  # the driver compiles it
            elif any(option.startswith("--gpu-architecture") for option in self.options):
                program = cuda.nvrtc.createProgram(text, self.path.name, (), ())  # CuPy's own lacks sm_90a
                cuda.nvrtc.compileProgram(program, self.options)
                module.load(cuda.nvrtc.getCUBIN(program))
                cuda.nvrtc.destroyProgram(program)
            else:
                module.load(cuda.compiler.compile_using_nvrtc(text, self.options)[0])
            store_symbols(module, self.symbols)
            self.modules[device] = module
        return self.modules[device]


@dataclass(eq=False)
class ExportedBySize(ExportedFunction):
    """The object behind an exported function that has a kernel for each tuned value of its symbolic sizes."""

    signature: Signature
    names: tuple[str, ...]  # of the sizes, in the order of a point's values
    kernels: dict[Point, dict[str, Any]]  # the other fields of each one's ExportedKernel
    suffix: str = ".cu"
    path: Path = Path()
    calls: CallCache = field(default_factory=CallCache, init=False)

    def __post_init__(self) -> None:
        self._kernels, modules = {}, dict[int, Any]()
        for point, fields in self.kernels.items():
            self._kernels[point] = ExportedKernel(signature=self.signature, path=self.path, **fields)
            self._kernels[point].modules = modules  # they are all in one file, which is compiled once

    def kernel_for(self, call: Arguments) -> Launchable:
        """The nearest kernel that can be launched at the call's sizes, or else the nearest, which raises."""
        points = nearest_first(self._kernels, [call.sizes[name] for name in self.names])
        for point in points:
            with suppress(ArgumentError):
                self._kernels[point].sequence_for(call.sizes, {}, frozenset())
                return self._kernels[point]
        return self._kernels[points[0]]
