"""Natural wrong answers to each exercise, the hints that lead on from them, and other right answers."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import sympy

import workbench as wb
from tests.course import test_cuda_hints
from tests.course.lessons import LESSONS, run_cell, set_up, starting_points
from workbench import ir
from workbench.api import Schedule
from workbench.course import EXERCISES, check


class Learner(SimpleNamespace):
    """The names in an exercise's cells. `start` is the answer that it opens with, and `plain` its loops."""

    def __init__(self, number):
        lesson = LESSONS[int(float(number)) - 1]
        names = set_up(lesson) | {"check": lambda _, answer: answer}
        start = run_cell(starting_points(lesson)[number], names)
        plain = Schedule(start.graph) if isinstance(start, Schedule) else None
        super().__init__(**names | {"number": number, "start": start, "plain": plain})

    def follows(self, *steps):
        """Answers and words of their hints, alternately. Each answer does what the hint before it says."""
        verdicts = [check(self.number, answer) for answer in steps[::2]]
        for verdict, words in zip(verdicts, steps[1::2]):
            assert not verdict and words in verdict.hint, verdict
        assert all(before.hint != after.hint for before, after in pairwise(verdicts)), verdicts
        assert verdicts[-1], verdicts[-1]

    def solves(self, *answers):
        for answer in answers:
            assert (verdict := check(self.number, answer)), verdict


def bound(s, block, thread):
    return s.bind(block, "blockIdx.x").bind(thread, "threadIdx.x")


def spread(s, threads, loop="i"):
    return bound(s.split(loop, threads, into=("block", "thread")), "block", "thread")


def lanes(s, count, loop="i"):
    return s.split(loop, count, into=(loop, "lane")).vectorize("lane")


def test_each_exercise_has_a_test_of_its_hints():
    tests = globals() | vars(test_cuda_hints)
    assert all(f"test_{number.replace('.', '_')}" in tests for number in EXERCISES)


def test_an_answer_for_other_arrays_is_told_what_it_is_for():
    me = Learner("4.1")
    verdict = check("4.1", me.vectors(me.double.schedule(wb.spec(16384, "float32")), "i", 4))
    assert "is for (X: float32[16384])" in str(verdict) and "'float16'" in verdict.hint


def test_1_1():
    def gap(formula):
        return wb.program(lambda X, Y: wb.compute(X.shape, lambda i: formula(X[i], Y[i]), name="Z"))

    me, right = Learner("1.1"), gap(lambda x, y: (x - y) ** 2)
    me.follows(me.start, "Nothing is squared", gap(lambda x, y: x - y**2), "brackets", right)
    me.follows(
        gap(lambda x, y: x**2 - y**2), "Subtract first", gap(lambda x, y: (x - y) * 2), "two stars", right
    )
    me.follows(gap(lambda x, y: abs(x - y)), "as you would in NumPy", right)
    me.follows(gap(lambda x, y: (x - y) ^ 2), "a power with **", right)
    me.solves(gap(lambda x, y: (y - x) * (y - x)), gap(lambda x, y: abs(x - y) ** 2))
    me.follows(wb.program(lambda X, Y: X - Y**2), "brackets", wb.program(lambda X, Y: np.square(X - Y)))


def test_1_2():
    me = Learner("1.2")
    right, unmarked = spread(lanes(me.plain, 4), 128), me.plain.split("i", 4, into=("i", "lane"))
    me.follows(
        *(me.start, '"block" is still serial. Bind it to "blockIdx.x"'),
        *(me.start.bind("block", "blockIdx.x"), "split off an inner loop"),
        *(spread(unmarked, 128), 'vectorize("lane")', right),
    )
    me.follows(spread(lanes(me.plain, 8), 128), "gives a thread 8 elements", right)
    me.follows(spread(lanes(me.plain, 2), 128), "2 × 4 bytes", right)
    me.follows(lanes(me.plain, 4), 'Bind it to "threadIdx.x"', lanes(me.plain, 4).bind("i", "threadIdx.x"))
    me.follows(spread(lanes(me.plain, 4), 1), "multiple of 32", right)
    apart = me.plain.split("i", 1024, into=("lane", "i")).reorder("i", "lane").vectorize("lane")
    me.follows(spread(apart, 128), "not neighbours", right)
    me.solves(spread(lanes(me.plain, 4), 100), right.build("sim:t4"))


