"""Python values as the bodies of macros."""

import math
import re
from collections.abc import Mapping

import numpy as np

from workbench.errors import ArgumentError

Defines = tuple[tuple[str, str], ...]  # each macro's name and body, sorted by name


def as_macros(defines: Mapping[str, object] | None) -> Defines:
    if defines is None:
        return ()
    if not isinstance(defines, Mapping):
        fix = 'pass a dict, such as {"TILE": 32}'
        raise ArgumentError("use the defines", repr(defines), "they are not a dict", fix)
    for name in defines:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ArgumentError("define", repr(name), "it is not a C identifier", "use letters, digits and _")
    return tuple(sorted((name, _body(name, value)) for name, value in defines.items()))


def _body(name: str, value: object) -> str:
    if isinstance(value, int | np.integer | np.bool_):
        return f"{int(value)}{'ULL' * (int(value) >= 2**63)}"
    if isinstance(value, float | np.floating):
        if math.isfinite(value):
            return repr(float(value)) + "f" * isinstance(value, np.float32 | np.float16)
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    if not isinstance(value, str):
        fix = 'give a number, a bool, or C as text, such as "float"'
        raise ArgumentError("define", repr(name), f"its value is {value!r}", fix)
    code = re.sub(r'"(?:\\.|[^"\\])*"|/\*.*?\*/', "", value)
    if not value.replace("\t", " ").isprintable() or "/*" in code or value.rstrip().endswith("\\"):
        reason = f"its value {value!r} does not end on its own line"
        raise ArgumentError("define", repr(name), reason, "remove the line break, backslash or open comment")
    return str(value)
