"""Attention from its plain definition, on arrays of (batch, heads, tokens, depth)."""

from typing import Any

import numpy as np

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


def masked_attention(Q: Any, K: Any, V: Any, visible: Any) -> Any:
    S = np.where(visible, Q @ K.mT * Q.shape[-1] ** -0.5, -np.inf)
    E = np.exp(S - S.max(axis=-1, keepdims=True))
    P = E / E.sum(axis=-1, keepdims=True)
    return P @ V


@wb.program
def causal_attention(Q: Any, K: Any, V: Any) -> Any:
    """Each token attends to itself and to those before it."""
    require_rank(4, Q)
    require_shape(K, *Q.shape)
    require_shape(V, *Q.shape)
    tokens = wb.arange(Q.shape[2])
    Y = masked_attention(Q, K, V, tokens <= tokens[:, None])
    return Y


@wb.program
def decode_attention(Q: Any, K: Any, V: Any, lengths: Any) -> Any:
    """One new token's queries, of (batch, heads, depth), on each sequence's first `lengths` cached tokens.

    The caches may have fewer heads than `Q`, and neighbouring query heads then share one.
    """
    require_rank(3, Q)
    require_rank(4, K)
    (batch, heads, depth), (_, kv_heads, tokens, _) = Q.shape, K.shape
    for cache in K, V:
        require_shape(cache, batch, kv_heads, tokens, depth)
    require_shape(lengths, batch)
    groups = Q.reshape(batch, kv_heads, heads // kv_heads, depth)
    Y = masked_attention(groups, K, V, wb.arange(tokens) < lengths[:, None, None, None]).reshape(Q.shape)
    return Y
