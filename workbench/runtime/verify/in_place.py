"""The oracle of a kernel written in C: a NumPy function that takes its arguments and writes its arrays."""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from workbench import ir
from workbench.errors import ArgumentError, KernelError
from workbench.runtime.binding import bind
from workbench.runtime.launcher.arguments import Arguments
from workbench.runtime.launcher.arrays import Array, dtype_name, is_struct, overlap, to_numpy
from workbench.runtime.launcher.structs import put_together
from workbench.runtime.verify.aliasing import host_arrays
from workbench.runtime.verify.comparison import TIGHT, Comparison, ExpectedOutput, compare
from workbench.runtime.verify.oracles import FunctionOracle, SimulatedRun
from workbench.runtime.verify.reference.storage import TensorValues
from workbench.runtime.verify.tolerances import NO_NARROW_ARITHMETIC, Change, NarrowArithmetic, Tolerances

_HUGE = 1e30  # a larger value, such as FLT_MAX, stands for infinity
NumpyArrays = Mapping[str, np.ndarray]


@dataclass(eq=False)
class InPlaceOracle(FunctionOracle):
    """`against` gets copies of the arguments, and writes what the kernel should."""

    rtol: float | None = None
    atol: float | None = None
    narrow: NarrowArithmetic = NO_NARROW_ARITHMETIC

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
                fix = "pass a number of 0 or more, or leave it out"
                raise ArgumentError("check", self.signature.name, f"{name} is {value!r}", fix)
        names = self.signature.declared_names
        try:
            with suppress(ValueError):  # a built-in function may not tell its parameters
                if self.against:
                    inspect.signature(self.against).bind(*self.taken_of(names))
        except TypeError as error:
            fix = f"give it the kernel's parameters: ({', '.join(names)})"
            raise ArgumentError("compare with", self.source, str(error), fix) from None

    def taken_of(self, args: list[Any]) -> list[Any]:
        """The arguments that `against` gets. It need not take the unused pointers at the end."""
        if not (self.against and (optional := len(self.signature.defaults))):
            return args
        return args[: max(len(args) - optional, _positional_count(self.against, len(args)))]

    def expect(self, args: Sequence[Any], **part: Any) -> "InPlaceResults":  # type: ignore[override]
        return InPlaceResults(self, bind(self.signature, args))

    def compare(self, run: SimulatedRun, lenient: bool = False) -> Comparison:
        return self.expect(run.args).compare(list(run.results.values()), run.written)


