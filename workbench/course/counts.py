"""What requirements count. Each is read off the simulator's counters, never off the cost model or NVRTC."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from workbench import ir
from workbench.cost_model.instructions import nodes_of
from workbench.course.attempts import Attempt
from workbench.course.marking import Count
from workbench.sim.launch import Site


def _count(label: str) -> Callable[[Callable[[Attempt], int]], Count[Attempt]]:
    return lambda function: Count(label, function)


def in_one_thread(body: Sequence[Site], weight: Callable[[Site], int]) -> int:
    """The sum of the statements' weights along the longest way through a body."""
    return sum(
        weight(site) + site.trips * max((in_one_thread(inner, weight) for inner in site.bodies), default=0)
        for site in body
    )


def _in_busiest_thread(attempt: Attempt, weight: Callable[[Site], int]) -> int:
    return max(in_one_thread(launch.sample.launch.body, weight) for launch in attempt.profile.launches)


def _elements(buffer: ir.Buffer, site: Site) -> int:
    return sum(touch.lanes for touch in site.touches if touch.element.buffer.name == buffer.name)


def _applications(operator: str, site: Site) -> int:
    return sum(isinstance(node, ir.Apply) and node.op == operator for node in nodes_of(site))


def calls(operator: str) -> Count[Attempt]:
    def count(attempt: Attempt) -> int:
        runs = (each for launch in attempt.profile.launches for each in launch.sample.threads.items())
        return round(sum(threads * _applications(operator, site) for site, threads in runs))

    return Count(f"Calls of {operator}", count)


def calls_per_thread(operator: str) -> Count[Attempt]:
    weight = partial(_applications, operator)
    return Count(f"Calls of {operator} in the busiest thread", partial(_in_busiest_thread, weight=weight))


@_count("Launches")
def launches(attempt: Attempt) -> int:
    return len(attempt.profile.launches)


@_count("Blocks")
def blocks(attempt: Attempt) -> int:
    return sum(prod(launch.grid) for launch in attempt.profile.launches)


@_count("Warps")
def warps(attempt: Attempt) -> int:
    return sum(prod(launch.grid) * launch.work.warps for launch in attempt.profile.launches)


@_count("Elements that one thread computes")
def results_per_thread(attempt: Attempt) -> int:
    return _in_busiest_thread(attempt, partial(_elements, attempt.kernel.graph.outputs[0]))


@_count("Elements that one thread reads")
def reads_per_thread(attempt: Attempt) -> int:
    return _in_busiest_thread(attempt, partial(_elements, attempt.kernel.graph.inputs[0]))


@_count("Times that the input is read")
def input_reads(attempt: Attempt) -> int:
    buffer = attempt.kernel.graph.inputs[0]
    read = sum(access.bytes for access in attempt.global_accesses if access.buffer == buffer.name)
    return -(-read // (prod(buffer.static_shape or ()) * buffer.dtype.itemsize))


@_count("Bytes in the narrowest access")
def access_bytes(attempt: Attempt) -> int:
    return min(access.bytes_per_thread for access in attempt.global_accesses)


@_count("Requests to global memory")
def requests(attempt: Attempt) -> int:
    return sum(access.requests for access in attempt.global_accesses)


@_count("Sectors")
def sectors(attempt: Attempt) -> int:
    return attempt.profile.sectors


@_count("Bank conflicts")
def conflicts(attempt: Attempt) -> int:
    return attempt.profile.bank_conflicts


@_count("Bytes of shared memory in a block")
def shared_bytes(attempt: Attempt) -> int:
    return attempt.profile.shared_bytes


@_count("Requests to shared memory")
def shared_requests(attempt: Attempt) -> int:
    return sum(access.requests for access in attempt.profile.accesses if access.scope == "shared")


@_count("Divisions and remainders in the kernel")
def divisions(attempt: Attempt) -> int:
    nodes = {node for site in attempt.sites for node in nodes_of(site)}
    return sum(isinstance(node, ir.Apply) and node.op in ("floordiv", "mod") for node in nodes)


@_count("Bits in an index")
def index_bits(attempt: Attempt) -> int:
    return max(launch.sample.launch.function.index_bits or 64 for launch in attempt.profile.launches)
