"""Tuning kernels that are written in CUDA or PTX, on the simulator and on a GPU."""

import math

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.search.measure import evaluator, workers
from workbench.search.measure.in_place_simulator import InPlaceSimulatorRunner
from workbench.search.problems import Problem
from workbench.search.storage import identity
from workbench.search.trials import TimeAllowed
from workbench.search.tunables.registry import tunable_for
from workbench.targets import H100

pytest.importorskip("cuda.bindings.nvrtc")

N = 1000
# Y = 2 * X, or with ADD, Y += 2 * X. FAULT plants a mistake.
DOUBLE = r"""
__global__ void twice(const float* X, float* Y, int n) {
    __shared__ float cell[1024];
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= n + (FAULT == 1)) return;
    float value = 2 * X[i];
    if (FAULT == 2 && blockIdx.x == gridDim.x - 1) value = 0;
    if (FAULT == 3) { cell[threadIdx.x] = value; value += 0 * cell[threadIdx.x ^ 1]; }
    if (FAULT == 4) while (((volatile const float*) X)[0] >= 0) {}
    if (FAULT == 5 && blockIdx.x == 701) value = 0;
    if (FAULT == 6) printf("%d\n", i);
#if FAULT == 7
    not C++;
#endif
    if (FAULT == 8) value += ((volatile float*) cell)[threadIdx.x] == 12345.678f;  // a GPU lets it pass
    Y[i] = ADD ? Y[i] + value : value;
}"""
FAULTS = {
    "none": 0,
    "stray": 1,
    "last block": 2,
    "race": 3,
    "endless": 4,
    "one block": 5,
    "prints": 6,
    "typo": 7,
    "unset": 8,
}


def twice(X, Y, n):
    Y[:n] = 2 * X[:n]


def add_twice(X, Y, n):
    Y += 2 * X


