"""A reducer over any tuple goes through every way of scheduling a reduction."""

import numpy as np
import pytest

import workbench as wb
from tests.support.host import run_on_host
from workbench import ir
from workbench.frontend import Computed, Graph

ROWS, COLUMNS = 5, 300
ZERO, ONE = ir.const(0, ir.FLOAT32), ir.const(1, ir.FLOAT32)


def merge_moments(old, new):
    """Chan's update. Every part reads the earlier ones, so storing them in turn would be wrong."""
    count, step = old[0] + new[0], new[1] - old[1]
    share = ir.Select(count > 0, new[0] / count, ZERO)
    return count, old[1] + step * share, old[2] + new[2] + step * step * old[0] * share


VARIANCE = ir.make_reducer(
    "variance",
    {"count": ZERO, "mean": ZERO, "squares": ZERO},
    merge_moments,
    lambda state: state[2] / state[0],
)


def variances(masked=False):
    """V is each row's variance, or 0 from row 3 on if `masked`. Y is X over V."""
    X, V, Y = (ir.buffer(name, "float32", (ROWS, COLUMNS)[: 1 + (name != "V")]) for name in "XVY")
    i, k, row, j = (
        ir.variable(n, 0, (ROWS, COLUMNS)[p % 2], n) for p, n in enumerate(("i", "k", "row", "j"))
    )
    variance = ir.Reduce(VARIANCE, (ONE, X[i, k], ZERO), (k,), ir.FLOAT32)
    tensors = (
        Computed(V, (i,), ir.Select(i < 3, variance, ZERO) if masked else variance),
        Computed(Y, (row, j), X[row, j] * V[row]),
    )
    return wb.Schedule(Graph("variances", (X,), (), tensors, (Y,), False))


def across(*axes):
    def schedule(s):
        for axis, extent in zip(axes[::2], axes[1::2]):
            s = s.split("k", extent, into=("k", axis[0])).bind(axis[0], axis)
        return s.bind("i", "blockIdx.y")

    return schedule


SCHEDULES = {
    "serial": lambda s: s,
    "outermost": lambda s: s.reorder("k", "i"),
    "a warp": across("threadIdx.x", 32),
    "eight warps": across("threadIdx.x", 256),
    "no whole warp": across("threadIdx.x", 37),
    "split-K": across("threadIdx.x", 32, "blockIdx.x", 4),
    "vectorized": lambda s: s.split("k", 4, into=("k", "v")).vectorize("v"),
    "computed at": lambda s: s.bind("row", "blockIdx.x").compute_at("V", "row").bind("k", "threadIdx.x"),
    "inlined": lambda s: s.inline("V"),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_a_reducer_of_three_parts_gives_the_variance(name, masked):
    x = np.random.default_rng(0).normal(3, 2, (ROWS, COLUMNS)).astype(np.float32)
    expected = x * (x.var(axis=1) * (np.arange(ROWS) < (3 if masked else ROWS)))[:, None]
    kernel = SCHEDULES[name](variances(masked)).build("sim")
    np.testing.assert_allclose(kernel.simulate(x), expected, rtol=1e-4)
    if name == "eight warps" and masked:
        np.testing.assert_allclose(run_on_host(kernel, x), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("identity", "combine"),
    [
        ({"sum": 0.0}, lambda old, new: (old[0] + new[0],)),
        ({"sum": ZERO}, lambda old, new: old[0] + new[0]),
        ({"sum": ZERO, "count": ZERO}, lambda old, new: (old[0] + new[0],)),
    ],
)
def test_a_malformed_reducer_is_refused(identity, combine):
    with pytest.raises(wb.ProgramError, match="one expression for each part"):
        ir.make_reducer("broken", identity, combine)