def test_2_1():
    me = Learner("2.1")
    right = spread(me.plain, 160)
    me.follows(
        *(me.start, "multiple of 32", spread(me.plain, 128), "divides 100,000"),
        *(spread(me.plain, 32), "too small", right),
    )
    me.follows(me.plain, "Split it", spread(me.plain, 4000), "Split the loop", right)
    me.follows(me.plain.split("i", 160).bind("i_inner", "threadIdx.x"), '"i_outer" is still serial', right)
    me.follows(spread(lanes(me.plain, 4), 160), "Leave out vectorize", right)
    me.solves(spread(me.plain, 800))


def test_2_2():
    me = Learner("2.2")
    fused = me.plain.fuse("i", "j", into="i")
    me.follows(
        *(me.start, "s.fuse", fused, "Split it", spread(fused, 33), "multiple of 32"),
        *(spread(fused, 1024), "divides 16,896", spread(fused, 256)),
    )
    me.follows(spread(me.plain, 32, "j").bind("i", "blockIdx.y"), "however it is split", spread(fused, 32))
    me.solves(spread(fused, 96), bound(me.plain, "j", "i"))


def test_3_1():
    me = Learner("3.1")
    right = bound(me.plain, "i", "j")
    me.follows(me.start, 'threads on "i", neighbouring threads touch', right)
    me.follows(me.plain.bind("i", "blockIdx.x"), "No loop is bound to threads", right)
    me.follows(
        bound(me.plain.split("j", 8), "i", "j_outer"),
        "32 bytes apart",
        bound(me.plain.split("j", 32), "i", "j_inner"),
    )
    me.follows(bound(me.plain.split("j", 8), "i", "j_inner"), "multiple of 32", right)
    me.solves(spread(me.plain.fuse("i", "j", into="i"), 128), bound(lanes(me.plain, 4, "j"), "i", "j"))


def test_3_2():
    me = Learner("3.2")

    def dealt(inner, into, each_block=1024):
        s = me.plain.split("i", each_block, into=("block", "i")).split("i", inner, into=into)
        return bound(s, "block", "thread")

    interleaved = ("iteration", "thread")
    right = dealt(128, interleaved)
    me.follows(me.start, "32 bytes apart", dealt(8, interleaved), "8 threads, and each computes 128", right)
    me.follows(spread(me.plain, 128), "each computes 1.", right)
    me.follows(
        spread(lanes(me.plain, 8), 128), "fewer lanes", spread(lanes(me.plain, 4), 256), "computes 4", right
    )
    me.follows(dealt(8, interleaved, 64), "multiple of 32", right)
    me.solves(dealt(256, interleaved, 2048), me.plain.grid_stride("i", blocks=16, threads=128))


def test_4_1():
    me = Learner("4.1")
    right = me.vectors(me.plain, "i", 8)
    me.follows(me.start, "4 × 2 bytes", right)
    for count in (16, 64):
        me.follows(me.vectors(me.plain, "i", count), "fewer lanes", right)
    me.follows(spread(me.plain, 256), "No loop is vectorized", right)
    me.follows(
        lanes(me.plain, 8), "No loop is bound", spread(lanes(me.plain, 8), 16), "multiple of 32", right
    )
    me.solves(spread(lanes(me.plain, 8), 64), lanes(me.plain, 8).grid_stride("i", blocks=2, threads=128))


def test_4_2():
    me = Learner("4.2")
    fused = me.plain.fuse("i", "j", into="i")
    right = me.vectors(fused, "i", 4)
    me.follows(
        me.start, "fuse", me.vectors(fused, "i", 2), "2 × 4 bytes", me.vectors(fused, "i", 8), "fewer", right
    )
    me.follows(
        me.vectors(me.plain, "j", 2).bind("i", "blockIdx.y"), "fuse", spread(fused, 256), "vectorize", right
    )
    me.follows(
        me.vectors(me.plain.reorder("j", "i").fuse("j", "i", into="i"), "i", 4), "in that order", right
    )
    me.solves(spread(lanes(fused, 4), 128))