def build(code, fault="none", threads=64, n=N, add=False):
    """A "short" grid lacks its last block, and "wide" blocks have too many threads."""
    threads = 2048 if fault == "wide" else threads
    grid = -(-n // threads) - (fault == "short")
    return code.build(grid, threads, defines={"FAULT": FAULTS.get(fault, 0), "ADD": add})


def faulty(*faults, **options):
    return lambda code, knob: build(code, knob("fault", faults), **options)


def block_sizes(code, knob, **options):
    return build(code, threads=knob("threads", [32, 64]), **options)


def tune(*args, source=DOUBLE, target="sim", **options):
    return wb.tune(wb.from_cuda(source), *args, target=target, progress=False, seed=0, **options)


def statuses(result):
    return dict(zip(result.frame[result.knobs[0]], result.frame.status))


@pytest.fixture
def x():
    return np.random.default_rng(0).random(N, np.float32)


@pytest.fixture
def runs(monkeypatch):
    """The kernels that are sent to a worker."""
    sent, run = [], workers.run_trial
    monkeypatch.setattr(
        workers, "run_trial", lambda job, kernel, *rest: sent.append(kernel) or run(job, kernel, *rest)
    )
    return sent


def test_each_kind_of_fault_is_a_row_and_never_the_best(x, capfd):
    faults = "short", "stray", "last block", "race", "endless", "typo", "wide", "prints"
    y = 2 * x  # as an earlier call has left it, so that an element that is never written looks right
    result = tune(x, y, N, space=faulty(*faults), against=twice)
    found = statuses(result)
    assert found.pop("prints") == "ok" and result.config == {"fault": "prints"}
    assert found.pop("short").startswith("wrong result: Y[960] is never written")
    assert found.pop("stray").startswith("failed: out of bounds: line 6: thread")
    assert found.pop("last block").startswith("wrong result: Y[960] is 0 against")
    assert found.pop("race").startswith("failed: race: line 8")
    assert found.pop("endless").startswith("failed: never finishes: line 9")
    assert found.pop("typo").startswith("compile error: line 13")
    assert found.pop("wide").startswith("exceeds a limit: a block would have 2,048 threads")
    assert not found and capfd.readouterr() == ("", "")
    assert "for the best, every block ran" in result.checked and not result.measured


def test_a_configuration_that_fails_to_build_takes_no_trial_from_one_that_may_win(x):
    result = tune(x, x.copy(), N, space=faulty("typo", "wide", "none"), trials=1)
    assert statuses(result) == {"none": "ok"}
    assert sorted(result.rejected.fault) == ["typo", "wide"] and "2 that failed to build" in repr(result)


def test_an_accumulating_kernel_gets_fresh_copies_and_the_winner_can_be_read(x):
    y = np.ones(N, np.float32)
    result = tune(x, y, N, space=lambda code, knob: block_sizes(code, knob, add=True), against=add_twice)
    assert set(result.frame.status) == {"ok"} and (y == 1).all()
    best, threads = result.best, result.config["threads"]
    assert (best.defines, best.block, best.grid[0]) == (
        {"ADD": 1, "FAULT": 0},
        (threads, 1, 1),
        -(-N // threads),
    )
    assert f"block=({threads}, 1, 1), defines={{'ADD': 1, 'FAULT': 0}})" in repr(result)


def test_one_array_that_is_passed_twice_stays_one(x):
    source = """__global__ void f(float* A, const float* B, int n) {
        A[threadIdx.x] = 1; A[threadIdx.x] += B[threadIdx.x]; }"""

    def ones_doubled(A, B, n):
        A[:32] = 2

    result = tune(
        x[:64], x[:32], 32, source=source, space=lambda code, knob: code.build(1, 32), against=ones_doubled
    )
    assert result.fastest.ok


def test_without_a_reference_the_default_kernel_is_one_and_tolerances_apply(x):
    source = "__global__ void f(float* X) { X[threadIdx.x] *= FACTOR; }"

    def space(code, knob):
        return code.build(
            1, 32, defines={"FACTOR": knob("factor", [2.0, 2.01]), "UNUSED": knob("idle", [0, 1])}
        )

    strict, loose = (tune(x, source=source, space=space, rtol=rtol) for rtol in (None, 0.01))
    assert statuses(strict)[2.0] == "ok" and "from the default kernel" in statuses(strict)[2.01]
    assert list(loose.frame.status) == ["ok", "ok"]
    assert loose.rejected.status.str.startswith("same code").sum() == 2
    with pytest.raises(wb.Error, match="compare with the default kernel: line 8"):
        tune(x, x.copy(), N, space=faulty("race", "none"))


def test_zeros_that_stay_zeros_prove_nothing_of_a_kernel_that_skips_some():
    zeros = np.zeros(N, np.float32)
    found = statuses(tune(zeros, zeros.copy(), N, space=faulty("none", "short"), against=twice))
    assert found["none"] == "ok" and found["short"].startswith("values not checked")


def test_template_arguments_may_change_the_parameters_types_and_symbols_tell_kernels_apart(x):
    source = """__constant__ float factor;
    template <class T, class Count> __global__ void scale(T* X, Count n) {
        if (threadIdx.x < n) X[threadIdx.x] *= factor; }"""

    def space(code, knob):
        name = f"scale<{knob('type', ['double', 'float'])}, {knob('count', ['int', 'long long'])}>"
        return code.build(1, 64, name=name, symbols={"factor": knob("factor", [3, 4])})

    def triple(X, n):
        X[:n] *= 3

    result = tune(x, 50, source=source, space=space, against=triple)
    assert result.name == "scale" and set(result.rejected.type) == {"double"}
    assert sorted((t.config["count"], t.config["factor"]) for t in result.trials if t.ok) == [
        ("int", 3),
        ("long long", 3),
    ]


def test_ptx_structs_null_pointers_and_read_only_arrays(x):
    source = """struct Pair { int key; float value; };
    __global__ void f(Pair* pairs, const float* missing, Pair one) {
        pairs[blockIdx.x * blockDim.x + threadIdx.x].value += missing ? *missing : one.value; }"""
    pairs = np.ones(64, [("key", "i4"), ("value", "f4")])
    pairs.flags.writeable = False

    def space(code, knob):
        return code.build(knob("blocks", [2, 1]), 32)

    for code in (wb.from_cuda(source), wb.from_ptx(wb.from_cuda(source).build(1, 1, target="sim").entry.ptx)):
        found = statuses(wb.tune(code, pairs, None, pairs[0], space=space, target="sim", progress=False))
        assert found[2] == "ok" and found[1].startswith("wrong result")


def test_a_sample_of_blocks_never_decides_the_winner_unless_time_is_short():
    n = 2**19
    x = np.random.default_rng(0).random(n, np.float32)
    tunable = tunable_for(
        "tune", wb.from_cuda(DOUBLE), (x, 2 * x, n), {"against": twice}, faulty("none", n=n)
    )
    runner = InPlaceSimulatorRunner(Problem.of(tunable, H100))

    def outcome(fault, best_ms, spare_s=math.inf):
        return runner.check_and_time(
            build(tunable.base(H100), fault, 256, n), best_ms, TimeAllowed(spare_s=spare_s)
        )

    slower = outcome("one block", best_ms=1e-9)
    assert slower.is_partly_checked and slower.remarks == "values checked in only 64 of 2,048 blocks"
    assert "is never written" in outcome("short", best_ms=1e-9).status
    assert outcome("last block", best_ms=1e-9).status.startswith("wrong result")
    assert outcome("one block", best_ms=None).status.startswith(f"wrong result: Y[{701 * 256}]")
    assert outcome("none", best_ms=None).remarks == ""
    assert outcome("short", None, spare_s=0).status.startswith(f"wrong result: Y[{n - 256}] is never written")
    assert outcome("none", None, spare_s=0).remarks.endswith("the stores of all cover the output")


def test_a_resumed_search_with_more_time_checks_more_blocks_of_its_winner(tmp_path, monkeypatch, runs):
    n = 2**19
    x, y = np.random.default_rng(0).random(n, np.float32), np.zeros(n, np.float32)
    options = {"space": faulty("one block", threads=256, n=n), "against": twice, "storage": tmp_path / "t"}
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "SPARE_OF_TRIAL", 0)
        for expected_runs in (1, 0):
            runs.clear()
            assert "Beware: for the best, values checked in only 64" in repr(tune(x, y, n, **options))
            assert len(runs) == expected_runs
    with pytest.raises(wb.Error, match=rf"wrong result: Y\[{701 * 256}\]"):
        tune(x, y, n, **options)


def test_resuming_keeps_only_what_the_source_its_headers_and_the_data_leave_true(x, tmp_path, runs):
    (file := tmp_path / "twice.cu").write_text('#include "factor.h"\n' + DOUBLE.replace("2 *", "FACTOR *"))
    (header := tmp_path / "factor.h").write_text("#define FACTOR 2")
    options = {"space": block_sizes, "against": twice, "storage": tmp_path / "trials.jsonl"}

    def tried(x, n=N):
        runs.clear()
        result = tune(x, np.zeros(N, np.float32), n, source=file, **options)
        assert len(result.trials) == 2
        return len(runs)

    assert [tried(x), tried(x), tried(x + 1), tried(x, n=900), tried(x)] == [2, 0, 2, 2, 0]
    runs.clear()
    loaded = wb.load_tuned(wb.from_cuda(file), x + 2, x.copy(), N, target="sim", **options)
    assert len(runs) == 1 and "it was tuned on other data" in loaded.checked and loaded.best.defines
    for first, expected_runs in ((wb.spec(N), 0), (x + 2, 1)):  # only a call with no data skips the check
        runs.clear()
        wb.load_tuned(wb.from_cuda(file), first, wb.spec(N), N, target="sim", **options)
        assert len(runs) == expected_runs
    header.write_text("#define FACTOR 3")
    with pytest.raises(wb.Error, match="none of the 2 candidates is valid"):
        tried(x)


def test_other_contents_of_an_output_keep_the_trials_and_have_the_best_checked_again(x, tmp_path, runs):
    def resume(garbage):
        runs.clear()
        new, y = [], np.full(N, garbage, np.float32)
        result = tune(x, y, N, space=block_sizes, against=twice, storage=tmp_path / "t", on_trial=new.append)
        return len(new), result

    assert resume(0)[0] == 2
    count, result = resume(7)
    assert count == 0 and set(result.frame.status) == {"ok"}
    assert result.best.block in {kernel.block for kernel in runs}


def test_a_kernel_that_counts_on_zeros_wins_only_while_the_output_holds_them(x, tmp_path):
    x[900:] = 0

    def resume(garbage, against=twice, faults=("short", "prints")):
        y = np.full(N, garbage, np.float32)
        return tune(x, y, N, space=faulty(*faults), against=against, storage=tmp_path / "t")

    assert resume(0).config == {"fault": "short"}
    later = resume(5)
    assert later.config == {"fault": "prints"} and later.baseline.status.startswith("wrong result")
    assert statuses(resume(0)) == {"short": "ok", "prints": "ok"}
    # The reference reads the output here, and the kernel does not.
    assert resume(0, add_twice, ["none"]).fastest.ok
    with pytest.raises(wb.Error, match="wrong result"):
        resume(1, add_twice, ["none"])


def test_another_output_settles_a_trial_that_zeros_left_open(tmp_path):
    def status(garbage):
        x, y = np.zeros(N, np.float32), np.full(N, garbage, np.float32)
        result = tune(x, y, N, space=faulty("none", "short"), against=twice, storage=tmp_path / "t")
        return statuses(result)["short"]

    assert status(0).startswith("values not checked") and status(1).startswith("wrong result")


def test_an_upgrade_does_not_carry_trials_over_to_another_tolerance(x, tmp_path, monkeypatch):
    def nearly(X, Y, n):
        Y[:] = 2.1 * X

    options = {"space": faulty("none"), "against": nearly, "storage": tmp_path / "t"}
    assert tune(x, x.copy(), N, rtol=1, **options).fastest.ok
    monkeypatch.setattr(identity, "generator_version", lambda simulated: "later")
    with pytest.raises(wb.Error, match="wrong result"):
        tune(x, x.copy(), N, rtol=0, **options)


def test_the_report_warns_if_the_default_kernel_may_be_the_wrong_one(x, tmp_path):
    warning, space = "Beware: the default kernel disagrees with 1 candidate", faulty("short", "none")
    options = {"space": space, "storage": tmp_path / "t", "target": "sim"}
    y = np.ones(N, np.float32)
    assert warning in repr(tune(x, y, N, **options))
    assert warning in repr(wb.load_tuned(wb.from_cuda(DOUBLE), x, y, N, **options))
    assert "Beware" not in repr(tune(x, y, N, space=space, against=twice))


def test_the_report_warns_that_device_variables_are_not_compared(x):
    source = "__device__ int calls; __global__ void f(float* X) { X[0] = 1; calls++; }"
    result = tune(x, source=source, space=lambda code, knob: code.build(1, 1))
    assert "Beware: the kernel may write `__device__` variables" in repr(result)


def test_a_sweep_and_its_tables(tmp_path):
    def arguments(n):
        return wb.spec(n), wb.spec(n), n

    def space(code, knob):
        return block_sizes(code, knob, n=512)

    sweep = wb.sweep(
        wb.from_cuda(DOUBLE), [512, 1024], arguments, space=space, against=twice, target="sim", progress=False
    )
    assert sweep.name == "twice" and list(sweep.results) == [512] and "never written" in sweep.failures[1024]
    sweep.results[512].to_csv(tmp_path / "times.csv")
    assert wb.replay(tmp_path / "times.csv", progress=False).time_ms == pytest.approx(
        sweep.results[512].time_ms
    )


def test_a_cluster_runs_the_trials(x, tmp_path):
    distributed = pytest.importorskip("dask.distributed")
    private = {
        "processes": False,
        "dashboard_address": None,
        "local_directory": str(tmp_path),
        "host": "127.0.0.1",
    }
    private["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(n_workers=1, threads_per_worker=2, protocol="tcp://", **private) as client:
        found = statuses(tune(x, x.copy(), N, space=faulty("none", "last block"), executor=client))
    assert found["none"] == "ok" and found["last block"].startswith("wrong result")


def test_a_replay_is_guided_by_few_predictions_each_made_once():
    table = pd.DataFrame(
        [{"a": a, "b": b, "time_ms": 1 + abs(a - 21) + abs(b - 5)} for a in range(30) for b in range(30)]
    )
    asked = []

    def predict(config):
        asked.append((config["a"], config["b"]))
        return 2 + abs(config["a"] - 21) + abs(config["b"] - 5)

    assert wb.replay(table, trials=4, seed=0, predict=predict, progress=False).time_ms <= 3
    assert len(set(asked)) == len(asked) <= 24 + 3 + 2 * 4
    asked.clear()
    assert wb.replay(table, trials=25, seed=0, predict=predict, progress=False).time_ms == 1
    assert len(set(asked)) == len(asked) <= 24 + 3 + 2 * 25
    with pytest.raises(wb.Error, match="it returned 'fast'"):
        wb.replay(table, predict=lambda config: "fast", progress=False)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"space": None}, "no grid or block until a `space`"),
        ({"space": lambda code: None}, r"def space\(code, knob\)"),
        ({"space": lambda code, knob: code}, "it returned HandwrittenCode, not a kernel"),
        ({"space": lambda code, knob: knob("a", [1, 2]) and None}, "the space rules it out"),
        ({"space": faulty("typo")}, "line 13"),
        ({"against": lambda X, Y, n: 2 * X}, "it returns a value and changes no array"),
        ({"rtol": -1}, "rtol is -1"),
    ],
)
def test_mistakes_are_errors(x, options, cause):
    with pytest.raises(wb.Error, match=cause):
        tune(x, x.copy(), N, **{"space": block_sizes} | options)


