import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.runtime.programs import (
    add_one,
    floats,
    gather,
    n,
    numpy_softmax,
    saxpy,
    softmax,
    total,
    vectorized,
)
from workbench import cuda, ir


def test_a_build_lowers_and_compiles_nothing(monkeypatch):
    monkeypatch.setattr(cuda, "compile_source", None)
    schedule = vectorized(add_one.schedule(floats(256)))
    kernel = schedule.build("sim:t4")
    assert kernel.schedule is schedule
    assert "__global__" in kernel.source
    assert repr(kernel) == "<Kernel add_one: 1 launch for a simulated T4>"
    assert_array_equal(kernel(X=floats(256)), floats(256) + 1)


def test_passes_are_found_by_position_and_by_name():
    passes = vectorized(add_one.schedule(floats(256))).build("sim").passes
    assert [step.name for step in passes] == ["schedule", *(each.__name__ for each in wb.PIPELINE)]
    step = next(step for step in passes[1:] if step.notes and step.changed)
    assert passes[step.name] is step and step.name in passes
    assert step.notes[0] in str(step) and str(step) in str(passes)
    assert "\n+" in step.diff
    with pytest.raises(wb.Error, match=f"did you mean '{step.name}'"):
        passes[step.name[:-1]]


def test_a_kernel_that_has_run_can_be_pickled(backend):
    x = backend.array(floats(100))
    kernel = vectorized(add_one.schedule(x)).build(backend.target)
    kernel(x)
    copy = pickle.loads(pickle.dumps(kernel))
    assert copy.source == kernel.source
    assert_array_equal(backend.numpy(copy(x)), floats(100) + 1)


def test_check_reports_agreement_with_the_reference_or_a_function():
    x = floats(5, 40)
    kernel = softmax.kernel(x, target="sim")
    assert "matches the reference in all 200 elements" in str(kernel.check(x))
    assert "matches numpy_softmax" in str(kernel.check(x, against=numpy_softmax))
    with pytest.raises(wb.KernelError, match=r"Y\[0, 0\] is .* against"):
        kernel.check(x, against=lambda x: numpy_softmax(x) * 1.001)
    with pytest.raises(wb.Error, match="shape"):
        kernel.check(x, against=lambda x: x[0])


def test_check_catches_a_pass_that_changes_the_result():
    def subtract_instead(function):
        def swap(node):
            is_sum = isinstance(node, ir.Apply) and node.op == "add" and node.dtype.is_float
            return node.args[0] - node.args[1] if is_sum else node

        return ir.rewrite(function, swap)

    x = np.float32([5, 6])
    with pytest.raises(wb.KernelError, match=r"B\[0\] is 4 against 6"):
        add_one.schedule(x).build("sim", passes=(*wb.PIPELINE, subtract_instead)).check(x)


def test_the_tolerance_of_a_sum_follows_the_schedule():
    x = floats(100_000)
    parallel = total.schedule(x).split("k", 512, into=("k", "t")).bind("t", "threadIdx.x").build("sim")
    parallel.check(x)
    with pytest.raises(wb.KernelError):
        parallel.check(x, against=lambda x: x[:99_000].sum())
    tenths = np.full(5_000, 0.1, np.float32)
    total.schedule(tenths).build("sim").check(tenths)


def test_specs_stand_for_data_in_check_profile_and_trace():
    table, index = wb.spec((7,), "float32"), wb.spec((300,), "int32")
    kernel = gather.kernel(table, index, target="sim")
    assert "all 300 elements" in str(kernel.check(table, index))
    assert kernel.profile().time_ms == kernel.profile(table, index).time_ms
    assert {event.buffer for event in kernel.trace().events} == {"T", "Index", "G"}


def test_a_symbolic_kernel_is_profiled_at_the_sizes_given():
    vector = wb.spec((n,), "float32")
    kernel = vectorized(saxpy.schedule(2.0, vector, vector)).build("sim")
    small, large = (kernel.profile(2.0, *[wb.spec((size,), "float32")] * 2) for size in (2**20, 2**30))
    assert large.bytes == 1024 * small.bytes
    with pytest.raises(wb.ArgumentError, match="symbolic size n"):
        kernel.profile()


def test_bad_options_are_named():
    with pytest.raises(wb.ArgumentError, match="pass 32 or 64"):
        add_one.schedule(floats(2)).build("sim", index_bits=16)
    with pytest.raises(wb.ArgumentError, match="a sequence of functions"):
        add_one.schedule(floats(2)).build("sim", passes=None)
    with pytest.raises(wb.ArgumentError, match="not a function"):
        add_one.kernel(floats(2), target="sim").check(floats(2), against=floats(2))
