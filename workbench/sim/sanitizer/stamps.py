"""Stamps: who made an access, when and where, packed into one integer so that arrays can hold them."""

from workbench.sim.lanes import Value
from workbench.targets import WARP

_LANE_BITS = _WARP_BITS = 5
_STAMP_BITS = 62


class Stamps:
    """The layout of a launch's stamps. From the top, the fields are block, phase, warp, epoch, lane and site.

    The phase is 1 + the block-wide barriers passed. The epoch counts finer synchronization within a phase,
    such as `__syncwarp` and fences, and has no bits in a kernel without any. Together they are the time.
    """

    def __init__(self, blocks: int, sites: int, has_epochs: bool = False) -> None:
        self.lane_shift = sites.bit_length()
        self.epoch_shift = self.lane_shift + _LANE_BITS
        self.block_shift = _STAMP_BITS - blocks.bit_length()
        time_bits = self.block_shift - self.epoch_shift - _WARP_BITS
        self.epoch_bits = (time_bits + 1) // 2 if has_epochs else 0
        self.phase_bits = time_bits - self.epoch_bits
        self.warp_shift = self.epoch_shift + self.epoch_bits
        self.phase_shift = self.warp_shift + _WARP_BITS
        self.thread_field = self.of_thread(2 ** (_WARP_BITS + _LANE_BITS) - 1)
        # XOR with this reverses the order of blocks and of threads, so that a maximum finds the lowest.
        self.mirror = 2**_STAMP_BITS - 2**self.block_shift + self.thread_field

    def of_thread(self, thread: Value) -> Value:
        """The warp and lane fields of a thread's stamps."""
        return (thread // WARP) << self.warp_shift | (thread % WARP) << self.lane_shift

    def block(self, stamp: Value) -> Value:
        return stamp >> self.block_shift

    def thread(self, stamp: Value) -> Value:
        return (stamp >> self.warp_shift) % 2**_WARP_BITS * WARP + (stamp >> self.lane_shift) % WARP

    def site(self, stamp: Value) -> Value:
        return stamp % 2**self.lane_shift

    def time(self, stamp: Value) -> Value:
        phase, epoch = stamp >> self.phase_shift, stamp >> self.epoch_shift
        return (phase % 2**self.phase_bits) << self.epoch_bits | epoch % 2**self.epoch_bits

    def in_one_block(self, first: Value, second: Value) -> Value:
        return self.block(first ^ second) == 0

    def unordered(self, earlier: Value, later: Value) -> Value:
        """Whether they are from different blocks, or from different threads with no barrier between."""
        change = earlier ^ later
        same_phase_other_thread = (change & self.thread_field != 0) & (change < 2**self.phase_shift)
        return same_phase_other_thread | (change >= 2**self.block_shift)
