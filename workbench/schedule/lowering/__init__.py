"""From a schedule's `State` to one IR function for each launch.

skeleton.py          the entry point
launches.py          which tensors share a launch, split-K, and the order of the launches
shared_folds.py      the reductions that an inlined output has in common with its launch
placements.py        which producers and tiles stand at which loop
loop_builder.py      nests the loops, and puts guards, producers and tiles in them
accumulation.py      one tensor's statements: start, update and store
scanning.py          a scan's statements: each thread's items, the block's totals and the carry
loop_bounds.py       the bounds that a mask gives a reduction's loops
mask_tests.py        what a mask's test says about the indices
in_place.py          the launches of a scatter that may update its input
masks.py             the terms that a register tile skips
sweeps.py            an online reduction's terms in registers
tiled_updates.py     the loops and guards of an update that covers a whole tile of terms
online_softmax.py    the update of sums of exponentials that share a row's maximum, as in attention
inner_reductions.py  serial loops for inlined reductions and for wb.iterate
tensorize.py         the update on tensor cores
warpgroups.py        the same with Hopper's wgmma
leaves.py            the named statements that the loops call
bounds_inference.py  the region of a tensor that one iteration touches
staging.py           the copies between a tensor and its shared tiles, and software pipelining
bulk_staging.py      the same by bulk copies, with their ring of buffers
local_staging.py     the loads that fill a thread's tile of an input
edges.py             what a tile holds beyond its tensor's edges: padding, or copies of other cells
halos.py             those cells in a thread's tile of a producer
register_tiles.py    the cells that one thread holds of a local tile
"""
