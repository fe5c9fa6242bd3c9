"""The versions of one kernel: for aligned, misaligned or aliased arrays, with 32-bit or 64-bit indices."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

from workbench import cuda, ir
from workbench.passes import Pass, check_limits, for_sizes, lower, may_overflow_up_to
from workbench.runtime.binding import off_boundary
from workbench.runtime.descriptions import array_of, launches_of
from workbench.runtime.devices import load_module
from workbench.runtime.launcher.arguments import check_narrow_sizes
from workbench.runtime.launcher.arrays import Array
from workbench.runtime.launcher.call_cache import remember
from workbench.runtime.launcher.exported import ExportedBySize, ExportedKernel
from workbench.runtime.launcher.launches import LaunchSequence
from workbench.runtime.launcher.nearest import Point
from workbench.runtime.launcher.signature import ArrayParam, Signature, symbols_in
from workbench.targets import WIDEST_ACCESS, Target


def with_misaligned(skeleton: ir.Function, names: frozenset[str]) -> ir.Function:
    """The function, with those of these arrays that it takes marked as misaligned."""
    names = skeleton.misaligned | names.intersection(param.name for param in skeleton.params)
    return skeleton if names == skeleton.misaligned else replace(skeleton, misaligned=names)


@dataclass(eq=False)
class Variant:
    """The final IR of each launch, and its CUDA text."""

    functions: tuple[ir.Function, ...]
    loaded: dict[int, Any] = field(default_factory=dict)  # its module on each GPU that has run it

    @cached_property
    def source(self) -> cuda.Source:
        return cuda.render(self.functions)

    def module_on(self, device: int) -> Any:
        if device not in self.loaded:
            self.loaded[device] = load_module(self.source.text, device)
        return self.loaded[device]

    def __reduce__(self) -> tuple[Any, ...]:
        return Variant, (self.functions,)


class Variants:
    """The variants of a kernel made of IR. The aligned one is lowered at once, and others on first use."""

    alignment = WIDEST_ACCESS

    def __init__(
        self,
        signature: Signature,
        skeletons: Sequence[ir.Function],  # each launch's IR before any pass has run
        passes: Sequence[Pass],
        overwritable: frozenset[tuple[str, str]],
    ) -> None:
        self.signature, self.skeletons, self.passes = signature, tuple(skeletons), tuple(passes)
        self.overwritable = overwritable
        self.steps = tuple([lower(skeleton, self.passes) for skeleton in self.skeletons])
        self.aligned = Variant(tuple([steps[-1].function for steps in self.steps]))
        # Bulk copies need aligned arrays, so a kernel that has them is given aligned copies.
        self.takes_misaligned = not any(ir.find_all(f.body, ir.TensorCopy) for f in self.aligned.functions)
        self._by_alignment = {frozenset[str](): self.aligned}
        self._sequences: dict[tuple[Variant, frozenset[str]], LaunchSequence] = {}
        self._by_width: dict[tuple[Any, ...], Variant] = {}
        self._by_sizes: dict[tuple[Any, ...], Variant] = {}

    @cached_property
    def workspaces(self) -> tuple[ArrayParam, ...]:
        """The global buffers that pass values from one launch to the next."""
        params = {param.name: param for function in self.aligned.functions for param in function.params}
        visible = {array.name for array in (*self.signature.inputs, *self.signature.outputs)}
        return tuple(
            [array_of(p) for p in params.values() if isinstance(p, ir.Buffer) and p.name not in visible]
        )

    @cached_property
    def in_place(self) -> frozenset[tuple[str, str]]:
        """The (output, input) names that may alias."""
        return self.updated | self.overwritten

    @cached_property
    def updated(self) -> frozenset[tuple[str, str]]:
        """The pairs of scatters that can run in place. No launch of such a call takes both of a pair."""
        return frozenset([function.role[1:] for function in self.skeletons if function.role])

    @cached_property
    def overwritten(self) -> frozenset[tuple[str, str]]:
        """The pairs whose output replaces the input cell by cell. None, if an index check can fail midway."""
        if any(self.aligned.source.takes_fault_flag):
            return frozenset()
        # A sum that accumulates in the output would spoil the input early.
        uses = (use for function in self.aligned.functions for use in ir.uses(function.body))
        reread = {use.element.buffer.name for use in uses if not use.writes}
        return frozenset([pair for pair in self.overwritable if pair[0] not in reread])

    def for_alignment(self, misaligned: frozenset[str]) -> Variant:
        if misaligned and not self.takes_misaligned:
            return self.aligned
        if misaligned not in self._by_alignment:
            functions = []
            for skeleton, aligned in zip(self.skeletons, self.aligned.functions):
                marked = with_misaligned(skeleton, misaligned)
                functions.append(aligned if marked is skeleton else lower(marked, self.passes)[-1].function)
            self._by_alignment[misaligned] = Variant(tuple(functions))
        return self._by_alignment[misaligned]

    def select(self, sizes: Mapping[str, int], misaligned: frozenset[str]) -> Variant:
        """The variant for these sizes and misaligned arrays. It raises if a launch would be too large."""
        if not sizes:
            return self.for_alignment(misaligned)
        key = (misaligned, *sizes.items())
        return self._by_sizes.get(key) or remember(self._by_sizes, key, self._for_sizes(sizes, misaligned))

    def sequence_for(
        self, sizes: Mapping[str, int], arrays: Mapping[str, Array], aliased: frozenset[str]
    ) -> LaunchSequence:
        """The launches for these sizes and arrays. Pointers in `aliased` are not declared `__restrict__`."""
        variant = self.select(sizes, off_boundary(arrays))
        aliased = aliased and aliased & frozenset[str]().union(*self.overwritten)
        if (key := (variant, aliased)) not in self._sequences:
            if aliased:
                variant = Variant(
                    tuple([replace(function, aliased=aliased) for function in variant.functions])
                )
            launches, checked = launches_of(variant.functions, variant.source), variant.source.checked_tensors
            self._sequences[key] = LaunchSequence(launches, checked, variant.module_on)
        return self._sequences[key]

    def exported(self, target: Target) -> tuple[str, ExportedKernel]:
        """The CUDA of each variant that a call on aligned arrays may need, and their description."""
        text, [fields] = _exported_together({"": self}, target)
        return text, ExportedKernel(signature=self.signature, **fields)

    def functions_to_export(self, suffix: str) -> dict[tuple[bool, bool], list[ir.Function]]:
        """The launches of each exported variant, by whether it is wide and whether it works in place."""
        aliased = frozenset[str]().union(*self.overwritten)
        kinds = product(sorted({False, self.largest_narrow_size < math.inf}), sorted({False, bool(aliased)}))
        return {
            (wide, in_place): [
                replace(
                    function,
                    name=function.name + suffix + "_wide" * wide + "_in_place" * in_place,
                    index_bits=64 if wide else function.index_bits,
                    aliased=aliased if in_place else frozenset(),
                )
                for function in self.aligned.functions
            ]
            for wide, in_place in kinds
        }

    @cached_property
    def largest_narrow_size(self) -> float:
        """The largest power-of-two size that is safe with 32-bit indices. Infinite if the width is fixed."""
        narrow = [function for function in self.aligned.functions if function.index_bits == 32]
        is_symbolic = any(symbols_in([extent for param in self.signature.inputs for extent in param.shape]))
        if not is_symbolic or not narrow or all(skeleton.index_bits for skeleton in self.skeletons):
            return math.inf
        bits = bisect_left(range(31), True, key=lambda n: any(may_overflow_up_to(f, 2**n) for f in narrow))
        return 2 ** (bits - 1) if bits else -1

    def _for_sizes(self, sizes: Mapping[str, int], misaligned: frozenset[str]) -> Variant:
        functions = []
        for skeleton, function in zip(self.skeletons, self.for_alignment(misaligned).functions):
            check_limits(function, sizes)
            functions.append(function if skeleton.index_bits else for_sizes(function, sizes))
        if any(function.index_bits == 32 for function in functions):
            check_narrow_sizes(self.signature.name, sizes)
        key = (misaligned, *(function.index_bits for function in functions))
        return self._by_width.setdefault(key, Variant(tuple(functions)))


def exported_by_size(
    names: tuple[str, ...], kernels: Mapping[Point, Variants], target: Target
) -> tuple[str, ExportedBySize]:
    """One CUDA file for the kernels of several sizes, each named after its own, and their description."""
    by_suffix = {"_at_" + "_".join(map(str, point)): variants for point, variants in kernels.items()}
    text, fields = _exported_together(by_suffix, target)
    return text, ExportedBySize(next(iter(kernels.values())).signature, names, dict(zip(kernels, fields)))


def _exported_together(kernels: Mapping[str, Variants], target: Target) -> tuple[str, list[dict[str, Any]]]:
    """The CUDA of these kernels, whose keys end their functions' names, and each one's other fields."""
    groups = [variants.functions_to_export(suffix) for suffix, variants in kernels.items()]
    functions = [function for group in groups for variant in group.values() for function in variant]
    source = cuda.render(functions)
    launches = iter(launches_of(functions, source))
    return source.text, [
        {
            "options": cuda.export_options(source.text, target.arch),
            "workspaces": variants.workspaces,
            "checked_tensors": source.checked_tensors,
            "in_place": variants.in_place,
            "alignment": WIDEST_ACCESS,
            "size_limit": variants.largest_narrow_size,
            "max_grid": target.max_grid,
            "variants": {kind: tuple(islice(launches, len(variant))) for kind, variant in group.items()},
        }
        for variants, group in zip(kernels.values(), groups)
    ]
