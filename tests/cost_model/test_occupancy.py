import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest

from workbench.cost_model.occupancy import occupancy, register_limit
from workbench.targets import A100, H100, RTX4090, T4, Target

CALCULATOR = """
#include <cstdio>
#include <cuda_occupancy.h>
int main() {
    cudaOccDeviceProp card;
    cudaOccFuncAttributes kernel;
    cudaOccDeviceState state;
    cudaOccResult result;
    int threads;
    size_t shared;
    card.maxThreadsPerBlock = kernel.maxThreadsPerBlock = 1024;
    card.regsPerBlock = card.regsPerMultiprocessor = 65536;
    card.warpSize = 32;
    card.numSms = kernel.numBlockBarriers = 1;
    card.sharedMemPerBlock = 48 * 1024;
    kernel.shmemLimitConfig = FUNC_SHMEM_LIMIT_OPTIN;
    while (scanf("%d %d %d %zu %zu %d %d %zu", &card.computeMajor, &card.computeMinor,
                 &card.maxThreadsPerMultiprocessor, &card.sharedMemPerMultiprocessor,
                 &card.sharedMemPerBlockOptin, &threads, &kernel.numRegs, &shared) == 8) {
        card.reservedSharedMemPerBlock = card.sharedMemPerMultiprocessor - card.sharedMemPerBlockOptin;
        kernel.maxDynamicSharedSizeBytes = shared;
        if (cudaOccMaxActiveBlocksPerMultiprocessor(&result, &card, &kernel, &state, threads, shared))
            return 1;
        printf("%d %u\\n", result.activeBlocksPerMultiprocessor, result.limitingFactors);
    }
}
"""
FACTORS = {"threads": 1, "registers": 2, "shared memory": 4, "blocks": 8}


def test_occupancy_equals_the_toolkits_calculator(tmp_path):
    headers = [
        header for folder in sys.path for header in Path(folder).glob("nvidia/*/include/cuda_occupancy.h")
    ]
    if not headers or not shutil.which("g++"):
        pytest.skip("needs g++ and the nvidia-cuda-runtime wheel")
    program = tmp_path / "calculator"
    command = ["g++", "-x", "c++", "-I", headers[0].parent, "-o", program, "-"]
    subprocess.run(command, input=CALCULATOR, text=True, check=True)
    threads = [1, 32, 37, 64, 96, 160, 256, 384, 672, 1024]
    registers = [8, 32, 33, 40, 41, 64, 65, 80, 97, 128, 168, 169, 255]
    shared = [0, 16, 2064, 4224, 6400, 20_000, 32_768, 49_152, 65_536, 101_376, 166_912, 232_448]
    cases = [
        c
        for c in product([T4, A100, RTX4090, H100], threads, registers, shared)
        if c[3] <= c[0].max_shared_bytes
    ]
    rows = [
        (
            *divmod(t.capability, 10),
            t.threads_per_multiprocessor,
            t.shared_per_multiprocessor,
            t.max_shared_bytes,
            *rest,
        )
        for t, *rest in cases
    ]
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    answers = subprocess.run(
        [program], input=text, text=True, check=True, capture_output=True
    ).stdout.splitlines()
    for case, answer in zip(cases, answers, strict=True):
        blocks, factors = map(int, answer.split())
        ours = occupancy(*case)
        assert ours.blocks == blocks, case
        assert FACTORS[ours.limit] & factors, case
        assert (blocks > 0) == (case[2] <= register_limit(*case[:2])), case


@pytest.mark.parametrize(("target", "teraflops"), [(T4, 8.1), (A100, 19.5), (RTX4090, 82.6), (H100, 67)])
def test_peak_rates_are_the_published_ones(target, teraflops):
    assert target.peak_flops == pytest.approx(teraflops * 1e12, rel=0.01)


def test_a_real_card_is_described_by_its_attributes():
    attributes = {
        **{f"MaxBlockDim{axis}": n for axis, n in zip("XYZ", T4.max_block)},
        **{f"MaxGridDim{axis}": n for axis, n in zip("XYZ", T4.max_grid)},
        "MultiProcessorCount": 40,
        "MaxSharedMemoryPerBlockOptin": 65536,
        "MaxSharedMemoryPerMultiprocessor": 65536,
        "MaxThreadsPerBlock": 1024,
        "MaxThreadsPerMultiProcessor": 1024,
        "MaxBlocksPerMultiprocessor": 16,
        "MaxRegistersPerMultiprocessor": 65536,
        "ClockRate": 1_590_000,
        "MemoryClockRate": 5_000_000,
        "GlobalMemoryBusWidth": 256,
        "L2CacheSize": 4 * 2**20,
    }
    assert Target.from_attributes("T4", attributes, capability=75) == replace(T4, simulated=False)


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "ghz", "teraflops"),
    [
        ("NVIDIA L4", 89, 58, 2.04, 121),
        ("NVIDIA A10", 86, 72, 1.695, 125),
        ("NVIDIA A10G", 86, 80, 1.71, 70),
        ("NVIDIA A40", 86, 84, 1.74, 149.7),
        ("NVIDIA L40", 89, 142, 2.49, 181),
        ("NVIDIA L40S", 89, 142, 2.52, 366),
        ("NVIDIA L20", 89, 92, 2.52, 119.5),
        ("NVIDIA RTX 4000 Ada Generation", 89, 48, 2.175, 107),
        ("NVIDIA GeForce RTX 3090", 86, 82, 1.695, 71),
        ("RTX 4090", 89, 128, 2.52, 165),
    ],
)
def test_tensor_core_rates_are_the_published_ones(name, capability, multiprocessors, ghz, teraflops):
    rates = Target(name, capability, multiprocessors, 99 * 1024).rates
    assert rates.tensor * multiprocessors * ghz / 1000 == pytest.approx(teraflops, rel=0.01)


def test_the_h20_has_its_published_share_of_the_h200s_tensor_core_rate():
    h20, h200 = (
        Target(name, 90, n, 0).rates.tensor * n for name, n in (("NVIDIA H20", 78), ("NVIDIA H200", 132))
    )
    assert h20 / h200 == pytest.approx(148 / 989, rel=0.02)
