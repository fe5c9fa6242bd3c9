"""KernelBench's levels 1 and 2 through `wb.from_torch`, with default schedules.

    python -m tuning.kernelbench match CHECKOUT [ID...]    at small sizes, the simulator against PyTorch
    python -m tuning.kernelbench predict CHECKOUT [ID...]  at full size, the predicted time over its limit
    python -m tuning.kernelbench gpu CHECKOUT [ID...]      measured, beside eager PyTorch and torch.compile

CHECKOUT is a copy of ScalingIntelligence/KernelBench. An id is one such as L1_50, or L2 for a whole level.
"""

import argparse
import copy
import statistics
import time
from functools import cache, partial

import torch

import workbench as wb
from tuning.kernelbench_problems import measure, problems
from workbench.runtime.timing import time_interleaved

TARGET = "sim:h100"
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}
LARGE_MATMUL = 4096
# Activations, norms, reductions, a loss, products and convolutions, and then ten fused programs.
GPU_IDS = [f"L1_{n}" for n in (1, 23, 26, 36, 40, 42, 47, 82, 88, 94)]
GPU_IDS += [f"L2_{n}" for n in (1, 9, 12, 22, 29, 37, 57, 64, 76, 99)]

copy_program = wb.program(lambda X: wb.compute(X.shape, lambda i: X[i], name="Y"))


def as_program(model, inputs):
    """The model as a program, and a remark. It stays in its default mode unless that draws random numbers."""
    program = wb.from_torch(model)
    try:
        program.graph(*inputs)
    except wb.ProgramError as error:
        if "random numbers" not in error.reason:
            raise
        model.eval()
        return program, "in eval(), for dropout"
    return program, ""


def limit_ms(model, inputs):
    """The longer of a copy of the bytes that must move and a large matmul of as many FLOPs, as predicted."""
    flops, tensors = measure(model, inputs)
    elements = max(sum(tensor.nbytes for tensor in tensors) // 8, 1)  # each is 4 bytes read and 4 written
    copy_ms = copy_program.kernel(wb.spec((-(-elements // 4) * 4,)), target=TARGET).predict().time_ms
    return max(copy_ms, flops and flops * _matmul_ms_per_flop(tensors[-1].dtype))


@cache
def _matmul_ms_per_flop(dtype):
    square = wb.spec((LARGE_MATMUL, LARGE_MATMUL), dtype)
    return wb.kernels.matmul.kernel(square, square, target=TARGET).predict().time_ms / (2 * LARGE_MATMUL**3)


def match(problem):
    """Compare the results, and the buffers that the model updates. Give the remark."""
    model, inputs = problem.instantiate("cpu", problem.small_sizes())
    program, remark = as_program(model, inputs)
    twin, twin_inputs = copy.deepcopy((model, inputs))
    with torch.no_grad():
        torch.testing.assert_close(program(*inputs), twin(*twin_inputs), **TOLERANCE)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), **TOLERANCE)
    shapes = " ".join("x".join(map(str, x.shape)) for x in inputs if torch.is_tensor(x))
    return remark, f"matches  {shapes}  {remark}"


def predict(problem):
    """Give the ratio of the predicted time to the limit."""
    model, inputs = problem.instantiate("meta")
    program, _ = as_program(model, inputs)
    profile, limit = program.kernel(*inputs, target=TARGET).predict(*inputs), limit_ms(model, inputs)
    launches = " + ".join(f"{launch.time_ms:.3f}" for launch in profile.launches)
    ratio = profile.time_ms / limit
    return ratio, f"{ratio:7.2f} x {limit:8.3f} ms  {len(profile.launches):2} launches: {launches}"


def gpu(problem):
    """Give our speed over that of eager PyTorch and of torch.compile."""
    model, inputs = problem.instantiate("cuda")
    if any(isinstance(module, torch.nn.Dropout) for module in model.modules()):
        model.eval()
    torch.compiler.reset()
    rivals = {"eager": model, "compile": torch.compile(model), "ours": wb.from_torch(model)}
    first_s = {}
    with torch.no_grad():
        for name, function in rivals.items():
            start = time.perf_counter()
            result = function(*inputs)
            torch.cuda.synchronize()
            first_s[name] = time.perf_counter() - start
        if not torch.allclose(result, model(*inputs), rtol=1e-3, atol=1e-3):
            raise AssertionError("the result differs from PyTorch's")
        timings = time_interleaved({name: partial(function, *inputs) for name, function in rivals.items()})
    ms = {name: timing.time_ms for name, timing in timings.items()}
    row = "  ".join(f"{name} {ms[name]:8.3f} ms (first {first_s[name]:5.2f} s)" for name in rivals)
    return (ms["eager"] / ms["ours"], ms["compile"] / ms["ours"]), row


def match_summary(remarks):
    return f"All match PyTorch. In eval(): {', '.join(id for id in remarks if remarks[id]) or 'none'}."


def predict_summary(ratios):
    near, far = sum(ratio <= 1.5 for ratio in ratios.values()), sum(ratio > 4 for ratio in ratios.values())
    worst = ", ".join(f"{id} {ratios[id]:.1f}" for id in sorted(ratios, key=ratios.get, reverse=True)[:10])
    return (
        f"Predicted on {TARGET}: {near} ({near / len(ratios):.1%}) within 1.5 times their limit, "
        f"{far} beyond 4 times, median {statistics.median(ratios.values()):.2f}. Worst: {worst}."
    )


def gpu_summary(speeds):
    eager, compiled = (statistics.geometric_mean(column) for column in zip(*speeds.values()))
    behind = [id for id in speeds if speeds[id][1] < 1]
    return (
        f"Measured on the {torch.cuda.get_device_name()}, geometric means: {eager:.2f} times the speed of "
        f"eager, {compiled:.2f} that of torch.compile. Behind torch.compile: {', '.join(behind) or 'none'}."
    )


MODES = {"match": (match, match_summary), "predict": (predict, predict_summary), "gpu": (gpu, gpu_summary)}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=MODES)
    parser.add_argument("checkout")
    parser.add_argument("ids", nargs="*")
    options = parser.parse_args(argv)
    if options.mode == "gpu":
        if not torch.cuda.is_available():
            raise SystemExit("this needs a GPU, and a PyTorch that was built for CUDA")
        torch.backends.cudnn.allow_tf32 = False  # so that all three compute in float32
    chosen = problems(options.checkout, options.ids or (GPU_IDS if options.mode == "gpu" else ()))
    (run, summary), results = MODES[options.mode], {}
    for problem in chosen:
        try:
            results[problem.id], row = run(problem)
        except Exception as error:  # one problem's failure is its result, and the others still run
            row = f"FAILS: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
        print(f"{problem.id:6} {problem.name[:44]:44} {row}", flush=True)
    print(f"\n{len(results)} of {len(chosen)} ran.", summary(results) if results else "")


if __name__ == "__main__":
    main()
