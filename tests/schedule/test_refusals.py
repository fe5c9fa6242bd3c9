"""An illegal schedule gets a short error that names the culprit, the reason and the fix."""

import pytest
import sympy

import workbench as wb
from tests.support.programs import add_one, in_tiles, matmul, on_threads, row_sums, softmax, whole_numbers

N = sympy.Symbol("n")
SQUARE, WIDE = wb.spec((64, 64), "float32"), wb.spec((64, N), "float32")


def refusal(steps, schedule, target="sim"):
    with pytest.raises(wb.ScheduleError) as raised:
        steps(schedule).build(target)
    assert raised.value.fix and len(str(raised.value).splitlines()) == 2
    return str(raised.value)


OF_MATMUL = {
    "did you mean 'i_outer'": lambda s: s.split("i", 4).unroll("i_outr"),
    "there is no such loop": lambda s: s.unroll(None),
    "the factor is 0": lambda s: s.split("i", 0),
    "the factor is 2.5": lambda s: s.split("i", 2.5),
    "the factor is True": lambda s: s.split("i", True),
    "give 2 loop name": lambda s: s.split("i", 2, into="ab"),
    "two loops 'j'": lambda s: s.split("i", 2, into=("i", "j")),
    "its parameters are loop, factor, into": lambda s: s.split("i", 2, names=("a", "b")),
    "directly inside": lambda s: s.fuse("j", "i"),
    "both a reduction's terms and the results": lambda s: s.fuse("j", "k"),
    "name each loop once": lambda s: s.reorder("i", "i"),
    "did you mean 'threadIdx.x'": lambda s: s.bind("i", "threadidx.x"),
    "'i' is already bound to blockIdx.x": lambda s: s.bind("i", "blockIdx.x").bind("j", "blockIdx.x"),
    "it is already bound to blockIdx.x": lambda s: s.bind("i", "blockIdx.x").split("i", 2),
    "it is already unrolled": lambda s: s.unroll("i").vectorize("i"),
    "'j' (64) x 'i' (64): a block would have 4096 threads": lambda s: s.bind("i", "threadIdx.y").bind(
        "j", "threadIdx.x"
    ),
    "block z would be 128": lambda s: s.split("i", 128).bind("i_inner", "threadIdx.z"),
    "the factor is -1": lambda s: s.grid_stride("i", -1, 32),
    "the count is 0": lambda s: s.min_blocks(0),
    "there is no such tensor": lambda s: s.stage("a", "shared", at="i"),
    "did you mean 'shared'": lambda s: s.stage("A", "share", at="i"),
    "pad is -1": lambda s: s.stage("A", "shared", at="i", pad=-1),
    "list each of the dimensions [0, 1] once": lambda s: s.stage("A", "shared", at="i", layout=(0, 0)),
    "layout is ('0', '1')": lambda s: s.stage("A", "shared", at="i", layout=("0", "1")),
    "layout is (1.0, 0.0)": lambda s: s.stage("A", "shared", at="i", layout=(1.0, 0.0)),
    "powers of two": lambda s: s.stage("A", "shared", at="i", width=3),
    "registers have no padding": lambda s: s.stage("A", "local", at="i", pad=1),
    "up to 8 buffers": lambda s: s.stage("A", "shared", at="i", buffers=9),
    "already staged": lambda s: s.stage("A", "shared", at="i").stage("A", "shared", at="j"),
    "a loop that is not bound": lambda s: s.bind("i", "blockIdx.x").stage("A", "shared", at="i", buffers=2),
    "still being accumulated": lambda s: s.stage("C", "shared", at="k"),
    "no block finishes any of it": lambda s: s.bind("k", "blockIdx.x").stage("C", "shared", at="i"),
    "no other tensor is left": lambda s: s.inline("C"),
    "the program computes no such tensor": lambda s: s.inline("A"),
    "that loop is inside it": lambda s: s.compute_at("C", "i"),
}


@pytest.mark.parametrize("message", OF_MATMUL)
def test_a_refusal_says_why(message):
    assert message in refusal(OF_MATMUL[message], matmul.schedule(SQUARE, SQUARE))


