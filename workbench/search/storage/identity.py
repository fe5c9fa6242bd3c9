"""The key of a stored study: which program and device it is for, and which version measured it."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path
from typing import Any

import workbench
from workbench.targets import Target

_CODE_GENERATOR = ("ir", "arith", "frontend", "schedule", "passes", "auto", "cuda", "ptx", "runtime")
_TARGET_TEXT = re.compile(r"Target\(name=['\"](.*?)['\"], capability=(\d+),.* simulated=(True|False)")
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[-+]\d+)?")
_TOKEN = re.compile(rf"{_NUMBER.pattern}|\w+|[^\w\s]")
_BFLOAT16_ROUNDING = 2**-8  # the most that a constant changes when it is rounded to 16 bits
_SCALAR_TYPE = re.compile(r": \w+(?=[,)])")


@cache
def generator_version(simulated: bool) -> str:
    """A hash of all the source code that can change a schedule's kernel or its time."""
    root, digest = Path(workbench.__file__).parent, hashlib.sha256()
    paths = [
        path
        for package in _CODE_GENERATOR + ("sim", "cost_model") * simulated
        for path in (root / package).rglob("*")
    ]
    for path in sorted([*paths, *root.glob("targets.py"), *root.glob("memory_system.py")]):
        if path.suffix in (".py", ".json"):  # the cost model's constants are data
            digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


@dataclass(frozen=True)
class StudyKey:
    """A study is looked up by program and device. The other fields tell whether its times are current."""

    program: str = ""  # the graph's text, with its constants, shapes and dtypes; two programs may share it
    fingerprint: str = ""  # a hash of the graph, which may change with the version
    device: str = ""
    space: str = ""  # "derived" or "own"
    generator: str = ""  # see `generator_version`
    target: str = ""  # every limit and rate that was assumed of the device
    nvrtc: str = ""  # the version of NVRTC on the machine with the GPU

    @classmethod
    def of(
        cls,
        identity: tuple[str, str],
        target: Target,
        nvrtc: str,
        space: str = "",
        misaligned: Iterable[str] = (),
        orders: Iterable[tuple[str, tuple[int, ...]]] = (),
        in_place: Iterable[tuple[str, str]] = (),
    ) -> StudyKey:
        """The key under which this version stores a study. `identity` is a `Tunable.identity`."""
        device = _device(target.name, target.capability, target.simulated)
        device += "".join(f", misaligned {name}" for name in sorted(misaligned))  # they run other CUDA
        device += "".join(f", {name} in the order {order}" for name, order in sorted(orders))  # as do these
        device += "".join(f", {output} in place of {name}" for output, name in sorted(in_place))
        generator = generator_version(target.simulated)
        return cls(*identity, device, space, generator, repr(target), nvrtc)

    @classmethod
    def read(cls, stored: Any) -> StudyKey:
        """Parse a key that any version stored. A study that another tool made gets an empty key."""
        stored = stored if type(stored) is dict else {}
        parts = {field.name: str(stored.get(field.name, "")) for field in fields(cls)}
        # Version 0.1.0 named the device by the whole of its Target, and the space by a hash.
        if old := _TARGET_TEXT.match(parts.get("device", "")):
            device = _device(old[1], int(old[2]), old[3] == "True")
            parts |= {"device": device, "target": parts["device"], "space": ""}
        return cls(**parts)

    def may_be_program_of(self, other: StudyKey) -> bool:
        """Compare programs by fingerprint, or by their text if the keys come from different versions."""
        if self.fingerprint == other.fingerprint:
            return True
        return self.program == other.program and self.generator != other.generator

    def with_stored_program(self, stored: Iterable[StudyKey]) -> StudyKey:
        """This key, with `program` set to the text under which an earlier version stored the program.

        An upgrade can change what a function traces to. So if today's text is not stored, the most similar
        text of another version with the same name, parameters and shapes is used. A text that differs only
        in numbers or operators is not used: that is the user's edit, and not the work of an upgrade.
        """
        keys = [key for key in stored if key.device == self.device]
        texts = [
            key.program
            for key in keys
            if key.generator != self.generator
            and _signature_line(key.program) == _signature_line(self.program)
        ]
        if not texts or any(key.may_be_program_of(self) for key in keys):
            return self
        words = self.program.split()
        nearest = max(texts, key=lambda text: SequenceMatcher(None, text.split(), words).quick_ratio())
        return self if _is_an_edit(nearest, self.program) else replace(self, program=nearest)

    def is_as_new_as(self, today: StudyKey) -> bool:
        """Whether this study has today's code generator, target and NVRTC (if any), so its times compare."""
        same = (self.generator, self.target) == (today.generator, today.target)
        return same and today.nvrtc in ("", self.nvrtc)


def _device(name: str, capability: int, simulated: bool) -> str:
    return f"{'simulated ' * simulated}{name}, sm_{capability}"


def _signature_line(text: str) -> str:
    return _SCALAR_TYPE.sub("", text.partition("\n")[0])


def _is_an_edit(first: str, second: str) -> bool:
    """Whether two programs' texts have the same form, but differ in some numbers or operators."""
    old, new = (_TOKEN.findall(text.partition("\n")[2]) for text in (first, second))

    def is_same(a: str, b: str) -> bool:
        are_numbers = _NUMBER.fullmatch(a) and _NUMBER.fullmatch(b)
        return math.isclose(float(a), float(b), rel_tol=_BFLOAT16_ROUNDING) if are_numbers else a == b

    return len(old) == len(new) and not all(map(is_same, old, new))
