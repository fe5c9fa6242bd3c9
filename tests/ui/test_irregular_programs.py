"""The views and the editor on scans, scatters, ragged loops, iterations and rankings."""

import numpy as np
import pytest

import workbench as wb
from tests.support import attention_programs
from tests.support.irregular_programs import CASES, histogram, softmax
from tests.ui.subjects import floats, html_of, press, take, text_of
from workbench.ui.widget.viewer import VIEWS

BYTES = np.repeat(np.arange(64, dtype=np.uint8), 16)


def program_and_arguments(name):
    function, args, _ = CASES[name]
    return wb.program(function), *args


def offered(w):
    step = w.editor.fields["step"]
    assert len(step.tooltips) == len(step.options)
    return {value for _, value in step.options} & {"online", "factor", "balance", "tournament", "scatter"}


@pytest.mark.parametrize(
    "name", ["cumsum of a vector", "histogram", "scatter set", "CSR", "Collatz", "top 5"]
)
def test_every_tab_draws(explore, name):
    w = explore(*program_and_arguments(name), space="auto")
    w.pin()
    for w.view in VIEWS:
        assert 'class="wb-problem' not in html_of(w.viewer.pane), w.view


def test_every_tab_draws_fused_attention(explore):
    w = explore(wb.program(attention_programs.causal), *[wb.spec((128, 32), "float16")] * 3, space="auto")
    assert len(w.profile.launches) == 1
    for w.view in VIEWS:
        assert 'class="wb-problem' not in html_of(w.viewer.pane), w.view


def test_the_editor_puts_a_product_on_tensor_cores(explore):
    a = wb.spec((16, 16), "float16")
    w = explore(wb.program(lambda A, B: A @ B), a, a)
    take(w, "tensorize", "j")
    assert "third loop" in w.error.reason
    take(w, "split", "i", factor=16, outer="block", inner="i")
    take(w, "tensorize", "i")
    for tensor in "AB":
        take(w, "stage", "block", tensor=tensor, scope="shared")
    assert not w.stale and "mma" in w.kernel.source
    w.kernel.check()


def test_the_editor_makes_private_copies(explore):
    w = explore(wb.program(histogram), BYTES)
    assert offered(w) == {"scatter"}
    take(w, "split", "result.k", factor=256, outer="block", inner="thread")
    take(w, "bind", "result.block", axis="blockIdx.x")
    take(w, "bind", "result.thread", axis="threadIdx.x")
    assert "16 threads on an atomic's address" in text_of(w)
    take(w, "scatter", way="store")
    assert "plain stores would race" in w.error.reason and w.editor.fields["copies"].layout.display == "none"
    w.editor.fields["way"].value = "shared"
    take(w, "scatter", "result.block", copies=4)
    assert w.profile.atomics["shared"].contention == 4
    np.testing.assert_array_equal(w.kernel(BYTES), np.bincount(BYTES, minlength=256))


@pytest.mark.parametrize(
    ("name", "step", "fields"), [("CSR", "balance", {"size": 16}), ("top 5", "tournament", {"fan": 2})]
)
def test_the_editor_takes_the_steps_that_add_tensors(explore, name, step, fields):
    program, *args = program_and_arguments(name)
    w = explore(program, *args)
    assert offered(w) == {step}
    before = len(w.schedule.state.nests)
    take(w, step, **fields)
    assert not w.error and len(w.schedule.state.nests) > before
    w.kernel.check(*args)
    press(w, "Undo")
    assert offered(w) == {step}


def test_the_editor_takes_a_softmax_in_one_pass_and_in_runs(explore):
    w = explore(wb.program(softmax), floats(2, 64))
    take(w, "inline", producer="E")
    assert offered(w) == {"online", "factor"}
    take(w, "online")
    take(w, "factor", subject="E_sum", size=16)
    assert [step.name for step in w.schedule.steps] == ["inline", "online", "factor"]
    w.kernel.check()


def test_the_pictures_of_a_scatter_show_updates_and_turns():
    s = wb.program(histogram).schedule(BYTES).split("k", 256, into=("block", "thread"))
    s = s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")
    threads = repr(wb.show.threads(s, BYTES))
    assert "Which thread updates" in threads and "one is shown" in threads and "write nothing" not in threads
    assert "16 turns" in repr(wb.show.sectors(s, BYTES))
    private = s.scatter("result", "shared", at="block")
    assert "16 turns" in repr(wb.show.banks(private, BYTES))
    assert "Grey" not in repr(wb.show.threads(private, BYTES))
    rows = repr(wb.show.compare({"global": s, "private": private}, BYTES)).splitlines()
    assert "atomics on shared memory 0 32" in [" ".join(row.split()) for row in rows]


def test_the_headline_says_when_rounding_can_differ(explore):
    assert "can differ from run to run" in text_of(
        explore(*program_and_arguments("scatter add"), space="auto")
    )
