"""`workbench tune` of a .cu or .ptx file."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.cli import main
from workbench.cli.formulas import Formulas
from workbench.cli.kernel_space import KernelSpace
from workbench.cli.options import parse

SCALE = """\
__constant__ float factor;
template <int EACH> __global__ void scale(const float* X, float* Y, int n) {
    for (int k = 0; k < EACH; k++) {
        int i = (blockIdx.x * EACH + k) * blockDim.x + threadIdx.x;
        if (i < n) Y[i] += factor * X[i] + OFFSET;
    }
}
"""
MINE = """\
def expected(X, Y, n):
    assert not Y.any() and X[1] == 1
    Y += 3 * X + 1

def blocks(code, knob):
    return code.build(knob("blocks", [8, 9]), 128, defines={"OFFSET": 1}, name="scale<1>")
"""
LAUNCH = ["--define", "OFFSET=1", "--block", "128", "--size", "1000"]


@pytest.fixture
def tune(tmp_path, monkeypatch, capsys):
    pytest.importorskip("cuda.bindings.nvrtc")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scale.cu").write_text(SCALE)
    (tmp_path / "cuda_parts.py").write_text(MINE)
    np.save("x.npy", np.arange(1000, dtype=np.float32))
    return lambda *words: (main(["tune", *words, "--target", "sim"]), "".join(capsys.readouterr()))


def test_knobs_reach_the_template_the_block_and_the_grid(tune):
    words = (
        "x.npy 1000:zeros n=1000 --knob EACH=1,2 --knob THREADS=64..128..64 --define OFFSET=1 --block THREADS"
    )
    words += " --size n --per-block THREADS*EACH --restrict THREADS*EACH<256 --symbol factor=3"
    status, text = tune(
        "scale.cu:scale<EACH>", *words.split(), "--against", "cuda_parts.py:expected", "--csv", "t.csv"
    )
    assert (
        status == 0
        and "(X=float32[1000], Y=float32[1000], n=1000)" in text
        and "The best is build(grid=(" in text
    )
    table = pd.read_csv("t.csv")
    assert sorted(zip(table.EACH, table.THREADS, table.status)) == [
        (1, 64, "ok"),
        (1, 128, "ok"),
        (2, 64, "ok"),
    ]


def test_a_space_from_a_file_and_ptx(tune, tmp_path):
    assert tune("scale.cu", "1000", "1000", "1000", "--space", "cuda_parts.py:blocks")[0] == 0
    kernel = wb.from_cuda(SCALE, "scale<1>").build(1, 1, defines={"OFFSET": 1}, target="sim")
    (tmp_path / "scale.ptx").write_text(kernel.entry.ptx)
    status, text = tune(
        "scale.ptx", "1000", "1000", "1000", "--knob", "T=64", "--block", "T", "--grid", "ceil(1000/T)"
    )
    assert status == 0 and "grid=(16, 1, 1)" in text
    status, text = tune("scale.ptx", "8", "8", "8", "--block", "8", "--grid", "1", "--export", ".")
    assert status == 1 and "that would replace scale.ptx" in text


def test_an_odd_file_name_and_a_define_among_the_templates_arguments(tune, tmp_path):
    (file := tmp_path / '-it\'s: "é".CU').write_text(SCALE)
    words = [f"{file}:scale<EACH>", "1000", "1000", "n=1_000", "--define", "EACH=1", *LAUNCH[:-1], "n"]
    status, text = tune(*words)
    assert status == 0 and "name='scale<1>'" in text
    assert tune(*words, "--csv", str(file))[0] == 1 and file.read_text() == SCALE


@pytest.mark.parametrize(
    ("choices", "condition", "kept"),
    [
        ("true,false", "K", ["true"]),
        ("0.5f,1.5,1e-1", "K < 1", ["0.5f", "1e-1"]),
        ("0x20,32u,040,032,half", "K == 32", ["0x20", "32u", "040"]),
        ("float,half", "K == 'half'", ["half"]),
    ],
)
def test_a_formula_reads_a_knob_as_c_does(choices, condition, kept):
    space = KernelSpace(
        parse(["tune", "a.cu", *LAUNCH, "--knob", f"K={choices}", "--restrict", condition]), {}
    )
    code = SimpleNamespace(
        name=None, language="cuda", build=lambda grid, block, shared, defines, *_: defines["K"]
    )
    built = [space(code, lambda *_, choice=choice: choice) for choice in space.knobs["K"]]
    assert list(filter(None, built)) == kept


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["8", "8", "8"], "needs --block, and either --size or --grid"),
        (["8", "8", *LAUNCH], "n not given"),
        (["8", "2.5", "8", *LAUNCH], "Y is a float *, which takes an array"),
        (["8", "8", "8", *LAUNCH, "--knob", "A=1,,2"], "these are no choices"),
        (["8", "8", "8", *LAUNCH, "--shared", "4*TILE"], "TILE is not a knob"),
        (["8", "8", "8", *LAUNCH, "--restrict", "OFFSET>1"], "the space rules it out"),
        (["8", "8", "8", *LAUNCH, "--space", "cuda_parts.py:blocks"], "cannot use --define"),
        (["8", "8", "8", *LAUNCH, "--csv", "scale.cu"], "it holds a program"),
        (["8", f"{10**17}:zeros", "8", *LAUNCH], "cannot find memory for Y"),
        ([f"{10**17}", "8", "8", *LAUNCH], "cannot find memory for scale"),
    ],
)
def test_mistakes_are_named(tune, words, cause):
    status, text = tune("scale.cu:scale<1>", *words)
    assert status == 1 and cause in text


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("16x8", [16, 8]),
        ("ceil(n / T), n // T, max(T, 2) << 1", [4, 3, 64]),
        ("T if KIND == 'a' and not 1 < n < 5 else 0", [32]),
        ("n / T * T", [100]),
        ("n // 200 or 2, n // T or 2, n and T", [2, 3, 32]),
    ],
)
def test_formulas(text, values):
    known = {"n": 100, "T": 32, "KIND": "a"}
    assert Formulas("--grid", text, known).whole_numbers(known) == values


@pytest.mark.parametrize(
    "text",
    [
        "open('f')",
        "T.real",
        "[T][0]",
        "9**9**9",
        "1 << 10**9",
        "'a' * T",
        "T / 0",
        "T / 3",
        "T +",
        "min(T=1)",
    ],
)
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(wb.Error, match="--grid"):
        Formulas("--grid", text, ["T"]).whole_numbers({"T": 32})
