"""Tempting wrong answers to the exercises on CUDA, their hints, and other right answers.

Each is an edit of an exercise's starting point or of its solution.
"""

import sys

from tests.course.lessons import LESSONS, needs_nvrtc, solutions, starting_points, value_of
from workbench.cuda import compiler

pytestmark = needs_nvrtc


class Answer:
    """The text of an exercise's cells."""

    def __init__(self, lesson, text):
        self.lesson, self.text = lesson, text

    def but(self, old, new):
        assert old in self.text
        return Answer(self.lesson, self.text.replace(old, new))

    def with_body(self, body):
        """With other statements in its one kernel."""
        start = self.text.index("{", self.text.index("__global__"))
        return self.but(self.text[start : self.text.rindex("\n}")], "{\n" + body)

    def fails(self, *words):
        verdict = value_of(self.text, self.lesson)
        assert not verdict and all(word in repr(verdict) for word in words), verdict

    def passes(self):
        assert (verdict := value_of(self.text, self.lesson)), verdict


def start_and_solution(number):
    lesson = LESSONS[int(float(number)) - 1]
    return (Answer(lesson, sources(lesson)[number]) for sources in (starting_points, solutions))


def test_slips_in_the_c_and_in_the_python_get_a_verdict():
    _, right = start_and_solution("14.1")
    right.but("threadIdx.y;", "threadIdx.y").fails(
        "does not compile", "line 4 of the CUDA", "ends with a semicolon"
    )
    right.but("int row =", "row =").fails("line 3", "needs its type")
    right.but("X[row * cols + col]", "X[row][col]").fails("takes one index")
    right.but("int rows, int cols", "int cols").but("row < rows", "true").fails("Keep the parameters'")
    right.but("math.ceil(rows / 8)", "rows / 8").fails("rounded up")
    right.but("math.ceil(rows / 8)", "rowz").fails("NameError")
    right.but("return add_bias", "add_bias").fails("End the function with `return`")
    right.but('"14.1", launch', '"14.1", launch(8, 8)').fails("without calling it")
    right.but("math.ceil(cols / 32), math.ceil(rows / 8)", "cols, rows").fails("counts blocks, not threads")


def test_without_nvrtc_the_verdict_says_how_to_get_it(monkeypatch):
    _, right = start_and_solution("14.1")
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(compiler, "_nvrtc", compiler._nvrtc.__wrapped__)
    right.but("B[col];", "B[col];  // not compiled before").fails("NVRTC", "pip install")


def test_14_1():
    start, right = start_and_solution("14.1")
    start.fails("never written", "rounded up")
    rounded = start.but("rows // 32, cols // 8", "math.ceil(rows / 32), math.ceil(cols / 8)")
    rounded.fails("Guard both ways")
    guarded = rounded.but("    Y[row", "    if (row < rows && col < cols) Y[row")
    guarded.fails("✗ Sectors", "Take the column from the x axis")
    right.but("row < rows && col < cols", "row * cols + col < rows * cols").fails("Guard both ways")
    right.but("B[col]", "B[row]").fails("one number for each column")
    right.but("row * cols", "row * 128").fails("rows = 77")
    right.but("block=(32, 8)", "block=(32, 16)").passes()
    right.but("math.ceil(cols / 32), math.ceil(rows / 8)", "8, 12").fails("cols = 1,100", "never written")
    launch = "grid=(math.ceil(cols / 32), math.ceil(rows / 8)), block=(32, 8)"
    right.but(launch, "grid=(1, rows), block=cols").fails("cols = 1,100", "cannot launch")
    flat = """int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < rows * cols) Y[i] = X[i] + B[i % cols];"""
    launch = "grid=(rows // 32, cols // 8), block=(32, 8)"
    start.with_body(flat).but(launch, "math.ceil(rows * cols / 128), 128").passes()
    alone = "for (int i = 0; i < rows * cols; i++) Y[i] = X[i] + B[i % cols];"
    start.with_body(alone).but(launch, "1, 1").fails("far too few")
    pairs = flat.replace("if (i < rows * cols)", "for (; i < rows * cols; i += gridDim.x * 128)")
    start.with_body(pairs).but(launch, "math.ceil(rows * cols / 256), 128").fails("a thread of its own")


def test_14_2():
    start, right = start_and_solution("14.2")
    start.fails("each needs a loop")
    start.but("block=256", "block=1024").fails("each needs a loop")
    start.but("grid=8", "grid=math.ceil(n / 256)").fails("Keep the grid at 8 blocks")
    stretches = """int each = (n + 2047) / 2048, first = (blockIdx.x * 256 + threadIdx.x) * each;
        for (int i = first; i < min(first + each, n); i++) Y[i] = X[n - 1 - i];"""
    start.with_body(stretches).fails("✗ Sectors", "16 bytes apart")
    right.but("n - 1 - i", "n - i").fails("pair i with n - 1 - i")
    right.but("gridDim.x * blockDim.x", "blockDim.x").fails("threads of the whole grid")
    right.but("grid=8", "grid=1").fails("Share the work evenly")
    right.but("Y[i] = X[n - 1 - i]", "Y[n - 1 - i] = X[i]").but("8, block=256", "4, block=1024").passes()


