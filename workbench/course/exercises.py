"""Every exercise: what its answer must compute, what it may cost, and the hints."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import numpy as np

from workbench.api import program
from workbench.course import counts
from workbench.course.answers import (
    computes,
    equals,
    holds_a_schedule,
    runs_by_hand,
    scales_down,
    serves_every_size,
)
from workbench.course.marking import Budget, Exercise
from workbench.frontend import Spec, compute, spec
from workbench.kernels import transpose


def _floats(*shape: int) -> Spec:
    return spec(shape, "float32")


def _plus_one(x: Any) -> Any:
    return x + 1


def _doubled(x: Any) -> Any:
    return 2 * x


@program
def _add_one(X: Any) -> Any:
    return compute(X.shape, lambda i: X[i] + 1, name="Y")


def _centred(x: Any) -> Any:
    return x - x.mean(axis=1, keepdims=True)


def _smoothed_scores(x: Any, w: Any) -> Any:
    scores = np.exp(x * w)
    return scores[:-2] + scores[1:-1] + scores[2:]


def _along_diagonals(a: Any, b: Any) -> Any:
    i, j = np.indices((32, 32))
    return a[i + j, j] * b[i + j, j]


def _product(a: Any, b: Any) -> Any:
    return a.astype(np.float64) @ b.astype(np.float64)


def _unit_rows(x: Any) -> Any:
    return x / np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)


_VECTOR = _floats(4096)
_SIGNED = np.linspace(-2, 2, 4096, dtype=np.float32)
_HALVES = spec((128, 128), "float16")
_DIVISIONS = attrgetter("divisions")

EXERCISES: dict[str, Exercise[Any]] = {
    "1.1": Exercise(
        computes(lambda x, y: (x - y) ** 2, _VECTOR, _VECTOR),
        [counts.launches(1, "One wb.compute is enough.")],
        hint="Elements take the same operators as NumPy's arrays, ** among them.",
    ),
    "1.2": Exercise(
        computes(lambda a, x, y: a * x + y, 2.0, _VECTOR, _VECTOR),
        [
            counts.elements_per_thread(4, 'The loop "block" still takes turns. Bind it to "blockIdx.x".'),
            counts.requests(96, "First split off an inner loop of 4 and vectorize it, as space() does."),
        ],
    ),
    "2.1": Exercise(
        computes(_plus_one, _floats(100_000)),
        [
            counts.elements_per_thread(1, "Bind both loops."),
            counts.warps(3125, "A block's size must be a multiple of 32, and must divide 100,000."),
            counts.blocks(1000, "Use larger blocks: 100,000 is 32 * 5 * 5 * 5 * 5 * 5."),
        ],
    ),
    "2.2": Exercise(
        computes(_doubled, _floats(512, 33)),
        [
            counts.elements_per_thread(1, "Bind every loop."),
            counts.warps(528, 'Make one long loop with s.fuse("i", "j", into="pixel"), then split that.'),
        ],
    ),
    "3.1": Exercise(
        computes(lambda x, bias: x + bias[:, None], _floats(64, 256), _floats(64)),
        [counts.sectors(4608, "Neighbours in memory differ in j. Which loop has threadIdx.x?")],
    ),
    "3.2": Exercise(
        computes(_plus_one, _floats(16384)),
        [
            counts.warps(64, "Keep eight elements for each thread."),
            counts.sectors(4096, 'Swap the roles in the second split: into=("turn", "thread"), by 128.'),
        ],
    ),
    "4.1": Exercise(
        computes(_doubled, spec(16384, "float16")),
        [counts.requests(128, "The widest load is 16 bytes. How many float16 numbers is that?")],
    ),
    "4.2": Exercise(
        computes(_doubled, _floats(256, 30)),
        [
            counts.requests(
                120,
                "Every other row starts off a 16-byte boundary. But rows lie end to end: "
                "fuse i and j before you split off the lanes.",
            )
        ],
    ),
    "5.1": Exercise(
        runs_by_hand(lambda x: x[:, ::-1], (4, 64)),
        [counts.barriers(8, "Two barriers for each row are enough.")],
        hint="A fast thread starts on the next row. What may a slower one still be reading?",
    ),
    "5.2": Exercise(
        computes(np.transpose, _floats(128, 128)),
        [
            counts.sectors(4096, "Keep the tile in shared memory, so that both sides coalesce."),
            counts.conflicts(0, "A column's cells lie 32 + pad apart. Which pads visit all 32 banks?"),
            counts.shared_bytes(4096, "Padding takes room. Leave it out, and try swizzle=1."),
        ],
    ),
    "6.1": Exercise(
        computes(lambda x: x.max(axis=1), _floats(64, 512)),
        [
            counts.sectors(4160, "Give each row a block, split k, and bind its inner part to threadIdx.x."),
            counts.elements_per_thread(4, "Share each row among 128 threads or more."),
        ],
    ),
    "6.2": Exercise(
        computes(_centred, _floats(64, 512)),
        [
            counts.launches(1, 'Compute M inside the loop over rows of Y, with compute_at("M", "Y.i").'),
            counts.sectors(
                8192, 'X is read twice. Keep the row in registers: stage("X", "local", at="Y.i").'
            ),
        ],
    ),
    "7.1": Exercise(
        equals(lambda block, thread: (96 * block + thread) // 32, block=50, thread=96),
        [Budget("Divisions and remainders", _DIVISIONS, 1, "Call e = 96*block + thread. What is e // 96?")],
        hint="Try your expression by hand on those values.",
    ),
    "7.2": Exercise(
        computes(lambda x, bias: x + bias, _floats(64, 96), _floats(96)),
        [
            counts.elements_per_thread(1, "Bind both loops."),
            counts.divisions(
                0, "The column is (size*block + thread) % 96. For which size is that just thread?"
            ),
        ],
    ),
    "8.1": Exercise(
        serves_every_size(_plus_one, [_floats(1000), _floats(1), _floats(5003)], _floats(2**24)),
        [
            counts.blocks(1024, 'Fix the size of the grid with s.grid_stride("i", blocks=..., threads=...).'),
            counts.elements_per_thread(64, "Use more threads: 2**24 / 64 of them."),
        ],
        hint="Schedule the program for wb.spec(n, 'float32'), where n is a SymPy symbol.",
    ),
    "8.2": Exercise(
        scales_down(_plus_one, _add_one, spec(5003, "int8"), spec(2**31 - 1, "int8")),
        [
            counts.elements_per_thread(1, "Bind both loops."),
            counts.index_bits(32, "Idle threads compute an index too. Choose a size that divides 2**31."),
        ],
    ),
    "9.1": Exercise(
        computes(_smoothed_scores, _floats(4098), _floats(4098)),
        [
            counts.launches(1, "Each tensor that is not inlined or computed at a loop gets a launch."),
            counts.calls(
                "exp", 4200, 'Inlining E computes it three times. Try compute_at("E", "i_block") instead.'
            ),
            counts.elements_per_thread(
                2, "One thread computes all of E. Split e, and bind it to threadIdx.x."
            ),
        ],
    ),
    "9.2": Exercise(
        computes(_along_diagonals, _floats(63, 32), _floats(63, 32)),
        [counts.sectors(1400, "A block should keep to one row of A and B. Which row does [i, j] read?")],
    ),
    "10.1": Exercise(
        computes(_product, _floats(128, 128), _floats(128, 128)),
        [
            counts.sectors(10_240, "Each block loads whole rows and columns, so use fewer, larger tiles."),
            counts.shared_requests(34_000, "A thread with n x n results loads 2n values for n * n products."),
        ],
    ),
    "10.2": Exercise(
        computes(_product, _HALVES, _HALVES),
        [
            counts.shared_requests(1000, "Keep the tensor cores, which load whole fragments at once."),
            counts.conflicts(256, "A fragment is loaded in rows of 16 bytes. Shift each row by that much."),
        ],
    ),
    "11.1": Exercise(
        holds_a_schedule(transpose, _floats(128, 128)),
        [
            counts.sectors(4096, "Keep the tile in shared memory."),
            counts.conflicts(0, "A tuner finds only what is in its space. Add a knob for the stage's pad."),
        ],
    ),
    "12.1": Exercise(
        computes(lambda x, y: np.exp(x) * np.exp(y), _VECTOR, _VECTOR),
        [counts.calls("exp", 4096, 'Match ir.Apply("mul", (ir.Apply("exp", (a,)), ir.Apply("exp", (b,)))).')],
        hint='Return ir.apply("exp", a + b) for a match, and every other node as it is.',
    ),
    "12.2": Exercise(
        computes(np.abs, _SIGNED),
        [counts.calls("sqrt", 0, "Keep the rule, and correct what it returns.")],
        hint="What is the square root of (-2) * (-2)? Python's abs works on expressions.",
    ),
    "13.1": Exercise(
        computes(_unit_rows, _floats(64, 1024)),
        [
            counts.launches(1, "Let the default schedule fuse it, or use compute_at as in lesson 6."),
            counts.sectors(16_384, "Read each row once, and keep it in registers."),
        ],
        hint="Compute the rows' lengths in a tensor of their own, with wb.sum and wb.sqrt.",
    ),
}
