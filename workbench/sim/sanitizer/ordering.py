"""Which accesses happen before which, by CUDA's memory model, for one group of blocks.

Program order and block-wide barriers show in the stamps themselves. Warp barriers are kept as a clock for
each pair of lanes. Everything else passes knowledge from thread to thread. A fence *releases* what came
before it, and a later atomic write leaves that in its cell. A thread whose atomic read *observes* the cell
*acquires* that knowledge at its own next fence.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from workbench.errors import KernelError
from workbench.sim.lanes import BlockGroup, Mask, Value, along, both, of_active
from workbench.sim.sanitizer.completions import CompletionClocks
from workbench.sim.sanitizer.happens_before import Knowledge, Release, ReleaseSearch, joined
from workbench.sim.sanitizer.stamps import Stamps
from workbench.targets import WARP

# What the cells of each buffer hold for those who observe them, by (cell, block). A block of None means any.
Released = defaultdict[Hashable, dict[tuple[int, int | None], Knowledge | None]]
_KEPT_SEARCHES = 256


@dataclass(frozen=True)
class StrongAccess:
    """An atomic or volatile access, which does not race with another of its kind."""

    reads: bool  # and uses the value
    writes: bool
    releases: bool = False  # as if a fence came just before it
    acquires: bool = False  # as if a fence came just after it
    within_block: bool = False  # whether its scope is the block, as in `atomicAdd_block`
    is_tested: bool = False  # whether the thread compares the value, and so may learn that it came last


class _PerThread:
    """Some knowledge for each thread, as an array over (thread, block) of positions in a list."""

    def __init__(self, group: BlockGroup) -> None:
        self.ids = np.broadcast_to(np.int32(0), (group.launch.threads, len(group.blocks)))  # until `add`
        self.nodes: list[Knowledge | None] = [None]

    def __bool__(self) -> bool:
        return len(self.nodes) > 1

    def of(self, threads: Value, column: int) -> Knowledge | None:
        """All that any of these threads knows."""
        return joined(*[self.nodes[n] for n in set(self.ids[threads, column].tolist())]) if self else None

    def add(self, threads: Value, column: int, news: Knowledge | None) -> None:
        if news is None:
            return
        if not self:
            self.ids = self.ids.copy()
        ids = self.ids[threads, column]
        for old in set(ids.tolist()):
            if (node := joined(self.nodes[old], news)) is not self.nodes[old]:
                self.ids[threads[ids == old], column] = len(self.nodes)
                self.nodes.append(node)


class Ordering:
    """The clocks and the knowledge of a group's threads. A *column* is a block's position in the group."""

    def __init__(self, group: BlockGroup, stamps: Stamps, released: Released) -> None:
        """`released` is shared by all the groups of a launch, and holds what any block may acquire."""
        self.group, self.stamps, self.released = group, stamps, released
        self.released_within_blocks: Released = defaultdict(dict)
        self.phase, self.epoch, self.is_epoch_used = np.int64(1), 0, False
        self.columns, self.thread_fields = (
            np.arange(len(group.blocks)),
            stamps.of_thread(group.thread_numbers),
        )
        self.lane_clocks: Value = None  # over (warp, lane, other lane, block), once a warp has had a barrier
        # `observed` is all that a thread's atomic reads have seen, and `acquired` what a fence has followed.
        self.acquired, self.observed = _PerThread(group), _PerThread(group)
        self.fenced_for_block, self.fenced_for_grid = _PerThread(group), _PerThread(group)
        self.has_news = False  # whether threads of a block may know different things
        self.clocks = CompletionClocks(group)  # what threads know of asynchronous operations
        self.search = lru_cache(_KEPT_SEARCHES)(ReleaseSearch)

    def stamp(self, site: int, is_global: bool, threads: Value = None) -> Value:
        """The stamps of all or of these threads, for an access now. In shared memory, the block is zero."""
        stamps, self.is_epoch_used = self.stamps, True
        common: Value = self.phase << stamps.phase_shift | (self.epoch << stamps.epoch_shift | site)
        if is_global:
            common = common | self.group.blocks << stamps.block_shift
        elif self.observed or (self.lane_clocks is not None and self.lane_clocks.shape[-1] > 1):
            # Blocks may now be ordered differently, so each needs its own history.
            common = np.broadcast_to(common, self.columns.shape)
        return common | (self.thread_fields if threads is None else stamps.of_thread(threads))

    def orders(self, earlier: Value, later: Value, columns: Value | None, is_coherent: bool) -> Value:
        """Whether each earlier access happens before the later one, by more than the stamps show.

        `columns` is for shared memory. Only a plain read of what another block wrote can be served by a stale
        cache, and needs an acquiring fence. Writes and volatile reads do not, which `is_coherent` says.
        """
        ordered = np.zeros(len(earlier), bool)
        if self.lane_clocks is None and not self.observed:
            return ordered
        stamps, own = self.stamps, self.group.blocks
        blocks = stamps.block(earlier) if columns is None else own[columns]
        columns = np.searchsorted(own, stamps.block(later)) if columns is None else columns
        threads, times, observers = stamps.thread(earlier), stamps.time(earlier), stamps.thread(later)
        in_block = blocks == own[columns]
        if self.lane_clocks is not None:
            clocks = self._all_lane_clocks()[observers // WARP, observers % WARP, threads % WARP, columns]
            ordered = in_block & (threads // WARP == observers // WARP) & (times < clocks)
        needs_no_fence = in_block | is_coherent
        for known, applies in (self.observed, needs_no_fence), (self.acquired, ~needs_no_fence):
            ids = known.ids[observers, columns]
            asked = np.flatnonzero(applies & ~ordered & (ids != 0))
            for lanes in (asked[run] for run in _runs(ids[asked], blocks[asked])):
                search = self.search(known.nodes[ids[lanes[0]]])
                ordered[lanes] = search.covers(int(blocks[lanes[0]]), threads[lanes], times[lanes])
                if not ordered[lanes].all():  # one race is enough, so the other pairs count as ordered
                    return ~np.isin(np.arange(len(earlier)), lanes[~ordered[lanes]])
        return ordered

    def pass_barrier(self, blocks: Mask) -> None:
        """Order all that these blocks' threads have done before all that they will do."""
        self.phase = self.phase + blocks
        self.clocks.pass_barrier(blocks)
        if blocks is True:
            self.epoch, self.lane_clocks = 0, None
        if self.stamps.epoch_bits and self.phase.max() >> self.stamps.phase_bits:
            raise self._too_many("barriers", self.stamps.phase_bits)
        if self.has_news:
            self._share(blocks, 0)
            self.has_news = blocks is not True

    def pass_warp_barrier(self, mask: Mask, members: Value) -> None:
        """Order the lanes in `mask` with those that their `members` name, a bit for each lane."""
        now, group = self._advance(), self.group
        self.clocks.pass_warp_barrier(mask)
        before = np.zeros((1, 1, 1, 1), np.int64) if self.lane_clocks is None else self.lane_clocks
        if members.size == 1 and members.item() == 2**WARP - 1:
            met = (
                np.ones((1, 1, 1, 1), bool)
                if mask is True
                else group.to_warps(mask, False).any(1)[:, None, None]
            )
        else:
            named = group.to_warps(np.where(mask, members, 0))[:, :, None]
            met = named >> along(np.arange(WARP, dtype=np.uint32), 1) & 1 != 0
            if before.shape[1] > 1:  # a lane also learns what the others had learnt
                clocks = before
                for lane in np.flatnonzero(met.any((0, 1, 3))):
                    before = np.maximum(before, clocks[:, lane, None] * met[:, :, lane, None])
        self.lane_clocks = np.where(met, now, before)
        if self.has_news:
            self._share(mask, group.thread_numbers // WARP << WARP | members)

    def fence(self, mask: Mask, within_block: bool) -> None:
        """Acquire what the threads have observed, and release their past to their later atomic writes."""
        now, self.has_news = self._advance(), True
        for _, column, threads in self._thread_groups(mask, self.group.thread_numbers // WARP):
            past = self._release(threads, column, now)
            self.fenced_for_block.add(threads, column, past)
            if not within_block:
                self.acquired.add(threads, column, self.observed.of(threads, column))
                self.fenced_for_grid.add(threads, column, past)

    def exchange(
        self, buffer: Hashable, cells: Value, mask: Mask, access: StrongAccess, is_global: bool
    ) -> None:
        """Pass knowledge through the cells of an atomic access. Blocks take their turns in order."""
        if (mask := self._exchanging(buffer, cells, mask, access)) is False:
            return
        now = self._advance() if access.releases else None
        scopes = [(self.released_within_blocks[buffer], self.fenced_for_block, True)]
        if is_global and not access.within_block:
            scopes.append((self.released[buffer], self.fenced_for_grid, False))
        for cell, column, threads in self._thread_groups(mask, cells):
            past = self._release(threads, column, now) if access.releases else None
            for held, fenced, is_for_block in scopes:
                key = cell, column if is_for_block else None
                if access.writes and (news := past or fenced.of(threads, column)):
                    held[key] = joined(held.get(key), news)
                    held.setdefault((cell, None), None)  # so that `_exchanging` finds the cell
                if access.reads and (news := held.get(key)):
                    self._learn(threads, column, news, access.acquires)

    def arrive(self, barrier: Hashable, cells: Value, mask: Mask, releases: bool = True) -> None:
        """Release the threads' past to a named barrier or an `mbarrier`, which `cells` pick.

        Without `releases`, it passes on only what an earlier fence released.
        """
        self.clocks.arrive(barrier, cells, mask)
        self.exchange((barrier, "open"), cells, mask, StrongAccess(False, True, releases), False)

    def complete(self, barrier: Hashable, cells: Value, mask: Mask) -> None:
        """End a phase of those barriers: what was released to them can now be acquired."""
        self.clocks.end_phase(barrier, cells, mask)
        held = self.released_within_blocks
        for cell, column, _ in self._thread_groups(mask, cells):
            held[barrier, "complete"][cell, column] = held[barrier, "open"].get((cell, column))
            held[barrier, "complete"][cell, None] = None

    def depart(self, barrier: Hashable, cells: Value, mask: Mask) -> None:
        """Acquire what was released to the completed phases of those barriers."""
        self.clocks.depart(barrier, cells, mask)
        self.exchange((barrier, "complete"), cells, mask, StrongAccess(True, False, acquires=True), False)

    def _advance(self) -> Value:
        """Start a new epoch, and return each block's time, which is later than all its stamps so far."""
        self.epoch, self.is_epoch_used = self.epoch + self.is_epoch_used, False
        if self.epoch >> self.stamps.epoch_bits:
            raise self._too_many("warp barriers and fences between block barriers", self.stamps.epoch_bits)
        return np.asarray(self.phase << self.stamps.epoch_bits | self.epoch).reshape(-1)

    def _too_many(self, what: str, bits: int) -> KernelError:
        reason = f"it passes more than {2**bits:,} {what}, the most that can be checked in a grid this large"
        return KernelError("simulate", "the kernel", reason, "check it on a smaller grid")

    def _all_lane_clocks(self) -> Value:
        shape = self.group.launch.warps, WARP, WARP, len(self.columns)
        return np.broadcast_to(0 if self.lane_clocks is None else self.lane_clocks, shape)

    def _exchanging(self, buffer: Hashable, cells: Value, mask: Mask, access: StrongAccess) -> Mask:
        """The threads that may give or learn something at an atomic access. Most that poll do neither."""
        if access.releases:
            return mask
        fenced = self.fenced_for_block
        giving = access.writes and bool(fenced) and both(mask, fenced.ids.reshape(self.group.shape) != 0)
        scopes = [held[buffer] for held in (self.released, self.released_within_blocks) if held.get(buffer)]
        if not access.reads or (giving is False and not scopes):
            return giving
        touched = np.unique(of_active(mask, cells)[0]).tolist()
        holding = [cell for held in scopes for cell in touched if (cell, None) in held]
        given = [] if giving is False else of_active(giving, cells)[0]
        return both(mask, np.isin(cells, np.concatenate([holding, given])))

    def _release(self, threads: Value, column: int, now: Value) -> Knowledge:
        time, bits = int(now[column % len(now)]), self.stamps.epoch_bits
        clocks = self._all_lane_clocks()[..., column]
        release = Release(int(self.group.blocks[column]), threads, time, time >> bits << bits, clocks)
        earlier = self.observed.of(threads, column)
        return Knowledge((earlier,) if earlier else (), release)

    def _learn(self, threads: Value, column: int, news: Knowledge, acquires: bool) -> None:
        self.has_news = True
        self.observed.add(threads, column, news)
        self.acquired.add(threads, column, news if acquires else None)

    def _share(self, mask: Mask, labels: Value) -> None:
        """Pool knowledge among a block's threads with equal labels, as they pass a barrier.

        One thread's fence then serves another's atomic, and the barrier serves as an acquiring fence. PTX
        promises neither in so many words, but NVIDIA's own examples rely on both.
        """
        for _, column, threads in self._thread_groups(mask, labels):
            if news := self.observed.of(threads, column):
                self._learn(threads, column, news, acquires=True)
            for fenced in (self.fenced_for_block, self.fenced_for_grid):
                fenced.add(threads, column, fenced.of(threads, column))

    def _thread_groups(self, mask: Mask, labels: Value) -> Iterator[tuple[int, int, Value]]:
        """The active threads that share a label and a block: (label, column, threads), in that order."""
        labels, columns, threads = of_active(
            mask, np.asarray(labels), self.columns, self.group.thread_numbers
        )
        for run in _runs(labels, columns):
            yield int(labels[run[0]]), int(columns[run[0]]), threads[run]


def _runs(first: Value, second: Value) -> list[Value]:
    """The positions that share both keys, for each pair of keys in increasing order."""
    order = np.lexsort((second, first))
    starts = np.flatnonzero((np.diff(first[order]) != 0) | (np.diff(second[order]) != 0)) + 1
    return np.split(order, starts) if len(order) else []
