"""The members of the structs that a kernel takes, from the compiler's debug information.

C++ cannot list a struct's members, and its text may hide some in macros, base classes and templates. A
debugger needs them all, so the compiler writes them down under `-G`.
"""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from workbench.cuda.handwritten.dwarf import DebugEntry, leb128, read_entries
from workbench.cuda.handwritten.probe import CMember, CType, dtype_of

# DWARF's numbers for tags, and then for attributes.
_ARRAY, _CLASS, _ENUM, _PARAMETER, _MEMBER, _POINTER, _REFERENCE = 0x01, 0x02, 0x04, 0x05, 0x0D, 0x0F, 0x10
_STRUCT, _TYPEDEF, _BASE_CLASS, _CONST, _FUNCTION, _VOLATILE = 0x13, 0x16, 0x1C, 0x26, 0x2E, 0x35
_NAME, _BYTES, _BITS, _COUNT, _OFFSET, _TYPE, _LINKAGE_NAME = 0x03, 0x0B, 0x0D, 0x37, 0x38, 0x49, 0x2007
_VOID = CType("void", False, False, None, 1, 0, ())


def may_be_struct(c_type: CType) -> bool:
    """Whether a type, or what it points to, is none of void, a number, a vector and a pointer."""
    return c_type.dtype is None and c_type.size > 0 and not c_type.points_to_pointers


def with_members(types: Sequence[CType], debug_ptx: str, entry: str) -> list[CType]:
    """The types of a kernel's parameters, with the members of those structs whose layout is plain."""
    reader = _TypeReader(read_entries(debug_ptx))
    described = [
        reader.type_of(child)
        for function in reader.entries.values()
        if function.tag == _FUNCTION and function.attributes.get(_LINKAGE_NAME) == entry
        for child in function.children
        if child.tag == _PARAMETER
    ]
    if len(described) != len(types):
        return list(types)
    return [
        replace(known, members=found.members) if may_be_struct(known) and found.size == known.size else known
        for known, found in zip(types, described)
    ]


class _TypeReader:
    def __init__(self, entries: dict[int, DebugEntry]) -> None:
        self.entries = entries
        self._members: dict[DebugEntry, tuple[CMember, ...] | None] = {}

    def type_of(self, owner: DebugEntry) -> CType:
        """The type of a parameter or a member, or the one that another type is made from."""
        if (entry := self.entries.get(owner.attributes.get(_TYPE, -1))) is None:
            return _VOID
        name, size = entry.attributes.get(_NAME, ""), entry.attributes.get(_BYTES, 0)
        if entry.tag in (_TYPEDEF, _VOLATILE):
            inner = self.type_of(entry)
            return replace(inner, text=name) if name and inner.text == "struct" else inner
        if entry.tag == _CONST:
            inner = self.type_of(entry)
            return inner if inner.is_pointer else replace(inner, text=f"const {inner.text}", is_const=True)
        if entry.tag in (_POINTER, _REFERENCE):
            inner = self.type_of(entry)
            if inner.is_pointer:
                return CType(f"{inner.text}*", True, False, None, 1, 8, ())
            return replace(inner, text=f"{inner.text} *", is_pointer=True, shape=())
        if entry.tag == _ARRAY:
            inner = self.type_of(entry)
            return replace(
                inner, shape=(*(c.attributes.get(_COUNT, 0) for c in entry.children), *inner.shape)
            )
        if entry.tag == _ENUM:
            return CType(f"enum {name}", False, False, dtype_of("int", size)[0], 1, size, ())
        dtype, lanes = dtype_of(f"cuda::std::{name}" if name.startswith("complex<") else name, size)
        # Names that start with two underscores are CUDA's own, such as a type that packs four float8s.
        is_struct = entry.tag in (_STRUCT, _CLASS) and dtype is None and size and not name.startswith("__")
        members = self._members_of(entry) if is_struct else None
        text = "struct" if name.startswith("_Z") or not name else name  # it has no name of its own
        return CType(text, False, False, dtype, lanes, size, (), members)

    def _members_of(self, struct: DebugEntry) -> tuple[CMember, ...] | None:
        """None if some have no bytes or no name of their own: bit-fields, and those of an unnamed union."""
        if struct not in self._members:
            self._members[struct] = None  # which is what a pointer to it sees from inside it
            found = list(self._read_members(struct))
            members = tuple(filter(None, found))
            if len({member.name for member in members}) == len(found):
                self._members[struct] = members
        return self._members[struct]

    def _read_members(self, struct: DebugEntry) -> Iterator[CMember | None]:
        for child in struct.children:
            if child.tag not in (_MEMBER, _BASE_CLASS) or _OFFSET not in child.attributes:
                yield from [None] * (_BITS in child.attributes)
                continue
            # The offset is an expression: one byte for "add", and then the number.
            offset, c_type = leb128(io.BytesIO(child.attributes[_OFFSET][1:])), self.type_of(child)
            name = child.attributes.get(_NAME) if child.tag == _MEMBER else None
            if _BITS in child.attributes or (not name and c_type.members is None):
                yield None
            elif not name:  # the members of a base class or of an unnamed struct count as its own
                yield from (inner._replace(offset=offset + inner.offset) for inner in c_type.members or ())
            elif math.prod(c_type.shape):
                yield CMember(name, offset, c_type)
