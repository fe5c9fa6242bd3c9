"""The reference computes a scan a piece at a time, and keeps only what is asked for."""

import numpy as np
import pytest

import workbench as wb
from workbench.runtime.verify.comparison import expect, expect_in_tiles
from workbench.runtime.verify.reference import combining, tensors

PIECE = 16
X = np.random.default_rng(0).integers(-9, 9, (70, 3, 50))


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    for module in (combining, tensors):
        monkeypatch.setattr(module, "SCAN_PIECE", PIECE)
    monkeypatch.setattr(tensors, "TILE", 4 * PIECE)  # so that the lines come in several tiles


def totals(X, *, axis):
    return np.cumsum(2 * X + 1, axis) - np.cumsum(X[::-1, :, ::-1], axis)


@pytest.mark.parametrize("axis", [0, 2])
def test_no_tile_holds_more_than_a_piece_of_a_line(axis):
    graph = wb.program(totals).graph(X, axis=axis)
    assert (expect(graph, [X]).outputs[0].tensor.values == totals(X, axis=axis)).all()
    graph = wb.program(lambda X: np.cumsum(X, axis)).graph(X)
    assert max(part.tensor.values.shape[axis] for part in expect_in_tiles(graph, [X])) == PIECE


@pytest.mark.parametrize("axis", [0, 2])
@pytest.mark.parametrize("along", [[49], [0, 15, 16, 47], list(range(3, 50, 2))])
def test_a_sample_is_right_and_is_all_that_is_kept(axis, along):
    graph = wb.program(totals).graph(X, axis=axis)
    at = [along, [0, 2], along]
    [output] = expect(graph, [X], at={graph.outputs[0].name: list(map(np.array, at))}).outputs
    np.testing.assert_array_equal(output.tensor.values, totals(X, axis=axis)[np.ix_(*at)])
