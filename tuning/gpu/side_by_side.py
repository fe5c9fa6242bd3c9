"""Our kernels beside their peers and the card's copy rate, and the host time of a call."""

import statistics
import time
from functools import partial

import numpy as np

import workbench as wb
from tuning import cases, peers
from tuning.programs import PROGRAMS
from workbench.kernels import GALLERY, saxpy
from workbench.runtime import expect, load_cupy, time_interleaved

TARGETS = (
    *((name, size) for name in ("matmul_float16", "matmul_bfloat16") for size in ("large", "awkward")),
    ("matmul_bias_relu", "large"),
    ("matmul_bias_relu", "awkward"),
    ("matmul_bias_gelu", "large"),
    ("attention", "large"),
    ("causal_attention", "large"),
    ("matmul", "large"),
    ("matmul", "awkward"),
    ("conv2d", "large"),
    ("conv2d_float16", "large"),
    ("transpose", "awkward"),
)
TRIALS_FOR_TARGETS, TRIALS, TRIALS_IN_REHEARSAL = 48, 12, 2
TUNING_SECONDS = 40


def _cases(pairs, small, trials):
    if small:
        pairs, trials = [(name, "small") for name, _ in pairs], min(trials, TRIALS_IN_REHEARSAL)
    return {f"{name} {size}": partial(measure, name, size, trials) for name, size in pairs}


def _others(are_irregular):
    pairs = [
        (name, size) for name in GALLERY for size in GALLERY[name].sizes if size not in ("small", "medium")
    ]
    pairs = [pair for pair in pairs if pair not in TARGETS and cases.is_irregular(*pair) == are_irregular]
    return sorted(pairs, key=lambda pair: pair[1] != "large")


def targets(small):
    return _cases(TARGETS, small, TRIALS_FOR_TARGETS)


def irregular(small):
    """These are not tuned, as the reference of a whole scan or scatter is slow."""
    return _cases(_others(are_irregular=True), small, 0)


def gallery(small):
    return {
        "host time": partial(host_time, *(5, 3) * small),
        **_cases(_others(are_irregular=False), small, TRIALS),
    }


def _tuned(entry, specs, trials):
    """The best kernel by its label, and what the row says of the search. The others are timed in any case."""
    options = {"trials": trials, "timeout": TUNING_SECONDS, "seed": 0, "progress": False}
    try:
        result = wb.tune(entry.program, *specs, out=entry.out(specs), **options)
        return {"tuned": result.best}, {
            "trials": len(result.trials),
            "config": "default" if result.default_won else result.config,
            "failed_trials": sorted({trial.status for trial in result.trials if not trial.ok}),
        }
    except wb.Error as error:
        return {}, {"tuning_error": error.reason}


def _on_wgmma(entry, specs):
    """What the default becomes once `wgmma` is proven. The tuner's worker runs it first, in case it hangs."""
    try:
        schedule = entry.program.schedule_with({"instruction": "wgmma"}, *specs)
    except wb.ArgumentError:  # this program or this card has no such knob
        return {}, {}
    try:
        wb.tune(entry.program, *specs, space=lambda s, knob: schedule, timeout=TUNING_SECONDS, progress=False)
    except wb.Error as error:
        return {}, {"wgmma_error": error.reason}
    return {"wgmma": schedule.build()}, {}


def checked_launches(kernels, args, expected):
    """Each kernel's prepared call, once its results are as expected."""
    launches = {label: kernel.prepare(*args) for label, kernel in kernels.items()}
    for label, launch in launches.items():
        for result in launch.results:
            result.reshape(-1).view(np.uint8).fill(0xFF)  # the pool may hand out the last kernel's results
        launch()
        comparison = expected.compare(launch.results)
        assert comparison.ok, f"{label}: {comparison.message}"
    return launches


def _centred(array):
    """Values of [0, 1), given a mean of 0 and a variance of 1.

    Long sums of positive terms are all alike, which would hide mistakes. They also draw less power.
    """
    return ((array.astype(np.float32) - 0.5) * 12**0.5).astype(array.dtype)


def measure(name, size, trials):
    """The default, hand-written and tuned kernels, each checked, then timed in turns with the peers."""
    cupy, entry = load_cupy(), PROGRAMS[name]
    peers.free_memory(cupy)
    specs = entry.arguments(size)
    tuned, search = _tuned(entry, specs, trials) if trials else ({}, {})
    unproven, failure = ({}, {}) if "wgmma" in wb.ir.PROVEN_INSTRUCTIONS else _on_wgmma(entry, specs)
    kernels = {"default": entry.program.kernel(*specs), **tuned, **unproven}
    if (
        size in ("large", "small") and entry.is_hand_scheduled
    ):  # the hand-written schedules are made for these
        kernels["hand"] = entry.schedule(entry.program.schedule(*specs)).build()

    args = cases.device_arguments(name, size)
    if name in peers.CONTRACTIONS:
        args = list(map(_centred, args))
    launches = checked_launches(kernels, args, expect(kernels["default"].graph, args, sample=1024))
    if out := entry.out(args):  # only now, since the first kernel would leave the right result for the others
        launches = {label: kernel.prepare(*args, out=out) for label, kernel in kernels.items()}

    # The copy reads half of the least bytes that the kernel must move, and writes the other half.
    least = cases.least_bytes(name, specs)
    source, sink = (cupy.empty(least // 2, np.uint8) for _ in range(2))
    others, peer_errors = peers.calls_for(name, cupy, args)
    others["copy"] = partial(sink.data.copy_from_device_async, source.data, source.nbytes)
    timings = time_interleaved(launches | others, min_runs=10, budget_ms=40)
    ms = {label: round(timing.time_ms, 5) for label, timing in timings.items()}
    return {
        "program": name,
        "sizes": entry.sizes[size],
        "bytes": least,
        "flops": int(kernels.get("tuned", kernels["default"]).predict(*specs).flops),
        "kernels": [
            {"label": label, "time_ms": ms[label], "steps": kernel.schedule.to_json()}
            for label, kernel in kernels.items()
        ],
        "peers": {label: ms[label] for label in others},
        "peer_errors": peer_errors,
        **search,
        **failure,
    }


def host_time(calls=500, rounds=15):
    """Microseconds of host time for a call on CuPy arrays with `out=`, beside a bare RawKernel launch."""
    cupy = load_cupy()
    x, y, z = (cupy.zeros(1024, np.float32) for _ in range(3))
    kernel = saxpy.kernel(2.0, x, y)
    raw, a = cupy.RawKernel(kernel.source, kernel.rendered.entries[0]), np.float32(2)
    grid, block = (
        [extent.value for extent in dims] for dims in (kernel.functions[0].grid, kernel.functions[0].block)
    )
    grid, block = tuple(grid), tuple(block)
    contenders = {
        "RawKernel": lambda: raw(grid, block, (a, x, y, z)),
        "kernel": lambda: kernel(2.0, x, y, out=z),
        "program": lambda: saxpy(2.0, x, y, out=z),
    }
    samples = {label: [] for label in contenders}
    for _ in range(rounds):
        for label, call in contenders.items():
            cupy.cuda.get_current_stream().synchronize()
            began = time.perf_counter()
            for _ in range(calls):
                call()
            samples[label].append((time.perf_counter() - began) / calls * 1e6)
    return {"us": {label: round(statistics.median(each), 2) for label, each in samples.items()}}
