"""NumPy's operations on whole arrays, beside NumPy running the same code."""

import functools
import itertools

import numpy as np
import pytest

import workbench as wb
from tests.support import array_cases as cases

# Each line has several results, since building a kernel takes longer than tracing one.
ANY_SIZE = cases.listed("""
X + v, 2 - X, X * u[:, None], X / Z, K // 3, K % U, X**2, 2**H, -K, +X, abs(K), ~B, B & (X > 0), U >> 2
X == Z, K < U, v + np.float64(1), np.float32(2) * K, H * 0.1 + 1, X[0, 0] * T, divmod(K, 7)[1], X / X.shape[1]
X.astype('int32'), Z.astype(np.float16), K.astype(bool), np.add(K, K, dtype='int32'), np.multiply.outer(u, v)
np.where(B, X, 0), np.where(X > 0, 1, 0.5), np.clip(X, -1, v), X.clip(min=0), np.clip(K, None, 5), X.round(1)
np.select([X > 1, B], [K, X], -1), np.nan_to_num(1 / X * K), np.isclose(X, Z), np.sinc(X), np.round(K, -1)
wb.exp(X), wb.sigmoid(X), wb.sigmoid(U), wb.erf(X), wb.rsqrt(abs(X)), wb.where(B, K, 0), wb.maximum(X, v)
wb.sum(X, axis=1), wb.max(X, 0), wb.argmin(X), X * wb.sqrt(2.0), wb.clip(X, 0, 1), wb.isnan(X)
X[1], X[-1, 1:], X[:, ::2], X[::-1, -2::-3], X[1:-1, None, ..., 2], T[..., -1], X[:100, -100:3], X[3:1],
    X[...]
X.sum().sum(0), X.max().argmax(-1, keepdims=True), np.any(X[0, 0], axis=0), v.min().max(-1)
Y = X[0, 0, ...].copy(); Y[Y > -9] = 1; V = X + 0; V[X[0, 0] > -9] = v; V[X[0, 0] > 9] = 0; Y, V
Y = X[0, 0, ...].copy(); V = Y; V += 1; Y[...] *= 2; Y[..., None] -= v[0]; Y[None][0] += 3; Y, V
Y = wb.zeros(()); V = Y; Y += 1; Y += v[0]; A = np.array(2.0, like=v); C = A; A += 1; A *= v[1]; V, C
Y = np.where(v[0] > 0, v[1], 2).copy(); Y[...] += 1; Y[...] *= Y; Y[v[2] > -9] = Y + 1; Y
s = X.sum(); t = s.T; r = s.reshape(()); c = s.copy(); d = c; t += 1; r += 2; c += 3; s, t, r, c, d
Y = (v[:1] / 0).reshape(()); np.nan_to_num(Y, False, 1.0, 2.0, 3.0); Y, np.append(v, 0), np.append(K, 1)
np.interp(v, [-2, -1, 0, 1, 2], [np.inf, np.inf, 0, -np.inf, 1]), np.nansum(v[0]), v[0].sum(where=v[1] > 0)
np.select([B], [U], -3), np.select([B], [300], K), np.select([B], [0.1], H), np.select([B], [1], 2.5)
B.all() ** 2, B**2, B[0, 0, ...] ** 2, np.clip(B, 2.0, X), np.clip(K, U, H), np.clip(B, -3, K)
X - X[:1], X * X[:, -1:], X[:1] + X[-1:], X[1:2] @ W, np.broadcast_to(X[:1], X.shape)
X[1:] - X[:-1], X[:, : X.shape[1] // 2], X[X.shape[0] - 1], X[-3:] + X[:3], T[1][2][3], X[2:0:-1],
    X[0, 0][None]
X[I], X[:, I], X[I, I], X[I[:, None], I], T[:, I, I], T[0, :, I], T[I % 2, :, I], T[:, I, ..., I],
    X[I, None, I]
X[[0, 2, -1]], X[np.array([[1], [3]]), [0, 5]], X[I[0]], X[I[1], 1:], X[[I[0], 1]], X[[]], X[1, I],
    T[None, 1, :, I]
X[wb.arange(X.shape[0]), X.argmax(1)], X[wb.arange(X.shape[0]) - 1], v[U % 4], X[wb.arange(3) * 1, ::-1][::-1]
np.take(X, I, 1), X.take([1, 7]), np.take(v, K, mode='wrap'), np.take(v, K, mode='clip'),
    np.take(X, 2, axis=0)
np.take_along_axis(X, X.argmax(1, keepdims=True), 1), np.take_along_axis(X, I[None], 1),
    np.take_along_axis(X, I, None)
X.T, T.mT, T.transpose(1, 2, 0), T.transpose((2, 0, 1)), T.swapaxes(0, -1), np.moveaxis(T, (0, 1), (-1, 0))
X.reshape(-1), T.reshape(-1, T.shape[2]), X.reshape(X.shape[::-1]), X.reshape(X.shape[0], 2, -1), X.T.ravel()
T.flatten('F'), X[None, :, None].squeeze((0, 2)), np.expand_dims(X, (0, -1)), np.atleast_3d(v),
    X.sum().reshape(1, 1)
np.broadcast_to(v, (2, 1, v.size)), np.broadcast_arrays(u[:, None], v)[0], windows(X, 3, 1),
    windows(X, (2, 3))[::2]
X.sum(), X.sum(0), T.sum((0, -1), keepdims=True), K.sum(1), U.prod(0), B.sum(), K.sum(dtype='int8'),
    H.sum(1), X.sum(())
X.max(), K.min(0), B.max(1), T.argmax(), X.argmin(1, keepdims=True), B.any(0), X.all(), np.ptp(X, 1),
    X.max(1, initial=2)
X.mean(), K.mean(0), H.mean(1), T.var((1, 2)), X.std(0, ddof=1), U.var(), np.count_nonzero(K > 0, axis=1),
    X.sum(0, where=B)
np.add.reduce(X), np.maximum.reduce(X, 1), np.logical_or.reduce(B, None), np.average(X, 1, abs(v) + 1),
    np.trace(X, 1)
np.nansum(np.sqrt(X), 0), np.nanmean(np.sqrt(X)), X.sum() * 2 + X.max(), np.sqrt((X * X).mean()),
    X.prod(1, initial=2)
np.linalg.norm(X), np.linalg.norm(K, axis=1), np.linalg.norm(X, 1), np.linalg.norm(X, np.inf, 0),
    np.linalg.norm(v, 3)
X @ W, T @ W, X @ v, u @ T, v @ v, T @ T.mT, K @ K.T, B @ B.T, H @ H.T, K @ W, np.dot(T, W), X.dot(2),
    np.inner(X, X)
np.tensordot(T, X), np.tensordot(X, T, (0, 1)), np.outer(u, X), np.vecdot(T, v), np.vecdot(X, Z, axis=0),
    np.vdot(X, X)
np.einsum('ij,jk->ik', X, W), np.einsum('ba', X), np.einsum('...j,j', T, v), np.einsum('ii->i', X @ X.T),
    np.einsum('ij->', K)
np.einsum('i,ij,jk->k', u, X, W), np.einsum('ij,kl->ik', X, W), np.einsum(X, [0, 1], v, [1]),
    np.einsum('ij,ij->j', X, X[:1])
np.convolve(v, [1, 2, 4]), np.convolve(v, v[:4], 'same'), np.correlate(v, v[:3]),
    np.correlate(v, v[:2], 'full')
np.concatenate([X, K, v[None]]), np.concatenate([X, X[:, :0], Z], -1), np.concatenate([X, [1, 2]], None),
    np.stack([X, Z], 1)
np.hstack([v, 1, u]), np.vstack([v, X]), np.dstack([X, X]), np.column_stack([u, X]), np.append(v, u),
    np.stack([X.min(), 2])
*np.split(X, 2, 1), *np.split(X, [1, 3]), *np.array_split(X, 3), *np.hsplit(X, 2), *T
np.pad(X, 1), np.pad(K, ((0, 2), (1, 0)), constant_values=7),
    np.pad(X, (1, 2), constant_values=((1, 2), (3, 4)))
np.pad(X, 2, 'edge'), np.pad(X, 2, 'reflect'), np.pad(v, 15, 'reflect'), np.pad(X, (2, 9), 'symmetric'),
    np.pad(X, 7, 'wrap')
np.tril(X), np.triu(T, 1), np.tril(v, -1), X.diagonal(-1), np.diagonal(T, 1, 2, 0), np.diag(v, -2),
    np.diag(X, 1)
np.flip(X), np.fliplr(X), np.rot90(X), np.roll(X, 2), np.roll(X, (1, -7), (0, 1)), X.repeat(2, 1),
    np.tile(X, (2, 1, 3))
np.diff(X), np.diff(K, 2, 0), np.diff(B), np.diff(v, prepend=0), *np.meshgrid(u, v), np.repeat(I, [1, 0, 2])
np.zeros_like(K), np.ones_like(X, bool), np.full_like(K, 3.7), wb.zeros(X.shape), wb.full((2, v.size), v),
    wb.full(3, 7, 'uint8')
wb.arange(v.size), wb.arange(v.size, 0, -2), wb.arange(0, 1, 0.25), wb.arange(3, dtype='float32'),
    v[0] + np.ndim(v) + np.size(v)
i = wb.arange(u.size); i[:, None] >= i, (i * 2**62 * 4 + i) // 3, i // (i - 1), (i * 100).astype('int8') > 0,
    u[i // 2]
W * [1, 2, 3], W - np.array([0.5, -0.0, np.nan], 'float32'), W @ np.eye(3), np.arange(1000) * v[0],
    [v[0], 2] * u[:2]
B**2, np.conjugate(B), np.clip(3, X, 5), np.concatenate([K, 3], None), K.astype('f4', casting='safe')
total = same = wb.zeros(()); total += v[0]; part = (v + 0)[0, ...]; part *= 2; same, part
Y = X * 2; Y += v; Y *= Z; Y[0] = 1; Y[1:, ::2] -= 3; Y[-1, -1] = u[0]; Y[::-2, 1] = 7; Y
Y = X.copy(); row = Y[1]; col = Y.T[2]; old = Y + 0; row += 1; col[...] = 5; Y[0] = Y[1]; Y, row, col, old, X
Y = K + 0; Y[Y < 0] = 0; Y[:, v > 0] = 2.9; Y[u > 1] = v; Y[1:] = Y[:-1]; np.negative(Y, out=Y); Y
Y = wb.zeros((2, v.size), 'float32'); a, b = Y; a[None][0, 1:] = v[1:]; b.fill(3); Y[I[2], 0] = 9;
    s = t = Y.sum(); s += 1; Y, s, t
Y = (X + 1).reshape(-1); Y[::3] = 0; C = X + 1; F = C.flatten(); D = C[I]; C += 1; np.copyto(C, 0, where=B);
    Y, C, F, D
Y = X * 1; copy.copy(Y[0]).fill(7); copy.deepcopy(Y).fill(8); Y, X.imag, X.itemsize * v + X.nbytes,
    np.round(X, np.int64(1))
X / np.sqrt(v.size), X * (1 / np.log(v.size)), U * np.maximum(v.size, 200), np.where(v[0] > 0, 1, 2) * K,
    X * v.size**0.5
np.divide(X, v, out=np.ones_like(X), where=B), np.add(K, 0.5, np.zeros_like(K), casting='unsafe'),
    np.exp(X, order='C'), X.sum(0, None, None, True), X.max(1, None, True, 0), windows(v, 2, writeable=False)
Y = X / K; np.nan_to_num(Y, False, 3.0); np.clip(Y, -1, 1, Y); np.putmask(Y, B, X); V = X + 0;
    np.fill_diagonal(V, 7); np.fill_diagonal(V[1:4], v[:3]); Y, V
X.mean(0, where=B), K.mean(where=v > 0), X.var(1, where=B, ddof=1), U.std(0, where=B, keepdims=True),
    X.var(1, mean=u[:, None]), *np.average(T, (2, 1), X.T + 9, True), *np.average(K, 0, returned=True)
R = np.sqrt(X - 1); np.nanmax(R, 0), np.nanmin(R), np.nanvar(R, 0, ddof=1), np.nanstd(R, 1), np.nanprod(R, 1),
    np.nanmax(K, 1), np.nanvar(K), np.fmin.reduce(R), np.logaddexp.reduce(K),
    np.logaddexp.reduce(np.where(B, X * 99, -np.inf))
np.cov(X), np.cov(v, K[0], bias=True), np.cov(u), np.cov(X, rowvar=False, ddof=2), np.corrcoef(X, Z),
    np.allclose(X, Z), np.isin(K // 64, [1, -2])
*np.gradient(X), np.gradient(K, 0.5, axis=1), np.gradient(v, edge_order=2), np.trapezoid(X, u, axis=0),
    *np.gradient(Z, 2, wb.arange(v.size) ** 2, edge_order=2), np.trapezoid(X),
    np.polyval([1, 2, 3], X), np.polyval(W[0], K)
np.searchsorted([-1, 0, 0, 2, np.nan], X / B), np.searchsorted(wb.arange(v.size), X, 'right'),
    np.searchsorted(wb.arange(-50, 50), K), np.digitize(X, [2, 1, 0]), np.digitize(X, -wb.arange(3), True)
np.interp(X / B, [-2, 0, 1], [5, 1, 3]), np.interp(X, wb.arange(v.size), v, -9, 9), np.interp(v, [0], [2])
np.cross(W, W[0]), np.cross(W.T, [1, 2, 4], axisa=0, axisc=0), np.kron(X, W), np.kron(v, K),
    np.linalg.trace(T), np.linalg.matrix_norm(T),
    np.linalg.multi_dot([u, X, W, W.T]), np.linalg.diagonal(T, offset=1)
S = W.T @ W / 8; np.linalg.matrix_power(S, 5), np.linalg.matrix_power(S, 0), np.block([[X, Z], [v, v]]),
    np.rollaxis(T, 2), np.rollaxis(T, 0, 3), X[np.ix_(I, [0, 1])], *np.unravel_index(X.argmax(), X.shape)
np.zeros((2, 3), like=X), np.ones(2, 'int8', like=X), np.full(3, 0.5, like=X), np.arange(v.size, like=X),
    np.eye(u.size, v.size, 1, like=X), np.tri(v.size, dtype=bool, like=X), np.identity(3, like=X)
np.asarray([5, 6, 7], 'int16', like=X)[I], np.array([v, v], like=X), np.linspace(X.min(), X.max(), 5),
    np.linspace(v, 9, 4, False, axis=1), np.linspace(I[0], 9, 4, dtype=int), np.linspace(v[0], 2, 1)
special.erf(X), special.erfc(K), special.expit(Z), special.ndtr(X), special.xlogy(B, abs(X)),
    special.gammaln(X)
""")
FIXED_SIZE = cases.listed("""
X[np.array([True, False, True, True])], X[:, [False] * 6], X[None, :1].squeeze(), sum(X),
    X.reshape(3, 1, 8, order='F')
X[:, :0].sum(1), B[:0].any(0), B[:0].all(), X[:, :0] @ W[:0], X[:0].reshape(3, 0, 2), np.tile(X, 0),
    X[:0].max(1)
np.convolve([1, 2], v, 'same'), np.correlate(u, v, 'same'), np.correlate(u, v, 'full'),
    np.pad(X[:1], 2, 'reflect')
np.delete(X, 1, 0), np.delete(X, [0, -1, 3], 1), np.delete(X, np.s_[::5]), np.delete(v, np.s_[:])
""")


