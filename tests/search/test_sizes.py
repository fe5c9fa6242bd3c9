"""`wb.tune(..., sizes=...)`, and tuning for a layout."""

import pickle
import runpy
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import sympy
from numpy.testing import assert_allclose, assert_array_equal

import workbench as wb
from tests.runtime.programs import floats, matmul
from tests.support.tuning import add, row_reduction, six, tile, with_pass
from workbench import ir
from workbench.auto.typical_sizes import expecting
from workbench.runtime.launcher.nearest import nearest_first
from workbench.search.sizes import SizedCall

m, n = sympy.symbols("m n")
VECTOR = wb.spec((n,))


def tune(program, *args, trials=2, **options):
    return wb.tune(program, *args, trials=trials, seed=0, progress=False, **{"target": "sim", **options})


def fresh(program):
    return wb.program(program.function)


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    return tmp_path_factory.mktemp("sizes") / "tuning.jsonl"


@pytest.fixture(scope="module")
def result(storage):
    return tune(add, VECTOR, VECTOR, sizes={n: [4096, 1, 64]}, storage=storage)


def test_nearness_is_by_ratio():
    points = [(1,), (64,), (4096,)]
    nearest = [nearest_first(points, [size])[0][0] for size in (0, 1, 7, 8, 63, 511, 512, 2**40)]
    assert nearest == [1, 1, 1, 64, 64, 64, 4096, 4096]
    assert nearest_first([(1, 1), (1, 100), (100, 1)], [3, 50])[0] == (1, 100)


def test_every_size_runs_the_kernel_of_the_nearest(result):
    program = fresh(add).use(result)
    with warnings.catch_warnings(action="error"):
        for size, nearest in [(0, 1), (1, 1), (7, 1), (63, 64), (65, 64), (513, 4096), (5000, 4096)]:
            x = floats(size)
            assert program.kernel(x, x) is result.best.kernel_for(x, X=x) is result.results[nearest].best
            assert_array_equal(program(x, x), 2 * x)
            assert_array_equal(result.best(x, x), 2 * x)
    assert result.best.predict(*[wb.spec(64)] * 2).predicted_ms == result.time_ms[64]
    pickle.loads(pickle.dumps(result.best)).on("sim:t4").check(x, x)


def test_new_sizes_compile_nothing_and_repeats_are_cached(result, fake_gpu, monkeypatch):
    import cupy

    program = fresh(add).use(result.best.on("cuda"))
    arrays = [cupy.asarray(floats(size)) for size in (40, 63, 64, 100, 300)]
    for x in arrays:
        program(x, x)
    assert len({launch.module for launch in fake_gpu.launches}) == 1
    monkeypatch.delattr(wb.Program, "_kernel")
    assert_array_equal(program(arrays[1], arrays[1]).get(), 2 * floats(63))


def test_the_result_reads_like_one_of_a_single_size(result, tmp_path):
    assert list(result.config) == list(result.time_ms) == list(result.summary["n"]) == [1, 64, 4096]
    assert list(result.frame.columns[:1]) == ["n"] and len(result.frame.query("n == 4096")) == 2
    assert repr(result).startswith(f"add: {len(result.frame)} trials at 3 sizes. Times are predicted")
    assert repr(result.results[64]).startswith("add at n = 64: ")
    assert "also ran at Y[65], X[65] and at Y[1], X[1]" in result.results[64].checked
    assert "<table" in result._repr_html_() and result.plot().axes[0].get_xlabel() == "n"
    result.to_csv(tmp_path / "trials.csv")
    assert list(pd.read_csv(tmp_path / "trials.csv")["n"]) == list(result.frame["n"])


def test_it_resumes_and_loads(result, storage):
    new = []
    tune(add, VECTOR, VECTOR, sizes={"n": [64, 4096]}, storage=storage, on_trial=new.append)
    assert not new
    loaded = wb.load_tuned(add, VECTOR, VECTOR, storage=storage, target="sim")
    assert loaded.time_ms == result.time_ms and loaded.best.source == result.best.source
    assert list(wb.load_tuned(add, VECTOR, VECTOR, sizes={n: 64}, storage=storage, target="sim").results) == [
        64
    ]
    with pytest.raises(wb.ArgumentError, match="a tuned add at n = 5 from"):
        wb.load_tuned(add, VECTOR, VECTOR, sizes={n: [5]}, storage=storage, target="sim")
    with pytest.raises(wb.ArgumentError, match="no result"):
        wb.load_tuned(add, *[wb.spec(n, "int32")] * 2, storage=storage, target="sim")


def test_the_exported_launcher_picks_the_nearest(result, fake_gpu, tmp_path):
    run = runpy.run_path(str(result.best.on("cuda").export(tmp_path)[1]))["add"]
    for size, name in [(3, "add_at_1"), (63, "add_at_64"), (600, "add_at_4096")]:
        assert_array_equal(run(floats(size), floats(size)), 2 * floats(size))
        assert fake_gpu.launches[-1].function.name == name
    assert len({launch.module for launch in fake_gpu.launches}) == 1


