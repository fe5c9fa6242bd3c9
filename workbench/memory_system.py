"""Counting the sectors, cache lines and bank conflicts of one warp's memory request, by NVIDIA's rules.

Each function takes byte addresses over the axes (..., lane), with IDLE for lanes that take no part, and
gives counts over the other axes. `width` is the bytes that each lane moves.
"""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from workbench.targets import WARP

Value = NDArray[Any]
Wavefront = tuple[bool, dict[int, list[int]]]  # whether a conflict caused it, and its lanes by first bank

IDLE = -1
SECTOR = 32  # bytes: the unit of global memory transfers
LINE = 128  # bytes in an L1 cache line
BANKS = 32
BANK_BYTES = 4


def _firsts(ordered: Value) -> Value:
    """Marks the first lane of each run of one value, leaving out idle lanes."""
    marks = ordered >= 0
    marks[..., 1:] &= ordered[..., 1:] != ordered[..., :-1]
    return marks


def global_counts(addresses: Value, width: int) -> dict[str, Value]:
    """The distinct bytes asked for, and the sectors and lines that hold them."""
    ordered = np.sort(addresses, axis=-1)
    cells = _firsts(ordered).sum(-1)
    sectors, lines = (_firsts(ordered // unit).sum(-1) for unit in (SECTOR, LINE))
    return {"requests": cells > 0, "bytes": cells * width, "sectors": sectors, "lines": lines}


def local_addresses(offsets: Value, lanes: Value) -> Value:
    """Where offsets into each thread's local memory lie: a warp's threads have consecutive 4-byte words."""
    return (offsets // BANK_BYTES * WARP + lanes) * BANK_BYTES + offsets % BANK_BYTES


def constant_counts(addresses: Value) -> dict[str, Value]:
    """Constant memory serves one address at a time, so each further address takes another turn."""
    distinct = _firsts(np.sort(addresses, axis=-1)).sum(-1)
    return {"requests": distinct > 0, "serialized": np.maximum(distinct - 1, 0)}


def atomic_turns(addresses: Value) -> Value:
    """The turns that an atomic takes beyond the first: lanes with one address update it one after another."""
    ordered, lanes = np.sort(addresses, axis=-1), np.arange(WARP)
    run_starts = np.maximum.accumulate(_firsts(ordered) * lanes, axis=-1)
    return ((lanes - run_starts) * (ordered >= 0)).max(-1)


def _lanes_at_once(width: int) -> int:
    return min(BANKS * BANK_BYTES // width, WARP)


def _wavefronts(addresses: Value, width: int, lanes: int) -> Value:
    """The wavefronts for each group of `lanes` lanes: the most distinct words that it needs from one bank."""
    word = max(width, BANK_BYTES)  # a wide access is aligned, so its banks act as one
    words = np.sort((addresses // word).reshape(-1, lanes), axis=-1)
    banks = BANKS * BANK_BYTES // word
    slots = np.arange(len(words))[:, None] * banks + (words & banks - 1)
    hits = np.bincount(slots[_firsts(words)], minlength=len(words) * banks)
    return hits.reshape(*addresses.shape[:-1], WARP // lanes, banks).max(-1)


def _is_paired(addresses: Value) -> Value:
    """Whether every lane i has the same address as lane i ^ 1, or every lane the same as lane i ^ 2."""
    partners = (addresses[..., np.arange(WARP) ^ distance] for distance in (1, 2))
    agree = [((addresses == other) | (addresses < 0) | (other < 0)).all(-1) for other in partners]
    return agree[0] | agree[1]


def shared_counts(addresses: Value, width: int, may_pair: bool = False) -> dict[str, Value]:
    """Count shared-memory wavefronts and conflicts. A wavefront serves one word from each bank.

    8-byte accesses go half a warp at a time, and 16-byte ones a quarter. A load `may_pair`: it serves twice
    as many lanes at once if they want the same address in pairs. Conflicts are the wavefronts beyond one for
    each part.
    """
    lanes = _lanes_at_once(width)
    parts = _wavefronts(addresses, width, lanes)
    wavefronts, least = parts.sum(-1), (parts > 0).sum(-1)
    if may_pair and lanes < WARP and (paired := _is_paired(addresses)).any():
        wavefronts = np.where(paired, _wavefronts(addresses, width, 2 * lanes).sum(-1), wavefronts)
    return {"requests": least > 0, "wavefronts": wavefronts, "conflicts": np.maximum(wavefronts - least, 0)}


def shared_wavefronts(addresses: Value, width: int, may_pair: bool = False) -> list[Wavefront]:
    """For one request, list the wavefronts that `shared_counts` counts."""
    lanes, word = _lanes_at_once(width), max(width, BANK_BYTES)
    words = (addresses // word).tolist()

    def in_parts_of(size: int) -> Iterator[Wavefront]:
        for first in range(0, WARP, size):
            queues: dict[int, dict[int, list[int]]] = {}  # the lanes, by bank and then by word
            for lane, wanted in enumerate(words[first : first + size], first):
                if wanted >= 0:
                    bank = wanted * word // BANK_BYTES % BANKS
                    queues.setdefault(bank, {}).setdefault(wanted, []).append(lane)
            for place, served in enumerate(zip_longest(*(queue.values() for queue in queues.values()))):
                yield place > 0, {bank: askers for bank, askers in zip(queues, served) if askers}

    sizes = (lanes, 2 * lanes) if may_pair and lanes < WARP and _is_paired(addresses) else (lanes,)
    return min((list(in_parts_of(size)) for size in sizes), key=len)
