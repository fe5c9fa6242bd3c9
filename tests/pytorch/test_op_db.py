"""A seeded choice of PyTorch's own samples. `python -m tuning.op_db` runs them all, and writes the record."""

import csv
from random import Random

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("expecttest")
aten, prims = torch.ops.aten, torch.ops.prims

from tests.support.op_samples import compare, entries, modes, operators_used, outcome, samples  # noqa: E402
from tuning.op_db import RECORD, summary  # noqa: E402
from workbench.pytorch.operators import OPERATORS  # noqa: E402

with RECORD.open() as file:
    ROWS = list(csv.DictReader(file))
CLAIMED = [row["entry"] for row in ROWS if row["status"] == "claimed"]
# These have the most index arithmetic of our own, so every run has them.
WINDOWED = "conv2d conv_transpose2d max_pool1d avg_pool2d adaptive_avg_pool2d interpolate.bicubic pad.reflect"
CHOSEN = [*Random(0).sample(CLAIMED, 40), *(f"nn.functional.{name}" for name in WINDOWED.split())]


@pytest.mark.parametrize("name", dict.fromkeys(CHOSEN))
def test_a_sample_and_a_gradient_agree_with_pytorch(name):
    entry, choose = entries()[name], Random(name).choice
    for mode in dict.fromkeys((choose(modes(entry)), modes(entry)[-1])):
        verdict, reason = outcome(entry, mode, choose(samples(entry, mode)))
        assert verdict == "passed", f"{mode}: {reason}"


# Calls for the entries of the table that no sample reaches.
UNSAMPLED = {
    "aten.__lshift__": lambda X: X.long() << 2,
    "aten.__rshift__": lambda X: (X * 9).long() >> 2,
    "aten._convolution.default": lambda X: aten._convolution(
        X[None], X[:, :, None].expand(4, 4, 2), None, [1], [0], [1], False, [0], 1, False, False, False, False
    ),
    "aten._int_mm": lambda X: torch._int_mm(*[(X * 30).to(torch.int8)] * 2),
    "aten._reshape_alias": lambda X: aten._reshape_alias(X, [2, 8], [8, 1]),
    "aten._weight_norm_interface_backward": lambda X: torch._weight_norm(X, X[:, :1] * 2),
    "aten.bucketize.Scalar": lambda X: torch.bucketize(1.5, torch.arange(4.0)) + X,
    "aten.div.Scalar_mode": lambda X: aten.div.Scalar_mode(X.detach(), 0.3, rounding_mode="trunc"),
    "aten.col2im.default": lambda X: torch.nn.functional.fold(X, (3, 4), 2, (1, 2), (1, 1), (3, 2)),
    "aten.fake_quantize_per_tensor_affine_cachemask.default": lambda X: torch.fake_quantize_per_tensor_affine(
        X, 0.1, 2, -8, 7
    ),
    "prims.iota": lambda X: (
        X + prims.iota(4, start=1, step=2, dtype=torch.int64, device=X.device, requires_grad=False)
    ),
}


@pytest.mark.parametrize("operator", UNSAMPLED)
def test_an_entry_without_samples_agrees_with_pytorch(operator):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with operators_used() as used:
        compare(UNSAMPLED[operator], [x], with_gradients=True)
    assert operator in used


def test_every_entry_of_the_table_is_exercised():
    sampled = {operator for row in ROWS for operator in row["operators"].split()}
    untested = set(map(str, OPERATORS)) - sampled - UNSAMPLED.keys()
    assert not untested, "run `python -m tuning.op_db --write`, or add a call to UNSAMPLED"


def test_the_record_has_no_fault():
    assert {row["status"] for row in ROWS} <= {"claimed", "sampled", "partial"}


@pytest.mark.parametrize(
    "verdicts, status",
    [
        (["passed", "passed"], "claimed"),
        (["passed"], "sampled"),
        (["passed", "refused"], "partial"),
        (["refused", "refused"], "missing"),
        (["passed", "fault"], "fault"),
    ],
)
def test_an_entry_is_claimed_only_if_all_its_samples_ran_and_passed(verdicts, status):
    runs = [{"mode": "int64", "of": 2, "verdict": v, "simulated": True, "operators": []} for v in verdicts]
    assert summary("bitwise_not", runs)["status"] == status


def test_a_wrong_entry_is_a_fault(monkeypatch):
    monkeypatch.setitem(OPERATORS, aten.sin, OPERATORS[aten.tanh])
    entry = entries()["sin"]
    for simulated in (True, False):
        assert outcome(entry, "float32", samples(entry, "float32")[0], simulated)[0] == "fault"
