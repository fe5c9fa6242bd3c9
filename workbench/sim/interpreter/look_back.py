"""What `ir.LookBack` computes. The tiles of a group of blocks take their turns, earliest first.

A GPU may combine the same totals in another grouping. Only the PTX simulator runs the polling itself.
"""

from dataclasses import replace

import numpy as np

from workbench import ir
from workbench.sim.lanes import Value


class Prefixes:
    """The inclusive prefix of each tile that has run, by the position of its status."""

    def __init__(self, reducer: ir.Reducer, size: int) -> None:
        self.words = ir.LookBack.words(reducer)
        self.is_known = np.zeros(size // self.words + 1, bool)
        self.parts = [np.full(len(self.is_known), ir.evaluate(start, {})) for start in reducer.identity]
        self.identity = [part[0] for part in self.parts]
        self.sides = [
            [replace(var, name=f"{var.owner} {var.name}") for var in side]
            for side in (reducer.old, reducer.new)
        ]
        self.combined = reducer.combine(*map(tuple, self.sides))

    def exclusive(self, status: Value, tiles: Value, totals: list[Value]) -> tuple[list[Value], Value]:
        """Publish these tiles. Give the prefix before each, and whether it would have waited forever."""
        slots, found = (status - 1) // self.words, [np.full(len(tiles), start) for start in self.identity]
        is_stuck, order = np.zeros(len(tiles), bool), np.argsort(tiles, kind="stable")
        for turn in np.split(order, np.flatnonzero(np.diff(tiles[order])) + 1):
            if tiles[turn[0]] > 0:
                is_stuck[turn] = ~self.is_known[slots[turn] - 1]
                for before, part in zip(found, self.parts):
                    before[turn] = part[slots[turn] - 1]
            pairs = zip([*self.sides[0], *self.sides[1]], [*found, *totals])
            values = {var.name: array[turn] for var, array in pairs}
            for part, formula in zip(self.parts, self.combined):
                part[slots[turn]] = ir.evaluate(formula, values)
            self.is_known[slots[turn]] = True
        return found, is_stuck
