"""Each family of instructions on the card."""


def in_warpgroups(s, bulk, columns=64, warpgroups=2, blocks=2, depth=64):
    """A product on `wgmma`. With `bulk`, a producer warp feeds it, and its blocks are persistent."""
    k = s.loops[-1].name
    s = s.split("i", 64, into=("i", "m")).split("i", warpgroups, into=("i", "warpgroup"))
    s = s.split("j", columns, into=("j", "n"))
    s = s.split(k, 16, into=("outer", "k16")).split("outer", depth // 16, into=("step", "group"))
    s = s.reorder("i", "j", "warpgroup", "step", "group", "m", "n", "k16").fuse("i", "j", into="tile")
    s = s.persistent("tile", blocks, into=("tile", "block")) if bulk else s.bind("tile", "blockIdx.x")
    s = s.bind("warpgroup", "threadIdx.y").unroll("group").tensorize("m", "n", "k16", instruction="wgmma")
    for operand in "AB":
        s = s.stage(operand, "shared", at="step", swizzle=True, buffers=3, bulk=bulk)
    return s.stage("C", "shared", at="tile", swizzle=True, bulk=True).specialize() if bulk else s
