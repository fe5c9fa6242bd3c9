"""Sample arguments: arrays where the data decides a program's time, and specs where random data will do."""

from typing import Any

import numpy as np

from workbench.frontend import spec


def histogram_bytes(count: int, distinct: int) -> tuple[Any, ...]:
    """Bytes that are uniform over the first `distinct` values."""
    if distinct == 256:
        return (spec(count, "uint8"),)
    return (np.random.default_rng(0).integers(0, distinct, count, np.uint8),)


def embedding_gradient(tokens: int, rows: int, columns: int, distinct: int) -> tuple[Any, ...]:
    ids = np.random.default_rng(0).integers(0, distinct, tokens)
    return spec((tokens, columns)), spec((rows, columns)), ids


def csr_matrix(rows: int, usual: int, huge: int, is_banded: bool = False) -> tuple[Any, ...]:
    """A square matrix whose rows have the `usual` number of entries, but for three with `huge` more.

    The columns are random, or else lie side by side around the diagonal.
    """
    lengths = np.full(rows, usual)
    lengths[[rows // 100, rows // 3, rows - 2]] += huge
    starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
    count = int(starts[-1])
    if not is_banded:
        return starts, spec(count, "int32"), spec(count), spec(rows)
    first = np.arange(rows, dtype=np.int32) - usual // 2
    columns = (np.arange(count, dtype=np.int32) + np.repeat(first - starts[:-1], lengths)) % rows
    return starts, columns, spec(count), spec(rows)


def lengths_between(count: int, shortest: int, longest: int) -> np.ndarray:
    return np.random.default_rng(0).integers(shortest, longest, count, np.int32, endpoint=True)


def masked_rows(rows: int, columns: int, shortest: int, longest: int) -> tuple[Any, ...]:
    return spec((rows, columns)), lengths_between(rows, shortest, longest)


def complex_plane(rows: int, columns: int) -> tuple[Any, ...]:
    """The coordinates of a picture of the whole Mandelbrot set."""
    return np.linspace(-2, 1, columns, dtype=np.float32), np.linspace(-1, 1, rows, dtype=np.float32)


def bfloats(*shapes: tuple[int, ...]) -> tuple[Any, ...]:
    return tuple([spec(shape, "bfloat16") for shape in shapes])


def token_to_append(batch: int, heads: int, tokens: int, depth: int) -> tuple[Any, ...]:
    cache, token = (batch, heads, tokens, depth), (batch, heads, depth)
    return *bfloats(cache, cache, token, token), lengths_between(batch, 0, tokens - 1)


def token_to_decode(
    batch: int, heads: int, kv_heads: int, tokens: int, depth: int, shortest: int
) -> tuple[Any, ...]:
    cache = (batch, kv_heads, tokens, depth)
    return *bfloats((batch, heads, depth), cache, cache), lengths_between(batch, shortest, tokens)