def test_5_1():
    me = Learner("5.1")

    def staged(**layout):
        return me.tiled(me.plain).stage("A", "shared", at="bj", width=1, **layout)

    me.follows(me.tiled(me.plain), "Keep the tile", me.start, "one whole bank", staged(pad=2))
    me.follows(staged(pad=4), "odd number", staged(pad=6))


def test_5_2():
    me = Learner("5.2")

    def staged(**options):
        return me.tiled(me.plain).stage("A", "shared", at="bj", **{"width": 1} | options)

    right = staged(swizzle=1)
    me.follows(me.start, "leave it out", staged(), "swizzle", staged(swizzle=True), "smaller groups", right)
    me.follows(staged(pad=1), "another cure", right)
    me.follows(staged(pad=1, swizzle=1), "leave it out", right)
    me.follows(me.tiled(me.plain), "Keep the tile", staged(layout=(1, 0)), "swizzle", right)
    me.solves(staged(swizzle=1, layout=(1, 0)))


def test_6_1():
    me = Learner("6.1")
    rows = me.plain.bind("i", "blockIdx.x")
    right = me.share(rows, "k", 128)
    me.follows(
        *(me.start, 'bind "i" to "blockIdx.x"', rows, "Have several share"),
        *(me.share(rows, "k", 32), "32 threads share a row", right),
    )
    me.follows(rows.split("k", 4).bind("k_outer", "threadIdx.x"), "16 bytes apart", right)
    me.follows(me.share(me.plain, "k", 128), '"i" is still serial', right)
    me.solves(rows.bind("k", "threadIdx.x"), lanes(rows, 4, "k").bind("k", "threadIdx.x"))


def test_6_2():
    me = Learner("6.2")

    def shared(k=128, j=128):
        return me.share(me.share(me.plain.bind("Y.i", "blockIdx.x"), "k", k), "j", j)

    fused = shared().compute_at("M", "Y.i")
    right = fused.stage("X", "local", at="Y.i")
    me.follows(me.start, 'Delete the line that binds "M.i"', fused, 'stage("X", "local", at="Y.i")', right)
    me.follows(me.start.compute_at("M", "Y.i"), "Leave out the step that binds 'M.i'", fused, "stage", right)
    me.follows(shared(), 'compute_at("M", "Y.i")', right)
    inlined = me.share(me.plain.bind("Y.i", "blockIdx.x"), "j", 128).inline("M")
    me.follows(inlined, "in place of inline", fused, "stage", right)
    me.solves(
        fused.stage("X", "shared", at="Y.i"),
        shared(256, 256).compute_at("M", "Y.i").stage("X", "local", at="Y.i"),
    )