def test_the_derived_space_suits_each_value():
    def specs(rows):
        return wb.spec((rows, 1024)), wb.spec((1024, 1024))

    tunables = SizedCall.of("tune", matmul, specs(n), {}, None, {})
    target = matmul.kernel(*specs(1), target="sim").target
    for rows in (1, 64):
        kernel = next(tunables.tunables((rows,))).default(target).build(target)
        fixed = matmul.kernel(*specs(rows), target=target)
        assert kernel.predict(*specs(rows)).predicted_ms < 1.3 * fixed.predict().predicted_ms


@pytest.mark.usefixtures("short_survey")
def test_several_sizes_are_tuned_in_all_combinations_or_in_those_listed():
    rows, matrix = row_reduction(), wb.spec((m, n))
    result = tune(rows, matrix, sizes={n: [2, 200], m: np.array([3])}, trials=1)
    assert list(result.results) == [(3, 2), (3, 200)] and list(result.frame.columns[:2]) == ["m", "n"]
    x = floats(5, 150)
    assert rows.use(result).kernel(x) is result.results[3, 200].best
    assert_allclose(rows(x), x.sum(1), atol=1e-4)
    result.plot()
    assert list(tune(rows, matrix, sizes=[{m: 2, n: 4}, {m: 4, n: 2}], trials=1).results) == [(2, 4), (4, 2)]


def test_a_kernel_that_is_over_a_limit_gives_way_to_the_next_and_then_to_the_default():
    def one_block(s, knob):
        return s.bind("i", "threadIdx.x")

    small = one_block(add.schedule(VECTOR, VECTOR), None).build("sim")
    large = tile(add.schedule(VECTOR, VECTOR), 64).build("sim")
    best = tune(add, VECTOR, VECTOR, sizes={n: [1024]}, space=one_block, trials=1).best
    x = floats(1025)
    best.kernels = {(1024,): small, (2**20,): large}
    assert best.kernel_for(x, x) is large
    best.kernels = {(1024,): small}
    assert_array_equal(best(x := floats(1026), x), 2 * x)


def test_a_kernel_that_is_right_only_at_the_tuned_size_cannot_win():
    def drop_guards(node):
        return node.then if isinstance(node, ir.If) else node

    def space(s, knob):
        return with_pass(tile(s, 32), drop_guards) if knob("unguarded", [True, False]) else tile(s, 32)

    rows = tune(add, VECTOR, VECTOR, sizes={n: [64]}, space=space).frame.set_index("unguarded")
    assert rows.status[False] == "ok" and rows.status[True].endswith("at Y[65], X[65]")


def test_a_program_that_needs_numbers_gets_the_nearest_steps_built_for_each_size():
    @wb.program
    def halves(X):
        half = len(range(X.shape[0])) // 2
        return wb.compute((half,), lambda i: X[i] + X[i + half], name="Y")

    result = tune(halves, VECTOR, sizes={n: [256]}, space=six)
    assert "Each new size is built and compiled, as it does not trace with a symbolic size" in repr(result)
    x = floats(100)
    assert halves.use(result).kernel(x).schedule.steps == result.results[256].best.schedule.steps
    assert_array_equal(halves(x), x[:50] + x[50:])
    with pytest.raises(wb.ArgumentError, match="built anew for each size"):
        result.best.export("never written")


@pytest.mark.parametrize(
    "space",
    [
        lambda s, knob: tile(s, knob("threads", range(1, s.loops[0].extent))),
        lambda s, knob: s.split("i", 1, into=("i", "one")).reorder("one", "i").stage("X", "local", at="one"),
    ],
)
def test_so_does_a_space_that_needs_numbers(space, tmp_path):
    options = {"space": space, "storage": tmp_path / "tuning.jsonl"}
    assert "the space takes no symbolic size" in repr(tune(add, VECTOR, VECTOR, sizes={n: [4]}, **options))
    loaded, x = wb.load_tuned(add, VECTOR, VECTOR, target="sim", **options), floats(6)
    assert_array_equal(loaded.best(x, x), 2 * x)


def test_the_time_and_the_stop_event_cover_all_sizes():
    late = tune(add, VECTOR, VECTOR, sizes={n: [8, 800]}, timeout=0)
    assert list(late.results) == [8] and late.failures == {800: "the time is up"}
    stop = threading.Event()
    stopped = tune(add, VECTOR, VECTOR, sizes={n: [800, 8000]}, stop=stop, on_trial=lambda _: stop.set())
    assert list(stopped.results) == [800] and "interrupted" in repr(stopped)


@pytest.mark.parametrize(
    ("spec", "sizes", "complaint"),
    [
        (VECTOR, None, r"(?s)symbolic size n.*sizes=\{'n': \["),
        (VECTOR, {}, "no value for n"),
        (VECTOR, {n: []}, "no value for n"),
        (VECTOR, {m: [1]}, "names m, which no spec has"),
        (VECTOR, {n: [1], "n": [2]}, "names n twice"),
        (VECTOR, {n: [0]}, "the value 0"),
        (VECTOR, {n: [2.5]}, "the value 2.5"),
        (VECTOR, {n: "64"}, "the value '64'"),
        (VECTOR, [1, 64], "does not map symbols"),
        (wb.spec(8), {n: [8]}, "no argument has a symbolic size"),
    ],
)
def test_wrong_sizes_are_refused(spec, sizes, complaint):
    with pytest.raises(wb.ArgumentError, match=complaint):
        tune(add, spec, spec, sizes=sizes)


