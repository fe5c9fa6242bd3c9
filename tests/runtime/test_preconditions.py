"""Every way to run a kernel checks its preconditions, on the host and before anything runs."""

import pickle
import runpy

import numpy as np
import pytest
import sympy

import workbench as wb

VECTOR = wb.spec((sympy.Symbol("n"),), "uint8")


@wb.program
def ramp(X, start):
    return wb.compute(X.shape, lambda i: X[i] + (start + i))


def refuses_misfits(run, zeros, error):
    x, out = zeros(10, np.uint8), zeros(10, np.uint8)
    for start in (0, 246, 246):  # the later calls are cached
        run(x, start, out=out)
    for start in (247, -1, 2**63 - 1):
        with pytest.raises(error, match=rf"start = {start}.*as uint8(.|\n)*X\[i\] \+ \(start \+ i\)"):
            run(x, start, out=out)
    assert out.get().tolist() == list(range(246, 256))
    with pytest.raises(error, match="as uint8"):
        run(zeros(257, np.uint8), 0)
    assert run(zeros(0, np.uint8), 1000).shape == (0,)


def test_a_program_and_a_kernel_check_each_call(cupy):
    kernel = ramp.kernel(VECTOR, 0)
    assert not any(kernel.rendered.takes_fault_flag)
    refuses_misfits(kernel, cupy.zeros, wb.ArgumentError)
    refuses_misfits(wb.program(ramp.function), cupy.zeros, wb.ArgumentError)


def test_an_exported_launcher_checks_each_call(cupy, tmp_path):
    _, launcher = ramp.kernel(VECTOR, 0).export(tmp_path)
    refuses_misfits(runpy.run_path(str(launcher))["ramp"], cupy.zeros, ValueError)


def test_the_reference_and_a_pickled_kernel_check_too():
    kernel = pickle.loads(pickle.dumps(ramp.kernel(VECTOR, 0, target="sim")))
    for run in (ramp.reference, kernel, kernel.check):
        with pytest.raises(wb.ArgumentError, match="start = 250"):
            run(np.zeros(10, np.uint8), 250)


def test_wrapping_on_purpose_is_another_program():
    def graph(convert):
        program = wb.program(lambda X, t: wb.compute(X.shape, lambda i: X[i] + convert(t)))
        return program.graph(VECTOR, 0)

    checked, wrapping = graph(lambda t: t), graph(lambda t: t.astype("uint8"))
    assert repr(checked) == repr(wrapping) and checked.fingerprint != wrapping.fingerprint


def test_without_arguments_a_scalar_that_fits_stands_in():
    program = wb.program(lambda X, bits: wb.compute(X.shape, lambda i: X[i] * 2 ** (bits - 2)))
    assert program.kernel(wb.spec((64,), "int32"), 8, target="sim").predict().time_ms > 0
