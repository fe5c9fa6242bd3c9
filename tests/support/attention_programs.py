"""Attention as people write it, in its plain definition and with the usual variations."""

import numpy as np

import workbench as wb


def softmax(S):
    E = np.exp(S - S.max(-1, keepdims=True))
    return E / E.sum(-1, keepdims=True)


def plain(Q, K, V):
    return softmax(Q @ K.mT * Q.shape[-1] ** -0.5) @ V


def causal(Q, K, V):
    S = Q @ K.mT * Q.shape[-1] ** -0.5
    i, j = wb.arange(Q.shape[-2])[:, None], wb.arange(K.shape[-2])
    return softmax(np.where(j <= i, S, -np.inf)) @ V


def windowed(Q, K, V, bias):
    S = 30 * np.tanh(Q @ K.mT / 30) + bias
    i, j = wb.arange(Q.shape[-2])[:, None], wb.arange(K.shape[-2])
    return softmax(np.where((j <= i) & (i - j < 100), S, -np.inf)) @ V


def grouped(Q, K, V):
    group = Q.shape[1] // K.shape[1]
    return causal(Q, np.repeat(K, group, 1), np.repeat(V, group, 1))


def decoding(Q, K, V, lengths):
    """Q is (batch, KV heads, group, width), and K and V are (batch, KV heads, tokens, width)."""
    S = Q @ K.mT * Q.shape[-1] ** -0.5
    is_live = wb.arange(K.shape[-2]) < lengths[:, None, None, None]
    return softmax(np.where(is_live, S, -np.inf)) @ V


def by_elements(Q, K, V):
    (n, width), m = Q.shape, K.shape[0]
    d, j = wb.axis(width, "d"), wb.axis(m, "j")
    S = wb.compute((n, m), lambda i, j: wb.sum(Q[i, d] * K[j, d], d) * 0.125, name="S")
    M = wb.compute((n,), lambda i: wb.max(S[i, j], j), name="M")
    L = wb.compute((n,), lambda i: wb.sum(wb.exp(S[i, j] - M[i]), j), name="L")
    return wb.compute(
        (n, V.shape[1]), lambda i, e: wb.sum(wb.exp(S[i, j] - M[i]) * V[j, e], j) / L[i], name="O"
    )


def added_mask(Q, K, V):
    i, j = wb.arange(Q.shape[-2])[:, None], wb.arange(K.shape[-2])
    return softmax(Q @ K.mT / 8 + np.where(j <= i, 0, -np.inf).astype(Q.dtype)) @ V


def masked_by_data(Q, K, V, keep):
    return softmax(np.where(keep, Q @ K.mT, -np.inf)) @ V


def divided_last(Q, K, V):
    S = Q @ K.mT
    E = np.exp(S - S.max(-1, keepdims=True))
    return (E @ V) / E.sum(-1, keepdims=True)


def unshifted(Q, K, V):
    E = np.exp(Q @ K.mT / 8)
    return E / E.sum(-1, keepdims=True) @ V


def converted(Q, K, V):
    return softmax((Q @ K.mT).astype(np.float32) / 8).astype(V.dtype) @ V


def wide_weights(Q, K, V):
    return softmax((Q @ K.mT).astype(np.float32) / 8) @ V.astype(np.float32)


def heads_inside(Q, K, V):
    return np.einsum("bhij,bjhd->bihd", softmax(np.einsum("bihd,bjhd->bhij", Q, K)), V)


def packed(X):
    return causal(*(X[:, :, part].transpose(0, 2, 1, 3) for part in range(3)))


def paged(Q, K, V, pages, lengths):
    def gathered(cache):
        return cache[pages].reshape(pages.shape[0], -1, *cache.shape[2:]).transpose(0, 2, 1, 3)

    return decoding(Q, gathered(K), gathered(V), lengths)


def with_log_sum_exp(Q, K, V):
    S = Q @ K.mT / 8
    top = S.max(-1, keepdims=True)
    E = np.exp(S - top)
    total = E.sum(-1, keepdims=True)
    return E / total @ V, np.log(total) + top


def chained(X, W, U):
    return np.maximum(X @ W, 0) @ U


def with_sink(Q, K, V, sink):
    """Each row has one more score, which takes weight and has no value."""
    S = Q @ K.mT / 8
    top = np.maximum(S.max(-1, keepdims=True), sink[:, None, None])
    E = np.exp(S - top)
    return E / (E.sum(-1, keepdims=True) + np.exp(sink[:, None, None] - top)) @ V


def from_log_softmax(Q, K, V):
    S = Q @ K.mT / 8
    S = S - S.max(-1, keepdims=True)
    return np.exp(S - np.log(np.exp(S).sum(-1, keepdims=True))) @ V


def less_log_sum_exp(Q, K, V):
    S = Q @ K.mT / 8
    return np.exp(S - np.logaddexp.reduce(S, -1, keepdims=True)) @ V


def with_temperature(Q, K, V):
    S = Q @ K.mT
    E = np.exp((S - S.max(-1, keepdims=True)) / 6)
    return E / E.sum(-1, keepdims=True) @ V


def in_base_two(Q, K, V):
    S = Q @ K.mT
    E = np.exp2((S - S.max(-1, keepdims=True)) * 0.25)
    return E / E.sum(-1, keepdims=True) @ V
