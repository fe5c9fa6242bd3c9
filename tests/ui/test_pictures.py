"""What the pictures say, against values worked out by hand or by the simulator's trace."""

import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.ui.subjects import Reading, floats
from tuning.benchmarks import four_kernels as four
from workbench.memory_system import IDLE, shared_counts, shared_wavefronts
from workbench.ui.pictures.canvas import TINTS
from workbench.ui.pictures.element_writers import writers_of
from workbench.ui.pictures.warp_requests import first_requests
from workbench.ui.profiled_kernel import ProfiledKernel
from workbench.wording import duration

BIG = floats(4096, 4096)


def texts(picture):
    """Each piece of text in a picture, which must be well-formed XML."""
    return [
        element.text
        for element in ElementTree.fromstring(picture.svg).iter("{http://www.w3.org/2000/svg}text")
    ]


def bound(s, loop, factor, outer="blockIdx.x", inner="threadIdx.x"):
    return s.split(loop, factor, into=("outer", "inner")).bind("outer", outer).bind("inner", inner)


def vector(length, dtype="float32"):
    return four.saxpy.schedule(2.0, *[wb.spec((length,), dtype)] * 2)


def transposed(pad):
    s = four.shared_tile(four.transpose.schedule(BIG))
    return four.transpose.schedule(BIG).apply(s.to_json().replace('"pad": 1', f'"pad": {pad}')).build("sim")


ROW, COLUMN = np.indices((16, 32))
INDEX = np.arange(256)[None]
FUSED = four.transpose.schedule(floats(1000, 999)).fuse("i", "j", into="n")


