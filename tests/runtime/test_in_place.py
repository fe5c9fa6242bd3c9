"""Scatters that are called with `out=` their own input, through each way of running a kernel."""

import runpy

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.support.fake_torch import pass_off_cpu_tensors_as_cuda_ones
from tests.support.irregular_programs import CASES, append, floats, histogram

SHAPE = (3, 2, 20, 8)
AT = np.int32([5, -1, 0])
CACHE, NEW = wb.spec(SHAPE), wb.spec((3, 2, 8))


@wb.program
def append_both(K, V, k, v, at_k, at_v):
    return append(K, k, at_k), append(V, v, at_v)


@wb.program
def accumulate(X, J, V):
    return X.at[J].add(V)


def arguments():
    return [floats(*SHAPE), floats(*SHAPE), floats(3, 2, 8), floats(3, 2, 8), AT.copy(), AT[::-1].copy()]


def appended(K, V, k, v, at_k, at_v):
    K, V = K.copy(), V.copy()
    K[np.arange(3), :, at_k], V[np.arange(3), :, at_v] = k, v
    return K, V


def roles(launches):
    return [launch.function.role[0] for launch in launches]


@pytest.fixture(params=["generated", "edited", "exported", "exported edit"])
def runner(request, backend, tmp_path):
    kernel = append_both.kernel(*arguments(), target=backend.target)
    if "edit" in request.param:
        pytest.importorskip("cuda.bindings.nvrtc")
        kernel = kernel.with_source(kernel.source)
    if "exported" in request.param and backend.target != "sim":
        return runpy.run_path(kernel.export(tmp_path)[1])["append_both"]
    return kernel.simulate if "exported" in request.param else kernel


def test_both_caches_are_updated_or_neither(backend, runner):
    values = arguments()
    args = list(map(backend.array, values))
    for step in range(3):  # the later calls are repeats from the cache of calls
        values[2:5] = floats(3, 2, 8), floats(3, 2, 8), AT + step
        values[:2], args[2:] = appended(*values), map(backend.array, values[2:])
        results = runner(*args, out=tuple(args[:2]))
        assert results[0] is args[0] and results[1] is args[1]
        for bad in (4, 5):
            wrong = [*args[:2], args[3], args[2], *args[4:]]
            wrong[bad] = backend.array(np.int32([1, 20, 1]))
            with pytest.raises((wb.KernelError, IndexError), match="out of range"):
                runner(*wrong, out=tuple(args[:2]))
        assert_array_equal(list(map(backend.numpy, args[:2])), values[:2])


def test_a_bad_index_in_a_scatter_with_its_own_out_leaves_the_other_cache_too(backend):
    values = [*arguments()[:5], np.int32([1, 20, 1])]
    args = list(map(backend.array, values))
    before = values[0].copy()
    with pytest.raises(wb.KernelError, match="out of range"):
        append_both.kernel(*args, target=backend.target)(*args, out=(args[0], backend.array(floats(*SHAPE))))
    assert_array_equal(backend.numpy(args[0]), before)


@pytest.mark.parametrize("summed", [False, True])
def test_the_indices_of_a_producer_are_checked_before_any_update(backend, summed):
    @wb.program
    def gather_and_add(X, V, J):
        k = wb.axis(2, "k")
        G = wb.compute((8,), lambda i: wb.sum(V[J[i], k], k) if summed else V[J[i], 0], name="G")
        Y = X.at[:8].add(G)
        return Y

    values = np.zeros(9, np.float32), np.ones((8, 2), np.float32), np.int32([0, 1, 2, 3, 4, 5, 6, 99])
    schedule = gather_and_add.schedule(*values).split("Y.k", 4, into=("block", "update"))
    kernel = schedule.bind("block", "blockIdx.x").compute_at("G", "block").build(backend.target)
    X, V, J = map(backend.array, values)
    with pytest.raises(wb.KernelError, match="out of range") as raised:
        kernel(X, V, J, out=X)
    assert backend.target != "sim" or "_check" in str(raised.value)
    assert not backend.numpy(X).any()
    kernel(X, V, backend.array(values[2] % 8), out=X)
    assert backend.numpy(X).tolist() == [1 + summed] * 8 + [0]


@pytest.mark.parametrize("outs", [(), (1, 0), (0, None), (None, 0)], ids=str)
def test_any_other_out_gives_the_same_results(backend, runner, outs):
    values = arguments()
    args = list(map(backend.array, values))
    out = tuple([backend.array(floats(*SHAPE)) if n is None else args[n] for n in outs]) or None
    assert_array_equal(list(map(backend.numpy, runner(*args, out=out))), appended(*values))
    for n in {0, 1} - set(outs):
        assert_array_equal(backend.numpy(args[n]), values[n])


@pytest.mark.parametrize("view", [np.s_[1:41], np.s_[:80:2], np.s_[:40]], ids=str)
def test_a_view_is_updated_even_if_it_is_also_the_values(backend, view):
    values, index = floats(80), np.arange(40, dtype=np.int32)[::-1] // 2
    array = backend.array(values)
    for added in (np.s_[40:], view, np.s_[40:]):
        part = array[view]
        accumulate.kernel(part, index, part, target=backend.target)(
            part, backend.array(index), array[added], out=part
        )
        np.add.at(values[view], index, values[added].copy())
        assert_allclose(backend.numpy(array), values, atol=1e-4)


def test_only_the_checks_and_the_updates_are_launched(fake_gpu):
    import cupy

    args = list(map(cupy.asarray, arguments()))
    for out, expected in [(tuple(args[:2]), "check"), (None, "copy")] * 2:
        fake_gpu.launches.clear()
        append_both(*args, out=out)
        assert roles(fake_gpu.launches) == [expected, expected, "update", "update"]


