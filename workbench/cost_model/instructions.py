"""Estimates the instruction counts and memory round trips of a launch, once NVIDIA's compiler has run.

The compiler unrolls short loops, hoists invariant values, and eliminates common subexpressions.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import frexp, prod

from workbench import ir
from workbench.ir import FLOAT64, INDEX, Apply, Expr, Scope
from workbench.sim.launch import Launch, Site
from workbench.sim.profiler import unrolling
from workbench.sim.profiler.unrolling import is_unrolled, variables_of, written_in

PRODUCTS = (ir.MatrixMultiply, ir.WarpgroupMultiply)
_PROLOGUE = 7  # instructions that fetch the ids and the parameters, and end the thread
_LOOK_BACK_TRIPS = 2  # that a whole block waits for at the least: its ticket, and one window of tiles
_MOST_AHEAD = 32  # the most iterations of a simple loop whose loads the compiler issues together
_BUSY_REGISTERS = 12  # registers that are not available to outstanding loads
_LEAST_ROOM = 16  # registers that outstanding loads are assumed to have, however few the kernel uses
_PARTIAL_UNROLLING = 4  # the unroll factor of a long loop with a short body and no barrier

# Instructions for one float32 operation of CUDA's maths library, and how many use the special-function unit.
_LIBRARY = {
    **dict.fromkeys(("exp", "div", "sqrt"), (8, 1)),
    **dict.fromkeys(("exp2", "rsqrt"), (4, 1)),
    "fast_exp2": (1, 1),
    "tf32": (4, 0),
    **dict.fromkeys(("log", "log2", "log1p", "sin", "cos"), (24, 0)),
    **dict.fromkeys(("expm1", "erf", "tan", "arcsin", "arccos", "arctan", "hypot"), (22, 1)),
    **dict.fromkeys(("pow", "arctan2", "floordiv", "mod", "fmod"), (60, 2)),
    **dict.fromkeys(("neg", "abs"), (0, 0)),
    # The hyperbolic and special functions but tanh are estimates, by the length of their polynomials.
    **dict.fromkeys(("tanh", "cosh", "cbrt"), (16, 2)),
    **dict.fromkeys(("arcsinh", "arccosh", "arctanh"), (36, 1)),
    **dict.fromkeys(("sinh", "erfinv"), (24, 2)),
    **dict.fromkeys(("erfc", "lgamma"), (60, 2)),
}


def repeats(site: Site, node: Expr, folds_constants: bool = False) -> int:
    """How many runs of a statement share one evaluation of `node`, after unrolling and hoisting.

    With `folds_constants`, an unrolled loop's variable costs nothing, as it folds into an address's offset.
    """
    variables, shared, outermost = variables_of(site, node), 1, True
    opaque = any(var.role is ir.Role.TEMPORARY for var in variables)
    for loop in reversed(site.loops):
        changes = written_in(loop)
        stale = opaque or (bool(node.buffers) and (changes is None or not changes.isdisjoint(node.buffers)))
        unrolled = is_unrolled(loop)
        if stale or (loop.loop_variable in variables and not (unrolled and folds_constants)):
            if not unrolled:
                break
            outermost = False
        elif unrolled or outermost:
            shared *= max(loop.trips, 1)
    return shared


def nodes_of(site: Site) -> list[Expr]:
    """A statement's distinct operations. Indices into registers cost nothing, so they are left out."""

    def enter(node: Expr) -> bool:
        return not isinstance(node, ir.Element) or node.buffer.scope is not Scope.LOCAL

    roots = ir.expressions(site.statement)[
        2 if isinstance(site.statement, ir.For) else 0 :
    ]  # not a loop's bounds
    return list(dict.fromkeys(node for root in roots for node in ir.postorder(root, enter) if node.operands))


def count_instructions(launch: Launch, warps: Mapping[Site, float]) -> dict[str, float]:
    """Warp instructions other than loads and stores, by the unit that runs them."""
    total: dict[str, float] = defaultdict(float)
    index_words = 1 if launch.function.index_bits == 32 else 2
    total["other"] = _PROLOGUE * launch.blocks * launch.warps
    seen: set[tuple[Expr, tuple[Site, ...]]] = set()
    for site, runs in warps.items():
        if isinstance(site.statement, PRODUCTS):
            total["tensor"] += runs
        elif isinstance(site.statement, ir.Barrier):
            total["barrier"] += runs
        elif isinstance(site.statement, ir.BarrierStatement):
            total["other"] += runs
        elif isinstance(site.statement, ir.If):
            total["other"] += runs / repeats(site, site.statement.condition)
        elif site.loop_variable is not None and site.bodies[0] and not is_unrolled(site):
            total["integer"] += 2 * warps.get(site.bodies[0][0], 0) / _unroll_factor(site)
        if site.until is not None:  # it is tested in each iteration
            runs += warps.get(site.bodies[0][0], 0) if site.bodies[0] else 0
            total["other"] += runs
        nodes = nodes_of(site)
        sums = [node for node in nodes if isinstance(node, Apply) and node.op in ("add", "sub")]
        fused = {fused_product(node.args) for node in sums}
        for node in nodes:
            if node in fused or (not node.buffers and (node, site.loops) in seen):
                continue
            seen.add((node, site.loops))
            if isinstance(node, ir.Element):  # its address
                if node.buffer.scope is Scope.GLOBAL:
                    total["integer"] += runs / repeats(site, node.offset, True)
                continue
            linear = isinstance(node, Apply) and node.dtype is INDEX and node.op in ("add", "sub", "mul")
            unrolled = {loop.loop_variable for loop in site.loops if is_unrolled(loop)}
            if node.buffers or not variables_of(site, node) <= unrolled:
                for unit, count in cost_of(node, index_words).items():
                    total[unit] += count * runs / repeats(site, node, linear)
    return total