def test_7_1():
    me = Learner("7.1")
    block, thread, e = me.block, me.thread, me.e
    right = 3 * block + thread // 32
    me.follows(me.start, "// 96`", 3 * block + e % 96 // 32, "% 96`", right)
    me.follows(3 * block + thread % 32, "the part with thread", block + thread // 32, "its factor", right)
    me.follows(96 * block // 32 + thread // 32, "one division", right)
    me.follows(3 * block + wb.var("t") // 32, "those two variables", right)
    me.solves(e // 32, thread // 32 + block * 3)


def test_7_2():
    me = Learner("7.2")
    right = me.flat(me.plain, 96)
    me.follows(
        me.start, "in place of 128", me.flat(me.plain, 32), "of 32", me.flat(me.plain, 192), "of 192", right
    )
    me.follows(bound(me.plain, "i", "j"), "Keep flat", right)
    me.follows(
        me.plain.fuse("i", "j").split("i_j", 96).bind("i_j_inner", "threadIdx.x"), "is still serial", right
    )
    me.solves(right.build("sim"), spread(me.plain.fuse("i", "j", into="i"), 96))


def test_8_1():
    me = Learner("8.1")
    plain = me.add_one.schedule(wb.spec(me.n, "float32"))

    def strided(blocks, threads):
        return plain.grid_stride("i", blocks=blocks, threads=threads)

    right = strided(1024, 256)
    me.follows(
        *(me.start, "symbol", spread(plain, 256), "grid_stride", strided(2048, 128), "fewer blocks"),
        *(strided(1000, 256), "256,000 threads", right),
    )
    me.follows(me.add_one.schedule(wb.spec(2**24, "float32")).grid_stride("i", 1024, 256), "symbol", right)
    me.follows(plain, "Spread the loop", plain.split("i", 256).bind("i_outer", "threadIdx.x"), "Split", right)
    me.solves(strided(256, 1024), strided(1000, 512))


def test_8_2():
    me = Learner("8.2")

    def of(formula, length=2**31 - 1):
        program = wb.program(lambda X: wb.compute((length,), lambda i: formula(X, i), name="Y"))
        return spread(program.schedule(wb.spec(2**31 - 1, "int8")), 1024)

    right = spread(me.plain, 1024)
    me.follows(me.start, "2,147,483,999", spread(me.plain, 96), "blocks of 96", right)
    me.follows(me.start.build("sim", index_bits=32), "Leave index_bits out", right)
    me.follows(spread(me.add_one.schedule(wb.spec(2**30, "int8")), 1000), "(2147483647,)", right)
    for other in (of(lambda X, i: 7 * X[i] - 3), of(lambda X, i: X[0] + 1), of(lambda X, i: X[i] + 1, 5003)):
        me.follows(other, "Put the program back", right)
    me.solves(spread(me.plain, 256), of(lambda X, i: 1 + X[i]))


def test_9_1():
    me = Learner("9.1")

    def at_blocks(size=256):
        return spread(me.plain, size).inline("P").compute_at("E", "block")

    def dealt(s, threads):
        return s.split("e", threads).bind("e_inner", "threadIdx.x")

    right = dealt(at_blocks(), 256)
    me.follows(
        *(me.start, 'Replace inline("E")', at_blocks(), 'Split "e", and bind'),
        *(dealt(at_blocks(), 32), "256 threads", right),
    )
    me.follows(spread(me.plain, 256), 'inline("P")', spread(me.plain, 256).inline("P"), "compute_at", right)
    me.follows(spread(me.plain, 256).inline("P").compute_at("E", "thread"), 'compute_at("E", "block")', right)
    me.follows(dealt(at_blocks(32), 32), "larger", dealt(at_blocks(128), 128))
    me.solves(at_blocks().bind("e", "threadIdx.x"), dealt(at_blocks(512), 512))


def test_9_2():
    pytest.importorskip("islpy")
    me = Learner("9.2")

    def mapped(row):
        return me.plain.remap(f"{{ [i, j] -> [row, j] : row = {row} }}")

    right = bound(mapped("i + j"), "row", "j")
    me.follows(me.start, "Which row", right)
    me.follows(
        bound(mapped("i - j"), "row", "j"),
        "Which row",
        bound(mapped("i + j"), "j", "row"),
        "Bind the map's",
        right,
    )
    me.follows(bound(me.plain, "i", "j"), "change only the map", right)
    me.solves(
        bound(mapped("-i - j"), "row", "j"), bound(me.plain.remap("{ [i, j] -> [i + j, j] }"), "c0", "j")
    )


def test_10_1():
    me = Learner("10.1")

    def tiles(tile, each):
        return me.in_registers(me.in_shared(me.tiled(me.plain, tile, each)))

    right = tiles(64, 4)
    me.follows(me.start, "Raise `tile`", tiles(32, 1), "16 blocks", tiles(64, 2), "raise `each`", right)
    me.follows(tiles(64, 1), "Split", right)
    me.follows(tiles(128, 32), "1,024 results", tiles(128, 16), "255 registers", tiles(128, 8))
    me.follows(me.in_registers(me.tiled(me.plain, 128, 8)), "Keep in_shared", right)
    me.follows(me.in_shared(me.tiled(me.plain, 64, 4)), "Keep in_registers", right)
    me.solves(tiles(128, 4), tiles(128, 8), tiles(64, 8))


def test_10_2():
    me = Learner("10.2")
    cores = me.on_tensor_cores(me.plain)

    def padded(a, b):
        return cores.stage("A", "shared", at="step", pad=a).stage("B", "shared", at="step", pad=b)

    right = padded(8, 8)
    me.follows(me.start, "`pad` counts elements", padded(0, 8), "no pad, the tile of A", right)
    me.follows(padded(1, 1), "multiples of 8", right)
    me.follows(padded(16, 16), "pad=16, which is 32 bytes", right)
    me.follows(me.in_shared(cores, swizzle=True), "Replace it with a pad", right)
    for slow in (me.plain, me.tiled(me.plain, 16, 1)):
        me.follows(slow, "Keep on_tensor_cores", right)
    me.solves(padded(24, 24), me.in_shared(cores, pad=8, buffers=2))


def test_10_3():
    me = Learner("10.3")

    def ring(buffers, **tile):
        return me.in_bulk(me.a_block_each(me.on_warpgroups(me.plain, **tile)), buffers)

    me.follows(
        *(me.start, "bulk=True", ring(4), "Raise `buffers`", ring(6), "smaller tiles"),
        *(ring(6, columns=128), "Add specialize()", ring(6, columns=128).specialize(), "no bearing on reuse"),
        ring(6, depth=32).specialize(),
    )


def test_10_4():
    me = Learner("10.4")

    def banded(band, columns=64, blocks=9):
        return me.persistent(me.in_bulk(me.on_warpgroups(me.plain, 1, columns, 16)), band, blocks)

    me.follows(
        *(banded(1, columns=128), "columns=64", banded(1, blocks=1), "blocks=9"),
        *(banded(2), "128 rows of A and 320 columns of B. Raise", banded(4), "Lower", banded(3)),
    )
    me.plain = me.matmul.schedule(wb.spec((sympy.Symbol("rows"), 16), "float16"), me.n)
    me.solves(banded(3))


def test_11_1():
    me = Learner("11.1")

    def space(fixed=0, unused=(), **choices):
        def staged(s, knob):
            s = me.tiled(s, 32, knob("rows", [4, 8]))
            if unused:
                knob("unused", unused)
            options = {"width": 1, "pad": fixed} | {
                name: knob(name, values) for name, values in choices.items()
            }
            return s.stage("A", "shared", at="bj", **options)

        return staged

    def tied_to_rows(s, knob):
        rows = knob("rows", [4, 8])
        return me.tiled(s, 32, rows).stage("A", "shared", at="bj", width=1, pad=rows // 8)

    right = space(pad=[0, 1])
    me.follows(
        me.start,
        "Which option",
        space(fixed=1),
        "make the number a knob",
        space(pad=[1]),
        "Offer several",
        right,
    )
    me.follows(space(pad=[0, 2, 4]), "pads of 0, 2, 4", space(pad=[0, 1, 2, 4]))
    me.follows(space(fixed=1, unused=[0, 1]), "make the number a knob", right)
    me.follows(space(unused=[0, 1]), '"unused" leaves', space(width=[1, 4]), '"width" leaves', right)
    me.follows(space(swizzle=[0, 4]), "swizzle=1", space(swizzle=[0, 1, 4]))
    me.follows(lambda s, knob: me.tiled(s, 32, knob("rows", [4, 8])), "Keep the tile", right)
    me.follows(lambda s, knob: None, "Return the schedule", lambda s, knob: s.pad(1), "Correct that", right)
    me.follows(tied_to_rows, "a knob of its own", right)
    me.solves(space(pad=[1, 3]), space(pad=range(10**6)), space(pad=[0, 2], swizzle=[0, 1]))


def with_rule(me, rule):
    return me.start.schedule.build("sim", passes=me.with_pass(lambda function: ir.rewrite(function, rule)))


def is_call(node, *operators):
    return isinstance(node, ir.Apply) and node.op in operators


def test_12_1():
    me = Learner("12.1")

    def merging(result=lambda a, b: a + b, outer=("mul",), inner=("exp",), of=ir.Expr):
        def rule(node):
            if is_call(node, *outer) and all(is_call(operand, *inner) for operand in node.operands):
                arguments = [operand.operands[0] for operand in node.operands]
                if all(isinstance(operand, of) for operand in arguments):
                    return ir.apply("exp", result(*arguments))
            return node

        return with_rule(me, rule)

    right = merging()
    me.follows(me.start, "Match ir.Apply", merging(lambda a, b: a * b), "a + b", right)
    me.follows(
        merging(outer=("mul", "add")), 'only "mul"', merging(inner=("exp", "sin")), "both factors", right
    )
    me.follows(merging(of=ir.Element), "any expressions", right)
    by_hand = wb.program(lambda X, Y: wb.compute(X.shape, lambda i: wb.exp(X[i] + Y[i]), name="Z"))
    s = me.spread(by_hand.schedule(me.v, me.v))
    me.follows(
        s.build("sim"), "with_pass", s.build("sim", me.with_pass(me.merge_exponentials)), "Match", right
    )
    me.solves(merging(lambda a, b: b + a), right.variants.passes[1])


def test_12_2():
    me = Learner("12.2")

    def cancelling(result=abs, applies=lambda a, b: a is b):
        def rule(node):
            if is_call(node, "sqrt") and is_call(node.operands[0], "mul"):
                a, b = node.operands[0].operands
                return result(a) if applies(a, b) else node
            return node

        return with_rule(me, rule)

    right = cancelling()
    me.follows(me.start, "(-2) * (-2)", cancelling(applies=lambda a, b: True), "if a is b", right)
    me.follows(
        cancelling(lambda a: -a), "(-2) * (-2)", cancelling(applies=lambda a, b: False), "no root", right
    )
    me.follows(cancelling(applies=lambda a, b: a is b and isinstance(a, ir.Element)), "any expression", right)
    by_hand = wb.program(lambda X: wb.compute(X.shape, lambda i: abs(X[i]), name="Y"))
    s = me.spread(by_hand.schedule(me.v))
    me.follows(
        s.build("sim"), "with_pass", s.build("sim", me.with_pass(me.cancel_roots)), "(-2) * (-2)", right
    )
    me.follows(cancelling(lambda a: a * a * ir.apply("rsqrt", a * a + 1e-30)), "no root", right)
    me.solves(cancelling(lambda a: ir.apply("max", a, -a)))


def test_13_1():
    def scaled(length, scale=np.divide):
        def unit_rows(X):
            k = wb.axis(X.shape[1], "k")
            L = wb.compute((X.shape[0],), lambda i: length(X[i, k], k), name="L")
            return wb.compute(X.shape, lambda i, j: scale(X[i, j], L[i]), name="Y") if scale else L

        return wb.program(unit_rows)

    def norm(x, k):
        return wb.sqrt(wb.sum(x * x, k))

    me, right, x = Learner("13.1"), scaled(norm), wb.spec((64, 1024), "float32")
    me.follows(
        me.start,
        "a sum along each",
        scaled(norm, None),
        "second tensor",
        scaled(lambda x, k: wb.sum(x * x, k)),
        "np.sqrt",
        right,
    )
    me.follows(
        scaled(lambda x, k: wb.sum(abs(x), k)), "Square each", scaled(norm, np.multiply), "Divide", right
    )
    s = right.schedule(x).bind("Y.i", "blockIdx.x").bind("j", "threadIdx.x").bind("k", "threadIdx.x")
    fused = s.compute_at("L", "Y.i")
    me.follows(s, "compute_at", fused, "stage", fused.stage("X", "local", at="Y.i"))
    me.solves(
        scaled(lambda x, k: wb.rsqrt(wb.sum(x**2, k)), np.multiply), right.auto_schedule(x, target="sim")
    )


def test_13_1_on_whole_arrays():
    def stepwise(X):
        squares = X * X
        lengths = np.sqrt(squares.sum(axis=1))
        return X / lengths[:, None]

    me, right = Learner("13.1"), wb.program(lambda X: X / np.linalg.norm(X, axis=1, keepdims=True))
    me.follows(wb.program(lambda X: X / np.linalg.norm(X, axis=0)), "axis=1", right)
    me.follows(wb.program(lambda X: X / np.linalg.norm(X)), "keepdims=True", right)
    me.follows(me.start, "keepdims=True", right)
    me.solves(wb.program(stepwise), wb.program(lambda X: X * np.einsum("ik,ik->i", X, X)[:, None] ** -0.5))
    s = right.schedule(wb.spec((64, 1024))).bind("i", "blockIdx.x").bind("j", "threadIdx.x")
    fused = s.bind("k", "threadIdx.x").compute_at("X_norm", "result.i")
    me.follows(fused, 'at="result.i"', fused.stage("X", "local", at="result.i"))


def test_19_1():
    me = Learner("19.1")
    columns = me.plain.reorder("j", "i")
    right = spread(columns, 128, "j")
    in_turns = columns.split("j", 32, into=("turn", "thread")).bind("thread", "threadIdx.x")
    me.follows(
        me.start, "down one column", in_turns, '"turn" is still serial', in_turns.bind("turn", "blockIdx.x")
    )
    me.follows(columns.bind("j", "blockIdx.x"), "No loop is bound to threads", right)
    me.follows(spread(lanes(columns, 4, "j").reorder("i", "lane"), 32, "j"), "Leave out vectorize", right)
    me.solves(spread(columns, 32, "j").split("i", 8, into=("part", "i")).bind("part", "threadIdx.y"))


def test_19_2():
    me = Learner("19.2")

    def looking_back(threads, items):
        return me.tiles(me.plain.bind("i", "blockIdx.y"), threads, items).bind("tile", "blockIdx.x")

    me.follows(
        *(me.start, 'Bind "tile"', looking_back(32, 1), "A tile has 32 elements"),
        *(looking_back(32, 16), "too many items", looking_back(128, 4)),
    )
    me.solves(looking_back(512, 1), looking_back(1024, 4))


def test_19_3():
    me = Learner("19.3")

    def scanned(kept, added=lambda X, R: X, part=1):
        def restarting_sum(X, R):
            return wb.scan(me.one_after_another, (kept(R).astype(np.float32), added(X, R)), axis=1)[part]

        return wb.program(restarting_sum)

    right = scanned(lambda R: R <= 0)
    me.follows(me.start, "forgets the past", scanned(lambda R: R > 0), "not positive", right)
    me.follows(scanned(lambda R: R <= 0, lambda X, R: np.where(R > 0, 0, X)), "B is X everywhere", right)
    me.follows(
        scanned(lambda R: R <= 0, part=0), "Return the second", scanned(lambda R: R), "A is 0 if", right
    )

    def flagged(earlier, later):
        return earlier[0] | later[0], wb.where(later[0], later[1], earlier[1] + later[1])

    me.solves(wb.program(lambda X, R: wb.scan(flagged, (R > 0, X), axis=1)[1]))


def test_20_1():
    me = Learner("20.1")

    def private(turns, at="block"):
        return me.spread(me.plain, turns).scatter("H", "shared", at=at)

    me.follows(
        *(me.spread(me.plain, 16), "private copy", me.start, "Each of the 256 blocks"),
        *(private(64), "lowering `turns`", private(16)),
    )
    me.follows(private(16, at="turn"), "more than once", private(16))


def test_20_2():
    me = Learner("20.2")
    one, many, right = (me.start.scatter("H", "shared", at="block", copies=n) for n in (1, 32, 8))
    me.follows(me.start, "private copy", one, "How many `copies`", many, "fewer `copies`", right)
    me.follows(me.plain, "Keep the blocks", right)


def test_21_1():
    me = Learner("21.1")
    right = me.one_launch(me.plain, keys=32)
    me.follows(me.start, "S has a launch of its own", me.one_launch(me.plain), "fewer `keys`", right)
    me.follows(me.stored_scores(me.plain).bind("O.i", "blockIdx.x"), "one_pass first", right)
    me.solves(me.one_launch(me.plain, keys=16))


def test_21_2():
    me = Learner("21.2")

    def masked(sees):
        return me.one_launch(me.attention.schedule(me.h, me.h, me.h, sees=sees))

    right = masked(lambda i, j: (j <= i) & (j > i - 64))
    me.follows(
        *(me.start, "No tile is skipped", masked(lambda i, j: (j <= i) & (j >= i - 64)), "Check each end"),
        *(masked(lambda i, j: (j <= i) & (i - j < 63.5)), "Only some", right),
    )
    me.solves(masked(lambda i, j: (i - j >= 0) & (i - j <= 63)))
