"""What all tests share: a private cache, seeded property tests, and real or fake GPUs."""

import gc
import os
import tempfile
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

# Choose another with `pytest --hypothesis-profile=long`.
_PATIENT = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", max_examples=25, derandomize=True, **_PATIENT)
settings.register_profile("long", max_examples=2_000, derandomize=False, print_blob=True, **_PATIENT)
settings.load_profile("quick")


def pytest_configure(config):
    """Tests, and the processes that they start, leave the user's cache alone."""
    if not hasattr(config, "workerinput"):  # xdist's workers inherit the folder, and so compile a text once
        folder = tempfile.TemporaryDirectory(prefix="workbench-cache-")
        os.environ["WORKBENCH_CACHE"] = folder.name
        config.add_cleanup(folder.cleanup)
    gc.set_threshold(1_000_000)  # Python's own threshold would cost an eighth of the run


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """The garbage collector need not scan again what imports and earlier files have left in caches."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    needing = [item for item in items if item.get_closest_marker("gpu")]
    if needing and (reason := _why_no_gpu()):
        for item in needing:
            item.add_marker(pytest.mark.skip(reason=reason))


def _why_no_gpu():
    from workbench.runtime.devices import find_gpu

    if find_gpu() is None:
        return "needs an NVIDIA GPU, and none was found"
    return "" if find_spec("cupy") else "needs CuPy, which is not installed"


@pytest.fixture
def short_survey(monkeypatch):
    """A search ranks a few configurations instead of dozens. It is for tests that need no good one."""
    monkeypatch.setattr("workbench.search.strategy.model_search.RANDOM_START", 3)
    monkeypatch.setattr("workbench.search.strategy.sampler.MAX_SURVEY", 5)


@pytest.fixture
def fake_gpu(monkeypatch):
    """CuPy and the driver, mocked. It gives the log of what happened: see tests/support/fake_cupy.py."""
    from tests.support import fake_cupy

    with fake_cupy.installed(monkeypatch) as card:
        yield card


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def cupy(request):
    """The fake CuPy, and then the real one where there is a GPU."""
    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
    return __import__("cupy")


@pytest.fixture(scope="session")
def fake_worker_folder(tmp_path_factory):
    from workbench.search.measure import workers

    folder = tmp_path_factory.mktemp("fake")
    (folder / "sitecustomize.py").write_text("import tests.support.tuning_gpu as t\nt.install_fake_gpu()\n")
    worker = workers.Worker()
    yield folder, worker
    worker.stop()


@pytest.fixture
def gpu(request, cupy, monkeypatch, fake_worker_folder):
    """As `cupy`, and the tuner's worker process has the same."""
    if request.node.callspec.params["cupy"] == "fake":
        folder, worker = fake_worker_folder
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr("workbench.search.measure.workers.worker_for", lambda job: worker)
    return cupy


@pytest.fixture(params=["sim", "fake", pytest.param("real", marks=pytest.mark.gpu)])
def backend(request):
    """A `.target`, with `.array` to put NumPy values there and `.numpy` to fetch them."""
    import types

    import numpy as np

    if request.param == "sim":
        return types.SimpleNamespace(target="sim", array=np.array, numpy=np.asarray, kind=np.ndarray)
    if request.param == "fake":
        request.getfixturevalue("fake_gpu")
    module = __import__("cupy")
    return types.SimpleNamespace(
        target="cuda", array=module.asarray, numpy=module.asnumpy, kind=module.ndarray
    )
