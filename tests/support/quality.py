"""What a good kernel looks like without a GPU."""

import math
from importlib.util import find_spec

import workbench as wb


def assert_efficient(kernel, args, wide=True):
    profile = kernel.predict(*args)
    assert profile.global_efficiency >= 0.9
    assert not any(one.bank_conflicts for one in profile.launches if one.time_ms > profile.time_ms / 100)
    if wide:
        assert any(each.bytes_per_thread == 16 for each in profile.accesses if each.scope == "global")
    if find_spec("cuda"):
        compiled = kernel.compile()
        assert compiled.spill_bytes == compiled.local_bytes == 0
        assert (
            not wide or ".v4." in compiled.ptx or "cp.async.cg" in compiled.ptx or ".v2.b64" in compiled.ptx
        )


def times_a_copy(kernel):
    """The predicted time on the H100, over that of a copy of as many bytes as the inputs and outputs have."""
    graph = kernel.schedule.graph
    moved = sum(math.prod(t.static_shape) * t.dtype.itemsize for t in (*graph.inputs, *graph.outputs))
    copy = wb.program(lambda X: wb.compute(X.shape, lambda i: X[i]))
    return (
        kernel.predict().time_ms
        / copy.kernel(wb.spec((moved // 32 * 4,)), target="sim:h100").predict().time_ms
    )
