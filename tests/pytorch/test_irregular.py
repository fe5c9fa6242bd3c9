"""Scans, scatters, rankings and segments where PyTorch's own samples do not reach."""

import math

import pytest
import sympy

import workbench as wb
from tests.runtime.test_in_place import roles
from tests.support import fake_torch

torch = pytest.importorskip("torch")
F = torch.nn.functional

from tests.pytorch.test_operators import random  # noqa: E402
from tests.support.op_samples import assert_same, compare, results  # noqa: E402

IDS, OFFSETS = torch.tensor([3, 0, 3, 1, 0, 3, 2, 2, 0, 3]), torch.tensor([0, 3, 3, 4])
ODD = torch.tensor([[2, math.nan, math.inf, -0.0, 2, -math.inf, math.nan, 0, math.inf], [*range(9)]])


def launches(function, *specs):
    return len(wb.from_torch(function).kernel(*specs, target="sim:h100").predict(*specs).launches)


def assigned(X, key, values):
    Y = X.clone()
    Y[key] = values
    return Y


WITH_GRADIENTS = {
    "padded embedding": lambda X: F.embedding(IDS, X, padding_idx=0, scale_grad_by_freq=True),
    "gathers": lambda X: (X[IDS - 4], X[:, IDS], X[IDS, IDS], X.gather(0, IDS[:, None]), X.take(IDS)),
    "assignment": lambda X: assigned(X, (slice(None), IDS[:2] - 4), X[:, 1:3].exp()),
    "assignment by a mask": lambda X: (assigned(X, X < 0, 7), assigned(X, X[:, 0] < 0, X[0].detach())),
    "a learned filling": lambda X: (assigned(X, X[:, 0] < 0, X[0]), assigned(X, X < 0, X[0, 0])),
    "at one position": lambda X: [
        assigned(X, key, values)
        for at in [X.argmax() % 4 - 2]
        for key, values in [
            (at, X[:1]),
            ((..., at), 3),
            ((None, 1, at), X[0, 0]),
            ((slice(1, 3), at), X[0, :2]),
        ]
    ],
    "repeats": lambda X: X.repeat_interleave(IDS[:4], 0, output_size=7),
    "zeros in a product": lambda X: (X * (X.abs() > 0.5)).cumprod(1),
    "largest": lambda X: (X.topk(2, 0)[0], X.repeat(1, 3).topk(12, largest=False)[0].exp(), X.median(1)[0]),
    "bags": lambda X: [F.embedding_bag(IDS, X, OFFSETS, mode=m, padding_idx=1) for m in ("mean", "max")],
    "weighted bags": lambda X: F.embedding_bag(
        IDS, X, OFFSETS, mode="sum", per_sample_weights=X.flatten()[:10]
    ),
    "segments": lambda X: torch.segment_reduce(X, "sum", offsets=OFFSETS),
    "filled in place": lambda X: (X * 2).index_fill_(1, IDS[:3], X[0, 0]),
}