def test_15_1():
    start, right = start_and_solution("15.1")
    start.fails("On line 6, neighbouring threads touch T", "Go through a tile")
    right.but("[33]", "[32]").fails("✗ Bank conflicts", "On line 10", "odd number")
    right.but("32", "16").but("33", "17").fails("✗ Bank conflicts", "32 wide")
    right.but("__shared__ float", "__shared__ int").fails("loses its fraction")
    right.but("__shared__ ", "").fails("Declare it __shared__")
    dynamic = right.but("__shared__ float tile[32]", "extern __shared__ float tile[]")
    dynamic.fails("shared=")
    dynamic.but("(32, 32)", "(32, 32), shared=4224").passes()
    right.but("__syncthreads();", "").fails("race", "Put __syncthreads() between")
    right.but("cols - 1 - (left + y)", "left + y").fails("becomes row cols - 1 - c")
    right.but("left + y < cols && top + x < rows", "top + y < rows && left + x < cols").fails(
        "guard of their"
    )
    unturned = (
        "if (top + y < rows && left + x < cols) T[(cols - 1 - left - x) * rows + top + y] = tile[y][x];"
    )
    right.but("if (left + y", f"{unturned} if (false && left + y").fails("turn inside the tile")
    right.but("tile[y][x] =", "tile[x][y] =").but("= tile[x][y]", "= tile[y][x]").passes()


def test_15_2():
    start, right = start_and_solution("15.2")
    start.fails("blocks of (32, 8)")
    start.but("(32, 32)", "(32, 8)").fails("Let each thread take several")
    plain = right.but("x ^ y]", "x]").but("y ^ x]", "y]")
    plain.fails("tile[r][c ^ r]")
    plain.but("[32][32]", "[32][33]").fails("no pad")
    right.but("y ^ x]", "y]").fails("swizzle both sides")
    right.but("x ^ y]", "(x + y) % 32]").but("y ^ x]", "(x + y) % 32]").but("(32, 8)", "(32, 4)").passes()


def test_16_1():
    start, right = start_and_solution("16.1")
    start.fails("First add up each block's products", "add up together: no")
    right.but("__shared__ float", "__shared__ int").fails("loses its fraction")
    right.but("atomicAdd(&total[0], sums[0])", "total[0] += sums[0]").fails("only with atomicAdd")
    right.but("i < n ? X[i] * Y[i] : 0", "X[i] * Y[i]").fails("with a 0")
    right.but("sums[t] = i < n ? X[i] * Y[i] : 0", "if (i < n) sums[t] = X[i] * Y[i]").fails("with a 0")
    right.but("apart > 0", "apart > 1").fails("Go down to 1 apart")
    right.but("        __syncthreads();", "").fails("race", "barrier")
    neighbours = "if (2 * apart * t < 256) sums[2 * apart * t] += sums[2 * apart * t + apart];"
    upwards = right.but("apart = 128; apart > 0; apart /= 2", "apart = 1; apart < 256; apart *= 2")
    upwards.but("if (t < apart)", f"{neighbours} if (false)").fails("✗ Bank conflicts", "first half")
    alone = right.but("apart = 128", "apart = 0")
    alone.but(
        "if (t == 0)", "if (t == 0) for (int k = 1; k < 256; k++) sums[0] += sums[k]; if (t == 0)"
    ).fails("One thread adds up the block")
    by_warps = start.with_body("""float mine = 0;
        for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) mine += X[i] * Y[i];
        for (int apart = 16; apart; apart /= 2) mine += __shfl_xor_sync(~0u, mine, apart);
        if (threadIdx.x % 32 == 0) atomicAdd(total, mine);""")
    by_warps.fails("256 products or more")
    by_warps.but("n / 256", "n / 2048").passes()


def test_16_2():
    start, right = start_and_solution("16.2")
    start.fails("Give each row a warp")
    right.but("= -INFINITY", "= 0").fails("all negative")
    right.but("= -INFINITY", "= -999999").fails("at -INFINITY")
    right.but("if (threadIdx.x == 0)", "").fails("Only one thread may store")
    right.but("apart = 16", "apart = 8").fails("Shuffle 16, 8")
    right.but("    for (int apart", "    if (threadIdx.x < cols) for (int apart").fails("reach each shuffle")
    right.but("block=32", "block=64").but("+= 32", "+= 64").fails("only the 32 threads of one warp")
    right.but("= -INFINITY", "= X[row * cols + threadIdx.x % cols]").passes()
    several = right.but("row = blockIdx.x;", "row = blockIdx.x * 4 + threadIdx.y; if (row >= rows) return;")
    several.but("grid=rows, block=32", "math.ceil(rows / 4), (32, 4)").but("_down_", "_xor_").passes()


