import pytest

import workbench as wb


def register_tile(each, unrolls_k=False):
    s = wb.kernels.matmul.schedule(*[wb.spec((4096, 4096))] * 2).split("k", 16, into=("step", "k"))
    for name in "ij":
        s = s.split(name, 128, into=(f"b{name}", name)).split(name, 128 // each, into=(name, f"t{name}"))
    s = s.reorder("bi", "bj", "ti", "tj", "step", "k", "i", "j").unroll("i").unroll("j")
    s = (
        s.bind("bi", "blockIdx.y")
        .bind("bj", "blockIdx.x")
        .bind("ti", "threadIdx.y")
        .bind("tj", "threadIdx.x")
    )
    for name in "AB":
        s = s.stage(name, "shared", at="step").stage(name, "local", at="k")
    s = s.unroll("k") if unrolls_k else s
    return s.stage("C", "local", at="tj").build("sim")


@pytest.mark.parametrize("unrolls_k", [False, True])
def test_a_tile_that_spills_is_predicted_slower_than_one_that_fits(unrolls_k):
    fits, spills = register_tile(8).predict(), register_tile(16, unrolls_k).predict()
    assert fits.spill_bytes == 0 and spills.time_ms > 1.3 * fits.time_ms


@pytest.mark.parametrize("unrolls_k", [False, True])
def test_the_estimate_of_spills_is_near_the_compilers_count(unrolls_k):
    pytest.importorskip("cuda.bindings")
    kernel = register_tile(16, unrolls_k)
    assert 0.5 < kernel.predict().spill_bytes / kernel.compile().spill_bytes < 2
