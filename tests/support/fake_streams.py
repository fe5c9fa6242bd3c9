"""The order of work on the fake GPUs' streams, and a memory pool that reuses blocks as CuPy's does.

The fake runs all work at once. What a real GPU might run in another order is found with vector clocks: a
clock says, for each stream, how much of that stream's work is known to be over.
"""

import weakref
from collections import defaultdict

import numpy as np

_GRAIN = 512
_MOST_RUBBISH = 2**26  # bytes. The rest of a huge block takes no memory until it is written.


class Race(AssertionError):
    """Two streams touch the same memory, one of them writes, and nothing orders them."""


def _merge(into, clock):
    into.update({stream: tick for stream, tick in clock.items() if tick > into.get(stream, 0)})


class Timeline:
    """A stream is (device, pointer). Those in `blocking` take turns with their device's default stream, 0."""

    def __init__(self):
        self.clocks, self.host = defaultdict(dict), {}
        self.blocking = set()
        self.accesses = defaultdict(dict)  # by block: {(stream, start, stop, is_write): tick}

    def enqueue(self, stream, reads=(), writes=()):
        """One piece of work on NumPy arrays. It gives the stream's clock after it."""
        clock = self.clocks[stream]
        _merge(clock, self.host)
        default = stream[0], 0
        for other in [default] if stream in self.blocking else self.blocking if stream == default else ():
            if other[0] == stream[0]:
                _merge(clock, self.clocks[other])
        clock[stream] = clock.get(stream, 0) + 1
        for values, is_write in [*((each, False) for each in reads), *((each, True) for each in writes)]:
            start, stop = np.lib.array_utils.byte_bounds(values)
            if values.size and (block := pool.block_at(start)):
                history = self.accesses[block]
                for (other, low, high, wrote), tick in history.items():
                    if (wrote or is_write) and low < stop and start < high and tick > clock.get(other, 0):
                        raise Race(f"streams {stream} and {other} use the same memory in no order")
                history[stream, start, stop, is_write] = clock[stream]
        return dict(clock)

    def wait(self, stream, clock):
        """With None for `stream`, it is the host that waits."""
        _merge(self.host if stream is None else self.clocks[stream], clock)


class Pool:
    """A freed block is given out again at once, to the stream that allocated it, with no wait."""

    def __init__(self):
        self.blocks, self.free = {}, defaultdict(list)  # by address: (memory, stream)

    def allocate(self, size, stream):
        """Bytes on a 512-byte boundary, which hold rubbish."""
        rounded = -(-max(size, 1) // _GRAIN) * _GRAIN
        if not (free := self.free[stream, rounded]):
            raw = np.empty(rounded + _GRAIN, np.uint8)
            memory = raw[-raw.ctypes.data % _GRAIN :][:rounded]
            self.blocks[memory.ctypes.data] = memory, stream
            free.append(memory)
        memory = free.pop()
        owner = np.frombuffer(memory.data, np.uint8)  # the base of every view, which the last one frees
        weakref.finalize(owner, free.append, memory)
        owner[:_MOST_RUBBISH] = 0xA5
        return owner[:size]

    def block_at(self, address):
        return next(
            (start for start, (memory, _) in self.blocks.items() if 0 <= address - start < memory.size), None
        )

    def device_at(self, address):
        block = self.block_at(address)
        return self.blocks[block][1][0] if block else None

    def free_all_blocks(self):
        for free in self.free.values():
            while free:
                del self.blocks[free.pop().ctypes.data]


pool = Pool()
