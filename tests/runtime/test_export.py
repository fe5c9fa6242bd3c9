import runpy
import shutil
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.runtime import programs
from tests.runtime.programs import floats, gather, n, reverse, saxpy, softmax, vectorized


@pytest.fixture
def exported(cupy, tmp_path):
    def load(kernel):
        source, launcher = kernel.export(tmp_path / "new folder")
        assert kernel.source in source.read_text()
        assert "workbench" not in launcher.read_text()
        return runpy.run_path(str(launcher))[source.stem]

    return load


def test_the_launcher_takes_any_size_alignment_and_stride(cupy, exported):
    vector = wb.spec((n,), "float32")
    run = exported(vectorized(saxpy.schedule(2.0, vector, vector)).build())
    x, values = cupy.asarray(floats(300)), floats(300)
    for view in (slice(None), slice(1, 200), slice(None, None, -3), slice(0)):
        assert_array_equal(run(2.0, x[view], Y=x[view]).get(), 3 * values[view])
    run(2.0, x[:299], x[:299], out=x[1:])
    assert_array_equal(x.get()[1:], 3 * values[:299])
    with pytest.raises(ValueError, match=r"Y should be float32\[300\], and is float32\[7\]"):
        run(2.0, x, x[:7])


def test_the_launcher_takes_64_bit_indices_for_large_sizes(cupy, exported):
    run = exported(
        vectorized(programs.add_one.schedule(wb.spec((n, 128), "int8")).fuse("i", "j", into="i")).build()
    )
    assert 2**22 <= run.__globals__["_SIZE_LIMIT"] <= 2**24
    run.__globals__.update(_SIZE_LIMIT=2, _LAUNCHES=[])
    assert (run(cupy.zeros((3, 128), "int8")).get() == 1).all()


def test_the_launcher_runs_several_launches_and_dynamic_shared_memory(cupy, exported):
    x = floats(128, 64)
    assert_allclose(
        exported(softmax.schedule(x[:3]).build())(x[:3]).get(), programs.numpy_softmax(x[:3]), 1e-5
    )
    assert_array_equal(
        exported(programs.two_shared_tiles(programs.add.schedule(x, x)).build())(x, x).get(), 2 * x
    )


def test_the_launcher_reports_a_bad_index_and_handles_overlap(cupy, exported):
    table = cupy.asarray(np.float32([10, 20, 30]))
    run = exported(gather.kernel(table, np.array([0, 0])))
    assert run(table, np.array([-1, 1])).get().tolist() == [30, 20]
    with pytest.raises(IndexError, match="into T"):
        run(table, np.array([3, 1]))
    assert exported(reverse.kernel(table))(table, out=table).get().tolist() == [30, 20, 10]


def test_names_stay_text(cupy, exported, tmp_path):
    def function(out, np, _run=2):
        first = wb.compute(out.shape, lambda i: out[i] * _run, name='"""\nraise SystemExit($name)')
        return first, wb.compute(out.shape, lambda i: np[i], name="n")

    function.__name__ = "../cupy"
    x = np.int32([1, 2])
    results = exported(wb.program(function).kernel(x, x))(x, x)
    assert [each.get().tolist() for each in results] == [[2, 4], [1, 2]]
    assert [path.name for path in tmp_path.iterdir()] == ["new folder"]


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(wb.ArgumentError, match="cannot export to"):
        reverse.kernel(floats(3), target="sim").export(tmp_path / "file")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_source_builds_with_nvcc(tmp_path):
    source, _ = softmax.kernel(floats(8, 1000, dtype=np.float16), target="sim").export(tmp_path)
    subprocess.run(["nvcc", "-arch=sm_90", "-cubin", source.name], cwd=tmp_path, check=True)
    assert (tmp_path / "softmax.cubin").stat().st_size
