"""The widget on kernels that have no program and no schedule."""

import pytest

import workbench as wb
from tests.support.handwritten import axpy, double, floats, numpy_axpy

x = floats()


def space(code, knob):
    threads = knob("threads", [8, 64, 96])
    return None if threads == 96 else code.build(threads=threads)


@pytest.fixture
def w():
    explorer = wb.explore(axpy, 2.0, x, floats(1), space=space, against=numpy_axpy, target="sim")
    yield explorer
    explorer.close()


def test_the_kernel_follows_the_knobs(w):
    w.controls["threads"].value = 64
    assert w.profile.launches[0].block == (64, 1, 1) and (w.schedule, w.python, w.editor) == (None, "", None)
    w.controls["threads"].value = 96
    assert w.stale and "rules it out" in str(w.error)


def test_every_view_draws_but_those_of_schedules(w):
    w.pin()
    views = [name for _, name in w.viewer.tabs.options]
    assert "cuda" in views and not {"loops", "python"}.intersection(views)
    for w.view in set(views) - {"ptx"}:  # which needs NVRTC
        assert w.viewer.pane.value and "cannot" not in w.viewer.pane.value, w.view
    with pytest.raises(wb.ArgumentError, match="no such view"):
        w.view = "loops"


def test_tune_moves_the_knobs_to_the_fastest(w):
    w.tune(wait=True)
    assert [trial.status for trial in w.result.trials] == ["ok", "ok"]
    assert w.config == w.result.config and "the default kernel" in w.tuner.status.value


def test_with_no_space_it_shows_the_one_kernel():
    explorer = wb.explore(double, x, target="sim")
    assert explorer.kernel.source == double.build("sim").source and not explorer.controls
    assert repr(explorer) == "<Run this cell to explore double: no controls>"
    explorer.close()
