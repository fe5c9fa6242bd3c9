"""The time model, the diagnosis and the summary work on counts that no IR produced."""

from collections import Counter, defaultdict

from workbench.cost_model import AccessCounts, summary
from workbench.cost_model.diagnosis import Diagnosis
from workbench.cost_model.figures import KernelFigures, LaunchFigures
from workbench.cost_model.occupancy import occupancy
from workbench.cost_model.workload import Workload
from workbench.targets import H100

THREADS = 2**24
WARPS = THREADS // 32


class StridedLoad(LaunchFigures):
    """Each thread loads one float from a sector of its own."""

    name, grid, block = "strided", (THREADS // 256, 1, 1), (256, 1, 1)
    bytes, branches, flops_by_type = 4 * THREADS, (0, 0), Counter()
    accesses = (
        AccessCounts(
            0, 7, "ld.global.f32", "x", "global", "load", 4, WARPS, bytes, THREADS, 1 / 8, 0, 0, 1, 0
        ),
    )


def test_counts_alone_give_a_time_a_cause_and_a_summary():
    moved = 32 * THREADS
    work = Workload(
        H100,
        blocks=THREADS // 256,
        warps=8,
        occupancy=occupancy(H100, 256, 16, 0),
        instructions=defaultdict(float, memory=WARPS),
        tensor_flops=0,
        dram_reads=moved,
        dram_writes=0,
        l2_reads=moved,
        l2_writes=0,
        l2_read_lines=moved / 128,
        l2_write_lines=0,
        round_trips=WARPS,
        prefetches=False,
    )
    counts = Counter(requests=WARPS, bytes=4 * THREADS, sectors=THREADS)
    figures = KernelFigures(H100, [StridedLoad(0, work, [counts])], measured_ms=None)
    assert 1 < figures.predicted_ms / (1e3 * moved / H100.bandwidth) < 1.3
    assert figures.limit_ms < figures.predicted_ms / 5

    diagnosis = Diagnosis(figures)
    text = summary.text(
        figures, summary.notes(figures), diagnosis.verdict, diagnosis.distance_from_limit(searched=False)
    )
    assert "memory bandwidth: the load of x on line 7 uses 12% of the sectors" in text
    assert "12% global efficiency" in text and "There is no schedule to edit" in text
