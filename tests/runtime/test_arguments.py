"""Arrays as users have them, on the simulator, the fake GPU and a real one."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.runtime import programs
from tests.runtime.programs import add_one, floats, gather, n, reverse, saxpy, sum_and_difference, vectorized


def error_of(function, *args, **named):
    with pytest.raises(wb.Error) as caught:
        function(*args, **named)
    return str(caught.value)


def test_a_misaligned_view_runs_through_a_variant(backend):
    @wb.program
    def copy(X):
        return wb.compute(X.shape, lambda i: X[i])

    kernel = vectorized(copy.schedule(wb.spec((64,), "float32"))).build(backend.target)
    x = backend.array(np.arange(65, dtype=np.float32))
    for start in (0, 1, 0, 1):
        assert backend.numpy(kernel(x[start : start + 64])).tolist() == list(range(start, start + 64))
    out = backend.array(np.zeros(66, np.float32))
    kernel(x[:64], out=out[1:65])
    assert backend.numpy(out).tolist() == [0, *range(64), 0]
    assert "float4" in kernel.source


def test_too_many_threads_are_refused_before_compiling(backend):
    def bound(columns):
        return add_one.schedule(floats(32, columns)).bind("j", "threadIdx.x").bind("i", "threadIdx.y")

    message = error_of(lambda: bound(64).build(backend.target))
    assert all(part in message for part in ("2048", "1024", "'i'", "'j'"))
    x = floats(32, 32)
    assert_array_equal(bound(32).build(backend.target)(x), x + 1)


def test_shared_memory_past_48_kib_is_dynamic(backend):
    a, b = floats(256, 64), floats(256, 64, seed=1)
    kernel = programs.two_shared_tiles(programs.add.schedule(a, b)).build(backend.target)
    assert "extern __shared__" in kernel.source
    assert_array_equal(kernel(a, b), a + b)


def test_shared_memory_past_the_limit_is_an_error_at_build():
    plain = programs.add.schedule(floats(256, 64), floats(256, 64))
    assert programs.two_shared_tiles(plain).build("sim:t4").rendered.dynamic_shared_bytes == (65536,)
    message = error_of(lambda: programs.two_shared_tiles(plain, pad=1).build("sim:t4")).replace(",", "")
    assert all(part in message for part in ("66560", "65536", "33280"))


@pytest.mark.parametrize("rows", [70_000, n])
def test_a_grid_past_its_limit_is_an_error_before_launch(backend, rows):
    def run(axis, built_for, given):
        schedule = add_one.schedule(wb.spec((built_for, 2), "float32")).bind("i", axis)
        return schedule.build(backend.target)(np.zeros((given, 2), np.float32))

    message = error_of(run, "blockIdx.y", rows, 70_000).replace(",", "")
    assert all(part in message for part in ("70000", "65535", "blockIdx.x"))
    assert run("blockIdx.x", rows, 70_000).all()
    assert run("blockIdx.y", n if rows is n else 65_535, 65_535).all()


@pytest.mark.parametrize("rows", [0, n])
def test_an_empty_array_gives_an_empty_result(backend, rows):
    s = (
        add_one.schedule(wb.spec((rows, 6), "float32"))
        .fuse("i", "j", into="f")
        .split("f", 32, into=("b", "t"))
    )
    kernel = s.bind("b", "blockIdx.x").bind("t", "threadIdx.x").build(backend.target)
    result = kernel(backend.array(floats(0, 6)))
    assert (result.shape, result.dtype) == ((0, 6), np.float32)


def test_a_sum_of_nothing_and_arrays_of_no_dimensions(backend):
    empty, single = backend.array(floats(0)), backend.array(np.array(2, np.int32))
    assert backend.numpy(programs.total.kernel(empty, target=backend.target)(empty)).tolist() == 0
    assert backend.numpy(add_one.kernel(single, target=backend.target)(single)).tolist() == 3


def test_views_are_read_by_index(backend):
    x = backend.array(np.arange(6, dtype=np.int32).reshape(2, 3))
    results = [add_one.kernel(view, target=backend.target)(view) for view in (x.T, x[:, ::2], x[::-1])]
    assert all(isinstance(result, backend.kind) for result in results)
    assert [backend.numpy(result).tolist() for result in results] == [
        [[1, 4], [2, 5], [3, 6]],
        [[1, 3], [4, 6]],
        [[4, 5, 6], [1, 2, 3]],
    ]


def test_odd_numpy_arrays_and_lists_work(backend):
    x = floats(4, 6)
    kernel = add_one.kernel(x, target=backend.target)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(4, 6)
    for given in (
        np.asfortranarray(x),
        x.astype(">f4"),
        np.broadcast_to(x[0], (4, 6)),
        unaligned,
        x.tolist(),
    ):
        result = kernel(given)
        assert type(result) is np.ndarray
        assert_array_equal(result, np.asarray(given, np.float32) + 1, strict=True)


def test_wrong_arguments_get_the_same_error_on_every_target(backend):
    x = floats(8)
    kernel, simulated = (sum_and_difference.kernel(x, x, target=each) for each in (backend.target, "sim"))
    good = backend.array(x)
    kernel(good, good)
    for others, parts in [
        ([], ["takes 2 arguments and got 1", "'Y' is missing"]),
        ([x.astype(np.float64)], ["'Y' should be float32[8], and is float64[8]"]),
        ([x[:7]], ["'Y' should be float32[8], and is float32[7]"]),
        ([x.reshape(2, 4)], ["'Y' should be float32[8], and is float32[2, 4]"]),
    ]:
        message = error_of(kernel, good, *map(backend.array, others))
        assert message == error_of(simulated, x, *others)
        assert all(part in message for part in parts)


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        (None, "is a NoneType"),
        (2.0, "is the float 2.0"),
        (wb.spec((2,), "float32"), "holds no data"),
        ([[1], [2, 3]], "equally long lists"),
        (np.ma.array(np.float32([1, 2])), "mask"),
        (np.complex64([1, 2]), r"is complex64\[2\]"),
    ],
)
def test_what_is_no_array_is_named(given, complaint):
    with pytest.raises(wb.ArgumentError, match=complaint):
        add_one.kernel(floats(2), target="sim")(given)


def test_scalars_must_fit_their_parameter(backend):
    x, small = backend.array(floats(4)), backend.array(np.int8([1, 2]))
    floating, whole = (
        saxpy.kernel(2.0, x, x, target=backend.target),
        saxpy.kernel(2, small, small, target=backend.target),
    )
    for a in (2.0, 2, np.float32(2), np.float64(2), np.array(2.0), 2.0):
        assert_array_equal(backend.numpy(floating(a, x, x)), 3 * floats(4))
    assert np.isnan(backend.numpy(floating(float("nan"), x, x))).all()
    assert backend.numpy(whole(-3, small, small)).tolist() == [-2, -4]
    assert "1e+39, which does not fit float32" in error_of(floating, 1e39, x, x)
    assert "1.00e+5000, which does not fit" in error_of(floating, 10**5000, x, x)
    assert "128, which does not fit int8" in error_of(whole, 128, small, small)
    assert "should be a scalar of int8, and is the float 2.5" in error_of(whole, 2.5, small, small)
    assert "should be a scalar" in error_of(floating, x, x, x)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "uint64"])
def test_scalars_of_every_width_reach_the_kernel(backend, dtype):
    dtype = wb.ir.as_dtype(dtype).numpy
    a, x = dtype.type(3), backend.array(np.arange(5).astype(dtype))
    kernel = saxpy.kernel(a, x, x, target=backend.target)
    for _ in range(2):
        assert backend.numpy(kernel(a, x, x)).tolist() == [0, 4, 8, 12, 16]


def test_one_kernel_serves_every_size(backend):
    vector = wb.spec((n,), "float32")
    kernel = vectorized(saxpy.schedule(2.0, vector, vector)).build(backend.target)
    for size in (1, 3, 0, 1003, 3):
        x = backend.array(floats(size))
        assert_array_equal(backend.numpy(kernel(2.0, x, x)), 3 * floats(size))
    assert "'Y' should be float32[n] with n = 3, and is float32[4]" in error_of(
        kernel, 2.0, floats(3), floats(4)
    )


def test_the_index_width_follows_the_sizes():
    plain = vectorized(add_one.schedule(wb.spec((n,), "int8")))

    def width(kernel, size):
        return kernel.variants.select({"n": size}, frozenset()).functions[0].index_bits

    assert [width(plain.build("sim"), size) for size in (1000, 2**32)] == [32, 64]
    assert width(plain.build("sim", index_bits=64), 1000) == 64
    assert "32" in error_of(width, plain.build("sim", index_bits=32), 2**32)


def test_launches_pass_values_through_workspaces(backend):
    x = floats(5, 7)
    kernel = programs.softmax.schedule(x).build(backend.target)
    assert len(kernel.functions) == 3
    for _ in range(2):
        assert_allclose(backend.numpy(kernel(backend.array(x))), programs.numpy_softmax(x), rtol=1e-5)


def test_out_may_be_strided_or_a_tuple(backend):
    x, y = np.float32([1, 2, 3]), np.float32([10, 20, 30])
    kernel, both = sum_and_difference.kernel(x, y, target=backend.target), backend.array(floats(3, 2))
    out = both[:, 0], both[::-1, 1]
    assert kernel(backend.array(x), backend.array(y), out=out) is out
    assert backend.numpy(both).tolist() == [[11, -27], [22, -18], [33, -9]]


def test_out_may_overlap_an_input(backend):
    flip, increment = (each.kernel(floats(3000), target=backend.target) for each in (reverse, add_one))
    counting = np.arange(3004, dtype=np.float32)
    for kernel in (flip, increment):
        kernel(backend.array(counting[:3000]), out=backend.array(counting[:3000]))
    x = backend.array(counting[:3000])
    assert flip(x, out=x) is x
    assert_array_equal(backend.numpy(x), counting[2999::-1])
    x = backend.array(counting)
    increment(x[:3000], out=x[4:])
    assert_array_equal(backend.numpy(x)[4:], counting[:3000] + 1)


def test_a_bad_out_is_refused_and_left_alone(backend):
    x = backend.array(floats(4))
    kernel, out = (
        sum_and_difference.kernel(x, x, target=backend.target),
        backend.array(np.zeros(4, np.float32)),
    )
    kernel(x, x, out=(backend.array(floats(4)), backend.array(floats(4))))
    assert "gives 2 results" in error_of(kernel, x, x, out=out)
    assert "share memory" in error_of(kernel, x, x, out=(out, out))
    assert "`out` for 'D' should be float32[4], and is float32[3]" in error_of(kernel, x, x, out=(out, x[:3]))
    assert "read-only" in error_of(kernel, x, x, out=(out, np.broadcast_to(floats(4), 4)))
    assert "is a list" in error_of(kernel, x, x, out=(out, [0.0] * 4))
    assert not backend.numpy(out).any()


def test_a_gather_counts_from_the_end_and_raises_when_out_of_range(backend):
    table, good = backend.array(np.float32([10, 20, 30])), backend.array(np.array([0, -1, 1]))
    kernel = gather.kernel(table, good, target=backend.target)
    for bad in ([0, 3, 1], [0, -4, 1], [2**32, 0, 0]):
        with pytest.raises(wb.KernelError, match="'T'"):
            kernel(table, backend.array(np.array(bad)))
        assert backend.numpy(kernel(table, good)).tolist() == [10, 30, 20]


def test_a_gather_from_an_empty_tensor_raises(backend):
    table, index = backend.array(floats(0)), backend.array(np.array([0]))
    with pytest.raises(wb.KernelError, match="out of range"):
        gather.kernel(wb.spec((n,), "float32"), index, target=backend.target)(table, index)
