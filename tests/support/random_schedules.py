"""Random chains of every primitive. Most steps are chosen to be plausible, and a few blindly."""

import math
from contextlib import suppress
from importlib.util import find_spec
from itertools import count, pairwise, takewhile

from tests.support.random_hopper_steps import add_bulk_copies, use_tensor_cores
from workbench.arith import simplify
from workbench.auto.selection import derive
from workbench.errors import ScheduleError
from workbench.ir import Expr, Ranked, Update, loads
from workbench.runtime.binding import bind
from workbench.schedule.lowering.launches import tensor_computations
from workbench.schedule.primitives.balance import Segments
from workbench.schedule.primitives.online import one_pass_sums
from workbench.schedule.primitives.stack import why_not_stackable
from workbench.schedule.scans import scan_loops, scans_in
from workbench.search.space.knobs import configure, run_space
from workbench.sim.launch import prepare
from workbench.targets import BLOCK_AXES, GPU_AXES, H100, THREAD_AXES, WARP

FACTORS = [1, 2, 2, 2, 3, 4, 4, 4, 4, 5, 8, 8, 16, 32]
MAPS = {
    1: ["[-{0}]", "[{0} % 3, floor({0} / 3)]", "[2 * {0} + 1]"],
    2: ["[{1}, {0}]", "[{0} + {1}, {1}]", "[{0}, {1} - {0}]", "[floor({0} / 4), {1}, {0} % 4]"],
}
HAS_ISL = find_spec("islpy") is not None
MOST_THREADS = 256
MOST_STATEMENTS = 4000
MOST_THREADS_IN_ALL = 2**22


def _launches(kernel, arrays):
    values = {param.name: value for param, value in zip(kernel.graph.params, arrays)}
    values |= bind(kernel.signature, arrays).sizes
    return prepare(kernel.functions, values)


def statements_of_a_thread(kernel, arrays):
    return sum(launch.steps for launch in _launches(kernel, arrays))


def is_quick(kernel, sample):
    """Producers inside producers can repeat work without limit, and the simulator would take minutes."""
    launches = _launches(kernel, sample.arrays)
    threads = max((math.prod(launch.grid + launch.block) for launch in launches), default=0)
    is_batched = sample.is_attention or sample.depth  # the loops over tiles are simulated in batches
    most = MOST_STATEMENTS * (4 if is_batched else 1)
    return sum(launch.steps for launch in launches) <= most and threads <= MOST_THREADS_IN_ALL


