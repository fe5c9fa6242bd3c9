import builtins
import runpy
import shutil
import subprocess
import symtable
import sys

import ml_dtypes
import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.runtime import programs
from tests.runtime.programs import floats, gather, n, reverse, saxpy, softmax, vectorized
from workbench import cuda
from workbench.runtime.launcher import arguments, arrays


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
    with pytest.raises(ValueError, match=r"'Y' should be float32\[n\] with n = 300, and is float32\[7\]"):
        run(2.0, x, x[:7])


def test_the_launcher_takes_64_bit_indices_for_large_sizes(cupy, exported):
    run = exported(
        vectorized(programs.add_one.schedule(wb.spec((n, 128), "int8")).fuse("i", "j", into="i")).build()
    )
    kernel = run.__globals__["_kernel"]
    assert 2**22 <= kernel.size_limit <= 2**24
    assert [
        launch.index_bits for launch in kernel.sequence_for({"n": 2**24 + 1}, {}, frozenset()).launches
    ] == [64]
    kernel.size_limit, kernel.variants[False, False] = 2, ()
    assert (run(cupy.zeros((3, 128), "int8")).get() == 1).all()


def test_the_launcher_runs_several_launches_and_dynamic_shared_memory(cupy, exported):
    x = floats(128, 64)
    assert_allclose(exported(softmax.schedule(x[:3]).build())(x[:3]), programs.numpy_softmax(x[:3]), 1e-5)
    assert_array_equal(exported(programs.two_shared_tiles(programs.add.schedule(x, x)).build())(x, x), 2 * x)


def test_the_launcher_reports_a_bad_index_and_handles_overlap(cupy, exported):
    table = cupy.asarray(np.float32([10, 20, 30]))
    run = exported(gather.kernel(table, np.array([0, 0])))
    assert run(table, np.array([-1, 1])).get().tolist() == [30, 20]
    with pytest.raises(IndexError, match="into 'T'"):
        run(table, np.array([3, 1]))
    assert exported(reverse.kernel(table))(table, out=table).get().tolist() == [30, 20, 10]


def test_names_stay_text(cupy, exported, tmp_path):
    def function(out, np, _run=2):
        first = wb.compute(out.shape, lambda i: out[i] * _run, name='"""\nraise SystemExit($name)')
        return first, wb.compute(out.shape, lambda i: np[i], name="n")

    function.__name__ = "../cupy"
    x = np.int32([1, 2])
    results = exported(wb.program(function).kernel(x, x))(x, x)
    assert [each.tolist() for each in results] == [[2, 4], [1, 2]]
    assert [path.name for path in tmp_path.iterdir()] == ["new folder"]


def outcome(function, *args, **named):
    """The values that a call gives, or the message with which it refuses."""
    try:
        result = function(*args, **named)
    except (wb.Error, ValueError, IndexError) as error:
        return str(error)
    return [
        (type(each), each.dtype, arrays.to_numpy(each).tobytes()) for each in arguments.outs_of(result, True)
    ]


SCALARS = [2, 2.5, 2.0, True, -1, 255, 256, 65519, 65520.0, 2**31, 2**63, 10**400, 1e39, np.inf, np.nan]
SCALARS += [1e-40, np.float32(3), np.int8(-3), np.array(4), np.array([4]), "3", None, 1j]


@pytest.mark.parametrize("example", [2, 2.0, True, np.uint8(2), np.float16(2), ml_dtypes.bfloat16(2)])
def test_the_launcher_takes_and_refuses_the_scalars_that_the_kernel_does(cupy, exported, example):
    x = cupy.asarray(np.float32([1, 2]))
    kernel = saxpy.kernel(example, x, x)
    run = exported(kernel)
    expected = [outcome(kernel, scalar, x, x) for scalar in SCALARS]
    assert [outcome(run, scalar, x, x) for scalar in SCALARS] == expected
    assert {type(each) for each in expected} == {str, list}


def test_the_launcher_takes_and_refuses_the_arrays_that_the_kernel_does(cupy, exported):
    vector = wb.spec((n,), "float32")
    kernel = programs.sum_and_difference.kernel(vector, vector)
    run = exported(kernel)

    def calls(x, y):
        for other in (
            y,
            y[:3],
            y.astype("float64"),
            y.reshape(2, 4),
            floats(8).astype(">f4"),
            [*range(8)],
            3,
        ):
            yield (x, other), None
        for out in ((x, y), (y, x), [y, x], (x, x), (x[::-1], y), (x,), x, (x, y[:3]), (x, [0] * 8)):
            yield (x, y), out
        yield (x[:4], y[:4]), (x[::2], y[1:5])
        yield (x[3::-1], y[:4]), (x[:4], np.empty(4, np.float32))

    def outcomes(function):
        x, y = cupy.asarray(floats(8)), cupy.asarray(floats(8, seed=1))
        return [outcome(function, *args, out=out) for args, out in calls(x, y)]

    assert outcomes(run) == outcomes(kernel)


