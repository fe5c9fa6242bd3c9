"""Remembering what analyses found. Expressions are interned, so a look-up hashes only an address."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar, cast

_KEPT = 1 << 11  # results for each analysis, so that memory stays flat
_caches: list[Any] = []

Analysis = TypeVar("Analysis", bound=Callable[..., Any])


def cached(analysis: Analysis) -> Analysis:
    _caches.append(remembering := lru_cache(_KEPT)(analysis))
    return cast(Analysis, remembering)


def clear_caches() -> None:
    for cache in _caches:
        cache.cache_clear()