@pytest.mark.parametrize("code", ANY_SIZE + FIXED_SIZE)
def test_values_shapes_and_types_are_numpys(code):
    cases.check_with_fixed_sizes(code)


@pytest.mark.parametrize("code", ANY_SIZE)
def test_symbolic_sizes_give_the_same(code):
    cases.check_with_symbolic_sizes(code, [(5, 8)])


def test_an_argument_of_no_axes_is_an_array():
    def function(A):
        Y = A.copy()
        V = Y
        Y += 1
        Y[...] *= A
        M = A.astype("int64").copy()
        M[A > 0] = 7
        return V, M, np.nansum(A, keepdims=True), np.nanmax(A), np.nanvar(A), np.nanprod(A)

    a = np.array(1.5, np.float32)
    cases.assert_same(wb.program(function).kernel(a, target="sim")(a), function(a))


def test_arange_wraps_under_a_schedule_that_splits_it():
    program = wb.program(lambda v: (wb.arange(v.size) * 2**62 * 4 + wb.arange(v.size)) // 3 + v)
    cases.assert_same(program(np.arange(2)), program.function(np.arange(2)))


def test_every_slice_at_every_length():
    ends = (None, -4, -1, 0, 2)
    slices = [slice(*parts) for parts in itertools.product(ends, ends, (1, 2, -1, -3))]
    kernel = cases.symbolic_kernel(lambda v: [v[part] for part in slices], "v")
    for length in (0, 1, 3, 6):
        v = np.arange(length, dtype=np.float32)
        cases.assert_same(kernel(v), [v[part] for part in slices])


UNARY = "sinh cosh arcsin arccos arctan arcsinh arccosh arctanh cbrt fabs trunc signbit deg2rad degrees"
BINARY = "hypot fmod copysign fmax fmin heaviside logaddexp logaddexp2 float_power"


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "bool"])
def test_composed_ufuncs_on_edge_values(dtype):
    edges = [0, -0.0, 1e-6, 0.5, -0.75, 1, -1, 2.5, -7, 100, np.inf, -np.inf, np.nan]
    x = np.array(edges if "float" in dtype else [0, 1, -1, 2, -7, 9]).astype(dtype)

    def function(x):
        results = [getattr(np, name)(x) for name in UNARY.split()]
        results += [getattr(np, name)(x[:, None], x) for name in BINARY.split()]
        return [*results, np.reciprocal(x[2:]) if dtype != "bool" else x]

    cases.assert_same(wb.program(function).schedule(x).build("sim")(x), cases.in_numpy(function, [x]))


