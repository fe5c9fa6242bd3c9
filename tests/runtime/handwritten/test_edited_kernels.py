"""`with_source` on a generated kernel."""

import pickle
import runpy

import numpy as np
import pytest
import sympy

import workbench as wb
from workbench.kernels import GALLERY

pytest.importorskip("cuda.bindings.nvrtc")
N = sympy.Symbol("n", integer=True, positive=True)


@wb.program
def scale(a, X):
    return wb.compute(X.shape, lambda i: a * X[i], name="Y")


@wb.program
def gather(X, I):  # noqa: E741
    return wb.compute(I.shape, lambda i: X[I[i]], name="Y")


def edited(kernel, old, new):
    assert old in kernel.source, kernel.source
    return kernel.with_source(kernel.source.replace(old, new))


def test_an_edit_runs_with_symbolic_sizes_and_out(backend):
    kernel = edited(scale.kernel(2.0, wb.spec(N), target=backend.target), "a * ", "-a * ")
    for size in (0, 5, 1030):
        x = np.arange(size + 1, dtype=np.float32)
        assert (backend.numpy(kernel(2.0, backend.array(x)[1:])) == -2 * x[1:]).all()
    array = backend.array(x)
    assert kernel(3.0, array, out=array) is array and (backend.numpy(array) == -3 * x).all()


def test_check_uses_the_programs_reference():
    kernel = scale.kernel(2.0, wb.spec(300), target="sim")
    same = pickle.loads(
        pickle.dumps(kernel.with_source("// mine\n" + kernel.source).on("sim:a100").for_worker())
    )
    assert "matches the reference" in same.check().comparison and same.compile().registers
    with pytest.raises(wb.KernelError, match=r"(?s)Y\[0\] is.*compare your text"):
        edited(kernel, "a * ", "a + ").check()
    with pytest.raises(wb.sim.Fault, match=r"Y\[200\] is never written") as caught:
        edited(kernel, "< 300", "< 200").check()
    assert "Y[" in kernel.source.split("\n")[caught.value.line - 1]


def test_launches_pass_their_workspaces_on(backend):
    x = np.ones(2**17, np.float32)
    kernel = wb.kernels.full_sum.kernel(x, target=backend.target)
    assert len(kernel.launch_shapes) == 2
    assert backend.numpy(kernel.with_source(kernel.source)(backend.array(x))) == x.size
    idle = edited(kernel, "S_parts[by] =", "if (by != 3) S_parts[by] =")
    with pytest.raises(wb.sim.Fault, match=r"S_parts\[3\], which nothing wrote"):
        idle.check(x)


def test_dynamic_shared_memory_is_passed(backend):
    x = np.arange(128 * 128, dtype=np.float32).reshape(128, 128)
    schedule = wb.kernels.transpose.schedule(x).split("i", 128, into=("block", "i"))
    schedule = schedule.bind("block", "blockIdx.x").bind("j", "threadIdx.x").stage("A", "shared", at="block")
    kernel = schedule.build(backend.target)
    assert "extern __shared__" in kernel.source
    assert (backend.numpy(kernel.with_source(kernel.source)(backend.array(x))) == x.T).all()


def test_an_index_out_of_range_still_raises(backend):
    x, indices = np.float32([5, 6, 7]), np.int32([2, -3])
    kernel = gather.kernel(x, indices, target=backend.target)
    kernel = kernel.with_source(kernel.source)
    assert kernel(x, indices).tolist() == [7, 5] and "matches" in kernel.check().comparison
    with pytest.raises(wb.KernelError, match="an index into 'X' is out of range"):
        kernel(x, np.int32([3, 4]))


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("float a", "double a", r"takes \(double a, .*the launch passes \(float a"),
        ("float a", "float a, int more", "keep the parameters"),
        ("scale_kernel", "other", "cannot find the kernel 'scale_kernel'"),
        ("a * ", "b * ", '"b" is undefined'),
        ("__launch_bounds__(", "__launch_bounds__(1 + 0 * ", "allows 1 thread"),
    ],
)
def test_an_edit_must_fit_the_launch(old, new, complaint):
    with pytest.raises(wb.Error, match=complaint):
        edited(scale.kernel(2.0, wb.spec(300), target="sim"), old, new)


def test_an_edit_is_exported(cupy, tmp_path):
    kernel = edited(scale.kernel(2.0, wb.spec(3), target="cuda"), "a * ", "a + ")
    assert runpy.run_path(kernel.export(tmp_path)[1])["scale"](2.0, np.float32([1, 2, 3])).tolist() == [
        3,
        4,
        5,
    ]


@pytest.mark.parametrize("entry", GALLERY.values(), ids=GALLERY)
def test_the_gallery_is_right_when_it_is_read_back_as_ptx(entry):
    generated = entry.program.kernel(*entry.arguments(), target="sim")
    assert "match" in generated.with_source(generated.source).check(*entry.arguments()).comparison
