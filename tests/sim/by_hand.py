"""Final IR written by hand, so that the simulator is tested apart from the compiler."""

from workbench import ir
from workbench.ir import FLOAT32, Allocate, Barrier, Store, loop
from workbench.targets import GPU_AXES

BX, BY, BZ, TX, TY, TZ = (ir.Var(axis, ir.INDEX, ir.ZERO, None, ir.Role.GPU) for axis in GPU_AXES)


def tensor(name, *shape, dtype=FLOAT32):
    return ir.buffer(name, dtype, shape)


def shared(name, *shape, dtype=FLOAT32):
    return ir.buffer(name, dtype, shape, "shared")


def local(name, *shape, dtype=FLOAT32):
    return ir.buffer(name, dtype, shape, "local")


def number(value):
    return ir.const(value, FLOAT32)


def counter(name, stop):
    return ir.variable(name, 0, stop)


def temporary(name, dtype=ir.INDEX):
    return ir.Var(name, dtype, role=ir.Role.TEMPORARY)


def when(condition, *body):
    return ir.If(condition, body)


def kernel(params, *body, grid=(1,), block=(32,), **options):
    grid, block = (tuple(map(ir.as_index, (*dims, 1, 1)[:3])) for dims in (grid, block))
    return ir.Function("kernel", tuple(params), body, grid=grid, block=block, **options)


def add(n, threads=256):
    a, b, out = (tensor(name, n) for name in ("a", "b", "out"))
    i = BX * threads + TX
    sizes = [n] if isinstance(n, ir.Var) else []
    body = when(i < n, Store(out[i], a[i] + b[i]))
    return kernel([a, b, out, *sizes], body, grid=[(n + threads - 1) // threads], block=[threads])


def transpose(n, pad=0, barrier=True):
    a, out, tile = tensor("a", n, n), tensor("out", n, n), shared("tile", 32, 32 + pad)
    step = counter("step", 4)
    row = step * 8 + TY
    return kernel(
        [a, out],
        Allocate(tile),
        loop(step, Store(tile[row, TX], a[BY * 32 + row, BX * 32 + TX])),
        *[Barrier()] * barrier,
        loop(step, Store(out[BX * 32 + row, BY * 32 + TX], tile[TX, row])),
        grid=(n // 32, n // 32),
        block=(32, 8),
    )


def matmul(m, n, depth, barriers=(True, True)):
    """16 x 16 threads, with both tiles in shared memory."""
    a, b, out = tensor("a", m, depth), tensor("b", depth, n), tensor("out", m, n)
    a_tile, b_tile, total = shared("a_tile", 16, 16), shared("b_tile", 16, 16), local("total")
    step, k = counter("step", depth // 16), counter("k", 16)
    i, j = BY * 16 + TY, BX * 16 + TX
    return kernel(
        [a, b, out],
        *map(Allocate, (a_tile, b_tile, total)),
        Store(total[()], number(0)),
        loop(
            step,
            Store(a_tile[TY, TX], a[i, step * 16 + TX]),
            Store(b_tile[TY, TX], b[step * 16 + TY, j]),
            *[Barrier()] * barriers[0],
            loop(k, Store(total[()], total[()] + a_tile[TY, k] * b_tile[k, TX])),
            *[Barrier()] * barriers[1],
        ),
        Store(out[i, j], total[()]),
        grid=(n // 16, m // 16),
        block=(16, 16),
    )
