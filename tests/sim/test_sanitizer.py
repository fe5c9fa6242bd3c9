"""The sanitizer and the counters, driven by a Python function in place of the IR's interpreter."""

import numpy as np
import pytest

from workbench.sim import Fault
from workbench.sim.lanes import LAUNCH_AXES, BlockGroup, LaunchShape
from workbench.sim.profiler.counters import count_access
from workbench.sim.sanitizer.allocation import Allocation
from workbench.sim.sanitizer.divergence import blocks_reaching_barrier
from workbench.sim.sanitizer.faults import SourceMap
from workbench.sim.sanitizer.memory import CheckedMemory

LINES = ["tile[t] = data[64 * b + t];", "__syncthreads();", "data[64 * b + t] = tile[last - t];"]
SHAPE = LaunchShape((3, 1, 1), (64, 1, 1))


def reverse_each_block(filling=64, waiting=64, last=63):
    """The first `filling` threads run line 1, and the first `waiting` line 2."""
    source = SourceMap("reverse", len(LINES), lambda site: (site + 1, LINES[site]))
    array, group = np.arange(192.0), BlockGroup(SHAPE, np.arange(3))
    data, tile = (
        Allocation("data", "global", array.dtype, (192,)),
        Allocation("tile", "shared", array.dtype, (64,)),
    )
    memory = CheckedMemory(SHAPE, source, written={})
    memory.attach(data, array, is_written=True)
    memory.begin(group)
    memory.allocate(tile, LAUNCH_AXES)
    t, b = group.ids["threadIdx.x"], group.ids["blockIdx.x"]

    def copy(site, target, to, origin, offset, mask=True):
        memory.check_read(site, origin, offset, mask)
        memory.write(site, target, to, memory.fetch(site, origin, offset), mask)

    copy(0, tile, t, data, 64 * b + t, t < filling)
    if waiting:
        memory.pass_barrier(blocks_reaching_barrier(group, source, 1, t < waiting))
    copy(2, data, 64 * b + t, tile, last - t)
    return array


def test_a_right_kernel_runs():
    np.testing.assert_array_equal(reverse_each_block(), np.arange(192.0).reshape(3, 64)[:, ::-1].ravel())


@pytest.mark.parametrize(
    ("mistake", "kind", "line"),
    [
        ({"waiting": 0}, "race", 3),
        ({"waiting": 40}, "divergent barrier", 2),
        ({"last": 64}, "out of bounds", 3),
        ({"filling": 60}, "uninitialized", 3),
    ],
)
def test_each_mistake_is_found_on_its_line(mistake, kind, line):
    with pytest.raises(Fault) as caught:
        reverse_each_block(**mistake)
    assert (caught.value.kind, caught.value.line) == (kind, line)
    assert LINES[line - 1] in str(caught.value)


def test_sectors_and_conflicts_are_counted_for_each_warp():
    group = BlockGroup(SHAPE, np.arange(1))
    t = group.ids["threadIdx.x"]
    assert count_access(group, "global", 8 * t, 4, t < 48, False)["sectors"].ravel().tolist() == [8, 4]
    assert count_access(group, "shared", 8 * t, 4, t < 48, False)["conflicts"].ravel().tolist() == [1, 0]
