"""Which kernel a name means, and the names that users wrote for the compiler's mangled ones."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.errors import ArgumentError, suggest


@dataclass(frozen=True)
class KernelHead:
    """What the text says of a kernel. Of one that a macro declares, only the name is known."""

    name: str  # with its namespaces, and without template arguments
    template: str = ""  # such as "template <int N>"
    signature: str = ""  # the parameters, as written
    parameter_names: tuple[str, ...] = ()  # empty for a parameter with no name
    restricted: tuple[int, ...] = ()  # the positions of those that are declared __restrict__
    instance: str = ""  # the template arguments of an explicit instance, such as "<float>"
    lines: range = range(0)

    @property
    def has_defaults(self) -> bool:
        """Whether it is a template whose first parameter has a default, and so all the others too."""
        return bool(re.match(r"template\s*<[^,]*=", self.template))


def name_parts(mangled: str) -> list[str]:
    """The namespaces and name in a mangled name. For a function's variable, they are the function's."""
    match = re.match(r"_ZZ?(N?)K?", mangled)
    if not match:
        return [mangled]
    parts, at = [], match.end()
    while length := re.match(r"L?(\d+)", mangled[at:]):
        at += length.end() + int(length[1])
        parts.append(mangled[at - int(length[1]) : at])
        if not match[1]:
            break
    return [part for part in parts if not part.startswith(("_GLOBAL__N", "_INTERNAL"))] or [mangled]


def demangle(mangled: str) -> str:
    """A function's or variable's name as it was written: `_ZZ9transposeE4tile` is `tile`."""
    if mangled.startswith("_ZZ"):
        for length in reversed(list(re.finditer(r"E(\d+)", mangled))):
            end = length.end() + int(length[1])
            if end <= len(mangled) and re.fullmatch(r"(_\d|__\d+_)?(\$\d+)?", mangled[end:]):
                return mangled[length.end() : end]
    return "::".join(name_parts(mangled))


def base_name(name: str) -> str:
    """A kernel's name without template arguments or parameter types."""
    return re.split(r"[<(]", name, maxsplit=1)[0].strip().removeprefix("::")


def choose(name: str | None, heads: Sequence[KernelHead]) -> str:
    """The full name of the kernel that `name` means, with the arguments and types that `name` has."""
    known = list(dict.fromkeys(head.name for head in heads))
    culprit = "a kernel" if name is None else f"the kernel {name!r}"
    if not known:
        fix = "write one as `__global__ void name(...) { ... }`"
        raise ArgumentError("find", culprit, "the source has no __global__ function", fix)
    base = base_name(name or "")
    matches = [base] if base in known else [full for full in known if not base or full.endswith(f"::{base}")]
    if not matches:
        raise ArgumentError("find", culprit, "the source has none of that name", suggest(base, known))
    if len(matches) > 1:
        reason = f"the source has {len(matches)}: {', '.join(matches)}"
        raise ArgumentError("choose", culprit, reason, f"pass one as `name`, such as name={matches[0]!r}")
    return matches[0] + (name.partition(base)[2].strip() if name else "")


def as_expression(name: str) -> str:
    """C++ for the address of a kernel. Parameter types, as in "scale(float*, int)", pick an overload."""
    depth = 0
    for at in reversed(range(len(name) if name.endswith(")") else 0)):
        depth += (name[at] == ")") - (name[at] == "(")
        if not depth:
            return f"static_cast<void (*){name[at:]}>({name[:at]})"
    return name


def unresolved(name: str, heads: Sequence[KernelHead], complaint: str) -> ArgumentError:
    """The error for the name of an existing kernel that the compiler cannot tie to one function."""
    base = base_name(name)
    heads = [head for head in heads if head.name == base]
    templates = [head.template for head in heads if head.template]
    overloads = list(dict.fromkeys(f"{base}({head.signature})" for head in heads if not head.instance))
    if templates and "<" not in name:
        reason, fix = f"it is a template, and needs arguments for `{templates[0]}`", f'name="{base}<...>"'
    elif len(overloads) > 1 and not name.endswith(")"):
        reason, fix = f"it is overloaded: {'; '.join(overloads)}", f"name={overloads[0]!r}"
    else:
        reason, fix = complaint, f"a name that fits `{' '.join([*templates[:1], *overloads[:1]])}`"
    return ArgumentError("choose", f"the kernel {name!r}", reason, f"pass {fix}")
