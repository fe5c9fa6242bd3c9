"""What budgets count. Each is read off a profile, and none rests on the cost model or on NVRTC."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod

from workbench import ir
from workbench.course.marking import Budget
from workbench.sim import Profile
from workbench.sim.compiled import nodes_of
from workbench.sim.launch import Site

Count = Callable[[Profile], int]


def _budget(label: str) -> Callable[[Count], Callable[[int, str], Budget[Profile]]]:
    """Turns a count into a function of a limit and a hint."""
    return lambda count: lambda limit, hint: Budget(label, count, limit, hint)


def _sites(profile: Profile) -> Iterator[Site]:
    return (site for launch in profile.launches for site in launch.sample.launch.sites)


def _evaluations(profile: Profile, operator: str) -> int:
    total = 0.0
    for launch in profile.launches:
        for site, threads in launch.sample.threads.items():
            total += threads * sum(isinstance(n, ir.Apply) and n.op == operator for n in nodes_of(site))
    return round(total)


def calls(operator: str, limit: int, hint: str) -> Budget[Profile]:
    return Budget(f"Calls of {operator}", lambda profile: _evaluations(profile, operator), limit, hint)


@_budget("Launches")
def launches(profile: Profile) -> int:
    return len(profile.launches)


@_budget("Blocks")
def blocks(profile: Profile) -> int:
    return sum(prod(launch.grid) for launch in profile.launches)


@_budget("Warps")
def warps(profile: Profile) -> int:
    return sum(prod(launch.grid) * launch.work.warps for launch in profile.launches)


@_budget("Elements that one thread works through")
def elements_per_thread(profile: Profile) -> int:
    """The most that any one access to global memory covers, over the loops round it."""
    covered = (
        touch.lanes * prod(loop.trips for loop in site.loops)
        for site in _sites(profile)
        for touch in site.touches
        if touch.element.buffer.scope is ir.Scope.GLOBAL
    )
    return max(covered, default=0)


@_budget("Requests to global memory")
def requests(profile: Profile) -> int:
    return sum(access.requests for access in profile.accesses if access.scope == "global")


@_budget("Sectors")
def sectors(profile: Profile) -> int:
    return profile.sectors


@_budget("Bank conflicts")
def conflicts(profile: Profile) -> int:
    return profile.bank_conflicts


@_budget("Bytes of shared memory in a block")
def shared_bytes(profile: Profile) -> int:
    return profile.shared_bytes


@_budget("Requests to shared memory")
def shared_requests(profile: Profile) -> int:
    return sum(access.requests for access in profile.accesses if access.scope == "shared")


@_budget("Barriers that a thread passes")
def barriers(profile: Profile) -> int:
    waits = (site for site in _sites(profile) if isinstance(site.statement, ir.Barrier))
    return sum(prod(loop.trips for loop in site.loops) for site in waits)


@_budget("Divisions and remainders in the kernel")
def divisions(profile: Profile) -> int:
    nodes = {node for site in _sites(profile) for node in nodes_of(site)}
    return sum(isinstance(node, ir.Apply) and node.op in ("floordiv", "mod") for node in nodes)


@_budget("Bits in an index")
def index_bits(profile: Profile) -> int:
    return max(launch.sample.launch.function.index_bits or 64 for launch in profile.launches)
