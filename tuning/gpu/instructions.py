"""Each family of tensor-core instructions on the card, which is what lets default schedules use it.

The cases of `wgmma` include the bulk copies and the producer warps that feed it.
Every element is compared with the reference, and repeated runs must agree bit for bit, to show races.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

import workbench as wb
from tuning import recordings
from tuning.gpu.side_by_side import checked_launches
from tuning.programs import attention
from tuning.records import Record
from workbench.auto import derive
from workbench.kernels import causal_attention, conv2d, matmul_bias_relu
from workbench.runtime import expect, load_cupy, resolve_target
from workbench.search.space.knobs import run_space

FAMILIES = {
    "mma": "mma",
    "wgmma": "wgmma",
    "bulk": "wgmma",
}  # and the first word of the cases that prove each
REPEATS = 10
# No size is a multiple of a tile. The large ones have more tiles than a card has multiprocessors.
PRODUCTS = {False: (2192, 528, 2320), True: (80, 48, 80)}  # by whether it is a rehearsal
IMAGES = {False: (12, 64, 56, 56, 72), True: (1, 16, 8, 8, 40)}
SEQUENCES = {False: (3, 12, 520), True: (1, 1, 72)}


def _products(dtypes, convert, small):
    """A product with each operand stored by rows, and by columns."""
    m, k, n = PRODUCTS[small]
    program = wb.program(lambda A, B: convert(A) @ convert(B))
    orders = ["CC"] if small else ["CC", "CF", "FC", "FF"]
    return [
        (program, wb.spec((m, k), dtypes[0], order=a), wb.spec((k, n), dtypes[1], order=b)) for a, b in orders
    ]


def _same(array):
    return array


def _widened(array):
    return array.astype(np.int32)


def _halves(dtype, small):
    m, k, n = PRODUCTS[small]
    layer = matmul_bias_relu, *(wb.spec(shape, dtype) for shape in ((m, k), (k, n), n))
    return [*_products([dtype] * 2, _same, small), layer]


def _bytes(small):
    return [*_products(["int8"] * 2, _widened, small), _products(["uint8", "int8"], _widened, small)[0]]


def _convolutions(small):
    n, c, y, x, f = IMAGES[small]
    return [(conv2d, wb.spec((n, c, y, x), "float16"), wb.spec((f, c, 3, 3), "float16"))]


def _attentions(small):
    kinds = (causal_attention, 128, "bfloat16"), (attention, 64, "float16")
    return [(program, *[wb.spec((*SEQUENCES[small], depth), dtype)] * 3) for program, depth, dtype in kinds]


def _for_turing(small):
    return [_halves("float16", small)[0], _bytes(small)[0]]


# Each gives programs with their specs.
_KINDS = {
    "float16": partial(_halves, "float16"),
    "bfloat16": partial(_halves, "bfloat16"),
    "convolution": _convolutions,
    "attention": _attentions,
    "int8": _bytes,
}
_CASES = {
    **{f"{family} {kind}": problems for family in ("wgmma", "mma") for kind, problems in _KINDS.items()},
    "mma tf32": partial(_products, ["float32"] * 2, wb.tf32),
    "mma sm_75": _for_turing,
}


def cases(small):
    return {name: partial(check, name, small) for name in _CASES}


def _has(target, name):
    if name.startswith("wgmma"):
        return target.capability == 90
    return target.capability >= (75 if name.endswith((" float16", "int8", "sm_75")) else 80)


def _kernels(program, specs, family):
    """The family's default kernel, and then those that differ from it in one knob, where that is legal."""

    def choose(knob):
        return knob.find(family if knob.name.endswith("instruction") else knob.default)

    plain = program.schedule(*specs)
    point = run_space(derive(plain.graph, resolve_target("cuda")), plain, choose)
    knobs = {name: knob for name, knob in point.knobs.items() if not name.endswith("instruction")}
    fixed = {"instruction": family} if len(knobs) < len(point.knobs) else {}
    yield "default knobs", program.schedule_with(fixed, *specs).build()
    for name, knob in knobs.items():
        for choice in knob.choices:
            if choice != point.config[name]:
                with suppress(wb.ScheduleError):
                    yield f"{name}={choice}", program.schedule_with(fixed | {name: choice}, *specs).build()


def _as_on_turing(kernel):
    """The kernel with the branches that a T4 would compile. Later cards have those instructions too."""
    return kernel.with_source(re.sub(r"#if __CUDA_ARCH__ >= \d+", "#if 0", kernel.source))


def _arguments(program, specs):
    """Small whole numbers, whose sums of products are exact. Attention gets normal ones."""
    random, cupy = np.random.default_rng(0), load_cupy()

    def drawn(spec):
        shape, is_attention = spec.shape, "attention" in program.name
        values = random.standard_normal(shape) if is_attention else random.integers(-2, 3, shape)
        values = values.astype(spec.dtype.numpy)
        return cupy.asarray(values.T.copy()).T if spec.order else cupy.asarray(values)

    return list(map(drawn, specs))


def check(name, small):
    """The first program of a case also runs under each neighbour of its schedule."""
    family, passed, expected, used = name.split()[0], 0, {}, set()
    if not _has(resolve_target("cuda"), name):
        return {"skipped": 1}
    for number, (program, *specs) in enumerate(_CASES[name](small)):
        kernels = dict(islice(_kernels(program, specs, family), 1 if number else 2 if small else None))
        bodies = [function.body for function in kernels["default knobs"].functions]
        families = set().union(*map(wb.ir.instruction_families, bodies))
        assert family in families, f"{program.name} does not use {family}"
        used |= families
        if name.endswith("sm_75"):
            kernels = {label: _as_on_turing(kernel) for label, kernel in kernels.items()}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda kernel: kernel.compile(), kernels.values()))
        print(f"{program.name} on {', '.join(map(str, specs))}", flush=True)
        args = _arguments(program, specs)
        if program not in expected:  # its other layouts have the same values
            expected[program] = expect(program.graph(*specs), args)
        launches = checked_launches(kernels, args, expected[program])
        for label, launch in launches.items():
            first = [result.get().tobytes() for result in launch.results]
            for _ in range(1 if small else REPEATS):
                launch()
                assert first == [result.get().tobytes() for result in launch.results], f"{label}: runs differ"
        passed += len(launches)
    return {"passed": passed, "families": sorted(used)}


def _has_timed_mma(folder):
    """Whether a kernel on `mma.sync` is in the table of targets. Each there was checked first."""
    record = Record.of(folder, "targets")
    saved = recordings.read(record.path).schedule if record.results else ()
    steps = [step for text in saved for step in json.loads(text)["steps"]]
    return any(step["step"] == "tensorize" and "wgmma" not in step["options"].values() for step in steps)


def proven(folders):
    """The families that have passed all their cases on some card, and whose latest run failed on none.

    Timed kernels also count as a pass for "mma". They do not for the others, which need the repeated runs.
    """
    records, found = [Record.of(folder, "instructions").latest for folder in folders], []
    for family, word in FAMILIES.items():
        cards = [[rows.get(name, {}) for name in _CASES if name.split()[0] == word] for rows in records]
        complete = [rows for rows in cards if all(row.get("passed") for row in rows)]
        has_passed = any(family in row["families"] for rows in complete for row in rows)
        has_passed |= family == "mma" and any(map(_has_timed_mma, folders))
        if has_passed and not any("error" in row for rows in cards for row in rows):
            found.append(family)
    return found
