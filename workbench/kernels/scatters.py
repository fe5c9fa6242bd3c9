"""Scatters: data says where each value goes."""

from typing import Any

import workbench as wb
from workbench.kernels.shapes import require_rank, require_shape


@wb.program
def histogram(X: Any, *, bins: int = 256) -> Any:
    require_rank(1, X)
    H = wb.zeros(bins, "int32").at[X].add(1)
    return H


@wb.program
def embedding_backward(G: Any, table: Any, ids: Any) -> Any:
    """The gradient of `embedding`'s table, from that of its result. It reads only the table's shape."""
    require_rank(2, table)
    require_rank(1, ids)
    require_shape(G, ids.shape[0], table.shape[1])
    D = wb.zeros(table.shape, G.dtype).at[ids].add(G)
    return D


@wb.program
def kv_append(K: Any, V: Any, key: Any, value: Any, lengths: Any) -> Any:
    """Puts a token after each sequence in caches of (batch, heads, tokens, depth). Pass `out=(K, V)`."""
    require_rank(4, K)
    batch, heads, _, depth = K.shape
    require_shape(V, *K.shape)
    require_shape(key, batch, heads, depth)
    require_shape(value, batch, heads, depth)
    require_shape(lengths, batch)
    keys = K.at[wb.arange(batch), :, lengths].set(key)
    values = V.at[wb.arange(batch), :, lengths].set(value)
    return keys, values
