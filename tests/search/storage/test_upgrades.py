"""Stored results after an upgrade. `released/` holds files that released versions wrote."""

import json
import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import optuna
import pytest

import workbench as wb
from tests.support import tuning as fixtures
from tests.support.tuning import Troubled, add, ones, runs_in, six, tile, with_pass
from workbench import cuda, ir, kernels
from workbench.frontend.graph import Graph
from workbench.search import tuning
from workbench.search.measure import workers
from workbench.search.rebuilding import Rebuilder
from workbench.search.storage import identity, resuming
from workbench.search.storage.journal import Journal
from workbench.search.storage.studies import StoredStudy
from workbench.search.tunables import program as tunable_program
from workbench.targets import H100, Target

RELEASED = Path(__file__).parent / "released" / "2afb407"
EXPECTED = json.loads((RELEASED / "expected.json").read_text())
X = wb.spec((4099,), "float32")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.jsonl"


@pytest.fixture
def released(path):
    return shutil.copyfile(RELEASED / "tuning.jsonl", path)


def request_for(name):
    args = [
        wb.spec(tuple(arg[0]), arg[1]) if isinstance(arg, list) else arg for arg in EXPECTED[name]["args"]
    ]
    return getattr(kernels, name), *args


def tiled(s, knob):
    """The space of the released search of saxpy."""
    lanes = knob("lanes", [1, 2, 4])
    return tile(s, knob("threads", [n for n in (64, 128, 256, 512) if n * lanes <= 1024]), lanes)


def resume(*request, **options):
    """The result, and the trials that were new."""
    new = []
    return wb.tune(*request, **{"target": "sim", "seed": 0, "on_trial": new.append, **options}), new


def load(*request, **options):
    return wb.load_tuned(*request, **{"target": "sim", **options})


def upgrade(monkeypatch, version="later"):
    monkeypatch.setattr(identity, "generator_version", lambda simulated: version)


def change_cuda(monkeypatch, threads=None):
    """A later code generator: for blocks of this size, or for all, it writes another text."""
    render = cuda.render

    def later(functions):
        source = render(functions)
        is_changed = threads in (None, functions[0].block[0].value)
        return replace(source, text=source.text + "// later\n" * is_changed)

    upgrade(monkeypatch, f"other CUDA for {threads}")
    monkeypatch.setattr(cuda, "render", later)


def change_cost_model(monkeypatch):
    """A later cost model, for which the largest blocks are the fastest."""

    @dataclass
    class Profile:
        predicted_ms: float
        launches: tuple = ()

    upgrade(monkeypatch, "other costs")
    monkeypatch.setattr(wb.Kernel, "predict", lambda k, *args: Profile(1 / k.functions[0].block[0].value))


@dataclass(frozen=True)
class LaterTarget(Target):
    cluster_size: int = 8


def change_target(monkeypatch):
    """A later Target, with one more field and a corrected rate."""
    return LaterTarget(**{part.name: getattr(H100, part.name) for part in fields(H100)} | {"clock_hz": 1e9})


