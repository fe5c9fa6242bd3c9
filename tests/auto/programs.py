"""Programs outside the gallery, each with small arguments and the number of launches that it needs."""

import workbench as wb


def f32(*shape):
    return wb.spec(shape, "float32")


def f16(*shape):
    return wb.spec(shape, "float16")


@wb.program
def adam(P, G, M, V, rate):
    m = wb.compute(P.shape, lambda *i: 0.9 * M[i] + 0.1 * G[i], name="m")
    v = wb.compute(P.shape, lambda *i: 0.999 * V[i] + 0.001 * G[i] ** 2, name="v")
    return wb.compute(P.shape, lambda *i: P[i] - rate * m[i] / (wb.sqrt(v[i]) + 1e-8), name="p"), m, v


@wb.program
def rotary(X, C, S):
    half = X.shape[2] // 2

    def turned(t, h, d):
        other = wb.where(d < half, -X[t, h, d + half], X[t, h, d - half])
        return X[t, h, d] * C[t, d] + other * S[t, d]

    return wb.compute(X.shape, turned)


@wb.program
def channels_last(X):
    n, c, h, w = X.shape
    return wb.compute((n, h, w, c), lambda n, y, x, c: X[n, c, y, x])


@wb.program
def group_norm(X):
    n, g, c, p = X.shape
    k, r = wb.axis(c, "k"), wb.axis(p, "r")
    mean = wb.compute((n, g), lambda n, g: wb.sum(X[n, g, k, r], k, r) / (c * p))
    variance = wb.compute((n, g), lambda n, g: wb.sum((X[n, g, k, r] - mean[n, g]) ** 2, k, r) / (c * p))
    return wb.compute(
        X.shape, lambda n, g, c, p: (X[n, g, c, p] - mean[n, g]) * wb.rsqrt(variance[n, g] + 1e-5)
    )


@wb.program
def standardize_columns(X):
    k = wb.axis(X.shape[0], "k")
    peak = wb.compute(X.shape[1:], lambda j: wb.max(wb.abs(X[k, j]), k))
    return wb.compute(X.shape, lambda i, j: X[i, j] / peak[j])


@wb.program
def best_and_where(X):
    k = wb.axis(X.shape[1], "k")
    return wb.compute(X.shape[:1], lambda i: wb.max(X[i, k], k)), wb.compute(
        X.shape[:1], lambda i: wb.argmax(X[i, k], k)
    )


@wb.program
def matvec(A, x):
    k = wb.axis(A.shape[1], "k")
    return wb.compute(A.shape[:1], lambda i: wb.sum(A[i, k] * x[k], k))


@wb.program
def attention_scores(Q, K):
    d = wb.axis(Q.shape[2], "d")
    return wb.compute((*Q.shape[:2], K.shape[1]), lambda b, i, j: wb.sum(Q[b, i, d] * K[b, j, d], d) * 0.125)


@wb.program
def distances(A, B):
    k = wb.axis(A.shape[1], "k")
    return wb.compute((len(A), len(B)), lambda i, j: wb.sqrt(wb.sum((A[i, k] - B[j, k]) ** 2, k)))


@wb.program
def blur(X, W):
    r, s = wb.axis(3, "r"), wb.axis(3, "s")
    rows, columns = X.shape

    def pixel(i, j):
        return wb.where((i >= 0) & (i < rows) & (j >= 0) & (j < columns), X[i, j], 0)

    return wb.compute(X.shape, lambda i, j: wb.sum(pixel(i + r - 1, j + s - 1) * W[r, s], r, s))


