from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

import workbench as wb
from tests.support import tuning as fixtures
from tests.support.tuning import Troubled, add, ones, runs_in, tile
from workbench.search.measure.cluster import ClusterGpu, DaskExecutor, assign_gpus
from workbench.search.measure.workers import Worker
from workbench.targets import A100, H100


def test_a_cluster_shares_the_trials_and_runs_a_lost_workers_trial_again(tmp_path):
    distributed = pytest.importorskip("distributed")
    x, log = ones(4099), tmp_path / "runs"

    def space(s, knob):
        threads = knob("threads", range(33, 41))
        return Troubled(tile(s, threads), fixtures.kill_the_dask_worker_once if threads == 36 else None, log)

    private = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": str(tmp_path)}
    private |= {
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        "silence_logs": 60,
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **private) as cluster,
        distributed.Client(cluster) as client,
    ):
        result = wb.tune(add, x, x, space=space, trials=8, executor=client, target="sim")
        client.wait_for_workers(2)  # Dask cannot close a cluster cleanly while it restarts a worker

    assert list(result.frame.status) == ["ok"] * 8
    assert set(runs_in(log)) == set(range(33, 41)) and runs_in(log).count(36) == 2
    assert len(fixtures.processes_in(log)) >= 2
    assert (result.best(x, x) == 2).all()


def test_each_worker_gets_a_gpu_of_its_own_and_other_models_are_left_out():
    h100, a100 = replace(H100, simulated=False), replace(A100, simulated=False)
    pair = [ClusterGpu("one 0", 0, h100), ClusterGpu("one 1", 1, h100)]
    seen = {"a": pair, "b": pair, "c": pair, "d": [ClusterGpu("two 0", 0, a100)], "e": []}
    assigned = assign_gpus(seen, h100, {})
    assert assigned == {"a": pair[0], "b": pair[1]}
    del seen["a"]
    assert assign_gpus(seen, h100, assigned) == {"b": pair[1], "c": pair[0]}


def test_a_silent_cluster_is_reported_with_the_real_wait_and_its_trials_are_run_again(monkeypatch, tmp_path):
    pytest.importorskip("distributed")
    monkeypatch.setattr("workbench.search.measure.cluster.SHORTEST_SETUP_S", 0)
    silent = DaskExecutor.__new__(DaskExecutor)
    silent.client = SimpleNamespace(nthreads=lambda: {"worker": 1})

    def wait_in_vain(worker, job, *args):
        silent._wait("worker", replace(job, timeout_s=0.01), Future())

    def statuses():
        x, storage = ones(64), tmp_path / "tuning.jsonl"
        result = wb.tune(add, x, x, space=lambda s, knob: tile(s, 32), target="sim", storage=storage)
        return list(result.frame.status)

    with monkeypatch.context() as patch, pytest.raises(wb.Error, match=r"gave no answer for 0\.08 s"):
        patch.setattr(Worker, "ask", wait_in_vain)
        statuses()
    assert statuses() == ["ok"]
