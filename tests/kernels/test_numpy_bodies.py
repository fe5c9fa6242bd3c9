"""The gallery's programs in NumPy's syntax: they run on arrays, and trace to the released graphs."""

import json
from pathlib import Path

import numpy as np
import pytest
import sympy

import workbench as wb
from tuning.cases import example_arguments
from workbench.kernels import GALLERY

# What commit 6ba6a6f traced. Stored studies know a program by its fingerprint, which covers its names too.
RELEASED = json.loads((Path(__file__).parent / "released_fingerprints.json").read_text())
BY_ELEMENT = {"stencil", "column_sum", "layer_norm", "cross_entropy", "conv2d"}
BY_ELEMENT |= {"spmv", "mandelbrot", "histogram", "embedding_backward", "kv_append"}  # NumPy has no `.at`
SIZES = {
    "plain": (8, 6, 20, 36, 24),
    "one row": (1, 6, 20, 36, 24),
    "one column": (8, 1, 1, 36, 24),
    "empty": (0, 6, 20, 36, 24),
    "symbolic": (sympy.Symbol("m"), sympy.Symbol("n"), 20, 36, 24),
}


def arguments(name, sizes="plain", first="float32", others="float32"):
    entry = GALLERY[name]
    lengths = SIZES[sizes][: len(entry.sizes["small"])] if entry.is_hand_scheduled else entry.sizes["small"]
    args = entry.make_arguments(*lengths)
    return [
        wb.spec(arg.shape, others if n else first) if "float" in str(getattr(arg, "dtype", "")) else arg
        for n, arg in enumerate(args)
    ]


@pytest.mark.parametrize("name", RELEASED)
def test_it_traces_to_the_released_graph(name):
    graphs = {
        case: GALLERY[name].program.graph(*arguments(name, *case.split(", "))) for case in RELEASED[name]
    }
    assert {case: graph.fingerprint[:12] for case, graph in graphs.items()} == RELEASED[name]


@pytest.mark.parametrize("name", [name for name in GALLERY if name not in BY_ELEMENT])
def test_its_function_runs_on_numpy_arrays(name):
    program = GALLERY[name].program
    args = example_arguments(program.graph(*arguments(name)))
    in_numpy, results = (
        x if isinstance(x, tuple) else (x,) for x in (program.function(*args), program(*args))
    )
    for expected, result in zip(in_numpy, results, strict=True):
        assert isinstance(expected, np.ndarray | np.generic)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-5, strict=True)


def test_a_product_of_integers_does_not_wrap():
    a = np.full((2, 300), 10, np.int8)
    assert (
        wb.kernels.matmul(a, a.T).tolist()
        == wb.kernels.matmul.function(a, a.T).tolist()
        == [[30_000] * 2] * 2
    )


@pytest.mark.parametrize("name", [name for name in GALLERY if name not in ("conv2d", "spmv", "mandelbrot")])
def test_broadcasting_hides_no_mismatch(name):
    program, args = GALLERY[name].program, arguments(name)
    for n, arg in enumerate(args):
        shape, dtype = getattr(arg, "shape", ()), getattr(arg, "dtype", "float32")
        wrong = [(1, *shape), (*shape, 1)] if shape else [args[-1].shape]
        if shape and len(args) > 1 and name != "embedding":
            wrong.append((1,) * len(shape))
        for other in wrong:
            with pytest.raises(wb.Error):
                program.graph(*args[:n], wb.spec(other, dtype), *args[n + 1 :])
