"""`workbench tune`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from workbench.cli.program_arguments import describe_call, read_arguments

MINE = """\
import workbench as wb

@wb.program
def scale(a, X, *, power=1):
    return wb.compute(X.shape, lambda i: a * X[i] ** power, name="Y")

@wb.program
def slip(X):
    return wb.compute(X.shape, lambda i: X[i] + undefined)

def tiled(s, knob):
    s = s.split("i", knob("threads", [32, 64, 128]), into=("block", "thread"))
    return s.bind("block", "blockIdx.x").bind("thread", "threadIdx.x")

if __name__ == "__main__":
    raise SystemExit("this part is not to run")
"""
SCALE = ("tune", "mine.py:scale", "2.0", "1000", "--space", "tiled", "--target", "sim:t4")


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    (tmp_path / "broken.py").write_text("x = 1\ndef f(:\n")
    (tmp_path / "text.npy").write_text("no array")


@wb.program
def blend(a, X, Y, b=1.0, *, mode="add", window=(1, 1)):
    raise NotImplementedError("only its signature is read")


@pytest.mark.parametrize(
    ("words", "dtype", "call"),
    [
        ("2.0 8 4x2:int8", None, "a=2.0, X=float32[8], Y=int8[4, 2], b=1.0"),
        ("2 8 8 3", None, "a=2, X=float32[8], Y=float32[8], b=3"),
        ("8 a=2 8", "float16", "a=2, X=float16[8], Y=float16[8], b=1.0"),
        ("-1e3 Y=3:bool 0x5 True", None, "a=-1000.0, X=float32[0, 5], Y=bool[3], b=True"),
        (
            "1.5 1 1 mode=max window=3,3",
            None,
            "a=1.5, X=float32[1], Y=float32[1], b=1.0, mode='max', window=(3, 3)",
        ),
        ("", "bfloat16", "a=3.0, X=bfloat16[9], Y=int32[9], b=1.0"),
        ("a=0.5", None, "a=0.5, X=float32[9], Y=int32[9], b=1.0"),
    ],
)
def test_words_become_arguments(words, dtype, call):
    examples = (3.0, wb.spec(9, "float32"), wb.spec(9, "int32"))
    assert describe_call(blend, *read_arguments(blend, words.split(), dtype, examples)) == f"blend({call})"


def test_an_npy_file_gives_its_data(tmp_path):
    np.save(tmp_path / "y.npy", np.arange(5))
    args, _ = read_arguments(blend, ["1.0", "5", str(tmp_path / "y.npy")])
    assert args[2].tolist() == [0, 1, 2, 3, 4]


def test_a_program_in_a_file_is_tuned_and_its_results_written(workbench):
    run = workbench(*SCALE, "power=2", "--csv", "trials.csv", "--export", "out")
    assert run.status == 0, run.err
    assert run.out.startswith("Tuning scale(a=2.0, X=float32[1000], power=2) on the simulated T4")
    assert "predicted for the T4" in run.out and ".bind(" in run.out
    table = pd.read_csv("trials.csv")
    assert sorted(table.threads) == [32, 64, 128] and set(table.status) == {"ok"}
    assert wb.replay("trials.csv", trials=3).time_ms == pytest.approx(table.time_ms.min())
    assert "__global__" in Path("out/scale.cu").read_text()


def test_a_stored_search_resumes(workbench):
    workbench(*SCALE, "--storage", "scale.log", "--trials", 1, "--seed", 1, "--csv", "first.csv")
    workbench(*SCALE, "--storage", "scale.log", "--trials", 2, "--seed", 2, "--csv", "second.csv")
    first, second = pd.read_csv("first.csv"), pd.read_csv("second.csv")
    assert (len(first), len(second), second.threads[0]) == (1, 2, first.threads[0])


def test_the_gallery_is_listed_and_tuned_by_name(workbench):
    listed = workbench("tune").out
    assert all(f"\n  {name}(" in listed for name in wb.kernels.GALLERY)
    run = workbench("tune", "softmax", "33x100", "--trials", 2, "--target", "sim")
    assert run.status == 0, run.err
    assert "softmax: 2 trials" in run.out


def test_a_scatter_is_tuned_in_place(workbench):
    words = ("tune", "kv_append", "2x2x9x8", "2x2x9x8", "2x2x8", "2x2x8", "2:int32", "--trials", 1)
    assert "with out=K,V on" in workbench(*words).out
    run = workbench(*words, "--out", "_,V")
    assert run.status == 0 and "with out=_,V on" in run.out
    assert "no such parameter" in workbench(*words, "--out", "K,W").err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sofmax", "did you mean 'softmax'"),
        ("absent.py:scale", "there is no such file"),
        ("mine.py:scael", "did you mean 'scale'"),
        ("mine.py", "has several"),
        ("mine.py:tiled", "put @wb.program above a def"),
        ("broken.py:f", "broken.py, line 2"),
        ("mine.py:slip 8", "line 9"),
        ("mine.py:scale 2.0", "X not given"),
        ("mine.py:scale 2.0 8 8", "1 too many"),
        ("mine.py:scale 2.0 8,8", "neither a shape nor a number"),
        ("mine.py:scale 2.0 8:flaot32", "did you mean 'float32'"),
        ("mine.py:scale 2.0 8 powr=2", "did you mean 'power'"),
        ("mine.py:scale a=1.0 a=2.0 8", "given twice"),
        ("mine.py:scale 2.0 text.npy", "no array of numbers"),
        ("mine.py:scale 2.0 absent.npy", "absent.npy"),
        ("mine.py:scale 2.0 8 --space tield", "did you mean 'tiled'"),
        ("mine.py:scale 2.0 8 --target sim:h10", "did you mean 'sim:h100'"),
        ("mine.py:scale 2.0 8 --trials -1", "trials"),
        ("mine.py:scale 2.0 8 --trials many", "invalid int value"),
        ("mine.py:scale 2.0 8 --csv absent/trials.csv", "a folder that exists"),
        ("mine.py:scale 2.0 8 --csv a.log --storage a.log", "also the storage"),
        ("mine.py:scale 2.0 8 --csv mine.py", "holds a program"),
        ("mine.py:scale 2.0 8 --export mine.py/out", "not a folder"),
        ("softmax --space tiled", "--space FILE.py:tiled"),
    ],
)
def test_a_mistake_gets_a_short_message(workbench, words, message):
    run = workbench("tune", "--target", "sim", *words.split())
    assert run.status in (1, 2)
    assert message in run.err
    assert len(run.err.splitlines()) <= 4


def test_help_and_version_need_no_command(workbench):
    assert workbench("--version").out == f"workbench {wb.__version__}\n"
    assert all(command in workbench().out for command in ("lab", "tune", "doctor"))
    assert workbench("tnue").status == 2


def test_it_says_how_the_default_schedule_was_chosen(workbench):
    run = workbench("tune", "matmul", "64x32", "32x64", "--trials", "1", "--target", "sim")
    assert "How the default schedule was chosen:\n- C is a matmul with rows i (64)" in run.out, run.err
    run = workbench("tune", "softmax", "64x96:F", "--trials", "1", "--target", "sim")
    notes = wb.kernels.softmax.auto_schedule(wb.spec((64, 96), order="F"), target="sim").notes
    assert all(note in run.out for note in notes), run.err


def test_a_symbolic_size_is_tuned_at_each_of_its_values(workbench):
    options = ("--sizes", "n=8,1000", "--trials", "1", "--csv", "trials.csv", "--export", "out")
    run = workbench(*SCALE[:3], "n", *SCALE[4:], *options)
    assert run.status == 0, run.err
    assert "X=float32[n]" in run.out and "The best schedule for scale at n = 1000:" in run.out
    assert list(pd.read_csv("trials.csv")["n"]) == [8, 1000]
    assert "scale_at_8_kernel(" in Path("out/scale.cu").read_text()
    assert "--sizes" in workbench(*SCALE[:3], "nx4").err
    assert "not a size with its values" in workbench(*SCALE, "--sizes", "n=").err


def test_a_shape_may_have_an_order():
    args, _ = read_arguments(blend, ["1.0", "nx4:F", "2x3x4:int8:0,2,1"], symbols=["n"])
    assert repr(args[1:3]) == (
        "[spec((n, 4), 'float32', order=(1, 0)), spec((2, 3, 4), 'int8', order=(0, 2, 1))]"
    )
