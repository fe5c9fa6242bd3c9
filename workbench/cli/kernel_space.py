"""The space of a .cu or .ptx file, from the options `--knob`, `--block`, `--size` and their like."""

import re
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workbench.api import HandwrittenCode
from workbench.cli.formulas import Formulas
from workbench.cli.program_arguments import NAMED, read_tensor
from workbench.cli.typed_values import read_value
from workbench.errors import ArgumentError
from workbench.runtime import HandwrittenKernel

SPACE_OPTIONS = ("knob", "define", "block", "size", "per_block", "grid", "shared", "restrict", "symbol")
_C_INTEGER = re.compile(r"([-+]?(?:0x[\da-f]+|0b[01]+|0[0-7]*|[1-9]\d{0,19}))[ul]{0,3}", re.I | re.A)
_C_FLOAT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)[fl]?", re.I | re.A)
_RANGE = re.compile(r"(\d{1,15})\.\.(\d{1,15})(?:\.\.([1-9]\d{0,14}))?")


class KernelSpace:
    """`space(code, knob)` for `wb.tune`. Its formulas may use the knobs, the defines and these `scalars`."""

    def __init__(self, options: Namespace, scalars: Mapping[str, Any]) -> None:
        self.knobs = {name: _choices(name, text) for name, text in _by_name("--knob", options.knob).items()}
        self.defines = {name: _number_or_text(x) for name, x in _by_name("--define", options.define).items()}
        self.symbols = {name: _symbol(name, x) for name, x in _by_name("--symbol", options.symbol).items()}
        self.scalars = scalars
        if twice := self.knobs.keys() & self.defines.keys():
            raise ArgumentError("read", f"--define {min(twice)}", "it is also a knob", "keep one")
        if (
            not options.block
            or bool(options.size) == bool(options.grid)
            or (options.per_block and options.grid)
        ):
            reason = "its launch needs --block, and either --size or --grid"
            fix = "add options such as `--knob THREADS=128,256 --block THREADS --size 1000000`"
            raise ArgumentError("tune", options.program, reason, fix)
        names = [*self.knobs, *self.defines, *scalars]
        self.block, self.shared = (
            Formulas("--block", options.block, names),
            Formulas("--shared", options.shared or "0", names),
        )
        self.extent = Formulas("--grid" if options.grid else "--size", options.grid or options.size, names)
        self.per_block = (
            Formulas("--per-block", options.per_block, names) if options.per_block else self.block
        )
        self.is_grid = bool(options.grid)
        self.restrictions = [Formulas("--restrict", text, names) for text in options.restrict or ()]
        if len(self.shared.parts) != 1:
            raise ArgumentError("read", self.shared.culprit, "it is not one number of bytes", "keep one")

    def __call__(self, code: HandwrittenCode, knob: Callable[..., Any]) -> HandwrittenKernel | None:
        macros = self.defines | {name: knob(name, choices) for name, choices in self.knobs.items()}
        known = {**self.scalars, **{name: _as_c_reads(value) for name, value in macros.items()}}
        if not all(all(restriction.values(known)) for restriction in self.restrictions):
            return None
        # A template's argument must not be a macro too, which would replace the parameter of that name.
        head, bracket, arguments = (code.name or "").partition("<")
        in_name = macros.keys() & re.findall(r"\w+", arguments)
        name = head + bracket + re.sub(r"\w+", lambda word: str(macros.get(word[0], word[0])), arguments)
        is_ptx = code.language == "ptx"
        defines = {key: value for key, value in macros.items() if not (is_ptx or key in in_name)}
        [shared] = self.shared.whole_numbers(known)
        block = self.block.whole_numbers(known)
        return code.build(self._grid(known), block, shared, defines, self.symbols, name or None)

    def _grid(self, known: Mapping[str, Any]) -> list[int]:
        extents = self.extent.whole_numbers(known)
        if self.is_grid:
            return extents
        covered = [*self.per_block.whole_numbers(known), *[1] * len(extents)]
        if min(covered) < 1:
            raise ArgumentError("work out", self.per_block.culprit, "it is below 1", "correct the formula")
        return [-(-extent // each) for extent, each in zip(extents, covered)]


def _by_name(option: str, words: Sequence[str] | None) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words or ():
        if not (match := NAMED.fullmatch(word)):
            raise ArgumentError("read", f"{option} {word}", "it has no name", f"write {option} NAME=...")
        if match["name"] in found:
            raise ArgumentError("read", f"{option} {word}", f"{match['name']} is given twice", "keep one")
        found[match["name"]] = match["value"].strip()
    return found


def _choices(name: str, text: str) -> Sequence[Any]:
    """A knob's choices, from 8,16,32 or from 32..256..32, which includes its end."""
    if match := _RANGE.fullmatch(text):
        choices: Sequence[Any] = range(int(match[1]), int(match[2]) + 1, int(match[3] or 1))
    else:
        words = [word.strip() for word in text.split(",")]
        choices = list(map(_number_or_text, words)) if all(words) and ".." not in text else []
    if not choices:
        fix = f"write {name}=8,16,32, or {name}=32..256..32 for the first, the last and the step"
        raise ArgumentError("read", f"--knob {name}={text}", "these are no choices", fix)
    return choices


def _number_or_text(word: str) -> int | str:
    """Anything but a plain whole number stays text, for C to read."""
    return int(word) if re.fullmatch(r"-?(0|[1-9]\d{0,18})", word) else word


def _as_c_reads(value: int | str) -> int | float | str:
    """A macro's value in a formula: a literal such as `false`, `0x20`, `32u` or `0.5f` is its number."""
    if isinstance(value, int):
        return value
    if value in ("true", "false"):
        return value == "true"
    if match := _C_INTEGER.fullmatch(value):
        return int(match[1], 8 if re.match(r"[-+]?0\d", value) else 0)
    return float(match[1]) if (match := _C_FLOAT.fullmatch(value)) else value


def _symbol(name: str, word: str) -> Any:
    return read_tensor(word, None) if word.endswith(".npy") else read_value(name, word, Any)