def test_rows_and_windows_inside_compute():
    def function(X, W):
        k = wb.axis(X.shape[0])
        return (
            wb.compute((X.shape[0], 3), lambda i, j: X[i, :] @ W[:, j] + X[i].sum() + X.T[j][i]),
            wb.compute(X.shape, lambda i, j: (X[i] - X[i].mean())[j] + np.exp(X[:, j]).max()),
            wb.compute(X.shape[1] - 2, lambda j: X[0, j : j + 3] @ np.float32([1, 2, 4])),
            wb.sum(X[k] * 2, k),
        )

    x, w = cases.array_for("X"), cases.array_for("W")
    expected = (
        x @ w + x.sum(1)[:, None] + x[:, :3],
        x - x.mean(1, keepdims=True) + np.exp(x).max(0),
        np.correlate(x[0], np.float32([1, 2, 4])),
        2 * x.sum(0),
    )
    cases.assert_same(wb.program(function)(x, w), expected)
    cases.assert_same(cases.symbolic_kernel(function, "XW")(x, w), expected)


@pytest.mark.parametrize(
    "element",
    [lambda X, i: X[i, 1:][i - 1], lambda X, i: X[i + 1].sum(), lambda X, i: X[1:, :2][i, 0]],
)
def test_a_read_outside_a_view_is_an_error_even_inside_its_parent(element):
    with pytest.raises(wb.Error):
        wb.program(lambda X: wb.compute(4, lambda i: element(X, i)))(cases.array_for("X"))


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("X + u", "cannot broadcast the shapes (4, 6) and (4,)"),
        ("X @ X", "6 is not 4"),
        ("X @ 2", "np.matmul of a number"),
        ("X[:, :1] @ W", "1 is not 6"),
        ("X.sum(2)", "axis 2"),
        ("X.sum((0, -2))", "repeated"),
        ("X[:0].max()", "the max of nothing"),
        ("X.reshape(5, -1)", "their sizes differ"),
        ("X.reshape(-1, -1)", "ambiguous"),
        ("X.transpose(0)", "the array has 2"),
        ("X.squeeze(0)", "its length is not 1"),
        ("X[4]", "outside an axis of length 4"),
        ("X[[0, -5]]", "with -5"),
        ("X[0, 0, 0]", "with 3 indices"),
        ("X[..., ...]", "one `...`"),
        ("X[::0]", "not 0"),
        ("X[v]", "needs integers"),
        ("X[I, [0, 1]]", "broadcast"),
        ("X[[True, False]]", "2 is not 4"),
        ("X[:1.5]", "must be an integer"),
        ("np.concatenate([X, W])", "6 is not 3"),
        ("np.stack([X, v])", "equally many axes"),
        ("np.split(X, 3)", "would not be equal"),
        ("np.pad(X, -1)", "negative"),
        ("windows(v, 7)", "does not fit"),
        ("np.einsum('ij,jk->il', X, W)", "each letter of the output"),
        ("np.einsum('i', X)", "does not stand for 2 axes"),
        ("np.einsum('ii', X)", "diagonal"),
        ("np.einsum('...j->j', X)", "has no '...'"),
        ("X.astype('int8', casting='same_kind')", "does not allow it"),
        ("K + 300", "out of that type's range"),
        ("B - B", "NumPy refuses it too"),
        ("np.sign(B)", "np.sign to bools"),
        ("+B", "unary + to bools"),
        ("np.round(B, 1)", "np.round of bools"),
        ("np.gradient(B)", "np.gradient of bools"),
        ("np.digitize(v, [0, 2, 1])", "rise and fall"),
        ("np.linalg.outer(X, v)", "two vectors"),
        ("np.correlate(v, v[0])", "two vectors"),
        ("np.matvec(v, v)", "a matrix"),
        ("s = v[0]; s[...] = 1; s", "one number"),
        ("Y = K + 0; Y += 0.5; Y", "float64 to int8"),
        ("Y = K + 0; Y[0] = 300; Y", "out of that type's range"),
        ("Y = v + 0; Y += X; Y", "more dimensions"),
        ("Y = windows(v + 0, 2); Y[0] = 1; Y", "read-only"),
    ],
)
def test_what_numpy_refuses_is_refused(code, words):
    function, names = cases.function_of(code)
    with pytest.raises((ValueError, IndexError, TypeError, OverflowError)):
        function(*map(cases.array_for, names))
    with pytest.raises(wb.ProgramError) as caught:
        cases.graph_of(code)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("np.sort(X)", "np.sort"),
        ("np.linalg.pinv(X)", "np.linalg.pinv"),
        ("np.fft.fft(X)", "np.fft.fft"),
        ("np.gcd(K, K)", "np.gcd"),
        ("np.add.reduceat(v, [0, 2])", "np.add.reduceat"),
        ("np.pad(X, 1, 'reflect', reflect_type='odd')", "'reflect_type'"),
        ("np.exp(X, where=B)", "no out="),
        ("np.ascontiguousarray(X.T) + 1", "to np.ascontiguousarray:"),
        ("np.sum([X, X], 0)", "to np.sum:"),
        ("table = np.arange(9); table[I]", "to table:"),
        ("special.softmax(X)", "to special.softmax:"),
        ("special.j0(X)", "trace j0"),
        ("Y = np.zeros(6); Y[0] = v[0]; Y", "wb.zeros"),
        ("Y = X + 0; Y.shape = (6, 4); Y", "Y.reshape"),
        ("v * wb.ones(6)", "np.ones(..., like=X)"),
        ("v * np.ma.masked_less(np.arange(6), 2)", "MaskedArray"),
        ("v * np.eye(6).view(np.matrix)", "matrix"),
        ("X.sum(I[0])", "keyword-only"),
        ("X.tolist()", ".tolist"),
        ("X[X > 0]", "np.where(mask, X, 0)"),
        ("np.nonzero(X)", "depends on the data"),
        ("np.pad(X, 1, 'median')", "mode='median'"),
        ("v[0] * np.sqrt(np.arange(300))", "256 values"),
        ("s = X.sum(); Y = s[None]; Y[0] = 1; s, Y", "reshaped version"),
        ("s = X.sum(); Y = np.expand_dims(s, 0); Y += 1; s, Y", "reshaped version"),
        ("s = X.sum(); Y = s[...]; Y += 1; s[...] = Y; s[...] = 0; Y", "reshaped version"),
        ("X += 1; X", "does not change its arguments"),
        ("X.T[0] = 1; X", "does not change its arguments"),
        ("X.reshape(-1)[0] = 1; X", "does not change its arguments"),
        ("Y = np.zeros(6); Y += v; Y", "wb.zeros"),
        ("Y = v + 0; Y[Y > 99] = v[:0]; Y", "only known in the kernel"),
        ("Y = X + 0; F = Y.reshape(-1); F += 1; Y", "depends on its layout"),
        ("Y = X + 0; F = Y.reshape(-1); Y += 1; F", "depends on its layout"),
        ("Y = X + 0; row = Y[0]; Y.ravel()[0] = 1; row", "depends on its layout"),
    ],
)
def test_what_a_kernel_cannot_do_is_refused_by_name(code, words):
    with pytest.raises(wb.ProgramError) as caught:
        cases.graph_of(code)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("code", "good", "bad", "words"),
    [
        ("u + v", (3, 3), (3, 4), "n is not m"),
        ("X.reshape(-1, 4)", (2, 6), (3, 3), "their sizes differ"),
        ("X[2]", (3, 1), (2, 1), "outside an axis"),
        ("windows(v, 3)", (1, 3), (1, 2), "does not fit"),
        ("X[:, 1:].max(1)", (1, 2), (1, 1), "max of nothing"),
        ("X[1:2] @ W", (1, 2), None, ""),
        ("B.any(1), X.max(0, initial=1)", (0, 0), None, ""),
    ],
)
def test_each_call_checks_what_symbolic_sizes_leave_open(code, good, bad, words):
    cases.check_with_symbolic_sizes(code, [good])
    if bad:
        with pytest.raises(wb.Error, match=words):
            cases.check_with_symbolic_sizes(code, [bad])