@pytest.mark.parametrize(
    ("schedule", "blocks", "threads"),
    [
        (four.wide_threads(vector(2**26 + 1)), 0 * INDEX, INDEX // 4),
        (bound(vector(2**24), "i", 2**16, "threadIdx.x", "blockIdx.x"), INDEX, 0 * INDEX),
        (vector(2**20).grid_stride("i", 3, 32), INDEX // 32 % 3, INDEX % 32),
        (four.transpose.schedule(BIG), 0 * ROW, 0 * ROW),
        (bound(FUSED, "n", 64), *np.divmod(1000 * ROW + COLUMN, 64)),
        (four.block_per_row(four.softmax.schedule(BIG)), ROW, COLUMN),
        (four.register_tile(four.matmul.schedule(BIG, BIG)), 0 * ROW, ROW // 4 * 16 + COLUMN // 4),
    ],
    ids=["vectors", "far apart", "grid stride", "serial", "fused", "rows", "register tile"],
)
def test_the_writer_of_each_element_is_found_in_a_large_launch(schedule, blocks, threads):
    kernel = schedule.build("sim")
    writers = writers_of(kernel.predict(), kernel.graph.outputs[0].name)
    np.testing.assert_array_equal(writers.blocks, blocks)
    np.testing.assert_array_equal(writers.threads, threads)


def test_the_picture_of_threads_counts_the_idle_ones():
    picture = wb.show.threads(bound(vector(40), "i", 16))
    assert "3 blocks of 16 threads. Of its 48 threads, 8 write nothing." in picture.caption
    assert {"block 0", "block 1", "block 2"} <= set(texts(picture))
    assert " ".join(str(i % 16) for i in range(40)) in " ".join(texts(picture))


def test_requests_are_those_of_the_trace():
    kernel = four.register_tile(four.matmul.schedule(floats(100, 16), floats(16, 128))).build("sim")
    first = {}
    for event in kernel.trace(block=(1, 1), warp=1, limit=5000).events:
        first.setdefault((event.line, event.buffer, event.kind), event)
    requests = [
        r for scope in ("global", "shared") for r in first_requests(ProfiledKernel(kernel), scope, 3, 1)
    ]
    assert len(requests) >= 7
    for request in requests:
        event = first[request.access.line, request.access.buffer, request.access.kind]
        np.testing.assert_array_equal(request.addresses[event.threads % 32], event.addresses)


@pytest.mark.parametrize(
    ("schedule", "summary"),
    [
        (bound(vector(4096), "i", 64), "4 sectors for 128 bytes, 100% used"),
        (four.wide_threads(vector(4096)), "16 sectors for 512 bytes, 100% used"),
        (bound(vector(4096), "i", 64, "threadIdx.x", "blockIdx.x"), "32 sectors for 128 bytes, 12% used"),
        (bound(vector(5, "float16"), "i", 64), "1 sector for 10 bytes, 31% used"),
    ],
)
def test_sectors(schedule, summary):
    picture = wb.show.sectors(schedule, tensor="X")
    (heading,) = [text for text in texts(picture) if text.startswith("Line")]
    assert heading.endswith(f"load X: {summary}") and heading in repr(picture)


@pytest.mark.parametrize(("pad", "wavefronts"), [(0, 32), (1, 1), (2, 2)])
def test_banks(pad, wavefronts):
    kernel = transposed(pad)
    load = first_requests(ProfiledKernel(kernel), "shared")[-1]
    assert [waits for waits, _ in shared_wavefronts(load.addresses, load.width)] == [False] + [True] * (
        wavefronts - 1
    )
    assert any(
        f"load A_shared: {wavefronts} wavefront" in text for text in texts(wb.show.banks(kernel, tensor="A"))
    )
    note = f"{wavefronts}-way conflict" if wavefronts > 1 else "no bank conflict"
    assert (
        f"A_shared[{32 + pad} * tx" in (line := repr(wb.show.cuda(kernel)).split("T[")[-1]) and note in line
    )


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16])
def test_the_wavefronts_drawn_are_those_counted_and_serve_each_lane_once(width):
    rng = np.random.default_rng(width)
    for repeats in [1, 2, 4] * 20:
        addresses = rng.integers(0, rng.choice([4, 64, 1024]), 32 // repeats).repeat(repeats) * width
        addresses[rng.random(32) < 0.2] = IDLE
        for may_pair in (False, True):
            wavefronts = shared_wavefronts(addresses, width, may_pair)
            assert len(wavefronts) == shared_counts(addresses, width, may_pair)["wavefronts"]
            served = [lane for _, banks in wavefronts for lanes in banks.values() for lane in lanes]
            assert sorted(served) == np.flatnonzero(addresses != IDLE).tolist()


def test_an_object_shows_as_html_however_it_was_imported():
    script = """
import sys
from workbench.api.program import Program
assert not any(name.startswith("workbench.ui") for name in sys.modules)
print(Program(lambda X: X)._repr_html_())
"""
    html = subprocess.check_output([sys.executable, "-c", script], cwd=wb.__path__[0] + "/..", text=True)
    assert "<b>Program</b>" in html


def test_occupancy_names_its_limit():
    picture = wb.show.occupancy(bound(vector(2**20), "i", 32))
    assert "32 blocks at once, in 32 of its 64 warp slots: 50%" in picture.caption
    assert "32 of 32: the limit" in texts(picture)


def test_speeds_are_called_predictions():
    plain = four.matmul.schedule(BIG, BIG)
    kernels = {"plain": plain.build("sim:t4"), "tiled": four.register_tile(plain).build("sim:t4")}
    for shown in (wb.show.roofline(kernels), wb.show.times(kernels), wb.show.compare(kernels)):
        assert "predicted for the T4" in repr(shown)
    assert {"plain", "tiled", "under 1% of its roof", "memory: 320 GB/s"} <= set(
        texts(wb.show.roofline(kernels))
    )
    assert "the only roof is the memory's 3.35 TB/s" in repr(wb.show.roofline(transposed(1)))


def test_symbolic_sizes_come_from_the_arguments():
    kernel = bound(vector(sympy.Symbol("n")), "i", 16).build("sim")
    assert "Of its 32 threads, 12 write nothing" in repr(wb.show.threads(kernel, 2.0, floats(20), floats(20)))
    with pytest.raises(wb.Error, match="symbolic size n"):
        wb.show.threads(kernel)


def test_a_diff_has_the_passs_reasons_and_only_the_lines_near_a_change():
    kernel = transposed(1)
    page = wb.show.diff(kernel, "insert_barriers")
    assert [line.split() for line in repr(page).splitlines() if line.startswith("+")] == [["+", "barrier()"]]
    assert kernel.passes["insert_barriers"].notes[0] in Reading(page._repr_html_()).text
    assert "# grid" not in repr(page)
    assert "A_shared[1024]" in repr(wb.show.diff(kernel, transposed(0)))
    assert repr(wb.show.diff(kernel, kernel)) == "Their CUDA is the same."


def test_the_ptx_gives_the_width_of_each_access():
    pytest.importorskip("cuda.bindings")
    text = Reading(wb.show.ptx(four.wide_threads(vector(4096)))._repr_html_()).text
    assert text.count("global load, 16 bytes") == 2 and text.count("global store, 16 bytes") == 1
    assert "load X: 16 sectors, 100% used" in text and "store Z: 16 sectors, 100% used" in text
    assert ".loc" not in text and "kernel.cu" not in text


def test_the_ptx_has_the_counters_of_each_line_of_cuda_once():
    pytest.importorskip("cuda.bindings")
    kernel = transposed(0)
    text = Reading(wb.show.ptx(kernel)._repr_html_()).text
    [load] = [
        access for access in kernel.predict().accesses if (access.scope, access.kind) == ("shared", "load")
    ]
    assert f"line {load.line}: shared load, 4 bytes" in text and text.count("32-way conflict") == 1


@pytest.mark.parametrize(
    ("show", "words"),
    [
        (lambda k: wb.show.threads(four.saxpy), "it is not a kernel"),
        (lambda k: wb.show.threads(k, tensor="X"), "use one of 'Z'"),
        (lambda k: wb.show.threads(k, by="warps"), "did you mean 'warp'"),
        (lambda k: wb.show.sectors(k, tensor="Q"), "use one of 'X'"),
        (lambda k: wb.show.sectors(k, warp=8), "from 0 up to 7"),
        (lambda k: wb.show.diff(k, "vectorise"), "did you mean 'vectorize'"),
        (lambda k: wb.show.times({}), "no kernel"),
    ],
)
def test_a_bad_request_says_what_to_do(show, words):
    with pytest.raises(wb.Error, match=words):
        show(four.wide_threads(vector(4096)))


def test_values_show_their_content_as_html():
    kernel = four.wide_threads(vector(99)).build("sim")
    profile = kernel.predict()
    for value, expected in (
        (four.saxpy, ["def saxpy(a, X, Y):"]),
        (kernel.schedule, [str(kernel.schedule)]),
        (kernel, [kernel.source.strip(), "a simulated H100"]),
        (kernel.passes, kernel.passes.names),
        (kernel.passes["vectorize"], kernel.passes["vectorize"].notes),
        (profile, ["predicted for the H100", profile.verdict, "store Z"]),
        (kernel.check(), ["No faults", "matches the reference"]),
    ):
        text = Reading(value._repr_html_()).text
        assert all(part in text for part in expected)


def test_a_profile_shows_its_limit_its_terms_in_words_and_the_steps_of_its_advice():
    profile = vector(2**20).build("sim").predict()
    text = Reading(profile._repr_html_()).text
    assert f"{duration(profile.limit_ms)} predicted, for the work" in text
    assert f"{duration(profile.terms['l1'])} for the L1 cache" in text and "l1" not in text
    assert "Add" in (steps := profile.advise().steps) and f"<pre>{steps}</pre>" in profile._repr_html_()


def test_black_text_reads_on_every_tint():
    """By the contrast ratio of WCAG 2, whose strictest level asks for 7."""
    channels = np.array([list(bytes.fromhex(tint[1:])) for tint in TINTS]) / 255
    luminance = ((channels + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722]
    assert ((luminance + 0.05) / 0.05 >= 7).all()


def test_pictures_and_values_load_no_heavy_library():
    script = """
import sys, workbench as wb
from tuning.benchmarks.four_kernels import transpose
kernel = transpose.kernel(wb.spec((64, 64), "float32"), target="sim")
kernel._repr_html_(), wb.show.threads(kernel).svg, wb.show.roofline(kernel).svg
print(sorted({"ipywidgets", "matplotlib", "pandas", "optuna"} & set(sys.modules)))
"""
    root = wb.__path__[0] + "/.."
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root, text=True).strip() == "[]"
