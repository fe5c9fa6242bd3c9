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


def host_arrays(
    arrays: Mapping[str, Array], keeps_overlaps: bool, copy: bool = False
) -> dict[str, np.ndarray]:
    """Contiguous NumPy arrays with these values. Without `copy`, they may be the caller's own."""
    groups: list[list[str]] = []
    for name, array in sorted(arrays.items(), key=lambda item: address(item[1])):
        group = next((g for g in groups if keeps_overlaps and any(_alias(array, arrays[n]) for n in g)), None)
        if group is None:
            groups.append(group := [])
        group.append(name)
    found: dict[str, np.ndarray] = {}
    for group in groups:
        values = {name: plain_numpy(arrays[name]) for name in group}
        first = arrays[group[0]]
        if len(group) == 1 or (not copy and device_of(first) is None and is_plain(first)):
            found |= {name: array.copy() if copy else array for name, array in values.items()}
            continue
        offsets = {name: address(arrays[name]) - address(first) for name in group}
        memory = np.empty(max(offsets[name] + values[name].nbytes for name in group), np.uint8)
        for name, array in values.items():
            found[name] = np.ndarray(array.shape, array.dtype, memory, offsets[name])
            found[name][...] = array
    return {name: found[name] for name in arrays}


def _alias(first: Array, second: Array) -> bool:
    return overlap(first, second) and (is_same_view(first, second) or (is_plain(first) and is_plain(second)))
