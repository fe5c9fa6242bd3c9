"""Dividing each axis of a grid into stretches of blocks that take the same route through the code.

An even sample cannot tell where the blocks that fail a guard begin, as in a grid that is larger than its
data. So each stretch gets a sample of its own.
"""

from collections.abc import Sequence

import numpy as np

from workbench.sim.lanes import Value
from workbench.sim.profiler.sampling import Stretch
from workbench.sim.ptx.launch import PtxLaunch
from workbench.sim.ptx.profiler.sliced_program import SlicedProgram
from workbench.sim.ptx.profiler.strides import first_threads

_PROBES = 2**10  # blocks along an axis, in one run
_MOST_STRETCHES = 4  # with more, routes follow the data or a period, and an even sample does better


def stretches_of(sliced: SlicedProgram, launch: PtxLaunch, axis: int, most_blocks: int) -> Sequence[Stretch]:
    """The stretches along one axis, judged by the first threads of the blocks at 0 on the other axes."""
    extent, pitch = launch.grid[axis], int(np.prod(launch.grid[:axis]))
    whole, probes = [Stretch(0, extent)], min(_PROBES, most_blocks) // _MOST_STRETCHES
    if probes < 3:
        return whole
    places = _spread(0, extent - 1, probes * _MOST_STRETCHES)
    for _ in range(extent.bit_length()):  # each run at least halves the gaps
        routes = first_threads(sliced, launch, places * pitch).routes
        changes = np.flatnonzero((routes[:, 1:] != routes[:, :-1]).any(0))
        if not 0 < len(changes) < _MOST_STRETCHES:
            return whole
        gaps = list(zip(places[changes].tolist(), places[changes + 1].tolist()))
        if all(after == before + 1 for before, after in gaps):
            break
        places = np.unique(np.concatenate([[0, extent - 1], *(_spread(*gap, probes) for gap in gaps)]))
    else:  # the routes depend on which blocks run
        return whole
    starts = [0, *(after for _, after in gaps)]
    lengths, steps = np.diff([*starts, extent]), routes.sum(0)[[0, *(changes + 1)]]
    main = int(np.argmax(np.where(lengths > 1, steps, -1)))
    return [
        Stretch(start, int(length), at == main) for at, (start, length) in enumerate(zip(starts, lengths))
    ]


def _spread(first: int, last: int, count: int) -> Value:
    return np.unique(np.linspace(first, last, count).round().astype(int))
