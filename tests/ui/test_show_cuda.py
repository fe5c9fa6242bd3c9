"""`wb.show` and notebook display, for CUDA and PTX that was written or edited by hand."""

import numpy as np
import pytest

import workbench as wb
from tests.ui.subjects import SAXPY, TRANSPOSE, TRANSPOSE_ARGS, Reading, marked_lines, tiles
from workbench.ui.pictures.element_writers import UNKNOWN, writers_of

pytest.importorskip("cuda.bindings.nvrtc")


def transpose(source=TRANSPOSE, pad=0):
    return tiles(wb.from_cuda(source), lambda name, _: {"tile": 32, "pad": pad}[name])


def as_ptx(kernel):
    return wb.from_ptx(kernel.entry.ptx).build(kernel.grid, kernel.block)


def edited():
    generated = SAXPY[0].kernel(*SAXPY[1:], target="sim")
    return generated.with_source("// edited\n" + generated.source)


def test_counters_stand_beside_the_users_own_lines():
    plain, padded = (repr(wb.show.cuda(transpose(pad=pad), *TRANSPOSE_ARGS)).split("\n") for pad in (0, 1))
    assert all(shown.startswith(line) for shown, line in zip(plain, TRANSPOSE.split("\n"), strict=True))
    assert "load A: 4 sectors, 100% used (128 requests)" in plain[3]
    assert "load tile: 32-way conflict" in plain[5] and "load tile: no bank conflict" in padded[5]
    assert [number for number, line in enumerate(plain, 1) if "//" in line] == [4, 6]


def test_show_itself_gives_the_source_and_the_profile():
    text = Reading(wb.show(transpose(), *TRANSPOSE_ARGS)._repr_html_()).text
    assert "32-way conflict" in text and "3,968 bank conflicts" in text


def test_a_profiles_table_has_no_empty_column():
    kernel = wb.from_cuda("__global__ void count(int* n) { atomicAdd(n, 1); }").build(1, 32)
    html = kernel.predict(wb.spec(1, "int32"))._repr_html_()
    assert "<th>serialized</th>" in html and "<th>wavefronts</th>" not in html


def test_the_ptx_names_the_line_of_cuda_and_has_its_counters():
    text = Reading(wb.show.ptx(transpose(), *TRANSPOSE_ARGS)._repr_html_()).text
    after_load = text.partition("ld.shared")[2].partition("st.global")[0]
    assert "CUDA line 6: shared load, 4 bytes" in after_load and "32-way conflict" in after_load


def test_ptx_has_counters_on_its_own_lines():
    kernel = as_ptx(transpose())
    (line,) = [line for line in repr(wb.show.ptx(kernel, *TRANSPOSE_ARGS)).split("\n") if "32-way" in line]
    assert "ld.shared" in line


@pytest.mark.parametrize("kind", ["cuda", "ptx", "edited"])
def test_every_view_draws_or_says_why_not(kind):
    kernel = {"cuda": transpose, "ptx": lambda: as_ptx(transpose()), "edited": edited}[kind]()
    args = SAXPY[1:] if kind == "edited" else TRANSPOSE_ARGS
    for name in sorted(set(wb.show.__all__) - {"diff"}):
        assert Reading(getattr(wb.show, name)(kernel, *args).html).text, name
    assert kernel.source.strip().split("\n")[-1].strip() in Reading(kernel._repr_html_()).text
    with pytest.raises(wb.ArgumentError, match="no pass ran"):
        wb.show.diff(kernel, "vectorize")


def test_the_pictures_show_what_one_warp_does():
    banks, sectors = (repr(view(transpose(), *TRANSPOSE_ARGS)) for view in (wb.show.banks, wb.show.sectors))
    assert "Line 6, load tile: 32 wavefronts, 31 conflicts" in banks
    assert "Line 4, load A: 4 sectors for 128 bytes" in sectors
    assert "A __shared__ array adds some" in repr(wb.show.banks(edited(), *SAXPY[1:]))


def test_the_threads_picture_has_each_elements_writer():
    writers = writers_of(transpose().predict(*TRANSPOSE_ARGS), "T")
    assert (writers.threads == np.arange(16 * 32).reshape(16, 32)).all() and not writers.blocks.any()

    source = "__global__ void odd(float* y) { y[blockIdx.x * 8 + 2 * threadIdx.x + 1] = 1; }"
    writers = writers_of(wb.from_cuda(source).build(2, 4).predict(wb.spec(16)), "y")
    assert (
        writers.threads[0, 1::2].tolist() == [0, 1, 2, 3] * 2 and (writers.threads[0, ::2] == UNKNOWN).all()
    )
    assert writers.blocks[0, 1::2].tolist() == [0] * 4 + [1] * 4


def test_a_header_shows_its_lines_that_have_counters(tmp_path):
    (tmp_path / "put.h").write_text("\n\n__global__ void put(float* y) {\n    y[threadIdx.x * 8] = 1;\n}\n")
    (main := tmp_path / "main.cu").write_text('#include "put.h"\n')
    own, header = repr(wb.show.cuda(wb.from_cuda(main, "put").build(1, 32), wb.spec(256))).split(
        "// In put.h:"
    )
    assert "store y" not in own and "y[threadIdx.x * 8] = 1;  // store y: 32 sectors" in header


def test_a_race_marks_both_of_its_lines():
    with pytest.raises(wb.sim.Fault) as caught:
        transpose(TRANSPOSE.replace("__syncthreads();", "")).check(*TRANSPOSE_ARGS)
    assert marked_lines(caught.value._repr_html_()) == [4, 6]


def test_a_compiler_error_marks_its_line_and_the_users_text_stays_text():
    with pytest.raises(wb.KernelError) as caught:
        transpose(TRANSPOSE.replace("__syncthreads();", "sync(); /* <script>\n</pre><img src=x> */"))
    page = Reading(html := caught.value._repr_html_())
    assert marked_lines(html) == [5]
    assert "</pre><img src=x> */" in page.text and not {"script", "img"} & page.tags


def test_code_shows_before_it_is_built_but_has_no_views():
    code = wb.from_cuda(TRANSPOSE)
    assert "__syncthreads();" in Reading(code._repr_html_()).text
    with pytest.raises(wb.ArgumentError, match=r"code\.build\(grid, block\)"):
        wb.show.cuda(code)
