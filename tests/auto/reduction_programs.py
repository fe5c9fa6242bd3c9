"""Programs with reductions, in NumPy where it can say them."""

import numpy as np

import workbench as wb


def softmax(X, *, axis=-1):
    E = np.exp(X - X.max(axis, keepdims=True))
    return E / E.sum(axis, keepdims=True)


def normalized(X, *, axis=-1):
    return (X - X.mean(axis, keepdims=True)) / np.sqrt(X.var(axis, keepdims=True) + 1e-5)


def logsumexp(X, *, axis=-1):
    M = X.max(axis, keepdims=True)
    M = np.where(np.isinf(M), 0, M)
    return np.log(np.exp(X - M).sum(axis, keepdims=True)) + M


def group_norm(X, *, groups=4):
    return normalized(X.reshape(len(X), groups, -1)).reshape(X.shape)


def instance_norm(X):
    return normalized(X.reshape(X.shape[0] * X.shape[1], -1)).reshape(X.shape)


def pooled(X, *, window=2):
    n, c, h, w = X.shape
    return X.reshape(n, c, h // window, window, w // window, window).max((3, 5))


def rescaled(X):
    return (X - X.min()) / (X.max() - X.min())


def moments(X):
    return X.mean(0), X.var(0)


def quantized(X, *, group=128):
    G = X.reshape(len(X), -1, group)
    scales = np.abs(G).max(-1, keepdims=True) / 127
    return np.rint(G / scales).reshape(X.shape), scales


def triplet_loss(A, P, N):
    near, far = (np.sqrt(((A - B) ** 2).sum(1)) for B in (P, N))
    return np.maximum(near - far + 1, 0).mean()


def safe_inverse_norm(X):
    S = (X * X).sum(1)
    return np.where(S > 0, 1 / np.sqrt(S), 0)


def n_body(P, M):
    D = P[None] - P[:, None]
    R = 1 / np.sqrt((D * D).sum(-1) + 1e-4)
    return (D * (M * R * R * R)[..., None]).sum(1)


def n_body_by_elements(P, M):
    j, d = wb.axis(P.shape[0], "j"), wb.axis(3, "d")

    def acceleration(i, c):
        r = wb.rsqrt(wb.sum((P[j, d] - P[i, d]) ** 2, d) + 1e-4)
        return wb.sum(M[j] * r * r * r * (P[j, c] - P[i, c]), j)

    return wb.compute(P.shape, acceleration)


def n_body_by_coordinates(X, Y, Z, M):
    gaps = [A[None] - A[:, None] for A in (X, Y, Z)]
    R = wb.rsqrt(sum(D * D for D in gaps) + 1e-4)
    return tuple((M * R * R * R * D).sum(1) for D in gaps)


def nearest(X, centres):
    return ((X[:, None] - centres) ** 2).sum(-1).argmin(1)


def int4_product(X, W, scales):
    """X @ W.T, for weights of 4 bits that are packed along their rows, with a scale for each 128."""
    k, packed = wb.axis(X.shape[1], "k"), X.shape[1] // W.shape[1]

    def weight(n):
        bits = (W[n, k // packed] >> (4 * (k % packed))) & 15
        return (bits.astype("float16") - 8) * scales[n, k // 128]

    return wb.compute((len(X), len(W)), lambda m, n: wb.sum(X[m, k] * weight(n), k))


def int4_product_in_numpy(X, W, scales):
    bits = np.stack([W & 15, W >> 4], -1).reshape(len(W), -1, 128)
    return X @ ((bits.astype(np.float16) - 8) * scales[..., None]).reshape(len(W), -1).T