def test_wrong_arguments_and_a_built_kernel_are_errors(x):
    with pytest.raises(wb.Error, match="argument 'X' is for a const float"):
        tune(x.astype(float), x, N, space=block_sizes)
    with pytest.raises(wb.Error, match="it is built already"):
        wb.tune(build(wb.from_cuda(DOUBLE)), x, x, N)


@pytest.mark.parametrize("add", [False, True])
def test_on_a_gpu_faults_are_rows_though_the_output_holds_earlier_results(gpu, x, add):
    y = gpu.asarray(2 * x)
    space, against = (
        faulty("none", "short", "last block", "race", "unset", add=add),
        add_twice if add else twice,
    )
    result = tune(gpu.asarray(x), y, N, space=space, against=against, target="cuda")
    found = statuses(result)
    assert found["short"].startswith("wrong result: Y[960]") and found["last block"].startswith(
        "wrong result"
    )
    assert found["race"].startswith("failed: race") and result.config == {"fault": "none"}
    assert found["unset"].startswith("failed: uninitialized")
    assert result.measured and (gpu.asnumpy(y) == 2 * x).all()


def test_on_a_gpu_an_output_that_is_read_is_cleared_if_the_reference_allows(gpu, x):
    source = DOUBLE.replace(
        "Y[i] = ADD", "*(volatile float*) &Y[i] = 0; value += *(volatile float*) &Y[i]; Y[i] = ADD"
    )
    result = tune(
        x, 2 * x, N, source=source, space=faulty("none", "short", "unset"), target="cuda", sanitize=False
    )
    assert [status[:12] for status in map(statuses(result).get, ["none", "short", "unset"])] == [
        "ok",
        "wrong result",
        "ok",
    ]
    assert "races were not looked for" in result.checked


def test_on_a_gpu_every_timed_run_starts_from_the_callers_data(gpu, x):
    source = """__device__ int calls;
    __global__ void once(float* X) {
        if (X[threadIdx.x] >= 1 || (threadIdx.x == 0 && calls++)) __trap();
        X[threadIdx.x] += 1; }"""

    def space(code, knob):
        return code.build(1, 32, shared=knob("shared", [0, 16]))

    assert list(tune(x, source=source, space=space, target="cuda").frame.status) == ["ok", "ok"]
    ptx = wb.from_ptx(wb.from_cuda(source).build(1, 1, target="sim:t4").entry.ptx)
    assert wb.tune(ptx, x, space=space, target="cuda", progress=False).fastest.ok
