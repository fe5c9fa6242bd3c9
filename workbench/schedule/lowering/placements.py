"""A launch's placements: the producers (`compute_at`) and tiles (`stage`) that are attached to each loop."""

from collections import defaultdict
from collections.abc import Sequence

from workbench import ir
from workbench.schedule.lowering.launches import LaunchPlan, TensorComputation
from workbench.schedule.state import LoopLevel, Staging, State

Placement = TensorComputation | Staging


class Placements:
    """A launch's `compute_at` and `stage` steps, to be looked up by the IR loops that lowering makes."""

    def __init__(self, state: State, launch: LaunchPlan) -> None:
        self.levels: dict[ir.Var, LoopLevel] = {}  # of each loop that has been made
        self.placed: set[Placement] = set()  # those that lowering has carried out
        on_chip = [state.buffer("stage", name) for name in (*state.attached, *state.recomputed)]
        self.on_chip = {*on_chip, *state.aliases.values()}  # the names under which global memory has nothing
        stagings = () if launch.finishes_split_k else state.stagings
        self.of_results = {(s.tensor, s.scope): s for s in stagings if s.is_result}

        # In the order that they run: inputs, then producers before their readers; shared before local.
        rank = {name: place for place, name in enumerate(state.nests)}
        entries: list[tuple[int, int, LoopLevel, Placement]] = [
            (rank[name], 0, state.attached[name], producer) for name, producer in launch.attached.items()
        ]
        for staging in stagings:
            is_local = staging.scope is ir.Scope.LOCAL
            # Accumulators and a producer's values are computed in their tile, so they need no copy.
            if not (staging.is_result and (is_local or staging.tensor in launch.attached)):
                entries.append((rank.get(staging.tensor, -1), 1 + is_local, staging.level, staging))
        self._by_level: dict[LoopLevel | None, list[Placement]] = defaultdict(list)
        for *_, level, placement in sorted(entries, key=lambda entry: entry[:2]):
            self._by_level[level].append(placement)

    def at(self, loop: ir.For) -> list[Placement]:
        """The producers and tiles at the start of a loop's body, in the order that they run."""
        return self._by_level[self.levels.get(loop.var)]

    def stagings_of(self, tensor: ir.Buffer, loops: Sequence[ir.For]) -> list[Staging]:
        """The stagings that serve a tensor's reads inside these loops, outermost first."""
        stagings = (item for loop in loops for item in self.at(loop) if isinstance(item, Staging))
        return [staging for staging in stagings if staging.tensor == tensor.name and not staging.is_result]

    def bound_axes(self, producer: TensorComputation) -> set[str | None]:
        """The GPU axes that are bound by a producer's loops, or by those of producers computed inside it."""
        nest = producer.nest
        axes = {loop.axis for loop in nest.loops} | ({"threadIdx.x"} if nest.tensorized else set())
        inside = (item for loop in nest.loops for item in self._by_level[LoopLevel(nest.name, loop.key)])
        return axes.union(*(self.bound_axes(item) for item in inside if isinstance(item, TensorComputation)))
