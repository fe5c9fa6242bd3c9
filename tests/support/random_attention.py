"""Random variants of attention: masks, biases, shared heads, ways to write the softmax, sizes and types."""

import numpy as np
import sympy

import workbench as wb
from tests.support.random_samples import Sample
from workbench.ir.dtypes import DATA_TYPES

SCORES = ["{} * 0.25", "{} * 0.25", "{}", "{} / Q.shape[-1] ** 0.5", "5 * np.tanh({} / 5)", "{} * scale / 8"]
MASKS = [
    *(
        "j <= i",
        "j <= i",
        "j < i",
        "j <= i + (K.shape[-2] - Q.shape[-2])",
        "j >= i",
        "i - j < 20",
        "j < 2 * i + 9",
    ),
    *(
        "abs(i - j) < 24",
        "j // 16 <= i // 16",
        "(i + j) % 3 > 0",
        "j < 9 * scale",
        "j < L",
        "j < L",
        "j >= L",
        "keep",
    ),
]
WEIGHTED = [
    *["E / total @ V"] * 4,
    "E @ V / total",
    "(E * (1 / total)) @ V",
    "(E / total).astype(V.dtype) @ V",
    "np.exp(S - top - np.log(total)) @ V",
    "np.einsum('bhij,bhje->bihe', E / total, V)",
]


def random_attention(random, has_many_queries=False):
    def chance(share):
        return random.random() < share

    lengths = {
        "b": [1, 1, 2],
        "h": [1, 1, 2],
        "n": [33, 64, 70, 136] if has_many_queries else [1, 1, 2, 7, 16, 17, 33, 64, 70],
        "d": [8, 16, 16, 24, 32, 64, 12],
    }
    lengths |= {"m": [5, 17, 24, 32, 50, 64, 65, 100, 130, 530]}
    sizes = {name: random.choice(options) for name, options in lengths.items()}
    sizes |= {
        "e": sizes["d"] if chance(0.7) else random.choice(lengths["d"]),
        "g": random.choice([1, 1, 2, 3]),
    }
    if sizes["m"] > 200:
        sizes |= {"m": 264} if has_many_queries else {"n": min(sizes["n"], 2)}
    wide = [] if has_many_queries else ["float32"] * 3 + ["float64"]
    dtype = random.choice(["float16"] * 3 + ["bfloat16"] * 2 + wide)
    shapes = {"Q": "b, h * g, n, d", "K": "b, h, m, d", "V": "b, h, m, e"}
    lines = [f"K, V = np.repeat(K, {sizes['g']}, 1), np.repeat(V, {sizes['g']}, 1)"] * (sizes["g"] > 1)
    lines += ["i, j = wb.arange(Q.shape[-2])[:, None], wb.arange(K.shape[-2])"]

    scores = random.choice(SCORES).format("(Q @ K.mT)" + ".astype('float32')" * chance(0.15))
    if chance(0.2):
        scores, shapes["bias"] = f"{scores} + bias", random.choice(["n, m", "h * g, 1, m", "b, 1, n, m"])
    elif chance(0.1):
        scores += " - (abs(i - j) / 16).astype(Q.dtype)"
    tests = random.sample(MASKS, random.choice([0, 1, 1, 1, 2]))
    if mask := random.choice([" & ", " & ", " | "]).join(f"({test})" for test in tests):
        forms = ["np.where({0}, {1}, -np.inf)"] * 3 + [
            "np.where(~({0}), -np.inf, {1})",
            "np.where({0}, {1}, -1e4)",
        ]
        scores = random.choice([*forms, "{1} + np.where({0}, 0, -np.inf).astype(Q.dtype)"]).format(
            mask, scores
        )
    shapes |= {"L": random.choice(["b, 1, 1, 1", "b, 1, n, 1"])} if "L" in mask else {}
    shapes |= {"keep": random.choice(["n, m", "b, 1, 1, m"])} if "keep" in mask else {}
    result = random.choice(["{}"] * 5 + ["2 * ({}) + 1", "{}, np.log(total) + top"]).format(
        random.choice(WEIGHTED)
    )
    lines += [f"S = {scores}", "top = S.max(-1, keepdims=True)", "E = np.exp(S - top)"]
    lines += ["total = E.sum(-1, keepdims=True)", f"return {result}"]

    generator = np.random.default_rng(random.randrange(1000))
    symbols = sizes | {name: sympy.Symbol(name) for name in "bnm" if chance(0.1)}
    specs, arrays = [], []
    for name, extents in shapes.items():
        shape = eval(extents, {}, sizes)
        if name == "L":
            arrays.append(generator.integers(-1, sizes["m"] + 3, shape).astype(np.int32))
        else:
            values = generator.standard_normal(shape)
            arrays.append(values > -0.5 if name == "keep" else values.astype(DATA_TYPES[dtype].numpy))
        specs.append(wb.spec(eval(extents, {}, symbols), arrays[-1].dtype))
    text = "\n    ".join([f"def program({', '.join(shapes)}, scale):", *lines])
    return Sample(text, [*specs, 2], [*arrays, 2], is_attention=True, is_tiled=has_many_queries)
