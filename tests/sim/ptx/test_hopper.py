"""Hopper's `wgmma`, tensor copies and `mbarrier`s, in CUDA with inline PTX: results, and each mistake."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.support.ptx_runs import build
from workbench.shared_layouts import MatrixDescriptor
from workbench.sim import Fault
from workbench.targets import H100

RNG = np.random.default_rng(0)
HELPERS = r"""
#define ASM(text, ...) asm volatile(text :: __VA_ARGS__ : "memory")
#define AT(pointer) "r"((unsigned)__cvta_generic_to_shared(pointer))
#define INIT(barrier, count) ASM("mbarrier.init.shared.b64 [%0], %1;", AT(barrier), "n"(count))
#define EXPECT(barrier, n) ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;", AT(barrier), "n"(n))
#define ARRIVE(barrier) ASM("mbarrier.arrive.shared.b64 _, [%0];", AT(barrier))
#define WAIT(barrier, parity) ASM("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1;" \
    "@!p bra again; }", AT(barrier), "r"(parity))
#define LOAD(tile, map, x, y, barrier) ASM("cp.async.bulk.tensor.2d.shared::cluster.global" \
    ".mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];", \
    AT(tile), "l"(&map), "r"(x), "r"(y), AT(barrier))
#define STORE(map, x, y, tile) ASM("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group" \
    "[%0, {%1, %2}], [%3]; cp.async.bulk.commit_group;", "l"(&map), "r"(x), "r"(y), AT(tile))
#define TOTALS(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define MULTIPLY(c, a, b) asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}," \
    "%4, %5, 1, 1, 1, 0, 0;" : TOTALS(c) : "l"(a), "l"(b) : "memory")
#define FENCE(c) asm volatile("wgmma.fence.sync.aligned;" : TOTALS(c) :: "memory")
#define COMMIT() ASM("wgmma.commit_group.sync.aligned;")
#define FINISH(c, pending) asm volatile("wgmma.wait_group.sync.aligned " #pending ";" : TOTALS(c) :: "memory")
#define DESCRIBE(tile) ((__cvta_generic_to_shared(tile) & 0x3ffff) >> 4 | 16ull << 32 | 3ull << 62)
"""
# C = A @ B.T in tiles of 64 x 8. Each block takes a row of tiles, and its last warp fills two stages.
MATMUL = (
    HELPERS
    + r"""
