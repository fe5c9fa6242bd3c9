"""Calibrate the cost model: measure varied schedules on a GPU, then fit its constants anywhere.

    python -m tuning.gpu calibration
    python -m tuning.calibrate data/h100-80gb-hbm3/calibration.jsonl [--write]

The fit rebuilds each kernel of the record. It reports errors for each program under constants fitted without
that program, and `--write` stores those fitted to all of them in the package.
"""

import argparse
import hashlib
import json
import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, astuple
from functools import partial
from importlib.resources import files
from itertools import islice
from pathlib import Path

import numpy as np

import workbench as wb
from tuning.cases import on_device
from tuning.programs import OUTSIDE, PROGRAMS
from tuning.recordings import (
    accuracy,
    plain_schedule,
    predicted,
    read,
    relative_errors,
    target_of,
    with_workloads,
)
from workbench import cost_model
from workbench.auto import derive
from workbench.cost_model import time_model
from workbench.runtime import resolve_target
from workbench.search.space.knobs import run_space

CONSTANTS_VERSION = 1
EACH, EACH_IN_REHEARSAL = 40, 4  # schedules of a case
SLOWEST_MS = 30  # a schedule predicted to take longer is not worth the GPU's time

# A program, and the sizes that its entry makes arguments from.
CASES = [
    ("saxpy", [2**25]),
    ("saxpy", [2**20 + 3]),
    ("bias_gelu", [8192, 4096]),
    ("swiglu", [4093, 4097]),
    ("embedding", [16384, 1024]),
    ("transpose", [8192, 4096]),
    ("transpose", [2047, 1025]),
    ("stencil", [8192, 4096]),
    ("row_sum", [8192, 4096]),
    ("row_sum", [2**19, 32]),
    ("column_sum", [8192, 4096]),
    ("full_sum", [2**25]),
    ("softmax", [8192, 4096]),
    ("layer_norm", [16384, 1000]),
    ("rms_norm", [4093, 4097]),
    ("cross_entropy", [2048, 16384]),
    ("conv2d", [8, 64, 56, 56, 64]),
    ("matmul", [2048, 2048, 2048]),
    ("matmul", [500, 520, 504]),
    ("matmul_bias_relu", [2048, 2048, 2048]),
    *((name, entry.sizes["large"]) for name, entry in OUTSIDE.items()),
    # The model's terms for atomics, scans and loops that follow their data rest on these alone.
    ("histogram", [2**24, 256]),
    ("row_cumsum", [8192, 4096]),
    ("full_cumsum", [2**25]),
    ("masked_sum", [8192, 4096, 4096, 4096]),
]


def careless(s, knob):
    """What a beginner tries: any loop across the threads, any block size, and no staging or fusion."""
    threads, items = knob("threads", [8, 32, 64, 128, 256, 1024]), knob("items", [1, 1, 2, 8])
    backwards, adjacent = knob("backwards", [False, False, True]), knob("adjacent", [False, True])
    for tensor in dict.fromkeys(loop.tensor for loop in s.loops):
        loops = [loop.name for loop in s.loops if loop.tensor == tensor and not loop.is_reduction]
        if not loops:
            continue
        if len(loops) > 1:
            loops = loops[::-1] if backwards else loops
            s, loops = s.reorder(*loops).fuse(*loops, into="flat"), [f"{tensor}.flat"]
        s = s.split(loops[0], threads * items, into=("block", "rest"))
        factor, names = (items, ("thread", "turn")) if adjacent else (threads, ("turn", "thread"))
        s = s.split(f"{tensor}.rest", factor, into=names)
        s = s.bind(f"{tensor}.block", "blockIdx.x").bind(f"{tensor}.thread", "threadIdx.x")
    return s


def digest(kernel):
    return hashlib.sha256(kernel.source.encode()).hexdigest()[:12]