OF_SOFTMAX = {
    "'S' reads it outside that loop": lambda s: s.compute_at("M", "i"),
    "nothing inside that loop reads it": lambda s: s.compute_at("S", "k"),
    "blocks cannot read each other's values": lambda s: s.compute_at("S", "i").bind("S.i", "blockIdx.x"),
    "loops of different tensors (Y.i, M.k)": lambda s: s.reorder("i", "k"),
    "several tensors have a loop": lambda s: s.split("i", 2).unroll("i"),
    "it was inlined": lambda s: s.inline("M").compute_at("M", "i"),
    "something is placed at one of its loops": lambda s: s.stage("X", "shared", at="k").inline("M"),
    "after it is computed at 'Y.j'": lambda s: s.compute_at("S", "j").stage("S", "shared", at="i"),
    "later tiles do not exist yet": lambda s: s.compute_at("S", "i").stage("S", "shared", at="i", buffers=2),
    "a later launch finishes 'Y'": lambda s: s.inline("S").bind("r", "blockIdx.x").compute_at("M", "i"),
}


@pytest.mark.parametrize("message", OF_SOFTMAX)
def test_a_refused_placement_says_why(message):
    assert message in refusal(OF_SOFTMAX[message], softmax.schedule(SQUARE))


OF_SYMBOLIC_ROWS = {
    "grows with n": lambda s: s.stage("A", "shared", at="i"),
    "a vector has a fixed number of lanes": lambda s: s.vectorize("k"),
    "is symbolic": lambda s: s.bind("k", "threadIdx.x"),
}


@pytest.mark.parametrize("message", OF_SYMBOLIC_ROWS)
def test_what_needs_a_fixed_size_refuses_a_symbolic_one(message):
    assert message in refusal(OF_SYMBOLIC_ROWS[message], row_sums.schedule(WIDE))


OF_MAPS = {
    "not one-to-one": "{ [i, j] -> [i + j] }",
    "breaks a dependence": "{ [j, k] -> [k, j + k] }",
    "ISL cannot read it": "i -> j",
    "it has parameters": "[n] -> { [i] -> [i + n] }",
    "C's loops are": "{ [x, y] -> [y, x] }",
}


@pytest.mark.parametrize("message", OF_MAPS)
def test_a_refused_map_says_why(message):
    pytest.importorskip("islpy")
    assert message in refusal(lambda s: s.remap(OF_MAPS[message]), matmul.schedule(SQUARE, SQUARE))


def test_a_32_by_32_block_is_accepted():
    assert "__launch_bounds__(1024)" in in_tiles(add_one.schedule(SQUARE), 32).build("sim").source


def test_shared_memory_is_held_to_the_targets_limit():
    def tiles(s, pad):
        s = s.split("i", 128).split("k", 64).reorder("i_outer", "k_outer", "i_inner", "j", "k_inner")
        return s.stage("A", "shared", at="k_outer", pad=pad).stage("B", "shared", at="k_outer", pad=pad)

    schedule = matmul.schedule(wb.spec((256, 128), "float32"), wb.spec((128, 128), "float32"))
    assert "extern __shared__" in tiles(schedule, 0).build("sim:t4").source
    message = refusal(lambda s: tiles(s, 1), schedule, "sim:t4")
    assert "'A_shared' (33280 bytes)" in message and "66304 bytes" in message and "allows 65536" in message


def test_asynchronous_copies_need_a_target_that_has_them():
    message = refusal(
        lambda s: s.stage("A", "shared", at="i", buffers=2), row_sums.schedule(SQUARE), "sim:t4"
    )
    assert "sm_80" in message and "buffers=1" in message


def test_a_grid_that_is_too_tall():
    def rows(count):
        return add_one.schedule(wb.spec((count, 2), "float32"))

    message = refusal(lambda s: s.bind("i", "blockIdx.y"), rows(70000))
    assert "grid y would be 70000" in message and "65535" in message and "blockIdx.x" in message
    assert rows(65535).bind("i", "blockIdx.y").build("sim").source
    kernel = rows(N).bind("i", "blockIdx.y").build("sim")
    with pytest.raises(wb.ScheduleError, match="grid y would be 70000"):
        kernel(whole_numbers(70000, 2))


def test_a_schedule_whose_placements_do_not_fit_yet_still_prints():
    text = str(on_threads(softmax.schedule(SQUARE)).compute_at("M", "block"))
    assert text.startswith("# M is to be computed at Y.block\n# Not yet: cannot compute 'M'")
    assert "for thread in range(32):  # threadIdx.x" in text