def test_a_call_that_fits_no_tuned_kernel_says_so_once():
    program = fresh(add)
    program.use(tile(program.schedule(floats(64), floats(64)), 32))
    with pytest.warns(UserWarning, match=r"X: float32\[63\]\) runs the default.*\[64\].*sizes=") as said:
        for size in (64, 63, 62, 63):
            program(floats(size), floats(size))
    assert [warning.filename for warning in said] == [__file__]


@pytest.mark.usefixtures("short_survey")
def test_a_pytorch_module_is_tuned_for_every_batch():
    torch = pytest.importorskip("torch")
    module = torch.nn.Linear(8, 4).requires_grad_(False)
    program = wb.from_torch(module)
    result, x = tune(program, wb.spec((n, 8)), sizes={n: [16]}, trials=1), torch.randn(13, 8)
    assert program.use(result).kernel(x) is result.results[16].best
    torch.testing.assert_close(program(x), module(x))
    torch.testing.assert_close(result.best(x), module(x))
    module.weight.data = module.weight.data.T.contiguous().T
    assert program.auto_schedule(x).state.layouts == {"weight": (1, 0)}


def test_a_pytorch_function_that_fixes_its_size_is_built_for_each():
    torch = pytest.importorskip("torch")

    def pair_sums(x):
        return x.view(len(range(x.shape[0])) // 2, -1).sum(1)

    program, x = wb.from_torch(pair_sums), torch.randn(12, 8)
    result = tune(program, wb.spec((n, 8)), sizes={n: [16]}, trials=1)
    assert program.use(result).kernel(x).schedule.steps == result.results[16].best.schedule.steps
    torch.testing.assert_close(program(x), pair_sums(x))


def test_split_k_on_a_symbolic_depth_is_right_at_any_depth():
    specs = wb.spec((16, n)), wb.spec((n, 16))
    with expecting({"n": 4096}):
        kernel = matmul.auto_schedule(*specs, target="sim").build("sim")
    assert len(kernel.functions) == 2
    for depth in (0, 1, 700):
        a, b = floats(16, depth), floats(depth, 16)
        assert_allclose(kernel.simulate(a, b), a @ b, atol=1e-3)


@pytest.mark.usefixtures("short_survey")
def test_transposed_examples_are_tuned_and_stored_for_their_layout(tmp_path):
    rows, x, storage = row_reduction(), floats(48, 40).T, tmp_path / "tuning.jsonl"
    tune(rows, x.copy(), storage=storage)
    assert not wb.load_tuned(rows, x, storage=storage, target="sim").best.signature.orders
    result = tune(rows, x, storage=storage)
    assert set(result.frame.status) == {"ok"} and result.best.signature.orders == {"X": (1, 0)}
    assert result.time_ms == result.best.predict(x).predicted_ms
    spec = wb.spec(x.shape, order="F")
    assert wb.load_tuned(rows, spec, storage=storage, target="sim").best.source == result.best.source
    with pytest.raises(wb.Error, match="another layout than the arguments have"):
        tune(rows, x.copy(), space=lambda s, knob: s.layout("X", (1, 0)))


@pytest.mark.usefixtures("short_survey")
def test_a_gpu_tunes_a_transposed_input_at_several_sizes(gpu):
    rows, values = row_reduction(), floats(16, 30)
    result = tune(rows, wb.spec((n, 16), order="F"), sizes={n: [4, 40]}, target="cuda")
    assert result.measured and set(result.frame.status) == {"ok"}
    assert_allclose(result.best(gpu.asarray(values).T).get(), values.sum(0), atol=1e-5)


@pytest.mark.usefixtures("short_survey")
def test_an_edit_does_not_reach_the_sizes_that_a_tuned_kernel_traces_later():
    scale = 2
    program = wb.program(lambda X: X * scale * len(X))
    best = tune(program, VECTOR, sizes={n: [4]}, trials=1).best
    assert_array_equal(best(floats(5)), floats(5) * 2 * 5)
    scale = 3
    assert_array_equal(best(floats(4)), floats(4) * 2 * 4)
    with pytest.raises(wb.Error, match="edited since it was tuned"):
        best(floats(6))


def test_the_warning_of_a_default_blames_the_constants_if_the_sizes_fit():
    program = wb.program(lambda X, *, scale=1: X * scale)
    program.use(tune(program, VECTOR, scale=2, sizes={n: [4]}, trials=1))
    with pytest.warns(UserWarning, match="the constants differ"):
        program(floats(4))


def test_a_view_shows_the_kernel_that_its_arguments_run(result):
    x = floats(63)
    assert wb.show.cuda(result.best, x, x).text == wb.show.cuda(result.results[64].best, x, x).text