@pytest.mark.parametrize("name", WITH_GRADIENTS)
def test_results_and_gradients_agree_with_pytorch(name):
    compare(WITH_GRADIENTS[name], [random(4, 5).requires_grad_()], with_gradients=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_nan_infinity_and_ties_take_pytorchs_order(dtype):
    def ordered(X):
        ascending, descending = (X.sort(stable=True, descending=flag) for flag in (False, True))
        return ascending, descending, X.topk(8, largest=False)[0], X.median(1), X.nanmedian(1), X.cummin(1)

    compare(ordered, [ODD.to(dtype)])


def test_the_smallest_integers_are_found_at_both_ends_of_their_type():
    x = torch.tensor([127, -128, 0, -127], dtype=torch.int8)
    compare(lambda X: (X.topk(3, largest=False), X.byte().kthvalue(2), (X > 0).sort(stable=True)), [x])


@pytest.mark.parametrize(
    "gather", [F.embedding, lambda ids, X: X[ids], lambda ids, X: X.index_select(0, ids)]
)
def test_16_bit_gradients_add_up_in_float32(gather):
    table, ids = torch.zeros(2, 4, dtype=torch.bfloat16, requires_grad=True), torch.ones(1024).long()
    wb.from_torch(lambda ids, X: gather(ids, X))(ids, table).sum().backward()
    assert table.grad[1].tolist() == [1024] * 4  # a bfloat16 sum of ones stops at 256


BY_INDEX = {  # with the lowest index that PyTorch takes
    "index_add": (lambda X, ids: X.index_add(1, ids, X), 0),
    "index_copy": (lambda X, ids: X.index_copy(0, ids, X), 0),
    "index_fill": (lambda X, ids: X.index_fill(0, ids, 1), -4),
    "index_put": (lambda X, ids: X.index_put((ids,), X, accumulate=True), -4),
    "put": (lambda X, ids: X[0].put(ids, X[1]), -4),
    "scatter": (lambda X, ids: X.scatter(1, ids.repeat(4, 3), 1.0), 0),
    "scatter of a few": (lambda X, ids: X.scatter_add(1, ids[None], X), 0),
    "scatter of factors": (lambda X, ids: X.scatter_reduce(1, ids[None], X, "prod"), 0),
    "unpool": (lambda X, ids: F.max_unpool1d(X[:, :2], ids[2:].expand(4, 2), 2), 0),
    "bag": (lambda X, ids: F.embedding_bag(ids, X, OFFSETS), 0),
}


@pytest.mark.parametrize("name", BY_INDEX)
def test_an_index_is_an_error_just_where_it_is_in_pytorch(name):
    (function, lowest), x = BY_INDEX[name], random(4, 4)
    program, ids = wb.from_torch(function), torch.tensor([1, 2, lowest, 3])
    assert_same([program(x, ids)], [function(x, ids)])
    for ids[2] in (lowest - 1, 4):
        with pytest.raises((RuntimeError, IndexError)):
            function(x, ids)
        with pytest.raises(wb.Error, match="out of range"):
            program(x, ids)


def test_a_mask_takes_exactly_one_value_for_each_element_that_it_picks():
    program, x = wb.from_torch(lambda X, V: assigned(X, X > 0, V)), torch.tensor([[1.0, -1], [2, 3]])
    assert program(x, torch.arange(3.0)).tolist() == [[0, -1], [1, 2]]
    for other in (x - 1, x + 2, x - 9):
        with pytest.raises(wb.Error, match="out of range"):
            program(other, torch.arange(3.0))


def step(cache, at, new):
    cache[:, at] = new
    return cache.sum(1)


def test_a_cache_is_updated_and_a_bad_position_leaves_it_alone():
    program, cache, new = wb.from_torch(step), random(2, 6, 4), random(2, 2, 4)
    twin, at = cache.clone(), torch.tensor([4, 1])
    assert_same([program(cache, at, new), cache], [step(twin, at, new), twin])
    with pytest.raises(wb.Error, match="out of range"):
        program(cache, torch.tensor([0, 6]), new)
    assert torch.equal(cache, twin)


def test_on_a_gpu_no_launch_copies_the_cache(fake_gpu, monkeypatch):
    fake_torch.pass_off_cpu_tensors_as_cuda_ones(monkeypatch)
    cache, at, new = random(2, 6, 4), torch.tensor([4]), random(2, 1, 4)
    wb.from_torch(step)(cache, at, new)
    assert roles(fake_gpu.launches[:2]) == ["check", "update"] and len(fake_gpu.launches) == 3


EXCLUSIVE = [
    lambda X: torch.cat([X.new_zeros(4, 1), X.cumsum(1)[:, :-1]], 1),
    lambda X: F.pad(X.cumprod(-1), (2, -1), value=1),
    lambda X: F.pad((X > 0).cumsum(1), (1, 0)),
]
OTHERWISE_SHIFTED = [
    lambda X: torch.cat([X.new_ones(4, 1), X.cumsum(1)], 1),
    lambda X: torch.cat([X.cumsum(1), X.new_zeros(4, 1)], 1),
    lambda X: torch.cat([X.new_zeros(1, 8), X.cumsum(1)]),
    lambda X: F.pad(X.cumsum(1), (-1, 0)),
    lambda X: F.pad(X.cumsum(1), (0, 1)),
    lambda X: X.cumsum(1)[:, 1:],
    lambda X: X.cumsum(1)[:, ::2],
]


def test_only_an_exclusive_scan_is_moved_and_it_takes_one_launch():
    compare(lambda X: [f(X * n) for n, f in enumerate(EXCLUSIVE + OTHERWISE_SHIFTED, 1)], [random(4, 8)])
    assert [launches(function, wb.spec((4, 8))) for function in EXCLUSIVE] == [1, 1, 1]


def test_a_few_updates_to_each_line_take_one_launch():
    specs = wb.spec((64, 64)), wb.spec((64, 4), "int64")
    assert launches(lambda X, ids: X.scatter(1, ids, 1.0).exp(), *specs) == 1


def test_one_kernel_serves_every_size():
    def function(X, ids, offsets):
        found = torch.searchsorted(offsets, ids), X.cumsum(0), X.topk(2, 0, largest=False), X[ids].exp()
        return *found, X.index_add(0, ids, X[ids]), F.embedding_bag(ids, X, offsets)

    n, m, k = sympy.symbols("n m k")
    program, specs = (
        wb.from_torch(function),
        (wb.spec((n, 5)), wb.spec((m,), "int64"), wb.spec((k,), "int64")),
    )
    kernel = program.kernel(*specs)
    for tensors in ([random(4, 5), IDS, OFFSETS], [random(7, 5), IDS[:6], OFFSETS[:3]]):
        assert_same(results(kernel, tensors, False), results(function, tensors, False))
