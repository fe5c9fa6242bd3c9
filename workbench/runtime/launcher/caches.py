"""Caches of a bounded size whose look-up is a plain dict's."""

from __future__ import annotations

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")
CAPACITY = 256


def remember(cache: dict[Key, Value], key: Key, value: Value) -> Value:
    """Store a value, dropping the oldest one if the cache is full."""
    if len(cache) >= CAPACITY:
        cache.pop(next(iter(cache)), None)
    cache[key] = value
    return value