class Chain:
    """`grow` may stop with a ScheduleError. `schedule` then holds the steps before the refused one."""

    def __init__(self, random, sample, target=H100):
        self.random, self.sample, self.target = random, sample, target
        self.wants_bulk = target.has_bulk_copy and self.chance(0.85 if sample.is_tiled else 0.1)
        self.schedule = sample.program.schedule(*sample.specs)
        self.serials, self.parts = count(10), []
        self.block = dict.fromkeys(THREAD_AXES, 1)

    def chance(self, share):
        return self.random.random() < share

    def take(self, step, *args, **options):
        self.schedule = getattr(self.schedule, step)(*args, **options)

    def attempt(self, step, *args, **options):
        with suppress(ScheduleError):
            self.take(step, *args, **options)

    def body(self, tensor):
        return self.schedule.state.nests[tensor].tensor.body

    def is_scan(self, tensor):
        return bool(scans_in(self.body(tensor)))

    def may_move(self, tensor):
        """Whether to try computing it inside its readers. That is rarely legal for a scan or a scatter."""
        is_whole = self.is_scan(tensor) or self.schedule.state.is_part_of_scatter(tensor)
        return not is_whole or self.chance(0.3 if self.is_scan(tensor) else 0.01)

    def loops(self, tensor):
        return [loop for loop in self.schedule.loops if loop.tensor == tensor]

    def plain_loops(self, tensor):
        return [loop for loop in self.loops(tensor) if not loop.axis and loop.kind == "serial"]

    def reads(self):
        """For each tensor with loops of its own: what it reads, with the loops that hold all those reads."""
        state, found = self.schedule.state, {}
        computations = tensor_computations(state)
        for name in state.nests:
            loops, work = self.loops(name), computations[name]
            spatial = [loop for loop in loops if not loop.is_reduction]
            read = sorted(work.reads - {work.base}, key=lambda buffer: buffer.name)
            found[name] = {each.name: spatial if each in work.value.buffers else loops for each in read}
        return found

    def grow(self):
        if self.sample.depth and self.chance(0.8):
            use_tensor_cores(self)
        else:
            self.take_any_steps()
        self.try_bulk_copies()

    def try_bulk_copies(self):
        if self.wants_bulk:
            add_bulk_copies(self)

    def take_any_steps(self):
        if self.chance(0.7 if self.sample.is_attention else 0.05):  # start from the default's fusion
            for step in derive(self.schedule.graph, self.target).fusion:
                self.schedule = step.take(self.schedule)
        self.choose_algorithms()
        self.share_passes()
        for tensor in list(self.reads())[:-1]:
            is_reduction = any(loop.is_reduction for loop in self.loops(tensor))
            if self.is_scan(tensor) and self.chance(0.6):
                self.attempt("inline", tensor)
            elif self.chance(0.1 if is_reduction else 0.25) and self.may_move(tensor):
                self.take("inline", tensor)
        self.rewrite_formulas()
        self.alias_reads()
        hosts = {}
        for tensor in reversed(self.schedule.state.nests):
            if self.fills_its_tile(tensor):
                self.take("inline", tensor)
                continue
            if self.may_move(tensor) and (loop := self.choose_host(tensor, hosts)) is not None:
                hosts[tensor] = loop
                self.take("compute_at", tensor, loop.name, **({"keep": True} if self.chance(0.1) else {}))
            elif not hosts:
                self.block = dict.fromkeys(THREAD_AXES, 1)
            if self.is_scan(tensor) and self.chance(0.85):
                self.arrange_scan(tensor, is_root=tensor not in hosts)
            else:
                self.rearrange(tensor)
                self.give_roles(tensor, is_root=tensor not in hosts)
            if isinstance(self.body(tensor), Update):
                self.choose_updates(tensor)
            if self.chance(0.55):
                self.stage(tensor)
        while self.chance(0.04) and self.schedule.loops:
            self.take_blindly()

    def derive(self, is_default):
        """In place of `grow`: the default schedule, or a random point of the derived space."""
        space = derive(self.schedule.graph, self.target)
        point = configure(space, self.schedule) if is_default else run_space(space, self.schedule, self.turn)
        if point.error:
            raise point.error
        self.schedule = point.returned
        if not is_default:
            self.try_bulk_copies()

    def turn(self, knob):
        return "wgmma" if "wgmma" in knob.labels and self.chance(0.6) else self.random.choice(knob.labels)

    def choose_algorithms(self):
        """Round operands once, rank in rounds, share out long rows, and reduce in two steps."""
        random = self.random
        for tensor in list(self.schedule.state.nests) if self.chance(0.6) else []:
            self.attempt("narrow", tensor)  # only a 16-bit contraction's operand can be
        for tensor in list(self.schedule.state.nests):
            if isinstance(self.body(tensor), Ranked) and self.chance(0.6):
                self.take("tournament", tensor, random.choice([2, 4, 4, 7, 32]))
            elif Segments.of(simplify(self.body(tensor))) and self.chance(0.7):
                self.take("balance", tensor, random.choice(FACTORS[1:-2]))
            elif self.schedule.state.nests[tensor].reduction_axes and self.chance(0.08):
                others = random.sample(list(self.schedule.state.nests), self.chance(0.3))
                self.attempt("factor", *{tensor: 0, **dict.fromkeys(others)}, size=random.choice(FACTORS))

    def arrange_scan(self, tensor, is_root):
        """Tiles, steps, turns, threads and items along its axis, and the other axes around or among them."""
        random, name = self.random, scans_in(self.body(tensor))[0].axis.name
        if not (loop := next((each for each in self.loops(tensor) if each.label == name), None)):
            return
        roles = [random.choice(["vectorize", "unroll", None]), *THREAD_AXES[self.chance(0.2) : 2], "unroll"]
        digits, serial = [], loop.name
        for role in (role for role in roles if self.chance(0.3 if role == "threadIdx.y" else 0.6)):
            factor = WARP if self.wants_bulk and role == "threadIdx.x" else random.choice(FACTORS[:-1])
            serial, inner = self.split(self.named(tensor, serial), factor)
            digits.insert(0, inner)
            if role in THREAD_AXES and self.fits(self.named(tensor, inner), role):
                self.bind(self.named(tensor, inner), role)
            elif role in ("vectorize", "unroll"):
                self.take(role, inner)
        digits.insert(0, serial)
        if is_root and self.chance(0.4):
            self.take("bind", serial, random.choice(BLOCK_AXES))
        for other in [
            each for each in self.loops(tensor) if each.label not in digits and each.name != serial
        ]:
            parts = self.split(other, random.choice(FACTORS)) if self.chance(0.5) else [other.name]
            for part in (self.named(tensor, each) for each in parts):
                free = [axis for axis in GPU_AXES if all(each.axis != axis for each in self.loops(tensor))]
                free = [x for x in free if (self.fits(part, x) if x in THREAD_AXES else is_root)]
                if free and self.chance(0.5):
                    self.bind(part, random.choice(free))
        others = [each for each in self.loops(tensor) if each.label not in digits and each.name != serial]
        for other in others if self.chance(0.8) else []:
            digits.insert(0 if isinstance(other.extent, Expr) else random.randint(0, len(digits)), other.name)
        if len(digits) > 1:
            self.take("reorder", *digits)

    def named(self, tensor, name):
        return next(loop for loop in self.loops(tensor) if name in (loop.name, loop.label))

    def bind(self, loop, axis):
        self.take("bind", loop.name, axis)
        if axis in THREAD_AXES and not isinstance(loop.extent, Expr):
            self.block[axis] = max(self.block[axis], loop.extent)

    def choose_updates(self, tensor):
        update, loops = self.body(tensor), self.loops(tensor)
        if update.op != "set" and loops and self.chance(0.45):
            blocks = [loop for loop in loops if loop.axis in BLOCK_AXES]
            at = blocks[-1] if blocks and self.chance(0.7) else self.random.choice(loops)
            self.take("scatter", tensor, "shared", at=at.name, copies=self.random.choice([1, 1, 2, 3, 8]))
        elif self.chance(0.5):
            self.take(
                "scatter", tensor, "store" if self.chance(0.6 if update.is_distinct else 0.02) else "atomic"
            )

    def share_passes(self):
        """Take sums online and stack reductions, in the few programs that allow it."""
        for tensor in list(self.schedule.state.nests):
            if one_pass_sums(self.schedule.state, tensor) and self.chance(0.8):
                self.take("online", tensor)
        for pair in pairwise(list(self.schedule.state.nests)):
            if not why_not_stackable([self.schedule.state.nests[name] for name in pair]) and self.chance(0.8):
                with suppress(ScheduleError):  # one may need the other
                    self.take("stack", *pair)

    def rewrite_formulas(self):
        """Simplify sums, and make parts of formulas tensors, of which some are computed into their tiles."""
        random = self.random
        for source in self.schedule.graph.inputs:
            if self.chance(0.1):  # the inputs of the samples are stored in their own order
                self.take("layout", source.name, list(range(len(source.shape))))
        self.repack_reads(0.04)
        for reader, reads in self.reads().items():
            for tensor in sorted(reads.keys() & self.schedule.state.nests.keys()):
                if self.chance(0.2) and sum(tensor in others for others in self.reads().values()) > 1:
                    with suppress(ScheduleError):
                        self.take("duplicate", tensor, f"copy{next(self.serials)}", reader)
        for tensor in list(self.schedule.state.nests):
            if self.chance(0.3):
                self.take("simplify", tensor)
            if self.is_scan(tensor) and self.chance(0.8):
                continue
            loops = self.loops(tensor)
            if loops and self.chance(0.15):
                self.split(random.choice(loops), random.choice(FACTORS[:-2]))
            pairs = [
                pair for pair in pairwise(self.loops(tensor)) if pair[0].is_reduction == pair[1].is_reduction
            ]
            if pairs and self.chance(0.1):
                self.take(
                    "fuse", *(loop.name for loop in random.choice(pairs)), into=f"f{next(self.serials)}"
                )
            loops = [loop.name for loop in self.loops(tensor)]
            if loops and self.chance(0.3):
                name, over = (
                    f"part{next(self.serials)}",
                    random.sample(loops, max(len(loops) - self.chance(0.7), 1)),
                )
                with suppress(ScheduleError):  # most formulas have no such part
                    self.take("precompute", name, *over)
                    self.parts.append(name)

    def repack_reads(self, share):
        """Have some tensors read copies whose dimensions are in another order."""
        for reader, reads in self.reads().items():
            for tensor in (name for name in reads if self.chance(share)):
                rank = len(self.schedule.state.buffer("repack", tensor).shape)
                name, order = f"packed{next(self.serials)}", self.random.sample(range(rank), rank)
                self.attempt("repack", tensor, name, order, reader=reader, rounded=self.chance(0.15))

    def alias_reads(self):
        """Give some reads of the inputs names of their own, which later steps stage like any tensor's."""
        for tensor, nest in self.schedule.state.nests.items():
            for source in self.schedule.graph.inputs:
                [body] = self.schedule.state.expanded([nest.tensor.body])
                reads = sum(read.buffer is source for read in loads(body))
                if reads > 1 and self.chance(0.4):
                    name = f"alias{next(self.serials)}"
                    self.take("alias", source.name, name, self.random.randrange(reads), tensor)

    def fills_its_tile(self, tensor):
        is_staged = any(staging.tensor == tensor for staging in self.schedule.state.stagings)
        return is_staged and tensor in self.parts and self.chance(0.7)

    def bounded(self, tensor):
        """The loops inside which nothing is symbolic, as what is kept on the chip has a fixed size."""
        loops = self.loops(tensor)
        start = max([0, *(place for place, loop in enumerate(loops) if isinstance(loop.extent, Expr))])
        if not self.is_scan(tensor) or self.chance(0.05):
            return loops[start:]
        nest = self.schedule.state.nests[tensor]
        parts = scan_loops(nest, nest.domain())
        held = {loop.var.name for loop in (*parts.turns, *parts.lines, *parts.items)}
        return [loop for loop in loops[start:] if loop.label not in held]

    def choose_host(self, tensor, hosts):
        """A loop that holds all the tensor's readers. Outer ones are likelier, as inner ones repeat work."""
        reads = self.reads()

        def around(reader, inside=None):
            inside = reads[reader][tensor] if inside is None else inside
            while reader in hosts:
                loops = self.loops(hosts[reader].tensor)
                inside, reader = loops[: loops.index(hosts[reader]) + 1] + inside, hosts[reader].tensor
            return [loop for loop in inside if loop in self.bounded(loop.tensor)]

        options = [around(reader) for reader in reads if tensor in reads[reader]]
        for staging in (each for each in self.schedule.state.stagings if each.tensor == tensor):
            loops = self.loops(staging.level.tensor)
            place = [loop.name for loop in loops].index(str(staging.level)) + (staging.buffers == 1)
            options.append(around(staging.level.tensor, loops[:place]))
        common = [loop for loop in options[0] if all(loop in each for each in options)] if options else []
        return (
            common[int(self.random.random() ** 1.5 * len(common))] if common and self.chance(0.75) else None
        )

    def split(self, loop, factor):
        into = [f"{loop.label[0]}{next(self.serials)}" for _ in range(2)]
        self.take("split", loop.name, factor, into=into)
        return into

    def rearrange(self, tensor):
        random = self.random
        if self.loops(tensor) and self.chance(0.15):
            with suppress(ScheduleError):  # the loop must run along that tensor's rows
                row_of = random.choice([tensor, *self.reads()[tensor]])
                self.take("align", random.choice(self.loops(tensor)[-2:]).name, row_of)
        for loop in self.loops(tensor):
            if self.chance(0.9 if isinstance(loop.extent, Expr) else 0.45):
                self.split(loop, random.choice(FACTORS[5:] if self.wants_bulk else FACTORS))
        for _ in range(random.choice([0, 0, 1, 1, 2, 3]) if self.loops(tensor) else 0):
            loops, move = (
                self.loops(tensor),
                random.choice(["split", "fuse", "reorder", "tile"] * 5 + ["remap", "raster", "raster"]),
            )
            pairs = [pair for pair in pairwise(loops) if pair[0].is_reduction == pair[1].is_reduction]
            if move == "split":
                self.split(random.choice(loops), random.choice(FACTORS[:-2]))
            elif move == "fuse" and pairs:
                self.take(
                    "fuse", *(each.name for each in random.choice(pairs)), into=f"f{next(self.serials)}"
                )
            elif move == "raster" and (pairs := [pair for pair in pairs if not pair[0].is_reduction]):
                names = (each.name for each in random.choice(pairs))
                self.take("raster", *names, random.choice(FACTORS[:-2]), into=f"f{next(self.serials)}")
            elif move == "reorder":
                self.take("reorder", *(each.name for each in random.sample(loops, min(len(loops), 3))))
            elif move == "tile":
                self.take("reorder", *(each.name for each in loops[::2] + loops[1::2]))
            elif move == "remap" and HAS_ISL:
                names = [each.label for each in random.choice([*pairs, loops[-1:]])]
                to = random.choice(MAPS[len(names)]).format(*names)
                self.take("remap", f"{{ [{', '.join(names)}] -> {to} }}", tensor)

    def give_roles(self, tensor, is_root):
        random, loops = self.random, self.loops(tensor)
        if is_root and loops and self.chance(0.08):
            into = [f"g{next(self.serials)}" for _ in range(3)]
            self.take(
                "grid_stride", loops[0].name, random.choice([1, 2, 3]), random.choice([2, 8]), into=into
            )
            self.block["threadIdx.x"] = max(self.block["threadIdx.x"], 8)
        elif is_root and loops and self.chance(0.25 if self.wants_bulk else 0.05):
            into = [f"p{next(self.serials)}" for _ in range(2)]
            self.take("persistent", loops[0].name, random.choice([1, 2, 3, 5]), into=into)
        elif is_root:
            for loop, axis in zip(
                loops[: random.choice([0, 1, 1, 1, 2, 2, 3])], random.sample(BLOCK_AXES, 3)
            ):
                if not loop.is_reduction or self.chance(0.4):
                    self.take("bind", loop.name, axis)
        fixed = [loop for loop in self.plain_loops(tensor) if not isinstance(loop.extent, Expr)]
        if (
            fixed
            and self.chance(0.35)
            and (lanes := fixed[-1] if self.chance(0.85) else fixed[0]).extent <= 64
        ):
            self.take("vectorize", lanes.name)
        axes = THREAD_AXES[: random.choice([0, 1, 1, 1, 1, 2, 2, 3])]
        for axis in axes if self.chance(0.9) else random.sample(THREAD_AXES, 1):
            fitting = [loop for loop in self.plain_loops(tensor) if self.fits(loop, axis)]
            if fitting and all(loop.axis != axis for loop in self.loops(tensor)):
                loop = fitting[-1] if self.chance(0.5) else random.choice(fitting)
                self.bind(loop, axis)
        if is_root and self.wants_bulk:
            self.fill_warps(tensor)
        for loop in self.plain_loops(tensor):
            if self.chance(0.1):
                self.take("unroll", loop.name)
        if is_root and self.chance(0.06):
            self.take("min_blocks", 2, tensor)

    def fill_warps(self, tensor):
        """Bind a part of one more loop, so that the block has whole warps, as bulk loads need."""
        loops, threads = self.plain_loops(tensor), math.prod(self.block.values())
        free = [axis for axis in THREAD_AXES if self.block[axis] == 1]
        free = [axis for axis in free if all(loop.axis != axis for loop in self.loops(tensor))]
        factor = WARP // math.gcd(threads, WARP)
        if loops and free and factor > 1 and threads * factor <= 2 * MOST_THREADS:
            _, inner = self.split(self.random.choice([*loops, loops[-1]]), factor)
            self.bind(self.named(tensor, inner), free[0])

    def fits(self, loop, axis):
        if isinstance(loop.extent, Expr):
            return self.chance(0.02)
        x, y, z = (self.block | {axis: max(self.block[axis], loop.extent)}).values()
        return x * y * z <= MOST_THREADS and z <= 64

    def stage(self, tensor):
        random, loops, reads = self.random, self.bounded(tensor), self.reads()[tensor]
        buffers = random.choice([1, 1, 1, 2, 2, 3, 4]) if self.target.has_async_copy else 1
        for name in random.sample(list(reads), min(len(reads), random.choice([1, 1, 2, 3]))):
            if name.endswith("_last") and self.chance(0.9):
                continue
            if places := [loop for loop in reads[name] if loop in loops]:
                outer, inner = sorted(random.choices(places, k=2), key=loops.index)
                scopes = random.choice([["shared"], ["shared"], ["local"], ["shared", "local"]])
                if "shared" in scopes:
                    self.stage_shared(name, outer.name, buffers=1 if outer.axis else buffers)
                if "local" in scopes:
                    self.take(
                        "stage", name, "local", at=inner.name, width=random.choice([None, None, 1, 2, 4])
                    )
        if (self.is_scan(tensor) or isinstance(self.body(tensor), Update)) and self.chance(0.95):
            return
        finished = [
            loop
            for loop in takewhile(lambda each: not each.is_reduction, self.loops(tensor))
            if loop in loops
        ]
        if finished and self.chance(0.3) and not any(e.is_reduction and e.axis in BLOCK_AXES for e in loops):
            blocks = [loop for loop in finished if loop.axis in BLOCK_AXES]
            place = blocks[-1] if blocks and self.chance(0.7) else random.choice(finished)
            self.stage_shared(tensor, place.name)
            loops = loops[loops.index(place) :]
        if loops and self.chance(0.3):
            self.take("stage", tensor, "local", at=random.choice(loops).name)

    def stage_shared(self, name, at, **options):
        random, rank = self.random, len(self.schedule.state.buffer("stage", name).shape)
        extras = {
            "pad": random.choice([1, 4]),
            "swizzle": random.choice([True, 1, 2]),
            "layout": random.sample(range(rank), rank),
            "width": random.choice([1, 2, 4]),
        }
        self.take(
            "stage", name, "shared", at=at, **options, **{k: v for k, v in extras.items() if self.chance(0.2)}
        )

    def take_blindly(self):
        random, loop = self.random, self.random.choice(self.schedule.loops)
        tensor = random.choice(list(self.reads()))
        steps = [
            ("split", loop.name, random.choice(FACTORS)),
            ("bind", loop.name, random.choice(GPU_AXES)),
            ("vectorize", loop.name),
            ("reorder", *(each.name for each in reversed(self.loops(loop.tensor)))),
            ("compute_at", tensor, loop.name),
            ("inline", tensor),
            (random.choice(["tournament", "balance"]), tensor, random.choice(FACTORS)),
            ("scatter", tensor, random.choice(["atomic", "store"])),
            (
                "stage",
                random.choice([tensor, *self.reads()[tensor]]),
                random.choice(["shared", "local"]),
                loop.name,
            ),
        ]
        self.take(*random.choice(steps))
