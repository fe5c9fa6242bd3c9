"""The parts of a random chain that use tensor cores, bulk copies and producer warps."""

from workbench import ir
from workbench.errors import ScheduleError
from workbench.passes import lower
from workbench.schedule import skeletons
from workbench.schedule.steps import Step

TRIES = 6  # at a bulk copy, for one schedule


def use_tensor_cores(chain):
    """Schedule the product C of `random_product` for mma.sync or for wgmma."""
    random, take, chance, depth = chain.random, chain.take, chain.chance, chain.sample.depth
    is_wgmma = chance(0.02 if depth == 8 or not chain.target.has_wgmma else 0.65)
    widths = [8, 16, 16, 24, 32, 32, 48, 64, 64, 96, 128, 256] if is_wgmma else [8, 16]
    chain.repack_reads(0.1)
    if depth == 32 or chance(0.1):
        take("simplify", "C")
    for loop, size in (("i", 64 if is_wgmma else 16), ("j", random.choice(widths))):
        counts = [1] if size > 64 else [1, 1, 2] if is_wgmma else [1, 2]
        take("split", f"C.{loop}", size, into=(f"own_{loop}", f"unit_{loop}"))
        take("split", f"own_{loop}", random.choice(counts), into=(f"warp_{loop}", f"own_{loop}"))
        take("split", f"warp_{loop}", random.choice([1, 1, 2, 2, 3]), into=(f"block_{loop}", f"warp_{loop}"))
    take("split", "C.k", depth, into=("slice", "unit_k"))
    take("split", "slice", random.choice([1, 2, 2, 3, 4, 8]), into=("step", "slice"))
    inner, units = ["slice", "own_i", "own_j"], ["unit_i", "unit_j", "unit_k"]
    inner = random.sample(inner, 3) if chance(0.3) else inner
    take("reorder", "block_i", "block_j", "warp_i", "warp_j", "step", *inner, *units)
    for loop in inner:
        if chance(0.6):
            take("unroll", loop)
    tile = _lay_out_tiles(chain)
    for loop, axis in zip(("warp_i", "warp_j"), random.sample(["threadIdx.y", "threadIdx.z"], 2)):
        if chance(0.85):
            take("bind", loop, axis)
    if is_split := chance(0.1):
        take("bind", "step", "blockIdx.z" if chance(0.85) else "threadIdx.z")
    take("tensorize", *units, **({"instruction": "wgmma"} if is_wgmma else {}))

    if chance(0.05):
        take("min_blocks", 2, "C")
    buffers = 1 if is_split or not chain.target.has_async_copy else random.choice([1, 2, 2, 3, 4])
    for name in [name for name, loops in chain.reads()["C"].items() if loops[-1].is_reduction]:
        at = "step" if chance(0.85) else random.choice([tile, "warp_j", "slice"])
        layout = random.choice([{"swizzle": True}] * (60 if is_wgmma else 1) + [{}, {"pad": depth // 2}])
        options = {"buffers": buffers if at == "step" else 1, **layout}
        if name == "P" and chance(0.3):
            take("compute_at", name, at)
            options = {} if chance(0.3) else layout
            if not options:
                continue
        elif name == "P" and chance(0.6):
            take("inline", name)
        elif chain.wants_bulk and "pad" not in options and chance(0.8):
            options["bulk"] = True
        take("stage", name, "shared", at=at, **options)
    if chance(0.02 if is_split else 0.4):
        bulk = [{"bulk": True}, {"bulk": True, "swizzle": True}] * 2 * chain.wants_bulk
        options = random.choice([{}, {"pad": 8}, {"swizzle": True}, *bulk])
        take("stage", "C", "shared", at=tile if chance(0.85) else "warp_j", **options)


def _lay_out_tiles(chain):
    """Give the tiles of results to blocks in some order. Returns the loop whose body is one tile."""
    random, take = chain.random, chain.take
    if chain.chance(0.4):
        for loop, axis in (("block_i", "blockIdx.y"), ("block_j", "blockIdx.x")):
            if chain.chance(0.85):
                take("bind", loop, axis)
        return "block_j"
    take("raster", "block_i", "block_j", random.choice([1, 2, 2, 3, 8]), into="tile")
    if chain.chance(0.6):
        take("persistent", "tile", random.choice([1, 2, 3, 7]), into=("tile", "block"))
    else:
        take("bind", "tile", "blockIdx.x")
    return "tile"


def add_bulk_copies(chain):
    """Make some tiles bulk ones, add others, and give some launches a producer warp.

    Few places suit a bulk copy, so each is tried, and mostly dropped if it is refused or falls back.
    """
    loads = _bulk_copies(chain)
    for _ in range(TRIES if not loads or chain.chance(0.4) else 0):
        before = chain.schedule
        try:
            (_make_bulk if chain.chance(0.4) else _stage_in_bulk)(chain)
            found = _bulk_copies(chain)
        except ScheduleError:
            found = []
        if len(found) > len(loads):
            loads = found
            if chain.chance(0.5):
                break
        elif chain.chance(0.97):
            chain.schedule = before
    hosts = {s.level.tensor for s in chain.schedule.state.stagings if s.is_bulk and not s.is_result}
    for name in sorted(hosts) if loads else ():
        if chain.chance(0.5):
            roots = [name, *(level.tensor for level in chain.schedule.state.levels_around(name))]
            chain.take("specialize", roots[-1])


def _bulk_copies(chain):
    functions = (lower(each)[-1].function for each in skeletons(chain.schedule.state, chain.target))
    return [tile for function in functions for tile in _copied_tiles(function)]


def _copied_tiles(function):
    return {each.tile.buffer for each in ir.walk(function.body) if isinstance(each, ir.TensorCopy)}


def _options(chain, is_one_buffer):
    buffers = 1 if is_one_buffer else chain.random.choice([1, 2, 2, 3, 4])
    return {"bulk": True, "buffers": buffers, **({"swizzle": True} if chain.chance(0.3) else {})}


def _make_bulk(chain):
    """Take the steps again, with other options for one that stages a tensor in shared memory."""
    steps = list(chain.schedule.steps)
    places = [n for n, step in enumerate(steps) if step.name == "stage" and step.args[1] == "shared"]
    if not places:
        return _stage_in_bulk(chain)
    old = steps[place := chain.random.choice(places)]
    at = old.args[2] if old.args[2:] else dict(old.options)["at"]
    options = {"at": at, **_options(chain, "buffers" not in dict(old.options) and chain.chance(0.6))}
    steps[place] = Step("stage", old.args[:2], tuple(options.items()))
    chain.schedule = chain.sample.program.schedule(*chain.sample.specs)
    for step in steps:
        chain.schedule = step.take(chain.schedule)


def _stage_in_bulk(chain):
    """Stage a tensor's results, or one that it reads, at any of its loops."""
    random, reads = chain.random, chain.reads()
    tensor = random.choice(list(reads))
    name = random.choice([tensor, *reads[tensor], *reads[tensor]])
    loops = reads[tensor].get(name) or [loop for loop in chain.loops(tensor) if not loop.is_reduction]
    if loops:
        rings = [x for x in loops[:-1] if not x.axis and (isinstance(x.extent, ir.Expr) or x.extent > 1)]
        loops = rings if rings and chain.chance(0.6) else loops
        loop = loops[int(random.random() ** 1.5 * len(loops))]
        chain.take("stage", name, "shared", at=loop.name, **_options(chain, name == tensor or loop.axis))
