"""The counts that exercises set budgets for. They come from the code and its profile, never from a time."""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from operator import attrgetter
from typing import Any

from workbench import cost_model, ir
from workbench.cost_model.instructions import nodes_of
from workbench.course.attempts import Attempt, CudaAttempt
from workbench.course.marking import Count
from workbench.frontend.graph import Graph
from workbench.sim.launch import Site

ELEMENT_BYTES = 4  # of every array in the exercises on CUDA


def longest_path(body: Sequence[Site], weight: Callable[[Site], int]) -> int:
    """The greatest sum of `weight` over the statements that one thread can execute, counting loop trips."""
    return sum(
        weight(site) + site.trips * max((longest_path(inner, weight) for inner in site.bodies), default=0)
        for site in body
    )


def _in_busiest_thread(attempt: Attempt, weight: Callable[[Site], int]) -> int:
    return max(longest_path(launch.sample.launch.body, weight) for launch in attempt.profile.launches)


def _elements(buffer: ir.Buffer, site: Site) -> int:
    return sum(access.lanes for access in site.accesses if access.element.buffer.name == buffer.name)


def _applications(operator: str, site: Site) -> int:
    return sum(isinstance(node, ir.Apply) and node.op == operator for node in nodes_of(site))


def calls(operator: str) -> Count[Attempt]:
    """A Count of how often all threads together evaluate an operator, such as "exp"."""

    def count(attempt: Attempt) -> int:
        runs = (run for launch in attempt.profile.launches for run in launch.sample.threads.items())
        return round(sum(threads * _applications(operator, site) for site, threads in runs))

    return Count(f"Calls of {operator}", count)


def calls_per_thread(operator: str) -> Count[Attempt]:
    weight = partial(_applications, operator)
    return Count(f"Calls of {operator} in the busiest thread", partial(_in_busiest_thread, weight=weight))


def _per_thread(label: str, kind: str, buffer_of: Callable[[Graph], ir.Buffer]) -> Count[Any]:
    """How many elements of a buffer the busiest thread reads or writes. Repeats count again.

    For CUDA, all arrays count.
    """

    def count(attempt: Attempt | CudaAttempt) -> int:
        if isinstance(attempt, CudaAttempt):
            return attempt.in_busiest_thread(("global", kind)) // ELEMENT_BYTES
        return _in_busiest_thread(attempt, partial(_elements, buffer_of(attempt.kernel.graph)))

    return Count(label, count)


def _requests(scope: str) -> Count[Attempt]:
    def count(attempt: Attempt) -> int:
        return sum(access.requests for access in attempt.profile.accesses if access.scope == scope)

    return Count(f"Requests to {scope} memory", count)


def _summed(label: str, of_launch: Callable[[cost_model.LaunchProfile], int]) -> Count[Any]:
    return Count(label, lambda attempt: sum(map(of_launch, attempt.profile.launches)))


def _index_bits(attempt: Attempt) -> int:
    return max(launch.sample.launch.function.index_bits or 64 for launch in attempt.profile.launches)


def _input_reads(attempt: Attempt) -> int:
    """The bytes read from the first input, divided by its size and rounded up."""
    buffer = attempt.kernel.graph.inputs[0]
    read = sum(access.bytes for access in attempt.global_accesses if access.buffer == buffer.name)
    return -(-read // (prod(buffer.static_shape or ()) * buffer.dtype.itemsize))


def _divisions(attempt: Attempt) -> int:
    nodes = {node for site in attempt.sites for node in nodes_of(site)}
    return sum(isinstance(node, ir.Apply) and node.op in ("floordiv", "mod") for node in nodes)


def _atomics(attempt: CudaAttempt) -> int:
    return sum(attempt.in_all_threads((scope, "atomic")) for scope in ("global", "shared")) // ELEMENT_BYTES


# A Count[Any] serves schedules and CUDA alike.
launches = Count[Any]("Launches", lambda attempt: len(attempt.profile.launches))
blocks = _summed("Blocks", lambda launch: prod(launch.grid))
warps = _summed("Warps", lambda launch: prod(launch.grid) * launch.work.warps)
index_bits = Count("Bits in an index", _index_bits)
results_per_thread = _per_thread("Elements that one thread computes", "store", lambda graph: graph.outputs[0])
reads_per_thread = _per_thread("Elements that one thread reads", "load", lambda graph: graph.inputs[0])
input_reads = Count("Times that the input is read", _input_reads)
divisions = Count("Divisions and remainders in the kernel", _divisions)
sectors = Count[Any]("Sectors", attrgetter("profile.sectors"))
conflicts = Count[Any]("Bank conflicts", attrgetter("profile.bank_conflicts"))
shared_bytes = Count[Any]("Bytes of shared memory in a block", attrgetter("profile.shared_bytes"))
threads = Count[Any]("Threads in a block", attrgetter("block_size"))
atomics = Count("Atomics", _atomics)
barriers = Count[CudaAttempt](
    "Barriers that a thread passes", lambda attempt: attempt.in_busiest_thread("barriers")
)
requests, shared_requests = _requests("global"), _requests("shared")
access_bytes = Count[Attempt](
    "Bytes in the narrowest access",
    lambda attempt: min(access.bytes_per_thread for access in attempt.global_accesses),
)
