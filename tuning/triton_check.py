"""Whether the PTX simulator gives right results, and no false alarm, for code that is right on hardware.

    python -m tuning.triton_check [--python PATH] [--mutate] [WORD ...]

Triton compiles the kernels of triton_kernels.py with no GPU. `--python` is an interpreter that has Triton, by
default $TRITON_PYTHON or this one. Words pick the cases whose names have them. With `--mutate`, each kind of
fence and wait is also dropped or weakened in each kernel's PTX, and the simulator should find a fault.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import product
from math import prod
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from workbench.errors import Error
from workbench.ptx import parse
from workbench.shared_layouts import SWIZZLES, TensorMap
from workbench.sim import Fault, ptx
from workbench.targets import H100, WARP

DTYPES = {
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp32": np.float32,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
    "i8": np.int8,
    "i32": np.int32,
}
TRITON_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
# A pattern in the PTX, and what to put in place of each match.
MUTATIONS = {
    "no wgmma.fence": (r"wgmma\.fence[^;]*;", ""),
    "no wgmma.commit_group": (r"wgmma\.commit_group[^;]*;", ""),
    "no wgmma.wait_group": (r"wgmma\.wait_group[^;]*;", ""),
    "one more wgmma in flight": (r"(wgmma\.wait_group\S*\s+)(\d+)", lambda m: f"{m[1]}{int(m[2]) + 1}"),
    "no fence.proxy.async": (r"fence\.proxy\.async[^;]*;", ""),
    "no mbarrier wait": (r"mbarrier\.try_wait\S*\s+(\S+),[^;]*;", r"mov.pred \1, -1;"),
    "one parity only": (r"(mbarrier\.try_wait\S*\s+\S+,\s*\[[^]]*\]),[^;]*;", r"\1, 1;"),
    "16 bytes too many": (r"(expect_tx[^;]*, )(\d+);", lambda m: f"{m[1]}{int(m[2]) + 16};"),
    "half the bytes": (r"(expect_tx[^;]*, )(\d+);", lambda m: f"{m[1]}{int(m[2]) // 2};"),
    "one arrival too many": (r"(mbarrier\.init[^;]*, )(\d+);", lambda m: f"{m[1]}{int(m[2]) + 1};"),
    "no wait for bulk stores": (r"cp\.async\.bulk\.wait_group[^;]*;", ""),
    "no cp.async wait": (r"cp\.async\.wait_group[^;]*;", ""),
    "no bar.sync": (r"bar\.sync[^;]*;", ""),
}


class Boxes(NamedTuple):
    """An array that a kernel takes as a tensor descriptor. `swizzle` is for Gluon, which needs to be told."""

    array: np.ndarray
    box: tuple[int, ...]
    swizzle: int | None = None


@dataclass
class Case:
    """A launch. The argument at `output` should end as `expected`."""

    name: str
    kernel: str
    arguments: list
    constants: dict
    grid: tuple[int, int]
    output: int
    expected: np.ndarray
    options: dict = field(default_factory=dict)
    capability: int = 90
    tolerance: float = 0.0

    @property
    def request(self):
        aligned = [
            n for n, x in enumerate(self.arguments) if isinstance(x, np.ndarray | int) and _is_aligned(x)
        ]
        types = [_triton_type(argument) for argument in self.arguments]
        names = "kernel", "constants", "capability", "options"
        return {name: getattr(self, name) for name in names} | {"types": types, "aligned": aligned}


def _is_aligned(argument):
    return isinstance(argument, np.ndarray) or argument % 16 == 0


def _triton_type(argument):
    if isinstance(argument, int):
        return "i32"
    if isinstance(argument, np.ndarray):
        return "*" + TRITON_NAMES[argument.dtype]
    array, box, swizzle = argument
    layout = "" if swizzle is None else f",NVMMASharedLayout({swizzle}, {8 * array.itemsize})"
    return f"tensordesc<{TRITON_NAMES[array.dtype]}{list(box)}{layout}>"


def small_integers(shape, dtype, seed):
    """Every type holds them, and their sums of products, exactly. So results must be equal."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(DTYPES[dtype])


def matmul(kernel, dtype, tile, layout="NN", relu=False, warps=4, stages=3, capability=90, total=None):
    """`layout` has a T for an operand that is stored transposed. No tile divides the sizes."""
    (bm, bn, bk), (ta, tb) = tile, (letter == "T" for letter in layout)
    m, n, k = bm + 16, (3 if kernel == "persistent" else 1) * bn + 16, 5 * bk + 16
    a, b = small_integers((m, k), dtype, 0), small_integers((k, n), dtype, 1)
    total = DTYPES[total or ("i32" if dtype == "i8" else "fp32")]
    expected = ((a.astype(float).clip(0) if relu else a.astype(float)) @ b.astype(float)).astype(total)
    arrays = [a.T.copy() if ta else a, b.T.copy() if tb else b, np.zeros_like(expected)]
    constants = {"BM": bm, "BN": bn, "BK": bk, "TA": ta, "TB": tb, "RELU": relu}
    if kernel != "by_pointers":
        boxes = (bk, bm) if ta else (bm, bk), (bn, bk) if tb else (bk, bn), (bm, bn)
        arrays = [
            Boxes(array, box, 128 if kernel == "with_producer" else None) for array, box in zip(arrays, boxes)
        ]
    if kernel == "with_producer":
        constants = {"STAGES": stages}
    name = f"{kernel} sm_{capability} {dtype} {bm}x{bn}x{bk} {layout} warps={warps} stages={stages}"
    name += " relu" * relu + f" to {np.dtype(total)}"
    grid = (3, 1) if kernel == "persistent" else (2, 2)
    options = {"num_warps": warps, "num_stages": stages}
    return Case(name, kernel, [*arrays, m, n, k], constants, grid, 2, expected, options, capability)