def candidates(name, sizes, target):
    """Distinct kernels: the default, the gallery's, and random ones of which a third are careless."""
    plain = plain_schedule(name, sizes)
    spaces = {
        "derived": derive(plain.graph, target),
        "careless": careless,
        "gallery": lambda s, _: PROGRAMS[name].schedule(s),
    }
    rng, seen = random.Random(f"{name}{sizes}"), set()
    for attempt in range(150):
        space = "gallery" if attempt == 1 else "careless" if attempt % 3 == 2 else "derived"
        stray = 1 if space == "careless" else rng.choice([0.3, 1]) * (attempt > 0)

        def choose(knob, stray=stray):
            return knob.find(rng.choice(knob.choices) if rng.random() < stray else knob.default)

        point = run_space(spaces[space], plain, choose)
        if point.error or point.returned.to_json() in seen:
            continue
        seen.add(point.returned.to_json())
        try:
            kernel = point.returned.build(target)
        except wb.Error:
            continue
        if digest(kernel) not in seen and cost_model.predict(kernel.functions) < SLOWEST_MS:
            seen.add(digest(kernel))
            yield space, kernel


def cases(small):
    chosen = [(name, PROGRAMS[name].sizes["small"]) for name, _ in CASES] if small else CASES
    count = EACH_IN_REHEARSAL if small else EACH
    return {
        " ".join(map(str, (name, *sizes))): partial(measure, name, sizes, count) for name, sizes in chosen
    }


def measure(name, sizes, count):
    """The row of a case. Its kernels compile while the later ones are lowered."""
    with ThreadPoolExecutor() as pool:
        drawn = islice(candidates(name, sizes, resolve_target("cuda")), count)
        compiling = [(space, kernel, pool.submit(kernel.compile)) for space, kernel in drawn]
    args, kernels = on_device(PROGRAMS[name].program, PROGRAMS[name].make_arguments(*sizes)), []
    for space, kernel, compiled in compiling:
        timing = kernel.time(*args, min_runs=5, max_runs=15, budget_ms=15, bound_ms=2)
        kernels.append(
            {
                "space": space,
                "time_ms": float(f"{timing.time_ms:.5g}"),
                "spread": round(timing.spread, 3),
                "registers": compiled.result().registers,
                "spill_bytes": compiled.result().spill_bytes,
                "source": digest(kernel),
                "steps": kernel.schedule.to_json(),
            }
        )
    return {"program": name, "sizes": sizes, "kernels": kernels}


def load(path):
    """The recorded rows with their workloads. `changed` marks kernels whose CUDA is not the measured one."""
    target = target_of(path)
    frame = with_workloads(read(path), target)
    return frame.assign(changed=frame.kernel.map(digest) != frame.source), target


def fitted(frame):
    """Least squares on the logarithms. A weak pull to the defaults holds constants that no row bears on."""
    from scipy.optimize import least_squares

    start, measured = np.array(astuple(time_model.Constants())), frame.time_ms.to_numpy()

    def constants(logs):
        return time_model.Constants(*(start * np.exp(logs)).tolist())

    def errors(logs):
        return np.concatenate([np.log(predicted(frame, constants(logs)) / measured), 0.1 * logs])

    return constants(least_squares(errors, np.zeros(len(start)), loss="soft_l1", f_scale=0.1, ftol=1e-4).x)


def fit(path, write):
    frame, target = load(path)
    frame["predicted_ms"] = math.nan
    for program in frame.program.unique():
        left_out = frame.program == program
        frame.loc[left_out, "predicted_ms"] = predicted(frame[left_out], fitted(frame[~left_out]))
    table = accuracy(frame)
    print(f"Predicted against measured on the {target.name}, each program left out of its own fit:")
    print(table.round(3).to_string())
    for label, rows in (("All", frame), ("Without the careless", frame[frame.space != "careless"])):
        error, ranks = relative_errors(rows).median(), accuracy(rows).rank_correlation
        print(f"{label}: {len(rows)} schedules, median error {error:.1%}, ", end="")
        print(f"rank correlation {ranks.median():.3f} in the median case and {ranks.min():.3f} in the worst.")
    print(f"{frame.changed.sum()} kernels now have other CUDA than when they were measured.")
    constants = {name: float(f"{value:.3g}") for name, value in asdict(fitted(frame)).items()}
    text = json.dumps(
        {"version": CONSTANTS_VERSION, "fitted_on": target.name, "constants": constants}, indent=2
    )
    print(text)
    if write:
        Path(str(files("workbench.cost_model") / "constants.json")).write_text(text + "\n")
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", type=Path)
    parser.add_argument("--write", action="store_true", help="store the constants in the package")
    fit(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