class InPlaceResults:
    """What the function made of one call's arrays. It can be compared with any number of results."""

    def __init__(self, oracle: InPlaceOracle, call: Arguments) -> None:
        self.oracle, self.call, self.source = oracle, call, oracle.source
        self.before = host_arrays(call.inputs, keeps_overlaps=True)
        self.after = self._copies()
        returned = self._call_against(self.after)
        self.changed = {name: bits_differ(self.before[name], array) for name, array in self.after.items()}
        self._require_writing(returned)
        numbers = _as_numbers(self.after)
        changed = {
            label: bits_differ(array, numbers[label]) for label, array in _as_numbers(self.before).items()
        }
        # If nothing shows which elements it wrote, the array already held the results.
        changed = {
            label: mask if mask.any() else np.ones(mask.shape, bool) for label, mask in changed.items()
        }
        self.tolerances = Tolerances(numbers, changed, self._rerun, oracle.rtol, oracle.atol, oracle.narrow)

    def compare(self, results: Sequence[Array], written: NumpyArrays | None = None) -> Comparison:
        """Compare the arrays of `signature.results`. With `written`, only the elements that it marks."""
        names = [result.name for result in self.call.signature.results]
        arrays = {name: to_numpy(result) for name, result in zip(names, results, strict=True)}
        numbers = _as_numbers(arrays)
        masks = written and {
            label: np.broadcast_to(written[name].T, part.T.shape).T
            for name in names
            for label, part in _parts(name, arrays[name])
        }
        is_exact = not any(bits_differ(self.after[name], array).any() for name, array in arrays.items())
        with np.errstate(all="ignore"):
            for tolerance in [None] if is_exact else (self.tolerances.quick, self.tolerances.full):
                parts = (part for label in numbers for part in self._expected(label, tolerance).in_slices())
                if not (comparison := compare(parts, numbers, self.source, masks or None)).mismatch:
                    break
        return comparison

    def require_match(self, run: SimulatedRun) -> str:
        """Raise unless a run's results are the expected ones. It returns a sentence on how close they are."""
        comparison = self.compare(list(run.results.values()))
        if not comparison.mismatch:
            return self._describe_match(comparison, run.results)
        if any(mask.any() for mask in self.changed.values()):
            fix = f"compare the kernel with {self.source}"
            fix += "; if they differ only by rounding, pass rtol or atol" * math.isfinite(comparison.worst)
        else:
            fix = f"{self.source} changed no array: let it write in place, as in `T[:] = ...`"
        raise KernelError("verify", self.call.signature.name, comparison.mismatch, fix)

    def _describe_match(self, comparison: Comparison, results: Mapping[str, Array]) -> str:
        """It raises if the results cancel so far that errors as large as themselves would pass."""
        oracle = self.oracle
        loose = comparison.total - comparison.checked if oracle.rtol is None and oracle.atol is None else 0
        unjudged = [name for name, share in comparison.shares("judged").items() if loose and share < 0.5]
        numbers = _as_numbers({name: to_numpy(array) for name, array in results.items()}) if unjudged else {}
        for label in unjudged:
            error = self.tolerances.largest_error(label, numbers[label])
            if error > TIGHT * self.tolerances.largest_result(label):
                reason = f"its results cancel, so {comparison.least_judged}, and it is off by {error:.2g}"
                fix = "check it on data that cancel less, such as random numbers, or pass atol"
                raise KernelError("verify", self.call.signature.name, reason, fix)
        narrow = " and ".join(sorted(self.tolerances.widened_for))
        sentences = [comparison.matching(comparison.total)]
        sentences += [f"In {loose:,} of them the terms cancel, so a match shows little"] * bool(loose)
        sentences += [f"The tolerance allows for arithmetic in {narrow}"] * bool(narrow)
        return ". ".join(sentences)

    def first_unwritten(self, run: SimulatedRun) -> tuple[str, np.ndarray] | None:
        """An array, and its elements that the function wrote and the kernel did not."""
        assert run.stored is not None
        for name, stored in run.stored.items():
            if (missing := self.changed[name] & ~stored).any():
                parts = _parts(name, self.before[name])
                # The function may have rounded an element that it meant to leave as it was.
                if any(self._is_wrong(label, part, missing) for label, part in parts):
                    return name, missing
        wrote_any = any(stored.any() for stored in run.stored.values())
        for name, stored in run.stored.items():
            if not stored.all() and (stored.any() or not wrote_any) and self.is_left_over(name, stored):
                return name, ~stored
        return None

    def notes(self, run: SimulatedRun) -> tuple[str, ...]:
        """A warning if a match shows nothing, as when an earlier call left the results in the arrays."""
        written = {name: mask for name, mask in (run.stored or {}).items() if mask.any()}
        if not written or any(mask.any() for mask in self.changed.values()):
            return ()
        cleared = self._copies()
        for name, mask in written.items():
            cleared[name][mask] = np.zeros((), cleared[name].dtype)
        if not any(bits_differ(cleared[name], self.before[name]).any() for name in written):
            return ()
        copies = {name: cleared[name].copy() for name in written}
        with suppress(Exception):
            self._call_against(cleared, quietly=True)
            if not any(bits_differ(copies[name], cleared[name]).any() for name in written):
                return (f"Note: {self.source} changed no array. It must write in place, as in `T[:] = ...`.",)
        return ()

    def _is_wrong(self, label: str, values: np.ndarray, mask: np.ndarray) -> bool:
        with np.errstate(all="ignore"):
            expected = self._expected(label, self.tolerances.quick)
        masks = {label: np.broadcast_to(mask.T, values.T.shape).T}
        return bool(compare([expected], {label: values}, written=masks).mismatch)

    def is_left_over(self, name: str, stored: np.ndarray) -> bool:
        """Whether the elements that the kernel skips are right only because an earlier call filled them."""
        skipped = self.before[name][~stored]
        if is_struct(skipped) or skipped.dtype.kind == "S":
            return False
        if not bits_differ(skipped, np.full_like(skipped, skipped[0])).any():
            # A kernel may count on an array that was filled for it, as a histogram counts on zeros.
            is_result = not stored.any() or (self.after[name][stored] == skipped[0]).any()
            if _is_usual_start(skipped[0]) or (skipped.size > 1 and not is_result):
                return False
        copies = self._copies()
        copies[name][~stored] = 0
        with suppress(Exception):
            self._call_against(copies, quietly=True)
            return not bits_differ(copies[name], self.after[name]).any()
        return False

    def _expected(self, label: str, tolerance: Any) -> ExpectedOutput:
        values = self.tolerances.results[label]
        dtype, errors = ir.as_dtype(values.dtype), None
        if dtype.is_float and tolerance:
            values, errors = values.astype(np.float64), np.asarray(tolerance(label))
        return ExpectedOutput(
            label, dtype, values.shape, TensorValues(values, errors, list(map(range, values.shape)))
        )

    def _copies(self) -> dict[str, np.ndarray]:
        return host_arrays(self.before, keeps_overlaps=True, copy=True)

    def _call_against(self, arrays: NumpyArrays, quietly: bool = False) -> Any:
        """Numbers go as Python's, so that `rows * cols` cannot wrap. Structs and None go as they came."""
        assert self.oracle.against
        args = []
        for param, given in zip(self.call.signature.params, self.call.given):
            value = self.call.values[param.name]
            is_number = given is not None and not is_struct(value)
            args.append(arrays[param.name] if param.name in arrays else value.item() if is_number else given)
        args = self.oracle.taken_of(put_together(self.call.signature, args))
        with warnings.catch_warnings(action="ignore" if quietly else None):
            return self.oracle.against(*args)

    def _rerun(self, change: Change) -> NumpyArrays | None:
        """The function's results when each array of floats is changed first. None if it refuses them."""
        arrays, changed = self._copies(), dict[Any, np.ndarray]()
        for name, array in arrays.items():
            key = array.ctypes.data, array.shape, array.dtype  # one array that is passed twice stays one
            if key not in changed:
                others = [x for x in arrays.values() if (x.ctypes.data, x.shape, x.dtype) != key]
                changed[key] = _with_floats_changed(array, change, any(overlap(array, x) for x in others))
            arrays[name] = changed[key]
        with suppress(Exception), np.errstate(all="ignore"):
            self._call_against(arrays, quietly=True)
            return _as_numbers(arrays)
        return None

    def _require_writing(self, returned: Any) -> None:
        """Raise if the function gave its results in a way that the kernel cannot."""
        changed = [name for name, mask in self.changed.items() if mask.any()]
        values = returned if isinstance(returned, tuple | list) else [returned]
        is_new = [x is not None and not any(x is array for array in self.after.values()) for x in values]
        if any(is_new) and not changed:
            reason = "it returns a value and changes no array, but a CUDA kernel returns nothing"
            fix = "let it write into its arguments as the kernel does, as in `T[:] = A.T`"
            raise ArgumentError("compare with", self.source, reason, fix)
        results = {result.name: self.after[result.name] for result in self.call.signature.results}
        for name in changed:
            if not any(overlap(self.after[name], result) for result in results.values()):
                reason = f"it changes {name}, which the kernel may only read"
                raise ArgumentError("compare with", self.source, reason, f"let it work on {name}.copy()")