def with_layouts(swizzle, ta, tb):
    a, b = small_integers((128, 64), "fp16", 0), small_integers((64, 128), "fp16", 1)
    constants = {"M": 128, "N": 128, "K": 64, "SWIZZLE": swizzle, "TA": ta, "TB": tb}
    name = f"with_layouts swizzle={swizzle} A {'MK'[not ta]}-major B {'NK'[tb]}-major"
    expected = a.astype(np.float32) @ b.astype(np.float32)
    return Case(name, "with_layouts", [a, b, np.zeros_like(expected)], constants, (1, 1), 2, expected)


def move_box(dtype, box, loads):
    """The box lies over the tensor's far edges, and for a load also over a near one."""
    unit = 16 // np.dtype(DTYPES[dtype]).itemsize
    corner = [*[-1 if loads else 1, 1, 1, 1][: len(box) - 1], unit]
    tensor, dense = small_integers(box, dtype, 0), small_integers(prod(box), dtype, 1)
    padded = np.pad(tensor, unit)
    window = tuple(slice(unit + start, unit + start + extent) for start, extent in zip(corner, box))
    if loads:
        expected = padded[window].ravel()
    else:
        padded[window] = dense.reshape(box)
        expected = padded[(slice(unit, -unit),) * len(box)]
    arguments = [Boxes(tensor, box), dense, *[*corner, 0, 0, 0, 0][:5]]
    constants = {"SIZE": prod(box), "RANK": len(box), "LOADS": loads}
    name = f"move_box {'load' if loads else 'store'} {dtype} {'x'.join(map(str, box))}"
    return Case(name, "move_box", arguments, constants, (1, 1), int(loads), expected)