@pytest.mark.parametrize(
    "size",
    [
        lambda rows, columns: wb.where(rows > 3, rows, columns),
        lambda rows, columns: wb.ceil(rows / 2).astype("int64"),
        lambda rows, columns: abs(rows - columns) // 2,
    ],
)
def test_the_launcher_computes_any_size(cupy, exported, size):
    program = wb.program(lambda X: wb.compute((size(*X.shape),), lambda i: i + X.shape[0]))
    run = exported(program.kernel(wb.spec((n, sympy.Symbol("m")))))
    for shape in ((2, 9), (7, 1)):
        assert_array_equal(run(cupy.zeros(shape, "float32")).get(), program.reference(floats(*shape)))


def test_the_launcher_refuses_sizes_that_its_launch_cannot_take(fake_gpu, exported):
    cupy, plain = sys.modules["cupy"], vectorized(programs.add_one.schedule(wb.spec((n,), "int8")))
    kernel = exported(plain.build(index_bits=32)).__globals__["_kernel"]
    with pytest.raises(ValueError, match="32 bits, and a size is 2147483648"):
        kernel.sequence_for({"n": 2**31}, {}, frozenset())
    tall = exported(programs.add_one.schedule(wb.spec((n,), "int8")).bind("i", "blockIdx.y").build())
    with pytest.raises(ValueError, match=r"grid would be \(1, 70000, 1\)"):
        tall(cupy.zeros(70000, "int8"))


def test_the_launcher_keeps_subnormal_numbers(cupy, exported, request):
    x = np.float32([1e-40, -3e-45])
    assert_array_equal(exported(saxpy.kernel(2.0, x, x))(2.0, x, x), 3 * x)
    if "fake_gpu" in request.fixturenames:
        assert request.getfixturevalue("fake_gpu").launches[-1].module.options == list(cuda.OPTIONS)


def test_the_launcher_follows_the_arrays_gpu_and_stream_and_works_in_place(fake_gpu, exported):
    cupy = sys.modules["cupy"]
    run = exported(programs.add_one.kernel(floats(5)))
    run(cupy.zeros(5, "float32"))
    with cupy.cuda.Device(1), cupy.cuda.Stream() as stream:
        x = cupy.zeros(5, "float32")
        fake_gpu.log.clear()
        with cupy.cuda.Device(0):
            assert run(x, out=x) is x
        assert fake_gpu.log == ["launch"]
        assert x.get().tolist() == [1] * 5
    assert [(each.device, each.stream) for each in fake_gpu.launches] == [(0, 0), (1, stream.ptr)]


@pytest.mark.parametrize("name", ["sum", "zip", "float", "overlap", "np", "Tensor"])
def test_a_kernel_may_have_a_name_that_the_launcher_uses(cupy, exported, name):
    def function(X, _kernel=np.inf, out=1.0, out_=2.0):
        return wb.compute(X.shape, lambda i: wb.minimum(X[i], _kernel) * out_ + out)

    function.__name__ = name
    run = exported(wb.program(function).kernel(floats(2)))
    assert (run.__name__, run(np.float32([1, 2])).tolist()) == (name, [3, 5])


def test_the_launcher_uses_no_name_that_it_lacks(tmp_path):
    _, launcher = gather.kernel(floats(3), np.array([0]), target="sim").export(tmp_path)
    tables, needed = [symtable.symtable(launcher.read_text(), "launcher", "exec")], set()
    for table in tables:
        tables += table.get_children()
        needed |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    assert needed - set(dir(builtins)) == {"__file__", "gather", "_kernel", "_make_kernel"}


def test_a_repeated_call_of_the_launcher_is_cached(cupy, exported):
    x = cupy.asarray(floats(5))
    run = exported(saxpy.kernel(2.0, x, x))
    run(2.0, x, x)
    run.__globals__["_kernel"].variants = None
    assert_array_equal(run(4.0, x, x).get(), 5 * floats(5))


def test_a_folder_that_cannot_be_made_is_an_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(wb.ArgumentError, match="cannot export to"):
        reverse.kernel(floats(3), target="sim").export(tmp_path / "file")


def test_every_variant_in_the_source_compiles(tmp_path):
    pytest.importorskip("cuda.bindings")
    vector = wb.spec((n,), "float32")
    source, _ = saxpy.kernel(2.0, vector, vector, target="sim").export(tmp_path)
    kernels = cuda.compile_source(source.read_text(), "sm_90").ptx.split(".entry ")[1:]
    # Without __restrict__, the compiler no longer takes the inputs for read-only.
    assert {each.split("(")[0]: "ld.global.nc" in each for each in kernels} == {
        "saxpy_kernel": True,
        "saxpy_in_place_kernel": False,
        "saxpy_wide_kernel": True,
        "saxpy_wide_in_place_kernel": False,
    }


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_source_builds_with_nvcc(tmp_path):
    source, _ = softmax.kernel(floats(8, 1000, dtype=np.float16), target="sim").export(tmp_path)
    subprocess.run(["nvcc", "-arch=sm_90", "-cubin", source.name], cwd=tmp_path, check=True)
    assert (tmp_path / "softmax.cubin").stat().st_size