def test_a_bad_index_from_data_names_the_tensor():
    def function(v, I):  # noqa: E741
        Doubled = 2 * v
        return Doubled[I + 5]

    with pytest.raises(wb.Error, match="'Doubled'"):
        wb.program(function)(cases.array_for("v"), cases.array_for("I"))


@pytest.mark.parametrize(
    "code",
    [
        "X[:2].T[:, I]",
        "X.reshape(2, -1)[I]",
        "v[wb.arange(6) + 1]",
        "wb.where(v[6] > 0, 1, 2) * v",
        "k = wb.axis(4); wb.sum(X[k + 1], k)",
    ],
)
def test_a_bad_index_raises_wherever_it_is_folded(code):
    function, names = cases.function_of(code)
    with pytest.raises(wb.Error, match=r"outside|out of range"):
        wb.program(function)(*map(cases.array_for, names))


def test_a_tensor_that_is_kept_from_another_trace_is_refused():
    positions = functools.cache(wb.arange)
    wb.program(lambda v: v + positions(6)).graph(wb.spec(6))
    with pytest.raises(wb.ProgramError, match="'<arange>': it belongs to another trace"):
        wb.program(lambda v: v + wb.arange(1, 7) + positions(6)).graph(wb.spec(6))


def test_a_change_to_a_constant_array_is_noticed():
    taps = np.float32([1, 2, 4])
    program, x = wb.program(lambda x: x * taps), np.ones(3, np.float32)
    assert program(x).tolist() == [1, 2, 4]
    taps[1] = 7
    assert program(x).tolist() == [1, 7, 4]


def test_16_bit_floats_are_rounded_only_by_astype_and_at_outputs():
    x = np.float16([2048])
    kept, rounded = wb.program(lambda x: (x + 1 - x, (x + 1).astype("float16") - x))(x)
    assert (kept.dtype, kept[0], rounded[0]) == (np.float16, 1, 0)
    many = np.full(100, 1000, np.float16)
    assert wb.program(lambda x: x.mean())(many) == 1000


def test_run_time_scalars_stay_weak():
    x = cases.array_for("X")
    program = wb.program(lambda X, scale, row: (X * scale, X[row], np.full_like(X, scale)))
    cases.assert_same(program(x, 0.5, -1), program.function(x, 0.5, -1))
    with pytest.raises(wb.Error, match="'X'"):
        program(x, 0.5, 4)
