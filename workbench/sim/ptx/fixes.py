"""What to do about each fault, in the terms of CUDA. The keys are a kind, or a kind and a case."""

from workbench.sim.sanitizer.faults import ASYNC_FIXES

_BARRIER = "put __syncthreads() between the two"
_ATOMIC = "if threads must update one cell, use an atomic such as atomicAdd"
FIXES = ASYNC_FIXES | {
    "race": f"{_BARRIER}, or give each element to one thread; {_ATOMIC}",
    "race in a warp": f"{_BARRIER}, or __syncwarp() if only one warp is involved, since a warp's threads "
    f"need not run in lock step; {_ATOMIC}",
    "race between blocks": f"give each element to one thread; {_ATOMIC}. To pass data between blocks, launch "
    "twice, or set an atomic flag with __threadfence() before the write and after the read",
    "out of bounds": "guard the access so that threads past the end skip it, and check the index",
    "out of bounds dynamic": "pass the bytes that it needs as `shared=` to build, or check the index",
    "out of bounds address": "check the pointer, and the index that is added to it",
    "out of bounds descriptor": "start a descriptor at (__cvta_generic_to_shared(tile) & 0x3FFFF) >> 4",
    "tensor map": "pass the address of a `const __grid_constant__ CUtensorMap` parameter",
    "tensor map rank": "give the copy one coordinate for each dimension of the map",
    "misaligned": "use a narrower access, or make its address a multiple of its width",
    "misaligned tile": "start the tile on a 32-byte boundary, and pad its rows to a multiple of 16 bytes",
    "divergent warp tile": "compute the tile's address and stride from the warp's number, not the thread's",
    "uninitialized": "give it a value before it is read",
    "division by zero": "test the divisor first",
    "never written": "make the grid and the loops cover the whole output",
    "divergent barrier": "move the barrier out of the condition or loop, so that the whole block reaches it",
    "divergent warp": "make every thread that the mask names take part, and read only from those threads",
    "copy in flight": "wait for the copy's group, and pass a barrier before other threads use it",
    "never finishes": "check the loop's condition, and that the loop changes what it tests",
    "never finishes it seems": "check the loop's condition. If the loop does end, simulate a smaller input",
    "never finishes waiting": "make sure that a thread writes what it waits for, and is not waiting too",
    "never finishes for blocks": "a block may wait only for blocks that are running: launch fewer blocks, "
    "or split the kernel in two",
    "never finishes at a barrier": "make the barrier's count equal the number of threads that arrive",
    "assertion": "correct the arguments, or the code that the assertion guards",
    "assertion trap": "see which check fails there. CUDA's headers have such checks too",
    "never finishes in calls": "make sure that the recursion ends",
    "read-only": "write to a __device__ variable or to an argument instead",
}
# For a kernel in which a thread waits for a lock or a flag.
_FENCES = "put __threadfence() before the lock or flag is released and after it is taken, or else "
FIXES_WITH_POLLING = FIXES | {case: _FENCES + FIXES[case] for case in ("race", "race in a warp")}