__global__ void __launch_bounds__(160) matmul(const __grid_constant__ CUtensorMap A,
        const __grid_constant__ CUtensorMap B, const __grid_constant__ CUtensorMap C, int tiles, int steps) {
    __shared__ unsigned long long full[2], empty[2];
    __shared__ __align__(1024) short a[2][64 * 16], b[2][8 * 16];
    __shared__ __align__(128) float out[64][8];
    int t = threadIdx.x, row = 64 * blockIdx.x, turn = 0;
    if (t < 2) { INIT(&full[t], 1); INIT(&empty[t], 1); }
    __syncthreads();
    if (t == 128)
        for (; turn < tiles * steps; turn++) {
            int s = turn % 2, k = turn % steps * 16;
            WAIT(&empty[s], turn / 2 % 2 ^ 1);  // producer's wait
            EXPECT(&full[s], 2304);  // expect
            LOAD(a[s], A, k, row, &full[s]);  // load A
            LOAD(b[s], B, k, turn / steps * 8, &full[s]);  // load B
        }
    if (t >= 128) return;
    for (int tile = 0; tile < tiles; tile++) {
        float c[4] = {};
        for (int step = 0; step < steps; step++, turn++) {
            WAIT(&full[turn % 2], turn / 2 % 2);  // consumer's wait
            FENCE(c);  // fence
            MULTIPLY(c, DESCRIBE(a[turn % 2]), DESCRIBE(b[turn % 2]));  // multiply
            COMMIT();  // commit
            FINISH(c, 1);
            if (t == 0 && step > 0) ARRIVE(&empty[turn % 2 ^ 1]);
        }
        FINISH(c, 0);
        if (t == 0) ARRIVE(&empty[turn % 2 ^ 1]);
        if (t == 0) ASM("cp.async.bulk.wait_group.read 0;");
        ASM("bar.sync 1, 128;");
        for (int e = 0; e < 4; e++)
            out[t / 32 * 16 + t % 32 / 4 + e / 2 * 8][t % 4 * 2 + e % 2] = c[e];  // write
        ASM("fence.proxy.async;");
        ASM("bar.sync 2, 128;");
        if (t == 0) STORE(C, tile * 8, row, out);  // store
    }
    if (t == 0) ASM("cp.async.bulk.wait_group 0;");
}"""
)


def small(shape, dtype):
    return RNG.integers(-3, 4, shape).astype(dtype)


def matmul_arguments(m=100, n=20, k=72):
    a, b, c = small((m, k), np.float16), small((n, k), np.float16), np.zeros((m, n), np.float32)
    return (a, (64, 16), 32), (b, (8, 16), 32), (c, (64, 8)), -(-n // 8), -(-k // 16)


def reference(A, B, C, tiles, steps):
    C[0][...] = A[0].astype(np.float32) @ B[0].T.astype(np.float32)


def test_a_product_with_a_producer_warp_is_right_beyond_every_edge():
    kernel, arguments = build(MATMUL, 2, 160, H100), matmul_arguments()
    assert "matches" in str(kernel.check(*arguments, against=reference))
    kernel(*arguments)
    (a, *_), (b, *_), (c, *_), *_ = arguments
    np.testing.assert_array_equal(c, a.astype(np.float32) @ b.T.astype(np.float32))
    assert kernel.compile().arch == "sm_90a"


def test_copies_and_products_agree_on_a_swizzle_that_starts_within_its_pattern():
    kernel = build(MATMUL.replace("__align__(1024)", "__align__(128)"), 2, 160, H100)
    report = str(kernel.check(*matmul_arguments(), against=reference))
    assert (
        "matches" in report
        and "a tile in a has a 32-byte swizzle and is not on a 256-byte boundary" in report
    )


def test_a_profile_counts_the_boxes_and_the_products():
    profile = build(MATMUL, 2, 160, H100).profile(*matmul_arguments(128, 16, 64))
    sectors = {one.buffer: one.sectors for one in profile.accesses if one.scope == "global"}
    assert sectors == {"A": 2 * 128 * 64 * 2 // 32, "B": 2 * 16 * 64 * 2 // 32, "C": 128 * 16 * 4 // 32}
    assert profile.flops == 2 * 128 * 16 * 64
    assert not any("waits" in note for note in profile.notes)


# What to replace, with what, the kind of fault, the comment on its line, and words of its message.
MISTAKES = {
    "no wgmma.fence": ("FENCE(c);  //", "//", "missing fence", "multiply", "put wgmma.fence"),
    "a change with no fence after it": (
        "FENCE(c);  // fence",
        "if (turn == 0) FENCE(c); FINISH(c, 0); c[0] *= 2;",
        "missing fence",
        "multiply",
        "on a register that line",
    ),
    "an accumulator read early": (
        "COMMIT();  //",
        "COMMIT(); c[1] *= c[0];  //",
        "wgmma in flight",
        "commit",
        "may still be running",
    ),
    "no commit": ("COMMIT();  //", "//", "tile in use", "load A", "wgmma.commit_group"),
    "a tile read before its wait": (
        "WAIT(&full[turn % 2], turn / 2 % 2);",
        "if (turn < 1) WAIT(full, 0);",
        "copy in flight",
        "multiply",
        "wait for the copy's mbarrier",
    ),
    "only one warp waits": (
        "WAIT(&full[",
        "if (t < 32) WAIT(&full[",
        "copy in flight",
        "multiply",
        r"thread \(32, 0, 0\)",
    ),
    "a stage released early": ("FINISH(c, 1);", "FINISH(c, 2);", "tile in use", "load A", "wgmma on line"),
    "a producer that does not wait": (
        "WAIT(&empty[s], turn / 2 % 2 ^ 1);",
        "",
        "copy in flight",
        "load A",
        "may still be filling",
    ),
    "a tile rewritten during its store": (
        'ASM("cp.async.bulk.wait_group.read 0;")',
        "",
        "tile in use",
        "write",
        "bulk store on line",
    ),
    "no barrier after that wait": (
        'ASM("bar.sync 1, 128;");',
        "",
        "tile in use",
        "write",
        "and then a barrier",
    ),
    "no proxy fence": ('ASM("fence.proxy.async;");', "", "missing fence", "store", "fence.proxy.async"),
    "a proxy fence in one thread": (
        'ASM("fence.proxy.async;");',
        'if (t == 0) ASM("fence.proxy.async;");',
        "missing fence",
        "store",
        "no fence.proxy.async",
    ),
    "no barrier before the store": ('ASM("bar.sync 2, 128;");', "", "race", "store", "starts a bulk store"),
    "too many bytes": (
        "2304",
        "2320",
        "never finishes",
        "consumer's wait",
        "expects 2,320 bytes, and copies bring 2,304",
    ),
    "the bytes of one copy": ("2304", "2048", "copy in flight", "multiply", "bytes of all its copies"),
    "too many arrivals": (
        "INIT(&empty[t], 1)",
        "INIT(&empty[t], 4)",
        "never finishes",
        "producer's wait",
        "1 of its 4 arrivals",
    ),
    "too few arrivals": (
        "if (t == 0 && step > 0) ARRIVE(&empty[turn % 2 ^ 1]);",
        "ARRIVE(empty);  // all",
        "never finishes",
        "all",
        "gets 128",
    ),
    "the wrong parity": (
        "turn / 2 % 2 ^ 1",
        "turn / 2 % 2",
        "never finishes",
        "producer's wait",
        r"phase 0 \(parity 0\)",
    ),
    "no barrier after init": ("__syncthreads();", "", "race", "producer's wait", "writes it on line"),
    "no init": ("INIT(&full[t], 1);", "", "uninitialized", "expect", "mbarrier.init"),
    "a warp that leaves": (
        "t >= 128) return",
        "t >= 96) return",
        "divergent warp",
        "fence",
        "divergent warpgroup",
    ),
    "a warp that skips": (
        "FENCE(c);  //",
        "if (t < 96 || turn == 0) FENCE(c);  //",
        "divergent warp",
        "fence",
        "same warpgroup",
    ),
    "descriptors that differ": (
        "DESCRIBE(b[turn % 2])",
        "DESCRIBE(b[t / 64])",
        "divergent warp",
        "multiply",
        "another descriptor",
    ),
    "a tile with no alignment": ("__align__(1024) ", "", "misaligned", "load A", "128-byte boundary"),
    "a box between chunks": ("A, k, row", "A, k + 1, row", "misaligned", "load A", "16-byte boundary"),
    "a box beyond its tile": (
        "LOAD(b[s]",
        "LOAD(b[1] + 64",
        "out of bounds",
        "load B",
        "outside its 256 elements",
    ),
    "a store left in flight": (
        'ASM("cp.async.bulk.wait_group 0;")',
        "",
        "copy in flight",
        "store",
        "ends while",
    ),
    "a load left in flight": (
        "turn < tiles * steps",
        "turn <= tiles * steps",
        "copy in flight",
        "load A",
        "ends while",
    ),
    "a map that is none": (
        "LOAD(a[s], A,",
        "LOAD(a[s], ((char*)&A)[64],",
        "tensor map",
        "load A",
        "is not one",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_each_mistake_is_a_fault_on_its_line(name):
    old, new, kind, comment, words = MISTAKES[name]
    assert MATMUL.count(old) == 1
    source = MATMUL.replace(old, new)
    with pytest.raises(Fault, match=words) as caught:
        build(source, 2, 160, H100).simulate(*matmul_arguments())
    assert caught.value.kind == kind and caught.value.fix
    assert source.split("\n")[caught.value.line - 1].endswith(f"// {comment}"), caught.value


@pytest.mark.parametrize("value", [np.ones((8, 8), np.float16), (None, (8, 8)), ((8, 8), 0), None])
def test_a_tensor_map_takes_an_array_and_a_box(value):
    with pytest.raises(
        wb.Error, match=r"'A' does not describe a tensor map.\nFix: pass \(array, box, swizzle\)"
    ):
        build(MATMUL, 2, 160, H100)(value, *matmul_arguments()[1:])


def test_a_tensor_map_keeps_to_the_drivers_limits():
    with pytest.raises(wb.Error, match="pad the rows to a multiple of 16 bytes"):
        build(MATMUL, 2, 160, H100)(*matmul_arguments(k=20))


# One product, of operands that the test has laid out.
PRODUCT = r"""
__global__ void k(const uint4* image, const unsigned* a, unsigned* d,
                  unsigned long long of_a, unsigned long long of_b) {
    __shared__ __align__(1024) uint4 tiles[1024];
    int t = threadIdx.x;
    unsigned c[4], words[4];
    unsigned long long base = (__cvta_generic_to_shared(tiles) & 0x3ffff) >> 4;
    for (int i = t; i < 1024; i += 128) FILL;
    for (int e = 0; e < 4; e++) c[e] = d[4 * t + e], words[e] = a[4 * t + e];
    asm volatile("cp.async.wait_all;" PROXY ::: "memory");
    __syncthreads();
    asm volatile("wgmma.fence.sync.aligned;" TEXT ";wgmma.commit_group.sync.aligned;" CHANGE
                 "wgmma.wait_group.sync.aligned 0;"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]),
                   "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
                 : "l"(of_a + base), "l"(of_b + base) : "memory");
    for (int e = 0; e < 4; e++) d[4 * t + e] = c[e];
}"""
IN_REGISTERS, IN_SHARED = "{%4, %5, %6, %7}", "%8"
ASYNC_FILL = """asm volatile("cp.async.ca.shared.global [%0], [%1], 16;"
    :: "r"((unsigned)__cvta_generic_to_shared(tiles + i)), "l"(image + i))"""


def run_product(types, a, b, c, options, swizzle=0, majors=(True, True), a_operand=IN_SHARED, **changes):
    """`a` is over (m, k) and `b` over (n, k). It gives the 64 x 8 result."""
    image, descriptors = np.zeros(16384, np.uint8), []
    for start, matrix, is_k_major in zip((0, 12288), (a, b), majors):
        leading, stride = (2048, 1024) if swizzle else (128, 256)
        descriptors.append(descriptor := MatrixDescriptor(start, leading, stride, swizzle))
        image.view(matrix.dtype)[
            descriptor.operand(len(matrix), matrix.itemsize, is_k_major) // matrix.itemsize
        ] = matrix
    t, e = np.ogrid[:128, :4]
    rows = t // 32 * 16 + t % 32 // 4
    totals, words = (
        (rows + e // 2 * 8, t % 4 * 2 + e % 2),
        a.view(np.uint32)[rows + e % 2 * 8, t % 4 + e // 2 * 4],
    )
    text = f"wgmma.mma_async.sync.aligned.m64n8k{a.shape[1]}.{types}"
    text += f" {{%0, %1, %2, %3}}, {a_operand}, %9, {options}"
    parts = {
        "TEXT": f'"{text}"',
        "FILL": "tiles[i] = image[i]",
        "PROXY": '"fence.proxy.async;"',
        "CHANGE": "",
    }
    source, d, result = PRODUCT, c[totals].copy(), np.empty_like(c)
    for name, part in (parts | changes).items():
        source = source.replace(name, part)
    build(source, 1, 128, H100).simulate(
        image.view(np.uint32), words.copy(), d.view(np.uint32), *(one.bits for one in descriptors)
    )
    result[totals] = d
    return result


def operands(a_type=np.float16, b_type=None, total=np.float32):
    k = 32 // np.dtype(a_type).itemsize
    a, b, c = small((64, k), a_type), small((8, k), b_type or a_type), small((64, 8), total)
    return a, b, c, a.astype(float) @ b.astype(float).T


@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
@pytest.mark.parametrize("transposes", [0, 1])
def test_operands_may_have_each_swizzle_and_either_major(swizzle, transposes):
    a, b, c, product = operands()
    options, majors = f"1, 1, 1, {transposes}, {transposes}", (not transposes,) * 2
    np.testing.assert_array_equal(run_product("f32.f16.f16", a, b, c, options, swizzle, majors), c + product)


@pytest.mark.parametrize("a_operand", [IN_SHARED, IN_REGISTERS], ids=["shared", "registers"])
@pytest.mark.parametrize(
    ("types", "dtypes", "options", "kept", "sign"),
    [
        ("f32.tf32.tf32", (np.float32,), "1, -1, 1", 1, -1),
        ("f32.e4m3.e5m2", (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2), "0, -1, -1", 0, 1),
        ("s32.u8.s8", (np.uint8, np.int8, np.int32), "1", 1, 1),
    ],
)
def test_each_type_multiplies_with_its_scales(types, dtypes, options, kept, sign, a_operand):
    a, b, c, product = operands(*dtypes)
    result = run_product(types, a, b, c, options, a_operand=a_operand)
    np.testing.assert_array_equal(result, kept * c + sign * product)


def test_tf32_ignores_the_low_bits_of_a_float():
    a, b, c, product = operands(np.float32)
    np.testing.assert_array_equal(
        run_product("f32.tf32.tf32", a * np.float32(1 + 2**-12), b, c, "0, 1, 1"), product
    )


@pytest.mark.parametrize("fill", ["tiles[i] = image[i]", ASYNC_FILL], ids=["plain", "cp.async"])
def test_a_tile_that_threads_fill_needs_a_proxy_fence(fill):
    a, b, c, product = operands()
    arguments = "f32.f16.f16", a, b, c, "0, 1, 1, 0, 0"
    np.testing.assert_array_equal(run_product(*arguments, FILL=fill), product)
    with pytest.raises(Fault, match=r"wrote with no fence\.proxy\.async since"):
        run_product(*arguments, FILL=fill, PROXY="")


@pytest.mark.parametrize(
    ("register", "words"), [("%4", "writes a register"), ("%0", "writes an accumulator")]
)
def test_the_registers_of_a_product_in_flight_may_not_change(register, words):
    a, b, c, _ = operands()
    with pytest.raises(Fault, match=words):
        run_product(
            "f32.f16.f16", a, b, c, "1, 1, 1, 0", a_operand=IN_REGISTERS, CHANGE=f'"mov.b32 {register}, 0;"'
        )


def test_a_bulk_copy_with_no_map_goes_both_ways():
    source = (
        HELPERS
        + r"""__global__ void k(const int* in, int* out) {
        __shared__ __align__(16) int tile[40];
        __shared__ unsigned long long full;
        INIT(&full, 1);
        EXPECT(&full, 160);
        ASM("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], 160, [%2];",
            AT(tile), "l"(in + 40 * blockIdx.x), AT(&full));
        WAIT(&full, 0);
        ASM("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 160; cp.async.bulk.commit_group;"
            "cp.async.bulk.wait_group 0;", "l"(out + 40 * (2 - blockIdx.x)), AT(tile));
    }"""
    )
    x, out = small((3, 40), np.int32), np.zeros((3, 40), np.int32)
    build(source, 3, 1, H100).simulate(x, out)
    np.testing.assert_array_equal(out, x[::-1])


@pytest.mark.parametrize(
    ("taken", "words"), [(232, None), (240, "would need 66,560"), (160, None), (32, "cannot go up")]
)
def test_warpgroups_trade_only_the_registers_that_their_block_has(taken, words):
    source = f"""__global__ void __launch_bounds__(384, 1) k() {{
        if (threadIdx.x < 256) asm volatile("setmaxnreg.inc.sync.aligned.u32 {taken};");
        else asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    }}"""
    kernel = build(source, 1, 384, H100)
    if words is None:
        assert "No faults" in str(kernel.simulate())
    else:
        with pytest.raises(Fault, match=words):
            kernel.simulate()