@wb.program
def max_pool(X):
    r, s = wb.axis(2, "r"), wb.axis(2, "s")
    c, h, w = X.shape
    return wb.compute((c, h // 2, w // 2), lambda c, y, x: wb.max(X[c, 2 * y + r, 2 * x + s], r, s))


@wb.program
def unit_rows(X):
    k = wb.axis(X.shape[1], "k")
    return wb.compute(X.shape, lambda i, j: X[i, j] * wb.rsqrt(wb.sum(X[i, k] ** 2, k)))


@wb.program
def embedding_bag(table, ids):
    k = wb.axis(ids.shape[1], "k")
    return wb.compute((len(ids), table.shape[1]), lambda i, j: wb.sum(table[ids[i, k], j], k))


@wb.program
def gated_layer(X, G, U):
    shape, k = (len(X), G.shape[1]), wb.axis(X.shape[1], "k")
    gate = wb.compute(shape, lambda i, j: wb.sum(X[i, k] * G[k, j], k))
    up = wb.compute(shape, lambda i, j: wb.sum(X[i, k] * U[k, j], k))
    return wb.compute(shape, lambda i, j: gate[i, j] * wb.sigmoid(gate[i, j]) * up[i, j])


@wb.program
def mean_squared_error(A, B):
    i, j = wb.axis(A.shape[0], "i"), wb.axis(A.shape[1], "j")
    return wb.sum((A[i, j] - B[i, j]) ** 2, i, j) / A.size


@wb.program
def covariance(X):
    n, d = X.shape
    k = wb.axis(n, "k")
    mean = wb.compute((d,), lambda j: wb.sum(X[k, j], k) / n)
    D = wb.compute(X.shape, lambda i, j: X[i, j] - mean[j])
    return wb.compute((d, d), lambda i, j: wb.sum(D[k, i] * D[k, j], k) / (n - 1))


@wb.program
def squared(A):
    k = wb.axis(len(A), "k")
    return wb.compute(A.shape, lambda i, j: wb.sum(A[i, k] * A[k, j], k))


@wb.program
def symmetrized(A):
    return wb.compute(A.shape, lambda i, j: A[i, j] + A[j, i])


@wb.program
def margins(A):
    k = wb.axis(len(A), "k")
    rows = wb.compute(len(A), lambda i: wb.sum(A[i, k], k))
    return rows, wb.compute(len(A), lambda j: wb.sum(A[k, j], k))


UNSEEN = {
    "covariance": (covariance, (f32(64, 128),), 2),
    "squared": (squared, (f32(128, 128),), 1),
    "half_squared": (squared, (f16(128, 128),), 1),
    "symmetrized": (symmetrized, (f32(128, 128),), 1),
    "margins": (margins, (f32(256, 256),), 2),
    "adam": (adam, (*[f32(96, 256)] * 4, 0.01), 1),
    "rotary": (rotary, (f16(64, 4, 128), f16(64, 128), f16(64, 128)), 1),
    "channels_last": (channels_last, (f32(2, 64, 8, 32),), 1),
    "three_channels_last": (channels_last, (f32(2, 3, 32, 64),), 1),
    "half_channels_last": (channels_last, (f16(2, 64, 4, 64),), 1),
    "group_norm": (group_norm, (f32(12, 8, 4, 256),), 1),
    "standardize_columns": (standardize_columns, (f32(128, 512),), 1),
    "best_and_where": (best_and_where, (f32(200, 1024),), 1),
    "matvec": (matvec, (f32(300, 2048), f32(2048)), 1),
    "attention_scores": (attention_scores, (f16(3, 128, 64), f16(3, 192, 64)), 1),
    "distances": (distances, (f32(128, 48), f32(192, 48)), 1),
    "blur": (blur, (f32(64, 512), f32(3, 3)), 1),
    "max_pool": (max_pool, (f32(4, 32, 256),), 1),
    "unit_rows": (unit_rows, (f16(100, 768),), 1),
    "embedding_bag": (embedding_bag, (f32(500, 256), wb.spec((64, 10), "int32")), 1),
    "gated_layer": (gated_layer, (f16(128, 64), f16(64, 128), f16(64, 128)), 1),
    "mean_squared_error": (mean_squared_error, (f32(512, 512), f32(512, 512)), 2),
}
