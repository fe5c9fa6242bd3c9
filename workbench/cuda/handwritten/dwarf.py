"""Reads the DWARF debug information that NVRTC writes into PTX under `-G`, as a tree of entries."""

import io
import re
from dataclasses import dataclass, field
from typing import Any

# The sizes of attributes that are plain numbers, by their DW_FORM code.
_NUMBER_BYTES = {0x01: 8, 0x05: 2, 0x06: 4, 0x07: 8, 0x0B: 1, 0x0C: 1, 0x10: 4, 0x13: 4, 0x17: 4, 0x19: 0}
_BLOCK_LENGTH_BYTES = {0x03: 2, 0x04: 4, 0x0A: 1}
_STRING, _SIGNED, _UNSIGNED = 0x08, 0x0D, 0x0F
_HEADER_BYTES = 11


@dataclass(eq=False)
class DebugEntry:
    """A type, a member, a function or the like. An attribute refers to another entry by its offset."""

    tag: int
    attributes: dict[int, Any]
    children: list["DebugEntry"] = field(default_factory=list)


def read_entries(ptx: str) -> dict[int, DebugEntry]:
    """The entries by their offsets. There are none if the PTX has a form of data that is not read here."""
    abbreviations, entries = _abbreviations(_section(ptx, "abbrev")), {}
    data, open_lists = _section(ptx, "info"), [list[DebugEntry]()]
    data.seek(_HEADER_BYTES)
    while open_lists:
        offset = data.tell()
        if not (code := leb128(data)):
            open_lists.pop()
            continue
        tag, has_children, forms = abbreviations[code]
        attributes = {name: _attribute(data, form) for name, form in forms}
        if None in attributes.values():
            return {}
        entries[offset] = entry = DebugEntry(tag, attributes)
        open_lists[-1].append(entry)
        open_lists += [entry.children] * has_children
    return entries


def leb128(data: io.BytesIO, is_signed: bool = False) -> int:
    """The next number, stored seven bits to a byte. It is 0 at the end of the data."""
    number = shift = 0
    while byte := data.read(1):
        number, shift = number | (byte[0] & 0x7F) << shift, shift + 7
        if byte[0] < 0x80:
            return number - (is_signed and byte[0] >= 0x40) * 2**shift
    return number


def _section(ptx: str, name: str) -> io.BytesIO:
    """A section's bytes, with zeros for the addresses of labels."""
    section, data = re.search(rf"\.section\s+\.debug_{name}\s*\{{([^}}]*)", ptx), bytearray()
    for bits, values in re.findall(r"^\s*\.b(\d+) ([^\n/]*)", section[1] if section else "", re.MULTILINE):
        for value in map(str.strip, values.split(",")):
            number = int(value) if value.lstrip("-").isdigit() else 0
            data += (number % 2 ** int(bits)).to_bytes(int(bits) // 8, "little")
    return io.BytesIO(data)


def _abbreviations(data: io.BytesIO) -> dict[int, tuple[int, int, list[tuple[int, int]]]]:
    """For each code: an entry's tag, whether it has children, and the name and form of each attribute."""
    found = {}
    while code := leb128(data):
        found[code] = leb128(data), leb128(data), list(iter(lambda: (leb128(data), leb128(data)), (0, 0)))
    return found


def _attribute(data: io.BytesIO, form: int) -> int | str | bytes | None:
    if form in _NUMBER_BYTES:
        return int.from_bytes(data.read(_NUMBER_BYTES[form]), "little")
    if form in _BLOCK_LENGTH_BYTES:
        return data.read(int.from_bytes(data.read(_BLOCK_LENGTH_BYTES[form]), "little"))
    if form == _STRING:
        return b"".join(iter(lambda: data.read(1).strip(b"\0"), b"")).decode(errors="replace")
    return leb128(data, form == _SIGNED) if form in (_SIGNED, _UNSIGNED) else None
