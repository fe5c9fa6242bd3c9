from dataclasses import replace

import pytest

import workbench as wb
from tests.support import tuning as fixtures
from tests.support.tuning import Troubled, add, ones, runs_in, tile
from workbench.search.cluster import Card, assign_cards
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
    pair = [Card("one 0", 0, h100), Card("one 1", 1, h100)]
    seen = {"a": pair, "b": pair, "c": pair, "d": [Card("two 0", 0, a100)], "e": []}
    assigned = assign_cards(seen, h100, {})
    assert assigned == {"a": pair[0], "b": pair[1]}
    del seen["a"]
    assert assign_cards(seen, h100, assigned) == {"b": pair[1], "c": pair[0]}
