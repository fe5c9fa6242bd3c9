"""Every view describes the same kernel, and says how far its figures can be trusted."""

import re
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.ui.subjects import SAXPY, Reading, floats, html_of, text_of, tiled
from tuning.benchmarks import four_kernels as four
from workbench.cost_model import BOTTLENECKS
from workbench.targets import A100
from workbench.ui.hover_texts import HOVER_TEXTS

SIZE = 1_000_003
SHIFTED = (2.0, floats(SIZE), wb.spec(SIZE, "float32", offset=3))


def test_a_host_array_off_a_boundary_is_taken_to_be_aligned(explore):
    x, y = np.zeros((2, SIZE), np.float32)
    w = explore(four.saxpy, 2.0, x, y, space=tiled, config={"lanes": 4})
    assert re.search(r"float4.*&Y", w.kernel.source) and w.profile.source.text == w.kernel.source
    assert "load Y: 16 sectors, 100% used" in text_of(w) and "boundary" not in text_of(w)


def test_every_view_has_the_misaligned_variant_and_names_the_array(explore):
    w = explore(four.saxpy, *SHIFTED, space=tiled, config={"lanes": 4})
    aligned = w.schedule.build("sim")
    assert w.kernel.source == aligned.variant_for(*SHIFTED).source != aligned.source
    assert all(line in text_of(w) for line in w.kernel.source.splitlines())
    assert repr(wb.show.diff(aligned, "vectorize", *SHIFTED)) == repr(wb.show.diff(w.kernel, "vectorize"))
    assert repr(wb.show.diff(aligned, "vectorize")) != repr(wb.show.diff(w.kernel, "vectorize"))
    for show in (wb.show.cuda, wb.show.sectors):
        assert "Y starts off a 16-byte boundary" in repr(show(aligned, *SHIFTED))
        assert "Y starts off a 16-byte boundary" in repr(show(w.kernel))
    assert "misaligned arrays" in repr(wb.show.compare({"aligned": aligned, "shifted": w.kernel}))


def test_large_symbolic_sizes_show_the_wide_indices():
    n = floats(sympy.Symbol("n"))
    kernel, huge = four.wide_threads(four.saxpy.schedule(2.0, n, n)).build("sim"), floats(2**33)
    assert "long long" in repr(wb.show.cuda(kernel, 2.0, huge, huge))
    assert repr(wb.show.diff(kernel, kernel.variant_for(2.0, huge, huge), 2.0, huge, huge)).endswith("same.")


def test_compare_says_what_is_pinned_in_plain_words(explore):
    w = explore(four.saxpy, 2.0, floats(2**24), floats(2**24), space=tiled, view="compare")
    w.pin()
    w.controls["lanes"].value = 4
    text = Reading(w.viewer.pane.value).text
    assert "Pinned: row 0 of History: lanes=1, threads=64." in text and "but with lanes=4." in text
    assert BOTTLENECKS[w.profile.bottleneck] in text


@pytest.mark.parametrize(("size", "is_sampled"), [(64, False), (4096, True)])
def test_counts_from_a_sample_are_marked(explore, size, is_sampled):
    plain = four.transpose.schedule(floats(size, size))
    w = explore(four.transpose, floats(size, size), start=four.shared_tile(plain), view="cuda")
    assert ("≈100% of moved" in text_of(w)) == ("estimated from a sample by" in text_of(w)) == is_sampled
    assert (f"≈{w.profile.sectors:,}" in repr(wb.show.compare(w.kernel))) == is_sampled


@pytest.mark.parametrize("size", [35, 4099, SIZE])
def test_a_tail_gets_no_warning(size):
    html = wb.show.cuda(four.wide_threads(four.saxpy.schedule(2.0, floats(size), floats(size)))).html
    assert "load X: only 3 requests" in html and "⚠" not in html


def test_the_same_waste_gets_a_warning_where_it_is_the_whole_kernel():
    one_thread_a_block = four.saxpy.schedule(*SAXPY[1:]).bind("i", "blockIdx.x")
    assert "⚠ load X: 1 sector, 12% used" in wb.show.cuda(one_thread_a_block).html


@pytest.mark.parametrize(("size", "is_short"), [(SIZE, True), (2**28, False)])
def test_the_roofline_says_why_a_short_kernel_is_far_below_its_roof(size, is_short):
    kernel = four.saxpy.kernel(2.0, floats(size), floats(size), target="sim")
    assert "Little is left" in kernel.predict().advice
    assert ("Roofs leave out launch overhead" in repr(wb.show.roofline(kernel))) == is_short


def test_each_figure_explains_itself(explore):
    w = explore(four.softmax, floats(64, 300), view="compare")
    w.pin()
    html = html_of(w)
    tiles = ElementTree.fromstring(re.search(r'<div class="wb-figures">.*?</div></div>', html, re.S)[0])
    _, *rows = ElementTree.fromstring(re.search(r"<table>.*</table>", html, re.S)[0])
    assert len(tiles) >= 7 and len(rows) >= 10
    assert all(figure.get("title").startswith(tuple(HOVER_TEXTS.values())) for figure in (*tiles, *rows))


@wb.program
def scaled(X, a, *, act, shift=0):
    return wb.compute(X.shape, lambda i: act(a * X[i]) + shift, name="Y")


def unchanged(function):
    return function


def with_options(s, knob):
    return tiled(s, knob).build("sim", passes=(wb.PIPELINE[0], unchanged, *wb.PIPELINE[1:]), index_bits=64)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (SAXPY, {}),
        (SAXPY, {"space": with_options, "target": "sim:t4"}),
        ((four.saxpy, *SHIFTED), {"space": tiled, "config": {"lanes": 4}}),
        ((four.matmul, *[wb.spec((256, 256), "float16")] * 2), {"space": "auto"}),
        ((scaled, floats(99), np.float64("inf")), {"space": "auto", "act": wb.tanh, "shift": 2}),
        ((scaled, floats(99)), {"a": 3, "act": abs}),
    ],
)
def test_the_python_tab_builds_the_same_kernel_as_pasted(explore, problem, options):
    w, pasted = explore(*problem, view="python", **options), {}
    exec(Reading(w.viewer.pane.value.partition("</div>")[0]).text, pasted)
    kernel = pasted["kernel"]
    assert (kernel.source, kernel.target) == (w.kernel.source, w.kernel.target)
    assert kernel.passes.names == w.kernel.passes.names


def test_the_python_tab_keeps_a_target_that_the_user_made(explore):
    half = replace(A100, name="half an A100", multiprocessors=54)
    w, pasted = explore(*SAXPY, space=tiled, view="python", target=half), {}
    exec(Reading(w.viewer.pane.value.partition("</div>")[0]).text, pasted)
    assert pasted["kernel"].target == half


def test_the_python_tab_uses_the_notebooks_own_names(explore, monkeypatch):
    mine = wb.program(lambda X: wb.compute(X.shape, lambda i: -X[i], name="Y"))
    monkeypatch.setattr(sys.modules["__main__"], "negate", mine, raising=False)
    assert "negate.schedule(*args)" in text_of(explore(mine, floats(8), view="python"))