def rewrite_trials(path, change):
    """Edit the attributes of each stored trial."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    for record in records:
        del record["crc"]
        if "user_attrs" in record:
            change(record["user_attrs"])
    path.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records))


def subtracting(node):
    is_sum = isinstance(node, ir.Store) and len(loads := list(ir.loads(node.value))) == 2
    return replace(node, value=loads[0] - loads[1]) if is_sum else node


def stored_with_a_wrong_winner(path, monkeypatch, fault, y):
    """The space of a stored search whose checks missed the fault of its fastest kernel."""

    def space(s, knob):
        threads = knob("threads", [512, 1024])
        return with_pass(tile(s, threads), fault if threads == 1024 else lambda node: node)

    change_cost_model(monkeypatch)
    with monkeypatch.context() as blind:
        blind.setattr(fixtures.workers.Worker, "ask", lambda *_: tuning.Outcome())
        assert resume(add, y, X, space=space, storage=path)[0].config == {"threads": 1024}
    return space


@pytest.mark.parametrize("change", [upgrade, change_cuda, change_cost_model, change_target])
@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_journal_loads_whole_with_its_times_labelled(released, monkeypatch, name, change):
    expected, before = EXPECTED[name], released.read_bytes()
    result = load(*request_for(name), storage=released, target=change(monkeypatch) or "sim")
    assert (len(result.frame), len(result.study.trials)) == (expected["trials"],) * 2
    assert (result.config, result.time_ms) == (expected["config"], expected["time_ms"])
    assert json.loads(result.best.schedule.to_json())["steps"] == json.loads(expected["steps"])["steps"]
    [source] = set(result.frame.time_source)
    assert source == "predicted for the H100, by an earlier version (2027-01-02)" and source in str(result)
    assert "earlier version" in " ".join(result.plot().axes[0].get_ylabel().split())
    assert "checked again" in result.checked
    if change is change_cuda:
        assert "// later" in result.best.source and "its CUDA has changed" in result.checked
    assert released.read_bytes() == before


@pytest.mark.usefixtures("short_survey")
@pytest.mark.parametrize("name", EXPECTED)
def test_a_released_search_resumes_and_the_file_only_grows(released, name):
    before, space = released.read_bytes(), tiled if name == "saxpy" else None
    old = load(*request_for(name), storage=released)
    tunable = tunable_program.TunableProgram(request_for(name)[0], request_for(name)[1:], {}, None)
    today = {t.digest: Rebuilder(tunable, H100, None).nearest(t).digest for t in old.trials}
    unchanged = {digest for digest in today if today[digest] == digest}

    result, new = resume(*request_for(name), space=space, storage=released, trials=7)
    assert len(result.frame) == len(result.study.trials) == 7
    assert {trial.digest for trial in result.trials} - {trial.digest for trial in new} == unchanged
    assert set(result.frame.time_source) == {"predicted for the H100"}
    assert result.time_ms == result.best.predict(*request_for(name)[1:]).predicted_ms
    assert released.read_bytes().startswith(before)

    after = released.read_bytes()
    again, new = resume(*request_for(name), space=space, storage=released, trials=7)
    assert not new and released.read_bytes() == after
    loaded = load(*request_for(name), storage=released)
    assert loaded.frame.equals(again.frame) and "checked again" not in loaded.checked


def test_a_released_table_and_released_schedules_open():
    assert wb.replay(RELEASED / "saxpy.csv", progress=False).config == EXPECTED["saxpy"]["config"]
    for name, expected in EXPECTED.items():
        program, *args = request_for(name)
        assert program.schedule(*args).apply(expected["steps"]).build("sim").source


def test_an_upgrade_that_changes_no_kernel_runs_nothing_again(path, monkeypatch):
    log = path.with_name("runs")
    options = {"space": lambda s, knob: Troubled(six(s, knob), log=log), "storage": path, "trials": 4}
    first, _ = resume(add, X, X, **options)
    log.unlink()
    upgrade(monkeypatch)
    monkeypatch.setattr(Graph, "fingerprint", "by another recipe")
    assert "checked again" not in load(add, X, X, storage=path).checked
    result, new = resume(add, X, X, **options)
    assert not new and not runs_in(log) and result.frame.equals(first.frame)


def test_only_the_kernels_whose_cuda_changed_are_tried_again(path, monkeypatch):
    resume(add, X, X, space=six, storage=path)
    change_cuda(monkeypatch, threads=64)
    result, new = resume(add, X, X, space=six, storage=path, trials=6)
    assert [trial.config["threads"] for trial in new] == [64, 64] and len(result.frame) == 6


def test_kept_trials_are_ranked_by_todays_cost_model(path, monkeypatch):
    resume(add, X, X, space=six, storage=path)
    change_cost_model(monkeypatch)
    result, new = resume(add, X, X, space=six, storage=path)
    assert not new and list(result.frame.time_ms) == list(1 / result.frame.threads)
    assert result.config["threads"] == 128
    assert load(add, X, X, storage=path).time_ms == result.time_ms  # though the old times are smaller


def test_a_changed_target_orphans_nothing(path, monkeypatch):
    first, _ = resume(add, X, X, space=six, storage=path)
    result, new = resume(add, X, X, space=six, storage=path, target=change_target(monkeypatch))
    assert not new and (result.frame.time_ms > first.frame.time_ms).all()


def test_a_derived_space_that_changed_keeps_the_kernels_that_it_no_longer_offers(path, monkeypatch):
    monkeypatch.setattr(tunable_program, "derive", lambda *_: six)
    first, _ = resume(add, X, X, storage=path)
    upgrade(monkeypatch)
    monkeypatch.setattr(
        tunable_program, "derive", lambda *_: lambda s, knob: tile(s, knob("size", [96, 64, 160]))
    )
    result, new = resume(add, X, X, storage=path)
    assert sorted(trial.config["size"] for trial in new) == [96, 160]
    assert {trial.digest for trial in first.trials} < {trial.digest for trial in result.trials}
    assert len(result.frame) == len(result.study.trials) == 8 and result.exhausted
    assert result.best.source and not resume(add, X, X, storage=path)[1]


def test_results_of_two_versions_are_compared_by_todays_times(path, monkeypatch):
    def only(threads):
        return lambda s, knob: tile(s, knob("threads", [threads]))

    resume(add, X, X, space=only(512), storage=path)
    change_cost_model(monkeypatch)
    resume(add, X, X, space=only(1024), storage=path)
    assert load(add, X, X, storage=path).config == {"threads": 1024}


def test_a_best_that_is_now_wrong_gives_way_to_the_next(path, monkeypatch):
    broken = set()

    def space(s, knob):
        threads = knob("threads", [32, 64, 128])
        return with_pass(tile(s, threads), subtracting if threads in broken else lambda node: node)

    change_cost_model(monkeypatch)
    monkeypatch.setattr(tunable_program, "default_schedule", lambda s, target: tile(s, 1))
    resume(add, X, X, space=space, storage=path)
    change_cuda(monkeypatch)
    broken.add(128)
    result = load(add, X, X, storage=path, space=space)
    assert result.config == {"threads": 64} and len(result.frame) == 3
    assert "Passed over threads=128: wrong result" in str(result)
    assert (result.best(ones(4099), ones(4099)) == 2).all()


def test_steps_that_no_longer_apply_give_way_to_the_next(released):
    def spoil(trial):
        if trial["steps"] == EXPECTED["saxpy"]["steps"]:
            trial["steps"] = trial["steps"].replace("vectorize", "abolished")

    rewrite_trials(released, spoil)
    result = load(*request_for("saxpy"), storage=released)
    assert result.config == {"lanes": 4, "threads": 64} and "it cannot be rebuilt" in str(result)


@pytest.mark.parametrize("remarks", ["", "values not checked: it is too large"])
def test_a_wrong_kernel_that_an_earlier_version_passed_cannot_win(path, monkeypatch, remarks):
    space = stored_with_a_wrong_winner(path, monkeypatch, subtracting, X)
    rewrite_trials(path, lambda trial: trial.update(checks=0, remarks=remarks))
    assert load(add, X, X, storage=path, space=space).config == {"threads": 512}
    result, _ = resume(add, X, X, space=space, storage=path)
    assert result.config == {"threads": 512}
    assert result.frame.set_index("threads").status[1024].startswith("wrong result")


def test_a_stored_leader_is_checked_on_new_data(path, monkeypatch):
    def clipping(node):
        if isinstance(node, ir.Store):
            limit = ir.const(1e30, node.value.dtype)
            return replace(node, value=ir.Select(node.value < limit, node.value, limit))
        return node

    space = stored_with_a_wrong_winner(path, monkeypatch, clipping, ones(4099))
    assert resume(add, 1e35 * ones(4099), X, space=space, storage=path)[0].config == {"threads": 512}
    assert load(add, X, X, space=space, storage=path).config == {"threads": 512}


def test_a_program_that_prints_like_another_gets_none_of_its_results(path, monkeypatch):
    def scaled(factor):
        return wb.program(lambda A: wb.compute(A.shape, lambda i: A[i] * factor, name="B"))

    monkeypatch.setattr(Graph, "__repr__", lambda graph: "the same text")
    resume(scaled(2), X, space=six, storage=path, trials=2)
    with pytest.raises(wb.Error, match="no result for this program"):
        load(scaled(3), X, storage=path)
    upgrade(monkeypatch)
    loaded = load(scaled(3), X, storage=path)
    assert "checked again" in loaded.checked and (loaded.best(ones(4099)) == 3).all()
    assert len(resume(scaled(3), X, space=six, storage=path, trials=2)[1]) == 2


def test_a_machine_with_neither_gpu_nor_nvrtc_loads_a_clusters_result(path, monkeypatch):
    def missing():
        raise wb.SetupError("compile", "CUDA", "NVRTC is not installed")

    class Remote(tuning.LocalExecutor):
        def __init__(self, client, target):
            self.target, self.concurrency, self.nvrtc = target, 1, "13.0"

        def call(self, function, job, *args):
            return tuning.Outcome(time_ms=1.0) if function is workers.run_trial else {}

    gpu = replace(H100, simulated=False)
    monkeypatch.setattr(cuda, "nvrtc_version", missing)
    monkeypatch.setattr(tuning, "DaskExecutor", Remote)
    resume(add, X, X, space=six, storage=path, target=gpu, executor="a client")
    assert "earlier" not in str(load(add, X, X, storage=path, target=gpu))
    change_cuda(monkeypatch)
    loaded = load(add, X, X, storage=path, target=gpu)
    assert (
        loaded.best.target == gpu and "its CUDA has changed since: each candidate simulated" in loaded.checked
    )


def test_times_from_another_nvrtc_are_kept_and_labelled_and_do_not_compete(path, monkeypatch):
    class Remote(tuning.LocalExecutor):
        def __init__(self, nvrtc, target):
            self.target, self.concurrency, self.nvrtc = target, 1, nvrtc

        def call(self, function, job, *args):
            if function is not workers.run_trial:
                return {}
            return tuning.Outcome(time_ms=float(self.nvrtc) + 1 / args[0].functions[0].block[0].value)

    monkeypatch.setattr(tuning, "DaskExecutor", Remote)
    options = {"space": six, "storage": path, "target": replace(H100, simulated=False)}
    resume(add, X, X, executor="12.0", **options)
    for _ in range(2):
        result, new = resume(add, X, X, executor="13.0", **options)
        earlier = result.frame.time_source.str.contains("by an earlier version")
        assert not new and earlier.sum() == 6 - resuming.FINALISTS
        assert (result.frame.time_ms[earlier] < 13).all() and result.time_ms > 13
        assert (result.leaders(6).time_ms > 13).all() and "not ranked with the rest: 2" in str(result)
    assert "by an earlier version" in [text.get_text() for text in result.plot().legends[0].get_texts()]
    assert len(StoredStudy.all_in(Journal(path))) == 2


def test_studies_and_trials_of_other_tools_are_passed_by(released):
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(released)))
    optuna.create_study(storage=storage).set_user_attr("key", 3)
    study = optuna.load_study(study_name=optuna.get_all_study_names(storage)[0], storage=storage)
    study.add_trial(optuna.trial.create_trial(value=np.float64(1e-9).item()))
    assert load(*request_for("saxpy"), storage=released).time_ms == EXPECTED["saxpy"]["time_ms"]


def of_each(formula):
    return wb.program(lambda A: wb.compute(A.shape, lambda i: formula(A[i]), name="B"))


@pytest.mark.parametrize("today", [lambda a: wb.where(a == 0, 0, a * 0.1), lambda a: a * 0.0999755859375])
def test_results_outlive_an_upgrade_that_changes_the_trace(path, monkeypatch, today):
    resume(of_each(lambda a: wb.exp(-a) / wb.sqrt(a + 1)), X, space=six, storage=path, trials=2)
    first, _ = resume(of_each(lambda a: a * 0.1), X, space=six, storage=path, trials=3)
    with pytest.raises(wb.Error, match="no result for this program"):
        load(of_each(today), X, storage=path)  # within one version, only an edit does that
    upgrade(monkeypatch)
    loaded = load(of_each(today), X, storage=path)
    assert list(loaded.frame.time_ms) == list(first.frame.time_ms) and loaded.config == first.config
    assert all(words in str(loaded) for words in ("earlier version", "checked again", "program has changed"))
    assert (loaded.best(ones(4099)) == of_each(today)(ones(4099))).all()

    _, new = resume(of_each(today), X, space=six, storage=path, trials=3, seed=1)
    assert [trial.config for trial in new] == [t.config for t in sorted(first.trials, key=lambda t: t.cost)]
    assert "program has changed" not in str(load(of_each(today), X, storage=path))


def test_an_upgrade_gives_no_results_to_other_constants_operators_or_shapes(path, monkeypatch):
    resume(of_each(lambda a: a * 0.1), X, space=six, storage=path, trials=1)
    upgrade(monkeypatch)
    edits = [(of_each(formula), X) for formula in (lambda a: a * -3.0, lambda a: a + 0.1)]
    for request in (*edits, (of_each(wb.exp), wb.spec((4098,))), (add, X, X)):
        with pytest.raises(wb.Error, match="no result for this program"):
            load(*request, storage=path)