@pytest.mark.parametrize("on_gpu", [False, True])
def test_tensors_are_updated_and_autograd_knows(request, monkeypatch, on_gpu):
    torch = pytest.importorskip("torch")
    if on_gpu:
        request.getfixturevalue("fake_gpu")
        pass_off_cpu_tensors_as_cuda_ones(monkeypatch)
    x, ones = torch.zeros(4), torch.ones(3)
    for count in (1, 2):
        version = x._version
        assert accumulate(x, torch.tensor([1, 1, -1]), ones, out=x) is x and x._version > version
        with pytest.raises(wb.KernelError, match="out of range"):
            accumulate(x, torch.tensor([0, 4, 0]), ones, out=x)
        assert x.tolist() == [0, 2 * count, 0, count]


def test_an_operator_leaves_its_input_and_is_kept_out_of_cuda_graphs():
    torch = pytest.importorskip("torch")
    args = torch.zeros(4), torch.tensor([1, 1, -1]), torch.ones(3)
    op = accumulate.as_torch_op("in_place_tests::accumulate", *args)
    assert op(*args).tolist() == [0, 2, 0, 1] and not args[0].any()
    assert torch.Tag.cudagraph_unsafe in torch.ops.in_place_tests.accumulate.default.tags


def test_timing_leaves_the_callers_array_and_a_prepared_call_updates_it(fake_gpu):
    import cupy

    args = list(map(cupy.asarray, (np.zeros(2, np.float32), np.int32([1, 1]), np.float32([1, 2]))))
    kernel = accumulate.kernel(*args)
    assert kernel.time(*args, out=args[0]).runs and kernel.profile(*args, out=args[0]).time_ms
    assert set(roles(fake_gpu.launches)) == {"check", "update"} and not args[0].get().any()
    launch = kernel.prepare(*args, out=args[0])
    launch(), launch()
    assert args[0].get().tolist() == [0, 6]


def test_one_spec_may_stand_for_both_caches(fake_gpu):
    args = CACHE, CACHE, NEW, NEW, AT, AT
    append_both.kernel(*args).prepare(*args, out=(CACHE, CACHE))()
    assert roles(fake_gpu.launches) == ["check", "check", "update", "update"]


def test_a_profile_counts_the_updates_alone_on_the_lines_of_the_source():
    cache, at = wb.spec((3, 2, 2**20, 8)), wb.spec(3, "int32")
    args, out = (cache, cache, NEW, NEW, at, at), (cache, cache)
    kernel = append_both.kernel(*args, target="sim")
    profile, lines = kernel.predict(*args, out=out), kernel.source.split("\n")
    assert profile.bytes < 1000 < 10**8 < kernel.predict(*args).bytes
    assert all(access.buffer in lines[access.line - 1] for access in profile.accesses)
    assert kernel.variant_for(*args, out=out) is kernel
    assert {event.buffer for event in kernel.trace(*args, out=out).events} == {"at_k"}
    with pytest.raises(wb.ArgumentError, match=r"`out` for .* should be float32\[3, 2, 1048576, 8\]"):
        kernel.predict(*args, out=(cache, NEW))


def test_the_passes_mark_the_launches_of_calls_in_place():
    step = append_both.kernel(*arguments(), target="sim").passes[-1]
    assert step.text.count("# launch") == 4 and step.text.count("# only in place") == 2
    assert step.function.role[0] == "update"


def test_a_symbolic_kernel_takes_empty_updates_and_empty_arrays(backend):
    cells, updates = sympy.symbols("n m")
    kernel = accumulate.kernel(
        wb.spec(cells), wb.spec(updates, "int32"), wb.spec(updates), target=backend.target
    )
    for n, m in (5, 0), (0, 0), (5, 700):
        x, index, ones = map(backend.array, (np.ones(n, "f"), np.zeros(m, np.int32), np.ones(m, "f")))
        assert backend.numpy(kernel(x, index, ones, out=x)).sum() == n + m
    with pytest.raises(wb.KernelError, match="out of range"):
        kernel(empty := x[:0], index, ones, out=empty)


@pytest.mark.parametrize("name", ["cumsum of a vector", "histogram", "scatter set", "CSR with huge rows"])
def test_a_prepared_call_starts_afresh_each_time(cupy, name):
    function, values, _ = CASES[name]
    program, args = wb.program(function), list(map(cupy.asarray, values))
    launch = program.kernel(*args).prepare(*args)
    launch()
    # What the first run left in a look-back's status or in the cells would show in the second.
    values = [x[::-1].copy() if x.dtype.kind == "f" or function is histogram else x for x in values]
    for array, new in zip(args, values):
        array[...] = cupy.asarray(new)
    launch()
    assert_allclose(launch.results[0].get(), program.reference(*values), atol=0.02)


def test_a_scan_may_overwrite_its_input(backend):
    x = backend.array(np.ones(70_001, np.float32))
    kernel = wb.program(lambda X: np.cumsum(X)).kernel(x, target=backend.target)
    assert_array_equal(backend.numpy(kernel(x, out=x)), np.arange(1, 70_002))


@pytest.mark.parametrize(
    "update", [np.add.at, lambda Y, J, V: np.put_along_axis(Y, J, V, 0)], ids=["at", "put"]
)
def test_numpys_own_scatters_into_a_copy_run_in_place_too(update):
    def updated(X, J, V):
        Y = X.copy()
        update(Y, J, V)
        return Y

    args = floats(9000), np.int32([4, -1, 4]), floats(3)
    kernel, expected = wb.program(updated).kernel(*args, target="sim"), updated(*args)
    assert kernel.predict(*args, out=args[0]).bytes < 1000
    assert_allclose(kernel(*args, out=args[0]), expected, atol=1e-6)