def fused_product(terms: Sequence[Expr]) -> Expr | None:
    """The term of a sum that costs nothing, as it becomes part of a multiply-add."""
    return next((term for term in terms if isinstance(term, Apply) and term.op == "mul"), None)


def cost_of(node: Expr, index_words: int = 1) -> dict[str, int]:
    """One operation's instructions, by unit. `index_words` is 1 for 32-bit indices, and 2 for 64-bit."""
    dtype = node.operands[-1].dtype
    match node:
        case ir.Shuffle():
            return {"shuffle": max(dtype.itemsize // 4, 1)}
        case ir.Checked():
            return {"integer": 6}
        case ir.Cast() if not (dtype.is_float or node.dtype.is_float):
            return {}
        case Apply("div", (value, ir.Const(divisor))) if dtype.is_float and abs(frexp(divisor)[0]) == 0.5:
            return cost_of(value * value)  # the compiler multiplies by the reciprocal, which is exact
        case Apply(op) if dtype.is_float:
            count, special = _LIBRARY.get(op, (1, 0))
            if dtype is FLOAT64:
                return {"float64": count * 2 if count > 1 else count}
            return {"float32": count - special, "special": special}
        case Apply("floordiv" | "mod", (_, ir.Const(divisor))):
            return {"integer": index_words if divisor & (divisor - 1) == 0 else 4 * index_words**2}
        case Apply("floordiv" | "mod"):
            return {"integer": 20 * index_words**2}
        case Apply() if dtype is INDEX:
            return {"integer": index_words}
    return {"other": 1}


def _unroll_factor(loop: Site) -> int:
    """The factor by which the compiler is expected to unroll a loop that it does not unroll fully."""
    inner = (site for site in loop.inside() if site.loop_variable is not None)
    simple = loop.until is None and written_in(loop) is not None and all(map(is_unrolled, inner))
    is_short = simple and unrolling.unrolled_size(loop.bodies[0]) <= unrolling.UNROLLED_TRIPS
    return _PARTIAL_UNROLLING if is_short else 1


def round_trips(launch: Launch, warps: Mapping[Site, float], registers: int) -> float:
    """How often, in all, a warp waits for global memory. Independent loads share one wait."""
    batches: dict[tuple[Site | None, int, bool], list[tuple[Site, ir.Access]]] = defaultdict(list)
    barriers = 0
    for site in launch.sites:
        barriers += isinstance(site.statement, ir.Barrier)
        for access in site.accesses:
            if access.element.buffer.scope is Scope.GLOBAL and not access.writes and site in warps:
                rolled = [loop for loop in site.loops if not is_unrolled(loop) or written_in(loop) is None]
                gathers = any(atom.buffers for atom in site.terms(access.element))
                batches[rolled[-1] if rolled else None, barriers, gathers].append((site, access))
    looks = [warps.get(site, 0) for site in launch.sites if isinstance(site.statement, ir.LookBack)]
    waits = _LOOK_BACK_TRIPS * launch.blocks * launch.warps * float(any(looks))
    for (loop, *_), loads in batches.items():
        inner = {site: site.loops[site.loops.index(loop) + 1 if loop else 0 :] for site, _ in loads}
        copies = {site: prod(max(nested.trips, 1) for nested in loops) for site, loops in inner.items()}
        iterations = max(warps[site] / copies[site] for site in copies)
        # Every outstanding load holds registers, unless it goes straight to shared memory.
        words = sum(
            warps[site] / repeats(site, element) * max(lanes * element.dtype.itemsize / 4, 1)
            for site, (element, lanes, _) in loads
            if not (isinstance(site.statement, ir.Copy) and site.statement.asynchronous)
            and not isinstance(site.statement, ir.TensorCopy)
        )
        ahead = min(_MOST_AHEAD, max(loop.trips, 1)) if loop and _unroll_factor(loop) > 1 else 1
        copies_in_bulk = [site.statement for site, _ in loads if isinstance(site.statement, ir.TensorCopy)]
        if len(copies_in_bulk) == len(loads) and (barrier := copies_in_bulk[0].barrier) is not None:
            # One warp starts them, and all wait. As many are in flight as the ring has buffers to spare.
            iterations, ahead = iterations * launch.warps, max(launch.size(barrier.buffer) - 1, 1)
        waits += waits_for(words, iterations / ahead, registers)
    return waits


def waits_for(words: float, batches: float, registers: int) -> float:
    """The waits for `batches` of independent loads. There are more if the `words` overflow the registers."""
    return max(words / max(registers - _BUSY_REGISTERS, _LEAST_ROOM), batches)
