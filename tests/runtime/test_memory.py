import array
import gc

import numpy as np
import pytest

import workbench as wb
from tests.runtime.programs import add_one
from workbench import kernels
from workbench.ir import interning


def test_builds_leave_nothing_behind_but_in_bounded_caches():
    def nodes_after_building(sizes):
        for size in sizes:
            program = wb.program(kernels.softmax.function)
            assert program.kernel(wb.spec((size, size + 1)), target="sim").source
        del program
        interning.clear_caches()
        while gc.collect():  # a node's key holds its operands until the node is gone
            pass
        return len(interning._alive)

    before = nodes_after_building(range(100, 103))
    assert nodes_after_building(range(103, 130)) <= before


def test_a_result_too_large_for_any_machine_is_refused():
    spread = wb.program(lambda X: wb.compute((2**29, 2**29), lambda i, j: X[0]))
    x = np.ones(1, np.float32)
    kernel = spread.schedule(x).build("sim")
    for attempt in (kernel, kernel.check, spread.reference):
        with pytest.raises(wb.ArgumentError, match="cannot find memory"):
            attempt(x)


def test_pythons_own_buffers_are_read_and_written_in_place():
    values = array.array("f", [1, 2, 3])
    add_one.kernel(values, target="sim")(memoryview(values), out=values)
    assert values.tolist() == [2, 3, 4]
