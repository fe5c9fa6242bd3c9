"""What the GPU script measures: one kernel beside its peers, and the host time of a call."""

import statistics
import time
from functools import cache, partial
from importlib import metadata, util

import numpy as np

import workbench as wb
from tuning import cases, peers
from workbench.kernels import GALLERY, saxpy
from workbench.runtime import expect, load_cupy, time_interleaved


def torch_version():
    return metadata.version("torch") if util.find_spec("torch") else None


@cache
def _torch():
    """PyTorch with TF32 off, or None if it is missing or has no CUDA."""
    if not torch_version():
        return None
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    return torch if torch.cuda.is_available() else None


def _as_tensors(args):
    return [_torch().from_dlpack(each) if hasattr(each, "shape") else each for each in args]


def warm_torch_compile(name, size):
    if _torch():
        peers.compiled(_torch(), name)(*_as_tensors(cases.device_arguments(name, size)))


def _peers(name, args):
    """For each peer, a function that sets it up and gives the call to time."""
    cupy, found = load_cupy(), {}
    if name in peers.CUPY:
        found["cupy"] = lambda: partial(peers.CUPY[name], cupy, *args)
    if name in peers.NATIVE:
        label, set_up = peers.NATIVE[name]
        found[label] = partial(set_up, cupy, *args)
    if torch := _torch():
        found["torch"] = lambda: partial(peers.TORCH[name], torch, *_as_tensors(args))
        if name in peers.FUSED:
            found["torch.compile"] = lambda: partial(peers.compiled(torch, name), *_as_tensors(args))
        if name.startswith("matmul"):
            found["cublas"] = lambda: partial(torch.matmul, *_as_tensors(args[:2]))
    return found


def _working(set_ups):
    """The peers' calls that run here, and the errors of the others, since a library's build may lack one."""
    calls, errors = {}, {}
    for label, set_up in set_ups.items():
        try:
            (call := set_up())()
            calls[label] = call
        except Exception as error:
            errors[label] = repr(error)[:200]
    return calls, errors


def gallery_case(name, size, trials, steps):
    """The default, hand-written and tuned kernels, each checked, then timed in turns with the peers.

    Their steps go into the StepTable `steps`. With no trials, nothing is tuned.
    """
    cupy, entry = load_cupy(), GALLERY[name]
    specs, args = entry.arguments(size), cases.device_arguments(name, size)
    kernels, tuning = {"default": entry.program.kernel(*specs)}, {}
    if trials:
        began, trials = time.monotonic(), trials * (1 + (name in peers.CONTRACTIONS))
        tuned = wb.tune(entry.program, *specs, out=entry.out(specs), trials=trials, seed=0, progress=False)
        kernels["tuned"] = tuned.best
        tuning = {
            "config": "default" if tuned.default_won else tuned.config,
            "failed_trials": sorted({trial.status for trial in tuned.trials if not trial.ok}),
            "tuning_seconds": round(time.monotonic() - began, 1),
        }
    if size == "large" and entry.is_hand_scheduled:  # the sizes that the hand-written schedules are made for
        kernels["hand"] = entry.schedule(entry.program.schedule(*specs)).build()

    expected = expect(kernels["default"].graph, args, sample=1024)
    launches = {label: kernel.prepare(*args) for label, kernel in kernels.items()}
    for label, launch in launches.items():
        for result in launch.results:
            result.fill(-1)
        launch()
        comparison = expected.compare(launch.results)
        assert comparison.ok, f"{label}: {comparison.message}"
    if out := entry.out(args):  # only now, since the first kernel would leave the right result for the others
        launches = {label: kernel.prepare(*args, out=out) for label, kernel in kernels.items()}

    # The copy reads half of the least bytes that the kernel must move, and writes the other half.
    least = cases.least_bytes(name, specs)
    source, sink = (cupy.empty(least // 2, np.uint8) for _ in range(2))
    copy = partial(sink.data.copy_from_device_async, source.data, source.nbytes)
    others, peer_errors = _working(_peers(name, args))
    timings = time_interleaved({**launches, **others, "copy": copy}, min_runs=10, budget_ms=40)
    return {
        "arguments": [str(wb.spec(x.shape, x.dtype) if isinstance(x, np.ndarray) else x) for x in specs],
        "bytes": least,
        "flops": int(kernels.get("tuned", kernels["default"]).predict(*specs).flops),
        "ms": {label: round(timing.time_ms, 5) for label, timing in timings.items()},
        "steps": {label: steps.add(kernel.schedule.to_json()) for label, kernel in kernels.items()},
        "peer_errors": peer_errors,
        **tuning,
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