def _is_usual_start(value: np.generic) -> bool:
    """Whether sums, flags, minima or maxima usually start from this value."""
    if value.dtype.kind in "iu":
        limits = np.iinfo(value.dtype.name)
        return value.item() in (0, 1, -1, limits.min, limits.max)
    return bool(value.dtype.kind == "b" or value in (0, -1) or not abs(value.item()) < _HUGE)


def _positional_count(function: Callable[..., Any], unlimited: int) -> int:
    """How many arguments a function takes by position. One with `*args` counts as taking `unlimited`."""
    kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
    rest = inspect.Parameter.VAR_POSITIONAL
    return unlimited if rest in kinds else sum(kind < rest for kind in kinds)


def _with_floats_changed(array: np.ndarray, change: Change, in_place: bool) -> np.ndarray:
    if fields := array.dtype.names:
        for name in fields:
            _with_floats_changed(array[name], change, in_place=True)
    elif dtype_name(array).startswith(("float", "bfloat", "complex")):
        if not in_place:
            return np.asarray(change(array))
        array[...] = change(array)
    return array


def _parts(label: str, array: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """An array as arrays of real numbers, with their labels: one for each field of a struct."""
    if array.dtype.names:
        for name in array.dtype.names:
            yield from _parts(f"{label}.{name}", array[name])
    elif array.dtype.kind == "c":
        yield from ((f"{label}.real", array.real), (f"{label}.imag", array.imag))
    elif dtype_name(array) in ir.DATA_TYPES:
        yield label, array
    elif dtype_name(array).startswith("float8"):
        yield label, array.astype(ir.BFLOAT16.numpy)
    else:
        yield label, array[..., None].view(np.uint8)


def _as_numbers(arrays: NumpyArrays) -> dict[str, np.ndarray]:
    return {label: part for name, array in arrays.items() for label, part in _parts(name, array)}


def bits_differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Which elements differ in their bits, so that a NaN equals itself."""
    bits = np.dtype(f"u{first.itemsize}" if first.itemsize in (1, 2, 4, 8) else f"V{first.itemsize}")
    return np.asarray(first.view(bits) != second.view(bits))