def attention(rows, warps):
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((n, 64)).astype(np.float16) for n in (200, 256, 256))
    weights = np.exp(q.astype(float) @ k.astype(float).T / 8)
    expected = weights @ v.astype(float) / weights.sum(1, keepdims=True)
    arrays = [Boxes(q, (rows, 64)), Boxes(k, (64, 64)), Boxes(v, (64, 64)), Boxes(0 * q, (rows, 64))]
    constants, grid = {"BM": rows, "BN": 64, "D": 64}, (-(-len(q) // rows), 1)
    options = {"num_warps": warps}
    return Case(
        f"attention {rows} rows", "attention", [*arrays, 256], constants, grid, 3, expected, options, 90, 2e-3
    )


def all_cases():
    layouts, flags = ("NN", "NT", "TN", "TT"), (False, True)
    cases = [
        with_layouts(*choice) for choice in product(SWIZZLES[1:], flags, flags)
    ]  # Triton always swizzles
    for kernel in ("by_pointers", "by_boxes"):
        tiles = (64, 16, 16), (64, 32, 32), (128, 128, 64)
        cases += [matmul(kernel, "fp16", tile, layout) for tile, layout in product(tiles, layouts)]
        cases += [
            matmul(kernel, dtype, (64, 64, 64), "NT") for dtype in DTYPES if dtype not in ("fp16", "i32")
        ]
        cases += [matmul(kernel, dtype, (64, 64, 32), "NT", relu=True) for dtype in ("fp16", "fp32", "i8")]
        cases += [
            matmul(kernel, "bf16", (128, 256, 64), warps=8, total="bf16" if kernel == "by_boxes" else None),
            matmul(kernel, "fp16", (64, 64, 128), "TN", stages=1),
            matmul(kernel, "fp16", (128, 64, 32), relu=True, warps=8, stages=4, total="fp16"),
            matmul(kernel, "fp32", (64, 32, 32), "TN", stages=2),
        ]
    cases += [
        matmul("persistent", "fp16", (128, 128, 64), "NT", warps=8, total="fp16"),
        matmul("persistent", "bf16", (64, 64, 32)),
        matmul("with_producer", "fp16", (128, 128, 64), warps=8, total="fp16"),
        matmul("with_producer", "bf16", (64, 64, 64), stages=2),
        attention(64, 4),
        attention(128, 8),
    ]
    boxes = [("fp32", (64,)), ("fp32", (16, 8)), ("fp16", (16, 32)), ("i8", (32, 128)), ("fp32", (8, 64))]
    boxes += [("bf16", (4, 8, 64)), ("fp32", (2, 4, 8, 16)), ("i32", (2, 2, 4, 8, 8)), ("fp32", (2, 16))]
    cases += [move_box(dtype, box, loads) for (dtype, box), loads in product(boxes, flags)]
    for dtype, layout in product(("fp16", "bf16", "fp32", "i8"), ("NN", "NT")):
        cases.append(matmul("by_pointers", dtype, (64, 64, 32), layout, capability=80))
    return cases


def triton_python():
    return os.environ.get("TRITON_PYTHON", sys.executable)


def compile_cases(cases, python):
    """What triton_kernels.py gives for each."""
    script, requests = Path(__file__).with_name("triton_kernels.py"), [case.request for case in cases]
    command = [python, "-W", "ignore", script]
    done = subprocess.run(command, input=json.dumps(requests), capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(
            f"{done.stderr[-3000:]}\n{python} could not compile the kernels. Does it have Triton?"
        )
    return json.loads(done.stdout)


def launch_of(case, compiled):
    """The launch as Triton's launcher makes it, and its arrays by the position of their arguments."""
    values, arrays, maps = [], {}, iter(compiled["maps"])

    def numbers(dtype, given):
        return [ptx.ParameterValue("a number", dtype(number).tobytes()) for number in given]

    for position, argument in enumerate(case.arguments):
        if isinstance(argument, int):
            values += numbers(np.int32, [argument])
            continue
        name, data = f"arg{position}", argument.array if isinstance(argument, Boxes) else argument
        arrays[position] = array = ptx.GlobalArray(name, data.dtype, data.shape, data)
        if isinstance(argument, Boxes):
            chosen = next(maps)
            tensor = TensorMap.of_array(
                data.dtype.name, data.shape, chosen["block_size"], SWIZZLES[chosen["swizzle"]]
            )
            values += [ptx.tensor_map_value(name, tensor, array), *numbers(np.int32, data.shape)]
            values += numbers(np.int64, [stride // data.itemsize for stride in data.strides])
        else:
            values.append(ptx.ParameterValue(name, pointers={0: array}))
    values += numbers(np.int64, [0, 0])  # pointers to scratch memory, which these kernels do not use
    block = compiled["warps"] * WARP, 1, 1
    return ptx.PtxLaunch((*case.grid, 1), block, values, H100, compiled["shared"]), arrays


def is_right(case, compiled, text=None):
    """Simulate with every check on. It raises at a fault. `text` is other PTX to run."""
    module = parse(text or compiled["ptx"])
    launch, arrays = launch_of(case, compiled)
    result = ptx.run(ptx.PtxProgram(module, case.kernel), launch).contents(arrays[case.output])
    return np.allclose(result.astype(float), case.expected.astype(float), rtol=0, atol=case.tolerance)


def mutants(case, compiled):
    """Each mutation that applies, with the kind of fault that it gives, or None if it gives none."""
    for name, (pattern, replacement) in MUTATIONS.items():
        if (text := re.sub(pattern, replacement, compiled["ptx"])) != compiled["ptx"]:
            try:
                is_right(case, compiled, text)
                yield name, None
            except Fault as fault:
                yield name, fault.kind


def instructions_in(text):
    """The forms of the products and the tensor copies in some PTX."""
    forms = re.findall(r"\b(wgmma|mma)\.\S*?(m\d+n\d+k\d+)(?:\.row\.col)?(\S*)", text)
    return {f"{name} {shape}{types}" for name, shape, types in forms} | set(
        re.findall(r"tensor\.\dd\.[a-z]+", text)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("words", nargs="*")
    parser.add_argument("--python", default=triton_python())
    parser.add_argument("--mutate", action="store_true")
    options = parser.parse_args()
    cases = [case for case in all_cases() if all(word in case.name for word in options.words)]
    if not cases:
        parser.error("no case has all those words in its name")
    right, seconds, tried, found = 0, 0.0, Counter(), Counter()
    for case, compiled in zip(cases, compile_cases(cases, options.python)):
        if "error" in compiled:
            print(f"{case.name}: Triton cannot compile it: {compiled['error']}")
            continue
        start = time.process_time()
        try:
            outcome = "right" if is_right(case, compiled) else "WRONG"
        except Error as error:
            outcome = f"FAULT\n{error}"
        right, seconds = right + (outcome == "right"), seconds + time.process_time() - start
        print(f"{case.name} [{', '.join(sorted(instructions_in(compiled['ptx'])))}]: {outcome}", flush=True)
        for name, kind in mutants(case, compiled) if options.mutate and outcome == "right" else ():
            tried[name], found[name] = tried[name] + 1, found[name] + bool(kind)
            print(f"    {name}: {kind or 'NO FAULT'}", flush=True)
    print(f"\n{right} of {len(cases)} right with no fault, in {seconds:.0f} s")
    for name in tried:
        print(f"{name}: {found[name]} of {tried[name]} found")
    return right < len(cases)


if __name__ == "__main__":
    sys.exit(main())
