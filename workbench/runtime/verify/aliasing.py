"""Copying a call's arrays to the host so that those which overlap still do, as pointers into one buffer."""

from collections.abc import Mapping

import numpy as np

from workbench.runtime.launcher.arrays import (
    Array,
    address,
    device_of,
    is_plain,
    is_same_view,
    overlap,
    plain_numpy,
)


def overlapping_groups(arrays: Mapping[str, Array]) -> list[dict[str, int]]:
    """The arrays that are one piece of memory, each with its offset in bytes from the first."""
    groups: list[list[str]] = []
    for name, array in sorted(arrays.items(), key=lambda item: address(item[1])):
        group = next((g for g in groups if any(_alias(array, arrays[n]) for n in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(name)
    return [{name: address(arrays[name]) - address(arrays[group[0]]) for name in group} for group in groups]


def in_one_buffer(values: Mapping[str, np.ndarray], offsets: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Copies of the arrays that `offsets` names, at those places in one new piece of memory."""
    memory = np.empty(max(offset + values[name].nbytes for name, offset in offsets.items()), np.uint8)
    copies = {}
    for name, offset in offsets.items():
        copies[name] = np.ndarray(values[name].shape, values[name].dtype, memory, offset)
        copies[name][...] = values[name]
    return copies


def host_arrays(
    arrays: Mapping[str, Array], keeps_overlaps: bool, copy: bool = False
) -> dict[str, np.ndarray]:
    """Contiguous NumPy arrays with these values. Without `copy`, they may be the caller's own."""
    found: dict[str, np.ndarray] = {}
    for group in overlapping_groups(arrays) if keeps_overlaps else [{name: 0} for name in arrays]:
        values = {name: plain_numpy(arrays[name]) for name in group}
        first = arrays[next(iter(group))]
        if len(group) == 1 or (not copy and device_of(first) is None and is_plain(first)):
            found |= {name: array.copy() if copy else array for name, array in values.items()}
        else:
            found |= in_one_buffer(values, group)
    return {name: found[name] for name in arrays}


def _alias(first: Array, second: Array) -> bool:
    return overlap(first, second) and (is_same_view(first, second) or (is_plain(first) and is_plain(second)))
