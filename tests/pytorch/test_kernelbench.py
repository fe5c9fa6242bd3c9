"""The KernelBench script, on problems of its form that are written here."""

import pytest

from tests.support import fake_torch

torch = pytest.importorskip("torch")
kernelbench = pytest.importorskip("tuning.kernelbench")
kernelbench_problems = pytest.importorskip("tuning.kernelbench_problems")

GROUPED = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, channels, groups, bias_shape):
        super().__init__()
        self.norm, self.drop = nn.GroupNorm(groups, channels), nn.Dropout(0.5)
        self.bias = nn.Parameter(torch.randn(bias_shape))

    def forward(self, x):
        return self.drop(self.norm(x)) + self.bias

batch, channels, groups = 64 * 2, 96, 32
bias_shape = (channels, 1)

def get_inputs():
    return [torch.rand(batch, channels, 4096)]

def get_init_inputs():
    return [channels, groups, bias_shape]
"""


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "level2").mkdir()
    (tmp_path / "level2/7_Grouped.py").write_text(GROUPED)
    (tmp_path / "level2/10_Random.py").write_text(GROUPED.replace("self.bias\n", "torch.rand(())\n"))
    return str(tmp_path)


def test_sizes_shrink_and_stay_valid(checkout):
    (problem,) = kernelbench_problems.problems(checkout, ["L2_7"])
    model, (x,) = problem.instantiate("cpu", problem.small_sizes())
    assert 16 * x.numel() < kernelbench_problems.SMALL_WORK
    assert model(x).shape == x.shape and len(set(x.shape)) == 3


def test_a_failure_is_a_row_and_dropout_is_reported(checkout, capsys):
    kernelbench.main(["match", checkout])
    first, second, _, summary = capsys.readouterr().out.splitlines()
    assert "matches" in first and "random numbers" in second
    assert summary == "1 of 2 ran. All match PyTorch. In eval(): L2_7."


def test_the_limit_of_a_problem_without_products_is_near_the_time_to_move_its_bytes(checkout):
    (problem,) = kernelbench_problems.problems(checkout, ["L2_7"])
    at_3_tb_per_second = 2 * 128 * 96 * 4096 * 4 / 3e9
    assert kernelbench.limit_ms(*problem.instantiate("meta")) == pytest.approx(at_3_tb_per_second, rel=0.2)
    assert kernelbench.predict(problem)[0] > 0.9


def test_the_gpu_mode_times_all_three(checkout, fake_gpu, monkeypatch):
    (problem,) = kernelbench_problems.problems(checkout, ["L2_7"])
    small = problem.instantiate("cpu", {128: 2, 4096: 8})
    monkeypatch.setattr(kernelbench_problems.Problem, "instantiate", lambda *_: small)
    monkeypatch.setattr(torch, "compile", lambda model: model)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    fake_torch.pass_off_cpu_tensors_as_cuda_ones(monkeypatch)
    _, row = kernelbench.gpu(problem)
    assert fake_gpu.launches and row.count("(first ") == 3
