"""Unique names for tensors, buffers and loops."""

from collections.abc import Container


def fresh_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, or else the first of `wanted_2`, `wanted_3`, ... that is not taken."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    return name


def claim_name(wanted: str, taken: set[str]) -> str:
    """A fresh name, which is added to `taken`."""
    taken.add(name := fresh_name(wanted, taken))
    return name