def test_17_1():
    start, right = start_and_solution("17.1")
    start.fails("goes round the loop to line 6")
    start.but("__syncthreads();", "").fails("Put __syncthreads() between")
    start.but("- t];", "- t]; __syncwarp();").fails("race")
    right.but("- t];", "- t]; __syncthreads();").fails("Two for each row")
    start.but("= tile[63 - t]", "= X[row * 64 + 63 - t]").fails("through the tile")
    start.but("grid=1", "grid=rows").but("row = 0; row < rows", "row = blockIdx.x; row <= blockIdx.x").fails(
        "Keep one block"
    )
    start.but("tile[", "tile[row % 2][").but("float tile[row % 2]", "float tile[2]").passes()
    start.but("        tile[t] =", "        if (row) __syncthreads(); tile[t] =").passes()


def test_17_2():
    start, right = start_and_solution("17.2")
    start.fails("Put __syncwarp() between")
    start.but("__shared__", "volatile __shared__").fails("race")
    start.but("if (t >= apart)", "__syncwarp(); if (t >= apart)").fails("Read into a variable")
    right.but("__syncwarp", "__syncthreads").fails("__syncwarp() will do")
    alone = """float sum = 0;
        for (int k = 0; k <= threadIdx.x; k++) sum += X[blockIdx.x * 32 + k];
        Y[blockIdx.x * 32 + threadIdx.x] = sum;"""
    start.with_body(alone).fails("load one element")
    start.with_body("""int i = blockIdx.x * 32 + threadIdx.x;
        float sum = X[i];
        for (int apart = 1; apart < 32; apart *= 2) {
            float before = __shfl_up_sync(~0u, sum, apart);
            if (threadIdx.x >= apart) sum += before;
        }
        Y[i] = sum;""").passes()


def test_17_3():
    start, right = start_and_solution("17.3")
    start.fails("use atomicMax")
    atomic = start.but("top[0] = max(top[0], X[i])", "atomicMax(top, X[i])")
    atomic.fails("Split the kernel in two")
    atomic.but("__syncthreads", "__threadfence(); __syncthreads").fails("Split the kernel in two")
    right.but('"find_top", "subtract"', '"subtract", "find_top"').fails("Y[0] is -", "in a first launch")
    right.but("atomicMax", "atomicAdd").fails("the result is wrong: top[0] is", "atomicMax")
    right.but("if (i < n)\n        atomicMax", "if (i < n / 32 * 32) atomicMax").fails("n = 777", "top[0] is")
    right.but("atomicMax", "if (X[i] > top[0]) atomicMax").fails("even reading it is a race")
    right.but('"find_top", "subtract"', '"find_top",').fails("Return both kernels")
    right.but("atomicMax(&top[0], X[i])", "top[0] = max(top[0], X[i])").fails("use atomicMax")
    by_warps = """int largest = __reduce_max_sync(~0u, i < n ? X[i] : 0);
        if (threadIdx.x % 32 == 0) atomicMax(top, largest);"""
    right.but("if (i < n)\n        atomicMax(&top[0], X[i]);", by_warps).passes()


def test_18_1():
    start, right = start_and_solution("18.1")
    start.fails("three choices")
    right.but("EACH + k", "2 + k").but("k < EACH", "k < 2").fails("each = 4", "never uses EACH")
    right.but("(each * threads)", "(each * 256)").fails("threads = 128", "must agree")
    right.but("[128, 256]", "[128]").fails("knob for the block's size")
    right.but("[128, 256]", "[32, 64, 128, 256, 512]").fails("more than 12")
    side_by_side = "(blockIdx.x * blockDim.x + threadIdx.x) * EACH + k"
    right.but("(blockIdx.x * EACH + k) * blockDim.x + threadIdx.x", side_by_side).fails("width apart")
    right.but("(square, my_space)", "my_space").fails("together in brackets")
    strided = right.with_body("""int i = blockIdx.x * blockDim.x + threadIdx.x;
        for (; i < n; i += gridDim.x * blockDim.x) Y[i] = X[i] * X[i];""")
    strided.but(', defines={"EACH": each}', "").passes()


def test_18_2():
    start, right = start_and_solution("18.2")
    start.fails("threads = 96", "Halving 96")
    start.but("96", "64").fails("Keep 96")
    start.but("    return code", "    if threads != 96: return code").fails("Keep 96")
    right.but(" && t + apart < THREADS", "").fails("only if the partner exists")
    queue = "if (t) atomicAdd(&sums[0], mine); __syncthreads(); for (int apart = 0"
    start.but("for (int apart = THREADS / 2", queue).fails("take turns")
    rounds = "int left = THREADS, apart; apart = (left + 1) / 2, left > 1; left = apart"
    halves_up = start.but("int apart = THREADS / 2; apart > 0; apart /= 2", rounds)
    halves_up.but("t < apart", "t + apart < left").passes()
