"""Tensor-core instructions. The layouts here are written from the PTX manual's formulas."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.ptx_runs import fault_of, launch
from workbench.targets import H100

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}
SUB_BYTE = {"s4": 4, "u4": 4, "b1": 1}
LANE = np.arange(32)[:, None]
GROUP, MEMBER = LANE >> 2, LANE % 4


def small(kind, *shape, seed=0):
    low, high = (0, 2) if kind == "b1" else (0, 16) if kind[0] == "u" else (-4, 5)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape)


def as_registers(elements, kind):
    """Each lane's elements, as the bytes of its registers."""
    if kind not in SUB_BYTE:
        return np.ascontiguousarray(elements.astype(DTYPES[kind])).view(np.uint8)
    bits = elements[..., None] >> np.arange(SUB_BYTE[kind]) & 1
    return np.packbits(bits.reshape(32, -1), axis=1, bitorder="little")


def run_mma(opcode, a, b, c):
    """Run one `mma` on the registers' bytes, and return those of the result."""
    d_kind, _, _, c_kind = (part for part in opcode.split(".") if part in DTYPES | SUB_BYTE)
    word, letter, size = ("double", "d", 8) if d_kind == "f64" else ("int", "r", 4)
    d = np.zeros(
        (32, c.shape[1] * np.dtype(DTYPES[d_kind]).itemsize // np.dtype(DTYPES[c_kind]).itemsize), np.uint8
    )
    counts, numbers = [x.shape[1] // size for x in (d, a, b, c)], iter(range(99))
    lists = ", ".join("{" + ",".join(f"%{next(numbers)}" for _ in range(n)) + "}" for n in counts)
    outs, *ins = (
        ", ".join(f'"{"=" * (x == "d")}{letter}"((({word}*){x})[threadIdx.x * {n} + {i}])' for i in range(n))
        for x, n in zip("dabc", counts)
    )
    source = f"""__global__ void k(void* d, void* a, void* b, void* c) {{
        asm("mma.sync.aligned.{opcode} {lists};" : {outs} : {", ".join(ins)}); }}"""
    launch(source, 1, 32, d, a, b, c, target=H100)
    return d.view(DTYPES[d_kind])


def by_the_manual(m, k, kind):
    """The (rows, columns) of each lane's elements of a, b and c."""
    run = max(32 // SUB_BYTE[kind] if kind in SUB_BYTE else 4 // np.dtype(DTYPES[kind]).itemsize, 1)
    a, b, c = np.arange(m * k // 32), np.arange(k // 4), np.arange(m // 4)
    down, right = (a // run % 2, a // run // 2) if m == 16 else (0, a // run)
    return (
        (GROUP + 8 * down, MEMBER * run + a % run + 4 * run * right),
        (MEMBER * run + b % run + 4 * run * (b // run), GROUP),
        (GROUP + 8 * (c >> 1), 2 * MEMBER + (c & 1)),
    )


@pytest.mark.parametrize(
    ("m", "k", "types"),
    [
        (16, 8, "f16.f16.f16.f16"),
        (16, 16, "f32.f16.f16.f32"),
        (16, 8, "f32.bf16.bf16.f32"),
        (16, 4, "f32.tf32.tf32.f32"),
        (16, 8, "f32.tf32.tf32.f32"),
        (8, 4, "f64.f64.f64.f64"),
        (16, 16, "f64.f64.f64.f64"),
        (16, 32, "f32.e4m3.e5m2.f32"),
        (8, 16, "s32.s8.u8.s32"),
        (16, 32, "s32.u8.s8.s32"),
        (16, 64, "s32.s4.u4.s32"),
        (8, 128, "s32.b1.b1.s32.xor.popc"),
        (16, 256, "s32.b1.b1.s32.and.popc"),
    ],
)
def test_mma_multiplies_in_each_shape_and_type(m, k, types):
    kinds = types.split(".")[1:4]
    a, b, c = small(kinds[0], m, k), small(kinds[1], k, 8, seed=1), small(kinds[2], m, 8, seed=2)
    places = by_the_manual(m, k, kinds[0])
    registers = (as_registers(x[at], kind) for x, at, kind in zip((a, b, c), places, kinds))
    expected = c + ((a[:, :, None] ^ b).sum(1) if "xor" in types else a @ b)
    np.testing.assert_array_equal(run_mma(f"m{m}n8k{k}.row.col.{types}", *registers), expected[places[2]])


@pytest.mark.parametrize("form", ["row.col.f32.f16.f16.f32", "col.row.f32.f16.f16.f16"])
def test_m8n8k4_on_float16_is_four_products(form):
    a, b, c = small("f16", 4, 8, 4), small("f16", 4, 4, 8), small("f16", 4, 8, 8)
    which, upper, four, eight = GROUP % 4, 4 * (LANE >= 16), np.arange(4), np.arange(8)
    wide = which, (LANE & 1) + (eight & 2) + upper, (eight & 4) + (LANE & 2) + (eight & 1)
    if form.startswith("row"):
        held = a[which, MEMBER + upper, four], b[which, four, MEMBER + upper], c[wide]
    else:
        held = a[which, four + upper, MEMBER], b[which, MEMBER, four + upper], c[which, MEMBER + upper, eight]
    registers = map(as_registers, held, form.split(".")[3:])
    np.testing.assert_array_equal(run_mma(f"m8n8k4.{form}", *registers), (a @ b + c)[wide])


@pytest.mark.parametrize(("option", "expected"), [("satfinite.", 2**31 - 1), ("", 16 * 127**2 - 2**31 - 1)])
def test_integer_sums_wrap_or_saturate(option, expected):
    a, c = as_registers(np.full((32, 4), 127), "s8"), as_registers(np.full((32, 2), 2**31 - 1), "s32")
    assert (run_mma(f"m8n8k16.row.col.{option}s32.s8.s8.s32", a, a.copy(), c) == expected).all()


def test_tf32_ignores_the_low_bits_of_its_inputs():
    a, b, c = (as_registers(np.full((32, n), x), "f32") for n, x in ((2, 1 + 3 * 2**-11), (1, 1), (4, 0)))
    assert (run_mma("m16n8k4.row.col.f32.tf32.tf32.f32", a, b, c) == 4 + 2**-8).all()


@pytest.mark.parametrize(("count", "trans"), [(1, ""), (2, ".trans"), (4, ""), (4, ".trans")])
def test_ldmatrix_stmatrix_and_movmatrix_move_rows(count, trans):
    registers = "{" + ",".join(f"%{i}" for i in range(count)) + "}"
    operands = ", ".join(f'"+r"(r[{i}])' for i in range(count))
    source = f"""__global__ void k(const int4* x, int4* held, int4* back, int* moved) {{
        __shared__ int4 from[32], to[32];
        int lane = threadIdx.x, r[4] = {{}}, row = lane < {8 * count} ? lane : 9999;
        from[lane] = x[lane]; to[lane] = int4();
        __syncwarp();
        asm volatile("ldmatrix.sync.aligned.m8n8.x{count}{trans}.shared.b16 {registers}, [%{count}];"
            : {operands} : "r"((int)__cvta_generic_to_shared(from + row)) : "memory");
        asm volatile("stmatrix.sync.aligned.x{count}{trans}.m8n8.b16 [%{count}], {registers};"
            : {operands} : "l"(to + row) : "memory");
        asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(moved[lane]) : "r"(r[0]));
        __syncwarp();
        held[lane] = make_int4(r[0], r[1], r[2], r[3]); back[lane] = to[lane];
    }}"""
    x = np.arange(256, dtype=np.uint16).reshape(4, 8, 8)
    held, back, moved = (np.zeros(shape, np.uint16) for shape in ((8, 4, 4, 2), (4, 8, 8), (8, 8)))
    launch(source, 1, 32, *(array.view(np.int32) for array in (x, held, back, moved)), target=H100)
    matrices = x.transpose(0, 2, 1) if trans else x
    np.testing.assert_array_equal(held.transpose(2, 0, 1, 3).reshape(4, 8, 8)[:count], matrices[:count])
    np.testing.assert_array_equal(back, x * (np.arange(4) < count)[:, None, None])
    np.testing.assert_array_equal(moved, matrices[0].T)


PARTLY_FILLED = r"""__global__ void k(float* out, int a_rows, int b_rows, int out_rows, int shift) {
    __shared__ alignas(16) short a[17][8], b[8][8];
    int lane = threadIdx.x, p, q, r;
    for (int i = lane; i < 8 * a_rows; i += 32) a[i / 8][i % 8] = 0x3c00;
    for (int i = lane; i < 8 * b_rows; i += 32) b[i / 8][i % 8] = 0x3c00;
    __syncwarp();
    asm("ldmatrix.sync.aligned.m8n8.x2.b16 {%0,%1}, [%2];" : "=r"(p), "=r"(q) : "l"(a[lane] + shift)); //a
    asm("ldmatrix.sync.aligned.m8n8.x1.trans.b16 {%0}, [%1];" : "=r"(r) : "l"(b[lane])); //b
    float d[4] = {};
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(p), "r"(q), "r"(r));
    for (int i = 0; i < 4; i++)
        if (int row = lane / 4 + i / 2 * 8; row < out_rows) out[row * 8 + lane % 4 * 2 + i % 2] = d[i];
}"""


def test_an_uninitialized_row_poisons_only_the_results_that_it_feeds():
    out = np.zeros((11, 8), np.float32)
    launch(PARTLY_FILLED, 1, 32, out, 11, 8, 11, 0)
    assert (out == 8).all()
    assert fault_of(PARTLY_FILLED.replace("//a", "// here"), 1, 32, out, 10, 8, 11, 0).element[0] == 10
    assert fault_of(PARTLY_FILLED.replace("//b", "// here"), 1, 32, out, 11, 7, 11, 0).element[0] == 7


def test_ldmatrix_needs_aligned_rows_and_a_whole_warp():
    source, out = PARTLY_FILLED.replace("//a", "// here"), np.zeros((16, 8), np.float32)
    assert fault_of(source, 1, 32, out, 16, 8, 16, 4).kind == "misaligned"
    assert fault_of(source, 1, 24, out, 16, 8, 16, 0).kind == "divergent warp"
