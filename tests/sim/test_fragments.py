import numpy as np
import pytest

from tests.sim.by_hand import TX, counter, kernel, local, number, shared, tensor, when
from workbench import ir, sim
from workbench.ir import FLOAT16, Allocate, Barrier, LoadMatrix, MatrixMultiply, Store, loop
from workbench.sim.warp_instructions import positions


def test_lane_13_holds_what_the_ptx_manual_says():
    def held(layout):
        return list(zip(layout[0][:, 13].tolist(), layout[1][:, 13].tolist()))

    # groupID is 3 and threadID_in_group is 1.
    mma = ir.matrix_instruction(FLOAT16)
    assert held(positions(mma.a)) == [(3, 2), (3, 3), (11, 2), (11, 3), (3, 10), (3, 11), (11, 10), (11, 11)]
    assert held(positions(mma.b)) == [(2, 3), (3, 3), (10, 3), (11, 3)]
    assert held(positions(mma.c)) == [(3, 2), (3, 3), (11, 2), (11, 3)]


def tile_product(dtype=FLOAT16, threads_that_multiply=64):
    """Each of two warps multiplies its own 16 x 16 tile of `a` by `b`."""
    a, b, out = tensor("a", 512, dtype=dtype), tensor("b", 128, dtype=dtype), tensor("out", 32, 8)
    a_tile, b_tile = shared("a_tile", 512, dtype=dtype), shared("b_tile", 128, dtype=dtype)
    left, right, total = local("left", 8, dtype=dtype), local("right", 4, dtype=dtype), local("total", 4)
    warp, lane = TX // 32, TX % 32
    two, four, eight = counter("two", 2), counter("four", 4), counter("eight", 8)
    return kernel(
        [a, b, out],
        *map(Allocate, (a_tile, b_tile, left, right, total)),
        loop(eight, Store(a_tile[TX * 8 + eight], a[TX * 8 + eight])),
        loop(two, Store(b_tile[TX * 2 + two], b[TX * 2 + two])),
        Barrier(),
        loop(four, Store(total[four], number(1))),
        LoadMatrix(left[0], a_tile[(warp * 16 + lane % 16) * 16 + lane // 16 * 8], 4),
        LoadMatrix(right[0], b_tile[lane * 8], 2, transposed=True),  # lanes 16 to 31 point nowhere
        when(threads_that_multiply > TX, MatrixMultiply(total[0], left[0], right[0])),
        loop(four, Store(out[warp * 16 + lane // 4 + four // 2 * 8, lane % 4 * 2 + four % 2], total[four])),
        block=[64],
    )


@pytest.mark.parametrize("dtype", [FLOAT16, ir.BFLOAT16])
def test_ldmatrix_and_mma_multiply_tiles(dtype):
    a, b = (np.random.default_rng(n).integers(-9, 9, (n, m)) for n, m in ((32, 16), (16, 8)))
    result = sim.simulate(tile_product(dtype), a=a.astype(dtype.numpy), b=b.astype(dtype.numpy))
    np.testing.assert_array_equal(result["out"], a @ b + 1)


def test_mma_needs_its_whole_warp():
    with pytest.raises(sim.Fault, match=r"divergent warp.*mma"):
        sim.simulate(tile_product(threads_that_multiply=50), a=[0] * 512, b=[0] * 128)
